"""The blockwise formats: 8 bits with any codebook, NF4 and FP4."""

from dataclasses import dataclass
from typing import Any, Generic

from anybit._core import NESTED_BLOCKSIZE as NESTED_BLOCKSIZE
from anybit._core import double_quantize, dynamic_codebook
from anybit.choices import Precision, Quant4
from anybit.ops._call import Array, call, call_one, dtype_name, like, product, run


@dataclass(frozen=True, eq=False)
class QuantizedBlockwise(Generic[Array]):
    """A tensor in blockwise 8 bits: `code[codes] * absmax`."""

    codes: Array
    absmax: Array
    code: Array
    blocksize: int = 4096
    dtype: object = "float32"


def quantize_blockwise(
    x: Array, code: Any = None, blocksize: int = 4096
) -> QuantizedBlockwise[Array]:
    """Give each value the nearest of 256 entries. `code` is `dynamic_codebook()` by default."""
    code = dynamic_codebook() if code is None else code
    codes, absmax = call("quantize_blockwise", x, code, blocksize=blocksize)
    return QuantizedBlockwise(
        codes, absmax, like(x, code), blocksize, getattr(x, "dtype", "float32")
    )


def dequantize_blockwise(x: QuantizedBlockwise[Array]) -> Array:
    """The values that x stands for."""
    return call_one(
        "dequantize_blockwise",
        x.codes,
        x.absmax,
        x.code,
        blocksize=x.blocksize,
        dtype=dtype_name(x.dtype),
    )


@dataclass(frozen=True, eq=False)
class Quantized4Bit(Generic[Array]):
    """A tensor in 4 bits, as bitsandbytes stores it. The last three are for double quantization."""

    packed: Array
    absmax: Array
    shape: tuple[int, ...]
    dtype: object = "float32"
    quant_type: Quant4 = "nf4"
    blocksize: int = 64
    nested_absmax: Array | None = None
    nested_code: Array | None = None
    nested_offset: Array | None = None

    @property
    def _stored(self) -> tuple[Array | None, ...]:
        return self.packed, self.absmax, self.nested_absmax, self.nested_code, self.nested_offset

    def _times(self, x: Array, bias: Array | None, **attributes: object) -> Array:
        return product(
            self.quant_type,
            x,
            bias,
            *self._stored,
            nested=self.nested_absmax is not None,
            group=self.blocksize,
            shape=self.shape,
            **attributes,
        )


def quantize_4bit(
    x: Array, quant_type: Quant4 = "nf4", blocksize: int = 64, *, double_quant: bool = False
) -> Quantized4Bit[Array]:
    """Quantize to `nf4` or `fp4`. `double_quant` also stores the scales in 8 bits."""
    stored = call("quantize_4bit", x, type=quant_type, blocksize=blocksize)
    if double_quant:
        stored = double_quantize(stored, like(x, dynamic_codebook()), run)
    packed, absmax, *nested = stored
    source: Any = x
    return Quantized4Bit(
        packed, absmax, tuple(source.shape), source.dtype, quant_type, blocksize, *nested
    )


def dequantize_4bit(weight: Quantized4Bit[Array]) -> Array:
    """The values that the weight stands for."""
    return call_one(
        "dequantize_4bit",
        weight.packed,
        *weight._stored[1:],
        type=weight.quant_type,
        blocksize=weight.blocksize,
        shape=weight.shape,
        dtype=dtype_name(weight.dtype),
    )


def matmul_4bit(
    x: Array,
    weight: Quantized4Bit[Array],
    bias: Array | None = None,
    *,
    precision: Precision = "exact",
) -> Array:
    """x @ weight.T + bias, straight from the stored bytes."""
    return weight._times(x, bias, precision=precision)


def matmul_4bit_backward(grad: Array, weight: Quantized4Bit[Array]) -> Array:
    """grad @ weight, straight from the stored bytes."""
    return weight._times(grad, None, backward=True)
