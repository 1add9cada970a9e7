"""What a wire protocol's request must be able to do, and the fields that they all share."""

import asyncio
import secrets
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from anybit.protocols.errors import Refusal
from anybit.protocols.exchange import Ask, Reply
from anybit.protocols.fields import Count, Fields, ForModel, also
from anybit.protocols.limits import REFUSED_LIMITS, FormatSettings, Limits, MostTokens
from anybit.protocols.memory import Memory
from anybit.text.dialect.parts import Part
from anybit.text.dialect.tools import Json

T = TypeVar("T")
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
#: For each effort, the one that a chat template is told of, which may know three; and the budget of
#: a model whose template knows none.
_EFFORTS = {
    "none": ("low", 0),
    "minimal": ("low", 256),
    "low": ("low", 1024),
    "medium": ("medium", 4096),
    **dict.fromkeys(("high", "xhigh", "max"), ("high", None)),
}


class Reasoning(Fields):
    """OpenAI's `reasoning`, Anthropic's `thinking`, and what other servers have made of them."""

    binding = ("budget_tokens", "effort")

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: MostTokens | None = also("budget_tokens", "max_tokens")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Sampling(Limits):
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = also(
        "repetition_penalty", "repeat_penalty"
    )
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[Count, Bias], Field(fail_fast=True)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None


class Streamed(ForModel):
    """A request whose answer may be a stream."""

    #: Whether each event of a stream is named after its type; and the data that ends a stream.
    names_events: ClassVar[bool] = False
    last_data: ClassVar[str] = ""
    #: Whether a stream is lines of JSON, and not server-sent events.
    streams_lines: ClassVar[bool] = False

    stream: bool | None = None

    def error_events(self, model: str, refusal: Refusal) -> list[Json]:
        return [refusal.for_openai()]

    def sign_of_life(self, model: str) -> Json | None:
        """An event for a stream that has long been silent. Without one, it gets a comment."""
        return None

    def numbered(self, event: Json, number: int) -> Json:
        return event


class Call(Sampling, Streamed):
    """A request's body."""

    binding = (
        *Limits.binding,
        *("logit_bias", "tool_choice", "cache_salt", "output_config", "reasoning_budget"),
    )
    #: With those of the other routes that would bring a part of the prompt.
    refused = (
        f"{REFUSED_LIMITS}|system|systemprompt|instructions|prompt|inputs?|messages|tools"
        "|documents|images|chattemplate"
    )

    chat_template_kwargs: Json | None = None
    #: Requests share computed prefixes only if they have the same.
    cache_salt: str | None = None
    reasoning: Reasoning | None = also("reasoning", "thinking")
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    reasoning_budget: MostTokens | None = also(
        *("reasoning_budget", "reasoning_budget_tokens"),
        *("thinking_budget", "thinking_budget_tokens", "thinking_token_budget"),
    )

    def _reasoning(self, effort: str | None) -> tuple[Json, Json]:
        """The template's variables, and the options."""
        own = self.reasoning or Reasoning.model_validate({})
        effort = effort or own.effort or self.reasoning_effort
        told, usual = _EFFORTS.get(effort or "", (None, None))
        wishes = [self.enable_thinking, own.enabled, own.type and own.type != "disabled"]
        wishes.append(effort and effort != "none")
        thinks = next((wish for wish in wishes if isinstance(wish, bool)), None)
        budgets = [one for one in (own.budget_tokens, self.reasoning_budget) if one is not None]
        budget = 0 if thinks is False else min((one for one in budgets if one >= 0), default=None)
        variables = {"enable_thinking": thinks, "reasoning_effort": told}
        return {name: value for name, value in variables.items() if value is not None}, {
            "reasoning_budget": budget,
            "effort_budget": None if budgets else usual,
        }

    def options(
        self,
        *,
        effort: str | None = None,
        form: FormatSettings | None = None,
        usual_tokens: int | None = None,
        **own: Any,
    ) -> Json:
        """For `anybit.Options`. The model's defaults fill in the sampling that is not given."""
        same = ("temperature", "min_p", "logit_bias")
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        switch, budgets = self._reasoning(effort)
        options = {name: getattr(self, name) for name in (*same, *penalties)} | {
            "model_defaults": True,
            "max_tokens": self.most_tokens(usual_tokens),
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),  # 0 keeps one token.
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % 2**64,
            "stop": self.stop or None,
            "template_args": switch | (self.chat_template_kwargs or {}) or None,
        }
        return options | budgets | self.constraints(form) | own

    def without_work(self) -> Json | None:
        """The answer, if it only asks that the model be loaded or, by `keep_alive`, unloaded."""
        return None

    def recall(self, memory: Memory) -> None:
        """Before `ask`, for a protocol in which a request can go on from an earlier one."""

    @abstractmethod
    def ask(self) -> Ask: ...

    @abstractmethod
    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        """The answer, once the replies have finished."""

    @abstractmethod
    def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        """The answer as a stream."""


async def blocks(
    reply: Reply,
) -> AsyncIterator[tuple[Literal["start", "delta", "stop"], int, Part]]:
    """For each of `reply.parts` with its index: its start, its pieces, and then the whole."""
    index = -1
    async for piece in reply.steps():
        if index < len(reply.parts) - 1:
            if index >= 0:
                yield "stop", index, reply.parts[index]
            index += 1
            yield "start", index, piece.part
        if piece.part.text:
            yield "delta", index, piece.part
    if index >= 0:
        yield "stop", index, reply.parts[index]


async def interleave(streams: Sequence[AsyncIterator[T]]) -> AsyncIterator[T]:
    """The items of all, as they come."""
    if len(streams) == 1:
        async for item in streams[0]:
            yield item
        return
    waiting = {asyncio.ensure_future(anext(stream)): stream for stream in streams}
    try:
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            # In order: OpenAI's client fails if choice 1 begins before choice 0.
            for task in [task for task in waiting if task in done]:
                stream = waiting.pop(task)
                if not isinstance(task.exception(), StopAsyncIteration):
                    yield task.result()
                    waiting[asyncio.ensure_future(anext(stream))] = stream
    finally:
        for task in waiting:
            if not task.cancel():
                task.exception()  # Or asyncio would report it.
