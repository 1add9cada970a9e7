import os

import pytest

from anybit import _core

os.environ.pop("ANYBIT_DISABLE", None)


@pytest.fixture
def reached(monkeypatch):
    """The names of the ops that reach anybit's C++ library."""
    names = []
    call = _core.call

    def spy(op, *args):
        call(op, *args)
        names.append(op.name)

    monkeypatch.setattr(_core, "call", spy)
    return names
