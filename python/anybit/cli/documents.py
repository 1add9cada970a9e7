"""Texts that come from files and from standard input."""

import argparse
import contextlib
import fcntl
import os
import termios
from collections.abc import Sequence
from pathlib import Path

import anybit
from anybit.cli.output import note
from anybit.system.documents import read_document
from anybit.system.files import expand


def file_argument(name: str) -> Path | None:
    """None is standard input."""
    return None if name in ("-", "/dev/stdin") else expand(name)


def add_file_argument(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "--file",
        type=file_argument,
        action="append",
        default=[],
        metavar="PATH",
        help=f"{meaning}; - is standard input; may be repeated",
    )


def check_input_is_read_once(files: Sequence[Path | None]) -> None:
    if files.count(None) > 1:
        raise anybit.InvalidArgument("standard input can be read only once")


def read_documents(files: Sequence[Path | None]) -> list[str]:
    check_input_is_read_once(files)
    return [read_document(file).rstrip("\n") for file in files]


def note_unread_input() -> None:
    """It is neither consumed nor waited for: it may be meant for the rest of a script."""
    with contextlib.suppress(OSError):
        if not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
            note("standard input holds data that was not read; `--file -` reads it")
