"""What a chat template can take, found by rendering small conversations with it.

So a fine-tune's own template works too. Each question is asked once, when it first matters.
"""

import json
import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from anybit._core import FormatError
from anybit.text.chat_template import READS_PARTS, render
from anybit.text.dialect.parts import Part, settled
from anybit.text.dialect.reader import Reader
from anybit.text.dialect.reasoning import TAGS
from anybit.text.dialect.syntaxes import RESULT_TAGS, SYNTAXES, Syntax
from anybit.text.dialect.tools import Json, Tool, Tools
from anybit.text.sandbox import TemplateRefusal

T = TypeVar("T")

_NAME = "probe_tool"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = Tool(_NAME, "ProbeDescription", _SCHEMA)
_WORD = re.compile(r"Probe\d\d")


class asked_once(Generic[T]):  # noqa: N801 - it is used as a decorator.
    """`cached_property` without the lock that it has before Python 3.12. That would be held while
    a template runs, and a process that forks meanwhile would leave its child waiting for ever."""

    def __init__(self, ask: Callable[[Any], T]) -> None:
        self._ask = ask

    def __get__(self, owner: object, _: type | None = None) -> T:
        answer = vars(owner)[self._ask.__name__] = self._ask(owner)
        return answer


@dataclass(frozen=True)
class CallForm:
    """How a template wants a message with calls."""

    arguments_as_text: bool = False
    #: Its content, when it has no text.
    no_text: str | None = ""

    def apply(self, message: Json) -> Json:
        def listed(call: Json) -> Json:
            function = call["function"]
            as_text = json.dumps(function["arguments"], ensure_ascii=False)
            return call | {"function": function | {"arguments": as_text}}

        calls = message["tool_calls"]
        calls = list(map(listed, calls)) if self.arguments_as_text else calls
        return message | {"content": message.get("content") or self.no_text, "tool_calls": calls}


_CALL_FORMS = [CallForm(as_text, none) for as_text in (False, True) for none in ("", None)]


def conversation(shape: str, form: CallForm = _CALL_FORMS[0]) -> list[Json]:
    """`shape` has a role for each message, or `call`, `calls` for two, `text+call` or `empty`.
    Each text and each argument is a word of its own, and they count up."""
    words, ids = (f"Probe{i:02}" for i in range(100)), (f"call{i:05}" for i in range(100))
    messages: list[Json] = []
    open_calls: list[Json] = []
    for kind in shape.split():
        text = "" if kind in ("call", "calls", "empty") else next(words)
        if "call" in kind:
            functions = [
                {"name": _NAME, "arguments": {"key": next(words)}} for _ in range(1 + ("s" in kind))
            ]
            calls = [{"id": next(ids), "type": "function", "function": one} for one in functions]
            messages.append(form.apply({"role": "assistant", "content": text, "tool_calls": calls}))
            open_calls = list(calls)
        elif kind == "tool":
            own = {"tool_call_id": open_calls.pop(0)["id"], "name": _NAME} if open_calls else {}
            messages.append({"role": kind, "content": text, "tool_call_id": next(ids)} | own)
        else:
            messages.append({"role": kind.replace("empty", "assistant"), "content": text})
    return messages


def _read_calls(syntax: Syntax, text: str) -> list[Part]:
    text = text if syntax.opening else text[text.find("{") :]
    own = replace(syntax, also=())
    parts = settled(Reader(TAGS, own, Tools([_TOOL])).add(text, last=True))
    return [part for part in parts if part.kind == "call" and "Probe" in part.text]


def as_parts(message: Json) -> Json:
    is_text = isinstance(message.get("content"), str)
    return (
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if is_text
        else message
    )


class Abilities:
    def __init__(self, template: str, variables: Mapping[str, Any], tokens: Set[str]) -> None:
        """`tokens` are those that were added to the model's vocabulary."""
        self._tokens = tokens
        self.template = template
        self.variables = dict(variables)
        self._shown: dict[str, bool] = {}

    def text_of(self, messages: list[Json], **variables: Any) -> str:
        """Nothing if the template fails."""
        try:
            return render(self.template, messages, self.variables | variables, continuing=False)
        except (TemplateRefusal, FormatError):
            return ""

    def _probe(self, messages: list[Json]) -> str:
        has_tools = any(m.get("tool_calls") or m["role"] == "tool" for m in messages)
        tools = {"tools": [{"type": "function", "function": _TOOL.plain()}]} if has_tools else {}
        return self.text_of(
            list(map(as_parts, messages)) if self.needs_parts else messages, **tools
        )

    def _has_words(self, messages: list[Json], *, in_order: bool = True) -> bool:
        wanted, found = _WORD.findall(str(messages)), _WORD.findall(self._probe(messages))
        return sorted(wanted) == (list(dict.fromkeys(found)) if in_order else sorted(set(found)))

    def shows(self, *shapes: str) -> bool:
        """Whether it writes every word of such conversations, and in their order."""
        for shape in shapes:
            if shape not in self._shown:
                form = "call" in shape and self.call_form
                self._shown[shape] = self._has_words(conversation(shape, form or CallForm()))
        return all(map(self._shown.__getitem__, shapes))

    @asked_once
    def needs_parts(self) -> bool:
        """Whether a content must be a list."""
        plain = conversation("user")
        return (
            bool(READS_PARTS.search(self.template))
            and not _WORD.search(self.text_of(plain))
            and bool(_WORD.search(self.text_of(list(map(as_parts, plain)))))
        )

    @asked_once
    def _with_picture(self) -> str:
        parts = [{"type": "image"}, {"type": "text", "text": "Probe00"}]
        return self.text_of([{"role": "user", "content": parts}])

    def writes_for_picture(self, placeholder: str) -> bool:
        return self._with_picture.count(placeholder) == 1 and "Probe00" in self._with_picture

    @asked_once
    def has_system(self) -> bool:
        """It may move that to the last user's turn."""
        return self._has_words(conversation("system user assistant user"), in_order=False)

    @asked_once
    def keeps_system_after_result(self) -> bool:
        shape = "system user call tool" if self.call_form else "system user assistant tool"
        return "Probe00" in self._probe(conversation(shape, self.call_form or CallForm()))

    @asked_once
    def takes_later_system(self) -> bool:
        """In its place. One that moved to the front would change the prompt's beginning."""
        return self.shows("system system user assistant system user", "user assistant user system")

    def _written_calls(self, shape: str, form: CallForm) -> str:
        """What the template writes after the first message."""
        return self._probe(conversation(shape, form)).partition("Probe00")[2]

    @asked_once
    def _own_syntax(self) -> tuple[Syntax, str] | None:
        """The syntax of the calls that the template writes, and what it writes before a name."""
        for form in _CALL_FORMS:
            text = self._written_calls("user call tool", form)
            for syntax in SYNTAXES.values():
                if calls := _read_calls(syntax, text):
                    return syntax, calls[0].written.partition(_NAME)[0].lstrip("\n")
        return None

    @asked_once
    def syntax(self) -> Syntax | None:
        """None if the template knows no tools, or writes calls in a way that anybit cannot read."""
        if self._own_syntax:
            return self._own_syntax[0]
        signed = (row for row in SYNTAXES.values() if row.sign and row.sign in self.template)
        return None if "tools" not in self.template or self.call_form else next(signed, None)

    @property
    def before_name(self) -> str | None:
        return self._own_syntax and self._own_syntax[1]

    @asked_once
    def call_form(self) -> CallForm | None:
        """None if the template cannot write two rounds of calls."""
        shape, lengths = "user call tool call tool", {}
        for form in _CALL_FORMS:
            rounds = _WORD.split(text := self._written_calls(shape, form))
            if len(rounds) < 5:
                continue
            own = self._own_syntax and self._own_syntax[0]
            if not own or all(_read_calls(own, one) for one in re.split("Probe0[24]", text)[:2]):
                lengths[form] = len(text)
        return min(lengths, key=lambda form: (form.arguments_as_text, lengths[form]), default=None)

    @asked_once
    def lacks_result_tags(self) -> bool:
        """Whether it writes a result as a user's message, though the model has tokens for one."""
        as_result, as_user = (conversation(f"user assistant {role}") for role in ("tool", "user"))
        return RESULT_TAGS[0] in self._tokens and self.text_of(as_result) == self.text_of(as_user)

    @asked_once
    def needs_short_ids(self) -> bool:
        """Mistral's have nine letters or digits."""
        messages = conversation("user call tool", self.call_form or CallForm())
        messages[1]["tool_calls"][0]["id"] = messages[2]["tool_call_id"] = "call_1"
        return not self._probe(messages)

    @asked_once
    def reasoning_key(self) -> str:
        """Where a message has its reasoning; `content` stands for a part of that."""
        messages = conversation("user call tool", self.call_form or CallForm())
        thought = {"type": "thinking", "thinking": "ProbeThought"}
        for key in ("reasoning_content", "thinking", "reasoning", "content"):
            own = messages[1] | {key: [thought] if key == "content" else "ProbeThought"}
            text = self._probe([messages[0], own, messages[2]])
            if "ProbeThought" in text and "'thinking'" not in text and '"thinking"' not in text:
                return key
        return "reasoning_content"

    @asked_once
    def place_of_tools(self) -> str | None:
        """`variable`, `system` for a member of the system message, or None if it lists none."""
        listed = [{"type": "function", "function": _TOOL.plain()}]
        system, user = conversation("system user")
        if _TOOL.description in self.text_of(
            [as_parts(user) if self.needs_parts else user], tools=listed
        ):
            return "variable"
        in_system = self.text_of([system | {"tools": _TOOL.description}, user])
        return "system" if _TOOL.description in in_system else None
