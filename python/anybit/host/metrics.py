"""What `/metrics` shows, for Prometheus."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from anybit.llm.generation import Generation

_OF_THE_ENGINE = {
    "running": "Answers that are being computed.",
    "waiting": "Answers that wait for their turn or for memory.",
    "held_bytes": "Keys and values that answers hold.",
    "idle_bytes": "Keys and values that are kept for reuse.",
    "budget_bytes": "The most that keys and values may take.",
    "steps": "Passes through the model so far.",
    "set_aside": "How often an answer gave up its memory to an older one.",
}


class Counted(Protocol):
    @property
    def stats(self) -> dict[str, int]: ...


class Metrics:
    def __init__(self, services: Callable[[], Sequence[Counted]] = tuple) -> None:
        """It adds up the figures of the models that are loaded."""

        def total(name: str) -> int:
            return sum(service.stats.get(name, 0) for service in services())

        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="anybit", registry=self.registry)
        self.requests = counter("requests", "HTTP requests that were answered.", ["status"])
        self._tokens = counter("tokens", "Tokens of the answers that have ended.", ["kind"])
        self._first_token = Histogram(
            "anybit_first_token_seconds",
            "From the request to its first token.",
            buckets=[0.05 * 2**i for i in range(13)],
            registry=self.registry,
        )
        for name, meaning in _OF_THE_ENGINE.items():
            gauge = Gauge(f"anybit_{name}", meaning, registry=self.registry)
            gauge.set_function(partial(total, name))
        models = Gauge("anybit_models", "Models that are loaded.", registry=self.registry)
        models.set_function(lambda: len(services()))

    def count_read(self, tokens: int) -> None:
        self._tokens.labels("prompt").inc(tokens)

    def count_warmed(self, tokens: int) -> None:
        self._tokens.labels("warmed").inc(tokens)

    def count(self, generation: Generation) -> None:
        self.count_read(generation.prompt_tokens)
        self._tokens.labels("cached").inc(generation.reused_prefix_len)
        self._tokens.labels("generated").inc(len(generation.tokens))
        self._tokens.labels("guessed").inc(generation.guessed_right)
        if generation.tokens:
            self._first_token.observe(generation.prefill_seconds)
