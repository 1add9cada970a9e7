"""The damage, loading time and speed of `--quant auto`, beside NF4 and llama.cpp's own files."""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median

import anybit
from anybit import hub
from anybit.llm.model import DEFAULT_WINDOW
from engines import Engine
from formats import TEXT, quality
from gguf_writing import quantize_with_llama_cpp
from models import WEIGHTS
from peers import silence_llama_cpp

FORMATS = ("Q8_0", "Q4_K_M")
ROUNDS = 3


def llama_cpp_files(model: str, converter: Path) -> dict[str, Path]:
    """Made without an importance matrix, since `auto` has no calibration either."""
    paths = {name: WEIGHTS / f"{Path(model).name}-{name}.gguf" for name in FORMATS}
    if not all(path.exists() for path in paths.values()):
        WEIGHTS.mkdir(parents=True, exist_ok=True)
        whole = WEIGHTS / "whole.gguf"
        convert = [converter, hub.resolve(model), "--outtype", "bf16", "--outfile", whole]
        subprocess.run([sys.executable, *map(str, convert)], check=True, capture_output=True)
        silence_llama_cpp()
        for name, path in paths.items():
            quantize_with_llama_cpp(whole, name, path)
        whole.unlink()
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--converter", type=Path, required=True, help="convert_hf_to_gguf.py")
    parser.add_argument("--only", choices=["damage", "time"])
    args = parser.parse_args()
    folder, threads = hub.resolve(args.model), anybit.get_num_threads()
    engines = {quant: Engine.anybit(folder, quant=quant) for quant in ("auto", "nf4")}
    for name, file in llama_cpp_files(args.model, args.converter).items():
        engines[f"llama.cpp {name}"] = Engine("llama.cpp", file)

    if args.only != "time":
        tokens = anybit.Tokenizer(folder).encode(TEXT.read_text())[: 2 * DEFAULT_WINDOW - 1]
        for name, (kl, _) in quality(folder, engines, threads, tokens).items():
            print(f"{name}: KL {kl:.4f}", flush=True)
    if args.only == "damage":
        return
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in engines}
    for _ in range(1 + ROUNDS):  # The first brings the files into the page cache.
        for name, engine in engines.items():
            with engine.worker(threads, 512) as worker:
                samples[name].append({"load": worker.ask("load"), **worker.ask(128, 16)})
    for name, (first, *rounds) in samples.items():
        print(name, *(f"{key} {median(one[key] for one in rounds):.4g}" for key in first), sep="; ")


if __name__ == "__main__":
    main()
