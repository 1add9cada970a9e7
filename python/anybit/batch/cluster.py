"""The same job on a Ray cluster, with an engine in each worker."""

import os
from collections.abc import Callable
from typing import Any

from anybit._core import Error, Unsupported
from anybit.batch import lines
from anybit.server.service import Service
from anybit.server.tools import Json

#: How often a line is tried again after its worker has died.
_RETRIES = 5


class _Worker:
    def __init__(self, start: Callable[[int], Service], threads: int) -> None:
        self._service = start(threads)

    async def answer(self, line: lines.Line) -> Json:
        return await lines.answer(self._service, line)


class Cluster:
    """`start(threads)` runs in each worker, and again if Ray has had to restart that."""

    def __init__(self, address: str, start: Callable[[int], Service], threads: int | None) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise Unsupported("--ray needs Ray: pip install 'anybit[ray]'") from None
        try:
            ray.init(address, logging_level="error", log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise Error(f"cannot reach a Ray cluster at {address}: {error}") from None
        self._failure = ray.exceptions.RayError
        cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        threads = threads or min(filter(None, cores), default=1)
        kind: Any = ray.remote(_Worker)
        kind = kind.options(num_cpus=threads, max_restarts=-1, max_task_retries=_RETRIES)
        count = sum(on_node // threads for on_node in cores)
        if count == 0:
            raise Error(f"no node of the Ray cluster has {threads} CPUs")
        self.workers = [kind.remote(start, threads) for _ in range(count)]
        self._busy = [0] * count

    async def answer(self, line: lines.Line) -> Json:
        least = self._busy.index(min(self._busy))
        self._busy[least] += 1
        try:
            return dict(await self.workers[least].answer.remote(line))
        except self._failure as error:
            raise Error(f"a Ray worker failed: {str(error).strip().splitlines()[-1]}") from None
        finally:
            self._busy[least] -= 1
