"""Fast bfloat16 and float16 Linear layers on CPUs that lack such instructions."""

from typing import Any

import torch
from torch import Tensor, nn

from anybit.ops.torch_calls import autocast, is_plain, op, product, product_op


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not is_plain(a):  # A second derivative, or a traced backward.
        return a @ b
    return product(op("matmul"), b.shape[1], a, b)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.x_shape = x.shape
        return product(product_op("floats", shape=weight.shape), len(weight), x, bias, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            None if weight is None else _matmul(rows, weight).view(ctx.x_shape),
            None if x is None else _matmul(rows.T, x.reshape(-1, x.shape[-1])),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


class Linear(nn.Linear):
    """Computes in 16-bit dtypes on the CPU with anybit, and otherwise as `torch.nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002 - the name in torch.nn.Linear.
        if is_plain(input) and is_plain(self.weight) and input.numel() and self.weight.numel():
            x, weight = autocast(input), autocast(self.weight)
            if x.dtype == weight.dtype != torch.float32:
                result: Tensor = _LinearFunction.apply(x, weight, self.bias)
                return result
        return super().forward(input)
