"""The process in which chat templates run; see sandbox.py. It imports nothing of anybit.

It reads `{"template", "variables", "longest"}`, and answers `[kind, text]`.
"""

import functools
import json
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from datetime import datetime
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from jinja2 import Template, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

# These tags only mark text for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_SPARE_BYTES = 80 * 10**6


class Refusal(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise Refusal(message)


def _items(value: object) -> list[object]:
    """Filters such as `map` give a generator."""
    if not isinstance(value, Iterator):
        raise TypeError(f"tojson was given {value!r:.60}")
    return list(value)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_items, **options)


@pass_context
def _format_now(context: Context, layout: str) -> str:
    """The variable `now` fixes the time, so that a conversation can be repeated on another day."""
    given = context.parent.get("now")
    return (datetime.fromisoformat(given) if given else datetime.now().astimezone()).strftime(
        layout
    )


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Template:
    """In the environment that transformers gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = _format_now
    source = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], template)
    return environment.from_string(source)


def _render(template: str, variables: dict[str, Any], longest: int) -> tuple[str, str]:
    pieces, length = [], 0
    try:
        for piece in _compile(template).generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > longest:
                return "limit", f"{longest:,} characters of text"
        return "text", "".join(pieces)
    except Refusal as refusal:
        return "refusal", str(refusal)[:1000]
    except RecursionError:
        return "limit", f"recursion, {sys.getrecursionlimit():,} calls deep"
    except MemoryError:
        return "limit", f"memory, {_SPARE_BYTES // 10**6} MB beyond what the messages take"
    except Exception as error:  # A template is a program, and can fail in any way.
        return "failure", str(error)[:1000]


def _serve(seconds: float) -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    _, most = memory_limits = resource.getrlimit(resource.RLIMIT_DATA)
    connection = Connection(0)
    while True:  # Until the other end closes.
        request = connection.recv_bytes()
        allowed = _SPARE_BYTES + 32 * len(request)
        if sys.platform == "linux":
            resource.setrlimit(
                resource.RLIMIT_DATA,
                (allowed if most == resource.RLIM_INFINITY else min(allowed, most), most),
            )
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        answer = _render(**json.loads(request))
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, memory_limits)
        connection.send_bytes(json.dumps(answer).encode())


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
