"""Takes a model's text apart as it comes: into its reasoning, its answer, and its tool calls."""

import contextlib
import secrets
from functools import partial
from typing import Any

from anybit.text.dialect.arguments import PYTHON_WORD, Arguments, follow, parse_json
from anybit.text.dialect.parts import Part, add_part
from anybit.text.dialect.reasoning import Thinking
from anybit.text.dialect.scanner import Scanner, Step
from anybit.text.dialect.syntaxes import Syntax, pieces_of
from anybit.text.dialect.tools import NAME, Tools


class Reader:
    """Every character ends up in the `written` of one part, in order. Text that looks like a call's
    beginning and is none stays text."""

    def __init__(
        self,
        thinking: Thinking,
        syntax: Syntax | None,
        tools: Tools,
        *,
        is_reasoning: bool = False,
        has_preamble: bool = False,
    ) -> None:
        """With `is_reasoning`, the prompt has opened the reasoning. With `has_preamble`, any text
        but a call or a JSON object is reasoning too, up to the marker that ends that."""
        self._has_preamble = has_preamble
        self.had_preamble = False
        self._thinking = thinking
        self._forms = syntax.forms if syntax else ()
        self._tools = tools
        self._scanner = Scanner()
        self._parts: list[Part] = []
        #: How much of the text is in parts, and from which part on those may be taken back.
        self._given = 0
        self._doubtful: int | None = None
        self._drafts_end = 0
        self.is_reasoning = is_reasoning
        #: Where the call, or the list of calls, begins that the model is known to be writing.
        self.call_start: int | None = None
        self.calls = 0
        self._steps = self._read()

    @property
    def text(self) -> str:
        return self._scanner.text

    def add(self, text: str, *, last: bool = False) -> list[Part]:
        self._scanner.text += text
        self._scanner.is_whole = last
        next(self._steps, None)
        parts: list[Part] = []
        for part in self._parts[: self._doubtful]:
            add_part(parts, part)
        del self._parts[: self._doubtful]
        self._doubtful = self._doubtful and 0
        return parts

    def _give(self, kind: Any, text: str | None = None, **more: Any) -> None:
        """A part for all that has been scanned since the last. By default that is its text."""
        written = self.text[self._given : self._scanner.at]
        self._given = self._scanner.at
        if written or text or more.get("done"):
            self._parts.append(Part(kind, written if text is None else text, written, **more))

    def _give_words(self, _: str = "") -> None:
        self._give("reasoning" if self.is_reasoning else "text")

    def _read(self) -> Step[None]:
        scanner, thinking = self._scanner, self._thinking
        follows_markup = self.is_reasoning
        if not thinking.is_special and (yield from scanner.literal(thinking.opening)):
            self.is_reasoning = follows_markup = True
        has_answered, marker = False, "" if self.is_reasoning else thinking.between
        while True:
            may_be_addressed = thinking.is_addressed and marker == thinking.between
            if may_be_addressed and (yield from scanner.literal(thinking.start)):
                yield from self._header()
                follows_markup = True
            if follows_markup:
                yield from scanner.blanks()
                self._give("markup", "")
            bare = [form for form in self._forms if not form.opening]
            if not (has_answered or self.is_reasoning) and (yield from self._calls(bare)):
                follows_markup = True
                continue
            is_open = not (has_answered or self.is_reasoning or self.had_preamble or self.calls)
            if is_open and self._has_preamble and (yield from self._begins_prose()):
                self.is_reasoning = self.had_preamble = True
            markers = [thinking.end] * self.is_reasoning
            markers += [thinking.start] * (thinking.is_special and not thinking.is_addressed)
            markers += [thinking.end, thinking.between] * thinking.is_special
            markers += (f.opening for f in self._forms if not f.opening.startswith(thinking.start))
            given = self._given
            marker = yield from scanner.until([*filter(None, markers)], self._give_words, trim=True)
            has_answered |= self._given > given and not self.is_reasoning
            if not marker:
                return
            follows_markup = yield from self._markup(marker)

    def _begins_prose(self) -> Step[bool]:
        scanner = self._scanner
        yield from scanner.blanks()
        self._give("markup", "")
        start = scanner.at
        for other in ("{", self._thinking.start, *(f.opening for f in self._forms if f.opening)):
            if (yield from scanner.literal(other)):
                scanner.at = start
                return False
        return bool((yield from scanner.peek()))

    def _markup(self, marker: str) -> Step[bool]:
        """At a marker. Gives whether it was markup."""
        scanner, thinking = self._scanner, self._thinking
        forms = [form for form in self._forms if form.opening.startswith(marker)]
        forms = [] if self.is_reasoning and scanner.at < self._drafts_end else forms
        if forms and (yield from (self._last_calls if self.is_reasoning else self._calls)(forms)):
            return True
        if marker not in (thinking.start, thinking.end, thinking.between):
            scanner.at += len(marker)
            self._give_words()
            return False
        scanner.at += len(marker)
        self.is_reasoning = False
        if marker == thinking.start and thinking.header_end:
            yield from self._header()
        elif marker == thinking.start:
            yield from scanner.literal(thinking.title)
            self.is_reasoning = True
        return True

    def _header(self) -> Step[None]:
        """The rest of a message's, which says whether that is reasoning."""
        scanner, thinking, start = self._scanner, self._thinking, self._scanner.at
        yield from scanner.until([thinking.header_end], len)
        yield from scanner.literal(thinking.header_end)
        title = thinking.title if thinking.is_addressed else thinking.title.partition("<")[0]
        self.is_reasoning = self.text.startswith(title, start)

    def _last_calls(self, forms: list[Syntax]) -> Step[bool]:
        """Within the reasoning, calls count only if they end the text. Else they were drafts."""
        scanner = self._scanner
        before = scanner.at, self._given, self.calls
        self._doubtful = len(self._parts)
        while (yield from self._calls(forms)):
            yield from scanner.blanks()
        ends = self.calls > before[2] and not (yield from scanner.peek())
        if not ends:
            self._drafts_end = scanner.at
            del self._parts[self._doubtful :]
            scanner.at, self._given, self.calls = before
        self._doubtful = None
        return ends

    def _calls(self, forms: list[Syntax]) -> Step[bool]:
        """One call, or a list of them, if that comes next in one of these forms."""
        scanner, start = self._scanner, self._scanner.at
        found = False
        for form in forms:
            if form.opening and not self.is_reasoning:
                if not (yield from scanner.literal(form.opening)):
                    continue
                scanner.at = self.call_start = start
            if found := (yield from self._call(form, form.first, start)):
                is_list = bool(form.first) or not form.opening
                while is_list and (yield from self._call(form, form.between, start)):
                    pass
                yield from self._closing(form.last)
                break
        self.call_start = None
        return found

    def _closing(self, pattern: str) -> Step[None]:
        """The markup after a whole call, or as much of it as the model has got to write."""
        scanner = self._scanner
        scanner.ran_out = False
        if not (yield from follow(scanner, pieces_of(pattern), {})) and scanner.ran_out:
            scanner.at = len(scanner.text)

    def _begins_arguments(self, form: Syntax, closing: str) -> Step[bool]:
        scanner, start = self._scanner, self._scanner.at
        bracket = "(" if form.has_keywords else "{"
        for first in (pieces_of(form.argument)[0], closing) if form.argument else (bracket,):
            if (yield from follow(scanner, [first], {})):
                scanner.at = start
                return True
        return False

    def _call(self, form: Syntax, before: str, list_start: int) -> Step[bool]:
        scanner, start = self._scanner, self._scanner.at
        head, _, ending = form.call.partition("$ARGUMENTS")
        closing = ending[: ending.find(">") + 1] if form.argument else ""
        words: dict[str, str] = {}
        name_pattern = PYTHON_WORD if form.has_keywords else NAME
        if not (
            (yield from follow(scanner, pieces_of(before + head), words, name_pattern))
            and (words["$NAME"] in self._tools.callable or self.call_start is not None)
            and (yield from self._begins_arguments(form, closing))
        ):
            scanner.at = start
            return False
        self.call_start = list_start
        name, written = words["$NAME"], list[str]()
        is_wanted = self._tools.parallel or not self.calls
        give = partial(self._give, "call", name=name, id=f"call_{secrets.token_hex(12)}")

        def write(text: str, *, done: bool = False) -> None:
            written.append(text)
            give(text, done=done) if is_wanted else self._give("markup", "")

        write("")
        arguments = Arguments(scanner, form, self._tools.callable.get(name), write)
        whole = arguments.keywords if form.has_keywords else arguments.container
        if (yield from (arguments.one_by_one(closing) if closing else whole())):
            with contextlib.suppress(ValueError):
                parse_json("".join(written))
                write("", done=True)
                self.calls += 1
            yield from self._closing(ending.removeprefix(closing))
        write("")
        return True
