"""The card that these tests run on: a GPU, or the emulator that `make test-cuda` gives them."""

import ctypes
from collections import Counter
from contextlib import contextmanager

import pytest

from plugin_builds import BUILD

EMULATOR = BUILD / "cuda-emulator/libcuda.so.1"
TILINGS = ["rows8", "rows16", "rows32", "rows64", "rows128"]
emulated = pytest.mark.emulated


def counts():
    """What the emulator in this process has done so far."""
    read = ctypes.CDLL(EMULATOR).emulator_counts
    read.restype = ctypes.c_char_p
    lines = (line.split("\t") for line in read().decode().splitlines())
    return Counter({name: int(count) for name, count in lines})


@contextmanager
def counting():
    """Gives a counter, which in the end has what the emulator did in the block."""
    done, before = Counter(), counts()
    yield done
    done.update(counts() - before)
