"""The memory of the whole process, as the operating system counts it."""

import re
import resource
import sys
from pathlib import Path

from anybit import _core


def peak_resident_bytes() -> int:
    status = Path("/proc/self/status")
    # Linux's getrusage also counts what the parent process held before it started us.
    if status.exists() and (found := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(found[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_figures() -> dict[str, int]:
    return {"peak_memory": peak_resident_bytes(), "peak_tensor_memory": _core.get_peak_memory()}
