"""The same job on a Ray cluster, with an engine in each worker."""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from anybit._core import Error, Unsupported
from anybit.batch import lines
from anybit.host.service import Service
from anybit.text.dialect.tools import Json

#: How often a line is tried, if its workers die.
_TRIES = 6
Note = Callable[[str], None]
Start = Callable[[int, Note], Service]


class _Worker:
    def __init__(self, start: Start, threads: int) -> None:
        self._notes: set[str] = set()
        self._service = start(threads, self._notes.add)

    async def ready(self) -> str:
        """It returns once the model is loaded, with its fingerprint."""
        return self._service.fingerprint

    async def answer(self, line: lines.Line) -> tuple[Json, list[str]]:
        result = await lines.answer(self._service, line)
        return result, [self._notes.pop() for _ in range(len(self._notes))]


class Cluster:
    """`start(threads, note)` runs in each worker, and again if Ray has had to restart that."""

    def __init__(self, address: str, start: Start, threads: int | None, note: Note) -> None:
        self._note = note
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise Unsupported("--ray needs Ray: pip install 'anybit[ray]'") from None
        try:
            ray.init(address, logging_level="error", log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise Error(f"cannot reach a Ray cluster at {address}: {error}") from None
        self._errors = ray.exceptions
        cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        threads = threads or min(filter(None, cores), default=1)
        kind: Any = ray.remote(_Worker)
        kind = kind.options(num_cpus=threads, max_restarts=-1)
        count = sum(on_node // threads for on_node in cores)
        if count == 0:
            raise Error(f"no node of the Ray cluster has {threads} CPUs")
        self.workers = [kind.remote(start, threads) for _ in range(count)]
        self._busy = [0] * count
        self._ready: dict[int, asyncio.Future[str]] = {}

    @staticmethod
    def _ask_if_ready(worker: Any) -> Any:
        return worker.ready.options(max_task_retries=-1).remote().future()

    async def _least_busy(self) -> int:
        """Of those that are ready. One whose node is full or gone may never be."""
        while True:
            for i, worker in enumerate(self.workers):
                if i not in self._ready:
                    self._ready[i] = asyncio.wrap_future(self._ask_if_ready(worker))
            if done := [i for i, ready in self._ready.items() if ready.done()]:
                least = min(done, key=self._busy.__getitem__)
                self._ready[least].result()
                return least
            await asyncio.wait(self._ready.values(), return_when=asyncio.FIRST_COMPLETED)

    async def _try(self, line: lines.Line) -> Json | None:
        """None if the worker has died."""
        least = await self._least_busy()
        self._busy[least] += 1
        try:
            result, notes = await self.workers[least].answer.remote(line)
            for text in notes:
                self._note(text)
            return dict(result)
        except self._errors.RayActorError:
            if least in self._ready and self._ready[least].done():
                del self._ready[least]
            return None
        finally:
            self._busy[least] -= 1

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._errors.RayError as error:
            raise Error(f"a Ray worker failed: {str(error).strip().splitlines()[-1]}") from None

    def fingerprint(self) -> str:
        """That of the first worker to be ready."""
        with self._explaining():
            done, _ = futures.wait(
                list(map(self._ask_if_ready, self.workers)), return_when=futures.FIRST_COMPLETED
            )
            return str(done.pop().result())

    async def answer(self, line: lines.Line) -> Json:
        with self._explaining():
            for _ in range(_TRIES):
                if result := await self._try(line):
                    return result
        raise Error(f"{_TRIES} Ray workers have died while they answered line {line.number}")
