"""The output head together with its loss, a chunk of tokens at a time."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from anybit.ops.torch_calls import empty, op, run
from anybit.torch.functions import gradients_of
from anybit.torch.products import Frozen, is_last_derivative, without_autocast

#: Each chunk reads the whole head twice, which fewer rows would not pay for.
_CHUNK_ROWS = 256


def _logits(cap: float, hidden: Tensor, weight: Tensor) -> Tensor:
    logits = hidden.float() @ weight.float().T
    return cap * torch.tanh(logits / cap) if cap else logits


class _Loss(torch.autograd.Function):
    """The sum over rows that all have a label. It finds the gradients while it has the logits."""

    @staticmethod
    @without_autocast
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: Frozen, cap: float
    ) -> Tensor:
        losses = empty(labels.shape, torch.float32)
        for_hidden, for_weight = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip((hidden, weight), ctx.needs_input_grad[:2], strict=True)
        )
        for first in range(0, len(labels), _CHUNK_ROWS):
            rows = slice(first, first + _CHUNK_ROWS)
            logits = head.times(hidden[rows])
            run(op("cross_entropy", cap=cap), (logits, labels[rows]), losses[rows])
            if for_hidden is not None:
                for_hidden[rows] = head.times(logits, backward=True)
            if for_weight is not None:
                for_weight.addmm_(logits.T, hidden[rows].float())
            del logits  # Before the next are made.
        ctx.cap = cap
        ctx.save_for_backward(hidden, weight, labels, for_hidden, for_weight)
        return losses.sum()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, *found = ctx.saved_tensors
        if is_last_derivative(grad):
            return *(None if part is None else part * grad for part in found), None, None, None

        def formula(*inputs: Tensor) -> Tensor:
            return functional.cross_entropy(_logits(ctx.cap, *inputs), labels, reduction="sum")

        return *gradients_of(formula, (hidden, weight), grad), None, None, None


def causal_loss(
    hidden: Tensor,
    head: Frozen,
    cap: float,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """As transformers' loss, from whose arguments it takes its own. But with no label it is 0."""
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, labels = hidden.flatten(0, -2), shift_labels.flatten().long()
    if len(rows) != len(labels):
        raise ValueError(f"there are {len(labels)} labels for {len(rows)} tokens")
    wanted = (labels != ignore_index).nonzero()[:, 0]
    total: Tensor = _Loss.apply(rows[wanted], head.weight, labels[wanted], head, cap)
    count = len(wanted) if num_items_in_batch is None else num_items_in_batch
    return total / count if count else total


class _Deferred(Tensor):
    """A tensor whose values are computed when they are first read."""

    values_now: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda own: own.values_now(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def tolist(self) -> list[Any]:
        return self.detach().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


class _DeferredLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, cap: float, dtype: torch.dtype) -> Tensor:
        ctx.cap = cap
        ctx.save_for_backward(hidden, weight)
        # The optimizer may have changed a head that is trained by the time that they are read.
        inputs = hidden.detach(), weight.clone() if weight.requires_grad else weight
        shape = (*hidden.shape[:-1], len(weight))
        logits = Tensor._make_wrapper_subclass(_Deferred, shape, dtype=dtype, device=hidden.device)

        @without_autocast
        def values() -> Tensor:
            with torch.inference_mode(False), torch.no_grad():
                return _logits(cap, *inputs).to(dtype)

        logits.values_now = cache(values)
        return logits

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients_of(partial(_logits, ctx.cap), ctx.saved_tensors, grad.float()), None, None


def deferred_logits(hidden: Tensor, weight: Tensor, cap: float) -> Tensor:
    """For a program that reads the logits after all."""
    # Trainers widen the outputs of autocast, which would read them.
    dtype = torch.float32 if torch.is_autocast_enabled("cpu") else hidden.dtype
    logits: Tensor = _DeferredLogits.apply(hidden, weight, cap, dtype)
    return logits
