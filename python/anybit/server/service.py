"""What all protocols share: one kind of request, the limit on the queue, and the metrics."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from anybit import chat_template
from anybit._core import InvalidArgument
from anybit.engine import Engine, EngineGeneration
from anybit.generation import Piece
from anybit.options import Options
from anybit.request import encode
from anybit.server.errors import Refusal
from anybit.server.metrics import Metrics
from anybit.server.parts import Part, Splitter
from anybit.server.tools import HERMES, Json, Syntax, Tools, find_syntax, grammar_of_calls, teach
from anybit.text.constraints import THINK, prompt_tail
from anybit.tokenizer import Tokenizer


@dataclass(frozen=True)
class Ask:
    """Either a conversation, or prompts that are continued as they are."""

    model: str | None
    #: Those of `anybit.Options` that were given.
    options: Json
    messages: Sequence[Json] = ()
    prompts: Sequence[str | Sequence[int]] = ()
    tools: Tools = field(default_factory=Tools)
    n: int = 1


class Reply:
    """One answer as it grows."""

    def __init__(
        self, generation: EngineGeneration, tokenizer: Tokenizer, splitter: Splitter | None
    ) -> None:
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
        if self._splitter:
            yield self._split("", last=True), Piece("", [])

    async def finish(self) -> None:
        async for _ in self.steps():
            pass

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

    def __init__(self, engine: Engine, name: str, queue: int) -> None:
        self.engine = engine
        self.name = name
        self.metrics = Metrics(engine)
        self._queue = queue
        self._open = 0
        self._defaults = {"max_tokens": None} | engine.model.sampling_defaults
        for adapter in (None, *engine.model.adapters):
            engine.model.tokenizer_for(adapter)  # A bad file is refused now, and not in a request.

    def adapter_for(self, model: str | None) -> str | None:
        """Without adapters any name will do, as many clients insist on their own."""
        adapters = self.engine.model.adapters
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
        options: Json = ask.options | {"think_first": True}
        offered = bool(tools.functions)
        syntax = find_syntax(
            chat_template.choose(tokenizer.chat_templates, None, has_tools=offered)
        )
        messages = list(ask.messages)
        if syntax is None and (
            offered or any(m["role"] == "tool" or m.get("tool_calls") for m in messages)
        ):
            messages = teach(messages, tools if tools.may_call else Tools())
        elif offered and tools.may_call:
            given = options.get("template_args") or {}
            options["template_args"] = given | {"tools": tools.for_template()}
        if not (tools.must_call or (offered and tools.may_call)):
            return messages, options, None
        syntax = syntax or HERMES
        options["keep_special"] = syntax.markers
        if tools.must_call:
            ids = {marker: tokenizer.token_id(marker) for marker in syntax.markers}
            special = {m: t for m, t in ids.items() if t is not None and tokenizer.is_control(t)}
            options |= {"schema": None, "grammar": grammar_of_calls(syntax, tools, special)}
        return messages, options, syntax

    def count_tokens(self, ask: Ask) -> int:
        tokenizer = self.engine.model.tokenizer_for(self.adapter_for(ask.model))
        messages, options, _ = self._conversation(ask, tokenizer)
        return len(encode(tokenizer, messages, Options(**options), context_length=2**20).tokens)

    def _start(self, ask: Ask) -> list[Reply]:
        adapter = self.adapter_for(ask.model)
        tokenizer = self.engine.model.tokenizer_for(adapter)

        def submit(prompts: Sequence[Any], options: Json) -> list[EngineGeneration]:
            options = self._defaults | options | {"adapter": adapter}
            if options.get("logprobs") is not None:
                tokenizer.token_bytes(0)  # The first call is slow, and may be refused.
            return self.engine.submit_many(prompts, n=ask.n, **options)

        if not ask.messages:
            most = self.engine.context_length
            prompts = [
                tokenizer.encode(prompt, context_length=most) if isinstance(prompt, str) else prompt
                for prompt in ask.prompts
            ]
            return [
                Reply(generation, tokenizer, None) for generation in submit(prompts, ask.options)
            ]
        messages, options, syntax = self._conversation(ask, tokenizer)
        generations = submit([messages], options)
        thinking = prompt_tail(tokenizer, generations[0].prompt).endswith(THINK)
        return [
            Reply(generation, tokenizer, Splitter(syntax, ask.tools, thinking=thinking))
            for generation in generations
        ]

    @asynccontextmanager
    async def answering(self, ask: Ask) -> AsyncIterator[list[Reply]]:
        """The replies, which have been started. However this is left, their work ends."""
        count = max(len(ask.prompts), 1) * ask.n
        if count > self._queue:
            raise InvalidArgument(f"it asks for {count} answers, and the limit is {self._queue}")
        if self._open + count > self._queue:
            raise Refusal(429, f"the queue is full: it holds {self._queue} answers; try again")

        def leave(started: "asyncio.Future[list[Reply]]") -> None:
            self._open -= count
            if not started.cancelled() and not started.exception():
                for reply in started.result():
                    reply.generation.close()
                    self.metrics.count(reply.generation)

        self._open += count
        # Tokenizing and compiling a schema take a while, and a thread cannot be interrupted.
        starting = asyncio.ensure_future(asyncio.to_thread(self._start, ask))
        try:
            yield await asyncio.shield(starting)
        finally:
            if starting.done():
                leave(starting)
            else:
                starting.add_done_callback(leave)
