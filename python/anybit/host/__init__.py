"""The models behind a server. Nothing here knows HTTP.

offers.py     which model a request's name stands for
budget.py     how much memory each is given
scheduler.py  which of them are loaded
service.py    one loaded model, and the requests that it answers
"""
