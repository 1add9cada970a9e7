"""The options of the commands that answer many requests."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

import anybit
from anybit.cli.cache_options import (
    add_cache_arguments,
    size_argument,
)
from anybit.cli.model_options import (
    add_loading_arguments,
    add_speculation_arguments,
    between,
    speculation_options,
)
from anybit.cli.output import note_once
from anybit.llm.engine import DEFAULT_PARALLEL
from anybit.system.files import expand

if TYPE_CHECKING:
    from anybit.host.service import Service, Shared


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add_loading_arguments(parser, adapters=True)
    group = parser.add_argument_group("engine")
    group.add_argument(
        "--parallel",
        type=between(1, 64),
        default=DEFAULT_PARALLEL,
        metavar="N",
        help="answers that are computed at once (default: %(default)s)",
    )
    group.add_argument(
        "--memory",
        type=size_argument,
        metavar="SIZE",
        help="for the keys and values of a model's answers (default: half of what is left; among "
        "several models, enough for one whole context)",
    )
    add_speculation_arguments(parser)
    add_cache_arguments(parser)


def named_adapters(args: argparse.Namespace, model: str) -> dict[str, str]:
    """One without a name has the empty name."""
    named: dict[str, str] = {}
    for given in args.adapters:
        unnamed = "=" not in given or expand(given).exists()
        name, path = ("", given) if unnamed else given.split("=", 1)
        if name in (*named, model):
            raise anybit.InvalidArgument(f"--adapter {given}: each needs a name of its own")
        named[name] = path
    if "" in named and len(named) > 1:
        raise anybit.InvalidArgument("with several adapters, each needs a name: NAME=PATH")
    return named


def service_of(
    model: anybit.Model,
    name: str,
    args: argparse.Namespace,
    queue: int,
    note: Callable[[str], None] = note_once,
    shared: "Shared | None" = None,
) -> "Service":
    """`note` is told of trouble with the prefix cache while the service runs."""
    from anybit.host.service import Service

    if model.task in ("embedding", "classification"):
        return Service(model, name, queue, shared)
    if model.cache:
        model.cache.check_folder()
    engine = anybit.Engine(
        model, parallel=args.parallel, memory=args.memory, note=note, **speculation_options(args)
    )
    # Steps allocate nothing. What would pile up are buffers of every size from storing prefixes.
    anybit.set_cache_limit(4 * 2**20)
    return Service(engine, name, queue, shared)
