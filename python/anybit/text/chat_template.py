"""A model's chat templates, and what they are given, as in `transformers`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from anybit._core import FormatError, InvalidArgument
from anybit.system.files import LONGEST_TEXT, read_optional_json, read_text
from anybit.text import gguf
from anybit.text.sandbox import run_template

#: Such as `{"role": "user", "content": "Hi"}`. The content may also be a list of parts,
#: `[{"type": "image", "image": "cat.png"}, {"type": "text", "text": "Hi"}]`, and a message with
#: `tool_calls` needs none.
Message = Mapping[str, Any]

ADDITIONAL = "additional_chat_templates"
#: Where transformers 4 saved a multimodal model's.
PROCESSORS_TEMPLATE = "chat_template.json"

READS_PARTS = re.compile(r"""\.text\b|\[['"]text['"]\]""")
_END_OF_TEXT = "THE_TEXT_ENDS_HERE"
_ROLES = ("system", "user", "assistant", "tool")


class TooLong(InvalidArgument):
    """A prompt does not fit. If that was counted, it has `tokens` or more, and `most` would fit."""

    def __init__(self, message: str, tokens: int = 0, most: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.most = most


def check_length(characters: int) -> None:
    if characters > LONGEST_TEXT:
        raise TooLong(f"the text is too long: the limit is {LONGEST_TEXT:,} characters")


def find_templates(folder: Path) -> dict[str, str]:
    """By name; the usual one is `default`. Files outrank tokenizer_config.json. The folder
    may be a GGUF file."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted(folder.glob(f"{ADDITIONAL}/*.jinja"))}
    found: Any = {name: read_text(file) for name, file in files.items() if file.exists()}
    if folder.is_file():
        found = gguf.read_templates(folder)
    for name in (PROCESSORS_TEMPLATE, "tokenizer_config.json"):
        found = found or read_optional_json(folder / name).get("chat_template")
    if isinstance(found, list):
        found = {
            str(item.get("name")): item.get("template") for item in found if type(item) is dict
        }
    if not isinstance(found, dict):
        found = {} if found is None else {"default": found}
    if not all(isinstance(template, str) for template in found.values()):
        raise FormatError(f"{folder}: chat_template is neither a string nor a list of named ones")
    return {name: template for name, template in found.items() if template}


def choose(templates: Mapping[str, str], name: str | None, *, has_tools: bool) -> str:
    if not templates:
        raise InvalidArgument("the model has no chat template, so it takes plain text only")
    if name is None:
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
    if not isinstance(name, str) or name not in templates:
        raise InvalidArgument(
            f"the model has no chat template named {name!r:.60}; choose from: "
            + ", ".join(templates)
        )
    return templates[name]


def as_plain_data(value: Any) -> Any:
    """A copy in JSON's types, within the limit on length. Other objects become their text."""
    characters = 0

    def copy(item: Any) -> Any:
        nonlocal characters
        if isinstance(item, Mapping):
            return {copy(str(key)): copy(member) for key, member in item.items()}
        if isinstance(item, Sequence) and not isinstance(item, str):
            return [copy(member) for member in item]
        if item is None or isinstance(item, int | float):
            return item
        if callable(item):
            raise InvalidArgument(f"a template takes data, not {item!r:.60}; give a tool's schema")
        text = str.__str__(item) if isinstance(item, str) else str(item)
        characters += len(text) + 1
        check_length(characters)
        return text

    try:
        return copy(value)
    except RecursionError:
        raise InvalidArgument("the messages or template arguments are nested too deeply") from None


def _text_of(part: object) -> str:
    if isinstance(part, dict) and part.get("type", "text") == "text":
        part = part.get("text")
    if not isinstance(part, str):
        raise InvalidArgument(f"a message's content must be text, not {part!r:.60}")
    return part


def tidy(message: Any, template: str) -> dict[str, Any]:
    """A message as clients send it, in the form that this template reads."""
    kept = {k: v for k, v in message.items() if v is not None} if isinstance(message, dict) else {}
    if kept.get("role") == "tool" and "content" in message:  # A function may return None.
        kept.setdefault("content", "")
    if not kept.get("tool_calls"):
        kept.pop("tool_calls", None)
    if "role" not in kept or not kept.keys() & {"content", "tool_calls"}:
        raise InvalidArgument(f"a message must have a role and a content, not be {message!r:.60}")
    if (role := str(kept["role"]).strip().lower()) in (*_ROLES, "developer"):
        kept["role"] = role
    parts = kept.get("content")
    if not isinstance(parts, list):
        return kept
    typed = all(isinstance(part, dict) and part.get("type") == "text" for part in parts)
    if (parts and typed) or kept["role"] not in ("tool", "ipython"):  # A result may be any data.
        texts = list(map(_text_of, parts))
        as_parts = [{"type": "text", "text": text} for text in texts]
        kept["content"] = as_parts if READS_PARTS.search(template) else "".join(texts)
    return kept


def _run(template: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    try:
        return run_template(template, variables | {"messages": messages})
    except FormatError:
        # Some templates test whether there is a content, and others count on one.
        if all("content" in message for message in messages):
            raise
        return _run(template, [{"content": ""} | message for message in messages], variables)


def check_roles(template: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> None:
    """Most templates pass over a message whose role they do not know."""
    odd = {str(m["role"]): i for i, m in enumerate(messages) if m["role"] not in _ROLES}
    for role, i in odd.items():
        probe = [*messages[:i], messages[i] | {"content": _END_OF_TEXT}, *messages[i + 1 :]]
        if _END_OF_TEXT not in render(template, probe, variables, continuing=False):
            raise InvalidArgument(
                f"the chat template leaves out a message with the role {role!r:.60}; the usual "
                f"roles are {', '.join(_ROLES)}"
            )


def render(
    template: str, messages: list[dict[str, Any]], variables: dict[str, Any], *, continuing: bool
) -> str:
    """The conversation, up to where the assistant's next turn begins, or else up to where the
    last message's text ends."""
    usual = {"add_generation_prompt": not continuing, "tools": None, "documents": None}
    if not continuing:
        return _run(template, messages, usual | variables)

    if not messages or not isinstance(messages[-1].get("content"), str | list):
        raise InvalidArgument("only a message with a text can be continued")
    content, tag = messages[-1]["content"], _END_OF_TEXT + " "
    content = content + (tag if isinstance(content, str) else [{"type": "text", "text": tag}])
    whole = _run(template, [*messages[:-1], messages[-1] | {"content": content}], usual | variables)
    text, found, rest = whole.rpartition(_END_OF_TEXT)
    if not found:
        raise InvalidArgument("the chat template leaves out the message that is to be continued")
    return text if rest.startswith(" ") else text.rstrip()  # As the template trims a message.
