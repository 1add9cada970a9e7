"""The kernels of the optimizers' ops, and taking the steps of many small tensors in one call."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from anybit import _core
from anybit.ops.torch_calls import FLOATS, empty, op, run, run_each

#: A tensor with more elements keeps all threads busy by itself.
_SMALL = 1 << 18
_Step = tuple[_core.Op, Sequence[Tensor | None]]
#: The steps that have been put off, by where their parameter's memory is.
_waiting: ContextVar[dict[int, _Step] | None] = ContextVar("waiting", default=None)


def _catch_up(waiting: dict[int, _Step]) -> None:
    steps = list(waiting.values())
    waiting.clear()
    if steps:
        run_each(steps)


def in_one_call(step: Callable[..., Any], trusted: Callable[[Any], bool]) -> Callable[..., Any]:
    """An optimizer's `step`. It is `trusted` if it reads no parameter after updating it."""

    @functools.wraps(step)
    def all_at_once(self: Any, closure: Any = None) -> Any:
        if closure is not None or torch.compiler.is_compiling() or not trusted(self):
            return step(self, closure)
        waiting: dict[int, _Step] = {}
        token = _waiting.set(waiting)
        try:
            return step(self)
        finally:
            _waiting.reset(token)
            _catch_up(waiting)

    return all_at_once


def _step(inputs: Sequence[Any], **attributes: Any) -> Tensor | None:
    """Gives the update's norm, unless the step is put off."""
    grad, param = inputs[:2]
    operation, waiting = op("optimizer_step", **attributes), _waiting.get()
    if waiting is not None:
        memory = param.untyped_storage().data_ptr()
        if memory in waiting:
            _catch_up(waiting)
        usual = param.dtype in FLOATS and grad.dtype is param.dtype
        if usual and param.numel() <= _SMALL and not attributes.get("max_unorm"):
            waiting[memory] = operation, inputs
            return None
    return run(operation, inputs, empty((), torch.float32))


def optimizer_update_32bit(
    name: str,
    grad: Tensor,
    param: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    update_norm: Tensor | None,
    max_unorm: float,
    param_norm: float,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    step: int,
    lr: float,
    gnorm_scale: float,
    skip_zeros: bool = False,
) -> None:
    norm = _step(
        (grad, param, state1, state2),
        optimizer=name,
        step=step,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        beta3=beta3,
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
        gnorm_scale=gnorm_scale,
        max_unorm=max_unorm,
        param_norm=param_norm,
        skip_zeros=skip_zeros,
    )
    if update_norm is not None and norm is not None and max_unorm > 0:
        update_norm.fill_(norm)


def optimizer_update_8bit_blockwise(
    name: str,
    grad: Tensor,
    param: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float,
    code1: Tensor,
    code2: Tensor | None,
    absmax1: Tensor,
    absmax2: Tensor | None,
    weight_decay: float,
    gnorm_scale: float,
    skip_zeros: bool = False,
) -> None:
    _step(
        (grad, param, state1, state2, absmax1, absmax2, code1, code2),
        optimizer=name,
        step=step,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        beta3=beta3,
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
        gnorm_scale=gnorm_scale,
        skip_zeros=skip_zeros,
    )
