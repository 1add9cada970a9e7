import os

import pytest

from anybit import _core

os.environ.pop("ANYBIT_DISABLE", None)


@pytest.fixture
def reached(monkeypatch):
    """The names of the ops that reach anybit's C++ library."""
    names = []
    call, call_each = _core.call, _core.call_each

    def spy(op, *args):
        call(op, *args)
        names.append(op.name)

    def spy_each(calls, threads):
        call_each(calls, threads)
        names.extend(op.name for op, _ in calls)

    monkeypatch.setattr(_core, "call", spy)
    monkeypatch.setattr(_core, "call_each", spy_each)
    return names
