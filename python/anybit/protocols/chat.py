"""OpenAI's /v1/chat/completions."""

from collections.abc import AsyncIterator, Sequence
from functools import cache, cached_property
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Discriminator, Field, Tag

from anybit._core import InvalidArgument
from anybit.llm.generation import Piece
from anybit.protocols.completions import Alternatives, WithChoices, finish_reason, finite, spelling
from anybit.protocols.content import Result, WithPictures, content_of, followed_by, tool_call
from anybit.protocols.exchange import Ask, Reply
from anybit.protocols.fields import Fields, Items, Unsupported
from anybit.protocols.tools import CustomInput, GivenTool, Toolbox, ToolChoice
from anybit.text.dialect.parts import Part, text_of
from anybit.text.dialect.tools import Json


class Called(Fields):
    name: str
    arguments: str | Json | None = None
    input: str | None = None


class ToolCall(Fields):
    id: str = ""
    called: Called = Field(validation_alias=AliasChoices("function", "custom"))

    def plain(self) -> Json:
        name, text = self.called.name, self.called.input
        return tool_call(self.id, name, self.called.arguments if text is None else {"input": text})


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: WithPictures | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Items[ToolCall] | None = None
    function_call: Unsupported = None
    images: Unsupported = None
    audio: Unsupported = None

    def plain(self) -> Json:
        has_text = self.content is not None or self.role == "assistant"
        return self.model_dump(include={"role", "name", "reasoning_content"}) | {
            "content": followed_by(content_of(self.content), self.refusal or "")
            if has_text
            else None,
            "tool_calls": [call.plain() for call in self.tool_calls or ()],
        }


class ToolMessage(Fields):
    role: Literal["tool", "function"]
    content: Result | None = None
    name: str | None = None
    tool_call_id: str | None = None

    def plain(self) -> Json:
        return self.model_dump() | {"role": "tool", "content": content_of(self.content)}


def _is_result(message: Any) -> str:
    return (
        "Result"
        if isinstance(message, dict) and message.get("role") in ("tool", "function")
        else "Message"
    )


AnyMessage = Annotated[
    Annotated[Message, Tag("Message")] | Annotated[ToolMessage, Tag("Result")],
    Discriminator(_is_result),
]


def scored_tokens(reply: Reply, pieces: Sequence[Piece]) -> list[Json]:
    """Of the answer's text alone."""

    @cache
    def forms(token: int) -> tuple[str, list[int]]:
        data = reply.tokenizer.token_bytes(token)
        return spelling(data), list(data)

    def entry(token: int, logprob: float) -> Json:
        text, data = forms(token)
        return {"token": text, "logprob": finite(logprob), "bytes": data}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in others]}
        for piece in pieces
        if piece.part.kind == "text"
        for _, (token, logprob, others) in piece.tokens
    ]


class ChatCompletion(WithChoices):
    names = ("chatcmpl-", "chat.completion", "chat.completion.chunk")

    messages: Annotated[Items[AnyMessage], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Items[GivenTool] | None = None
    tool_choice: Literal["none", "auto", "required", "any"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    functions: Unsupported = None
    audio: Unsupported = None
    moderation: Unsupported = None

    @property
    def _scored(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    @cached_property
    def _toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def ask(self) -> Ask:
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise InvalidArgument("add_generation_prompt: false needs continue_final_message")
        options = self.options(
            logprobs=self.top_logprobs or 0 if self._scored else None,
            continue_final_message=bool(self.continue_final_message),
        )
        tools = self._toolbox.chosen(self.tool_choice, self.parallel_tool_calls)
        messages = [message.plain() for message in self.messages]
        return Ask(self.model, options, messages, tools=tools, n=self.n or 1)

    def _logprobs(self, reply: Reply, pieces: Sequence[Piece]) -> Json | None:
        return {"content": scored_tokens(reply, pieces), "refusal": None} if self._scored else None

    def _call(self, part: Part, text: CustomInput, *, begins: bool) -> Json:
        kind = "custom" if self._toolbox.kind_of(part.name) == "custom" else "function"
        called = {"input": text.add(part.text)} if kind == "custom" else {"arguments": part.text}
        head = {"id": part.id, "type": kind, kind: {"name": part.name} | called}
        return head if begins else {kind: called}

    def choice(self, index: int, reply: Reply) -> Json:
        content = text_of(reply.parts, "text") or (None if reply.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := text_of(reply.parts, "reasoning"):
            message["reasoning_content"] = reasoning
        if reply.calls:
            message["tool_calls"] = [
                self._call(one, CustomInput(), begins=True) for one in reply.calls
            ]
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(reply, reply.pieces),
            "finish_reason": finish_reason(reply),
        }

    async def chunks(self, index: int, reply: Reply) -> AsyncIterator[Json]:
        def chunk(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        yield chunk({"role": "assistant", "content": ""})
        calls: dict[str, CustomInput] = {}
        async for piece in reply.steps():
            part = piece.part
            if part.kind == "call" and (part.text or part.id not in calls):
                begins = part.id not in calls
                call = self._call(part, calls.setdefault(part.id, CustomInput()), begins=begins)
                yield chunk({"tool_calls": [{"index": len(calls) - 1} | call]})
            elif part.kind == "reasoning":
                yield chunk({"reasoning_content": part.text})
            elif part.kind == "text" and (part.text or self._scored):
                yield chunk({"content": part.text}, self._logprobs(reply, [piece]))
        yield chunk({}, reason=finish_reason(reply))
