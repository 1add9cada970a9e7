"""Downloads a file of weights into the hub's cache, and goes on where an earlier try has stopped.

The hub's own client throws away what it has of a file when it is stopped.
"""

import fcntl
import hashlib
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anybit._core import FileError

#: Is told of a file's digest, of the bytes that there are of it, and of its size.
Report = Callable[[str, int, int], None]
PART = ".anybit.incomplete"
#: The hub sends a larger file only through its own client.
_LARGEST = 50 * 10**9


class _Growing(io.BufferedRandom):
    grown: Callable[[int], None]

    def write(self, data: Any) -> int:
        count = super().write(data)
        self.flush()
        self.grown(self.tell())
        return count


def _has_digest(file: io.BufferedRandom, digest: str) -> bool:
    """The hub names large files by their SHA-256."""
    found = hashlib.sha256()
    file.seek(0)
    while len(digest) == 64 and (piece := file.read(2**22)):
        found.update(piece)
    return len(digest) != 64 or found.hexdigest() == digest


def fetch_blob(url: str, name: str, blobs: Path, report: Report | None) -> None:
    """The client then finds it in `blobs`, and only has to link it."""
    from huggingface_hub import get_hf_file_metadata
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    about = get_hf_file_metadata(url)
    digest, size = about.etag or "", about.size or 0
    blob, part = blobs / digest, blobs / (digest + PART)
    if not re.fullmatch(r"[0-9a-f]{40,64}", digest) or not 0 < size <= _LARGEST or blob.exists():
        return
    blobs.mkdir(parents=True, exist_ok=True)
    with _Growing(io.FileIO(part, "a+")) as file:
        file.grown = lambda done: report(digest, done, size) if report else None
        fcntl.flock(file, fcntl.LOCK_EX)
        if blob.exists():  # Another process was at it.
            return
        if (done := file.seek(0, io.SEEK_END)) < size:
            file.grown(done)
            headers = build_hf_headers() | {"Accept-Encoding": "identity"}
            sizes = {"resume_size": done, "expected_size": size}
            http_get(url, file, headers=headers, displayed_filename=name, **sizes)  # type: ignore[arg-type]
        if file.tell() != size or not _has_digest(file, digest):
            part.unlink()
            raise FileError(f"{name} was damaged on its way; try again")
        part.replace(blob)
