"""Time anybit beside its peers, and write build/bench.json."""

import argparse
import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import adapter
import anybit
import models
import peers
import prefix
from anybit import _core

SUITES = {
    "models": models.comparisons,
    "prefix": prefix.comparisons,
    "adapter": adapter.comparisons,
}
REPORT = Path(__file__).parents[1] / "build/bench.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--threads", type=int, default=anybit.get_num_threads())
    args = parser.parse_args()
    anybit.set_num_threads(args.threads)

    machine = {
        "cpu": peers.cpu_field("model name|CPU part"),
        "anybit": f"{anybit.__version__}, {_core.host_runtime()}",
        "bitsandbytes": f"{version('bitsandbytes')}, on torch {version('torch')}",
        "llama.cpp": peers.describe_llama_cpp(),
    }
    for key, value in machine.items():
        print(f"{key}: {value}")
    results = []
    for suite in args.suite or SUITES:
        for comparison in SUITES[suite](args.threads):
            print(comparison, flush=True)
            results.append(asdict(comparison) | {"ratio": comparison.ratio})
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(json.dumps({"machine": machine, "comparisons": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
