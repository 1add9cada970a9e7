"""One line for each request, which never has its text."""

import contextlib
import os
import queue
import re
import threading
import time
from collections.abc import Sequence

from anybit.llm.generation import Generation
from anybit.protocols.errors import Refusal

#: Where an error begins to quote a request, or what a library or a template has said of that.
_QUOTING = re.compile(
    r"""(?<!\w)['"]|[{\[<`]|(?<=cannot be used):|(?<=conversation):|(?<=failed):|(?<=enforced):"""
    r"|(?<= not )(?=be |\d)|(?<=of the type )|(?<=^metadata)\.|(?<=^logit_bias)\."
)
_MOST_WAITING = 1000


def _printable(text: str) -> str:
    return ascii(text)[1:-1].replace("\\'", "'")


class Entry:
    """What is known of one request."""

    def __init__(self, method: str, path: str) -> None:
        self._start = time.monotonic()
        self._request = _printable(f"{method} {path:.80}")
        self.status: int | None = None
        #: Where a server has several.
        self.model: str | None = None
        self.refusal: Refusal | None = None
        self.generations: Sequence[Generation] = ()
        #: Of the texts that were embedded or reranked.
        self.tokens = 0

    def _figures(self) -> list[str]:
        if not (all_ := self.generations):
            return [f"prompt: {self.tokens} tokens"] * bool(self.tokens)
        prompt, reused = sum(g.prompt_tokens for g in all_), sum(g.reused_prefix_len for g in all_)
        output, calls = sum(len(g.tokens) for g in all_), sum(len(g.tool_calls) for g in all_)
        return [
            f"prompt: {prompt} tokens, {reused} reused, {all_[0].prefill_tokens_per_s:.0f}/s",
            f"output: {output} tokens, {all_[0].decode_tokens_per_s:.1f}/s",
            *[f"calls: {calls}"] * bool(calls),
            all_[0].stop_reason.replace("running", "cancelled"),
        ]

    def __str__(self) -> str:
        parts = [f"{time.strftime('%H:%M:%S')} {self._request} {self.status or 'left'}"]
        parts += [_printable(self.model)] if self.model else []
        parts += [*self._figures(), f"{time.monotonic() - self._start:.2f} s"]
        if self.refusal:
            reason, *rest = _QUOTING.split(whole := str(self.refusal), maxsplit=1)
            # That is how pydantic begins to list what it takes.
            reason = whole if reason.endswith("Input should be ") else reason + "..." * bool(rest)
            parts.append(_printable(reason[:200]))
        return " | ".join(parts)


class Log:
    """On standard error, from a thread of its own. If nobody reads that, lines are dropped, and
    the server goes on."""

    def __init__(self) -> None:
        self._lines = queue.Queue[str | None](_MOST_WAITING)
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            with contextlib.suppress(OSError):
                os.write(2, f"{line}\n".encode())

    def add(self, entry: Entry | None) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(str(entry) if entry else None)

    def close(self) -> None:
        self.add(None)
        self._thread.join(1)
