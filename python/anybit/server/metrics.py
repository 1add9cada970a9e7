"""What `/metrics` shows, for Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from anybit.llm.engine import Engine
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


class Metrics:
    def __init__(self, engine: Engine | None) -> None:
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
            gauge.set_function(partial(lambda key: engine.stats[key] if engine else 0, name))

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
