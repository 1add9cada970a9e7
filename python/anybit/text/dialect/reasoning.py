"""How each family of models sets its reasoning apart from its answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Thinking:
    #: The token that opens the reasoning, the text that follows it, and the token that closes it.
    start: str
    title: str
    end: str
    #: Whether those are special tokens, which a model writes for no other purpose.
    is_special: bool = True
    #: For a model that writes several messages, each with a header: what stands between two of
    #: them, what ends a header, and the header of the answer. Such a model always reasons.
    between: str = ""
    header_end: str = ""
    answer: str = ""
    #: What models write before `end`. Without it, they take `end` for the end of their turn.
    before_end: str = ""

    @property
    def opening(self) -> str:
        return self.start + self.title

    @property
    def is_addressed(self) -> bool:
        """Whether `start` is ordinary text, which counts only at the beginning of a message."""
        return self.start.startswith(" ")


TAGS = Thinking("<think>", "", "</think>", is_special=False, before_end="\n")
GEMMA = Thinking("<|channel>", "thought", "<channel|>")
MISTRAL = Thinking("[THINK]", "", "[/THINK]")
#: gpt-oss's.
HARMONY = Thinking(
    "<|channel|>",
    "analysis<|message|>",
    "<|end|>",
    between="<|start|>assistant",
    header_end="<|message|>",
    answer="<|channel|>final<|message|>",
)
#: Muse Glimmer's.
TO_SELF = replace(
    HARMONY, start=" to=", title="self<|message|>", end="<|eom|>", answer=" to=user<|message|>"
)


def find_thinking(is_token: Callable[[str], bool]) -> Thinking:
    usual = TO_SELF if is_token(TO_SELF.end) and is_token(TO_SELF.header_end) else TAGS
    return next((one for one in (HARMONY, GEMMA, MISTRAL) if is_token(one.start)), usual)


def may_reason(template: str) -> bool:
    signs = (TO_SELF.opening, *(one.start for one in (HARMONY, GEMMA, MISTRAL, TAGS)))
    return any(sign in template for sign in signs)
