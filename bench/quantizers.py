"""anybit's quantizer beside llama.cpp's, at the same sizes and on the same calibration text.

The files are scored on text that people wrote. It writes build/quantizers.json.
Files that it has made before are used again.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import anybit
import human_text
from anybit import hub
from anybit.quantizing import calibration
from anybit.text.tokenizer import Tokenizer

ROOT = Path(__file__).parents[1]
REPORT = ROOT / "build/quantizers.json"
WINDOW = human_text.WINDOW


class Contest:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.model = hub.resolve(args.model)
        self.folder = ROOT / "build/bench-models/quantizers" / Path(args.model).name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.pieces = human_text.pieces(Tokenizer(self.model))
        self.text = self._calibration_text()

    def _calibration_text(self) -> Path:
        text = self.folder / "calibration.txt"
        if not text.exists():
            decode, start = Tokenizer(self.model).decode, time.perf_counter()
            sampled = calibration.sample(self.model, None, calibration.DEFAULT_TOKENS)
            print(f"the model wrote its text in {time.perf_counter() - start:.0f} s", flush=True)
            text.write_text("\n".join(decode(tokens, keep_special=True) for tokens in sampled))
        return text

    def _tool(self, name: str, *words: object) -> str:
        command = [self.args.tools / f"llama-{name}", *map(str, words)]
        ran = subprocess.run(command, capture_output=True, text=True, check=False)
        if ran.returncode != 0:
            raise SystemExit(f"llama-{name} failed:\n{ran.stderr[-2000:]}")
        return ran.stdout + ran.stderr

    def _prepare(self) -> None:
        """The unquantized file, its importance matrix, and its logits."""
        if not (self.args.tools and self.args.converter):
            raise SystemExit("a GGUF file needs --tools and --converter")
        names = ("scored.txt", "f16.gguf", "imatrix.gguf", "logits")
        scored, whole, matrix, logits = (self.folder / name for name in names)
        scored.write_text("".join(text for texts in self.pieces.values() for text in texts))
        if not whole.exists():
            convert = [self.args.converter, self.model, "--outtype", "f16", "--outfile", whole]
            subprocess.run([sys.executable, *convert], check=True, capture_output=True)
        common = ["-m", whole, "-c", WINDOW, "-t", anybit.get_num_threads()]
        if not matrix.exists():
            self._tool(
                "imatrix", *common, "-f", self.text, "--parse-special", "--no-ppl", "-o", matrix
            )
        if not logits.exists():
            self._tool("perplexity", *common, "-f", scored, "--kl-divergence-base", logits)

    def _scored(self, file: Path) -> dict[str, Any]:
        """By llama.cpp, which takes the second half of each window."""
        against = ["--kl-divergence", "--kl-divergence-base", self.folder / "logits"]
        threads = anybit.get_num_threads()
        said = self._tool("perplexity", "-m", file, "-c", WINDOW, "-t", threads, *against)
        kl, top1 = (
            re.findall(rf"{key}:\s*(\S+)", said)[0] for key in (r"Mean\s+KLD", "Same top p")
        )
        return {"bytes": file.stat().st_size, "kl": float(kl), "top1": float(top1) / 100}

    def _tuned(self, name: str, **options: Any) -> tuple[Path, float]:
        """And the seconds that it took."""
        out, timing = self.folder / name, self.folder / f"{name}.seconds"
        if not out.exists():
            start = time.perf_counter()
            anybit.quantize(
                self.model, out, tune=True, calibration=self.text.read_text(), **options
            )
            timing.write_text(str(time.perf_counter() - start))
        return out, float(timing.read_text())

    def at_the_size_of(self, kind: str) -> dict[str, Any]:
        import gguf

        self._prepare()
        theirs = self.folder / f"{kind}.gguf"
        if not theirs.exists():
            matrix = ["--imatrix", self.folder / "imatrix.gguf"]
            self._tool("quantize", *matrix, self.folder / "f16.gguf", theirs, kind)
        weights = sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(theirs).tensors)
        bits = 8 * theirs.stat().st_size / weights
        ours, seconds = self._tuned(f"anybit-{kind}.gguf", bits=bits)
        scores = {"anybit": self._scored(ours), "peer": self._scored(theirs)}
        return {"name": kind, "bits": bits, "seconds": seconds, **scores}

    def in_nf4(self) -> dict[str, Any]:
        """Scored by anybit, beside NF4 that is not tuned."""
        ours, seconds = self._tuned("nf4")
        base = anybit.load(self.model, quant="none")
        scores = {}
        for name, path in (("anybit", ours), ("peer", self.model)):
            score = partial(anybit.load(path, quant="nf4").perplexity, window=WINDOW, against=base)
            kinds = {
                kind: fmean(score(text).kl or 0 for text in texts)
                for kind, texts in self.pieces.items()
            }
            scores[name] = {"kl": fmean(kinds.values()), **kinds}
        return {"name": "NF4", "seconds": seconds, **scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, or a folder")
    parser.add_argument("kinds", nargs="+", metavar="KIND", help="NF4, or a type such as Q4_K_M")
    parser.add_argument("--tools", type=Path, help="has llama-quantize and the rest")
    parser.add_argument("--converter", type=Path, help="convert_hf_to_gguf.py")
    args = parser.parse_args()
    contest = Contest(args)
    for kind in args.kinds:
        row = contest.in_nf4() if kind == "NF4" else contest.at_the_size_of(kind)
        print(f"{row['anybit']['kl'] / row['peer']['kl']:.2f}x: {row}", flush=True)
        results = json.loads(REPORT.read_text()) if REPORT.exists() else {}
        results.setdefault(contest.folder.name, {})[kind] = row
        REPORT.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
