"""What all protocols share: one kind of request, the limit on the queue, and the metrics."""

import asyncio
import hashlib
import json
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from anybit._core import InvalidArgument
from anybit.llm.constraints import prompt_tail
from anybit.llm.engine import Engine, EngineGeneration
from anybit.llm.generation import Piece
from anybit.llm.loaded import LoadedModel
from anybit.llm.options import Options
from anybit.llm.request import encode
from anybit.llm.search import Found, Searcher
from anybit.server.call_grammar import grammar_of_calls
from anybit.server.errors import Refusal
from anybit.server.metrics import Metrics
from anybit.server.parts import Part, Splitter
from anybit.server.tools import HARMONY, HERMES, Json, Syntax, Tools, as_harmony, find_syntax, teach
from anybit.system.progress import Progress
from anybit.text import chat_template
from anybit.text.reasoning import find_thinking
from anybit.text.tokenizer import Tokenizer

#: The most tokens and alternatives in all the answers to one request, and in its scored prompts.
LARGEST_ANSWER = 500_000
#: If that leaves each answer fewer tokens than this, and it asks for more, it is refused at once.
_FAIR_LENGTH = 1024


@dataclass(frozen=True)
class Ask:
    """Either a conversation, or prompts that are continued as they are."""

    model: str | None
    #: For `anybit.Options`.
    options: Json
    messages: Sequence[Json] = ()
    prompts: Sequence[str | Sequence[int]] = ()
    tools: Tools = field(default_factory=Tools)
    n: int = 1


def _too_large() -> InvalidArgument:
    return InvalidArgument(
        f"the answer is too large: the limit is {LARGEST_ANSWER:,} tokens and alternatives in all; "
        "lower n, max_tokens or the number of log probabilities"
    )


def _room_for(prompts: Sequence[Sequence[Any]], options: Json, n: int) -> int | None:
    """The tokens that LARGEST_ANSWER leaves to each answer, if it might want more."""
    room = LARGEST_ANSWER // (n * (1 + (options.get("logprobs") or 0)))
    room = (room - sum(map(len, prompts)) * bool(options.get("score_prompt"))) // len(prompts)
    if (wanted := options["max_tokens"]) is not None and wanted <= room:
        return None
    if room < _FAIR_LENGTH:
        raise _too_large()
    return room


class Reply:
    """One answer as it grows. If it is cut off after `room` tokens, that is an error."""

    def __init__(
        self,
        generation: EngineGeneration,
        tokenizer: Tokenizer,
        splitter: Splitter | None,
        room: int | None,
    ) -> None:
        self._room = room
        self.generation = generation
        self.tokenizer = tokenizer
        self._splitter = splitter
        #: All so far, with neighbours of one kind joined, unless they are calls.
        self.parts: list[Part] = []
        self.pieces: list[Piece] = []
        self.reasoning_tokens = 0
        self._tokens = 0

    def _split(self, text: str, *, last: bool) -> list[Part]:
        parts = self._splitter.add(text, last=last) if self._splitter else [Part("text", text)]
        for part in parts:
            if part.kind != "call" and self.parts and self.parts[-1].kind == part.kind:
                self.parts[-1].text += part.text
            else:
                self.parts.append(replace(part))
            if part.kind == "reasoning":
                self.reasoning_tokens = self._tokens
        return parts

    async def steps(self) -> AsyncIterator[tuple[list[Part], Piece]]:
        """Each piece of text, and the parts that it completes."""
        async for piece in self.generation.pieces():
            self.pieces.append(piece)
            self._tokens += len(piece.tokens)
            yield self._split(piece.text, last=False), piece
        if self._room is not None and self.generation.stop_reason == "max_tokens":
            raise _too_large()
        if self._splitter:
            yield self._split("", last=True), Piece("", [])

    async def finish(self) -> None:
        async for _ in self.steps():
            if len(self.pieces) % 64 == 0:  # Pieces that have piled up would hold up the loop.
                await asyncio.sleep(0)

    def text_of(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def cut_off(self) -> bool:
        return self.generation.stop_reason not in ("end_token", "stop_string")


class Service:
    """For one event loop."""

    def __init__(self, engine: Engine | LoadedModel, name: str, queue: int) -> None:
        """A model that generates no text comes without an engine."""
        self._engine = engine if isinstance(engine, Engine) else None
        self.model = model = engine.model if isinstance(engine, Engine) else engine
        self.context_length = engine.context_length
        self.name = name
        self.metrics = Metrics(self._engine)
        self._queue = queue
        self._open = 0
        self._searching = ThreadPoolExecutor(1)
        # A bad file is refused now, and not in a request.
        self._tokenizers = list(map(model.tokenizer_for, (None, *model.adapters)))
        self._settings: object = model.sampling_defaults
        if self._engine is None:
            self._settings = model._searcher.settings
            self.context_length = model._searcher.settings.limit

    @cached_property
    def fingerprint(self) -> str:
        """Of all that shapes an answer besides its request, but for the CPU's last bits."""
        backends = sorted({placement["backend"] for placement in self.model.placements})
        texts = [tokenizer.fingerprint() for tokenizer in self._tokenizers]
        parts = [self.model._core.identity, backends, texts, self._settings]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            route = "embeddings" if self.model.task == "embedding" else "rerank"
            raise InvalidArgument(f"{self.name} generates no text; it answers at /v1/{route}")
        return self._engine

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def adapter_for(self, model: str | None) -> str | None:
        """Without adapters any name will do, as many clients insist on their own."""
        adapters = self.model.adapters
        if model in adapters:
            return model
        if adapters and model not in (None, self.name, self.name.rpartition("/")[2]):
            known = ", ".join([self.name, *adapters])
            raise Refusal(404, f"no model is named {model!r:.80}; there are: {known}", "model")
        return None

    def _conversation(
        self, ask: Ask, tokenizer: Tokenizer
    ) -> tuple[list[Json], Json, Syntax | None]:
        """The messages and options for this template, and the syntax of the calls to look for."""
        tools = ask.tools
        options: Json = ask.options | {
            "think_first": True,
            "keep_special": find_thinking(tokenizer).markers,
        }
        offered = bool(tools.functions)
        syntax = find_syntax(
            chat_template.choose(tokenizer.chat_templates, None, has_tools=offered)
        )
        messages = list(map(as_harmony, ask.messages) if syntax is HARMONY else ask.messages)
        if syntax is None and (
            offered or any(m["role"] == "tool" or m.get("tool_calls") for m in messages)
        ):
            messages = teach(messages, tools if tools.may_call else Tools())
        elif offered and tools.may_call:
            given = options.get("template_args") or {}
            options["template_args"] = given | {"tools": tools.for_template(syntax)}
        if not (tools.must_call or (offered and tools.may_call)):
            return messages, options, None
        syntax = syntax or HERMES
        options["keep_special"] += syntax.markers
        if tools.must_call:
            ids = {marker: tokenizer.token_id(marker) for marker in syntax.markers}
            special = {m: t for m, t in ids.items() if t is not None and tokenizer.is_control(t)}
            if other := next((k for k in ("regex", "choices", "grammar") if k in options), None):
                raise InvalidArgument(f"tool_choice requires a call, so it cannot go with {other}")
            options |= {"schema": None, "grammar": grammar_of_calls(syntax, tools, special)}
            options["think_first"] = syntax is not HARMONY  # Its grammar has the reasoning.
        return messages, options, syntax

    def count_tokens(self, ask: Ask) -> int:
        tokenizer = self.engine.model.tokenizer_for(self.adapter_for(ask.model))
        messages, options, _ = self._conversation(ask, tokenizer)
        return len(encode(tokenizer, messages, Options(**options), context_length=2**20).tokens)

    def _start(self, ask: Ask) -> list[Reply]:
        adapter = self.adapter_for(ask.model)
        tokenizer = self.engine.model.tokenizer_for(adapter)

        prompts: Sequence[Sequence[Any]]
        if ask.messages:
            messages, options, syntax = self._conversation(ask, tokenizer)
            prompts = [messages]
        else:
            most, options = self.model.context_length, ask.options
            prompts = [
                tokenizer.encode(prompt, context_length=most) if isinstance(prompt, str) else prompt
                for prompt in ask.prompts
            ]
        if options.get("logprobs") is not None:
            tokenizer.token_bytes(0)  # The first call is slow, and may be refused.
        room = _room_for(prompts, options, ask.n)
        options = options | {"adapter": adapter, "max_tokens": room or options["max_tokens"]}
        generations = self.engine.submit_many(prompts, n=ask.n, **options)
        if not ask.messages:
            return [Reply(generation, tokenizer, None, room) for generation in generations]
        style = find_thinking(tokenizer)
        thinking = prompt_tail(tokenizer, generations[0].prompt).endswith(style.start + style.title)
        splitter = partial(Splitter, syntax, ask.tools, thinking=thinking, style=style)
        return [Reply(generation, tokenizer, splitter(), room) for generation in generations]

    def _admit(self, count: int) -> None:
        if count > self._queue:
            raise InvalidArgument(f"it asks for {count} answers, and the limit is {self._queue}")
        if self._open + count > self._queue:
            raise Refusal(429, f"the queue is full: it holds {self._queue} answers; try again")
        self._open += count

    async def search(self, model: str | None, find: Callable[[Searcher, Progress], Found]) -> Found:
        """One request at a time. If it is cancelled, its work ends with the next batch."""
        if self.adapter_for(model):
            raise InvalidArgument("an adapter that has a name is only for generating text")
        left = threading.Event()

        def check(*_: int) -> None:
            if left.is_set():
                raise asyncio.CancelledError

        self._admit(1)
        try:
            work = self._searching.submit(lambda: find(self.model._searcher, check))
            found = await asyncio.wrap_future(work)
        finally:
            self._open -= 1
            left.set()
        self.metrics.count_read(found.tokens)
        return found

    @asynccontextmanager
    async def answering(
        self, make_ask: Callable[[], Ask], scope: Sequence[str | None]
    ) -> AsyncIterator[list[Reply]]:
        """The replies, which have been started. However this is left, their work ends.

        They share computed prefixes only with the requests that have the same `scope`.
        """
        ask = await asyncio.to_thread(make_ask)
        ask.options["cache_scope"] = hashlib.sha256(json.dumps(scope).encode()).hexdigest()
        count = max(len(ask.prompts), 1) * ask.n
        self._admit(count)

        def leave(started: "asyncio.Future[list[Reply]]") -> None:
            self._open -= count
            if not started.cancelled() and not started.exception():
                for reply in started.result():
                    reply.generation.close()
                    self.metrics.count(reply.generation)

        # Tokenizing and compiling a schema take a while, and a thread cannot be interrupted.
        starting = asyncio.ensure_future(asyncio.to_thread(self._start, ask))
        try:
            yield await asyncio.shield(starting)
        finally:
            if starting.done():
                leave(starting)
            else:
                starting.add_done_callback(leave)
