"""The HTTP server. Each wire protocol turns its body into an `Ask`, and `Reply`s into its answer.

guard.py ─► app.py ─► chat.py, completions.py, responses.py, messages.py ─► service.py ─► Engine
"""
