"""OpenAI's /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PrivateAttr, Tag

from anybit.server.chat import Function, scored_tokens, tools_of
from anybit.server.completions import Alternatives
from anybit.server.errors import Refusal
from anybit.server.fields import Fields, Items, Unsupported
from anybit.server.limits import FormatSettings
from anybit.server.parts import Part
from anybit.server.protocol import Call, Text, blocks, joined, new_id, tool_call
from anybit.server.service import Ask, Reply
from anybit.server.tools import Json


class InputMessage(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Text]


class InputCall(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class InputResult(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[Text]


class InputReasoning(Fields):
    type: Literal["reasoning"]
    content: Items[Text] | None = None


def _type_of(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


Item = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputCall, Tag("function_call")]
    | Annotated[InputResult, Tag("function_call_output")]
    | Annotated[InputReasoning, Tag("reasoning")],
    Discriminator(_type_of),
]


class FunctionTool(Function):
    type: Literal["function"]


class ReasoningSettings(Fields):
    effort: str | None = None


def _messages(items: Sequence[Item]) -> list[Json]:
    """The assistant's reasoning, text and calls are items of their own, and become one message."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, InputResult):
            content = joined(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, InputMessage) and item.role != "assistant":
            role = item.role.replace("developer", "system")
            messages.append({"role": role, "content": joined(item.content)})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            if isinstance(item, InputCall):
                messages[-1]["tool_calls"].append(
                    tool_call(item.call_id, item.name, item.arguments)
                )
            elif isinstance(item, InputReasoning):
                messages[-1]["reasoning_content"] = joined(item.content)
            else:
                messages[-1]["content"] += joined(item.content)
    return messages


class Response(Call):
    names_events = True

    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    tools: Items[FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    text: FormatSettings | None = None
    reasoning: ReasoningSettings | None = None
    top_logprobs: Alternatives | None = None
    include: Items[str] | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    previous_response_id: Unsupported = None
    conversation: Unsupported = None
    prompt: Unsupported = None
    background: Unsupported = None

    _id: str = PrivateAttr(default_factory=lambda: new_id(""))
    _created: int = PrivateAttr(default_factory=lambda: int(time.time()))
    _sent: int = 0

    @property
    def _scored(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())

    def ask(self) -> Ask:
        options = self.options(
            effort=self.reasoning.effort if self.reasoning else None,
            logprobs=self.top_logprobs or 0 if self._scored else None,
            form=self.text,
        )
        opening = (
            [InputMessage(role="system", content=self.instructions)] if self.instructions else []
        )
        given = self.input
        items = [InputMessage(role="user", content=given)] if isinstance(given, str) else given
        tools = tools_of(self.tools or (), self.tool_choice, self.parallel_tool_calls)
        return Ask(self.model, options, _messages([*opening, *items]), tools=tools)

    def _item(self, index: int, part: Part, reply: Reply | None) -> Json:
        """Without `reply`, as it is before its first word."""
        status = "completed" if reply else "in_progress"
        if reply and reply.cut_off and part.kind != "call" and index == len(reply.parts) - 1:
            status = "incomplete"
        item = {"id": f"{part.kind}_{self._id}_{index}", "status": status}
        if part.kind == "call":
            call = {"call_id": part.id, "name": part.name, "arguments": part.text if reply else ""}
            return item | {"type": "function_call"} | call
        content = [self._content(part, reply)] if reply else []
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _content(self, part: Part, reply: Reply | None) -> Json:
        text = part.text if reply else ""
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = scored_tokens(reply, reply.pieces) if reply and self._scored else []
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _begun(self, model: str) -> Json:
        echoed = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p"}
        given = self.model_dump(include={"tools", "tool_choice"}, exclude_none=True)
        return self.model_dump(include=echoed) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": given.get("tool_choice", "auto"),
            "tools": given.get("tools", []),
            "store": False,
            "usage": None,
        }

    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        prompt, answer = reply.generation.prompt_tokens, len(reply.generation.tokens)
        cached = {"cached_tokens": reply.generation.reused_prefix_len, "cache_write_tokens": 0}
        return self._begun(model) | {
            "status": "incomplete" if reply.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_off else None,
            "output": [self._item(index, part, reply) for index, part in enumerate(reply.parts)],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": cached,
                "output_tokens": answer,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": prompt + answer,
            },
        }

    def _event(self, kind: str, **fields: Any) -> Json:
        self._sent += 1
        return {"type": kind, "sequence_number": self._sent - 1, **fields}

    def _block_events(self, stage: str, index: int, part: Part, reply: Reply) -> Iterator[Json]:
        def event(kind: str, **fields: Any) -> Json:
            return self._event(f"response.{kind}", output_index=index, **fields)

        is_call, begun = part.kind == "call", self._item(index, part, None)
        stream = {"call": "function_call_arguments", "text": "output_text"}.get(
            part.kind, "reasoning_text"
        )
        place: Json = {"item_id": begun["id"]} | ({} if is_call else {"content_index": 0})
        more: Json = {"logprobs": []} if part.kind == "text" else {}
        if stage == "start":
            yield event("output_item.added", item=begun)
            if not is_call:
                yield event("content_part.added", part=self._content(part, None), **place)
        elif stage == "delta":
            yield event(f"{stream}.delta", delta=part.text, **place, **more)
        else:
            whole = {"name": part.name, "arguments": part.text} if is_call else {"text": part.text}
            yield event(f"{stream}.done", **whole, **place, **more)
            if not is_call:
                yield event("content_part.done", part=self._content(part, reply), **place)
            yield event("output_item.done", item=self._item(index, part, reply))

    async def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self._begun(model))
        async for stage, index, part in blocks(replies[0]):
            events = self._block_events(stage, index, part, replies[0])
            # The last events of a block have all its log probabilities.
            for event in await asyncio.to_thread(list, events) if stage == "stop" else events:
                yield event
        response = await asyncio.to_thread(self.whole, model, replies)
        yield self._event(f"response.{response['status']}", response=response)

    def error_event(self, refusal: Refusal) -> Json:
        return self._event("error", code=refusal.code, message=str(refusal), param=refusal.param)
