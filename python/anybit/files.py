"""Reading text files the same way, however they were saved."""

import codecs
import json
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from anybit._core import FileError, FormatError


def expand(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises for an unknown user.


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. The mark is dropped and line ends become LF."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"{source} is not {'UTF-16' if utf16 else 'UTF-8'} text, at byte {error.start}"
        raise FormatError(message) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, str(path))


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise FileError("standard input is closed")
    return sys.stdin


def read_standard_input() -> str:
    return decode_text(standard_input().buffer.read(), "standard input")


def read_optional_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise FormatError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise FormatError(f"{path}: the content must be a JSON object")
    return content
