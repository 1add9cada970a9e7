"""The basic and transformer ops."""

from anybit._core import InvalidArgument
from anybit.ops._call import Array, call_one, dtype_name, mark_changed, product, shape_of

_PAGE = 32


def identity(x: Array) -> Array:
    """A contiguous copy."""
    return call_one("identity", x)


def cast(x: Array, dtype: object) -> Array:
    """x in another dtype. Floats round to nearest even; integers truncate and saturate."""
    return call_one("cast", x, dtype=dtype_name(dtype))


def relu(x: Array) -> Array:
    """max(x, 0)"""
    return call_one("relu", x)


def silu(x: Array) -> Array:
    """x / (1 + exp(-x))"""
    return call_one("silu", x)


def gelu(x: Array, *, tanh_approximation: bool = False) -> Array:
    """x times the normal distribution function of x, or the tanh approximation of that."""
    return call_one("gelu", x, tanh_approximation=tanh_approximation)


def add(a: Array, b: Array) -> Array:
    """a + b, of the same shape and dtype."""
    return call_one("add", a, b)


def mul(a: Array, b: Array) -> Array:
    """a * b, of the same shape and dtype."""
    return call_one("mul", a, b)


def softmax(x: Array, dim: int = -1) -> Array:
    """exp(x) / sum(exp(x)) along `dim`."""
    return call_one("softmax", x, dim=dim)


def rms_norm(x: Array, weight: Array, eps: float = 1e-5) -> Array:
    """x / sqrt(mean(x * x) + eps) * weight, along the last dimension."""
    return call_one("rms_norm", x, weight, eps=eps)


def layer_norm(x: Array, weight: Array, bias: Array | None = None, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last dimension."""
    return call_one("layer_norm", x, weight, bias, eps=eps)


def matmul(a: Array, b: Array) -> Array:
    """The dot product of two vectors, or the product of two matrices."""
    return call_one("matmul", a, b)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x @ weight.T + bias. The weight may have another floating-point dtype than x."""
    return product("floats", x, bias, weight)


def transpose(x: Array) -> Array:
    """A contiguous copy of x.T."""
    return call_one("transpose", x)


def embedding(table: Array, ids: Array, dtype: object = "float32") -> Array:
    """table[ids], in `dtype`."""
    return call_one("embedding", table, ids, dtype=dtype_name(dtype))


def scatter_reduce(x: Array, index: Array, values: Array, reduction: str = "sum") -> Array:
    """A copy of x, with each row i of `values` combined into row index[i].

    `reduction` is `sum`, `min` or `max`, or for integers `and`, `or` or `xor`. The last bits of a
    float sum can differ from run to run.
    """
    return call_one("scatter_reduce", x, index, values, reduction=reduction)


def rope_table(positions: Array, frequencies: Array) -> Array:
    """The cosines and sines for `rope`, from int32 positions and float32 frequencies."""
    return call_one("rope_table", positions, frequencies)


def rope(x: Array, table: Array) -> Array:
    """Rotary position embedding of x[tokens, heads * head_size]."""
    return call_one("rope", x, table)


def attention(
    q: Array,
    k: Array,
    v: Array,
    key_cache: Array,
    value_cache: Array,
    start: int = 0,
    *,
    scale: float | None = None,
    window: int = 0,
) -> Array:
    """Causal grouped-query attention. Writes k and v into the caches, from position `start` on.

    q is [tokens, heads * d], and k and v are [tokens, kv_heads * d]. The caches are
    [pages, kv_heads, d, 32] and [pages, kv_heads, 32, d].
    """
    import numpy as np

    tokens, pages = ((*shape_of(array), 0)[0] for array in (q, key_cache))
    if not 0 <= start <= pages * _PAGE - tokens:
        raise InvalidArgument(
            f"attention: start is {start}, but {tokens} tokens from there do not fit a cache of "
            f"{pages * _PAGE}"
        )
    positions = np.arange(start, start + tokens, dtype=np.int32)
    places = positions, np.zeros_like(positions), np.arange(pages, dtype=np.int32)[None]
    result = call_one(
        "paged_attention", q, k, v, key_cache, value_cache, *places, scale=scale, window=window
    )
    mark_changed(key_cache, value_cache)
    return result
