"""A model's chat template, rendered in a sandbox as `transformers` renders it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from anybit._core import FormatError, InvalidArgument
from anybit.files import read_optional_json, read_text

Message = Mapping[str, str]

# These tags only mark text for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def find_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    template = read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        named = {item.get("name"): item.get("template") for item in template if type(item) is dict}
        template = named.get("default", template)
    if template is not None and not isinstance(template, str):
        raise FormatError(f"{folder}: chat_template is neither a string nor a list with a default")
    return template or None


def _refuse(message: str) -> NoReturn:
    raise InvalidArgument(f"the model's chat template refuses this conversation: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(template: str, messages: Sequence[Message], special_tokens: Mapping[str, str]) -> str:
    """The conversation, up to where the assistant's next turn begins."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    source = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], template)
    try:
        return environment.from_string(source).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_refuse,
            strftime_now=lambda layout: datetime.now().astimezone().strftime(layout),
            **special_tokens,
        )
    except InvalidArgument:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise FormatError(f"the model's chat template failed: {error}") from error
