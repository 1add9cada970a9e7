"""How each family of models sets its reasoning apart from its answer."""

from dataclasses import dataclass

from anybit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Thinking:
    #: The token that opens the reasoning, the text that follows it, and the token that closes it.
    start: str
    title: str
    end: str
    #: If not empty, the model always reasons, and this stands between that and the answer.
    then: str = ""
    #: The special tokens among all that.
    markers: tuple[str, ...] = ()


TAGS = Thinking("<think>", "", "</think>")
GEMMA = Thinking("<|channel>", "thought", "<channel|>", markers=("<|channel>", "<channel|>"))
#: gpt-oss writes several messages, each with a header that names its channel.
HARMONY = Thinking(
    "<|channel|>",
    "analysis<|message|>",
    "<|end|>",
    "<|start|>assistant<|channel|>final<|message|>",
    ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
)


def find_thinking(tokenizer: Tokenizer) -> Thinking:
    return next((t for t in (HARMONY, GEMMA) if tokenizer.token_id(t.start) is not None), TAGS)
