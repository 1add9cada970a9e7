"""A text as it is generated."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from anybit import _core
from anybit.choices import StopReason
from anybit.llm.request import Request


class ScoredToken(NamedTuple):
    """Log probabilities are the model's own: before any temperature, penalty or schema."""

    token: int
    logprob: float
    #: The likeliest tokens in its place with their log probabilities, best first.
    alternatives: list[tuple[int, float]]


class Piece(NamedTuple):
    text: str
    #: The tokens that begin in it, each after its place in the whole text.
    tokens: list[tuple[int, ScoredToken]]


class Generation(Iterator[str]):
    """What `Model.generate` gives: an iterator over pieces of text, each of whole characters.

    `text`, `tokens` and the figures cover what has been generated so far.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._stats = _core.GenerationStats()
        self._pieces: deque[Piece] = deque()
        self._held: list[tuple[int, ScoredToken]] = []
        self._ended: StopReason | None = None
        self.seed = request.seed
        self.prompt = request.prompt
        self.is_scored = request.options.logprobs is not None or request.options.score_prompt
        self.text = ""
        #: Those of a stop string are among them, and an end token is not.
        self.tokens: list[int] = []
        #: With the option `logprobs`, one for each of `tokens`.
        self.logprobs: list[ScoredToken] = []
        #: With `score_prompt`, one for each token of the prompt but the first.
        self.prompt_logprobs: list[ScoredToken] = []

    def _advance(self) -> None:
        """Returns once there may be another piece, or an end."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop generating, from any thread. The stop reason is then `cancelled`."""
        raise NotImplementedError

    def _give(self, text: str, *, last: bool = False) -> None:
        self.text += text
        count = sum(last or place < len(self.text) for place, _ in self._held)
        if text or count:
            self._pieces.append(Piece(text, self._held[:count]))
            del self._held[:count]

    def _end(self, reason: StopReason) -> None:
        stops = self._request.stops
        if stops.found is None:
            text = stops.add(self._request.stream.finish())
            self._give(text + stops.held, last=stops.found is None)
        self._ended = reason if stops.found is None else "stop_string"

    def _take(self, update: _core.Update) -> None:
        request = self._request
        self._stats = update.stats
        self.prompt_logprobs += map(ScoredToken._make, update.prompt)
        for scored in map(ScoredToken._make, update.tokens):
            self._held.append((len(self.text) + len(request.stops.held), scored))
            if self.is_scored:
                self.logprobs.append(scored)
            if scored.token in request.scored_ends:
                return self._end("end_token")
            self.tokens.append(scored.token)
            self._give(request.stops.add(request.stream.add(scored.token)))
            if request.stops.found is not None:
                return self._end("stop_string")
        update.raise_error()
        return None if self._stats.stop_reason == "running" else self._end(self._stats.stop_reason)

    def __next__(self) -> str:
        while True:
            ended = self._ended  # Read first: another thread adds the last piece before it ends.
            if self._pieces:
                if text := self._pieces.popleft().text:
                    return text
            elif ended:
                self._raise_error()
                raise StopIteration
            else:
                self._advance()

    def _raise_error(self) -> None:
        """For one that has failed in another thread."""

    def finish(self) -> str:
        """Generate the rest, and return the whole text."""
        for _ in self:
            pass
        return self.text

    @property
    def stop_reason(self) -> StopReason:
        return self._ended or "running"

    @property
    def stop_string(self) -> str | None:
        """The one that ended the text."""
        return self._request.stops.found

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt)

    @property
    def reused_prefix_len(self) -> int:
        """How many tokens of the prompt did not have to be computed."""
        return self._stats.reused_prefix_len

    @property
    def guessed_right(self) -> int:
        """How many tokens came from speculation, and so needed no pass of their own."""
        return self._stats.guessed_right

    @property
    def prefill_seconds(self) -> float:
        """The time to the first token."""
        return self._stats.prefill_seconds

    @property
    def prefill_tokens_per_s(self) -> float:
        seconds = self.prefill_seconds
        return (self.prompt_tokens - self.reused_prefix_len) / seconds if seconds else 0.0

    @property
    def decode_tokens_per_s(self) -> float:
        """0 until there is a second token: the first comes with the prompt."""
        steps = self._stats.decode_steps
        return steps / self._stats.decode_seconds if steps else 0.0


class SessionGeneration(Generation):
    """Computed by the thread that iterates. Without `core`, it was cancelled in its prompt."""

    def __init__(
        self, request: Request, core: _core.Generation | None, cancel: threading.Event | None
    ) -> None:
        super().__init__(request)
        self._core = core
        self._cancel = cancel
        self._turn = threading.Lock()
        if core is None:
            self._end("cancelled")
        else:
            self._stats = core.stats

    def _advance(self) -> None:
        with self._turn:
            if core := self._core:
                if self._cancel and self._cancel.is_set():
                    self._end("cancelled")
                else:
                    self._take(core.next())
            if self._ended:
                self._core = None

    def close(self) -> None:
        self._cancel = threading.Event()
        self._cancel.set()
        self._advance()
