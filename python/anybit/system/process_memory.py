"""The memory of the whole process, as the operating system counts it."""

import re
import resource
import sys
from pathlib import Path

from anybit import _core

_M_TRIM_THRESHOLD = -1


def peak_resident_bytes() -> int:
    status = Path("/proc/self/status")
    # Linux's getrusage also counts what the parent process held before it started us.
    if status.exists() and (found := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(found[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_figures() -> dict[str, int]:
    return {"peak_memory": peak_resident_bytes(), "peak_tensor_memory": _core.get_peak_memory()}


def release_freed_memory() -> None:
    """Gives the system what is no longer used.

    glibc would keep a tokenizer's small blocks, and up to 64 MB at the top of each thread's heap.
    """
    import ctypes

    _core.clear_cache()
    if hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.mallopt(_M_TRIM_THRESHOLD, 2**20)
        library.malloc_trim(0)
