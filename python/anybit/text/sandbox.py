"""Runs chat templates in a process of their own.

A template is a stranger's program. Jinja's sandbox keeps it from our files, but not from
computing `9**(9**9)`, and only a process can be stopped in the middle of that from any thread.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from anybit._core import FormatError, InvalidArgument
from anybit.system.files import LONGEST_TEXT

_SECONDS = 3


class TemplateRefusal(InvalidArgument):
    """The template has raised an exception of its own."""


class _Sandbox:
    """One process, started on first use, that all threads share."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._connection: Any = None
        self._pid = 0

    def _start(self) -> None:
        from multiprocessing.connection import Pipe

        ours, theirs = Pipe()
        script = str(Path(__file__).with_name("sandbox_process.py"))
        with theirs:
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-S", script, str(_SECONDS)],
                {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                    *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)),
                ],
                setpgroup=0,  # Ctrl-C is ours to handle.
                setsigmask=(),
                setsigdef=[signal.SIGPROF],
            )
        self._connection = ours

    def _stop(self) -> int | None:
        """Gives the exit status, unless the program has collected that itself."""
        self._connection = None
        try:
            if (ended := os.waitpid(self._pid, os.WNOHANG))[0] == 0:
                os.kill(self._pid, signal.SIGKILL)
                ended = os.waitpid(self._pid, 0)
        except ChildProcessError:
            return None
        return os.waitstatus_to_exitcode(ended[1])

    def ask(self, request: bytes) -> list[str]:
        with self._lock:
            if self._connection is not None and self._connection.poll():  # It was killed.
                self._stop()
            if self._connection is None:
                self._start()
            try:
                self._connection.send_bytes(request)
                return list(json.loads(self._connection.recv_bytes()))
            except (EOFError, ConnectionError):
                if (status := self._stop()) in (-signal.SIGPROF, None):
                    return ["limit", f"time, {_SECONDS} seconds"]
                return ["failure", f"its process, {sys.executable}, ended with status {status}"]
            except BaseException:  # Such as Ctrl-C. The answer must not reach the next caller.
                self._stop()
                raise


_sandbox = _Sandbox()


def run_template(template: str, variables: dict[str, Any]) -> str:
    """`variables` is plain data, as JSON has it."""
    request = {"template": template, "variables": variables, "longest": LONGEST_TEXT}
    kind, text = _sandbox.ask(json.dumps(request).encode())
    if kind == "refusal":
        raise TemplateRefusal(f"the model's chat template refuses this conversation: {text}")
    if kind == "limit":
        raise InvalidArgument(f"the model's chat template passed its limit of {text}")
    if kind == "failure":
        raise FormatError(f"the model's chat template failed: {text}")
    return text
