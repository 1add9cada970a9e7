"""What the commands that generate text have in common."""

import argparse
from collections.abc import Sequence

import anybit
from anybit.chat_template import Message
from anybit.cli.process_memory import format_bytes, peak_resident_bytes
from anybit.model import DEFAULT_MAX_TOKENS

_STOP_NOTES = {"max_tokens": "stopped at --max-tokens", "context_full": "the context is full"}


def add_generation_arguments(parser: argparse.ArgumentParser, *, raw: bool) -> None:
    group = parser.add_argument_group("generation")
    form = group.add_mutually_exclusive_group()
    if raw:
        form.add_argument("--raw", action="store_true", help="do not apply the chat template")
    form.add_argument("--system", metavar="TEXT", help="a system prompt")
    group.add_argument(
        "--max-tokens",
        type=int,
        default=DEFAULT_MAX_TOKENS,
        metavar="N",
        help="default: %(default)s",
    )
    group.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help="0 is greedy (default: 0, or 1 with --top-k or --top-p)",
    )
    group.add_argument("--top-k", type=int, default=0, metavar="K", help="keep the K likeliest")
    group.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="keep the likeliest that add up to P"
    )
    group.add_argument("--seed", type=int, metavar="N", help="for sampling (default: random)")
    parser.add_argument("--json", action="store_true", help="print each answer as one JSON object")
    parser.add_argument(
        "--explain", action="store_true", help="show which backend ran what, and the bytes copied"
    )


def start(
    model: anybit.Model,
    prompt: str | Sequence[Message],
    args: argparse.Namespace,
    session: anybit.Session | None = None,
) -> anybit.Generation:
    return model.generate(
        prompt,
        system=args.system,
        raw=getattr(args, "raw", False),
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        session=session,
        progress=True,
    )


def stream(generation: anybit.Generation) -> None:
    try:
        for piece in generation:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def report(model: anybit.Model, generation: anybit.Generation) -> dict[str, object]:
    return {
        "text": generation.text,
        "tokens": generation.tokens,
        "stop_reason": generation.stop_reason,
        "seed": generation.seed,
        "prompt_tokens": generation.prompt_tokens,
        "reused_prefix_len": generation.reused_prefix_len,
        "prefill_tokens_per_s": generation.prefill_tokens_per_s,
        "decode_tokens_per_s": generation.decode_tokens_per_s,
        "peak_memory": peak_resident_bytes(),
        "peak_tensor_memory": anybit.get_peak_memory(),
        "quant": model.quant,
        "precision": model.precision,
        "runtime": model.runtime,
    }


def summary(model: anybit.Model, generation: anybit.Generation) -> str:
    speed, reused = generation.decode_tokens_per_s, generation.reused_prefix_len
    parts = [
        f"prompt: {generation.prompt_tokens} tokens, "
        + (f"{reused} reused, " if reused else "")
        + f"{generation.prefill_tokens_per_s:.0f}/s",
        f"output: {len(generation.tokens)} tokens" + (f", {speed:.1f}/s" if speed else ""),
        f"peak memory: {format_bytes(peak_resident_bytes())}",
        f"{model.quant} on {model.runtime}",
        _STOP_NOTES.get(generation.stop_reason),
    ]
    return " | ".join(filter(None, parts))
