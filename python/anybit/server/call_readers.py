"""Reads one tool call at the start of a text, in whichever syntax it is."""

import json
import re
from typing import Any, NoReturn

from anybit.server.tools import GEMMA, QWEN_XML, Json, Syntax, Tools, takes_text

_BARE_NAME = re.compile(r"([^\s\[\]{}]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")
_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_GEMMA_CALL = re.compile(r"call:([^\s{}]+)(?=\{)")
#: Its own strings, JSON's, a key without quotes, and the end of the call.
_GEMMA_PIECE = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])\s*([^{}\[\],:"<]+)(?=:)|(<tool_call\|>)',
    re.DOTALL,
)

#: The name, the arguments, and where the call ends.
Read = tuple[Any, Any, int]


def _no_number(name: str) -> NoReturn:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_constant=_no_number)


def _in_json(text: str) -> Read:
    named = _BARE_NAME.match(text)
    value, end = _DECODER.raw_decode(text, named.end() if named else 0)
    call = {"name": named[1], "arguments": value} if named else value
    arguments = call.get("arguments", call.get("parameters", {}))
    return call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments, end


def _typed(text: str, schema: Json) -> Any:
    """Only the schema tells the string 12 from the number."""
    if takes_text(schema):
        return None if text == "null" and '"null"' in json.dumps(schema) else text
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _in_xml(text: str, tools: Tools) -> Read:
    if not (found := _FUNCTION.match(text)):
        return _in_json(text)
    name, end, arguments = found[1], found.end(), {}
    schemas = tools.argument_schemas(name)
    while found := _PARAMETER.match(text, end):
        arguments[found[1]], end = _typed(found[2], schemas.get(found[1], {})), found.end()
    if not text.startswith("</function>", end):
        raise ValueError
    return name, arguments, end + len("</function>")


def _in_gemmas(text: str) -> Read:
    if not (named := _GEMMA_CALL.match(text)):
        raise ValueError
    written, done = "", named.end()
    for piece in _GEMMA_PIECE.finditer(text, done):
        written += text[done : piece.start()]
        if piece[3]:
            return named[1], _DECODER.decode(written), piece.start()
        bare = piece[2].strip() if piece[2] else piece[1]
        written += piece[0] if bare is None else json.dumps(bare)
        done = piece.end()
    raise ValueError


def begins_call(text: str) -> bool:
    return text.startswith(("{", "<function=", "call:")) or bool(_BARE_NAME.match(text))


def read_call(text: str, syntax: Syntax, tools: Tools) -> tuple[str, str, str] | None:
    """The name, the arguments as a JSON object, and the rest of the text; if it is all there."""
    try:
        if syntax is QWEN_XML:
            name, arguments, end = _in_xml(text, tools)
        else:
            name, arguments, end = _in_gemmas(text) if syntax is GEMMA else _in_json(text)
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (AttributeError, ValueError, LookupError, TypeError, RecursionError):
        return None
    # Without a marker, only the name tells a call from an answer in JSON.
    meant = syntax.opening or any(name == tool["name"] for tool in tools.functions)
    valid = meant and isinstance(name, str) and isinstance(arguments, dict)
    return (name, written, text[end:]) if valid else None
