"""Time anybit beside its peers, and write build/bench.json."""

import argparse
import json
import os
import shlex
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import adapter
import anybit
import drafting
import embeddings
import families
import formats
import heads
import instruction_sets
import media
import models
import narrow
import paging
import peers
import prefix
import products
import serving
import stored
import training
from anybit import _core
from settings import Settings

SUITES = {
    "models": models.comparisons,
    "long": models.long_comparisons,
    "agent": models.agent_comparisons,
    "threads": models.thread_comparisons,
    "rows": models.row_comparisons,
    "serving": serving.comparisons,
    "drafting": drafting.comparisons,
    "heads": heads.comparisons,
    "paging": paging.comparisons,
    "families": families.comparisons,
    "embeddings": embeddings.comparisons,
    "media": media.comparisons,
    "own": models.own_comparisons,
    "sets": instruction_sets.comparisons,
    "narrow": narrow.comparisons,
    "stored": stored.comparisons,
    "prefix": prefix.comparisons,
    "products": products.comparisons,
    "adapter": adapter.comparisons,
    "finetuning": adapter.finetuning,
    "training": training.comparisons,
}
SHORT_SUITES = ["models", "rows", "sets"]
REPORT = Path(__file__).parents[1] / "build/bench.json"


def _named_command(text: str) -> tuple[str, str]:
    name, _, command = text.partition("=")
    if not command or not shutil.which(shlex.split(command)[0]):
        raise argparse.ArgumentTypeError(
            f"must be NAME=COMMAND, with a program that exists: {text}"
        )
    return name, command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite", action="append", choices=[*SUITES, "formats"], help="default: all"
    )
    parser.add_argument("--threads", type=int, default=anybit.get_num_threads())
    parser.add_argument(
        "--llama-bench",
        action="append",
        type=_named_command,
        default=[],
        metavar="NAME=COMMAND",
        help="a further peer, such as 'ik_llama.cpp=/opt/ik/bin/llama-bench -rtr 1'; repeatable",
    )
    parser.add_argument(
        "--batched-bench",
        action="append",
        type=_named_command,
        default=[],
        metavar="NAME=COMMAND",
        help="the same for llama-batched-bench, without which many streams are not timed",
    )
    parser.add_argument(
        "--short", action="store_true", help="the main figures, in under 10 minutes"
    )
    parser.add_argument(
        "--type",
        action="append",
        default=[],
        help="a type of GGUF for the suites models, families and narrow; default: all",
    )
    parser.add_argument(
        "--llama-server",
        nargs=2,
        metavar=("PROGRAM", "CONVERTER"),
        help="the peer of the suites drafting and media, and llama.cpp's convert_hf_to_gguf.py",
    )
    parser.add_argument(
        "--transcriber",
        action="append",
        type=_named_command,
        default=[],
        metavar="NAME=COMMAND",
        help="a peer for whisper-base at 8 bits, greedy, which is given a WAV file; repeatable",
    )
    args = parser.parse_args()
    settings = Settings(
        args.threads,
        dict(args.llama_bench),
        dict(args.batched_bench),
        args.short,
        tuple(args.type),
        args.llama_server,
        tuple(args.transcriber),
    )
    os.environ["ANYBIT_TENSOR_BACKEND"] = "cpu"
    anybit.set_num_threads(args.threads)
    limits = _core.measure_cpu_limits()

    machine = {
        "cpu": peers.cpu_field("model name|CPU part"),
        "limits": f"{limits['read'] / 1e9:.1f} GB/s read; "
        f"{limits['float'] / 1e9:.0f} G float32, "
        f"{limits['integer'] / 1e9:.0f} G 16-bit and "
        f"{limits['byte'] / 1e9:.0f} G 8-bit multiply-adds a second",
        "anybit": f"{anybit.__version__}, {_core.host_runtime()}",
        "bitsandbytes": f"{version('bitsandbytes')}, on torch {version('torch')}",
        "llama.cpp": peers.describe_llama_cpp(),
        "ONNX Runtime": f"{version('onnxruntime')}, which picks its instruction set at run time",
        "MLX": f"{version('mlx')}, on the CPU",
    }
    for key, value in machine.items():
        print(f"{key}: {value}")
    results = []
    table = []
    for suite in args.suite or (SHORT_SUITES if args.short else [*SUITES, "formats"]):
        if suite == "formats":
            table = formats.table(settings)
            print(*table, sep="\n", flush=True)
            continue
        for comparison in SUITES[suite](settings):
            print(comparison, flush=True)
            ratio, margin = comparison.ratio
            results.append(asdict(comparison) | {"ratio": ratio, "margin": margin, "suite": suite})
    rows = [asdict(row) for row in table]
    before = json.loads(REPORT.read_text()) if args.suite and REPORT.exists() else {}
    # The suites that did not run keep their results, if those are of this machine and version.
    if before and all(before["machine"][key] == machine[key] for key in ("cpu", "anybit")):
        results += [old for old in before["comparisons"] if old["suite"] not in args.suite]
        rows = rows or before["formats"]
    REPORT.parent.mkdir(exist_ok=True)
    report = {"machine": machine, "comparisons": results, "formats": rows}
    REPORT.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
