"""A text as it is generated."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from anybit import _core
from anybit.choices import StopReason
from anybit.llm.request import Request
from anybit.text.dialect.parts import Part, message_of, settled


class ScoredToken(NamedTuple):
    """Log probabilities are the model's own: before any temperature, penalty or schema."""

    token: int
    logprob: float
    #: The likeliest tokens in its place with their log probabilities, best first.
    alternatives: list[tuple[int, float]]


class Piece(NamedTuple):
    #: What it adds to `Generation.text`.
    text: str
    #: The tokens that begin in it, each after its place in all that the model has written.
    tokens: list[tuple[int, ScoredToken]]
    part: Part


class ToolCall(NamedTuple):
    """A function that the model wants called. Its result's `tool_call_id` is this `id`."""

    id: str
    name: str
    arguments: dict[str, Any]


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
        self._reader = request.form.reader()
        self._parts: list[Part] = []
        #: How many characters the model has written, and how many of those are in pieces.
        self._written = self._given = 0
        self._has_answer = False
        thinking = request.form.thinking
        self._shows_reasoning = (
            thinking is not None
            and not request.form.has_preamble
            and (not thinking.is_special or thinking.start in request.options.keep_special)
        )
        self.seed = request.seed
        self.prompt = request.prompt
        self.is_scored = request.options.logprobs is not None or request.options.score_prompt
        #: Without tool calls, and without reasoning that special tokens set apart.
        self.text = ""
        #: Those of a stop string are among them, and an end token is not.
        self.tokens: list[int] = []
        #: The one that ended the answer, if one did.
        self.end_token: int | None = None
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

    def _give(self, part: Part, *, last: bool = False) -> None:
        """A token that reaches past some markup belongs to what follows."""
        shows = part.kind == "text" or (self._shows_reasoning and not self._has_answer)
        self._has_answer |= part.kind in ("text", "call") and bool(part.written)
        text = part.written if shows and part.kind != "call" else ""
        self.text += text
        self._given += len(part.written)
        count = sum(last or place < self._given for place, _ in self._held)
        end = self._held[count][0] if count < len(self._held) else self._written
        count -= part.kind == "markup" and count > 0 and end > self._given
        if part.written or part.text or part.done or count:
            self._parts.append(part)
            self._pieces.append(Piece(text, self._held[:count], part))
            del self._held[:count]

    def _give_text(self, text: str, *, last: bool = False) -> None:
        self._give(Part("text", text, text), last=last)

    def _read(self, text: str, *, last: bool = False) -> None:
        """Only the answer's text is searched for stop strings."""
        stops = self._request.stops
        self._written += len(text)
        for part in self._reader.add(text, last=last) if self._reader else [Part("text", text, "")]:
            self._give_text(stops.add(part.text) if part.kind == "text" else stops.release())
            if stops.stop_at(part.written.strip() * (part.kind == "markup")):
                return
            if part.kind != "text":
                self._give(part)
        if last:
            self._give_text(stops.release(), last=self._has_answer or not self._parts)

    def _show_broken_calls(self) -> None:
        whole = {part.id for part in self._parts if part.done}
        if text := "".join(p.written for p in self._parts if p.id and p.id not in whole):
            self.text += text
            self._pieces.append(Piece(text, [], Part("markup", "", "")))

    def _end(self, reason: StopReason) -> None:
        stops = self._request.stops
        if stops.found is None:
            self._read(self._request.stream.finish(), last=True)
            self._show_broken_calls()
        self._ended = reason if stops.found is None else "stop_string"

    def _take(self, update: _core.Update) -> None:
        request = self._request
        self._stats = update.stats
        self.prompt_logprobs += map(ScoredToken._make, update.prompt)
        for scored in map(ScoredToken._make, update.tokens):
            self._held.append((self._written, scored))
            if self.is_scored:
                self.logprobs.append(scored)
            if scored.token in request.scored_ends:
                self.end_token = scored.token
                return self._end("end_token")
            self.tokens.append(scored.token)
            self._read(request.stream.add(scored.token))
            if request.stops.found is not None:
                return self._end("stop_string")
        update.raise_error()
        self.end_token = self._stats.end_token
        return None if self._stats.stop_reason == "running" else self._end(self._stats.stop_reason)

    def _next_piece(self) -> Piece | None:
        while True:
            ended = self._ended  # Read first: another thread adds the last piece before it ends.
            if self._pieces:
                return self._pieces.popleft()
            if ended:
                self._raise_error()
                return None
            self._advance()

    def read_pieces(self) -> Iterator[Piece]:
        """As iterating does, but with the tokens, the reasoning, and the calls as they come."""
        return iter(self._next_piece, None)

    def __next__(self) -> str:
        return next(piece.text for piece in self.read_pieces() if piece.text)

    def _raise_error(self) -> None:
        """For one that has failed in another thread."""

    def finish(self) -> str:
        """Generate the rest, and return the whole text."""
        for _ in self:
            pass
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the conversation's next message. It has the `content` without any
        reasoning, and may have `reasoning_content` and `tool_calls`."""
        return message_of(settled(self._parts))

    @property
    def reasoning(self) -> str:
        return str(self.message.get("reasoning_content", ""))

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that are whole so far. One that was cut off becomes text."""
        if not self._request.form.syntax:
            return []
        return [
            ToolCall(call["id"], **call["function"]) for call in self.message.get("tool_calls", ())
        ]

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

    def outcome(self) -> dict[str, Any]:
        """The answer and its figures, as `anybit run --json` has them."""
        names = """text message tokens stop_reason seed prompt_tokens reused_prefix_len
            prefill_tokens_per_s decode_tokens_per_s guessed_right"""
        scores = {"logprobs": [scored._asdict() for scored in self.logprobs]}
        return {name: getattr(self, name) for name in names.split()} | (
            scores if self.is_scored else {}
        )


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
