"""From the options of `anybit serve` to the models that it offers."""

import argparse
import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import anybit
from anybit import hub
from anybit.cli.cache_options import open_cache, size_argument
from anybit.cli.engine_options import add_engine_arguments, named_adapters, service_of
from anybit.cli.model_options import (
    MODEL_FORMS,
    load_model,
    load_settings,
    set_threads,
    source_options,
)
from anybit.hub import catalog
from anybit.system.durations import seconds_in
from anybit.system.files import expand
from anybit.system.process_memory import release_freed_memory
from anybit.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from anybit.host.offers import Offer
    from anybit.host.scheduler import Scheduler
    from anybit.host.service import Service, Shared

_USUAL_SECONDS = 300


def _duration(text: str) -> float:
    try:
        seconds = float(str(seconds_in(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a time such as 5m, or -1, not {text}") from None
    return seconds if seconds >= 0 else float("inf")


def add_hosting_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", metavar="MODEL", nargs="*", help=f"{MODEL_FORMS} (default: all on this machine)"
    )
    group = parser.add_argument_group("several models")
    group.add_argument(
        "--total-memory",
        type=size_argument,
        metavar="SIZE",
        help="for the server and all its loaded models (default: 3/4 of the memory)",
    )
    group.add_argument(
        "--keep-alive",
        type=_duration,
        metavar="TIME",
        help="how long an idle model stays; -1 is for ever (default: 5m; with one MODEL, -1)",
    )
    group.add_argument(
        "--adapter-dir",
        type=expand,
        metavar="DIR",
        help="offer each LoRA adapter in this folder by its name, also those that come later",
    )
    add_engine_arguments(parser)


def _check(args: argparse.Namespace) -> None:
    for flag in ("draft", "mmproj", "revision", "subfolder"):
        if getattr(args, flag) is not None and len(args.models) != 1:
            raise anybit.InvalidArgument(f"--{flag} needs exactly one MODEL")
    if args.adapters and not args.models:
        raise anybit.InvalidArgument("--adapter needs a MODEL; or use --adapter-dir")
    if args.adapter_dir and not args.adapter_dir.is_dir():
        raise anybit.FileError(f"--adapter-dir: {args.adapter_dir} is no folder")


def _offer(args: argparse.Namespace, name: str, adapters: dict[str, str]) -> "Offer":
    """It downloads what is missing."""
    from anybit.host.offers import Offer

    own = adapters.pop("", None)
    find = partial(hub.resolve_adapter, update=args.update, progress=True)
    named = tuple(catalog.listed(one, find(path)) for one, path in adapters.items())
    path, lora = hub.resolve_with_adapter(
        name, own, progress=True, quant=args.quant, **source_options(args)
    )
    known = hub.elsewhere(name)
    model = known if known and (known.path, known.adapter) == (path, lora) else None
    model = model or replace(catalog.listed(name, path), adapter=lora)
    model = replace(model, name=name, preset=known.preset if known else model.preset)
    model = replace(model, mmproj=expand(args.mmproj)) if args.mmproj else model
    return Offer(model, model, named, load_settings(args))


def _ready_tokenizer(model: catalog.Listed) -> Tokenizer:
    """With its chat template compiled and probed. That takes about as long as the weights do."""
    tokenizer = Tokenizer(model.path, model.adapter, model.preset)
    with contextlib.suppress(anybit.Error):
        tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    return tokenizer


def _start(
    args: argparse.Namespace,
    cache: anybit.PrefixCache | None,
    offer: "Offer",
    memory: int | None,
    shared: "Shared",
) -> "Service":
    found = {"revision": None, "subfolder": None, "update": False, "adapter": None}
    own = argparse.Namespace(**vars(args) | found | {"model": offer.model, "memory": memory})
    hub.resolve(offer.model)  # It fetches the small files that are missing.
    with ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(_ready_tokenizer, offer.model)
        model = load_model(own, cache, {one.name: str(one.path) for one in offer.adapters})
        model.tokenizer = tokenizer.result()
    release_freed_memory()
    return service_of(model, offer.model.name, own, args.queue, shared=shared)


def host_models(args: argparse.Namespace) -> tuple["Scheduler", list[str]]:
    """And notes. A single model is loaded at once; of several, one that fails harms no other."""
    from anybit.host.budget import Budget
    from anybit.host.offers import Offers
    from anybit.host.scheduler import Scheduler
    from anybit.protocols.errors import Refusal

    _check(args)
    set_threads(args)
    names = list(dict.fromkeys(args.models))
    given, faults = [], dict[str, str]()
    for name in names:
        adapters = named_adapters(args, name) if name == names[0] else {}
        try:
            given.append(_offer(args, name, adapters))
        except anybit.Error as error:
            if len(faults) + 1 == len(names):
                raise
            faults[name] = str(error)
    offers = Offers(given if names else None, load_settings(args), args.adapter_dir, faults)
    total = args.total_memory or anybit.get_memory_limit() // 4 * 3
    usual = float("inf") if offers.is_single else _USUAL_SECONDS
    cache = open_cache(args)
    models = Scheduler(
        offers,
        partial(_start, args, cache),
        Budget(total, args.total_memory is not None, args.memory),
        usual if args.keep_alive is None else args.keep_alive,
        args.queue,
    )
    if offers.is_single:
        try:
            models.load_at_once(given[0])
        except Refusal as refusal:
            raise anybit.InvalidArgument(str(refusal)) from None
    failed = faults | {offer.name: offer.fault for offer in given if offer.fault}
    notes = [f"{name} cannot be loaded: {why}" for name, why in failed.items()]
    return models, notes + (cache.take_notes() if cache else [])
