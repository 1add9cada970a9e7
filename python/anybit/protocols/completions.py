"""OpenAI's /v1/completions, and what /v1/chat/completions shares with it."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, ClassVar

from pydantic import Field, StrictInt

from anybit._core import InvalidArgument
from anybit.llm.generation import ScoredToken
from anybit.protocols.call import Call, interleave, new_id
from anybit.protocols.exchange import Ask, Reply
from anybit.protocols.fields import Fields, Items
from anybit.text.dialect.tools import Json
from anybit.text.tokenizer import TextStream

Alternatives = Annotated[int, Field(ge=0, le=100)]
TokenIds = Annotated[Items[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(min_length=1)]


class StreamOptions(Fields):
    include_usage: bool | None = None


def spelling(data: bytes) -> str:
    """A token as text. A part of a character is written as OpenAI writes it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, -9999.0)


class WithChoices(Call):
    #: The beginning of an answer's id, and what it and its chunks are called.
    names: ClassVar[tuple[str, str, str]]
    last_data = "[DONE]"

    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream_options: StreamOptions | None = None

    @abstractmethod
    def choice(self, index: int, reply: Reply) -> Json: ...

    @abstractmethod
    def chunks(self, index: int, reply: Reply) -> AsyncIterator[Json]: ...

    def _head(self, model: str, kind: str, replies: Sequence[Reply]) -> Json:
        return {
            "id": new_id(self.names[0]),
            "object": kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": replies[0].ask.system_fingerprint,
        }

    def _usage(self, replies: Sequence[Reply]) -> Json:
        firsts = [reply.generation for reply in replies[:: self.n]]
        prompt = sum(generation.prompt_tokens for generation in firsts)
        answer = sum(len(reply.generation.tokens) for reply in replies)
        thought = sum(reply.reasoning_tokens for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(g.reused_prefix_len for g in firsts)},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }

    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        choices = [self.choice(index, reply) for index, reply in enumerate(replies)]
        return self._head(model, self.names[1], replies) | {
            "choices": choices,
            "usage": self._usage(replies),
        }

    async def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        counted = self.stream_options is not None and self.stream_options.include_usage
        head = self._head(model, self.names[2], replies) | ({"usage": None} if counted else {})
        async for choice in interleave([self.chunks(*numbered) for numbered in enumerate(replies)]):
            yield head | {"choices": [choice]}
        if counted:
            yield head | {"choices": [], "usage": self._usage(replies)}


def finish_reason(reply: Reply) -> str:
    return "length" if reply.cut_off else "tool_calls" if reply.calls else "stop"


class Completion(WithChoices):
    names = ("cmpl-", "text_completion", "text_completion")

    prompt: str | Annotated[Items[str], Field(min_length=1)] | TokenIds | Items[TokenIds]
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: str | None = None

    @property
    def _prompts(self) -> Sequence[str | Sequence[int]]:
        alone = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if alone else self.prompt  # type: ignore[list-item, return-value]

    def ask(self) -> Ask:
        if self.best_of not in (None, self.n or 1):
            raise InvalidArgument("best_of: anybit does not support this")
        if self.suffix and self.echo:
            raise InvalidArgument("echo cannot go with a suffix")
        options = self.options(
            usual_tokens=16,
            suffix=self.suffix or None,
            logprobs=self.logprobs,
            score_prompt=bool(self.echo) and self.logprobs is not None,
        )
        return Ask(self.model, options, prompts=self._prompts, n=self.n or 1)

    def _prompt_text(self, index: int, reply: Reply) -> str:
        prompt = self._prompts[index // (self.n or 1)]
        return prompt if isinstance(prompt, str) else reply.tokenizer.decode(prompt)

    @staticmethod
    def _scored_prompt(reply: Reply, text: str) -> list[tuple[int, ScoredToken]]:
        """The first token has no score, and so no alternatives either."""
        generation, tokenizer = reply.generation, reply.tokenizer
        hidden = (token for token in set(generation.prompt) if not tokenizer.decode([token]))
        spellings = (tokenizer.decode([token], keep_special=True) for token in hidden)
        stream = TextStream(tokenizer, keep_special=[one for one in spellings if one in text])
        places = accumulate((len(stream.add(token)) for token in generation.prompt), initial=0)
        first = ScoredToken(generation.prompt[0], float("inf"), [])
        return list(zip(places, [first, *generation.prompt_logprobs], strict=False))

    def _logprobs(self, reply: Reply, tokens: Sequence[tuple[int, ScoredToken]]) -> Json | None:
        def name(token: int) -> str:
            return spelling(reply.tokenizer.token_bytes(token))

        def top(scored: ScoredToken) -> dict[str, float]:
            found: dict[str, float] = {}
            for token, logprob in (*scored.alternatives, scored[:2]):
                found.setdefault(name(token), finite(logprob))
            return found

        if self.logprobs is None:
            return None
        return {
            "tokens": [name(scored.token) for _, scored in tokens],
            "token_logprobs": [finite(s.logprob) if s.logprob <= 0 else None for _, s in tokens],
            "top_logprobs": [top(s) if s.logprob <= 0 else None for _, s in tokens],
            "text_offset": [place for place, _ in tokens],
        }

    def _choice(
        self, index: int, reply: Reply, pieces: slice, *, first: bool, reason: str | None
    ) -> Json:
        prompt = self._prompt_text(index, reply) if self.echo else ""
        text = "".join(piece.text for piece in reply.pieces[pieces])
        tokens = [(len(prompt) + at, s) for piece in reply.pieces[pieces] for at, s in piece.tokens]
        if first and self.echo:
            text = prompt + text
            tokens[:0] = self._scored_prompt(reply, prompt) if self.logprobs is not None else []
        logprobs = self._logprobs(reply, tokens)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def choice(self, index: int, reply: Reply) -> Json:
        return self._choice(index, reply, slice(None), first=True, reason=finish_reason(reply))

    async def chunks(self, index: int, reply: Reply) -> AsyncIterator[Json]:
        async def chunk(pieces: slice, reason: str | None, *, first: bool) -> Json:
            make = partial(self._choice, index, reply, pieces, first=first, reason=reason)
            return await asyncio.to_thread(make) if first and self.echo else make()

        async for _ in reply.steps():
            yield await chunk(slice(-1, None), None, first=len(reply.pieces) == 1)
        yield await chunk(slice(0), finish_reason(reply), first=not reply.pieces)
