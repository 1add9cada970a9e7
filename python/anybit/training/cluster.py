"""The passes of a step on a Ray cluster. Their gradients are summed in order, as on one machine."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from anybit import _core
from anybit._core import Error
from anybit.system.cluster import Cluster
from anybit.training.trainer import Example, Trainer

if TYPE_CHECKING:
    from anybit.training.trainer import Vector


class _Worker:
    def __init__(self, start: Callable[[], Trainer], threads: int) -> None:
        _core.set_num_threads(threads)
        self._trainer = start()

    def ready(self) -> str:
        return self._trainer._core.key

    def run(
        self, key: str, parameters: "Vector", pack: list[Example]
    ) -> tuple[list[float], "Vector"]:
        if key != self.ready():
            raise Error("it has other weights or another arithmetic than this machine")
        self._trainer._core.state()[0][:] = parameters
        return next(self._trainer._gradients([pack]))


class Passes:
    """Stands in for `Trainer._gradients`. `start` makes the same trainer in each worker."""

    def __init__(
        self, address: str, trainer: Trainer, start: Callable[[], Trainer], threads: int | None
    ) -> None:
        self._core = trainer._core
        self._cluster = Cluster(address, _Worker, start, threads)
        self._loop = asyncio.new_event_loop()
        self.workers = len(self._cluster.workers)

    def __call__(self, packs: list[list[Example]]) -> Iterator[tuple[list[float], "Vector"]]:
        shared = self._core.key, self._cluster.share(self._core.state()[0])
        calls = (self._cluster.call("run", *shared, pack, doing="trained") for pack in packs)
        # Only a few gradients wait for their turn.
        begun = deque(map(self._loop.create_task, islice(calls, 2 * self.workers)))
        while begun:
            yield self._loop.run_until_complete(begun.popleft())
            begun += map(self._loop.create_task, islice(calls, 1))

    def close(self) -> None:
        waiting = asyncio.all_tasks(self._loop)
        for task in waiting:
            task.cancel()
        if waiting:
            self._loop.run_until_complete(asyncio.gather(*waiting, return_exceptions=True))
        self._cluster.disconnect()
        self._loop.close()
