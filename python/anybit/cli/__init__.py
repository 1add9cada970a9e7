"""The `anybit` command. Results go to standard output, progress and notes to standard error."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import anybit
from anybit.cli import bench, cache, chat, check, info, perplexity, quantize, run
from anybit.cli.output import note


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # With abbreviations, each new option could break a script.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"anybit: error: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="anybit", description="Run quantized language models on any CPU.")
    parser.add_argument("--version", action="version", version=f"anybit {anybit.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in (run, chat, quantize, perplexity, cache, info, check, bench):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(main=command.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    warnings.showwarning = lambda message, *_, **__: note(str(message))
    try:
        args = _parser().parse_args(argv)
        status: int = args.main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("anybit: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except (anybit.Error, OSError, MemoryError) as error:
        if not isinstance(error, anybit.Error):
            # Standard output may be what failed, and Python would try it again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        message = " ".join(str(error).splitlines()) or "out of memory"
        print(f"anybit: error: {message}", file=sys.stderr)
        return 1
    return status
