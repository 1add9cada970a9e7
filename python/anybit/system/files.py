"""Reading text files the same way, however they were saved."""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from anybit._core import FileError, FormatError

#: The most characters of a text, and of any file but tokenizer.json.
LONGEST_TEXT = 2**24


def expand(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises for an unknown user.


def stamp(file: Path) -> tuple[int, ...] | None:
    """It changes with the file's contents."""
    if not file.is_file():
        return None
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Snapshot:
    """Tells whether a model's small files are still those that it was loaded with."""

    def __init__(self, *places: Path) -> None:
        """Each is a GGUF file or a folder."""
        self._places = places
        self._stamps = self._look()

    def _look(self) -> dict[Path, tuple[int, ...]]:
        patterns = ("*.json", "*.jinja", "[1-4]_*/*", "additional_chat_templates/*")
        files = [file for place in self._places for p in patterns for file in place.glob(p)]
        return {file: found for file in (*self._places, *files) if (found := stamp(file))}

    @contextmanager
    def reading(self, but: Path | None = None) -> Iterator[None]:
        """What is read within this would belong to another model, if a file has changed. Those of
        the place `but` may."""
        try:
            yield
        finally:
            now = self._look()
            for file, before in self._stamps.items():
                if now.get(file) != before and not (but and file.is_relative_to(but)):
                    raise FileError(f"{file} has changed since the model was loaded; load it again")


@contextmanager
def decoding(
    file: Path | None, errors: str = "strict"
) -> Iterator["io.TextIOWrapper[io.BufferedReader]"]:
    """UTF-8, or UTF-16 with a byte-order mark. The mark is dropped and line ends become LF."""
    try:
        with open(file or standard_input().fileno(), "rb", closefd=bool(file)) as data:
            utf16 = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(data, "utf-16" if utf16 else "utf-8-sig", errors)
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"cannot read {name_of(file)}: {error.strerror}") from None
    except UnicodeError:
        message = f"{name_of(file)} is not UTF-8 text; convert it from its encoding to UTF-8"
        raise FormatError(message) from None


def _checked(text: str, file: Path | None, limit: int) -> str:
    if len(text) > limit:
        raise FormatError(f"{name_of(file)} is too long: the limit is {limit:,} characters")
    if "\0" in text:
        raise FormatError(
            f"{name_of(file)} is not UTF-8 text: it has zero bytes, as the encodings UTF-16 and "
            "UTF-32 do; convert it to UTF-8"
        )
    return text


def name_of(file: Path | None) -> str:
    return str(file or "standard input")


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise FileError("standard input is closed")
    return sys.stdin


def read_all(stream: TextIO, file: Path | None, limit: int = LONGEST_TEXT) -> str:
    pieces = iter(lambda: stream.read(2**20), "")
    return _checked("".join(islice(pieces, limit // 2**20 + 1)), file, limit)


def read_text(file: Path | None, limit: int = LONGEST_TEXT) -> str:
    """None is standard input. No more is read than it takes to pass the limit."""
    with decoding(file) as stream:
        return read_all(stream, file, limit)


def read_lines(file: Path | None, limit: int = LONGEST_TEXT) -> Iterator[str]:
    """As they come, since the writer may be waiting for an answer."""
    with decoding(file) as stream:
        while line := stream.readline(limit + 1):
            yield _checked(line, file, limit)


@contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    """What is written takes the file's place at once, when all of it is on the disk."""
    draft = file.with_name(f".{file.name}.partial")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    except OSError as error:
        raise FileError(f"cannot write {file}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def read_optional_json(path: Path, limit: int = LONGEST_TEXT) -> dict[str, Any]:
    """The object in a JSON file; an empty one if there is no such file."""
    return parse_object(read_text(path, limit), str(path)) if path.exists() else {}


def parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text.rstrip("\r\n"))
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 column", "column")  # The source may name a line.
        raise FormatError(f"{source}: not valid JSON: {cause}") from None


def parse_object(text: str, source: str) -> dict[str, Any]:
    content = parse_json(text, source)
    if not isinstance(content, dict):
        raise FormatError(f"{source}: the content must be a JSON object")
    return content
