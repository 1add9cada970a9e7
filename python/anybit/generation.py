"""A text as it is generated."""

from collections.abc import Iterator

from anybit import _core
from anybit.choices import StopReason
from anybit.tokenizer import TextStream


class Generation(Iterator[str]):
    """What `Model.generate` gives: an iterator over pieces of text, each of whole characters.

    `text`, `tokens` and the figures cover what has been generated so far.
    """

    def __init__(self, generation: _core.Generation, stream: TextStream, seed: int) -> None:
        self._generation = generation
        self._stream = stream
        self.seed = seed
        self.text = ""
        self.tokens: list[int] = []

    def __next__(self) -> str:
        piece = ""
        while not piece and (token := self._generation.next()) is not None:
            self.tokens.append(token)
            piece = self._stream.add(token)
        piece = piece or self._stream.finish()
        if not piece:
            raise StopIteration
        self.text += piece
        return piece

    def finish(self) -> str:
        """Generate the rest, and return the whole text."""
        for _ in self:
            pass
        return self.text

    @property
    def stop_reason(self) -> StopReason:
        return self._generation.stop_reason

    @property
    def prompt_tokens(self) -> int:
        return self._generation.prompt_tokens

    @property
    def reused_prefix_len(self) -> int:
        """How many tokens of the prompt did not have to be computed."""
        return self._generation.reused_prefix_len

    @property
    def prefill_tokens_per_s(self) -> float:
        return (self.prompt_tokens - self.reused_prefix_len) / self._generation.prefill_seconds

    @property
    def decode_tokens_per_s(self) -> float:
        """0 until there is a second token: the first comes with the prompt."""
        steps = self._generation.decode_steps
        return steps / self._generation.decode_seconds if steps else 0.0
