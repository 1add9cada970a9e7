"""LLM.int8, and products on 8-bit weights."""

from dataclasses import dataclass
from typing import Any, Generic

from anybit._core import InvalidArgument
from anybit.choices import Precision
from anybit.ops._call import Array, call, call_one, dtype_name, product


@dataclass(frozen=True, eq=False)
class QuantizedInt8(Generic[Array]):
    """A matrix as `codes * absmax / 127`, with one absmax per row."""

    codes: Array
    absmax: Array
    #: The columns that hold an outlier, and are zero in `codes`.
    outlier_columns: Array | None = None


def _by_rows(codes: Any, absmax: Any, columns: Any) -> QuantizedInt8[Any]:
    return QuantizedInt8(codes, absmax, columns[columns >= 0])


def _whole(op: str, name: str, x: QuantizedInt8[Array]) -> Array:
    """The codes of a matrix whose outliers the op would have no way to get back."""
    columns: Any = x.outlier_columns
    if columns is not None and len(columns):
        raise InvalidArgument(
            f"{op}: {name} lacks its outlier columns, but must be quantized without a threshold"
        )
    return x.codes


def int8_vectorwise_quant(x: Array, threshold: float = 0.0) -> QuantizedInt8[Array]:
    """Quantize row by row. With a threshold, columns in which a value reaches it are left out."""
    return _by_rows(*call("int8_vectorwise_quant", x, threshold=threshold))


def int8_double_quant(
    x: Array, threshold: float = 0.0
) -> tuple[QuantizedInt8[Array], Array, Array]:
    """Quantize by rows, and also by columns: returns that, the columns' codes and their absmax."""
    *rows, column_codes, column_absmax = call("int8_double_quant", x, threshold=threshold)
    return _by_rows(*rows), column_codes, column_absmax


def int8_vectorwise_dequant(x: QuantizedInt8[Array], dtype: object = "float32") -> Array:
    """The values that x stands for. Its outlier columns are zero."""
    return call_one("int8_vectorwise_dequant", x.codes, x.absmax, dtype=dtype_name(dtype))


def int8_matmul(a: Array, b: Array) -> Array:
    """a @ b.T of int8 codes, exactly, in int32."""
    return call_one("int8_matmul", a, b)


def int8_mm_dequant(
    products: Array,
    a_absmax: Array,
    b_absmax: Array,
    bias: Array | None = None,
    dtype: object = "float16",
) -> Array:
    """The values that the result of `int8_matmul` stands for, plus the bias."""
    return call_one("int8_mm_dequant", products, bias, a_absmax, b_absmax, dtype=dtype_name(dtype))


def int8_scaled_matmul(
    a: QuantizedInt8[Array],
    b: QuantizedInt8[Array],
    bias: Array | None = None,
    dtype: object = "float16",
) -> Array:
    """a @ b.T + bias, without the outlier columns of a."""
    codes = _whole("int8_scaled_matmul", "b", b)
    return call_one(
        "int8_scaled_matmul", a.codes, bias, codes, b.absmax, a.absmax, dtype=dtype_name(dtype)
    )


def int8_mixed_matmul(
    x: Array, a: QuantizedInt8[Array], b: QuantizedInt8[Array], bias: Array | None = None
) -> Array:
    """LLM.int8: x @ b.T + bias, where `a` is x quantized, and x supplies the outlier columns."""
    codes = _whole("int8_mixed_matmul", "b", b)
    return call_one(
        "int8_mixed_matmul", a.codes, bias, codes, b.absmax, a.absmax, x, a.outlier_columns
    )


def matmul_8bit(
    x: Array,
    weight: QuantizedInt8[Array],
    bias: Array | None = None,
    *,
    precision: Precision = "exact",
) -> Array:
    """x @ weight.T + bias, with only the weight in 8 bits."""
    codes = _whole("matmul_8bit", "weight", weight)
    return product("int8", x, bias, codes, weight.absmax, precision=precision)


def matmul_8bit_backward(grad: Array, weight: QuantizedInt8[Array]) -> Array:
    """grad @ weight, with only the weight in 8 bits."""
    codes = _whole("matmul_8bit_backward", "weight", weight)
    return product("int8", grad, None, codes, weight.absmax, backward=True)
