"""Show what a model holds and needs; or the backends, plug-ins, memory and bitsandbytes adapter."""

import argparse
import json
import tempfile
import textwrap
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anybit
from _anybit_entry import is_disabled
from anybit import _core, bnb, hub
from anybit.cli.model_options import add_model_arguments, source_options
from anybit.cli.output import format_table
from anybit.hub import gguf_files, outline
from anybit.system.terminal import format_bytes, say

_CAPABILITIES = ("tensor", "token", "cache", "portable_state")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, without_model="show this machine")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _adapter() -> dict[str, object]:
    """What the bitsandbytes adapter does here. To find out, bitsandbytes has to be imported."""
    if is_disabled():
        bnb.status.reason = "ANYBIT_DISABLE is set"
    elif find_spec("bitsandbytes") is None:
        bnb.status.reason = "bitsandbytes is not installed"
    else:
        try:
            import_module("bitsandbytes")
        except Exception as error:
            bnb.status.reason = f"bitsandbytes does not import: {error}"
    return {"active": bnb.status.active, **asdict(bnb.status)}


def _print_adapter() -> None:
    status = bnb.status
    if not status.active:
        say(f"bitsandbytes adapter: not active ({status.reason})")
        return
    say(f"bitsandbytes adapter: active, for bitsandbytes {status.version}")
    if status.self_checked:
        say("  this version is newer than anybit, so each op has been held against its own")
    served = f"serves: {', '.join(status.ops + status.patches)}"
    say(textwrap.fill(served, 100, initial_indent="  ", subsequent_indent="    "))
    for name, cause in status.causes.items():
        say(f"  leaves alone {name}: {cause}")


def _report(args: argparse.Namespace) -> dict[str, Any]:
    """It reads the headers of the files, and no weights; those of a model on the hub by ranges."""
    with tempfile.TemporaryDirectory() as scratch:
        path, adapter = hub.resolve_with_adapter(
            args.model,
            args.adapter,
            progress=True,
            quant=args.quant,
            outline_in=Path(scratch),
            **source_options(args),
        )
        options = _core.ModelOptions(
            args.quant,
            args.precision,
            adapter,
            args.double_quant,
            args.kv_bits,
            {},
            args.long_context,
            head_beside=gguf_files.head_beside(path),
            mmproj=gguf_files.mmproj_beside(path),
        )
        report = _core.describe_model(path, options)
        if not path.is_relative_to(scratch):
            return {"path": str(path), **report}
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file())
        file = str(path.relative_to(scratch)) if path.is_file() else None
        return {"path": None, "file": file, "download_bytes": size, **report}


def _describe_model(args: argparse.Namespace) -> None:
    report = _report(args)
    shortage = outline.shortage(report)
    if args.json:
        say(json.dumps(report | {"fits": not shortage}))
        return
    formats = sorted(report["formats"].items(), key=lambda item: -item[1])
    per_token = report["state_bytes_per_token"]
    how = "as it is stored" if report["already_quantized"] else f"as {report['quant']}"
    rows = [
        ["model", report["path"] or report["file"] or args.model],
        ["architecture", f"{report['architecture']}, {report['layers']} layers"],
        *([["drafting head", report["draft_head"]]] if report["draft_head"] else []),
        *([["takes", "pictures and text"]] if report["takes_pictures"] else []),
        *([["takes", "speech"]] if report["task"] == "transcription" else []),
        ["vocabulary", f"{report['vocab_size']:,} tokens"],
        ["context", f"{report['context_length']:,} tokens"],
        ["holds", ", ".join(f"{name} ({format_bytes(size)})" for name, size in formats)],
        ["memory", f"{format_bytes(report['weight_bytes'])} of weights, {how}"],
        *([["", shortage]] if shortage else []),
        ["", f"+ {format_bytes(1000 * per_token)} for each 1,000 tokens of a conversation"],
    ]
    if fixed := report["fixed_state_bytes"]:
        rows.append(["", f"+ {format_bytes(fixed)} for each conversation, and for each checkpoint"])
    if report["takes_pictures"]:
        rows.append(["", f"+ {format_bytes(report['tower_bytes'])} when a picture first comes"])
    if report["path"] is None:
        rows.append(["download", f"{format_bytes(report['download_bytes'])}, when it is first run"])
    say(format_table(rows))


def main(args: argparse.Namespace) -> int:
    if args.model is not None:
        _describe_model(args)
        return 0
    backends = anybit.backends()
    default = next(backend for backend in backends if backend["default"])
    memory = {
        "active": anybit.get_active_memory(),
        "cache": anybit.get_cache_memory(),
        "peak": anybit.get_peak_memory(),
        "limit": anybit.get_memory_limit(),
    }
    adapter = _adapter()
    if args.json:
        report = {
            "version": anybit.__version__,
            "default_backend": default["name"],
            "backends": backends,
            "plugins": anybit.plugins(),
            "cpu_targets": anybit.cpu_targets(),
            "threads": anybit.get_num_threads(),
            "memory": memory,
            "memory_by_device": anybit.get_memory_by_device(),
            "bitsandbytes": adapter,
        }
        say(json.dumps(report))
        return 0

    rows = [
        ["anybit", anybit.__version__],
        ["default backend", default["runtime"]],
        ["instruction sets", ", ".join(anybit.cpu_targets())],
    ]
    for owner, figures in anybit.get_memory_by_device().items():
        known = {key: size for key, size in figures.items() if size < 2**63}
        sizes = ", ".join(f"{key} {format_bytes(size)}" for key, size in known.items())
        rows.append(["memory" if owner == "cpu" else f"memory on {owner}", sizes])
    say(format_table(rows), end="\n\n")
    rows = [["backend", *(name.replace("_", " ") for name in _CAPABILITIES), "runtime"]]
    for backend in backends:
        marks = ["yes" if backend.get(name) else "no" for name in _CAPABILITIES]
        rows.append([backend["name"], *marks, backend["runtime"]])
    say(format_table(rows), end="\n\n")
    for plugin in anybit.plugins():
        if plugin["failure"]:
            say(f"plug-in {plugin['name']}: not available: {plugin['failure']}")
            say(f"  ({plugin['path']})", end="\n\n")
    _print_adapter()
    return 0
