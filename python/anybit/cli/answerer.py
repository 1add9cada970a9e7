"""Who computes a command's answers: a server that its user is running, or else this process."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from typing import Any

import anybit
from anybit.cli.cache_options import USUAL_CACHE_BYTES, open_cache
from anybit.cli.explain import CopyMeter
from anybit.cli.generation_options import generation_options
from anybit.cli.model_options import load_model, load_settings, speculation_options
from anybit.llm.generation import Piece
from anybit.llm.request import Prompt
from anybit.system.files import expand
from anybit.system.own_servers import Declined, OwnServer, environment, own_servers
from anybit.text.dialect.parts import Part, message_of, settled

#: With any of these options, a server would not do what the command was told to.
_OWN = """no_server adapter revision subfolder update threads draft no_speculation explain no_cache
    cache_dir mmproj"""


class ServedGeneration:
    """As much of a `Generation` as the commands use."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._parts: list[Part] = []
        self._outcome: dict[str, Any] = {}

    def read_pieces(self) -> Iterator[Piece]:
        events, self._events = self._events, iter(())  # The request ends with this iterator.
        try:
            for event in events:
                if "error" in event:
                    raise anybit.Error(event["error"])
                if "part" in event:
                    self._parts.append(Part(**event["part"]))
                    yield Piece(event["text"], [], self._parts[-1])
                self._outcome = event.get("outcome", self._outcome)
        except Declined as error:
            raise anybit.Error(str(error)) from None
        if not self._outcome:
            raise anybit.Error("the server has stopped before the answer's end")

    @property
    def message(self) -> dict[str, Any]:
        return message_of(settled(self._parts))

    def outcome(self) -> dict[str, Any]:
        return self._outcome | {"served": True}


AnyGeneration = anybit.Generation | ServedGeneration


def _find_server(args: argparse.Namespace) -> tuple[OwnServer, dict[str, Any]] | None:
    if any(getattr(args, name) for name in _OWN.split()) or args.cache_size != USUAL_CACHE_BYTES:
        return None
    path = expand(args.model)
    wanted = {"path": str(path.resolve())} if os.path.lexists(path) else {"model": args.model}
    options = {"settings": load_settings(args), "environment": environment()}
    for server, _ in own_servers() if args.model else ():
        with contextlib.suppress(Declined):
            return server, server.ask("/own/open", wanted | options)
    return None


class Answerer:
    def __init__(self, args: argparse.Namespace, *, converses: bool) -> None:
        self.args = args
        self.meter = CopyMeter()
        self.model: anybit.Model | None = None
        self._converses = converses
        self._options = generation_options(args)
        self._options["open_paths"] = False  # A saved chat may come from anywhere.
        self._options |= {"system": None, "ollama_defaults": True} if converses else {}
        found = _find_server(args)
        self._server = found[0] if found else None
        self.facts = found[1] if found else self._load()

    def _load(self) -> dict[str, Any]:
        self.model = load_model(self.args, open_cache(self.args))
        self._options |= speculation_options(self.args) | {"progress": True}
        self._options |= {"session": self.model.session()} if self._converses else {}
        self.meter.end_phase("loading")
        return self.model.facts()

    def generate(self, prompt: Prompt) -> AnyGeneration:
        """What a server refuses, as for its limits, is tried here. That gives the usual errors."""
        if self._server:
            body = {"model": self.facts["name"], "prompt": prompt, "arguments": self._options}
            with contextlib.suppress(Declined):
                return ServedGeneration(self._server.send("/own/generate", body | {"stream": True}))
            self._server, self.facts = None, self._load()
        assert self.model
        return self.model.generate(prompt, **self._options)
