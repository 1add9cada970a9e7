"""How the commands that generate text show an answer."""

import json
from typing import Any

from anybit.cli.answerer import Answerer, AnyGeneration
from anybit.cli.cache_options import print_cache_notes
from anybit.cli.explain import format_explanation
from anybit.system.process_memory import memory_figures
from anybit.system.terminal import format_bytes, say, tell

_STOP_NOTES = {"max_tokens": "stopped at --max-tokens", "context_full": "the context is full"}


def _stream(generation: AnyGeneration) -> None:
    """Tags such as `<think>` are shown as they are. Reasoning that special tokens set apart goes to
    standard error. Each call is a line of JSON."""
    is_apart = has_text = False
    try:
        for piece in generation.read_pieces():
            if is_apart and piece.text:
                tell("\n")
                is_apart = False
            if piece.part.kind == "reasoning" and not piece.text:
                tell(piece.part.text, end="")
                is_apart = True
            say(piece.text, end="")
            has_text |= bool(piece.text)
    finally:
        if has_text or "tool_calls" not in generation.message:
            say()
    for call in generation.message.get("tool_calls", ()):
        say(json.dumps(call["function"], ensure_ascii=False))


def _summary(report: dict[str, Any]) -> str:
    speed, reused = report["decode_tokens_per_s"], report["reused_prefix_len"]
    parts = [
        f"prompt: {report['prompt_tokens']} tokens, "
        + (f"{reused} reused, " if reused else "")
        + f"{report['prefill_tokens_per_s']:.0f}/s",
        f"output: {len(report['tokens'])} tokens" + (f", {speed:.1f}/s" if speed else ""),
        "in your server"
        if "served" in report
        else f"peak memory: {format_bytes(report['peak_memory'])}",
        f"{report['quant']} on {report['runtime']}",
        _STOP_NOTES.get(report["stop_reason"]),
    ]
    return " | ".join(filter(None, parts))


def show_answer(answerer: Answerer, generation: AnyGeneration) -> dict[str, Any]:
    """Generate the text, once the prompt has been computed, and print it with its figures."""
    args, meter, model = answerer.args, answerer.meter, answerer.model
    meter.end_phase("prompt")
    if args.json:
        for _ in generation.read_pieces():
            pass
    else:
        _stream(generation)
    meter.end_phase("output")
    report = generation.outcome()
    if model:
        print_cache_notes(model)
        report |= memory_figures()
    report |= {name: answerer.facts[name] for name in ("quant", "precision", "runtime")}
    if model and args.explain:
        report |= {"placements": model.placements, "copied": meter.phases}
        if not args.json:
            tell(f"\n{format_explanation(model, meter)}\n")
    say(json.dumps(report)) if args.json else tell(_summary(report))
    return report
