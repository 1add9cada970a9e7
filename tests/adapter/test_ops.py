"""Each op reaches anybit, and gives what bitsandbytes gives in a process without the adapter."""

import os
import subprocess
import sys

import bitsandbytes as bnb
import pytest
import torch

from anybit.bnb import status
from anybit.bnb.schemas import SCHEMAS
from tensors import randn

OPS = torch.ops.bitsandbytes


def calls():
    """For each op: its arguments, and the op of anybit that is to serve it."""

    def codes(dtype, least, most, *shape):
        return torch.randint(
            least, most, shape, generator=torch.Generator().manual_seed(0), dtype=dtype
        )

    def scales(count):
        return randn(count).abs() + 0.5

    x, code, nf4 = (
        randn(4, 128),
        bnb.functional.create_linear_map(),
        bnb.functional.get_4bit_type("nf4", "cpu"),
    )
    packed, a, b = (
        codes(torch.uint8, 0, 256, 256, 1),
        codes(torch.int8, -127, 128, 4, 128),
        codes(torch.int8, -127, 128, 6, 128),
    )
    blockwise = (packed, scales(4), code, 64, torch.float32)
    four_bit = (packed, scales(8), 64, "fp4", (4, 128), torch.float32)
    gemv = (x[:1], packed, (4, 128), scales(8), nf4, 64)
    betas = (0.9, 0.999, 0.0, 0.0, 1e-8)
    state = (codes(torch.uint8, 130, 256, 512), codes(torch.uint8, 130, 256, 512))
    return {
        "quantize_blockwise": ("quantize_blockwise", x, code, 64),
        "dequantize_blockwise": ("dequantize_blockwise", *blockwise),
        "dequantize_blockwise.out": ("dequantize_blockwise", *blockwise, torch.empty(256, 1)),
        "quantize_4bit": ("quantize_4bit", x, 64, "nf4", torch.uint8),
        "dequantize_4bit": ("dequantize_4bit", *four_bit),
        "dequantize_4bit.out": ("dequantize_4bit", *four_bit, torch.empty(128, 4).T),
        "gemv_4bit": ("dequantize_4bit", *gemv),
        "gemv_4bit.out": ("dequantize_4bit", *gemv, torch.empty(1, 4)),
        "gemm_4bit": (
            "quantized_matmul",
            x,
            packed,
            (4, 128),
            scales(1),
            64,
            "nf4",
            randn(4),
            packed[:8, 0],
            code,
            torch.tensor(2.0),
        ),
        "int8_vectorwise_quant": ("int8_vectorwise_quant", x, 2.5),
        "int8_double_quant": ("int8_double_quant", x, 2.5),
        "int8_vectorwise_dequant": ("int8_vectorwise_dequant", a, scales(4)),
        "int8_linear_matmul": ("int8_matmul", a, b),
        "int8_linear_matmul.out": ("int8_matmul", a, b, torch.empty(4, 6, dtype=torch.int32)),
        "int8_mm_dequant": (
            "int8_mm_dequant",
            a.int() * 99,
            scales(4),
            scales(128),
            torch.float32,
            randn(128),
        ),
        "int8_scaled_mm": (
            "int8_scaled_matmul",
            a,
            b,
            scales(4),
            scales(6),
            randn(6),
            torch.float32,
        ),
        "int8_mixed_scaled_mm": (
            "int8_mixed_matmul",
            x,
            a,
            b,
            scales(4),
            scales(6),
            torch.tensor([3, 77]),
            randn(6),
        ),
        "optimizer_update_32bit": (
            "optimizer_step",
            "adam",
            x,
            x + 1,
            x / 2,
            x * x,
            None,
            0,
            0,
            *betas,
            0.1,
            3,
            0.1,
            1.0,
        ),
        "optimizer_update_8bit_blockwise": (
            "optimizer_step",
            "adam",
            x.flatten(),
            randn(512, seed=1),
            *state,
            *betas,
            3,
            0.1,
            code,
            code.clone(),
            scales(2),
            scales(2),
            0.1,
            1.0,
        ),
    }


def run(name):
    """The results, and then the arguments, which it may have changed."""
    packet, _, overload = name.partition(".")
    _, *args = calls()[name]
    results = getattr(getattr(OPS, packet), overload or "default")(*args)
    results = results if isinstance(results, tuple) else (results,)
    return [value for value in (*results, *args) if isinstance(value, torch.Tensor)]


def save_stock_results(path):
    results = {}
    for name in SCHEMAS:
        if name == "gemv_4bit" and bnb.functional.has_avx512bf16():
            # There, its kernel takes only repacked weights, and aborts on others.
            _, x, packed, shape, absmax, code, blocksize = calls()[name]
            weight = OPS.dequantize_4bit(packed, absmax, blocksize, "nf4", shape, x.dtype)
            results[name] = [x @ weight.T, x, packed, absmax, code]
        elif hasattr(OPS, name.partition(".")[0]):
            try:
                results[name] = run(name)
            except NotImplementedError:  # bitsandbytes has no CPU kernel for it.
                results[name] = None
    torch.save(results, path)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    path = tmp_path_factory.mktemp("stock") / "results.pt"
    script = (
        f"import sys; sys.path = {sys.path}; import test_ops; test_ops.save_stock_results('{path}')"
    )
    environment = os.environ | {"ANYBIT_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    return torch.load(path)


def test_every_op_of_bitsandbytes_is_served():
    defined = {
        name.removeprefix("bitsandbytes::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("bitsandbytes::")
    }
    assert set(status.ops) == defined
    assert not status.declined


@pytest.mark.parametrize("name", status.ops)
def test_reaches_anybit_and_agrees_with_stock(name, stock, reached):
    got = run(name)
    assert reached == [calls()[name][0]]
    expected = stock[name]
    if expected is None and name.endswith(".out"):
        got, expected = got[-1:], stock[name.removesuffix(".out")][:1]
    elif expected is None and name == "int8_double_quant":
        got, expected = got[::2], stock["int8_vectorwise_quant"][:3]
    elif expected is None:  # 0.49 has no 8-bit optimizer on the CPU.
        assert not torch.equal(got[1], calls()[name][3])
        return
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        # Its 8-bit codes are not always the nearest, and with AVX512-BF16 its gemv is in bfloat16.
        slack = (
            int("blockwise" in name)
            if ours.dtype == torch.uint8
            else 1e-4 * theirs.abs().max().item()
        )
        slack *= 200 if name.startswith("gemv") and bnb.functional.has_avx512bf16() else 1
        assert (ours.double() - theirs.double()).abs().max() <= slack


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32])
def test_a_wide_storage_dtype_is_padded_with_zeros(storage):
    x = randn(3, 7).sign()  # NF4 holds these exactly, as codes 0 and 15. They fill 11 bytes.
    packed, absmax = OPS.quantize_4bit(x, 64, "nf4", storage)
    assert (packed.dtype, packed.shape) == (storage, (12 // storage.itemsize, 1))
    assert packed.flatten().view(torch.uint8)[11] == 0
    assert torch.equal(OPS.dequantize_4bit(packed, absmax, 64, "nf4", x.shape, x.dtype), x)
    rows = randn(2, 7)
    layer = bnb.nn.Linear4bit(7, 3, bias=False, compress_statistics=False, quant_storage=storage)
    layer.weight.data = x
    torch.testing.assert_close(layer.to("cpu")(rows), rows @ x.T)
    with pytest.raises(ValueError, match="packed"):
        OPS.dequantize_4bit(packed, absmax, 64, "nf4", (16,), x.dtype)


def test_float64_is_left_to_bitsandbytes(reached):
    _, absmax = OPS.quantize_blockwise(
        torch.full((64,), 3.0, dtype=torch.float64), bnb.functional.create_dynamic_map(), 64
    )
    assert absmax.tolist() == [3]
    assert not reached


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="blocksize is 0"):
        OPS.quantize_4bit(randn(64), 0, "nf4", torch.uint8)
    with pytest.raises(ValueError, match="absmax"):
        OPS.dequantize_4bit(
            torch.zeros(64, 1, dtype=torch.uint8), randn(1), 64, "nf4", (128,), torch.float32
        )


def test_other_devices_are_left_alone(reached):
    packed, _ = OPS.quantize_4bit(torch.empty(128, device="meta"), 64, "nf4", torch.uint8)
    assert packed.is_meta
    assert not reached
