"""Seeded tensors, and what "equal up to rounding" means."""

import pytest
import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_rounds_to(got, expected, roundings=1):
    """`got` is off by no more than a few roundings to its dtype, at the result's scale."""
    assert got.shape == expected.shape
    error = (got.double() - expected.double()).abs().max()
    unit = max(torch.finfo(got.dtype).eps, 4 * torch.finfo(torch.float32).eps)
    assert error <= roundings * unit * expected.double().abs().max()
