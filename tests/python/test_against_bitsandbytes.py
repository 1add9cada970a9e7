"""The quantization ops, with the installed bitsandbytes as a live oracle."""

import pytest
import torch
from bitsandbytes import functional as bnb
from bitsandbytes import matmul_4bit

import anybit
from tensors import assert_rounds_to, every_float, randn

OPS = torch.ops.bitsandbytes
both_types = pytest.mark.parametrize("quant_type", ["nf4", "fp4"])


def ours_from(packed, state):
    nested = (state.state2.absmax, state.state2.code, state.offset) if state.nested else ()
    return anybit.Quantized4Bit(
        packed,
        state.absmax,
        tuple(state.shape),
        state.dtype,
        state.quant_type,
        state.blocksize,
        *nested,
    )


def theirs_from(q):
    nested = {}
    if q.nested_code is not None:
        state2 = bnb.QuantState(
            q.nested_absmax, code=q.nested_code, blocksize=256, dtype=torch.float32
        )
        nested = {"offset": q.nested_offset, "state2": state2}
    code = bnb.get_4bit_type(q.quant_type, device="cpu")
    return q.packed[:, None], bnb.QuantState(
        q.absmax, torch.Size(q.shape), code, q.blocksize, q.quant_type, q.dtype, **nested
    )


def unpack(packed):
    return torch.stack([packed.flatten() >> 4, packed.flatten() & 15], 1).flatten().long()


@both_types
@every_float
@pytest.mark.parametrize("blocksize", [32, 64, 128, 256, 512, 1024, 2048, 4096])
def test_4bit_bytes_are_the_same_but_for_ties(quant_type, dtype, blocksize):
    for x in (randn(96, 256, dtype=dtype), randn(7, 1001, dtype=dtype)):
        packed, state = bnb.quantize_4bit(x, blocksize=blocksize, quant_type=quant_type)
        ours = anybit.quantize_4bit(x, quant_type, blocksize)
        assert torch.equal(ours.absmax, state.absmax)
        if x.numel() % blocksize == 0:
            assert torch.equal(ours.packed, packed.flatten())
        # In a last, partial block bitsandbytes divides where it otherwise multiplies.
        where = (unpack(ours.packed) != unpack(packed)).nonzero().flatten()
        scaled = x.flatten()[where].double() / state.absmax[where // blocksize]
        midpoints = (state.code[unpack(ours.packed)[where]] + state.code[unpack(packed)[where]]) / 2
        assert torch.allclose(scaled.float(), midpoints, rtol=2e-7, atol=0)


@both_types
@every_float
@pytest.mark.parametrize("nested", [False, True])
def test_each_side_reads_and_multiplies_what_the_other_wrote(quant_type, dtype, nested):
    weight = randn(150, 320, dtype=dtype)
    theirs = bnb.quantize_4bit(weight, quant_type=quant_type, compress_statistics=nested)
    ours = anybit.quantize_4bit(weight, quant_type, double_quant=nested)
    assert_rounds_to(anybit.dequantize_4bit(ours_from(*theirs)), bnb.dequantize_4bit(*theirs))
    assert_rounds_to(bnb.dequantize_4bit(*theirs_from(ours)), anybit.dequantize_4bit(ours))
    if nested:
        assert ours.nested_offset == pytest.approx(theirs[1].offset.item(), rel=1e-6)
        assert torch.equal(ours.nested_code, theirs[1].state2.code)
        assert (ours.absmax.int() - theirs[1].absmax.int()).float().abs().median() == 0

    bias = randn(150, dtype=dtype)
    for rows in (1, 9):
        x = randn(2, rows, 320, dtype=dtype, seed=1).requires_grad_()
        expected = matmul_4bit(x, *theirs, bias=bias)
        assert_rounds_to(anybit.matmul_4bit(x, ours_from(*theirs), bias), expected, 2)
        grad = randn(*expected.shape, dtype=dtype, seed=2)
        expected.backward(grad)
        assert_rounds_to(anybit.matmul_4bit_backward(grad, ours_from(*theirs)), x.grad, 2)


@pytest.mark.parametrize("signed", [True, False])
def test_codebooks_are_the_same(signed):
    def same(ours, theirs, tolerance=0):
        assert torch.allclose(torch.from_numpy(ours), theirs.sort().values, rtol=0, atol=tolerance)

    # torch.linspace rounds differently from one instruction set to the next.
    for exponent_bits, bits in [(7, 8), (3, 4), (4, 8) if signed else (1, 2)]:
        same(
            anybit.dynamic_codebook(signed, exponent_bits, bits),
            bnb.create_dynamic_map(signed, exponent_bits, bits),
            1.2e-7,
        )
    for bits, add_zero in [(8, True), (8, False), (3, True)]:
        same(
            anybit.linear_codebook(signed, bits, add_zero),
            bnb.create_linear_map(signed, bits, add_zero),
            1.2e-7,
        )
    for e, p in [(5, 2), (4, 3), (2, 1)]:
        same(anybit.fp8_codebook(signed, e, p), bnb.create_fp8_map(signed, e, p, e + p + signed))


@every_float
def test_blockwise_8bit_reads_theirs_and_is_never_further_off(dtype):
    x = randn(5, 3001, dtype=dtype)
    codes, state = bnb.quantize_blockwise(x, blocksize=256)
    theirs = anybit.QuantizedBlockwise(codes, state.absmax, state.code, 256, dtype)
    assert_rounds_to(anybit.dequantize_blockwise(theirs), bnb.dequantize_blockwise(codes, state))
    ours = anybit.quantize_blockwise(x, state.code, 256)
    assert torch.equal(ours.absmax, state.absmax)

    def error(q):
        return (OPS.dequantize_blockwise(q.codes, q.absmax, q.code, 256, torch.float32) - x).abs()

    assert (error(ours) <= error(theirs) + 1e-6).all()


@every_float
@pytest.mark.parametrize("threshold", [0.0, 3.0])
def test_llm_int8(dtype, threshold):
    x, bias = randn(33, 300, dtype=dtype), randn(70, dtype=dtype)
    a = anybit.int8_vectorwise_quant(x, threshold)
    b = anybit.int8_vectorwise_quant(randn(70, 300, dtype=dtype, seed=1))
    codes, absmax, columns = OPS.int8_vectorwise_quant(x, threshold)
    assert torch.equal(a.absmax, absmax)
    assert a.outlier_columns.tolist() == ([] if columns is None else columns.tolist())
    assert bool(len(a.outlier_columns)) == bool(threshold)
    ties = (x.double() * 127 / absmax[:, None] % 1 - 0.5).abs() < 1e-4
    assert torch.equal(a.codes[~ties], codes[~ties])

    assert_rounds_to(
        anybit.int8_vectorwise_dequant(a), OPS.int8_vectorwise_dequant(a.codes, a.absmax)
    )
    products = anybit.int8_matmul(a.codes, b.codes)
    assert torch.equal(products, OPS.int8_linear_matmul(a.codes, b.codes))
    # bitsandbytes' constant for 1 / 127² lacks a zero.
    mended = a.absmax / (6.200124e-05 * 127**2)
    expected = OPS.int8_mm_dequant(products, mended, b.absmax, dtype, bias)
    assert_rounds_to(anybit.int8_mm_dequant(products, a.absmax, b.absmax, bias, dtype), expected)
    assert_rounds_to(anybit.int8_scaled_matmul(a, b, bias, dtype), expected)
    expected, _ = OPS.int8_mixed_scaled_mm(x, a.codes, b.codes, mended, b.absmax, columns, bias)
    assert_rounds_to(anybit.int8_mixed_matmul(x, a, b, bias), expected, 2)

    weight = b.codes.double() * b.absmax[:, None] / 127
    assert_rounds_to(anybit.matmul_8bit(x, b, bias), x.double() @ weight.T + bias)
    assert_rounds_to(anybit.matmul_8bit_backward(expected, b), expected.double() @ weight)


def test_double_quant_is_vectorwise_quant_of_the_transpose():
    """bitsandbytes has this op only for CUDA."""
    x = randn(40, 150)
    rows, codes, absmax = anybit.int8_double_quant(x, 3.0)
    assert torch.equal(rows.codes, OPS.int8_vectorwise_quant(x, 3.0)[0])
    expected = OPS.int8_vectorwise_quant(x.masked_fill(x.abs() >= 3, 0).T.contiguous())
    assert torch.equal(codes.T, expected[0])
    assert torch.equal(absmax, expected[1])


@pytest.mark.parametrize("outlier", [0, 30, 1e3, 1e6])
def test_a_single_bf16_row_is_more_accurate_than_in_bitsandbytes(outlier):
    """The outliers meet zero weights, so all that matters is the small values beside them."""
    weight, x = randn(300, 512), randn(1, 512, dtype=torch.bfloat16, seed=1)
    weight[:, ::64], x[:, ::64] = 0, outlier
    theirs = bnb.quantize_4bit(weight, quant_type="nf4")
    exact = x.double() @ bnb.dequantize_4bit(*theirs).double().T
    ours = anybit.matmul_4bit(x, ours_from(*theirs))
    in_bf16 = x @ bnb.dequantize_4bit(*theirs).bfloat16().T
    assert (ours - exact).norm() < (in_bf16 - exact).norm()
