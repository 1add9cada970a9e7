"""Rewrites a conversation until its chat template can take it, and loses no word of it.

A conversation that the template takes stays as it is. How a message is rewritten depends only on
its neighbours, so that a prompt begins like that of the turn before.
"""

import hashlib
import re
import secrets
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from anybit.text.dialect.abilities import Abilities, as_parts
from anybit.text.dialect.declarations import declared, lesson
from anybit.text.dialect.syntaxes import HERMES, RESULT_TAGS, fill
from anybit.text.dialect.tools import Json, as_json

#: Follows the name of a call before which a text is to be put, with that text's number.
_PLACE = f"X{secrets.token_hex(8)}X"


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(str(part["text"]) for part in content)
    return content if isinstance(content, str) else as_json(content)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _merged(messages: Sequence[Json]) -> Json:
    """The last may have calls."""
    merged = messages[-1] | {"content": _joined(*map(text_of, messages))}
    thoughts = _joined(*(str(message.get("reasoning_content", "")) for message in messages))
    return merged | ({"reasoning_content": thoughts} if thoughts else {})


def _without_repeats(messages: Sequence[Json], role: str) -> list[Json]:
    runs: list[list[Json]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if not message["role"] == last.get("role") == role or last.get("tool_calls"):
            runs.append([])
        runs[-1].append(message)
    return [_merged(run) if len(run) > 1 else run[0] for run in runs]


def _follows(messages: Sequence[Json], first: str, second: str) -> bool:
    return any((one["role"], other["role"]) == (first, second) for one, other in pairwise(messages))


@dataclass
class _Round:
    """A message; and if it has calls, those, each with its result if that has come."""

    message: Json
    calls: list[Json]
    results: list[Json | None]


def _rounds(messages: Sequence[Json]) -> list[_Round]:
    """Results may come in any order, and after other messages."""
    rounds: list[_Round] = []
    calling, unanswered = _Round({}, [], []), defaultdict[str, deque[int]](deque)
    for message in messages:
        if message["role"] == "tool":
            own = str(message.get("tool_call_id") or "")
            key = own if unanswered.get(own) else "" if own else next(iter(unanswered), "")
            if unanswered.get(key):
                calling.results[unanswered[key].popleft()] = message
                if not unanswered[key]:
                    del unanswered[key]
                continue
        calls = message.get("tool_calls", [])
        rounds.append(_Round(message, calls, [None] * len(calls)))
        if message["role"] == "assistant":
            calling = rounds[-1]
            unanswered.clear()
            for place, call in enumerate(calls):
                unanswered[str(call.get("id") or "")].append(place)
    return rounds


@dataclass
class Fitted:
    messages: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)
    #: What the template would lose or misplace beside a call, and what it writes before a name.
    texts: list[str] = field(default_factory=list)
    before_name: str = ""

    def finished(self, rendered: str) -> str:
        """Puts those texts before their calls, where the model has written them."""
        pieces = re.split(rf"{_PLACE}(\d+)X", rendered)
        left = dict(enumerate(self.texts))
        for i in range(1, len(pieces), 2):
            before, lead, name = pieces[i - 1].rpartition(self.before_name)
            pieces[i - 1], pieces[i] = before + left.pop(int(pieces[i]), "") + lead + name, ""
        return "".join(pieces)


class _Fitter:
    def __init__(self, can: Abilities, *, offers_tools: bool) -> None:
        self._can = can
        self._offers_tools = offers_tools
        self.fitted = Fitted()

    def _with_id(self, message: Json, key: str, fallback: str) -> Json:
        given = str(message.get(key) or fallback)
        if self._can.needs_short_ids and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return message | {key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}
        return message

    def _as_user(self, results: Sequence[Json]) -> Iterator[Json]:
        texts = (f"\n{text_of(one)}\n".join(RESULT_TAGS) for one in results)
        if results:
            yield {"role": "user", "content": "\n".join(texts)}

    def _lone_results(self, results: Sequence[Json], before: Json) -> Iterator[Json]:
        """Those whose calls the template does not see as calls."""
        can = self._can
        is_trained = can.syntax or (can.call_form and not self._offers_tools)
        fits = before.get("role") in ("assistant", "tool") and is_trained
        if (
            fits
            and not can.lacks_result_tags
            and can.shows("user assistant tool tool assistant user")
        ):
            yield from (self._with_id(one, "tool_call_id", "") for one in results)
        else:
            yield from self._as_user(results)

    def _written(self, one: _Round) -> Iterator[Json]:
        """The calls become a part of the message's text."""
        syntax, text = self._can.syntax or HERMES, text_of(one.message)
        functions = (call["function"] for call in one.calls)
        calls = syntax.write([(function["name"], function["arguments"]) for function in functions])
        rest = {key: value for key, value in one.message.items() if key != "tool_calls"}
        yield rest | {"content": fill(syntax.text, TEXT=text) * bool(text) + calls}
        yield from self._lone_results(list(filter(None, one.results)), rest)

    def _native(self, one: _Round, number: int, *, is_last: bool) -> Iterator[Json]:
        can, message, text = self._can, one.message, text_of(one.message)
        assert can.call_form
        calls = [self._with_id(c, "id", f"{number} {i}") for i, c in enumerate(one.calls)]
        results = list(one.results)
        for i, (call, result) in enumerate(zip(calls, results, strict=True)):
            if (
                not result
                and not is_last
                and not can.shows("user calls tool user", "user call user")
            ):
                result = {"role": "tool", "content": "(no result)"}
            named = {"tool_call_id": call["id"]} if "id" in call else {}
            results[i] = result and {"name": call["function"]["name"]} | result | named
        if text and not can.shows("user text+call tool text+call tool assistant user"):
            message = message | {"content": ""}
            if can.syntax and can.before_name:
                function, texts = calls[0]["function"], self.fitted.texts
                marked = function | {"name": f"{function['name']}{_PLACE}{len(texts)}X"}
                calls[0] = calls[0] | {"function": marked}
                texts.append(fill(can.syntax.text, TEXT=text))
                self.fitted.before_name = can.before_name
            else:
                yield {"role": "assistant", "content": text}
        step = len(calls) if len(calls) == 1 or can.shows("user calls tool tool") else 1
        for i in range(0, len(calls), step):
            own = {"role": "assistant"} if i else message
            yield can.call_form.apply(own | {"tool_calls": calls[i : i + step]})
            yield from filter(None, results[i : i + step])

    def with_calls(self, messages: Sequence[Json]) -> list[Json]:
        can, fitted, rounds = self._can, list[Json](), _rounds(messages)
        for number, one in enumerate(rounds):
            if one.message["role"] == "tool":
                fitted += self._lone_results([one.message], fitted[-1] if fitted else {})
            elif not one.calls:
                fitted.append(one.message)
            elif can.call_form and (can.syntax or not self._offers_tools):
                fitted += self._native(one, number, is_last=one is rounds[-1])
            else:
                fitted += self._written(one)
        return fitted

    def with_tools(self, system: list[Json], functions: Sequence[Json]) -> list[Json]:
        """`system` has the messages that open the conversation."""
        can = self._can
        if can.syntax and can.place_of_tools == "variable":
            self.fitted.variables["tools"] = declared(functions, can)
            return system
        if can.syntax and can.place_of_tools == "system":
            return [_merged([*system, {"role": "system"}]) | {"tools": as_json(functions)}]
        taught = {"role": "system", "content": lesson(can.syntax or HERMES, functions)}
        return [_merged([*system, taught])]

    def with_system(self, system: list[Json], rest: list[Json]) -> list[Json]:
        can, roles = self._can, [message["role"] for message in rest]
        if (len(system) > 1 or "system" in roles) and not can.takes_later_system:
            system = [_merged(system)] if system else []
            rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
        if not rest or rest[0]["role"] == "assistant":
            shape = "system assistant user" if rest else "system"
            is_fine = can.shows(shape) and not self._offers_tools  # Some list tools in that turn.
            rest = rest if is_fine else [{"role": "user", "content": ""}, *rest]
        rest = self._with_turns(rest)
        users = [i for i, message in enumerate(rest) if message["role"] == "user"]
        if not system or not users:
            return system + rest
        if can.has_system and (rest[-1]["role"] == "user" or can.keeps_system_after_result):
            return system + rest
        # Where the template has it in other turns.
        place = users[-1] if can.has_system else users[0]
        return [*rest[:place], _merged([*system, rest[place]]), *rest[place + 1 :]]

    def _with_turns(self, messages: list[Json]) -> list[Json]:
        """For templates in which the user and the assistant must take turns."""
        can = self._can
        if _follows(messages, "user", "user") and not can.shows("user user assistant user user"):
            messages = _without_repeats(messages, "user")
        shape = "user call tool user" if can.call_form else "user assistant tool user"
        if not _follows(messages, "tool", "user") or can.shows(shape):
            return messages
        joined: list[Json] = []
        for message in messages:
            if message["role"] == "user" and joined and joined[-1]["role"] == "tool":
                added = f"The user adds: {text_of(message)}"
                joined[-1] = joined[-1] | {"content": _joined(text_of(joined[-1]), added)}
            else:
                joined.append(message)
        return joined

    def with_reasoning(self, message: Json) -> Json:
        if not message.get("reasoning_content") or self._can.reasoning_key == "reasoning_content":
            return message
        thought, key = message["reasoning_content"], self._can.reasoning_key
        if key != "content":
            return {key: thought} | message
        parts = [
            {"type": "thinking", "thinking": thought},
            {"type": "text", "text": text_of(message)},
        ]
        return message | {"content": parts}


def fit(messages: Sequence[Json], functions: Sequence[Json], can: Abilities) -> Fitted:
    """`functions` are the tools that the prompt is to list."""
    fitter = _Fitter(can, offers_tools=bool(functions))
    given = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

    def is_empty(message: Json) -> bool:
        return message["role"] == "assistant" and not message.get("tool_calls", text_of(message))

    if any(map(is_empty, given[:-1])) and not can.shows("user empty user"):
        given = [message for message in given[:-1] if not is_empty(message)] + given[-1:]
    if _follows(given, "assistant", "assistant") and not can.shows("user assistant assistant user"):
        given = _without_repeats(given, "assistant")
    system = list(takewhile(lambda message: message["role"] == "system", given))
    rest = fitter.with_calls(given[len(system) :])
    system = fitter.with_tools(system, functions) if functions else system
    given = list(map(fitter.with_reasoning, fitter.with_system(system, rest)))
    fitter.fitted.messages = list(map(as_parts, given)) if can.needs_parts else given
    return fitter.fitted
