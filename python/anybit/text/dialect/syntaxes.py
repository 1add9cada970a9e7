# ruff: noqa: RUF001 - DeepSeek's tokens have full-width bars.
"""How each family of models writes a tool call.

A row serves to write calls, to read them, and to make their grammar. In its patterns, a word after
`$` stands for a part of the call. A model may add what is in parentheses, and may write any blanks
where a pattern has some.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache
from typing import Any

from anybit.text.dialect.reasoning import Thinking

#: A literal text, a word with its `$`, or the pieces of an optional part.
Piece = str | tuple[str, ...]


@cache
def pieces_of(pattern: str) -> tuple[Piece, ...]:
    found = filter(None, re.split(r"(\(.*?\)|\$[A-Z_]+)", pattern, flags=re.DOTALL))
    return tuple(tuple(map(str, pieces_of(one[1:-1]))) if one[0] == "(" else one for one in found)


def fill(pattern: str, **words: str) -> str:
    pieces = (piece for piece in pieces_of(pattern) if isinstance(piece, str))
    return "".join(words[piece[1:]] if piece[0] == "$" else piece for piece in pieces)


@dataclass(frozen=True)
class Syntax:
    """The calls of one answer are `first call between call ... last`."""

    #: The text from which on a model has begun to call. If it is empty, calls can only begin an
    #: answer, and only a tool's name tells them from an answer in JSON.
    opening: str
    call: str
    first: str = ""
    between: str = ""
    last: str = ""
    #: If not empty, $ARGUMENTS are written one by one in this form, and a string is not escaped.
    argument: str = ""
    #: If not empty, $ARGUMENTS are like JSON, but keys are bare and strings stand between two of
    #: these, unescaped.
    quote: str = ""
    #: Whether $ARGUMENTS are keywords in parentheses, whose values are JSON's or Python's.
    has_keywords: bool = False
    #: How a text is written that comes before the calls.
    text: str = "$TEXT"
    #: What shows this syntax in a chat template that does not write calls itself.
    sign: str = ""
    #: The other ways in which such models write a call.
    also: tuple["Syntax", ...] = ()

    @property
    def forms(self) -> tuple["Syntax", ...]:
        return self, *self.also

    def _written(self, value: Any) -> str:
        if not self.quote or not isinstance(value, str | list | dict):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._written(v)}" for key, v in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._written, value)) + "]"
        return self.quote + value + self.quote

    def _arguments(self, arguments: dict[str, Any]) -> str:
        if self.has_keywords:
            return (
                "(" + ", ".join(f"{key}={self._written(v)}" for key, v in arguments.items()) + ")"
            )
        if not self.argument:
            return self._written(arguments)
        return "".join(
            fill(self.argument, KEY=key, VALUE=value, IS_TEXT="true")
            if isinstance(value, str)
            else fill(self.argument, KEY=key, VALUE=self._written(value), IS_TEXT="false")
            for key, value in arguments.items()
        )

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Each call is a name with its arguments."""
        written = (fill(self.call, NAME=name, ARGUMENTS=self._arguments(a)) for name, a in calls)
        return fill(self.first) + fill(self.between).join(written) + fill(self.last)


def _in_json(opening: str, first: str, last: str, **more: Any) -> Syntax:
    """A list of objects."""
    call = '{"name": "$NAME", "arguments": $ARGUMENTS(, "id": "$ID")}'
    return Syntax(opening, call, first, ", ", last, **more)


def _tagged(inner: str, **more: Any) -> Syntax:
    call = f"<tool_call>{inner}</tool_call>"
    return Syntax("<tool_call>", call, between="\n", text="$TEXT\n", **more)


def _harmony(opening: str, rest: str = "", **more: Any) -> Syntax:
    kinds = "( <|constrain|>json)( <|constrain|> json)( json)( code)"
    call = f"{opening}$NAME{rest}{kinds}<|message|>$ARGUMENTS"
    text = "<|channel|>commentary<|message|>$TEXT<|end|><|start|>assistant"
    return Syntax(opening.strip(), call, between="<|end|><|start|>assistant", text=text, **more)


def _deepseek(inner: str, between: str, **more: Any) -> Syntax:
    first, call = "<｜tool▁calls▁begin｜>", f"<｜tool▁call▁begin｜>{inner}<｜tool▁call▁end｜>"
    return Syntax(first, call, first, between, "( )<｜tool▁calls▁end｜>", **more)


def _dsml(block: str) -> Syntax:
    """DeepSeek's since V3.2."""
    return Syntax(
        f"<｜DSML｜{block}>",
        '<｜DSML｜invoke name="$NAME">\n$ARGUMENTS</｜DSML｜invoke>\n',
        first=f"<｜DSML｜{block}>\n",
        last=f"</｜DSML｜{block}>",
        argument='<｜DSML｜parameter name="$KEY" string="$IS_TEXT">$VALUE</｜DSML｜parameter>\n',
        text="$TEXT\n\n",
    )


_OBJECT = '{( )("type": "function", )"name": "$NAME", "arguments": $ARGUMENTS( )}'
_BARE = Syntax("", _OBJECT, between="(;)\n", text="$TEXT\n\n")
_PARAMETER = "<parameter=$KEY>\n$VALUE\n</parameter>\n"
_FUNCTION = "<function=$NAME>\n$ARGUMENTS</function>"
_FUNCTOOLS = _in_json("functools[", "functools[", "]")
_MISTRAL_LIST = _in_json("[TOOL_CALLS]", "[TOOL_CALLS]( )[", "]", sign="[TOOL_CALLS]")

#: Qwen's too, and what a model is taught whose template knows no tools.
HERMES = _tagged(f"\n{_OBJECT}\n", sign="<tool_call>", also=(_BARE,))
#: What such a model has seen around a tool's result, in a user's message.
RESULT_TAGS = ("<tool_response>", "</tool_response>")
#: Where several signs are in a template, the first counts.
SYNTAXES = {
    "gpt-oss": _harmony(
        " to=functions.",
        "<|channel|>commentary",
        sign="<|channel|>",
        also=tuple(_harmony(f"<|channel|>{c} to=functions.") for c in ("commentary", "analysis")),
    ),
    "Gemma 4": Syntax(
        "<|tool_call>",
        "<|tool_call>call:$NAME$ARGUMENTS<tool_call|>",
        quote='<|"|>',
        sign="<|tool_call>",
    ),
    "Qwen3-Coder and Qwen3.5": _tagged(
        f"\n{_FUNCTION}\n",
        argument=_PARAMETER,
        sign="<function=",
        also=(Syntax("<function=", f"{_FUNCTION}(\n</tool_call>)", argument=_PARAMETER), HERMES),
    ),
    "GLM": _tagged(
        "$NAME\n$ARGUMENTS",
        argument="<arg_key>$KEY</arg_key>\n<arg_value>$VALUE</arg_value>\n",
        sign="<arg_key>",
    ),
    "Hermes": HERMES,
    "Mistral": Syntax(
        "[TOOL_CALLS]",
        "[TOOL_CALLS]$NAME([CALL_ID]$ID)[ARGS]$ARGUMENTS",
        sign="[ARGS]",
        also=(_MISTRAL_LIST,),
    ),
    "Mistral, before its 11th tokenizer": _MISTRAL_LIST,
    "DeepSeek R1 and V3": _deepseek("function<｜tool▁sep｜>$NAME\n```json\n$ARGUMENTS\n```", "\n"),
    "DeepSeek V3.1": _deepseek("$NAME<｜tool▁sep｜>$ARGUMENTS", "", sign="<｜tool▁sep｜>"),
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "Phi-4-mini": _in_json(
        "<|tool_call|>",
        "<|tool_call|>( )[",
        "]<|/tool_call|>",
        sign="<|tool|>",
        also=(_FUNCTOOLS, _in_json("", "[", "](<|/tool_call|>)")),
    ),
    "FireFunction": _FUNCTOOLS,
    "Apriel": _in_json("<tool_calls>", "<tool_calls>[", "]</tool_calls>"),
    "Nemotron Nano 2": _in_json("<TOOLCALL>", "<TOOLCALL>[", "]</TOOLCALL>"),
    "Muse Glimmer": Syntax(
        "<atem:function_calls>",
        '( to=$NAME<|message|>)<atem:function_calls>\n<atem:invoke name="$NAME">\n$ARGUMENTS'
        "</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        argument='<atem:parameter name="$KEY">$VALUE</atem:parameter>\n',
    ),
    "LFM2": Syntax(
        "<|tool_call_start|>",
        "$NAME$ARGUMENTS",
        first="<|tool_call_start|>[",
        between=", ",
        last="]<|tool_call_end|>",
        has_keywords=True,
        sign="List of tools: ",
    ),
    "Functionary 3.1": Syntax("<function=", "<function=$NAME>$ARGUMENTS</function>"),
    "Llama 3": replace(
        _BARE, call=_OBJECT.replace("arguments", "parameters"), sign='"parameters": ', also=(_BARE,)
    ),
}


@cache
def markers_of(*rows: Syntax | Thinking) -> tuple[str, ...]:
    """All in these rows that a tokenizer may have as one added token."""
    text = str(list(map(astuple, rows)))
    return tuple(sorted(set(re.findall(r"(?=(<[^<>\s]+>|\[/?[A-Z_]+\]|｜DSML｜))", text))))
