"""The input of OpenAI's /v1/responses: a list of items, which become messages."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Tag, model_validator

from anybit.protocols.content import (
    Content,
    Result,
    WithPictures,
    content_of,
    joined,
    readable,
    told,
    tool_call,
)
from anybit.protocols.fields import Fields, Items
from anybit.protocols.tools import GivenTool, Toolbox, full_name
from anybit.text.dialect.tools import Json

#: For each kind of tool that a client runs: the type of a call's item, and its member that has the
#: arguments.
CALL_ITEMS = {
    "function": ("function_call", "arguments"),
    "custom": ("custom_tool_call", "input"),
    "shell": ("shell_call", "action"),
    "local_shell": ("local_shell_call", "action"),
    "apply_patch": ("apply_patch_call", "operation"),
    "tool_search": ("tool_search_call", "arguments"),
}
_CALLS = {item: (kind, member) for kind, (item, member) in CALL_ITEMS.items()}
#: Items that only OpenAI's servers can read, or that would change the request.
_REFUSED = ("compaction", "compaction_trigger", "configuration_update")


class InputMessage(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: WithPictures


class InputReasoning(Fields):
    content: Content | None = None
    summary: Content | None = None


class InputReference(Fields):
    id: str


class InputOther(Fields):
    """A call, a call's output, or further tools."""

    model_config = ConfigDict(extra="allow")

    type: str
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    tools: Items[GivenTool] | None = None

    @property
    def members(self) -> Json:
        return self.model_extra or {}


class InputHosted(Fields):
    """What a hosted tool has done, on another server."""

    model_config = ConfigDict(extra="allow")

    type: str

    @model_validator(mode="after")
    def _check(self) -> "InputHosted":
        if self.type in _REFUSED:
            raise ValueError(f"anybit does not support an item of the type {self.type}")
        return self


class InputResult(InputOther):
    output: Result


def _kind_of(item: Any) -> str:
    if not isinstance(item, dict):
        return "Message"
    kind = str(item.get("type") or ("message" if "role" in item else "item_reference"))
    own = {"message": "Message", "reasoning": "Reasoning", "item_reference": "Reference"}
    own |= dict.fromkeys(("function_call_output", "custom_tool_call_output"), "Result")
    is_known = kind.removesuffix("_output") in (
        *_CALLS,
        "tool_search",
        "additional_tools",
    )
    return own.get(kind, "Other" if is_known else "Hosted")


Item = Annotated[
    Annotated[InputMessage, Tag("Message")]
    | Annotated[InputReasoning, Tag("Reasoning")]
    | Annotated[InputReference, Tag("Reference")]
    | Annotated[InputResult, Tag("Result")]
    | Annotated[InputOther, Tag("Other")]
    | Annotated[InputHosted, Tag("Hosted")],
    Discriminator(_kind_of),
]


def _output_of(item: InputOther, toolbox: Toolbox) -> str | list[Json]:
    """The tools that it tells of stay where they are, so that the prompt's beginning does too."""
    if isinstance(item, InputResult):
        return content_of(item.output)
    if item.tools is not None:
        found = toolbox.add(item.tools, deferred=True)
        return "\n".join(["These tools can now be called:", *map(toolbox.define, found)])
    output, status = item.members.get("output"), item.members.get("status")
    text = output if isinstance(output, str) else json.dumps(readable(output), ensure_ascii=False)
    return "Error: " * (status == "failed") + text if output else str(status or "")


def messages_of(items: Sequence[Item], toolbox: Toolbox) -> list[Json]:
    """The assistant's reasoning, text and calls are items of their own, and become one message."""
    messages: list[Json] = []
    texts = ("content", "reasoning_content")

    def add_own(key: str, value: object) -> None:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"} | {name: [] for name in (*texts, "tool_calls")})
        messages[-1][key] += [value] if value else []

    for item in items:
        if isinstance(item, InputMessage) and item.role != "assistant":
            messages.append({"role": item.role, "content": content_of(item.content)})
        elif isinstance(item, InputMessage):
            add_own("content", joined(item.content))
        elif isinstance(item, InputReasoning):
            if thought := joined(item.content or item.summary):
                add_own("reasoning_content", thought)
        elif isinstance(item, InputHosted):
            members = dict(item.model_extra or {})
            if item.type == "image_generation_call":
                members.pop("result", None)
            add_own("content", told(item.type, members))
        elif isinstance(item, InputOther) and item.type in _CALLS:
            kind, member = _CALLS[item.type]
            arguments = item.members.get(member)
            call = tool_call(
                item.call_id or "",
                full_name(item.name or kind, item.namespace),
                {"input": arguments} if kind == "custom" else arguments,
            )
            add_own("tool_calls", call)
        elif isinstance(item, InputOther):
            role = "developer" if item.type == "additional_tools" else "tool"
            answered = (
                {"tool_call_id": item.call_id or item.members.get("id")} if role == "tool" else {}
            )
            messages.append({"role": role, "content": _output_of(item, toolbox)} | answered)
    for message in messages:
        if message["role"] == "assistant":
            message |= {key: "\n\n".join(message[key]) for key in texts}
            message["reasoning_content"] = message["reasoning_content"] or None
    return messages
