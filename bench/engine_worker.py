"""One engine with one model, in a process of its own, so that its memory is its own too.

Usage: engine_worker.py ENGINE MODEL THREADS CONTEXT, where ENGINE is `llama.cpp` or one of anybit's
quantizations. Each input line, `PROMPT_TOKENS NEW_TOKENS` or `score TOKEN...`, is answered with a
line of JSON.
"""

import ctypes
import json
import re
import sys
import time
from pathlib import Path
from typing import Any, Protocol


class Engine(Protocol):
    def reset(self) -> None: ...
    def feed(self, tokens: list[int]) -> None:
        """Compute the logits after the last token."""

    def score(self, tokens: list[int]) -> list[float]:
        """The log probability of each token but the first."""


class Anybit:
    def __init__(self, path: str, threads: int, quant: Any) -> None:
        import anybit

        anybit.set_num_threads(threads)
        self._session = anybit.load(path, quant=quant, backend="cpu").session()

    def reset(self) -> None:
        self._session.rewind(0)

    def feed(self, tokens: list[int]) -> None:
        self._session.feed(tokens)

    def score(self, tokens: list[int]) -> list[float]:
        return self._session.score(tokens)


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

    def score(self, tokens: list[int]) -> list[float]:
        import numpy as np

        array = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = self._api.llama_batch_get_one(array, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if self._api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        shape = (len(tokens), self._vocab)
        logits = np.ctypeslib.as_array(self._api.llama_get_logits(self._context), shape)
        return [
            float(row[token] - np.log(np.exp(row.astype(np.float64)).sum()))
            for row, token in zip(logits, tokens[1:], strict=False)
        ]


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
    return {
        "prefill": prompt_tokens / (middle - start),
        "decode": new_tokens / (end - middle),
        "memory": int(peak) * 1024 / 1e6,
    }


def main() -> None:
    name, path, threads, context = sys.argv[1:]
    engine: Engine = (
        LlamaCpp(path, int(threads), int(context))
        if name == "llama.cpp"
        else Anybit(path, int(threads), name)
    )
    for words in map(str.split, sys.stdin):
        if words[0] == "score":
            engine.reset()
            print(json.dumps(engine.score([int(word) for word in words[1:]])), flush=True)
        else:
            print(json.dumps(measure(engine, *map(int, words))), flush=True)


if __name__ == "__main__":
    main()
