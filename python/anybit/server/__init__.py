"""The HTTP server.

guard.py ─► app.py ─► answers.py ─► a protocol ─► the host ─► Engine
"""
