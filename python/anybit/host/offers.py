"""Which models a server offers, and which of them a request means."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from anybit import _core
from anybit._core import Error
from anybit.hub import catalog, gguf_files
from anybit.hub.catalog import Listed
from anybit.hub.removal import Hold
from anybit.llm.model import quant_for
from anybit.protocols.errors import Refusal
from anybit.text.chat_template import find_templates

#: For so long, a look at the folders is taken to hold.
_FRESH_SECONDS = 2


@lru_cache(1024)
def _describe(model: Listed, settings: tuple[Any, ...], adapters: tuple[Listed, ...]) -> Any:
    own = dict(settings)
    options = _core.ModelOptions(
        *(quant_for(model.path, own.get("quant")), own.get("precision"), model.adapter),
        *(bool(own.get("double_quant")), own.get("kv_bits"), {a.name: a.path for a in adapters}),
        long_context=bool(own.get("long_context")),
        head_beside=gguf_files.head_beside(model.path),
        mmproj=model.mmproj or gguf_files.mmproj_beside(model.path),
    )
    try:
        return _core.describe_model(model.path, options)
    except Error as error:
        return str(error)


@lru_cache(1024)
def _template_of(model: Listed) -> str:
    with contextlib.suppress(Error):
        return find_templates(model.path).get("default", "")
    return ""


@dataclass(frozen=True)
class Offer:
    """A name that a request can give."""

    #: The model, or one of the adapters.
    named: Listed
    model: Listed
    #: Those that the model must be loaded with.
    adapters: tuple[Listed, ...] = ()
    #: The arguments of `anybit.load`.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.named.name

    @cached_property
    def _description(self) -> Any:
        return _describe(self.model, tuple(self.settings.items()), self.adapters)

    @property
    def fault(self) -> str | None:
        """Why it would not load, as far as its headers tell."""
        return self._description if isinstance(self._description, str) else None

    @property
    def report(self) -> dict[str, Any]:
        """That of `anybit info`."""
        if self.fault:
            raise Refusal(400, f"{self.name} cannot be loaded: {self.fault}", "model")
        return dict(self._description)

    @property
    def chat_template(self) -> str:
        own = self.named is not self.model and _template_of(self.named)
        return own or _template_of(self.model)

    @property
    def quantization(self) -> str:
        """For GGUF, the type that its name has, or else the one that most of its bytes have."""
        report = self.report
        if report["quant"] != "gguf":
            return str(report["quant"])
        named = gguf_files.type_in(self.model.name) or gguf_files.type_in(self.model.path.name)
        return named or str(max(report["formats"], key=report["formats"].get))


def with_adapters(
    models: Sequence[Offer], found: Sequence[Listed], usual: Offer | None = None
) -> dict[str, Offer]:
    """An adapter goes with the model that its config names, or else with the usual one."""
    offers = {offer.name: offer for offer in models}
    bases = dict(offers)
    for adapter in found:
        with contextlib.suppress(Error):
            same = (n for n, offer in bases.items() if offer.model.path == Path(adapter.base))
            names = [*same, *catalog.matching(adapter.base, bases, loosely=False)]
            if base := bases[names[0]] if names else usual:
                offer = replace(base, named=adapter, adapters=(*base.adapters, adapter))
                offers.setdefault(adapter.name, offer)
    return offers


def on_this_machine(settings: Mapping[str, Any]) -> dict[str, Offer]:
    found = catalog.scan()
    models = [Offer(one, one, (), settings) for one in found if not one.is_adapter]
    return with_adapters(models, [one for one in found if one.is_adapter])


class Offers:
    """Its methods read files, so they are for threads."""

    def __init__(
        self,
        given: Sequence[Offer] | None,
        settings: Mapping[str, Any],
        adapter_folder: Path | None = None,
        faults: Mapping[str, str] | None = None,
    ) -> None:
        """With None, it offers all on this machine. `faults` tells of those that were not found."""
        self._given = given
        self.settings = settings
        self._adapter_folder = adapter_folder
        self._faults = faults or {}
        self._hold = Hold(*(one.path for o in given or () for one in (o.model, *o.adapters)))
        self.is_single = given is not None and len(given) + len(self._faults) == 1
        self._lock = threading.Lock()
        self._offers: dict[str, Offer] = {}
        self._others: dict[str, Listed] = {}
        self._seen = -float("inf")

    def _as_it_is_now(self, offer: Offer) -> Offer:
        """A server of one model never changes it for another."""
        if not self.is_single and offer.model.source == "given":
            with contextlib.suppress(OSError):
                now = catalog.listed(offer.name, offer.model.path)
                model = replace(
                    now,
                    adapter=offer.model.adapter,
                    preset=offer.model.preset,
                    mmproj=offer.model.mmproj,
                )
                return replace(offer, named=model, model=model)
        return offer

    def _look(self) -> None:
        folders = sorted(self._adapter_folder.glob("*")) if self._adapter_folder else []
        added = [one for f in folders for one in catalog.in_folder(f.name, f, "given")]
        added = [one for one in added if one.is_adapter and one.name.isprintable()]
        if self._given is None:
            offers = on_this_machine(self.settings)
            models = [offer for offer in offers.values() if not offer.adapters]
            self._offers = with_adapters(models, added) | offers
            return
        models = list(map(self._as_it_is_now, self._given))
        named = [replace(offer, named=one) for offer in models for one in offer.adapters]
        self._offers = with_adapters(models, added, models[0]) | {one.name: one for one in named}
        self._others = {one.name: one for one in catalog.scan()}

    def all(self, fresh_seconds: float = 0) -> dict[str, Offer]:
        with self._lock:
            if time.monotonic() >= self._seen + fresh_seconds:
                self._look()
                self._seen = time.monotonic()
            return self._offers

    def that_run(self) -> list[Offer]:
        return [offer for offer in self.all().values() if not offer.fault]

    def _named(self, name: str, offers: Mapping[str, Offer]) -> list[Offer]:
        """A model that was given by its path also goes by its name on this machine."""
        others = [self._others[one] for one in catalog.matching(name, self._others)]
        same = [offer for offer in offers.values() if any(map(offer.named.is_same, others))]
        exact = catalog.matching(name, offers, loosely=False)
        is_others = catalog.matching(name, self._others, loosely=False)
        names = exact or ([] if is_others else catalog.matching(name, offers))
        return [offers[one] for one in names] or same[:1]

    def find(self, name: str | None, task: str | None = None) -> Offer:
        """Without a name, it is the only one for the task. Raises `Refusal`."""
        offers = self.all(_FRESH_SECONDS)
        takes_any = self.is_single and len(offers) == 1 and not self._adapter_folder
        if not name:
            models = [offer for offer in offers.values() if offer.named is offer.model]
            found = models if self.is_single else [o for o in models if not o.fault]
            found = [o for o in found if self.is_single or o.report["task"] == task]
        elif not (found := self._named(name, offers)) and not takes_any:
            found = self._named(name, offers := self.all())
        if len(found) == 1:
            return found[0]
        names = [offer.name for offer in found or offers.values() if not offer.fault]
        choices = ", ".join(names[:50]) or "none"
        if found or not name:
            raise Refusal(400, f"name one of these as the model: {choices}", "model")
        if name in self._faults:
            raise Refusal(400, f"{name} cannot be loaded: {self._faults[name]}", "model")
        if catalog.matching(name, self._others):
            why = f"{name!r:.80} is on this machine, but this server was started with"
            raise Refusal(404, f"{why} only: {choices}", "model")
        if takes_any:
            return next(iter(offers.values()))
        raise Refusal(404, f"no model is named {name!r:.80}; there are: {choices}", "model")
