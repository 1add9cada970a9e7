"""The parts of an answer."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass
class Part:
    """A piece of the reasoning, of the text, of a call, or of the markup between those."""

    kind: Literal["reasoning", "text", "call", "markup"]
    #: For a call, its arguments as JSON.
    text: str
    #: The model's own text for it.
    written: str
    name: str = ""
    id: str = ""
    #: Whether it ends a call whose arguments are a whole JSON object.
    done: bool = False

    def continues(self, other: "Part") -> bool:
        return (self.kind, self.id) == (other.kind, other.id)


def add_part(parts: list[Part], part: Part) -> None:
    """Joins it to the last one, if it goes on with that."""
    if parts and part.continues(last := parts[-1]):
        last.text += part.text
        last.written += part.written
        last.done |= part.done
    else:
        parts.append(replace(part))


def settled(pieces: Iterable[Part]) -> list[Part]:
    """An answer that has ended, without its markup. A call that is not whole becomes text."""
    joined: list[Part] = []
    for part in pieces:
        if part.kind != "markup":
            add_part(joined, part)
    parts: list[Part] = []
    for part in joined:
        broken = part.kind == "call" and not part.done
        add_part(parts, Part("text", part.written, part.written) if broken else part)
    return parts


def text_of(parts: Iterable[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def message_of(parts: list[Part]) -> dict[str, Any]:
    """Settled parts, as a message of the conversation."""
    message: dict[str, Any] = {"role": "assistant", "content": text_of(parts, "text")}
    if reasoning := text_of(parts, "reasoning"):
        message["reasoning_content"] = reasoning
    for call in (part for part in parts if part.kind == "call"):
        function = {"name": call.name, "arguments": json.loads(call.text)}
        listed = {"id": call.id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(listed)
    return message
