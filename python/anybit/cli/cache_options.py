"""The options of the disk cache."""

import argparse
import re
from pathlib import Path

import anybit
from anybit.cli.output import note, note_once
from anybit.llm.loaded import LoadedModel
from anybit.system.files import expand

USUAL_CACHE_BYTES = 2 * 10**9


def size_argument(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt])(i?)b?", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"must be a size such as 500MB or 2GB, not {text}")
    unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2])
    return min(int(float(found[1]) * unit), 2**62)


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return expand(text)


def add_folder_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--cache-dir", type=_folder, metavar="DIR", help="default: anybit under XDG_CACHE_HOME"
    )


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prefix cache")
    add_folder_argument(group)
    group.add_argument(
        "--cache-size",
        type=size_argument,
        default=USUAL_CACHE_BYTES,
        metavar="SIZE",
        help="default: 2GB",
    )
    group.add_argument("--no-cache", action="store_true", help="neither read nor write it")


def cache_folder(args: argparse.Namespace) -> Path:
    return Path(args.cache_dir or anybit.default_cache_folder())


def open_cache(args: argparse.Namespace) -> anybit.PrefixCache | None:
    """On disk alone: a command's one session already holds what it has computed."""
    if args.no_cache:
        return None
    try:
        return anybit.PrefixCache(cache_folder(args), memory_bytes=0, disk_bytes=args.cache_size)
    except anybit.FileError as error:
        note(str(error))
        return None


def print_cache_notes(model: LoadedModel) -> None:
    for text in model.cache.take_notes() if model.cache else []:
        note_once(text)
