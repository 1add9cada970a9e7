"""Anthropic's /v1/messages."""

import json
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal, cast

from pydantic import AfterValidator, Discriminator, Field, Tag

from anybit.protocols.call import Call, blocks, new_id
from anybit.protocols.content import (
    Block,
    Content,
    Result,
    content_of,
    followed_by,
    joined,
    must_be_readable,
    told,
    tool_call,
)
from anybit.protocols.errors import Refusal
from anybit.protocols.exchange import Ask, Reply
from anybit.protocols.fields import Fields, Items
from anybit.protocols.limits import FormatSettings
from anybit.protocols.tools import GivenTool, Toolbox, ToolChoice
from anybit.text.dialect.parts import Part
from anybit.text.dialect.tools import Json

#: Claude Code begins its system prompt with this. It is for Anthropic's servers, and differs in
#: each request, so that nothing after it could be reused.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\s]*;?)*\s*")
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
    content: Result | None = None
    is_error: bool | None = None
    status: str | None = None

    def plain(self, toolbox: Toolbox) -> Json:
        mark = "Error: " if self.is_error or self.status == "failed" else ""
        text = content_of(self.content, mark, toolbox.define)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class Hosted(Block):
    """A hosted tool's call, or its result."""

    def words(self) -> str:
        return told(self.type, self.members)


def _kind_of(block: Any) -> str:
    kind = str(block.get("type")) if isinstance(block, dict) else ""
    own = {"thinking": "Thinking", "redacted_thinking": "Thinking", "tool_use": "ToolUse"}
    is_hosted = kind.endswith(("_tool_use", "_tool_result"))
    return (own | {"tool_result": "ToolResult"}).get(kind, "Hosted" if is_hosted else "Text")


AnyBlock = Annotated[
    Annotated[Block, AfterValidator(must_be_readable), Tag("Text")]
    | Annotated[Hosted, Tag("Hosted")]
    | Annotated[Thinking, Tag("Thinking")]
    | Annotated[ToolUse, Tag("ToolUse")]
    | Annotated[ToolResult, Tag("ToolResult")],
    Discriminator(_kind_of),
]


def _is_reminder(block: object) -> bool:
    """Claude Code adds these to results. As a user's message, one would end the model's turn, and
    the chat template would drop all reasoning so far."""
    return isinstance(block, Block) and (block.text or "").lstrip().startswith("<system-reminder>")


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[AnyBlock]

    def plain(self, toolbox: Toolbox) -> Iterator[Json]:
        """Each tool's result is a message of its own for a chat template."""
        given = self.content
        given = [Block(type="text", text=given)] if isinstance(given, str) else given
        results = [block.plain(toolbox) for block in given if isinstance(block, ToolResult)]
        rest = [block for block in given if not isinstance(block, ToolResult)]
        reminders = list(takewhile(_is_reminder, rest)) if results else []
        rest = rest[len(reminders) :]
        if reminders:
            added = "\n\n" + joined(cast(list[Block], reminders))
            results[-1]["content"] = followed_by(results[-1]["content"], added)
        yield from results
        if rest or not results:
            thoughts = "".join(block.thinking for block in given if isinstance(block, Thinking))
            calls = [tool_call(b.id, b.name, b.input) for b in given if isinstance(b, ToolUse)]
            yield {
                "role": "assistant" if calls else self.role,
                "content": content_of([block for block in rest if isinstance(block, Block)]),
                "reasoning_content": thoughts or None,
                "tool_calls": calls,
            }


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
    system: Content | None = None
    tools: Items[GivenTool] | None = None
    tool_choice: ToolChoice | None = None
    output_config: FormatSettings | None = None

    def ask(self) -> Ask:
        toolbox = Toolbox(self.tools)
        system = _BILLING.sub("", joined(self.system, "\n\n"))
        messages = [{"role": "system", "content": system}] if system else []
        messages += (message for turn in self.messages for message in turn.plain(toolbox))
        last = messages[-1]
        options = self.options(
            effort=self.output_config.effort if self.output_config else None,
            form=self.output_config,
            continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
        )
        return Ask(self.model, options, messages, tools=toolbox.chosen(self.tool_choice, None))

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

    def error_events(self, model: str, refusal: Refusal) -> list[Json]:
        return [refusal.for_anthropic()]

    def sign_of_life(self, model: str) -> Json:
        return {"type": "ping"}
