"""What a wire protocol's request must be able to do, and the fields that they all share."""

import asyncio
import json
import secrets
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from anybit._core import InvalidArgument
from anybit.server.errors import Refusal
from anybit.server.fields import Count, Fields, also
from anybit.server.limits import REFUSED_LIMITS, FormatSettings, Limits
from anybit.server.parts import Part
from anybit.server.service import Ask, Reply
from anybit.server.tools import Json

T = TypeVar("T")
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
#: gpt-oss knows three.
_EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
}


class Text(Fields):
    """Text is the only content. So no request can name a file or a URL to open."""

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def joined(content: str | Sequence[Text] | None, between: str = "") -> str:
    return content if isinstance(content, str) else between.join(p.text for p in content or ())


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """As chat templates take it, with the arguments as an object."""
    try:
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise InvalidArgument(f"the arguments of {name} are not valid JSON: {error}") from None
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Call(Limits):
    """A request's body."""

    binding = (
        *Limits.binding,
        *("logit_bias", "tool_choice", "cache_salt", "output_config"),
    )
    #: With those of the other routes that would bring a part of the prompt.
    refused = (
        f"{REFUSED_LIMITS}|system|systemprompt|instructions|prompt|inputs?|messages|tools"
        "|documents|images|chattemplate"
    )
    #: Whether each event of a stream is named after its type. Otherwise `[DONE]` ends the stream.
    names_events: ClassVar[bool] = False

    model: str | None = None
    stream: bool | None = None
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
    chat_template_kwargs: Json | None = None
    #: Requests share computed prefixes only if they have the same.
    cache_salt: str | None = None

    def options(
        self,
        *,
        thinking: bool | None = None,
        effort: str | None = None,
        form: FormatSettings | None = None,
        usual_tokens: int | None = None,
        **own: Any,
    ) -> Json:
        """For `anybit.Options`. The model's defaults fill in the sampling that is not given."""
        same = ("temperature", "min_p", "logit_bias")
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        thinking = thinking if effort is None else effort != "none"
        switch: Json = {} if thinking is None else {"enable_thinking": thinking}
        if effort in _EFFORTS:
            switch["reasoning_effort"] = _EFFORTS[effort]
        options = {name: getattr(self, name) for name in (*same, *penalties)} | {
            "model_defaults": True,
            "max_tokens": self.most_tokens(usual_tokens),
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),  # 0 keeps one token.
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % 2**64,
            "stop": self.stop or None,
            "template_args": switch | (self.chat_template_kwargs or {}) or None,
        }
        return options | self.constraints(form) | own

    @abstractmethod
    def ask(self) -> Ask: ...

    @abstractmethod
    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        """The answer, once the replies have finished."""

    @abstractmethod
    def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        """The answer as a stream."""

    def error_event(self, refusal: Refusal) -> Json:
        return refusal.for_openai()


async def blocks(
    reply: Reply,
) -> AsyncIterator[tuple[Literal["start", "delta", "stop"], int, Part]]:
    """For each of `reply.parts` with its index: its start, its pieces, and then the whole."""
    index, kind = -1, None
    async for parts, _ in reply.steps():
        for part in parts:
            if part.kind != kind or kind == "call":
                if kind:
                    yield "stop", index, reply.parts[index]
                index, kind = index + 1, part.kind
                yield "start", index, part
            yield "delta", index, part
    if kind:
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
