"""What every protocol asks for, and what it gets back."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from anybit._core import InvalidArgument
from anybit.llm.engine import EngineGeneration
from anybit.llm.generation import Piece
from anybit.text.dialect.parts import Part, add_part, settled
from anybit.text.dialect.tools import Json, Tools
from anybit.text.tokenizer import Tokenizer

#: The most tokens and alternatives in all the answers to one request, and in its scored prompts.
LARGEST_ANSWER = 500_000


@dataclass(frozen=True)
class Ask:
    """Either a conversation, or prompts, which as a rule are continued as they are."""

    model: str | None
    #: For `anybit.Options`.
    options: Json
    messages: Sequence[Json] = ()
    prompts: Sequence[str | Sequence[int]] = ()
    tools: Tools = field(default_factory=Tools)
    n: int = 1
    #: An answer that has begun a second line ends so long after its first token.
    seconds: float | None = None
    #: Whether the options are complete, and a text becomes a message as for `Model.generate`.
    as_in_python: bool = False
    #: That of the service which has taken it.
    system_fingerprint: str = ""


def too_large() -> InvalidArgument:
    return InvalidArgument(
        f"the answer is too large: the limit is {LARGEST_ANSWER:,} tokens and alternatives in all; "
        "lower n, max_tokens or the number of log probabilities"
    )


class Reply:
    """One answer as it grows. With `is_capped`, it is an error if that reaches `max_tokens`."""

    def __init__(
        self, ask: Ask, generation: EngineGeneration, tokenizer: Tokenizer, *, is_capped: bool
    ) -> None:
        self.ask = ask
        self.generation = generation
        self.tokenizer = tokenizer
        self._is_capped = is_capped
        #: All so far but the markup, with the pieces of each joined.
        self.parts: list[Part] = []
        self.pieces: list[Piece] = []
        self.reasoning_tokens = 0

    async def steps(self) -> AsyncIterator[Piece]:
        tokens, first = 0, None
        async for piece in self.generation.pieces():
            self.pieces.append(piece)
            tokens, first = tokens + len(piece.tokens), first or time.monotonic()
            if piece.part.kind != "markup" and (piece.part.written or piece.part.id):
                add_part(self.parts, piece.part)
            if piece.part.kind == "reasoning":
                self.reasoning_tokens = tokens
            is_late = self.ask.seconds and time.monotonic() > first + self.ask.seconds
            if is_late and "\n" in piece.text:
                self.generation.close()
            yield piece
        if self._is_capped and self.generation.stop_reason == "max_tokens":
            raise too_large()

    async def finish(self) -> None:
        """For an answer that is sent whole. In that, a call that was cut off can become text."""
        async for _ in self.steps():
            if len(self.pieces) % 64 == 0:  # Pieces that have piled up would hold up the loop.
                await asyncio.sleep(0)
        self.parts = settled(self.parts)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.done]

    @property
    def cut_off(self) -> bool:
        return self.generation.stop_reason not in ("end_token", "stop_string")
