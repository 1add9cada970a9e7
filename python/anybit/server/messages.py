"""Anthropic's /v1/messages."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from anybit.server.chat import Function, tools_of
from anybit.server.errors import Refusal
from anybit.server.fields import Fields, Items
from anybit.server.limits import FormatSettings
from anybit.server.parts import Part
from anybit.server.protocol import Call, Name, Text, blocks, joined, new_id, tool_call
from anybit.server.service import Ask, Reply
from anybit.server.tools import Json

_STOP_REASONS = {
    "max_tokens": "max_tokens",
    "context_full": "model_context_window_exceeded",
    "stop_string": "stop_sequence",
}


class Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Text] | None = None


Block = Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def plain(self) -> Iterator[Json]:
        """Each tool's result is a message of its own for a chat template."""
        given = (
            [Text(type="text", text=self.content)]
            if isinstance(self.content, str)
            else self.content
        )
        results = [block for block in given if isinstance(block, ToolResult)]
        for result in results:
            yield {
                "role": "tool",
                "tool_call_id": result.tool_use_id,
                "content": joined(result.content, "\n"),
            }
        if len(results) < len(given) or not results:
            thoughts = "".join(block.thinking for block in given if isinstance(block, Thinking))
            yield {
                "role": self.role,
                "content": joined([block for block in given if isinstance(block, Text)], "\n"),
                "reasoning_content": thoughts or None,
                "tool_calls": [
                    tool_call(b.id, b.name, b.input) for b in given if isinstance(b, ToolUse)
                ],
            }


class CustomTool(Function):
    type: Literal["custom"] | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingSettings(Fields):
    type: str


def _block(part: Part, *, whole: bool) -> Json:
    if part.kind == "call":
        arguments = json.loads(part.text) if whole else {}
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
    text = part.text if whole else ""
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _usage(reply: Reply) -> Json:
    """Here the cached tokens are not among the input's."""
    generation = reply.generation
    return {
        "input_tokens": generation.prompt_tokens - generation.reused_prefix_len,
        "cache_read_input_tokens": generation.reused_prefix_len,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(generation.tokens),
    }


def _ending(reply: Reply) -> Json:
    usual = "tool_use" if reply.calls else "end_turn"
    reason = _STOP_REASONS.get(reply.generation.stop_reason, usual)
    return {"stop_reason": reason, "stop_sequence": reply.generation.stop_string}


class Messages(Call):
    names_events = True

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[Text] | None = None
    tools: Items[CustomTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingSettings | None = None
    output_config: FormatSettings | None = None

    def ask(self) -> Ask:
        opening = (
            [{"role": "system", "content": joined(self.system, "\n\n")}] if self.system else []
        )
        messages = [*opening, *(message for turn in self.messages for message in turn.plain())]
        options = self.options(
            thinking=None if self.thinking is None else self.thinking.type != "disabled",
            form=self.output_config,
            continue_final_message=messages[-1]["role"] == "assistant",
        )
        given = self.tool_choice or ToolChoice(type="auto")
        choice = Function(name=given.name) if given.type == "tool" and given.name else given.type
        tools = tools_of(self.tools or (), choice, not given.disable_parallel_tool_use)
        return Ask(self.model, options, messages, tools=tools)

    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        content = [_block(part, whole=True) for part in reply.parts]
        return head | {"content": content, "usage": _usage(reply)} | _ending(reply)

    async def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        (reply,) = replies
        begun = self.whole(model, replies) | {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": begun}
        async for stage, index, part in blocks(reply):
            event: Json = {"type": f"content_block_{stage}", "index": index}
            if stage == "start":
                event["content_block"] = _block(part, whole=False)
            elif stage == "delta" and part.kind == "call":
                event["delta"] = {"type": "input_json_delta", "partial_json": part.text}
            elif stage == "delta":
                key = "text" if part.kind == "text" else "thinking"
                event["delta"] = {"type": f"{key}_delta", key: part.text}
            yield event
        yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
        yield {"type": "message_stop"}

    def error_event(self, refusal: Refusal) -> Json:
        return refusal.for_anthropic()
