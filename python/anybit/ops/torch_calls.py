"""Running an op from inside PyTorch: on its threads, into its memory, and with little overhead."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined, unused-ignore]

from anybit import _core

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
CPU = torch.device("cpu")

#: `op(name, **attributes)`. A model asks for the same few again and again.
op = lru_cache(maxsize=1024)(_core.Op)
#: `product_op(weights, nested, **attributes)`.
product_op = lru_cache(maxsize=1024)(_core.product_op)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=CPU)


def _capsules(tensors: Sequence[Tensor | None]) -> list[object]:
    return [None if tensor is None else to_dlpack(tensor) for tensor in tensors]


def run(operation: _core.Op, inputs: Sequence[Tensor | None], *outputs: Tensor) -> Tensor:
    """Write the outputs, and return the first."""
    _core.call(
        operation,
        _capsules(inputs),
        [to_dlpack(tensor) for tensor in outputs],
        False,
        torch.get_num_threads(),
        True,  # The caller chose the CPU, and its weights are there.
    )
    return outputs[0]


def run_each(calls: Sequence[tuple[_core.Op, Sequence[Tensor | None]]]) -> None:
    """Ops that change their inputs and share none of those, side by side. Outputs are dropped."""
    _core.call_each(
        [(operation, _capsules(inputs)) for operation, inputs in calls], torch.get_num_threads()
    )


def product(operation: _core.Op, width: int, x: Tensor, *others: Tensor | None) -> Tensor:
    """For the ops that turn x[..., k] into [..., width] of the same dtype."""
    return run(operation, (x, *others), empty((*x.shape[:-1], width), x.dtype))


def product_8bit(
    x: Tensor, bias: Tensor | None, codes: Tensor, absmax: Tensor, *, backward: bool = False
) -> Tensor:
    operation = product_op("int8", shape=codes.shape, backward=backward)
    return product(operation, codes.shape[backward], x, bias, codes, absmax)


def autocast(x: Tensor) -> Tensor:
    """x as `torch.nn.functional.linear` would take it."""
    if x.dtype in FLOATS and torch.is_autocast_enabled("cpu"):
        return x.to(torch.get_autocast_dtype("cpu"))
    return x


def is_plain(x: Tensor) -> bool:
    """Whether x is real data on the CPU, and not being traced, batched or sharded."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.dtype in FLOATS
        and x.layout == torch.strided
        and not x.is_nested
        and not x.is_neg()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
    )
