"""The HTTP server.

guard.py ─► app.py ─► answers.py ─► a protocol ─► service.py ─► Engine
"""
