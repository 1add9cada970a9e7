"""The `anybit` command. Results go to standard output, progress and notes to standard error."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import anybit
from anybit.cli.output import note
from anybit.system.terminal import say, tell

_COMMANDS = """run chat serve pull list rm ps stop batch embed transcribe train quantize perplexity
    cache info check bench"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # With abbreviations, each new option could break a script.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        tell(f"anybit: error: {message} (see `{self.prog} --help`)")
        self.exit(2)

    def _print_message(self, message: str, file: object = None) -> None:
        say(message, end="")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="anybit", description="Run quantized language models on any CPU.")
    parser.add_argument("--version", action="version", version=f"anybit {anybit.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _COMMANDS.split():
        command = import_module(f"anybit.cli.commands.{name}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(main=command.main)
    return parser


def _fill_closed_streams() -> None:
    """Or the next file to be opened would take their place, and libraries would write to it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if sys.stderr is None:
        sys.stderr = io.StringIO()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        _fill_closed_streams()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="replace")
        warnings.showwarning = lambda message, *_, **__: note(str(message))
        args = _parser().parse_args(argv)
        return int(args.main(args))
    except KeyboardInterrupt:
        tell("anybit: interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (anybit.Error, OSError, MemoryError) as error:
        tell(f"anybit: error: {' '.join(str(error).splitlines()) or 'out of memory'}")
        return 1
