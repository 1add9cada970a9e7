"""The tools of a request, in any protocol, as functions that a model can call.

A hosted tool, which another company's servers would run, is left out.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, model_validator

from anybit._core import InvalidArgument
from anybit.protocols.fields import Fields, Items, also
from anybit.text.dialect.tools import Json, Tool, Tools

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}


def _built_in(description: str, *required: str, **properties: Json) -> Tool:
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return Tool("", description, schema)


def _one_of(choices: str) -> Json:
    return _TEXT | {"enum": choices.split()}


_EDITS: Json = {
    "path": _TEXT,
    "view_range": {"type": "array", "items": _NUMBER},
    "insert_line": _NUMBER,
}
_EDITS |= dict.fromkeys(("file_text", "old_str", "new_str", "insert_text"), _TEXT)
#: Those that the client runs, and whose schemas it does not send. By their types without a date.
_BUILT_IN = {
    "bash": _built_in("Runs a command in a shell.", command=_TEXT, restart={"type": "boolean"}),
    "text_editor": _built_in(
        "Shows, creates and edits files.",
        *("command", "path"),
        command=_one_of("view create str_replace insert"),
        **_EDITS,
    ),
    "memory": _built_in(
        "Keeps notes in files under /memories, for later conversations.",
        "command",
        command=_one_of("view create str_replace insert delete rename"),
        **_EDITS,
        old_path=_TEXT,
        new_path=_TEXT,
    ),
    "shell": _built_in("Runs shell commands.", "commands", commands=_TEXTS, timeout_ms=_NUMBER),
    "local_shell": _built_in(
        "Runs a program with its arguments.", "command", command=_TEXTS, working_directory=_TEXT
    ),
    "apply_patch": _built_in(
        "Creates, updates or deletes a file. Each line of diff begins with +, - or a space.",
        *("type", "path"),
        type=_one_of("create_file update_file delete_file"),
        path=_TEXT,
        diff=_TEXT,
    ),
}
_HOSTED = re.compile(
    "web_search.*|web_fetch|file_search|code_(interpreter|execution)|image_generation|mcp.*|clock"
    "|tool_search.*|programmatic_tool_calling|wait|advisor"
)


class GivenTool(Fields):
    binding = ("parameters",)

    type: str = "function"
    name: Name | None = None
    description: str | None = None
    parameters: Json | None = also("parameters", "input_schema", "inputSchema")
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: Items[Json] | None = None
    #: Of a custom tool, which takes one text.
    format: Json | None = None
    #: Of a namespace.
    tools: Items["GivenTool"] | None = None
    execution: str | None = None
    environment: Json | str | None = None

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, given: Any) -> Any:
        """Chat completions have the members one level down."""
        inner = isinstance(given, dict) and (given.get("function") or given.get("custom"))
        return {"type": given.get("type")} | inner if isinstance(inner, dict) else given

    @model_validator(mode="after")
    def _check(self) -> "GivenTool":
        if self.kind in ("function", "custom", "namespace"):
            if not self.name:
                raise ValueError("a tool needs a name")
        elif self.kind not in (*_BUILT_IN, "tool_search") and not self.is_hosted:
            raise ValueError(f"anybit does not support a tool of the type {self.type:.60}")
        return self

    @property
    def kind(self) -> str:
        """Anthropic's custom tools are functions."""
        is_function = self.type == "custom" and self.parameters is not None
        return "function" if is_function else re.sub(r"_\d{8}$", "", self.type)

    @property
    def is_hosted(self) -> bool:
        in_container = (
            isinstance(self.environment, dict) and self.environment.get("type") != "local"
        )
        return in_container or (bool(_HOSTED.fullmatch(self.kind)) and self.execution != "client")

    def as_tool(self, name: str) -> Tool:
        usual = _BUILT_IN.get(self.kind, Tool(""))
        words, schema = [self.description or usual.description], self.parameters or usual.parameters
        if self.input_examples:
            words.append(f"Examples: {json.dumps(self.input_examples, ensure_ascii=False)}")
        if self.kind == "custom":
            grammar = (self.format or {}).get("grammar") or self.format or {}
            if isinstance(grammar, dict) and "definition" in grammar:
                words.append(f"Its input follows this grammar:\n{grammar['definition']}")
            schema = _built_in("", "input", input=_TEXT).parameters
        description = "\n".join(filter(None, words))
        return Tool(name, description, schema, bool(self.strict), bool(self.defer_loading))


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    """By the name under which the model knows it, each tool, and its namespace."""

    def __init__(self, given: Sequence[GivenTool] | None) -> None:
        self.given: dict[str, tuple[GivenTool, str | None]] = {}
        self.tools: dict[str, Tool] = {}
        self._defined: set[str] = set()
        self.add(given or ())
        # A deferred tool stays out of the prompt only if the client can find it for the model.
        if any(one.kind.startswith("tool_search") and one.is_hosted for one in given or ()):
            self.tools = {name: replace(tool, deferred=False) for name, tool in self.tools.items()}

    def _members(
        self, given: Sequence[GivenTool], namespace: str | None = None
    ) -> Iterator[tuple[GivenTool, str | None]]:
        """A namespace's description goes with its first tool."""
        for one in given:
            if one.kind != "namespace":
                yield one, namespace
            elif one.tools:
                first, *others = one.tools
                words = "\n".join(filter(None, [one.description, first.description]))
                members = [first.model_copy(update={"description": words}), *others]
                yield from self._members(members, full_name(one.name or "", namespace))

    def add(self, given: Sequence[GivenTool], *, deferred: bool = False) -> list[str]:
        """Gives the names of those that can be called. One that it has already stays as it is."""
        names = []
        for one, namespace in self._members(given):
            if not one.is_hosted:
                names.append(name := full_name(one.name or one.kind, namespace))
                tool = one.as_tool(name)
                self.given.setdefault(name, (one, namespace))
                self.tools.setdefault(name, replace(tool, deferred=True) if deferred else tool)
        return names

    def define(self, name: str) -> str:
        """All about a tool the first time, and after that its name."""
        if name not in self.tools or name in self._defined:
            return name
        self._defined.add(name)
        return json.dumps(self.tools[name].plain(), ensure_ascii=False)

    def kind_of(self, name: str) -> str:
        return self.given[name][0].kind if name in self.given else "function"

    def chosen(self, choice: "str | ToolChoice | None", parallel: bool | None) -> Tools:
        choice = choice if isinstance(choice, ToolChoice) else ToolChoice(type=choice or "auto")
        mode, allowed = choice.type, None
        if mode == "allowed_tools":
            names = (one.full_name for one in choice.tools or ())
            allowed = [name for name in names if name in self.tools or not _HOSTED.fullmatch(name)]
            mode = choice.mode
        elif mode not in ("auto", "none", "required", "any"):
            mode, allowed, parallel = "required", [choice.full_name], False
        if mode == "none":
            return Tools()
        if allowed and _HOSTED.fullmatch(allowed[0]) and allowed[0] not in self.tools:
            raise InvalidArgument(
                f"tool_choice asks for {allowed[0]!r:.80}, a hosted tool, which anybit lacks"
            )
        parallel = parallel is not False and not choice.disable_parallel_tool_use
        return Tools(list(self.tools.values()), mode != "auto", allowed, parallel)


class ToolChoice(Fields):
    type: str
    name: Name | None = None
    namespace: Name | None = None
    mode: str = "auto"
    tools: Items["ToolChoice"] | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, given: Any) -> Any:
        inner = isinstance(given, dict) and given.get(str(given.get("type", "function")))
        return {"type": given.get("type", "function")} | inner if isinstance(inner, dict) else given

    @property
    def full_name(self) -> str:
        return full_name(self.name or self.type, self.namespace)


class CustomInput:
    """Gives a custom tool's text while its call, `{"input": "..."}`, comes."""

    _START = re.compile(r'\{"input": "')
    #: Whole characters and escapes. Half a surrogate pair waits for the other.
    _WHOLE = re.compile(
        r'(?:[^"\\]|\\[^u]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4})*', re.IGNORECASE
    )

    def __init__(self) -> None:
        self._held = ""
        self._has_begun = False

    def add(self, text: str) -> str:
        self._held += text
        if not self._has_begun and (start := self._START.match(self._held)):
            self._held, self._has_begun = self._held[start.end() :], True
        found = self._WHOLE.match(self._held) if self._has_begun else None
        whole = found[0] if found else ""
        self._held = self._held[len(whole) :]
        try:
            return str(json.loads(f'"{whole}"'))
        except ValueError:  # The call will not be whole.
            return ""
