"""A picture and two questions for SmolVLM, and five minutes of speech for Whisper."""

import io
import json
import shlex
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import httpx
from PIL import Image

import models
from anybit import hub
from anybit.media.parts import as_part
from comparison import Comparison
from servers import running
from settings import Settings

SMOLVLM, WHISPER = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-base"
PROSE = Path(__file__).parents[1] / "examples/prose.txt"
ROUNDS, SECONDS = 3, 300


def _run(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - start


def _first_token(server: httpx.Client, number: int, question: str) -> tuple[float, int]:
    """The seconds, and the prompt's tokens. Each number is another picture."""
    picture = Image.effect_mandelbrot((1024, 512), (-2, -1, 1 + number / 10, 1), 50)
    picture.save(file := io.BytesIO(), "PNG")
    content = [as_part(file.getvalue(), "image/png"), {"type": "text", "text": question}]
    body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
    start = time.perf_counter()
    answer = server.post("/v1/chat/completions", content=body).raise_for_status().json()
    return time.perf_counter() - start, answer["usage"]["prompt_tokens"]


def _pictures(threads: int, program: str, converter: str) -> Iterator[Comparison]:
    model, tower = (models.WEIGHTS / f"{kind}SmolVLM-256M-Q8_0.gguf" for kind in ("", "mmproj-"))
    for path, more in ((model, []), (tower, ["--mmproj"])):
        if not path.exists():
            options = "--outtype", "q8_0", "--outfile", path, *more
            _run(sys.executable, converter, hub.resolve(SMOLVLM), *options)
    both = "--mmproj", tower, "--threads", threads
    own_server = sys.executable, "-m", "anybit", "serve", model
    first, second = [], []
    with (
        tempfile.TemporaryDirectory() as cache,
        running(*own_server, "--cache-dir", cache, *both) as ours,
        running(program, "--model", model, *both) as theirs,
    ):
        for number in range(ROUNDS + 1):
            own, tokens = _first_token(ours, number, "What is in this picture?")
            again, _ = _first_token(ours, number, "Which colours does it have?")
            other, their_tokens = _first_token(theirs, number, "What is in this picture?")
            if abs(tokens - their_tokens) > 32:
                raise SystemExit(f"the tiles differ: {tokens} tokens, and {their_tokens}")
            first.append((own, other))
            second.append((again, own))
    yield Comparison.of_pairs(f"a picture, {tokens} tokens", "llama.cpp", "s", first[1:], 1.8)
    yield Comparison.of_pairs("a second question", "the first", "s", second[1:], 20)


def _speech(threads: int, peers: dict[str, str]) -> Iterator[Comparison]:
    path = models.WEIGHTS / "speech.wav"
    _run("espeak-ng", "-v", "en-us", "-s", "150", "-w", path, " ".join([PROSE.read_text()] * 3))
    with wave.open(str(path)) as whole:
        form, frames = whole.getparams(), whole.readframes(SECONDS * whole.getframerate())
    with wave.open(str(path), "wb") as cut:
        cut.setparams(form)
        cut.writeframes(frames)
    own = sys.executable, "-m", "anybit", "transcribe", WHISPER, "--language", "en"
    ours: list[float] = []
    theirs: dict[str, list[float]] = {name: [] for name in peers}
    for _ in range(ROUNDS):
        ours.append(_run(*own, "--quant", "int8", "--threads", threads, path))
        for name, command in peers.items():
            theirs[name].append(_run(*shlex.split(command), path))
    for name in sorted(peers, key=lambda name: median(theirs[name])):
        yield Comparison("five minutes of speech", name, "s", ours, theirs[name], 1.5)


def comparisons(settings: Settings) -> Iterator[Comparison]:
    models.WEIGHTS.mkdir(parents=True, exist_ok=True)
    if settings.llama_server:
        yield from _pictures(settings.threads, *settings.llama_server)
    if settings.transcribers:
        yield from _speech(settings.threads, dict(settings.transcribers))
