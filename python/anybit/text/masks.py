"""Computes a grammar's token masks beside the engine's steps, and within a budget.

A mask usually takes under a millisecond. With an ambiguous grammar each takes longer than the one
before, without end. An engine goes on with its other requests meanwhile, and the budget ends this.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, Protocol

from anybit._core import InvalidArgument

#: In a grammar, this lets a model cut a text into any tokens. Else it is held to the usual ones.
ANY_TOKENS = '%llguidance {"no_forcing": true}'
#: The CPU time that each token adds to an answer's budget, and the most that the budget holds.
SECONDS_PER_TOKEN, MOST_SECONDS = 0.05, 2.0
#: llguidance keeps the GIL while it takes a token, which stops every thread. That counts so often.
_GIL_WEIGHT = 25
#: After a token that has cost more, the answer's masks give way to other work.
_SLOW_SECONDS = 0.02
#: llguidance recurses along a chain of rules. One of 200,000 characters takes about 20 MB.
_STACK_BYTES = 256 * 2**20
_stack_size_lock = threading.Lock()


def _give_way() -> None:
    if sys.platform == "linux":  # Elsewhere, a priority belongs to the whole process.
        os.nice(10)


@cache
def _threads(*, slow: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=_give_way) if slow else ThreadPoolExecutor(2)


os.register_at_fork(after_in_child=_threads.cache_clear)


def compile_grammar(vocabulary: Any, grammar: str) -> Any:
    """llguidance's matcher. It is made in a thread of its own, since a stack that overflows would
    end the process. Raises ValueError."""
    import llguidance

    def work() -> Any:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # A grammar that allows nothing shows here.
        return matcher

    with ThreadPoolExecutor(1) as thread, _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            compiled = thread.submit(work)
        finally:
            threading.stack_size(usual)
    if (matcher := compiled.result()).is_error():
        raise ValueError(_reason(matcher))
    return matcher


def _reason(matcher: Any) -> str:
    """An error in a grammar goes on with the grammar's lines."""
    return " ".join(re.split(r"\n +\d+ \|", matcher.get_error())[0].split())[:400]


class Matcher:
    """A compiled grammar's state in one answer, and its budget. `kind` names it in errors."""

    def __init__(self, compiled: Any, kind: str, lead: Sequence[int] = ()) -> None:
        """The tokens of `lead` must come first."""
        self._matcher = compiled.deep_copy()
        self._kind = kind
        self._lead = list(lead)
        self._budget = MOST_SECONDS
        self._cost = 0.0
        self.is_slow = False

    def take(self, *tokens: int) -> bool:
        """Gives whether the grammar allows them."""
        if self._lead:
            return [self._lead.pop(0)] == list(tokens)
        start = time.thread_time()
        allowed: bool = self._matcher.consume_tokens(list(tokens))
        self._cost += _GIL_WEIGHT * (time.thread_time() - start)
        return allowed

    def mask(self) -> int:
        """A bit for each token that may follow."""
        if self._lead:
            return 1 << self._lead[0]
        start = time.thread_time()
        bits: bytes = self._matcher.compute_bitmask()
        cost, self._cost = self._cost + time.thread_time() - start, 0.0
        if self._matcher.is_error():
            raise InvalidArgument(f"the {self._kind} cannot be used: {_reason(self._matcher)}")
        self.is_slow = cost > _SLOW_SECONDS
        # One token alone cannot use up the budget: a garbage collection may have run within it.
        self._budget = min(self._budget + SECONDS_PER_TOKEN, MOST_SECONDS)
        self._budget -= min(cost, MOST_SECONDS / 2)
        if self._budget < 0:
            raise InvalidArgument(
                f"the {self._kind} cannot be used: its token masks have passed their budget of "
                f"{SECONDS_PER_TOKEN * 1000:.0f} ms for each token; an ambiguous grammar does that"
            )
        return int.from_bytes(bits, "little")


class Masks(Protocol):
    @property
    def matchers(self) -> list[Matcher]:
        """Those whose masks the next token may need."""

    def instead_of_end(self) -> int | None:
        """The token that follows, if the model has picked an end token and may not end yet."""

    def next(self, token: int | None) -> bytes:
        """Given the answer's last token, a bit for each token that may follow."""


class Filter:
    """What the core asks for masks."""

    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self.instead_of_end = masks.instead_of_end
        self._coming: Future[bytes] | None = None

    def poll(self, token: int | None, seconds: float) -> bool:
        """Starts on that mask in another thread, and gives whether it is there within `seconds`."""
        if not self._coming and not self._masks.matchers:
            return True
        slow = any(matcher.is_slow for matcher in self._masks.matchers)
        self._coming = self._coming or _threads(slow=slow).submit(self._masks.next, token)
        if seconds and not slow:
            wait([self._coming], seconds)
        return self._coming.done()

    def __call__(self, token: int | None) -> bytes:
        coming, self._coming = self._coming, None
        return coming.result() if coming else self._masks.next(token)
