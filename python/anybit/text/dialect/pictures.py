"""How pictures get through a chat template.

A picture is first a word of its message, which is fitted to the template as any text is. In a
user's message it then becomes the part that the template knows, if it knows any. Elsewhere, as in a
tool's result, it stays a word, so that every template shows it.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from anybit._core import InvalidArgument
from anybit.media import MEDIA_TOKEN
from anybit.text.dialect.tools import Json

_WORD = f"P{secrets.token_hex(8)}P"
_WORDS = re.compile(rf"{_WORD}(\d+)P")


@dataclass
class Pictures:
    """Those of one conversation."""

    #: The token that a template writes for a picture, and what it writes around that.
    placeholder: str
    around: tuple[str, str]
    #: For each picture: texts, and the numbers of the tower's rows between them.
    prompts: list[Sequence[str | int]] = field(default_factory=list)
    #: Their numbers, in the order of the prompt, once that is written.
    order: list[int] = field(default_factory=list)
    _as_parts: list[int] = field(default_factory=list)

    def add(self, prompt: Sequence[str | int]) -> str:
        """Gives its word."""
        self.prompts.append(prompt)
        return f"{_WORD}{len(self.prompts) - 1}P"

    def _split(self, part: Json) -> Iterator[Json]:
        for i, piece in enumerate(_WORDS.split(part["text"])):
            if i % 2:
                self._as_parts.append(int(piece))
                yield {"type": "image"}
            elif piece:
                yield {"type": "text", "text": piece}

    def with_parts(self, message: Json) -> Json:
        content = message.get("content")
        if message["role"] != "user" or _WORD not in str(content):
            return message
        parts = content if isinstance(content, list) else [{"text": content}]
        return message | {"content": [one for part in parts for one in self._split(part)]}

    def _written(self, number: int) -> str:
        """A run of rows is one placeholder."""
        self.order.append(number)
        return "".join(p if isinstance(p, str) else self.placeholder for p in self.prompts[number])

    def write(self, pieces: Sequence[str]) -> str:
        """`pieces` are the rendered conversation, cut at the placeholders of the template."""
        if len(pieces) != len(self._as_parts) + 1:
            raise InvalidArgument(
                f"the prompt has {self.placeholder} {len(pieces) - 1} times, "
                f"for {len(self._as_parts)} pictures"
            )
        text = ""
        for piece, number in zip(pieces, [*self._as_parts, None], strict=True):
            text += _WORDS.sub(lambda word: self._written(int(word[1])).join(self.around), piece)
            text += "" if number is None else self._written(number)
        return text

    def with_rows(self, tokens: list[int], placeholder: int | None) -> list[int]:
        """The tokens of what `write` gave, with a `MEDIA_TOKEN` for each row."""
        runs = [
            run
            for number in self.order
            for piece in self.prompts[number]
            for run in ([piece] if isinstance(piece, int) else [0] * piece.count(self.placeholder))
        ]
        if placeholder is None or tokens.count(placeholder) != len(runs):
            raise InvalidArgument(f"the tokenizer has no special token {self.placeholder}")
        left, expanded = iter(runs), list[int]()
        for token in tokens:
            expanded += [MEDIA_TOKEN] * (next(left) if token == placeholder else 0) or [token]
        return expanded
