"""Generate text from a prompt."""

import argparse
import json
import sys

import anybit
from anybit.cli.explain import CopyMeter, format_explanation
from anybit.cli.model_options import add_model_arguments, load_model
from anybit.cli.process_memory import format_bytes, peak_resident_bytes
from anybit.files import decode_text
from anybit.model import DEFAULT_MAX_TOKENS

_STOP_NOTES = {"max_tokens": "stopped at --max-tokens", "context_full": "the context is full"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read standard input")
    parser.add_argument("--json", action="store_true", help="print one JSON object at the end")
    parser.add_argument(
        "--explain", action="store_true", help="show which backend ran what, and the bytes copied"
    )
    group = parser.add_argument_group("generation")
    form = group.add_mutually_exclusive_group()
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


def _read_prompt(argument: str) -> str:
    if argument == "-":
        argument = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not argument.strip():
        raise anybit.InvalidArgument("the prompt is empty")
    return argument


def _report(model: anybit.Model, generation: anybit.Generation) -> dict[str, object]:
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


def _summary(model: anybit.Model, generation: anybit.Generation) -> str:
    speed = generation.decode_tokens_per_s
    parts = [
        f"prompt: {generation.prompt_tokens} tokens, {generation.prefill_tokens_per_s:.0f}/s",
        f"output: {len(generation.tokens)} tokens" + (f", {speed:.1f}/s" if speed else ""),
        f"peak memory: {format_bytes(peak_resident_bytes())}",
        f"{model.quant} on {model.runtime}",
        _STOP_NOTES.get(generation.stop_reason),
    ]
    return " | ".join(filter(None, parts))


def main(args: argparse.Namespace) -> int:
    prompt = _read_prompt(args.prompt)
    meter = CopyMeter()
    model = load_model(args)
    meter.end_phase("loading")
    generation = model.generate(
        prompt,
        system=args.system,
        raw=args.raw,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        progress=True,
    )
    meter.end_phase("prompt")
    if args.json:
        generation.finish()
        meter.end_phase("output")
        extra = {"placements": model.placements, "copied": meter.phases} if args.explain else {}
        print(json.dumps({**_report(model, generation), **extra}))
        return 0
    try:
        for piece in generation:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
    meter.end_phase("output")
    if args.explain:
        print(f"\n{format_explanation(model, meter)}\n", file=sys.stderr)
    print(_summary(model, generation), file=sys.stderr)
    return 0
