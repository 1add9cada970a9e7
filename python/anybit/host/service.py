"""One loaded model, which takes the same kind of request from every protocol."""

import asyncio
import hashlib
import json
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from anybit._core import Error, InvalidArgument, __version__
from anybit.host.metrics import Metrics
from anybit.host.warming import Warmer
from anybit.llm.engine import Engine
from anybit.llm.loaded import LoadedModel
from anybit.llm.options import Options
from anybit.llm.request import encode
from anybit.llm.search import Found, Searcher
from anybit.llm.speech import Transcriber, expect_speech_model
from anybit.media import MEDIA_TOKEN
from anybit.media.parts import count_pictures
from anybit.media.transcript import Transcript
from anybit.protocols.audio import Transcription
from anybit.protocols.call import Call
from anybit.protocols.errors import Refusal
from anybit.protocols.exchange import LARGEST_ANSWER, Ask, Reply, too_large
from anybit.protocols.memory import Memory, Store
from anybit.protocols.tokens import MOST_TOKENS
from anybit.system.progress import Progress
from anybit.text.dialect.tools import Json
from anybit.text.tokenizer import Tokenizer

#: If LARGEST_ANSWER leaves each answer fewer tokens than this, and it asks for more, it is refused
#: at once.
_FAIR_LENGTH = 1024
_ROUTES = {
    "embedding": "embeddings",
    "classification": "rerank",
    "transcription": "audio/transcriptions",
}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:24]


def _scope(sender: str, salt: str | None) -> str:
    return hashlib.sha256(json.dumps([sender, salt]).encode()).hexdigest()


def _room_for(prompts: Sequence[Sequence[Any]], options: Json, n: int) -> int | None:
    """The tokens that LARGEST_ANSWER leaves to each answer, if it might want more."""
    room = LARGEST_ANSWER // (n * (1 + (options.get("logprobs") or 0)))
    room = (room - sum(map(len, prompts)) * bool(options.get("score_prompt"))) // len(prompts)
    if (wanted := options["max_tokens"]) is not None and wanted <= room:
        return None
    if room < _FAIR_LENGTH:
        raise too_large()
    return room


@dataclass(frozen=True)
class Shared:
    """What outlasts a server's models."""

    metrics: Metrics
    store: Store

    def memory(self, sender: str, salt: str | None = None) -> Memory:
        return Memory(self.store, (sender, salt))


class Service:
    """For one event loop."""

    def __init__(
        self, engine: Engine | LoadedModel, name: str, queue: int, shared: Shared | None = None
    ) -> None:
        """A model that generates no text comes without an engine. Within a server, which gives
        `shared`, it expects that clients go on from its answers."""
        self._engine = engine if isinstance(engine, Engine) else None
        self.model = model = engine.model if isinstance(engine, Engine) else engine
        self.context_length = engine.context_length
        self.name = name
        self._shared = shared or Shared(Metrics(), Store(0))
        self.metrics = self._shared.metrics
        self._queue = queue
        self._open = 0
        self._warmer = Warmer(self._engine, self.metrics) if self._engine and shared else None
        self._searching = ThreadPoolExecutor(1)
        # A bad file is refused now, and not in a request.
        self._tokenizers = list(map(model.tokenizer_for, (None, *model.adapters)))
        self._settings: object = model.sampling_defaults
        if self._engine is None:
            self._settings = model._searcher.settings
            self.context_length = model._searcher.settings.limit

    @cached_property
    def fingerprint(self) -> str:
        """Of the model and the options that shape an answer. A job may go on where it is equal."""
        backends = sorted({placement["backend"] for placement in self.model.placements})
        texts = [tokenizer.fingerprint() for tokenizer in self._tokenizers]
        return _digest(self.model._core.identity, backends, texts, self._settings)

    @cached_property
    def system_fingerprint(self) -> str:
        """The same, with the arithmetic. Where it is equal, so are the answers to a request."""
        return "fp_" + _digest(self.fingerprint, self.model._core.cache_key, __version__)

    @property
    def engine(self) -> Engine:
        if self._engine is None or self.model.task != "generation":
            route = _ROUTES[self.model.task]
            raise InvalidArgument(f"{self.name} generates no text; it answers at /v1/{route}")
        return self._engine

    @property
    def stats(self) -> dict[str, int]:
        return self._engine.stats if self._engine else {}

    def end_warming(self) -> None:
        if self._warmer:
            self._warmer.give_way()

    def close(self) -> None:
        self._searching.shutdown()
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

    def tokenizer_for(self, model: str | None) -> Tokenizer:
        return self.model.tokenizer_for(self.adapter_for(model))

    def _ask(self, call: Call, sender: str) -> Ask:
        """Its options are then all that the engine needs."""
        call.recall(self._shared.memory(sender, call.cache_salt))
        ask = call.ask()
        scope = _scope(sender, call.cache_salt)
        ask.options.update(adapter=self.adapter_for(ask.model), cache_scope=scope, open_paths=False)
        if ask.messages and not ask.as_in_python:
            ask.options.update(tools=ask.tools, think_first=True)
        fingerprint = self.system_fingerprint
        if self.model.takes_pictures and count_pictures(ask.messages):
            with suppress(Error):  # Then the pictures are refused, or left out.
                fingerprint = "fp_" + _digest(fingerprint, self.model._processor.fingerprint)
        return replace(ask, system_fingerprint=fingerprint)

    def prompt_of(self, call: Call, sender: str) -> list[int]:
        """The tokens of a request with a conversation."""
        ask = self._ask(call, sender)
        encoded = encode(self.engine.model, ask.messages, Options(**ask.options), MOST_TOKENS)
        if not encoded.media:
            return encoded.tokens
        shown = encoded.form.tokenizer.token_id(self.model._processor.family.placeholder) or 0
        return [shown if token == MEDIA_TOKEN else token for token in encoded.tokens]

    def _start(self, ask: Ask) -> list[Reply]:
        tokenizer, options = self.engine.model.tokenizer_for(ask.options["adapter"]), ask.options
        prompts: Sequence[Sequence[Any]] = [ask.messages] if ask.messages else ask.prompts
        if options.get("suffix") is None and not ask.as_in_python:
            most = self.model.context_length
            prompts = [
                tokenizer.encode(prompt, context_length=most) if isinstance(prompt, str) else prompt
                for prompt in prompts
            ]
        if options.get("logprobs") is not None:
            tokenizer.token_bytes(0)  # The first call is slow, and may be refused.
        room = _room_for(prompts, options, ask.n)
        options = options | {"max_tokens": room or options["max_tokens"]}
        generations = self.engine.submit_many(prompts, n=ask.n, **options)
        return [Reply(ask, one, tokenizer, is_capped=room is not None) for one in generations]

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

    async def transcribe(self, call: Transcription, sender: str) -> AsyncGenerator[Transcript]:
        """The transcript as it grows. However this ends, so does its work."""
        expect_speech_model(self.model)
        assert self._engine
        options: Json = call.options() | {"cache_scope": _scope(sender, None)}
        transcriber = await asyncio.to_thread(Transcriber, self._engine, call.file, **options)
        steps = transcriber.steps()
        self._admit(1)
        try:
            while taken := await asyncio.to_thread(lambda: list(islice(steps, 1))):
                yield transcriber.transcript
                if request := taken[0]:
                    await request.finish_async()
                    self.metrics.count(request)
        finally:
            self._open -= 1
        yield transcriber.transcript

    @asynccontextmanager
    async def answering(self, call: Call, sender: str) -> AsyncIterator[list[Reply]]:
        """The replies, which have been started. However this is left, their work ends."""
        ask = await asyncio.to_thread(self._ask, call, sender)
        count = max(len(ask.prompts), 1) * ask.n
        self._admit(count)

        def leave(started: "asyncio.Future[list[Reply]]") -> None:
            self._open -= count
            if not started.cancelled() and not started.exception():
                for reply in started.result():
                    reply.generation.close()
                    self.metrics.count(reply.generation)
                if self._warmer and not self._open and count == 1:
                    self._warmer.begin(started.result()[0])

        # Tokenizing and compiling a schema take a while, and a thread cannot be interrupted.
        starting = asyncio.ensure_future(asyncio.to_thread(self._start, ask))
        try:
            replies = await asyncio.shield(starting)
            if self._warmer:
                self._warmer.give_way(replies[0].generation)
            yield replies
        finally:
            if starting.done():
                leave(starting)
            else:
                starting.add_done_callback(leave)
