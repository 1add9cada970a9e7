"""OpenAI's /v1/chat/completions."""

from collections.abc import AsyncIterator, Sequence
from functools import cache
from typing import Annotated, Literal

from pydantic import Field

from anybit._core import InvalidArgument
from anybit.llm.generation import Piece
from anybit.server.completions import Alternatives, WithChoices, finish_reason, finite, spelling
from anybit.server.fields import Fields, Items, Unsupported, also
from anybit.server.parts import Part
from anybit.server.protocol import Name, Text, joined, tool_call
from anybit.server.service import Ask, Reply
from anybit.server.tools import Json, Tools


class Function(Fields):
    binding = ("parameters",)

    name: Name
    description: str | None = None
    parameters: Json | None = also("parameters", "input_schema")

    def plain(self) -> Json:
        """Some templates count on all three."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description or "", "parameters": parameters}


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Fields):
    name: str
    arguments: str | Json


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Text] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Unsupported = None
    images: Unsupported = None
    audio: Unsupported = None

    def plain(self) -> Json:
        calls = [
            tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()
        ]
        return self.model_dump(exclude_none=True) | {
            "role": self.role.replace("developer", "system"),
            "content": joined(self.content)
            if self.content or self.role == "assistant"
            else self.content,
            "tool_calls": calls,
        }


def tools_of(
    functions: Sequence[Function], choice: str | Function | None, parallel: bool | None
) -> Tools:
    return Tools(
        [function.plain() for function in functions],
        may_call=choice != "none",
        must_call=choice not in (None, "none", "auto"),
        chosen=choice.name if isinstance(choice, Function) else None,
        parallel=parallel is not False,
    )


def scored_tokens(reply: Reply, pieces: Sequence[Piece]) -> list[Json]:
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
        for _, (token, logprob, others) in piece.tokens
    ]


def _call(part: Part) -> Json:
    function = {"name": part.name, "arguments": part.text}
    return {"id": part.id, "type": "function", "function": function}


class ChatCompletion(WithChoices):
    names = ("chatcmpl-", "chat.completion", "chat.completion.chunk")

    messages: Annotated[Items[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Items[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    functions: Unsupported = None
    audio: Unsupported = None

    @property
    def _scored(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    def ask(self) -> Ask:
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise InvalidArgument("add_generation_prompt: false needs continue_final_message")
        options = self.options(
            effort=self.reasoning_effort,
            logprobs=self.top_logprobs or 0 if self._scored else None,
            continue_final_message=bool(self.continue_final_message),
        )
        choice = (
            self.tool_choice.function if isinstance(self.tool_choice, Tool) else self.tool_choice
        )
        tools = tools_of([t.function for t in self.tools or ()], choice, self.parallel_tool_calls)
        messages = [message.plain() for message in self.messages]
        return Ask(self.model, options, messages, tools=tools, n=self.n or 1)

    def _logprobs(self, reply: Reply, pieces: Sequence[Piece]) -> Json | None:
        return {"content": scored_tokens(reply, pieces), "refusal": None} if self._scored else None

    def choice(self, index: int, reply: Reply) -> Json:
        content = reply.text_of("text") or (None if reply.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := reply.text_of("reasoning"):
            message["reasoning_content"] = reasoning
        if reply.calls:
            message["tool_calls"] = list(map(_call, reply.calls))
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
        calls = 0
        async for parts, piece in reply.steps():
            delta: Json = {}
            for part in parts:
                if part.kind == "call":
                    delta.setdefault("tool_calls", []).append({"index": calls} | _call(part))
                    calls += 1
                else:
                    key = "content" if part.kind == "text" else "reasoning_content"
                    delta[key] = delta.get(key, "") + part.text
            if delta or (self._scored and piece.tokens):
                yield chunk(delta, self._logprobs(reply, [piece]))
        yield chunk({}, reason=finish_reason(reply))
