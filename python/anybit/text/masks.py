"""Computes a grammar's token masks beside the engine's steps, and within a budget.

A mask usually takes under a millisecond. With an ambiguous grammar each takes longer than the one
before, without end. An engine goes on with its other requests meanwhile, and the budget ends this.
"""

import os
import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from anybit._core import InvalidArgument

#: The CPU time that each token adds to an answer's budget, and the most that the budget holds.
SECONDS_PER_TOKEN, MOST_SECONDS = 0.05, 2.0
#: llguidance keeps the GIL while it takes a token, which stops every thread. That counts so often.
_GIL_WEIGHT = 25
#: After a token that has cost more, the answer's masks give way to other work.
_SLOW_SECONDS = 0.02


def _give_way() -> None:
    if sys.platform == "linux":  # Elsewhere, a priority belongs to the whole process.
        os.nice(10)


@cache
def _threads(*, slow: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=_give_way) if slow else ThreadPoolExecutor(2)


os.register_at_fork(after_in_child=_threads.cache_clear)


class Matcher:
    """llguidance's matcher for one answer, and its budget. `kind` names the grammar in errors."""

    def __init__(self, matcher: Any, kind: str) -> None:
        self._matcher = matcher
        self._kind = kind
        self._budget = MOST_SECONDS
        self._cost = 0.0
        self.is_slow = False

    def check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())
            raise InvalidArgument(f"the {self._kind} cannot be used: {reason:.400}")

    def take(self, token: int) -> None:
        start = time.thread_time()
        self._matcher.consume_token(token)
        self._cost += _GIL_WEIGHT * (time.thread_time() - start)

    def mask(self) -> bytes:
        start = time.thread_time()
        bits: bytes = self._matcher.compute_bitmask()
        cost, self._cost = self._cost + time.thread_time() - start, 0.0
        self.check()
        self.is_slow = cost > _SLOW_SECONDS
        # One token alone cannot use up the budget: a garbage collection may have run within it.
        self._budget = min(self._budget + SECONDS_PER_TOKEN, MOST_SECONDS)
        self._budget -= min(cost, MOST_SECONDS / 2)
        if self._budget < 0:
            raise InvalidArgument(
                f"the {self._kind} cannot be used: its token masks have passed their budget of "
                f"{SECONDS_PER_TOKEN * 1000:.0f} ms for each token; an ambiguous grammar does that"
            )
        return bits


class Filter:
    """Given the answer's last token, it returns a bit for each token that may follow."""

    def __init__(
        self, matcher: Matcher, masks: Callable[[Matcher], Generator[bytes, Any, None]]
    ) -> None:
        self._matcher = matcher
        self._next = masks(matcher).send
        self._coming: Future[bytes] | None = None

    def poll(self, token: int | None, seconds: float) -> bool:
        """Starts on that mask in another thread, and gives whether it is there within `seconds`."""
        slow = self._matcher.is_slow
        self._coming = self._coming or _threads(slow=slow).submit(self._next, token)
        if seconds and not slow:
            wait([self._coming], seconds)
        return self._coming.done()

    def __call__(self, token: int | None) -> bytes:
        coming, self._coming = self._coming, None
        return coming.result() if coming else self._next(token)
