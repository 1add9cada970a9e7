"""Reads a call's arguments in any syntax, and writes them as JSON while they come."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from anybit.text.dialect.scanner import Scanner, Step
from anybit.text.dialect.syntaxes import Piece, Syntax, pieces_of
from anybit.text.dialect.tools import ALL_TYPES, NAME, Tool, as_json, type_of

_WORDS = {"$KEY": re.compile(r'[^<>"\n]*')}
#: In JSON: a number, a constant, or a key without quotes; and a string's characters.
_BARE = re.compile(r'[^,:{}\[\]"<]*')
_IN_STRING = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
#: The same in Python: a name, a number or a constant; and what stands between single quotes.
PYTHON_WORD = re.compile(r"""[^\s,:=(){}\[\]"'<]*""")
_KEYWORD = re.compile(r"[^=,()<]*")
_IN_SINGLE_QUOTES = re.compile(r"[^'\\]*(?:\\.[^'\\]*)*", re.DOTALL)
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
#: Templates write some values as Python does.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
#: A longer value is no number or constant.
_LONGEST_SCALAR = 40


def _no_number(name: str) -> NoReturn:
    raise ValueError(name)


def parse_json(text: str) -> Any:
    """Raises ValueError, also for what only Python takes for JSON."""
    try:
        value = json.loads(text, parse_constant=_no_number)
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError from None
    return value


def _typed(text: str, types: frozenset[str]) -> Any:
    """Only the schema tells the string 12 from the number."""
    try:
        value = parse_json(_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    fits = type_of(value) in types and not isinstance(value, str)
    return value if fits or "string" not in types else text


def _as_in_json(text: str) -> str:
    """From between Python's quotes, where a backslash that escapes nothing stays."""
    others = {'"': '\\"', "\\'": "'", "\\x": "\\u00"}

    def respelled(found: re.Match[str]) -> str:
        return found[0] if found[1] else others.get(found[0], "\\" + found[0])

    return re.sub(r'(\\["\\/bfnrtu])|\\.|"', respelled, text, flags=re.DOTALL)


def follow(
    scanner: Scanner, pieces: Sequence[Piece], words: dict[str, str], name: re.Pattern[str] = NAME
) -> Step[bool]:
    """Takes the pieces of a pattern if they come next, and puts its words into `words`."""
    start = scanner.at
    for piece in pieces:
        if isinstance(piece, tuple):
            yield from follow(scanner, piece, words)
            continue
        if piece[0] == "$":
            yield from scanner.blanks()
            words[piece] = (yield from scanner.run(_WORDS.get(piece, name))).strip()
        if not (words[piece] if piece[0] == "$" else (yield from scanner.literal(piece))):
            scanner.at = start
            return False
    return True


class Arguments:
    """Of one call. Each step gives whether the text was what the syntax has there."""

    def __init__(
        self, scanner: Scanner, syntax: Syntax, tool: Tool | None, write: Callable[[str], object]
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._tool = tool
        self._write = write

    def _write_text(self, text: str) -> None:
        self._write(as_json(text)[1:-1])

    def _escaped_string(self, quote: str) -> Step[bool]:
        """From just after its first quote."""
        scanner = self._scanner
        while True:
            found = (_IN_STRING if quote == '"' else _IN_SINGLE_QUOTES).match(
                scanner.text, scanner.at
            )
            assert found
            scanner.at = found.end()
            text = _as_in_json(found[0]) if self._syntax.has_keywords else found[0]
            self._write(text.translate(_CONTROLS))
            if scanner.text.startswith(quote, scanner.at) or scanner.is_whole:
                return (yield from scanner.literal(quote, loosely=False))
            yield

    def _string(self) -> Step[bool]:
        scanner, quote = self._scanner, self._syntax.quote
        if quote and (yield from scanner.literal(quote)):
            self._write('"')
            yield from scanner.until([quote], self._write_text)
            is_whole = yield from scanner.literal(quote)
        elif is_whole := (yield from scanner.literal('"')):
            self._write('"')
            is_whole = yield from self._escaped_string('"')
        elif is_whole := self._syntax.has_keywords and (yield from scanner.literal("'")):
            self._write('"')
            is_whole = yield from self._escaped_string("'")
        self._write('"' * is_whole)
        return is_whole

    def container(self) -> Step[bool]:
        """An object or an array in JSON, or in what the syntax has instead."""
        scanner, depth = self._scanner, 0
        while True:
            yield from scanner.blanks()
            word = (
                yield from scanner.run(PYTHON_WORD if self._syntax.has_keywords else _BARE)
            ).strip()
            yield from scanner.blanks()
            character = yield from scanner.peek()
            self._write(as_json(word) if word and character == ":" else _CONSTANTS.get(word, word))
            if character and character in "{}[],:":
                scanner.at += 1
                self._write(character + " " * (character in ",:"))
                depth += (character in "{[") - (character in "}]")
                if depth <= 0:
                    return True
            elif not (yield from self._string()):
                return False

    def keywords(self) -> Step[bool]:
        """With their parentheses."""
        scanner, comma = self._scanner, ""
        yield from scanner.literal("(")
        self._write("{")
        while not (yield from scanner.literal(")")):
            yield from scanner.blanks()
            key = yield from scanner.run(_KEYWORD)
            if not (yield from scanner.literal("=")):
                return False
            self._write(f"{comma}{as_json(key.strip())}: ")
            comma = ", "
            yield from scanner.blanks()
            if word := (yield from scanner.run(PYTHON_WORD)):
                self._write(_CONSTANTS.get(word, word))
            elif not (
                yield from self.container()
                if (yield from scanner.peek()) in ("{", "[")
                else self._string()
            ):
                return False
            yield from scanner.literal(",")
        self._write("}")
        return True

    def _value(self, types: frozenset[str], closing: str) -> Step[bool]:
        """One that has no quotes. It is held back for as long as its type is in doubt."""
        scanner, held, is_text = self._scanner, "", False
        is_nested = (yield from scanner.peek()) in ("{", "[") and bool(types & {"object", "array"})

        def take(text: str) -> None:
            nonlocal held, is_text
            held += text
            is_long = len(held) > _LONGEST_SCALAR and not is_nested
            if not is_text and "string" in types and (len(types) == 1 or is_long):
                is_text = True
                self._write('"')
            if is_text:
                self._write_text(held)
                held = ""

        if is_nested and "string" not in types:
            return (yield from self.container()) and (yield from scanner.literal(closing))
        if not (yield from scanner.until([closing.rstrip(), closing.strip()], take)):
            return False
        self._write('"' if is_text else as_json(_typed(held, types)))
        return (yield from scanner.literal(closing))

    def one_by_one(self, ending: str) -> Step[bool]:
        """Up to and with the tag that ends them."""
        *before, _, closing = map(str, pieces_of(self._syntax.argument))
        words: dict[str, str] = {}
        self._write("{")
        comma = ""
        while (yield from follow(self._scanner, before, words)):
            self._write(f"{comma}{as_json(words['$KEY'])}: ")
            comma = ", "
            yield from self._scanner.literal("\n" * before[-1].endswith("\n"), loosely=False)
            types = self._tool.types_of(words["$KEY"]) if self._tool else ALL_TYPES
            told = {"true": frozenset(["string"]), "false": ALL_TYPES - {"string"}}
            if not (yield from self._value(told.get(words.get("$IS_TEXT", ""), types), closing)):
                return False
        is_whole = yield from self._scanner.literal(ending)
        self._write("}" * is_whole)
        return is_whole
