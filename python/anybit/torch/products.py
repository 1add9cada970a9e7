"""Products with weights that are not trained, forward and backward."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from anybit.bnb import kernels
from anybit.ops.torch_calls import is_plain, product, product_op

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def without_autocast(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not torch.is_autocast_enabled("cpu"):
            return function(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return call


def is_last_derivative(grad: Tensor) -> bool:
    """Whether nobody will differentiate or batch this backward pass, so that kernels can run it."""
    return not torch.is_grad_enabled() and is_plain(grad)


@dataclass(slots=True)
class Frozen:
    """A matrix W: floats, or with a `state`, the 4-bit codes of bitsandbytes."""

    weight: Tensor
    precision: str
    #: What the program asked to compute in.
    dtype: torch.dtype
    state: Any = None

    def times(self, x: Tensor, bias: Tensor | None = None, *, backward: bool = False) -> Tensor:
        """x · Wᵀ + bias, or x · W, in float32."""
        weight, state = self.weight, self.state
        # Without instructions for it, bf16 would only lose bits.
        in_bf16 = kernels.NATIVE_BF16 and self.dtype is torch.bfloat16
        if self.precision == "exact" and in_bf16 and state is not None:
            return kernels.layer_4bit(x.bfloat16(), weight, state, bias, backward=backward).float()
        if self.precision == "exact" and in_bf16 and weight.dtype is torch.bfloat16:
            return (x.bfloat16() @ (weight if backward else weight.T)).float()

        shape, stored, kind, nested, group = weight.shape, [weight], "floats", False, 0
        if state is not None:
            shape, kind, nested, group = (
                state.shape,
                state.quant_type,
                state.nested,
                state.blocksize,
            )
            stored = [kernels.bytes_of(weight, shape), *kernels.scales_of(state)]
        operation = product_op(
            kind,
            bool(nested),
            group=group,
            shape=tuple(shape),
            precision=self.precision,
            backward=backward,
            rounds_floats=True,
        )
        return product(operation, shape[backward], x.float(), bias, *stored)

    def expanded(self) -> Tensor:
        """4-bit weights in float32."""
        from bitsandbytes.functional import dequantize_4bit

        weight: Tensor = dequantize_4bit(self.weight.data, self.state)
        return weight.float()
