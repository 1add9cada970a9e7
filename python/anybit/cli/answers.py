"""How the commands that generate text show an answer."""

import argparse
import json

import anybit
from anybit.cli.cache_options import print_cache_notes
from anybit.cli.explain import CopyMeter, format_explanation
from anybit.cli.process_memory import peak_resident_bytes
from anybit.system.terminal import format_bytes, say, tell

_STOP_NOTES = {"max_tokens": "stopped at --max-tokens", "context_full": "the context is full"}


def _stream(generation: anybit.Generation) -> None:
    """Tags such as `<think>` are shown as they are. Reasoning that special tokens set apart goes to
    standard error. Each call is a line of JSON."""
    is_apart = False
    try:
        for piece in generation.read_pieces():
            if is_apart and piece.text:
                tell("\n")
                is_apart = False
            if piece.part.kind == "reasoning" and not piece.text:
                tell(piece.part.text, end="")
                is_apart = True
            say(piece.text, end="")
    finally:
        if generation.text or not generation.tool_calls:
            say()
    for call in generation.tool_calls:
        say(json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False))


def _report(model: anybit.Model, generation: anybit.Generation) -> dict[str, object]:
    return {
        "text": generation.text,
        "message": generation.message,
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


def show_answer(
    model: anybit.Model, generation: anybit.Generation, args: argparse.Namespace, meter: CopyMeter
) -> None:
    """Generate the text, once the prompt has been computed, and print it with its figures."""
    meter.end_phase("prompt")
    if args.json:
        generation.finish()
    else:
        _stream(generation)
    meter.end_phase("output")
    print_cache_notes(model)
    if args.json:
        extra: dict[str, object] = {}
        if args.explain:
            extra |= {"placements": model.placements, "copied": meter.phases}
        if args.logprobs is not None:
            extra["logprobs"] = [scored._asdict() for scored in generation.logprobs]
        say(json.dumps(_report(model, generation) | extra))
        return
    if args.explain:
        tell(f"\n{format_explanation(model, meter)}\n")
    tell(_summary(model, generation))
