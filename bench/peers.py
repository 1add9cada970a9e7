"""What the peers are, and whether they were built for this machine."""

import ctypes
import re
from functools import cache
from pathlib import Path

import llama_cpp

# The names of instruction sets in /proc/cpuinfo, and in llama.cpp.
_INSTRUCTION_SETS = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


def cpu_field(pattern: str) -> str:
    found = re.search(rf"^(?:{pattern})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else "unknown"


@cache  # Also keeps the callback alive.
def silence_llama_cpp() -> object:
    callback = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(callback, ctypes.c_void_p())
    return callback


def describe_llama_cpp() -> str:
    """Its version and instruction sets. A slow build would prove nothing, so it is refused."""
    silence_llama_cpp()
    built = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    host = cpu_field("flags|Features").split()
    missing = [
        name for flag, name in _INSTRUCTION_SETS.items() if flag in host and name not in built
    ]
    if missing:
        raise SystemExit(
            f"llama.cpp was built without this CPU's {', '.join(missing)}. Run: "
            ".venv/bin/pip install --force-reinstall --no-deps --no-cache-dir "
            "--no-binary llama-cpp-python llama-cpp-python"
        )
    return f"llama-cpp-python {llama_cpp.__version__} ({' '.join(built)})"
