"""The wire protocols. Each turns a request's body into an `Ask`, and `Reply`s into its answer.

None of them knows a family of models, or HTTP. routes.py lists them.
"""
