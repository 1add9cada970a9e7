"""The products that bitsandbytes has no op for, as ops of our own that `torch.compile` can keep."""

import torch
from torch import Tensor

from anybit.bnb.kernels import product_4bit
from anybit.ops import torch_calls


@torch.library.custom_op("anybit::grad_4bit", mutates_args=(), device_types="cpu")
def grad_4bit(
    grad: Tensor,
    packed: Tensor,
    shape: list[int],
    blocksize: int,
    quant_type: str,
    scales: list[Tensor],
) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return product_4bit(grad, packed, shape, blocksize, quant_type, scales, backward=True)


@grad_4bit.register_fake
def _(grad: Tensor, packed: Tensor, shape: list[int], *_: object) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], shape[1]))


@torch.library.custom_op("anybit::grad_8bit", mutates_args=(), device_types="cpu")
def grad_8bit(grad: Tensor, codes: Tensor, absmax: Tensor) -> Tensor:
    return torch_calls.product_8bit(grad, None, codes, absmax, backward=True)


@grad_8bit.register_fake
def _(grad: Tensor, codes: Tensor, absmax: Tensor) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], codes.shape[1]))


@torch.library.custom_op("anybit::product_8bit", mutates_args=(), device_types="cpu")
def product_8bit(x: Tensor, bias: Tensor | None, codes: Tensor, absmax: Tensor) -> Tensor:
    return torch_calls.product_8bit(x, bias, codes, absmax)


@product_8bit.register_fake
def _(x: Tensor, bias: Tensor | None, codes: Tensor, absmax: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))
