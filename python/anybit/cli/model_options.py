"""The options of every command that loads a model."""

import argparse
from typing import Any, get_args

import anybit
from anybit.cli.output import note


def _thread_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1024):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 1024, not {text}")
    return int(text)


def add_threads_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--threads", type=_thread_count, metavar="N", help="default: one for each core"
    )


def add_source_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--revision", metavar="REV", help="MODEL's branch, tag or commit on the hub"
    )
    parser.add_argument("--subfolder", metavar="DIR", help="where in MODEL its files are")
    parser.add_argument("--update", action="store_true", help="ask the hub for a newer version")


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.revision, "subfolder": args.subfolder, "update": args.update}


def add_model_arguments(parser: argparse.ArgumentParser, without_model: str | None = None) -> None:
    """With `without_model`, which says what is used then, MODEL is optional."""
    default = f" (default: {without_model})" if without_model else ""
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if without_model else None,
        help=f"a folder, a GGUF file, a hub id, or owner/repo:Q4_K_M for one GGUF file{default}",
    )
    group = parser.add_argument_group("model")
    group.add_argument(
        "--quant",
        type=str.lower,
        choices=get_args(anybit.Quant),
        help="what the linear layers are quantized to (default: nf4, unless they already are)",
    )
    group.add_argument(
        "--double-quant",
        action="store_true",
        help="round the scales of 4-bit weights to 8 bits, for an adapter that was trained so",
    )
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
    group.add_argument("--backend", help="a tensor backend that `anybit info` lists")
    add_source_arguments(group)
    add_threads_argument(group)


def set_threads(args: argparse.Namespace) -> None:
    if args.threads is not None:
        anybit.set_num_threads(args.threads)
    anybit.get_num_threads()  # Refuses a bad ANYBIT_NUM_THREADS before any download.


def load_model(args: argparse.Namespace, cache: anybit.PrefixCache | None = None) -> anybit.Model:
    set_threads(args)
    model = anybit.load(
        args.model,
        quant=args.quant or "nf4",
        double_quant=args.double_quant,
        precision=args.precision,
        kv_bits=args.kv_bits,
        backend=args.backend,
        adapter=args.adapter,
        cache=cache or False,
        progress=True,
        **source_options(args),
    )
    if model.already_quantized and args.quant not in (None, model.quant):
        note(
            f"the checkpoint is already {model.quant} and runs as it is stored, not as {args.quant}"
        )
    return model
