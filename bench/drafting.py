"""Generating with a draft model, beside generating without any speculation, and llama-server."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import anybit
import models
from anybit import hub
from comparison import Comparison
from servers import free_port
from settings import Settings
from starting import Server

MODEL, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
NEW = 100
PROMPTS = {
    "code": [
        f"Write a Python {what}."
        for what in (
            "class for a binary search tree, with insert, search and delete",
            "function that merges overlapping intervals, with tests",
            "script that counts the words in each file of a folder",
            "class for an LRU cache, with docstrings",
        )
    ],
    "prose": [
        "Write a long story about a lighthouse keeper.",
        "Write an essay on why cities need trees.",
        "Tell me a story about two sisters.",
        "Describe a winter morning in a harbour town.",
    ],
}
#: The work, the temperature, the streams and the target.
ROWS = [
    ("code", 0, 1, 3),
    ("prose", 0, 1, 1.7),
    ("code", 0.7, 1, 2.3),
    ("prose", 0.7, 1, 1.5),
    ("code", 0, 4, 1.4),
]


#: For llama-server: no drafting, its default, and long drafts that stop where it is unsure.
PEERS = {
    "no drafts": "",
    "3 drafts": "--spec-draft-n-max 3",
    "up to 15": "--spec-draft-n-max 15 --spec-draft-p-min 0.75",
}
#: It gives the tokens a second of all streams, for these prompts and this temperature.
Runner = Callable[[list[str], float], float]


def _ours(
    engine: anybit.Engine, texts: dict[object, str], prompts: list[str], temperature: float
) -> float:
    """From when all streams have begun."""
    answers = engine.submit_many(prompts, max_tokens=NEW, temperature=temperature, seed=1)
    for answer in answers:
        next(iter(answer))
    start = time.perf_counter()
    for prompt, answer in zip(prompts, answers, strict=True):
        if texts.setdefault((prompt, temperature), answer.finish()) != answer.text:
            raise RuntimeError("speculation has changed the text")
    return sum(len(answer.tokens) - 1 for answer in answers) / (time.perf_counter() - start)


def _theirs(server: Server, prompts: list[str], temperature: float) -> float:
    """By its own clock."""
    ask = partial(server.ask, "", max_tokens=NEW, temperature=temperature, seed=1)
    with ThreadPoolExecutor(len(prompts)) as pool:
        timings = [answer["timings"] for answer in pool.map(ask, prompts)]
    tokens = sum(one["predicted_n"] - 1 for one in timings)
    return float(1000 * tokens / max(one["predicted_ms"] for one in timings))


def _in_bytes(name: str, converter: str) -> Path:
    path = models.WEIGHTS / f"{Path(name).name}-Q8_0.gguf"
    if not path.exists():
        convert = [
            sys.executable,
            converter,
            hub.resolve(name),
            "--outtype",
            "q8_0",
            "--outfile",
            path,
        ]
        subprocess.run(list(map(str, convert)), check=True, capture_output=True)
    return path


def _start_peers(settings: Settings, stack: contextlib.ExitStack) -> dict[str, Runner]:
    if not settings.llama_server:
        return {}
    program, converter = settings.llama_server
    model, draft = (_in_bytes(name, converter) for name in (MODEL, DRAFT))
    runners: dict[str, Runner] = {}
    for name, own in PEERS.items():
        port = free_port()
        usual = [program, "-m", model, "--port", port, "-t", settings.threads, "-c", 2048, "-np", 4]
        drafting = ["-md", draft, "--spec-type", "draft-simple", *own.split()] if own else []
        server = Server([*usual, "--offline", *drafting], {}, port)
        stack.enter_context(server.running())
        server.ask("", "Hi", max_tokens=1)
        runners[f"llama-server, {name}"] = partial(_theirs, server)
    return runners


def comparisons(settings: Settings) -> Iterator[Comparison]:
    anybit.set_num_threads(settings.threads)
    model, draft = (anybit.load(name, backend="cpu", cache=False) for name in (MODEL, DRAFT))
    texts: dict[object, str] = {}
    ours: Runner = partial(_ours, anybit.Engine(model, draft=draft), texts)
    others: dict[str, Runner] = {
        "without": partial(_ours, anybit.Engine(model, speculate=False), texts)
    }
    with contextlib.ExitStack() as stack:
        others |= _start_peers(settings, stack)
        for work, temperature, streams, target in ROWS:
            turns = [[prompt] for prompt in PROMPTS[work]] if streams == 1 else [PROMPTS[work]] * 2
            speeds = [
                [run(prompts, temperature) for run in (ours, *others.values())] for prompts in turns
            ]
            name = f"{work} with a draft model, temperature {temperature}, {streams} at once"
            for i, peer in enumerate(others, 1):
                pairs = [(one[0], one[i]) for one in speeds]
                yield Comparison.of_pairs(name, peer, "tokens/s", pairs, target if i == 1 else 1)
