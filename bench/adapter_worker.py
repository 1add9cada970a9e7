"""Times ordinary bitsandbytes code. ANYBIT_DISABLE decides who does the work.

Usage: adapter_worker.py THREADS. Each input line names a unit, ms or MB, and a piece of work with
its arguments. It is answered with that work's time or peak memory.
"""

import ctypes
import itertools
import logging
import sys
import time
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

SIZE = 4096
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
Work = Callable[[], object]


@lru_cache(maxsize=1)
def _layers(kind: str) -> list[Any]:
    """Over 100 MB of weights, so that they come from memory and not from cache."""
    weight = 0.02 * torch.randn(SIZE, SIZE)
    layers = []
    for _ in range(7 if kind == "int8" else 12):
        if kind != "int8":
            options = {"compress_statistics": kind == "nested", "quant_type": "nf4"}
            layer = bnb.nn.Linear4bit(SIZE, SIZE, False, device="meta", **options)
            layer.weight = bnb.nn.Params4bit(weight, False, module=layer, **options)
        else:
            layer = bnb.nn.Linear8bitLt(
                SIZE, SIZE, False, has_fp16_weights=False, threshold=6.0, device="meta"
            )
            layer.weight = bnb.nn.Int8Params(weight, False, has_fp16_weights=False)
        layers.append(layer.to("cpu").eval())
    return layers


def linear(kind: str, dtype: str, rows: str) -> Work:
    x = torch.randn(int(rows), SIZE).to(DTYPES[dtype])
    x[:, ::700] = 8  # Outliers, for LLM.int8.
    for layer in _layers(kind):
        layer.compute_dtype, layer.compute_type_is_set = x.dtype, True
        torch.no_grad()(layer)(x[:1])  # On some CPUs, stock repacks a layer in its first call.
    layers = itertools.cycle(_layers(kind))
    return torch.no_grad()(lambda: next(layers)(x))


def quantize() -> Work:
    weight = torch.randn(SIZE, SIZE)
    return lambda: bnb.functional.quantize_4bit(weight, quant_type="nf4")


def dequantize(dtype: str) -> Work:
    quantized = bnb.functional.quantize_4bit(
        torch.randn(SIZE, SIZE).to(DTYPES[dtype]), quant_type="nf4"
    )
    return lambda: bnb.functional.dequantize_4bit(*quantized)


def adamw(bits: str) -> Work:
    param = torch.nn.Parameter(torch.randn(SIZE, SIZE))
    param.grad = torch.randn(SIZE, SIZE)
    step: Work = (bnb.optim.AdamW8bit if bits == "8" else bnb.optim.AdamW32bit)([param]).step
    return step


def _model(dtype: str, size: str = "135M") -> Any:
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=DTYPES[dtype]
    )
    return AutoModelForCausalLM.from_pretrained(
        f"HuggingFaceTB/SmolLM2-{size}-Instruct",
        dtype=DTYPES[dtype],
        quantization_config=nf4,
        device_map="cpu",
    )


def generate(dtype: str) -> Work:
    model, prompt = _model(dtype), torch.arange(100, 104)[None]
    return lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)


def qlora(dtype: str, size: str, texts: str, tokens: str, precision: str = "") -> Work:
    """With a `precision`, it calls `accelerate`."""
    lora = LoraConfig(r=16, target_modules="all-linear")
    model = get_peft_model(_model(dtype, size), lora).train()
    if precision:
        from anybit.torch import accelerate

        accelerate(model, precision="fast" if precision == "fast" else "exact")
    optimizer = bnb.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad])
    batch = 100 + torch.arange(int(texts) * int(tokens)).view(int(texts), -1)

    def step() -> None:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@lru_cache(maxsize=1)
def _set_up(line: str) -> Work:
    name, *arguments = line.split()
    work: Work = globals()[name](*arguments)
    return work


def _megabytes(key: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) / 1000


def _peak_memory(work: Work) -> float:
    """Above what the process holds before, once it has given back all that it can. For Linux."""
    ctypes.CDLL(None).malloc_trim(0)
    before = _megabytes("RssAnon")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    work()
    return _megabytes("VmHWM") - _megabytes("RssFile") - before


def _milliseconds(work: Work) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.2:
        work()
        count += 1
    return 1000 * elapsed / count


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(int(sys.argv[1]))
    for line in sys.stdin:
        unit, rest = line.split(maxsplit=1)
        print((_peak_memory if unit == "MB" else _milliseconds)(_set_up(rest)), flush=True)


if __name__ == "__main__":
    main()
