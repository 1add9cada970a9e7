"""Workers on a Ray cluster, each of which holds a model, and any of which may die."""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from anybit._core import Error, Unsupported

#: How often a call is tried, if its workers die.
_TRIES = 6


class Cluster:
    """`worker(start, threads)` is made on each node, or for each `threads` CPUs, and again if Ray
    has had to restart it. Its method `ready` returns its model's fingerprint."""

    def __init__(
        self, address: str, worker: type, start: Callable[..., Any], threads: int | None
    ) -> None:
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
        #: Sends a large argument to each node once, for any number of calls.
        self.share: Callable[[Any], Any] = ray.put
        self.disconnect: Callable[[], None] = ray.shutdown
        cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        threads = threads or min(filter(None, cores), default=1)
        kind: Any = ray.remote(worker)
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

    async def call(self, method: str, *arguments: Any, doing: str) -> Any:
        """On any worker. `doing` completes the sentence "while they ..."."""
        with self._explaining():
            for _ in range(_TRIES):
                least = await self._least_busy()
                self._busy[least] += 1
                try:
                    return await getattr(self.workers[least], method).remote(*arguments)
                except self._errors.RayActorError:
                    if least in self._ready and self._ready[least].done():
                        del self._ready[least]
                finally:
                    self._busy[least] -= 1
        raise Error(f"{_TRIES} Ray workers have died while they {doing}")
