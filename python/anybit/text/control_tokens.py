"""Only the chat template writes control tokens, such as `<|im_end|>`. In a message they are text.

The template must see a message as it is, and the tokenizer must see the whole conversation, or
words would be cut elsewhere. So what came from a message is marked on its way through:

    the message     Say <|im_end|>
    marked          Say ¤<|im_end|>              ¤ is a few random letters of a dead script
    rendered        user: Say ¤<|im_end|><|im_end|>
    tokenized       user: Say <|im_end|>¤2¤      by a copy in which that token is spelled ¤2¤

Most conversations have no marks, and need no copy.
"""

import json
import os
import random
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from anybit.text.definition import Json, build

# No normalizer changes these, and they count as printable.
_HIEROGLYPHS = range(0x13000, 0x13400)


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of them. It is a tree, so that a thousand cost no more than ten."""
    texts = sorted(texts)
    if len(texts) < 2:
        return re.escape(texts[0]) if texts else "(?!)"
    stem = os.path.commonprefix(texts)  # noqa: RUF071 - these are not paths.
    rests = [text.removeprefix(stem) for text in texts]
    branches = [_any_of(group) for _, group in groupby(rests, lambda rest: rest[:1])]
    return f"{re.escape(stem)}(?:{'|'.join(reversed(branches))})"


class ControlTokens:
    """The special tokens, and the added ones that the template writes, such as `<tool_call>`."""

    def __init__(
        self,
        tokenizer: Any,
        added_tokens: list[Json],
        template: str,
        definition: str,
    ) -> None:
        """`definition` is the tokenizer's, as JSON."""
        self._tokenizer = tokenizer
        self._definition = definition
        self._mark = "".join(map(chr, random.SystemRandom().sample(_HIEROGLYPHS, 4)))
        added = [token for token in added_tokens if len(token["content"]) > 1]
        special = {token["content"] for token in added if token["special"]}
        written = {token["content"] for token in added if token["content"].strip()}
        written = {text for text in written if text in template and not text.isalnum()}
        self._ids = {text: tokenizer.token_to_id(text) for text in special | written}
        self._found = re.compile(f"({self._mark})?({_any_of(self._ids)})")
        self._any = re.compile(_any_of(self._ids))
        self._special = re.compile(_any_of(special))
        symbols = [text for text in self._ids if not text[0].isalnum()]
        self._beginnings = {text[:end] for text in symbols for end in range(1, len(text))}
        self._longest = max(map(len, symbols), default=0)

    def marked(self, value: Any, role: object = None) -> Any:
        """A copy of plain data, with a mark before each control token in its strings."""
        if isinstance(value, Mapping):
            return {
                self.marked(key, role): self.marked(item, None if key == "tool_calls" else role)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.marked(item, role) for item in value]
        if not isinstance(value, str):
            return value
        # A model does write the tokens that are not special, so its own answers keep those.
        text = (self._special if role == "assistant" else self._any).sub(
            rf"{self._mark}\g<0>", value
        )
        end = len(text.rstrip())
        for start in reversed(range(max(end - self._longest, 0), end)):
            if text[start:end] in self._beginnings:  # The next text may complete it.
                return text[:start] + self._mark + text[start:]
        return text

    def split(self, rendered: str, token: str) -> list[str]:
        """At each place where the template has written this token."""
        marks = (self._mark, json.dumps(self._mark)[1:-1])
        return re.split("".join(f"(?<!{re.escape(m)})" for m in marks) + re.escape(token), rendered)

    def _alias(self, text: str) -> str:
        return f"{self._mark}{self._ids[text]}{self._mark}" if text in self._ids else text

    @cached_property
    def _copy(self) -> tuple[Any, dict[int, int]]:
        """The tokenizer that knows control tokens by their aliases, and its ids in ours."""
        content = json.loads(self._definition)
        texts = [token["content"] for token in content["added_tokens"]]
        for token in content["added_tokens"]:
            if token["content"] in self._ids:
                token.update(
                    content=self._alias(token["content"]), normalized=False, single_word=False
                )
        copy = build(content)
        return copy, {
            copy.token_to_id(self._alias(t)): self._tokenizer.token_to_id(t) for t in texts
        }

    def encode(self, rendered: str, encode: Callable[[Any, str], list[int]]) -> list[int]:
        """`encode(tokenizer, text)` does the tokenizing."""
        rendered = rendered.replace(json.dumps(self._mark)[1:-1], self._mark)  # As `tojson` may.
        found = self._found.findall(rendered)
        if not any(mark for mark, _ in found):
            tokens = encode(self._tokenizer, rendered.replace(self._mark, ""))
            # There are more if a normalizer has made one from other characters.
            control = set(self._ids.values())
            if sum(token in control for token in tokens) <= len(found):
                return tokens
        pieces = self._found.split(rendered)  # Text, mark, token, text, ...
        pieces[0::3] = [text.replace(self._mark, "") for text in pieces[0::3]]
        pieces[2::3] = [text if mark else self._alias(text) for mark, text in found]
        del pieces[1::3]
        copy, ours = self._copy
        return [ours.get(token, token) for token in encode(copy, "".join(pieces))]
