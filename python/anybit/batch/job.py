"""Reads the input, and keeps the output: each answer once, in order, whenever the job is killed."""

import asyncio
import fcntl
import json
import os
import shutil
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from anybit._core import Error, FileError, InvalidArgument
from anybit.batch.lines import ID_PREFIX, PASSING_ERRORS, Line
from anybit.system.files import decoding
from anybit.text.dialect.tools import Json

Answerer = Callable[[Line], Awaitable[Json]]
#: So many finished answers may wait for an earlier one. A kill means computing them again.
_AHEAD = 512


def read_requests(file: Path | None) -> Iterator[Line]:
    """Bytes that are no text spoil their own line alone."""
    with decoding(file, errors="surrogateescape") as stream:
        for number, text in enumerate(stream, 1):
            if text.strip():
                yield Line(number, text.strip())


def _has_failed(written: bytes) -> bool:
    """Whether it is a whole line of an output that holds an error, and no answer."""
    start = f'{{"id": "{ID_PREFIX}'.encode()
    return written.startswith(start) and b', "response": null, "error": {' in written


def _may_pass(result: Json) -> bool:
    return result["error"] is not None and result["error"]["code"] in PASSING_ERRORS


class Job(ExitStack):
    """Entering it takes from `lines` those that `out` has answered.

    An output's lines may lack fingerprints. They count if `unchecked` is set, or if a later line
    shows that it once was. `model` is the name that their ids were made with.
    """

    def __init__(self, lines: Iterator[Line], out: Path, model: str, *, unchecked: bool) -> None:
        super().__init__()
        self._lines = lines
        self._path = out
        self._model = model
        self._unchecked = unchecked
        self._fingerprint: str | None = None
        #: The lines to try again, by their place in the output.
        self._again: dict[int, Line] = {}
        #: The output's lines; those with an error; and those whose error may pass.
        self.done = self.failed = self.unanswered = 0
        #: Of the last of those.
        self.reason = ""

    def __enter__(self) -> "Job":
        try:
            self._file = self._open(self._path)
            self._resume()
        except BaseException:
            self.close()
            raise
        return self

    def _open(self, path: Path) -> BinaryIO:
        try:
            file = self.enter_context(path.open("a+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise BlockingIOError  # It has just been replaced.
        except BlockingIOError:
            raise FileError(f"another job is writing {self._path}") from None
        except OSError as error:
            reason = error.strerror or "it must be a file, so that the job can be resumed"
            raise FileError(f"cannot write {path}: {reason}") from None
        return file

    def _count(self, result: Json, *, again: bool) -> None:
        self.done += 1
        self.failed += result["error"] is not None
        self.unanswered += again
        self.reason = result["error"].get("message") if again else self.reason

    def _refuse(self, reason: str) -> InvalidArgument:
        return InvalidArgument(f"{reason}; name another output, or delete that file")

    def _resume(self) -> None:
        self._file.seek(0)
        self._whole_bytes = 0
        for written in self._file:
            line = next(self._lines, None)
            ids = (line.id, line.unchecked_id(self._model)) if line else (ID_PREFIX,)
            starts = (f'{{"id": "{one}"'.encode() for one in ids)
            place = f"line {self.done + 1} of {self._path}"
            corrected = not any(start.startswith(written[: len(start)]) for start in starts)
            if not line or (corrected and not _has_failed(written)):
                raise self._refuse(f"{place} is no answer to this input")
            if not written.endswith(b"\n"):  # It was cut off, and is answered again.
                self._lines = chain([line], self._lines)
                break
            try:
                result = json.loads(written)
                if _may_pass(result) or corrected:
                    self._again[self.done] = line
            except (ValueError, LookupError, TypeError):
                raise self._refuse(f"{place} is damaged") from None
            self._fingerprint = result.get("fingerprint", self._fingerprint)
            self._whole_bytes += len(written)
            self._count(result, again=self.done in self._again)
        if self.done and self._fingerprint is None and not self._unchecked:
            raise InvalidArgument(
                f"{self._path} does not say which weights and options gave its answers; if they "
                "are the same as now, add --resume-unchecked"
            )

    def expect(self, fingerprint: str) -> None:
        """Of the model that is to go on with the job."""
        if self._fingerprint not in (None, fingerprint):
            raise self._refuse(
                f"{self._path} has answers from other weights, another adapter or other options"
            )
        self._fingerprint = fingerprint

    async def _answer_all(
        self, lines: Iterator[Line], answer: Answerer, at_once: int, take: Callable[[Json], None]
    ) -> None:
        """`take` gets the answers in order."""
        free = asyncio.Semaphore(at_once)
        begun: asyncio.Queue[asyncio.Future[Json] | None] = asyncio.Queue(at_once + _AHEAD)

        async def begin() -> None:
            # In a thread, since a pipe may keep it waiting.
            while line := await asyncio.to_thread(next, lines, None):
                await free.acquire()
                answering = asyncio.ensure_future(answer(line))
                answering.add_done_callback(lambda _: free.release())
                await begun.put(answering)
            await begun.put(None)

        async def collect() -> None:
            while answering := await begun.get():
                if (result := await answering)["fingerprint"] != self._fingerprint:
                    raise Error("the workers have different models under the same name")
                take(result)

        await asyncio.gather(begin(), collect())

    def _write(self, file: BinaryIO, result: Json) -> None:
        file.write(json.dumps(result).encode() + b"\n")
        file.flush()
        self._count(result, again=_may_pass(result))

    async def _try_again(
        self, answer: Answerer, at_once: int, report: Callable[[], object]
    ) -> None:
        """Writes a copy of the output with the new answers, which then takes its place."""
        target = self._path.resolve()
        path = target.with_name(f".{target.name}.again")
        copy = self._open(path)
        self.callback(path.unlink, missing_ok=True)
        copy.truncate(0)
        shutil.copymode(target, path)
        self._file.seek(0)
        old = enumerate(self._file)
        self.done -= self.unanswered
        self.failed -= self.unanswered
        self.unanswered = 0

        def take(result: Json) -> None:
            for place, written in old:
                if place in self._again:
                    break
                copy.write(written)
            self._write(copy, result)
            report()

        await self._answer_all(iter(self._again.values()), answer, at_once, take)
        copy.writelines(written for _, written in old)
        copy.flush()
        os.fsync(copy.fileno())
        path.replace(target)
        self._file = copy

    async def run(self, answer: Answerer, at_once: int, report: Callable[[], object]) -> None:
        """After `expect`."""

        def take(result: Json) -> None:
            self._write(self._file, result)
            report()

        if self._path.is_file():
            self._file.truncate(self._whole_bytes)
        if self._again:
            await self._try_again(answer, at_once, report)
        await self._answer_all(self._lines, answer, at_once, take)
        if self._path.is_file():
            os.fsync(self._file.fileno())
