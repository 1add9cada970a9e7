"""Seeded properties over shapes, strides and dtypes, against PyTorch in float64."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import anybit
from tensors import FLOATS, assert_rounds_to, randn

dtypes = st.sampled_from(FLOATS)
blocksizes = st.sampled_from([32, 64, 128, 256, 512, 1024, 2048, 4096])
quant_types = st.sampled_from(["nf4", "fp4"])
shapes = st.lists(st.integers(1, 40), min_size=1, max_size=3)
sizes = st.one_of(st.integers(1, 70), st.sampled_from([64, 128, 192]))
codebooks = st.sampled_from(
    [
        anybit.dynamic_codebook(),
        anybit.dynamic_codebook(False),
        anybit.linear_codebook(),
        anybit.fp8_codebook(),
        randn(256).numpy() / 2,
    ]
)


@st.composite
def tensors(draw, shape=None, dtype=None):
    """Contiguous, every second element, at an offset, transposed or broadcast."""
    shape = draw(shapes) if shape is None else shape
    dtype = dtype or draw(dtypes)
    seed = draw(st.integers(0, 99))
    layout = draw(st.sampled_from(["dense", "spaced", "offset", "transposed", "broadcast"]))
    if layout == "spaced":
        return randn(*(2 * n for n in shape), dtype=dtype, seed=seed)[
            (slice(None, None, 2),) * len(shape)
        ]
    if layout == "offset":
        return randn(math.prod(shape) + 1, dtype=dtype, seed=seed)[1:].view(shape)
    if layout == "transposed":
        return randn(*shape[::-1], dtype=dtype, seed=seed).permute(*reversed(range(len(shape))))
    return randn(*shape[layout == "broadcast" :], dtype=dtype, seed=seed).expand(shape)


def per_element(absmax, blocksize, x):
    return absmax.repeat_interleave(blocksize)[: x.numel()].view(x.shape).double()


@given(tensors(), quant_types, blocksizes, st.booleans())
def test_4bit_round_trip_is_within_half_the_widest_gap(x, quant_type, blocksize, double_quant):
    absmax = per_element(
        anybit.quantize_4bit(x.contiguous(), quant_type, blocksize).absmax, blocksize, x
    )
    back = anybit.dequantize_4bit(
        anybit.quantize_4bit(x, quant_type, blocksize, double_quant=double_quant)
    )
    assert (back.shape, back.dtype) == (x.shape, x.dtype)
    bound = ({"nf4": 0.15191, "fp4": 0.16667}[quant_type] + torch.finfo(x.dtype).eps) * absmax
    assert ((back.double() - x).abs() <= bound + double_quant * 0.01 * absmax.max()).all()


@given(tensors(), codebooks, blocksizes)
def test_blockwise_takes_the_nearest_code(x, code, blocksize):
    q = anybit.quantize_blockwise(x, code, blocksize)
    absmax = per_element(q.absmax, blocksize, x)
    distances = ((x / absmax).float().double()[..., None] - q.code).abs()
    assert torch.equal(distances.gather(-1, q.codes.long()[..., None])[..., 0], distances.amin(-1))
    assert_rounds_to(anybit.dequantize_blockwise(q), q.code[q.codes.long()] * absmax)


@given(tensors())
def test_int8_round_trip_is_within_half_a_step(x):
    back = anybit.int8_vectorwise_dequant(anybit.int8_vectorwise_quant(x))
    assert ((back - x).abs() <= x.double().abs().amax(-1, keepdim=True) * (0.5 / 127 + 1e-6)).all()


@given(st.data(), dtypes, st.integers(1, 9), sizes, sizes)
def test_products(data, dtype, m, n, k):
    x, weight, bias, grad = (
        data.draw(tensors(shape, dtype)) for shape in [(m, k), (n, k), (n,), (m, n)]
    )

    def check(got, a, b, offset=0, error=2**-21):
        expected = a.double() @ b.double() + offset
        bound = error * (a.double().abs() @ b.double().abs() + expected.abs())
        assert (
            (got - expected).abs() <= bound + torch.finfo(dtype).eps * expected.abs() + 1e-7
        ).all()

    check(anybit.linear(x, weight, bias), x, weight.T, bias)
    check(anybit.matmul(grad, weight), grad, weight)
    q = anybit.quantize_4bit(
        weight.float(),
        data.draw(quant_types),
        data.draw(blocksizes),
        double_quant=data.draw(st.booleans()),
    )
    error = 2**-9 if (m, dtype) == (1, torch.bfloat16) else 2**-21  # As docs/ops.md says.
    check(anybit.matmul_4bit(x, q, bias), x, anybit.dequantize_4bit(q).T, bias, error)
    check(anybit.matmul_4bit_backward(grad, q), grad, anybit.dequantize_4bit(q))
    a, b = anybit.int8_vectorwise_quant(x).codes, anybit.int8_vectorwise_quant(weight).codes
    assert torch.equal(anybit.int8_matmul(a, b.T.contiguous().T).long(), a.long() @ b.long().T)


@given(st.data(), tensors())
def test_basic_ops(data, x):
    y, weight = data.draw(tensors(x.shape, x.dtype)), data.draw(tensors(x.shape[-1:], x.dtype))
    dim = data.draw(st.integers(-x.dim(), x.dim() - 1))
    assert torch.equal(anybit.identity(x), x)
    assert torch.equal(anybit.relu(x), x.relu())
    assert torch.equal(anybit.add(x, y), x + y)
    assert torch.equal(anybit.mul(x, y), x * y)
    assert torch.equal(anybit.cast(x, torch.bfloat16), x.bfloat16())
    assert_rounds_to(anybit.silu(x), functional.silu(x.double()))
    assert_rounds_to(anybit.softmax(x, dim), x.double().softmax(dim))
    assert_rounds_to(
        anybit.rms_norm(x, weight),
        functional.rms_norm(x.double(), weight.shape, weight.double(), 1e-5),
    )


@given(st.integers(1, 70), st.integers(1, 3), st.integers(1, 3), st.integers(1, 40))
def test_attention(tokens, kv_heads, group, d):
    q, k, v = (
        randn(tokens, heads, d, seed=i)
        for i, heads in enumerate([kv_heads * group, kv_heads, kv_heads])
    )
    caches = torch.zeros(3, kv_heads, d, 32), torch.zeros(3, kv_heads, 32, d)
    got = anybit.attention(q.flatten(1), k.flatten(1), v.flatten(1), *caches)
    expected = functional.scaled_dot_product_attention(
        *(t.double().transpose(0, 1) for t in (q, k, v)), is_causal=True, enable_gqa=True
    )
    assert_rounds_to(got, expected.transpose(0, 1).flatten(1), 2)
