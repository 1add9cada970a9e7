"""The messages of a chat, and the file that keeps them."""

import json
from itertools import takewhile
from pathlib import Path
from typing import Any

import anybit
from anybit.system.files import parse_object, read_text, replacing


def read_messages(file: Path) -> list[dict[str, Any]]:
    """The file is `{"messages": [...]}`, as in a request to the server or a training set."""
    messages = parse_object(read_text(file), str(file)).get("messages")
    if not isinstance(messages, list) or not all(
        isinstance(one, dict)
        and isinstance(one.get("role"), str)
        and isinstance(one.get("content"), str | list)
        for one in messages
    ):
        raise anybit.FormatError(f"{file} has no messages, each with a role and a content")
    return messages


def write_messages(file: Path, messages: list[dict[str, Any]]) -> None:
    """It replaces nothing but another conversation, and that only once this one is written."""
    if file.exists():
        try:
            read_messages(file)
        except anybit.FormatError:
            raise anybit.FileError(f"{file} exists, and is no saved conversation") from None
    with replacing(file) as stream:
        stream.write(json.dumps({"messages": messages}, indent=1).encode() + b"\n")


def unanswered_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those of the last answer whose results are still to come."""
    results = len(list(takewhile(lambda one: one["role"] == "tool", reversed(messages))))
    calls = messages[-1 - results].get("tool_calls") if results < len(messages) else None
    return (
        [call for call in calls[results:] if isinstance(call, dict)]
        if isinstance(calls, list)
        else []
    )


def without_oldest(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the older half of the turns, which leaves room for several more. A system prompt
    stays."""
    starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
    kept = [*starts, len(messages)][(len(starts) + 1) // 2]
    return [m for i, m in enumerate(messages) if i >= kept or m["role"] == "system"]
