"""Whether an op of an unknown bitsandbytes still computes what its kernel here does."""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from anybit import _core
from anybit.bnb import kernels

_SHAPE = (8, 128)


def _numbers(*shape: int) -> Tensor:
    """Irregular, without drawing from the program's random generator."""
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float32, device="cpu").square().sin().view(shape)


@functools.cache
def _calls() -> dict[str, list[tuple[Any, ...]]]:
    """Arguments for each op. One that has an `out` form gets its last argument elsewhere."""
    f32, x, weight, bias = torch.float32, _numbers(3, 128), _numbers(*_SHAPE), _numbers(8)
    code, unsigned = (torch.from_numpy(_core.dynamic_codebook(signed)) for signed in (True, False))
    codes, scales = kernels.quantize_blockwise(weight, code, 256)
    packed, absmax = kernels.quantize_4bit(weight, 64, "nf4", torch.uint8)
    nested, nested_scales = kernels.quantize_blockwise(absmax - 0.5, code, 256)
    double = nested, code, absmax.new_tensor(0.5)
    a, a_absmax, _ = kernels.int8_vectorwise_quant(x)
    b, b_absmax, _ = kernels.int8_vectorwise_quant(weight)
    no_outliers = a.new_empty(0, dtype=torch.int64)
    # The gradient and the parameter; then beta1, beta2, beta3, alpha and eps.
    adam, betas = ("adam", weight.flip(0), weight), (0.9, 0.99, 0.0, 0.0, 1e-3)
    squares, square_scales = kernels.quantize_blockwise(weight.abs() + 1, unsigned, 256)
    tables = code, unsigned, scales, square_scales
    return {
        "quantize_blockwise": [(weight, code, 256)],
        "dequantize_blockwise": [(codes, scales, code, 256, f32)],
        "quantize_4bit": [(weight, 64, kind, torch.uint8) for kind in ("nf4", "fp4")],
        "dequantize_4bit": [(packed, absmax, 64, kind, _SHAPE, f32) for kind in ("nf4", "fp4")],
        "gemv_4bit": [(x[:1], packed, _SHAPE, absmax, torch.tensor(kernels.codebook("nf4")), 64)],
        "gemm_4bit": [
            (x, packed, _SHAPE, absmax, 64, "nf4", bias),
            (x, packed, _SHAPE, nested_scales, 64, "nf4", None, *double),
        ],
        "int8_vectorwise_quant": [(x,)],
        "int8_vectorwise_dequant": [(a, a_absmax)],
        "int8_double_quant": [(x,)],
        "int8_linear_matmul": [(a, b)],
        "int8_mm_dequant": [(kernels.int8_linear_matmul(a, b), a_absmax, b_absmax, f32, bias)],
        "int8_scaled_mm": [(a, b, a_absmax, b_absmax, bias, f32)],
        "int8_mixed_scaled_mm": [(x, a, b, a_absmax, b_absmax, no_outliers, bias)],
        "optimizer_update_32bit": [
            (*adam, weight / 2, weight.abs() + 1, None, 0.0, 0.0, *betas, 0.1, 50, 1.0, 1.0)
        ],
        "optimizer_update_8bit_blockwise": [
            (*adam, codes, squares, *betas, 50, 1.0, *tables, 0.1, 1.0)
        ],
    }


def _results(function: Any, arguments: tuple[Any, ...]) -> list[Tensor]:
    """With the arguments, which it may have changed."""
    arguments = tuple(copy.deepcopy(argument) for argument in arguments)
    given = function(*arguments)
    found = (*(given if isinstance(given, tuple) else (given,)), *arguments)
    return [item for item in found if isinstance(item, Tensor) and item.numel()]


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    """Codes may differ at ties, and floats by the rounding of a code."""
    if (ours.dtype, ours.numel()) != (theirs.dtype, theirs.numel()):
        return False
    error = (ours.flatten().double() - theirs.flatten().double()).abs()
    if ours.is_floating_point():
        return bool(error.max() <= 0.01 * theirs.abs().max())
    return bool(error.count_nonzero() <= 0.05 * len(error))


def disagreement(name: str, stock: Any) -> str | None:
    """Call it before the op is replaced."""
    plain = name.removesuffix(".out")
    if name == "gemv_4bit":
        # With AVX512-BF16, its CPU kernel takes repacked weights, and ends the process on others.
        stock = functools.partial(stock._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
    for arguments in _calls()[plain]:
        if name != plain:
            arguments = (*arguments, torch.zeros_like(kernels.KERNELS[plain](*arguments)))
        try:
            with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
                warnings.simplefilter("ignore")
                theirs = _results(stock, arguments)
        except NotImplementedError:  # It has no CPU kernel, so nothing can disagree.
            continue
        except Exception as error:
            return f"its self-check fails: {error}"
        ours = _results(kernels.KERNELS[name], arguments)
        if len(ours) != len(theirs) or not all(map(_are_close, ours, theirs)):
            return "it gave other results in the self-check"
    return None
