"""One engine with one model, in a process of its own, so that its memory is its own too.

Usage: engine_worker.py ENGINE MODEL THREADS CONTEXT, where ENGINE is `llama.cpp`, or the options of
`anybit.load` as JSON. Each input line is answered with a line of JSON:

    PROMPT_TOKENS NEW_TOKENS    the speed of both, and the peak memory
    rows COUNT                  the milliseconds of a step that gives so many tokens' logits
    load                        the seconds that it took to load the model and get a token's logits
    logits FILE TOKEN...        null, once the logits after each token are in this .npy file
"""

import ctypes
import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol


class Engine(Protocol):
    def reset(self) -> None: ...
    def feed(self, tokens: list[int]) -> None:
        """Compute the logits after the last token."""

    def feed_all(self, tokens: list[int]) -> Any:
        """The logits after each token, as an array."""


class Anybit:
    def __init__(self, path: str, threads: int, options: dict[str, Any]) -> None:
        import anybit

        anybit.set_num_threads(threads)
        self._session = anybit.load(path, backend="cpu", **options).session()

    def reset(self) -> None:
        self._session.rewind(0)

    def feed(self, tokens: list[int]) -> None:
        self._session.feed(tokens)

    def feed_all(self, tokens: list[int]) -> Any:
        return self._session.feed_all(tokens)


class LlamaCpp:
    """The C API with its default settings, as llama-bench uses it."""

    def __init__(self, path: str, threads: int, context: int) -> None:
        import llama_cpp

        from peers import silence_llama_cpp

        silence_llama_cpp()
        self._api = api = llama_cpp
        api.llama_backend_init()
        model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = context
        options.n_threads = options.n_threads_batch = threads
        self._context = api.llama_init_from_model(model, options)
        self._vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def reset(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def feed(self, tokens: list[int]) -> None:
        array = (ctypes.c_int32 * len(tokens))(*tokens)
        if self._api.llama_decode(self._context, self._api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        self._api.llama_get_logits(self._context)

    def feed_all(self, tokens: list[int]) -> Any:
        import numpy as np

        array = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = self._api.llama_batch_get_one(array, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if self._api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        shape = (len(tokens), self._vocab)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape)


def measure(engine: Engine, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    tokens = [(i * 7919) % 40000 for i in range(prompt_tokens + new_tokens)]
    engine.reset()
    start = time.perf_counter()
    engine.feed(tokens[:prompt_tokens])
    middle = time.perf_counter()
    for token in tokens[prompt_tokens:]:
        engine.feed([token])
    end = time.perf_counter()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    decode = {"decode": new_tokens / (end - middle)} if new_tokens else {}
    return {"prefill": prompt_tokens / (middle - start), **decode, "memory": int(peak) * 1024 / 1e6}


def time_step(engine: Engine, rows: int, steps: int = 4) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        engine.reset()
        engine.feed_all(list(range(rows)))
    return 1000 * (time.perf_counter() - start) / steps


def answer(engine: Engine, load_seconds: float, words: list[str]) -> object:
    if words[0] == "load":
        return load_seconds
    if words[0] == "rows":
        return time_step(engine, int(words[1]))
    if words[0] != "logits":
        return measure(engine, *map(int, words))
    import numpy as np

    engine.reset()
    np.save(words[1], engine.feed_all([int(word) for word in words[2:]]))
    return None


def main() -> None:
    name, path, threads, context = sys.argv[1:]
    # Only a process's first load counts: in a second one, anybit would share the packed weights.
    for module in ("llama_cpp", "peers") if name == "llama.cpp" else ("anybit", "numpy"):
        import_module(module)
    start = time.perf_counter()
    engine: Engine = (
        LlamaCpp(path, int(threads), int(context))
        if name == "llama.cpp"
        else Anybit(path, int(threads), json.loads(name))
    )
    engine.feed([0])
    load_seconds = time.perf_counter() - start
    for line in sys.stdin:
        print(json.dumps(answer(engine, load_seconds, line.split())), flush=True)


if __name__ == "__main__":
    main()
