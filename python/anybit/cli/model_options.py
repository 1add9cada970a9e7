"""The options of every command that loads a model."""

import argparse

import anybit


def _thread_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1024):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 1024, not {text}")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint folder, or a hub id")
    group = parser.add_argument_group("model")
    group.add_argument(
        "--quant",
        type=str.lower,
        choices=["nf4", "fp4", "int8", "none"],
        default="nf4",
        help="what the linear layers are quantized to (default: nf4)",
    )
    group.add_argument(
        "--precision",
        type=str.lower,
        choices=["fast", "exact"],
        default="fast",
        help="fast rounds activations to 16-bit integers (default: fast)",
    )
    group.add_argument("--backend", help="one of those that `anybit info` lists")
    group.add_argument(
        "--threads", type=_thread_count, metavar="N", help="default: the CPUs that we may use"
    )


def load_model(args: argparse.Namespace) -> anybit.Model:
    if args.threads is not None:
        anybit.set_num_threads(args.threads)
    anybit.get_num_threads()  # Refuses a bad ANYBIT_NUM_THREADS before any download.
    return anybit.load(
        args.model, quant=args.quant, precision=args.precision, backend=args.backend, progress=True
    )
