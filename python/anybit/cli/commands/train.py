"""Train a LoRA adapter on chats or on plain text."""

import argparse
import json
import shlex

import anybit
from anybit.cli.model_options import (
    add_model_arguments,
    between,
    load_settings,
    set_threads,
    source_options,
)
from anybit.system.terminal import say, tell
from anybit.training.schedule import EPOCHS, FEWEST_STEPS
from anybit.training.trainer import LEARNING_RATE, LENGTH, LONGEST, RANK, SHORTEST


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("data", metavar="DATA", help="chats in JSONL, or a plain text")
    parser.add_argument("out", metavar="OUT", help="a new folder, or a new file that ends in .gguf")
    group = parser.add_argument_group("training")

    def number(name: str, least: int, most: int, meaning: str, default: int | None = None) -> None:
        meaning += "" if default is None else " (default: %(default)s)"
        kind = between(least, most)
        group.add_argument(name, type=kind, metavar="N", default=default, help=meaning)

    number("--steps", 1, 2**31 - 1, f"default: {EPOCHS} epochs, and at least {FEWEST_STEPS} steps")
    number("--rank", 1, 1024, f"the inner size of the adapter's matrices (default: {RANK})")
    group.add_argument("--alpha", type=float, metavar="X", help="default: twice the rank")
    group.add_argument(
        "--learning-rate",
        type=float,
        metavar="X",
        default=LEARNING_RATE,
        help="the highest (default: %(default)s)",
    )
    longest = f"the most tokens of a pass (default: {LENGTH}, or those of the longest chat)"
    number("--length", SHORTEST, LONGEST, longest)
    number("--batch", 1, 2**20, "the passes of a step", 1)
    number("--seed", 0, 2**63, "for the first values, and the order of the examples", 0)
    group.add_argument("--eval", metavar="FILE", help="held-out data, whose loss is measured")
    group.add_argument("--resume", action="store_true", help="go on with a run that was stopped")
    group.add_argument(
        "--recompute",
        action=argparse.BooleanOptionalAction,
        help="compute each layer again for its gradients, for less memory (default: if need be)",
    )
    group.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="share a step's passes out on this Ray cluster, to each node or each --threads CPUs",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def main(args: argparse.Namespace) -> int:
    set_threads(args)
    own = "steps rank alpha learning_rate length batch seed resume recompute ray adapter"
    made = anybit.train(
        args.model,
        args.data,
        args.out,
        **{name: getattr(args, name) for name in own.split()},
        eval_data=args.eval,
        ray_threads=args.threads,
        progress=True,
        **load_settings(args),
        **source_options(args),
    )
    if args.json:
        say(json.dumps(vars(made), default=str))
        return 0
    # The adapter suits the weights as they were in training.
    names = "quant double_quant precision kv_bits long_context"
    names += " revision" if made.base == args.model else ""
    words = ["anybit", "chat", made.base, "--adapter", args.out]
    for name in names.split():
        if value := getattr(args, name):
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    tell(f"wrote {args.out}, and the curve of its loss to {made.plot}. Try it:")
    tell(f"  {shlex.join(words)}")
    return 0
