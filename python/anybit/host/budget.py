"""How much of a server's memory a model is given."""

from dataclasses import dataclass

from anybit.host.offers import Offer
from anybit.protocols.errors import Refusal
from anybit.system.terminal import format_bytes

#: For Python, the requests, and a model's passing needs while it loads.
_SERVER_BYTES = 100 * 10**6
#: A model for speech has room for so many at once.
_RECORDINGS = 8


@dataclass(frozen=True)
class Budget:
    total: int
    #: Whether the owner has given the total. If not, a larger model is tried by itself.
    is_stated: bool = False
    #: For each model's keys and values.
    each: int | None = None

    @property
    def for_models(self) -> int:
        return self.total - _SERVER_BYTES

    def share(self, offer: Offer) -> tuple[int, int | None]:
        """All that the model is counted as, and the part of that for its keys and values."""
        report = offer.report
        # The second term is for a pass through the model, and the third for tokenizer and logits.
        fixed = report["weight_bytes"] + report["tower_bytes"] + 2**26 + 1024 * report["vocab_size"]
        fixed += 2 * report["fixed_state_bytes"] + sum(one.size for one in offer.adapters)
        contexts = {"generation": 1, "transcription": _RECORDINGS}.get(report["task"], 0)
        per_token = report["state_bytes_per_token"] * bool(contexts)
        whole = per_token * (report["context_length"] + 32) * contexts
        state = (self.each if whole else 0) or min(whole, self.total // 4, self.for_models - fixed)
        if fixed + max(state, min(whole, 1024 * per_token)) <= self.for_models:
            return fixed + state, state or None
        if self.is_stated:
            least = _SERVER_BYTES + fixed + (self.each or 1024 * per_token)
            raise Refusal(
                400,
                f"{offer.name} needs {format_bytes(least)} of memory with the server, "
                f"and --total-memory is {format_bytes(self.total)}",
                "model",
            )
        return self.for_models, self.each
