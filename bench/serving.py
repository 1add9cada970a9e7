"""Many streams beside llama-batched-bench, one through HTTP, and speculation."""

import http.client
import json
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import anybit
from anybit import _core, hub
from comparison import Comparison
from models import WEIGHTS, seeded_files
from settings import Settings
from shapes import LLAMA_1B

PROMPT, NEW = 32, 48
#: Speculation needs a model that can follow an instruction.
REAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROSE = Path(__file__).parents[1] / "examples/prose.txt"


def _our_streams(model: anybit.Model, streams: int) -> float:
    """Tokens a second while all generate, as the peers count them."""
    engine = _core.Engine(model._core, streams, 0, None, False, None)
    for stream in range(streams):
        prompt = [(stream + i * 7919) % 40000 for i in range(PROMPT)]
        engine.submit(_core.Request(prompt, max_tokens=1000, end_tokens=[]))
    while len(engine.step()) < streams:
        pass
    start = time.perf_counter()
    tokens = sum(len(update.tokens) for _ in range(NEW) for update in engine.step())
    return tokens / (time.perf_counter() - start)


def _their_streams(command: str, file: Path, threads: int, streams: int) -> float:
    options = ["-m", file, "-t", threads, "-c", 4096, "-npp", PROMPT, "-ntg", NEW, "-npl", streams]
    ran = subprocess.run(
        [*shlex.split(command), *map(str, options)], capture_output=True, text=True, check=True
    )
    # | PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s | ...
    (row,) = re.findall(rf"^\| +{PROMPT} \|.*", ran.stdout + ran.stderr, re.MULTILINE)
    return float(row.split("|")[8])


def _streams(settings: Settings) -> Iterator[Comparison]:
    peers = settings.batched_benches
    for kind, file in seeded_files(LLAMA_1B, ["Q4_0", "Q4_K_M"] if peers else []).items():
        model = anybit.load(file, backend="cpu")
        for streams in (8, 16):
            ours: list[float] = []
            theirs: dict[str, list[float]] = {name: [] for name in peers}
            for _ in range(3):
                ours.append(_our_streams(model, streams))
                for name, command in peers.items():
                    theirs[name].append(_their_streams(command, file, settings.threads, streams))
            best = max(theirs, key=lambda name: median(theirs[name]))
            name = f"{streams} streams, {LLAMA_1B.name} {kind}"
            yield Comparison(name, best, "tokens/s", ours, theirs[best], 1.4)


@contextmanager
def _server(model: Path, threads: int) -> Iterator[http.client.HTTPConnection]:
    options = ["--port", "0", "--threads", str(threads), "--no-cache", "--no-speculation"]
    options += ["--precision", "fastest"]
    command = [sys.executable, "-m", "anybit", "serve", str(model), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            yield http.client.HTTPConnection(
                "127.0.0.1", int(process.stderr.readline().split(":")[-1])
            )
        finally:
            process.terminate()


def _through_http(connection: http.client.HTTPConnection, prompt: list[int]) -> float:
    body = {"prompt": prompt, "max_tokens": NEW + 1, "temperature": 0, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body))
    times = [time.perf_counter() for line in connection.getresponse() if b'"text": "' in line]
    if len(times) != NEW + 2:  # The last has only the reason for the end.
        raise RuntimeError(f"{len(times)} chunks came, not one for each token")
    return NEW / (times[-1] - times[0])


def _through_feed(model: anybit.Model, prompt: list[int]) -> float:
    session = model.session()
    session.feed(prompt)
    start = time.perf_counter()
    for token in range(NEW):
        session.feed([token])
    return NEW / (time.perf_counter() - start)


def _with_and_without(model: anybit.Model, prompt: str) -> tuple[float, float]:
    """The two take turns at each piece of text, so that a difference of 1% shows."""
    both = [model.generate(prompt, max_tokens=160, speculate=on) for on in (True, False)]
    if any(ours != theirs for ours, theirs in zip(*both, strict=True)):
        raise RuntimeError("speculation has changed the text")
    return both[0].decode_tokens_per_s, both[1].decode_tokens_per_s


def comparisons(settings: Settings) -> Iterator[Comparison]:
    yield from _streams(settings)
    folder = WEIGHTS / "SmolLM2-1.7B-nf4"
    if not folder.exists():
        anybit.quantize(hub.resolve(REAL_MODEL), folder)
    model = anybit.load(folder, quant="nf4", backend="cpu", precision="fastest")
    prompt = model.tokenizer.encode("Once upon a time, there was a")
    with _server(folder, settings.threads) as connection:
        pairs = [
            (_through_http(connection, prompt), _through_feed(model, prompt)) for _ in range(10)
        ]
    name = "one stream through HTTP, SmolLM2-1.7B"
    yield Comparison.of_pairs(name, "Session.feed", "tokens/s", pairs[1:], 0.95)

    # The text's first paragraph, with a slip in every 35 words or so.
    text = PROSE.read_text().split("\n\n")[1]
    for word, slip in (("wooden", "woodn"), ("engine", "enigne"), ("melting", "meltng")):
        text = text.replace(word, slip)
    edit = f"Correct the spelling in this text, and change nothing else:\n\n{text}"
    for work, asked, target in (("rewriting", edit, 1.8), ("prose", "Write a long story.", 0.97)):
        pairs = [_with_and_without(model, asked) for _ in range(3)]
        name = f"{work} with n-gram speculation, SmolLM2-1.7B"
        yield Comparison.of_pairs(name, "without", "tokens/s", pairs, target)
