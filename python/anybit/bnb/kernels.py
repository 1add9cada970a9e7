"""The CPU kernel of each `torch.ops.bitsandbytes` op. schemas.py has their signatures."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anybit import _core
from anybit.bnb.optimizers import optimizer_update_8bit_blockwise, optimizer_update_32bit
from anybit.ops._call import dtype_name
from anybit.ops.torch_calls import CPU, autocast, empty, op, product, product_op, run

# With bf16 instructions, PyTorch multiplies many rows faster than float32 can. anybit has those of
# AVX512-BF16 for the forward pass, but not AMX's tiles.
NATIVE_BF16: bool = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
NATIVE_TILES: bool = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)()
_MANY_ROWS = 32


def _blocks(x: Tensor, blocksize: int) -> Tensor:
    """Room for an absmax. The op itself refuses a bad block size."""
    return empty((-(-x.numel() // max(blocksize, 32)),), torch.float32)


def bytes_of(packed: Tensor, shape: Sequence[int]) -> Tensor:
    """Without the padding that fills the last element of a wider storage dtype."""
    if packed.dtype == torch.uint8:
        return packed
    flat = packed.reshape(-1).view(torch.uint8)
    count = (math.prod(shape) + 1) // 2
    return flat[:count] if len(flat) - count < packed.dtype.itemsize else flat


def quantize_blockwise(x: Tensor, code: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    outputs = empty(x.shape, torch.uint8), _blocks(x, blocksize)
    run(op("quantize_blockwise", blocksize=blocksize), (x, code), *outputs)
    return outputs


def dequantize_blockwise(
    codes: Tensor,
    absmax: Tensor,
    code: Tensor,
    blocksize: int,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    operation = op("dequantize_blockwise", blocksize=blocksize, dtype=dtype_name(dtype))
    return run(operation, (codes, absmax, code), empty(codes.shape, dtype) if out is None else out)


def quantize_4bit(
    x: Tensor, blocksize: int, quant_type: str, storage: torch.dtype
) -> tuple[Tensor, Tensor]:
    packed, absmax = empty(((x.numel() + 1) // 2,), torch.uint8), _blocks(x, blocksize)
    run(op("quantize_4bit", type=quant_type, blocksize=blocksize), (x,), packed, absmax)
    if padding := -len(packed) % storage.itemsize:
        packed = torch.nn.functional.pad(packed, (0, padding))
    return packed.view(storage).unsqueeze(1), absmax


def dequantize_4bit(
    packed: Tensor,
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    operation = op(
        "dequantize_4bit",
        type=quant_type,
        blocksize=blocksize,
        shape=tuple(shape),
        dtype=dtype_name(dtype),
    )
    return run(
        operation,
        (bytes_of(packed, shape), absmax.float()),
        empty(shape, dtype) if out is None else out,
    )


@functools.cache
def codebook(quant_type: str) -> tuple[float, ...]:
    codes = torch.tensor([0x22 * i + 1 for i in range(8)], dtype=torch.uint8, device=CPU)
    one = torch.ones(1, device=CPU)
    return tuple(dequantize_4bit(codes, one, 64, quant_type, (16,), torch.float32).tolist())


def gemm_4bit(
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_codes: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    scales: tuple[Tensor | None, ...] = (absmax.float(),)
    if absmax_codes is not None:
        offset = None if absmax_offset is None else absmax_offset.float()
        scales = (absmax_codes, absmax.float(), absmax_code, offset)
    return product_4bit(autocast(x), packed, shape, blocksize, quant_type, scales, bias)


def product_4bit(
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    blocksize: int,
    quant_type: str,
    scales: Sequence[Tensor | None],
    bias: Tensor | None = None,
    backward: bool = False,
    precision: str = "exact",
) -> Tensor:
    native = NATIVE_BF16 and x.dtype is torch.bfloat16
    # Under vmap, bitsandbytes does not see that x needs a gradient, and counts on PyTorch's ops.
    if (
        torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    ) or (native and (backward or NATIVE_TILES) and x.numel() >= _MANY_ROWS * x.shape[-1]):
        operation = op(
            "dequantize_4bit",
            type=quant_type,
            blocksize=blocksize,
            shape=tuple(shape),
            dtype=dtype_name(x.dtype),
        )
        weight = run(operation, (bytes_of(packed, shape), *scales), empty(shape, x.dtype))
        return torch.nn.functional.linear(
            x, weight.T if backward else weight, None if bias is None else bias.to(x.dtype)
        )
    operation = product_op(
        quant_type,
        len(scales) > 1,
        group=blocksize,
        shape=tuple(shape),
        precision=precision,
        backward=backward,
        bf16_codebook=native,
    )
    return product(
        operation, shape[-1 if backward else 0], x, bias, bytes_of(packed, shape), *scales
    )


def scales_of(state: Any) -> list[Tensor]:
    """Those of a `QuantState`, in the order of anybit's ops."""
    if state.nested:
        return [state.absmax, state.state2.absmax, state.state2.code, state.offset.float()]
    return [state.absmax.float()]


def layer_4bit(
    x: Tensor,
    packed: Tensor,
    state: Any,
    bias: Tensor | None,
    *,
    backward: bool = False,
    precision: str = "exact",
) -> Tensor:
    weights = packed, state.shape, state.blocksize, state.quant_type, scales_of(state)
    return product_4bit(x, *weights, bias, backward, precision)


def gemv_4bit(
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    absmax: Tensor,
    code: Tensor,
    blocksize: int,
    out: Tensor | None = None,
) -> Tensor:
    if absmax.dtype == torch.bfloat16:
        raise _core.InvalidArgument(
            "gemv_4bit: absmax is bf16, as for repacked weights, but must be f32"
        )
    quant_type = "fp4" if code[1] > 0 else "nf4"
    if x.dtype == torch.bfloat16:
        result = gemm_4bit(x, packed, shape, absmax, blocksize, quant_type)
    else:
        # bitsandbytes holds this op to the rounding errors of PyTorch's own product, which a more
        # accurate result does not share. No layer calls it on the CPU.
        weight = dequantize_4bit(packed, absmax, blocksize, quant_type, shape, x.dtype)
        result = torch.nn.functional.linear(x, weight)
    return result if out is None else out.copy_(result)


def _quantize_int8(
    name: str, x: Tensor, threshold: float, *more: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    codes = empty(x.shape, torch.int8)
    absmax = empty((x.shape[:-1].numel(),), torch.float32)
    columns = empty(x.shape[-1:], torch.int64)
    run(op(name, threshold=threshold), (x,), codes, absmax, columns, *more)
    return codes, absmax, columns[columns >= 0] if threshold > 0 else None


def int8_vectorwise_quant(
    x: Tensor, threshold: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    return _quantize_int8("int8_vectorwise_quant", x, threshold)


def int8_double_quant(x: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    by_column = empty(x.shape, torch.int8), empty(x.shape[-1:], torch.float32)
    codes, absmax, columns = _quantize_int8("int8_double_quant", x, threshold, *by_column)
    return codes, by_column[0], absmax, by_column[1], columns


def int8_vectorwise_dequant(codes: Tensor, absmax: Tensor) -> Tensor:
    return run(
        op("int8_vectorwise_dequant"), (codes, absmax.float()), empty(codes.shape, torch.float32)
    )


def int8_linear_matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return run(
        op("int8_matmul"),
        (a, b),
        empty((*a.shape[:-1], len(b)), torch.int32) if out is None else out,
    )


def int8_mm_dequant(
    products: Tensor,
    a_absmax: Tensor,
    b_absmax: Tensor,
    dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    out = empty(products.shape, dtype or torch.float16)
    return run(
        op("int8_mm_dequant", dtype=dtype_name(out.dtype)),
        (products, bias, a_absmax, b_absmax),
        out,
    )


def int8_scaled_mm(
    a: Tensor,
    b: Tensor,
    a_absmax: Tensor,
    b_absmax: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    out = empty((*a.shape[:-1], len(b)), dtype or torch.float16)
    return run(
        op("int8_scaled_matmul", dtype=dtype_name(out.dtype)), (a, bias, b, b_absmax, a_absmax), out
    )


def int8_mixed_scaled_mm(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    a_absmax: Tensor,
    b_absmax: Tensor,
    columns: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if columns is None or columns.numel() == 0:
        return int8_scaled_mm(a, b, a_absmax, b_absmax, bias, x.dtype), empty((0,), x.dtype)
    out = empty((*a.shape[:-1], len(b)), x.dtype)
    return run(op("int8_mixed_matmul"), (a, bias, b, b_absmax, a_absmax, x, columns), out), x[
        ..., columns
    ]


def _out_form(kernel: Callable[..., Tensor]) -> Callable[..., None]:
    def write_only(*args: Any) -> None:
        kernel(*args)

    return write_only


_WITH_OUT_FORM = (dequantize_blockwise, dequantize_4bit, gemv_4bit, int8_linear_matmul)
_PLAIN = (
    quantize_blockwise,
    quantize_4bit,
    gemm_4bit,
    int8_vectorwise_quant,
    int8_double_quant,
    int8_vectorwise_dequant,
    int8_mm_dequant,
    int8_scaled_mm,
    int8_mixed_scaled_mm,
    optimizer_update_32bit,
    optimizer_update_8bit_blockwise,
)
KERNELS: dict[str, Callable[..., Any]] = {
    **{kernel.__name__: kernel for kernel in _PLAIN + _WITH_OUT_FORM},
    **{f"{kernel.__name__}.out": _out_form(kernel) for kernel in _WITH_OUT_FORM},
}
