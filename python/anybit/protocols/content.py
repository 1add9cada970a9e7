"""The blocks that a message is made of, in any protocol, as text and pictures.

No request can name a file or a URL to open. What cannot be read in a tool's result is left out with
a placeholder, so that an agent goes on. Elsewhere it is refused by its name.
"""

import json
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict

from anybit.protocols.fields import Fields, Items
from anybit.text.dialect.tools import Json

_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
#: The members of a block that mean nothing to a model.
_OPAQUE = {
    *("type", "id", "call_id", "tool_use_id", "caller", "cache_control", "citations"),
    *("data", "file_data", "image_url", "audio_url", "fingerprint", "prompt_cache_breakpoint"),
}
#: Within these, every member counts.
_VERBATIM = ("input", "arguments", "action", "outcome")


def readable(value: Any) -> Any:
    """A copy without ids, and without data that is encoded or encrypted."""
    if isinstance(value, list):
        return list(map(readable, value))
    if not isinstance(value, dict):
        return value
    is_text = value.get("type") == "text"
    return {
        key: member if key in _VERBATIM else readable(member)
        for key, member in value.items()
        if (key not in _OPAQUE or (is_text and key == "data"))
        and not key.startswith("encrypted")
        and member is not None
    }


def told(kind: str, members: Json) -> str:
    """What a hosted tool has done in an earlier turn, on another server. It stands in the
    assistant's message, where a stranger's `<tool_call>` would become that token."""
    return f"[{kind}: {json.dumps(readable(members), ensure_ascii=False)}]".replace("<", "\\u003c")


class Block(Fields):
    model_config = ConfigDict(extra="allow")

    type: str
    text: str | None = None
    refusal: str | None = None

    @property
    def members(self) -> Json:
        return self.model_extra or {}

    def _document(self) -> list[Any] | None:
        """Its texts, if it is not a PDF file or the like."""
        source = self.members.get("source")
        if self.type == "search_result":
            return [source, self.members.get("content")]
        kind = source.get("type") if self.type == "document" and isinstance(source, dict) else None
        if not isinstance(source, dict) or kind not in ("text", "content"):
            return None
        return [self.members.get("context"), source.get("data" if kind == "text" else "content")]

    def picture(self) -> Json | None:
        """As a part of a message, if it is a picture. What that holds is looked at later."""
        if self.type not in ("image", "image_url", "input_image"):
            return None
        keys = "image_url", "source", "file_id", "image", "path"
        given = next(filter(None, map(self.members.get, keys)), None)
        given = self.members if given is None else given
        if isinstance(given, dict) and isinstance(given.get("data"), str):
            given = f"data:;base64,{given['data']}"
        if isinstance(given, dict):
            given = given.get("url") or given.get("file_id")
        url = given if isinstance(given, str) else ""
        return {"type": "image_url", "image_url": {"url": url}, "sent_as": self.type}

    def words(self) -> str | None:
        """None if it has none that a model can read."""
        if self.type in _TEXTS or self.type == "refusal":
            return self.refusal if self.text is None else self.text
        if (texts := self._document()) is None:
            return None
        return "\n".join(
            joined(list(map(Block.model_validate, one))) if isinstance(one, list) else str(one)
            for one in filter(None, [self.members.get("title"), *texts])
        )


def must_have_words(block: Block) -> Block:
    if block.words() is None:
        raise ValueError(
            "a text needs its text"
            if block.type in _TEXTS
            else f"a block of the type {block.type:.60} cannot be read here"
        )
    return block


def must_be_readable(block: Block) -> Block:
    return block if block.picture() else must_have_words(block)


Content = str | Items[Annotated[Block, AfterValidator(must_have_words)]]
WithPictures = str | Items[Annotated[Block, AfterValidator(must_be_readable)]]
Result = str | Items[Block]


def joined(
    content: str | Sequence[Block] | None, between: str = "\n", define: Callable[[str], str] = str
) -> str:
    """`define` tells of the tool with a name."""

    def words(block: Block) -> str:
        if block.type == "tool_reference":
            name = str(block.members.get("tool_name"))
            return f"This tool can now be called: {define(name)}"
        if block.type == "browser_state":
            return told(block.type, block.members)
        text = block.words()
        return f"[{block.type:.60} left out: this model reads only text]" if text is None else text

    return content if isinstance(content, str) else between.join(map(words, content or ()))


def content_of(
    content: str | Sequence[Block] | None, before: str = "", define: Callable[[str], str] = str
) -> str | list[Json]:
    """Its text after the text `before`; or, if it has pictures, its parts."""
    if isinstance(content, str) or not any(block.picture() for block in content or ()):
        return before + joined(content, define=define)
    parts: list[Json] = [{"type": "text", "text": before}] if before else []
    for are_pictures, blocks in groupby(content or (), lambda block: bool(block.picture())):
        if are_pictures:
            parts += filter(None, (block.picture() for block in blocks))
        else:
            parts.append({"type": "text", "text": joined(list(blocks), define=define)})
    return parts


def followed_by(content: str | list[Json], text: str) -> str | list[Json]:
    if isinstance(content, str):
        return content + text
    return [*content, *[{"type": "text", "text": text}] * bool(text)]


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
