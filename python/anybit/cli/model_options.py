"""The options of every command that loads a model."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import anybit
from anybit import _core, hub
from anybit.cli.output import note


def between(least: int, most: int) -> Callable[[str], int]:
    def whole(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} to {most}, not {text}"
            )
        return int(text)

    return whole


def add_threads_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--threads", type=between(1, 1024), metavar="N", help="default: one for each core"
    )


def add_source_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--revision", metavar="REV", help="MODEL's branch, tag or commit on the hub"
    )
    parser.add_argument("--subfolder", metavar="DIR", help="where in MODEL its files are")
    parser.add_argument("--update", action="store_true", help="ask the hub for a newer version")


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.revision, "subfolder": args.subfolder, "update": args.update}


MODEL_FORMS = "a folder, a GGUF file, a hub id, owner/repo:Q4_K_M, or a name from `anybit list`"


def add_model_arguments(parser: argparse.ArgumentParser, without_model: str | None = None) -> None:
    """With `without_model`, which says what is used then, MODEL is optional."""
    default = f" (default: {without_model})" if without_model else ""
    parser.add_argument(
        "model", metavar="MODEL", nargs="?" if without_model else None, help=MODEL_FORMS + default
    )
    add_loading_arguments(parser, adapters=False)


def add_loading_arguments(parser: argparse.ArgumentParser, *, adapters: bool) -> None:
    """With `adapters`, there may be several, by name."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--quant",
        type=str.lower,
        choices=get_args(anybit.Quant),
        help="what the linear layers are quantized to unless they already are "
        "(default: auto, which is int8 under 3B weights and else int5; nf4 with an adapter; none "
        "for embedders and encoders)",
    )
    group.add_argument(
        "--double-quant",
        action="store_true",
        help="round the scales of 4-bit weights to 8 bits, for an adapter that was trained so",
    )
    if adapters:
        group.add_argument(
            "--adapter",
            dest="adapters",
            action="append",
            default=[],
            metavar="[NAME=]PATH",
            help="a LoRA adapter for the requests whose model is NAME; may be repeated. "
            "Without a name it is for all requests",
        )
    else:
        group.add_argument("--adapter", help="a LoRA adapter's folder, or a hub id")
    group.add_argument(
        "--precision",
        type=str.lower,
        choices=get_args(anybit.Precision),
        help="fast rounds activations to 16 bits, and fastest to 8 "
        "(default: fast, or fastest for a GGUF file)",
    )
    group.add_argument(
        "--kv-bits",
        type=int,
        choices=[8],
        help="keep keys and values in bytes, for half the memory of a long context",
    )
    group.add_argument(
        "--long-context",
        action="store_true",
        help="for Phi-3 and its like: use the rotations for long texts, and the whole context",
    )
    group.add_argument(
        "--batch-tokens",
        type=between(128, 16384),
        metavar="N",
        help="the most tokens that go through the model at once (default: 256; 2048 on a GPU)",
    )
    group.add_argument(
        "--mmproj",
        metavar="FILE",
        help="a GGUF file's tower for pictures (default: the one beside it)",
    )
    group.add_argument("--backend", help="a tensor backend that `anybit info` lists")
    add_source_arguments(group)
    add_threads_argument(group)


def set_threads(args: argparse.Namespace) -> None:
    if args.threads is not None:
        anybit.set_num_threads(args.threads)
    anybit.get_num_threads()  # Refuses a bad ANYBIT_NUM_THREADS before any download.


def add_speculation_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculation, which changes only the speed")
    group.add_argument(
        "--draft",
        metavar="MODEL",
        help="what guesses tokens: a smaller model, an EAGLE-3 head, a Gemma 4 assistant or an "
        "MTP layer (default: the model's own head, if it has one)",
    )
    group.add_argument(
        "--no-speculation",
        action="store_true",
        help="do not guess that text repeats, and leave the model's drafting head out",
    )


def _draft_head(args: argparse.Namespace) -> Path | bool:
    """As `anybit.load` takes it. A command that generates nothing needs none."""
    if getattr(args, "draft", None) is not None:
        path = hub.resolve(args.draft, progress=True)
        if _core.is_draft_head(path):
            if args.no_speculation:
                raise anybit.InvalidArgument(f"--no-speculation would leave {args.draft} unused")
            return path
    return not getattr(args, "no_speculation", True)


def speculation_options(args: argparse.Namespace) -> dict[str, Any]:
    """It loads the draft model. A head is loaded with its model."""
    draft = None
    if args.draft is not None and isinstance(_draft_head(args), bool):
        options: dict[str, Any] = {"backend": args.backend, "draft_head": False, "cache": False}
        draft = anybit.load(args.draft, progress=True, **options)
    return {"speculate": not args.no_speculation, "draft": draft}


def load_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `anybit.load` that say how to compute."""
    names = "quant double_quant precision kv_bits long_context batch_tokens backend"
    return {name: getattr(args, name) for name in names.split()}


def load_model(
    args: argparse.Namespace,
    cache: anybit.PrefixCache | None = None,
    adapters: Mapping[str, str] | None = None,
) -> anybit.Model:
    set_threads(args)
    model = anybit.load(
        args.model,
        **load_settings(args),
        adapter=args.adapter,
        adapters=adapters,
        draft_head=_draft_head(args),
        mmproj=args.mmproj,
        cache=cache or False,
        progress=True,
        **source_options(args),
    )
    if model.already_quantized and args.quant not in (None, "auto", model.quant):
        note(
            f"the checkpoint is already {model.quant} and runs as it is stored, not as {args.quant}"
        )
    if args.backend is None and (gpus := _core.take_unchecked_gpus()):
        note(
            f"a GPU was found, but the CPU runs the model. Run `anybit check {gpus[0]}` once: "
            "if the GPU passes and is faster, it becomes the default"
        )
    return model
