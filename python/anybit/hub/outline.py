"""A model's *outline*: its files with their headers, and holes where the weights would be.

It takes a few ranges of bytes, and is enough to tell whether the model will load, and into what.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from anybit import _core
from anybit._core import FormatError
from anybit.system.terminal import format_bytes
from anybit.text.definition import read_definition

#: Gives a remote file's bytes from one place up to another.
Read = Callable[[int, int], bytes]

#: About a quarter of a GGUF header with a large vocabulary.
_FIRST_PIECE = 2**21
#: No header of safetensors that anybit accepts is longer, and no tensor that holds settings.
_LONGEST_PIECE = 2**25 + 8
_THREADS = 16


def write_outline(path: Path, size: int, read: Read) -> None:
    """Of a GGUF file or one of safetensors, by its name."""
    is_gguf = path.suffix.lower() == ".gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        start = read(0, min(size, _FIRST_PIECE if is_gguf else 2**17)) if size else b""
        file.write(start)
        while is_gguf and file.tell() < size and not _core.has_whole_gguf_header(path):
            file.write(read(file.tell(), min(size, 2 * file.tell())))
        header = min(8 + int.from_bytes(start[:8], "little"), size, _LONGEST_PIECE)
        if not is_gguf and header > len(start):
            file.write(read(len(start), header))
        fetched = file.tell()
        file.truncate(size)

        ranges = _core.ranges_that_are_checked(path, is_gguf)
        ranges = [(a, b) for a, b in ranges if b > max(a, fetched)]
        if any(b - a > _LONGEST_PIECE for a, b in ranges):
            raise FormatError(f"{path}: a tensor of settings has over {_LONGEST_PIECE} bytes")
        with ThreadPoolExecutor(_THREADS) as pool:
            pieces = pool.map(lambda ends: read(*ends), ranges)
            for (begin, _), piece in zip(ranges, pieces, strict=True):
                file.seek(begin)
                file.write(piece)


def check(outline: Path, quant: str | None) -> dict[str, Any]:
    """Raises what loading would. Gives the description of `anybit info`."""
    report = _core.describe_model(outline, _core.ModelOptions(quant, None, None, False, None))
    if outline.is_file():
        read_definition(outline, None)
    return report


def shortage(report: dict[str, Any]) -> str:
    """What follows if the weights are more than the memory limit, or else nothing."""
    limit = _core.get_memory_limit()
    if report["weight_bytes"] <= limit:
        return ""
    outcome = "some experts run from disk" if report["has_experts"] else "it needs a GPU"
    return f"more than this machine's {format_bytes(limit)}, so {outcome}"
