"""The models behind a server. Nothing here knows HTTP.

offers.py     which model a request's name stands for
scheduler.py  which of them are loaded, within one memory budget
service.py    one loaded model, and the requests that it answers
"""
