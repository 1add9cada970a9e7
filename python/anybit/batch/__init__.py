"""Answers a file of requests. The answers are written in order, so a job goes on after its last."""
