"""Faults that similar libraries have had. Those of optimizers are in test_optimizers.py; threads,
`fork`, reads past the end and each instruction set are in the C++ tests."""

import dataclasses

import numpy as np
import pytest

import anybit

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_zeros_come_back_exactly():
    x = normal(10000)
    x[:256] = 0
    rows = normal(3, 50) * np.float32([[1], [0], [1]])
    for back, zeros in [
        (anybit.dequantize_blockwise(anybit.quantize_blockwise(x, blocksize=256)), slice(256)),
        (anybit.dequantize_4bit(anybit.quantize_4bit(x, "nf4", 256)), slice(256)),
        (
            anybit.dequantize_4bit(anybit.quantize_4bit(x, "fp4", 256, double_quant=True)),
            slice(256),
        ),
        (anybit.int8_vectorwise_dequant(anybit.int8_vectorwise_quant(rows)), 1),
    ]:
        assert not back[zeros].any()
        assert np.isfinite(back).all()


def test_tiny_values_take_their_nearest_code():
    x = np.float32([1, 1e-6, 0, -1e-5])
    code = anybit.dynamic_codebook()
    back = anybit.dequantize_blockwise(anybit.quantize_blockwise(x))
    assert back.tolist() == code[np.abs(x[:, None] - code).argmin(1)].tolist()
    assert back[2] == 0


def test_every_second_row_is_like_its_copy():
    x = normal(20, 64)[::2]
    for view in (x, x[::-1, ::-1]):
        assert np.array_equal(
            anybit.quantize_4bit(view).packed, anybit.quantize_4bit(view.copy()).packed
        )
        assert np.array_equal(
            anybit.quantize_blockwise(view).codes, anybit.quantize_blockwise(view.copy()).codes
        )


@pytest.mark.parametrize("shape", [(4096,), (4095,), (65,), (3, 33), (5, 100), (), (0, 3)])
def test_a_round_trip_keeps_shape_and_values(shape):
    x = np.asarray(RANDOM.choice(np.float32([-2, 0, 2]), shape))
    back = anybit.dequantize_4bit(anybit.quantize_4bit(x))
    assert back.shape == shape
    assert np.array_equal(back, x)


@pytest.mark.parametrize("blocksize", [0, -64, 100, 2**64, 64.5])
@pytest.mark.parametrize("quantize", [anybit.quantize_4bit, anybit.quantize_blockwise])
def test_a_bad_block_size_is_named(quantize, blocksize):
    with pytest.raises(anybit.InvalidArgument, match=f"blocksize is {blocksize}"):
        quantize(normal(256), blocksize=blocksize)


def test_an_absmax_that_is_too_short_is_named():
    for q, read in [
        (anybit.quantize_4bit(normal(4, 64)), anybit.dequantize_4bit),
        (anybit.quantize_4bit(normal(4, 64)), lambda q: anybit.matmul_4bit(normal(64), q)),
        (anybit.quantize_blockwise(normal(256), blocksize=64), anybit.dequantize_blockwise),
        (anybit.int8_vectorwise_quant(normal(4, 64)), anybit.int8_vectorwise_dequant),
    ]:
        with pytest.raises(anybit.InvalidArgument, match=r"absmax is f32\[3\]"):
            read(dataclasses.replace(q, absmax=q.absmax[:3]))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_no_integer_route_hides_a_nan_or_an_infinity(poison):
    q4, q8 = anybit.quantize_4bit(normal(64, 64)), anybit.int8_vectorwise_quant(normal(64, 64))
    clean = normal(3, 64)
    clean[2, 5] = 7  # Column 5 is an outlier with or without the poison.
    dirty = clean.copy()
    clean[1, 5], dirty[1, 5] = 0, poison
    for product in [
        lambda x: anybit.matmul_4bit(x, q4, precision="fast"),
        lambda x: anybit.matmul_4bit(x, q4),
        lambda x: anybit.matmul_4bit_backward(x, q4),
        lambda x: anybit.matmul_8bit(x, q8, precision="fast"),
        lambda x: anybit.int8_scaled_matmul(anybit.int8_vectorwise_quant(x), q8),
        lambda x: anybit.int8_mixed_matmul(x, anybit.int8_vectorwise_quant(x, 6.0), q8),
        lambda x: anybit.dequantize_4bit(anybit.quantize_4bit(x)),
        lambda x: anybit.dequantize_blockwise(anybit.quantize_blockwise(x, blocksize=64)),
    ]:
        assert not np.isfinite(product(dirty)[1]).any()
        assert np.array_equal(product(dirty)[::2], product(clean)[::2])


def test_int8_matmul_of_extreme_codes_is_exact():
    a = np.repeat(np.int8([[127], [-127], [-128]]), 70001, axis=1)
    assert np.array_equal(anybit.int8_matmul(a, a), a.astype(np.int64) @ a.T.astype(np.int64))


@pytest.mark.slow
def test_the_tail_past_two_to_the_31_is_right():
    x = np.zeros(2**31 + 65536, np.float16)
    tail = x[-65536:]
    tail[:] = normal(65536)
    for quantize, dequantize in [
        (anybit.quantize_4bit, anybit.dequantize_4bit),
        (anybit.quantize_blockwise, anybit.dequantize_blockwise),
        (
            lambda x: anybit.int8_vectorwise_quant(x.reshape(-1, 4096)),
            lambda q: anybit.int8_vectorwise_dequant(q, "f16").ravel(),
        ),
        (
            lambda x: anybit.quantize_4bit(x.reshape(-1, 4096)),
            lambda q: anybit.matmul_4bit(tail[:4096], q),
        ),
    ]:
        expected = dequantize(quantize(tail))
        assert expected.any()
        assert np.array_equal(dequantize(quantize(x))[-expected.size :], expected)

    results = []
    for grad in (tail, x):
        param = np.zeros(grad.size, np.float16)
        anybit.optimizer_step(grad, param, anybit.make_optimizer_state("adam", param, 8), lr=0.5)
        results.append(param[-65536:].copy())
    assert results[0].any()
    assert np.array_equal(*results)


def test_a_weight_without_its_outliers_is_refused():
    x = np.array([[1, 2, 9], [1, 1, 1]], np.float32)
    lacking = anybit.int8_vectorwise_quant(x, 6.0)
    for product in (
        lambda weight: anybit.matmul_8bit(x, weight),
        lambda weight: anybit.matmul_8bit_backward(x[:, :2], weight),
        lambda weight: anybit.int8_scaled_matmul(lacking, weight),
        lambda weight: anybit.int8_mixed_matmul(x, lacking, weight),
    ):
        product(anybit.int8_vectorwise_quant(x, 10.0))
        with pytest.raises(anybit.InvalidArgument, match="lacks its outlier columns"):
            product(lacking)
