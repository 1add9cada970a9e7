"""All that anybit prints goes through here, since much of it comes from strangers' files."""

import contextlib
import os
import sys
from typing import TextIO

from anybit._core import FileError

_CONTROLS = (code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t")
_ESCAPED = {code: f"\\x{code:02x}" for code in _CONTROLS}


def _write(stream: TextIO, text: str) -> None:
    """A terminal would obey control characters, so it is shown their codes. Pipes get the text."""
    try:
        stream.write(text.translate(_ESCAPED) if stream.isatty() else text)
        stream.flush()
    except OSError:
        # Python would try the same text again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def say(text: str = "", end: str = "\n") -> None:
    """A result, on standard output."""
    if sys.stdout is None:
        raise FileError("standard output is closed")
    _write(sys.stdout, text + end)


def tell(text: str = "", end: str = "\n") -> None:
    """Anything else, on standard error if that is open."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            _write(sys.stderr, text + end)


def format_bytes(count: int) -> str:
    if count < 1e6:
        return f"{count / 1e3:.0f} kB"
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
