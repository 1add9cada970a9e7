"""Each stored format beside NF4: the bytes of its file that generation goes through in a second."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import anybit
from comparison import Comparison
from gguf_writing import write_in_one_type
from models import WEIGHTS
from settings import Settings
from shapes import LLAMA_1B, checkpoint, config_of, tensor_shapes

#: With next to no head, which most formats leave as it is.
SHAPE = replace(LLAMA_1B, name="layers of Llama-3.2-1B", vocab=512)
GGUF_TYPES = "Q2_K Q3_K Q4_0 Q4_1 Q4_K IQ4_NL IQ4_XS MXFP4 Q5_0 Q5_1 Q5_K Q6_K Q8_0 F16 BF16 F32"

Layer = dict[str, torch.Tensor]


def _words(rows: int, columns: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (rows, columns), dtype=torch.int32)


def _scales(rows: int, columns: int, bits: int) -> torch.Tensor:
    return torch.empty(rows, columns).uniform_(0.04 / 2**bits, 0.08 / 2**bits).half()


def _gptq(bits: int, n: int, k: int, *, shuffled: bool = False) -> Layer:
    return {
        "qweight": _words(k * bits // 32, n),
        "qzeros": _words(k // 128, n * bits // 32),
        "scales": _scales(k // 128, n, bits),
        # Layers that read the same input have the same order.
        "g_idx": (torch.arange(k) * (1237 if shuffled else 1) % k // 128).int(),
    }


def _awq(n: int, k: int) -> Layer:
    return {
        "qweight": _words(k, n // 8),
        "qzeros": _words(k // 128, n // 8),
        "scales": _scales(k // 128, n, 4),
    }


def _packed(bits: int, n: int, k: int) -> Layer:
    return {"weight_packed": _words(n, k * bits // 32), "weight_scale": _scales(n, k // 128, bits)}


def _bytes(dtype: torch.dtype, n: int, k: int, *, blocks: bool = False) -> Layer:
    codes = (_words(n, k // 4) & ~0x01010101).view(dtype)  # None is a NaN.
    scales = _scales(n // 128, k // 128, 10).float() if blocks else _scales(n, 1, 10)
    return {"weight": codes, "weight_scale": scales}


def _mlx(bits: int, n: int, k: int) -> Layer:
    scales = _scales(n, k // 64, bits)
    codes = _words(n, k * bits // 32).view(torch.uint32)
    return {"weight": codes, "scales": scales, "biases": -scales * 2 ** (bits - 1)}


def _mlx_mxfp4(n: int, k: int) -> Layer:
    scales = torch.randint(118, 121, (n, k // 32), dtype=torch.uint8)
    return {"weight": _words(n, k // 8).view(torch.uint32), "scales": scales}


def _write_safetensors(method: str, layer: Callable[[int, int], Layer], folder: Path) -> None:
    tensors: Layer = {}
    for name, _, shape in tensor_shapes(SHAPE):
        plain = torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(SHAPE.vocab, shape[1])
        parts = layer(*shape) if name.endswith("_proj") else {"weight": plain.half()}
        tensors |= {f"model.{name}.{key}": tensor for key, tensor in parts.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = config_of(SHAPE) | {"quantization_config": {"quant_method": method}}
    (folder / "config.json").write_text(json.dumps(config))


def _writers() -> dict[str, Callable[[Path], None]]:
    layers: dict[str, tuple[str, Callable[[int, int], Layer]]] = {
        "GPTQ 4-bit": ("gptq", partial(_gptq, 4)),
        "GPTQ 4-bit, desc_act": ("gptq", partial(_gptq, 4, shuffled=True)),
        "GPTQ 8-bit": ("gptq", partial(_gptq, 8)),
        "AWQ": ("awq", _awq),
        "packed int4": ("compressed-tensors", partial(_packed, 4)),
        "packed int8": ("compressed-tensors", partial(_packed, 8)),
        "int8 per channel": ("compressed-tensors", partial(_bytes, torch.int8)),
        "FP8 per channel": ("compressed-tensors", partial(_bytes, torch.float8_e4m3fn)),
        "FP8 per block": ("fp8", partial(_bytes, torch.float8_e4m3fn, blocks=True)),
        **{f"MLX {bits}-bit": ("mlx", partial(_mlx, bits)) for bits in (2, 3, 4, 5, 6, 8)},
        "MLX MXFP4": ("mlx", _mlx_mxfp4),
    }
    writers: dict[str, Callable[[Path], None]] = {
        name: partial(write_in_one_type, SHAPE, name) for name in GGUF_TYPES.split()
    }
    return writers | {name: partial(_write_safetensors, *how) for name, how in layers.items()}


class _Reader:
    def __init__(self, path: Path) -> None:
        self._bytes = (path / "model.safetensors" if path.is_dir() else path).stat().st_size
        self._session = anybit.load(path, backend="cpu").session()
        self.speed()

    def speed(self, tokens: int = 8) -> float:
        self._session.rewind(0)
        start = time.perf_counter()
        for token in range(tokens):
            self._session.feed([token])
        return self._bytes * tokens / (time.perf_counter() - start) / 1e9


def comparisons(_settings: Settings) -> Iterator[Comparison]:
    in_nf4 = WEIGHTS / f"{SHAPE.name}-nf4"
    if not in_nf4.exists():
        anybit.quantize(checkpoint(SHAPE, WEIGHTS), in_nf4)
    nf4 = _Reader(in_nf4)
    scratch = WEIGHTS / "stored.tmp"
    for name, write in _writers().items():
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        write(scratch / "model")
        ours = _Reader(scratch / "model")
        shutil.rmtree(scratch)  # Or the system would write it to disk meanwhile.
        speeds = [(ours.speed(), nf4.speed()) for _ in range(9)]
        del ours
        yield Comparison.of_pairs(f"decode, {name}", "NF4", "GB/s", speeds, 0.7)
