"""Reads the input, and keeps the output: each answer once, in order, whenever the job is killed."""

import asyncio
import fcntl
import json
import os
from collections.abc import Awaitable, Callable, Iterator
from itertools import chain
from pathlib import Path
from types import TracebackType

from anybit._core import FileError, InvalidArgument
from anybit.batch.lines import ID_PREFIX, Line
from anybit.files import decoding
from anybit.server.tools import Json

Answerer = Callable[[Line], Awaitable[Json]]
#: So many finished answers may wait for an earlier one. A kill means computing them again.
_AHEAD = 512


def read_requests(file: Path | None, model: str) -> Iterator[Line]:
    """Bytes that are no text spoil their own line alone."""
    with decoding(file, errors="surrogateescape") as stream:
        for number, text in enumerate(stream, 1):
            if text.strip():
                yield Line(number, text.strip(), model)


class Job:
    """It takes from `lines` those that `out` has answered."""

    def __init__(self, lines: Iterator[Line], out: Path) -> None:
        self._lines = lines
        self._path = out
        self.done = self.failed = 0

    def __enter__(self) -> "Job":
        try:
            self._file = self._path.open("a+b")
        except OSError as error:
            reason = error.strerror or "it must be a file, so that the job can be resumed"
            raise FileError(f"cannot write {self._path}: {reason}") from None
        try:
            self._resume()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, _: object, __: object, ___: TracebackType | None) -> None:
        self._file.close()

    def _resume(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"another job is writing {self._path}") from None
        self._file.seek(0)
        whole = 0
        for written in self._file:
            line = next(self._lines, None)
            start = f'{{"id": "{line.id if line else ID_PREFIX}"'.encode()
            if not line or not start.startswith(written[: len(start)]):
                raise InvalidArgument(
                    f"line {self.done + 1} of {self._path} is no answer of this model to this "
                    "input; name another output, or delete that one"
                )
            if not written.endswith(b"\n"):  # It was cut off, and is answered again.
                self._lines = chain([line], self._lines)
                self._file.truncate(whole)
                break
            whole += len(written)
            self.done += 1
            self.failed += not written.rstrip().endswith(b'"error": null}')

    def _write(self, result: Json) -> None:
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self.done += 1
        self.failed += result["error"] is not None

    async def run(self, answer: Answerer, at_once: int, report: Callable[[], object]) -> None:
        free = asyncio.Semaphore(at_once)
        begun: asyncio.Queue[asyncio.Future[Json] | None] = asyncio.Queue(at_once + _AHEAD)

        async def begin() -> None:
            # In a thread, since a pipe may keep it waiting.
            while line := await asyncio.to_thread(next, self._lines, None):
                await free.acquire()
                answering = asyncio.ensure_future(answer(line))
                answering.add_done_callback(lambda _: free.release())
                await begun.put(answering)
            await begun.put(None)

        async def write() -> None:
            while answering := await begun.get():
                self._write(await answering)
                report()

        await asyncio.gather(begin(), write())
        if self._path.is_file():
            os.fsync(self._file.fileno())
