"""How each family of models sets its reasoning apart from its answer."""

from collections.abc import Callable
from dataclasses import dataclass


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


def find_thinking(is_token: Callable[[str], bool]) -> Thinking:
    return next((one for one in (HARMONY, GEMMA, MISTRAL) if is_token(one.start)), TAGS)


def may_reason(template: str) -> bool:
    return any(one.start in template for one in (HARMONY, GEMMA, MISTRAL, TAGS))
