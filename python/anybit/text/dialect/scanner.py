"""Steps for parsing a text that comes in pieces.

A step is a generator that yields whenever it needs more text. So a parser reads like one for a
whole text, and what it finds cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from anybit.text.stops import begun

T = TypeVar("T")
Step = Generator[None, None, T]

_BLANKS = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        #: Whether all of the text has come.
        self.is_whole = False
        #: Is set when a step wants more text than there will be.
        self.ran_out = False

    def peek(self) -> Step[str]:
        """The next character, or none at the end."""
        while self.at == len(self.text) and not self.is_whole:
            yield
        self.ran_out |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        """Takes all that a pattern of the form `[...]*` matches."""
        start = self.at
        while (yield from self.peek()):
            found = characters.match(self.text, self.at)
            assert found
            self.at = found.end()
            if self.at < len(self.text):
                break
        return self.text[start : self.at]

    def blanks(self) -> Step[str]:
        return self.run(_BLANKS)

    def literal(self, wanted: str, *, loosely: bool = True) -> Step[bool]:
        """Takes it if it comes next. Loosely, blanks before and within it do not count."""
        start = self.at
        for character in "".join(wanted.split()) if loosely else wanted:
            if loosely:
                yield from self.blanks()
            if (yield from self.peek()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def until(
        self, markers: Sequence[str], take: Callable[[str], object], *, trim: bool = False
    ) -> Step[str]:
        """Goes on to the first of the markers, and gives it; or none at the text's end. `take` gets
        what stands before it as that comes; with `trim`, without the blanks just before it."""
        sought = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            found = sought.search(self.text, self.at)
            end = found.start() if found else len(self.text)
            waits = not found and not self.is_whole
            if waits:
                end -= max((begun(self.text[self.at :], marker) for marker in markers), default=0)
            text = self.text[self.at : end]
            text = text.rstrip() if trim and markers and (found or waits) else text
            self.at += len(text)
            take(text)
            if not waits:
                self.at = end
                return found[0] if found else ""
            yield
