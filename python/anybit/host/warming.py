"""Computes the beginning of a conversation's next prompt while the server is idle.

That prompt is often not the last one with its answer. A chat template may drop earlier reasoning,
move the list of tools, or write a call otherwise than the model did. All after the first such
change would be computed while the client waits.
"""

import asyncio
import contextlib
import os
import secrets

from anybit._core import Error
from anybit.host.metrics import Metrics
from anybit.llm.engine import Engine, EngineGeneration
from anybit.llm.generation import Generation
from anybit.llm.options import Options
from anybit.llm.request import encode
from anybit.media import MEDIA_TOKEN
from anybit.protocols.exchange import Reply
from anybit.text.dialect.tools import Json

_PAGE_TOKENS = 32
#: After a first answer that has no call, another request is likelier than a second turn. It would
#: have to wait for the current pass through the model.
_FIRST_TURN_SECONDS = 0.2


def _shared(one: list[int], other: list[int]) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _next_prefixes(reply: Reply, engine: Engine) -> list[list[int]]:
    """In whole pages, and only those that the answer has not left in the cache."""
    generation, history = reply.generation, reply.ask.messages
    answer = generation.message
    options = Options(**reply.ask.options)

    def prompt(own: Json, text: str) -> list[int]:
        calls = own.get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "content": text} for call in calls]
        messages = [*history, own, *(results or [{"role": "user", "content": text}])]
        return encode(engine.model, messages, options, engine.context_length).tokens

    # Earlier turns show whether this client sends the reasoning back.
    sent = [bool(one.get("reasoning_content")) for one in history if one["role"] == "assistant"]
    forms = [answer] if any(sent) or "reasoning_content" not in answer else []
    forms = forms or [answer | {"reasoning_content": None}, *[answer] * (not sent)]
    prefixes: list[list[int]] = []
    for own in forms:
        one, other = (prompt(own, first + secrets.token_hex(4)) for first in "A1")
        prefix = one[: _shared(one, other) // _PAGE_TOKENS * _PAGE_TOKENS]
        known = [generation.prompt + generation.tokens[:-1], *prefixes]
        if all(prefix != text[: len(prefix)] for text in known):
            prefixes.append(prefix)
    return prefixes


class Warmer:
    """For one event loop. It works for one conversation at a time: the last that was answered."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._task: asyncio.Task[None] | None = None
        self._running: EngineGeneration | None = None

    async def _warm(self, reply: Reply) -> None:
        own = {name: reply.ask.options[name] for name in ("adapter", "cache_scope")}
        if not reply.calls and all(one["role"] != "assistant" for one in reply.ask.messages):
            await asyncio.sleep(_FIRST_TURN_SECONDS)
        with contextlib.suppress(Error):  # The next request will be told, if it fails too.
            count = 0
            for tokens in await asyncio.to_thread(_next_prefixes, reply, self._engine):
                self._running = running = self._engine.submit(tokens, max_tokens=0, **own)
                await running.finish_async()
                count += len(tokens) - running.reused_prefix_len
            self._metrics.count_warmed(count)

    def begin(self, reply: Reply) -> None:
        """Token ids do not tell pictures apart, so a conversation with one is left alone."""
        ask = reply.ask
        is_chat = ask.messages and not ask.options.get("continue_final_message")
        if is_chat and not reply.cut_off and MEDIA_TOKEN not in reply.generation.prompt:
            self.give_way()
            self._task = asyncio.ensure_future(self._warm(reply))

    def give_way(self, generation: Generation | None = None) -> None:
        """To a request that has begun. The work goes on only if that needs all of it."""
        running, needed = self._running, generation.prompt if generation else []
        if self._task and not (running and running.prompt == needed[: len(running.prompt)]):
            self._task.cancel()
            self._task = self._running = None
