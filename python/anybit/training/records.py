"""A file of training data, in the spellings that people have, as chats and as plain texts."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from anybit._core import Error, FormatError
from anybit.system.documents import read_document
from anybit.system.files import parse_json, read_lines, read_text
from anybit.text.dialect.tools import Json

#: The most characters of a file that is one JSON list. JSONL is read line by line, and has none.
_LONGEST_LIST = 2**30
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}


@dataclass(frozen=True)
class Chat:
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    template_args: Json = field(default_factory=dict)
    #: If it was a prompt and a completion, which a model without a chat template takes as they are.
    plain: tuple[str, str] | None = None


def _parsed(value: Any, what: str) -> Any:
    """Tables keep nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value or None
    except (ValueError, RecursionError):
        raise FormatError(f"{what} is a string, but no JSON") from None


def _message(given: Any) -> Json:
    if not isinstance(given, dict):
        raise FormatError(f"a message must be an object, not {given!r:.60}")
    message = {key: value for key, value in given.items() if value is not None}
    spelling = str(message.pop("from", message.get("role"))).strip().lower()
    if spelling not in _ROLE_OF:
        raise FormatError(f"the role {spelling!r:.60} is none of {', '.join(_ROLES)}")
    message["role"] = _ROLE_OF[spelling]
    message["content"] = message.pop("value", message.get("content", ""))
    if spelling == "function_call":
        message["tool_calls"] = _parsed(message.pop("content"), "a function call")
    elif calls := message.pop("function_call", message.get("tool_calls")):
        message["tool_calls"] = _parsed(calls, "tool_calls")
    for other in ("reasoning", "thinking"):
        if other in message:
            message.setdefault("reasoning_content", message.pop(other))
    if message.get("weight", 1) not in (0, 1):
        raise FormatError(f"a weight must be 0 or 1, not {message['weight']!r:.60}")
    return message


def _turns(value: Any, role: str, key: str) -> list[Json]:
    if isinstance(value, str) and role:
        return [{"role": role, "content": value}]
    if not isinstance(value := _parsed(value, key), list):
        raise FormatError(f"{key} must be {'a text or ' if role else ''}a list of messages")
    return list(map(_message, value))


def _history(value: Any) -> list[Json]:
    pairs = _parsed(value, "history") or []
    if not isinstance(pairs, list) or any(
        not isinstance(pair, list) or list(map(type, pair)) != [str, str] for pair in pairs
    ):
        raise FormatError("history must be a list of pairs, each a question and its answer")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_empty_answer(message: Json) -> bool:
    is_learned = message["role"] == "assistant" and message.get("weight") != 0
    return is_learned and not any(map(message.get, ("content", "tool_calls", "reasoning_content")))


def _record(given: Any) -> Chat | str:
    if not isinstance(given, dict):
        raise FormatError(f"an example must be an object, not {given!r:.60}")
    row = {key.lower(): value for key, value in given.items() if value is not None}
    plain = None
    answer = next((key for key in ("completion", "output", "response") if key in row), None)
    if "instruction" in row:  # Alpaca's and Dolly's.
        parts = (row.get(key) for key in ("instruction", "input", "context"))
        row["prompt"] = "\n\n".join(str(part) for part in parts if part)
    if key := next((k for k in ("messages", "conversations", "conversation") if k in row), None):
        messages = _turns(row[key], "", key)
    elif "prompt" in row and answer:
        messages = _history(row.get("history"))
        if not messages and isinstance(row["prompt"], str) and isinstance(row[answer], str):
            plain = row["prompt"], row[answer]
        messages += [one | {"weight": 0} for one in _turns(row["prompt"], "user", "prompt")]
        messages += _turns(row[answer], "assistant", answer)
    elif isinstance(row.get("text"), str) and not answer:
        return str(row["text"])
    else:
        raise FormatError(
            f"it has the keys {list(given)!r:.100}, but needs messages, conversations, prompt and "
            "completion, instruction and output, or a text without an answer"
        )
    if any(map(_is_empty_answer, messages)):
        raise FormatError("an answer is empty, which would teach the model to say nothing")
    if row.get("system"):
        messages, plain = _turns(row["system"], "system", "system") + messages, None
    tools = _parsed(row.get("tools") or row.get("functions"), "tools") or []
    arguments = _parsed(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise FormatError("chat_template_kwargs must be an object")
    return Chat(messages, tools, arguments, plain)


def _rows(file: Path) -> Iterator[tuple[str, Any]]:
    if file.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow"):
        raise FormatError(f"{file} is a table; write its rows as JSON, one to a line")
    is_named_so = file.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if file.suffix.lower() == ".pdf":
        yield str(file), {"text": read_document(file)}
        return
    lines = ((i, line) for i, line in enumerate(read_lines(file, _LONGEST_LIST), 1) if line.strip())
    if not (firsts := list(islice(lines, 2))):
        raise FormatError(f"{file} is empty")
    start = firsts[0][1].strip()
    is_one_value = start == "{" or (start[0] == "[" and (start[-1] != "]" or len(firsts) == 1))
    if start.startswith('{"') or (is_named_so and not is_one_value):
        for number, line in chain(firsts, lines):
            yield f"{file}, line {number}", parse_json(line, f"{file}, line {number}")
    elif is_named_so:
        rows = parse_json(read_text(file, _LONGEST_LIST), str(file))
        for number, row in enumerate([rows] if start == "{" else rows, 1):
            yield f"{file}, example {number}", row
    else:
        yield str(file), {"text": read_text(file)}


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise


def read_records(file: Path) -> list[tuple[str, Chat | str]]:
    """Each with its place, for messages."""
    if file.exists() and not file.is_file():
        raise FormatError(f"{file} must be an ordinary file")
    records = []
    for place, row in _rows(file):
        with blaming(place):
            records.append((place, _record(row)))
    return records
