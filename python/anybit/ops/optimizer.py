"""Optimizer steps with 32-bit or 8-bit state."""

from dataclasses import dataclass
from typing import Any, Generic

from anybit import _core
from anybit.ops._call import Array, call, from_capsules, is_torch, mark_changed


@dataclass(eq=False)
class OptimizerState(Generic[Array]):
    """All that one parameter's optimizer needs to go on, laid out as in bitsandbytes."""

    optimizer: str
    state1: Array
    state2: Array | None = None
    absmax1: Array | None = None
    absmax2: Array | None = None
    code1: Array | None = None
    code2: Array | None = None
    #: How many steps have been taken.
    step: int = 0


def make_optimizer_state(optimizer: str, param: Array, bits: int = 32) -> OptimizerState[Array]:
    """The state before the first step, in 32 or 8 bits.

    `optimizer` is `adam` (which is AdamW), `ademamix`, `momentum`, `lion`, `rmsprop`, `adagrad`,
    `lamb` or `lars`. The last two are `adam` and `momentum` unless the step has a `max_unorm`.
    """
    source: Any = param
    parts = _core.optimizer_state(optimizer, tuple(source.shape), bits, is_torch(param))
    return OptimizerState(optimizer, *(from_capsules(parts) if is_torch(param) else parts))


def optimizer_step(
    grad: Array,
    param: Array,
    state: OptimizerState[Array],
    *,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    beta3: float = 0.9999,
    alpha: float = 5.0,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    max_unorm: float = 0.0,
    skip_zeros: bool = False,
) -> float:
    """Update `param` and `state` in place. Returns the update's norm if `max_unorm` is set.

    Args:
        beta1: Also the momentum of `momentum` and `lars`, and the decay of `rmsprop`.
        beta3, alpha: The decay and the weight of AdEMAMix's slow average.
        gnorm_scale: Multiplies the gradient.
        max_unorm: If positive, limits the update's norm to this share of the parameter's.
        skip_zeros: Leave an element and its state alone if its gradient is exactly zero.
    """
    changed = (param, state.state1, state.state2, state.absmax1, state.absmax2)
    (norm,) = call(
        "optimizer_step",
        grad,
        *changed,
        state.code1,
        state.code2,
        optimizer=state.optimizer,
        step=state.step + 1,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        beta3=beta3,
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
        gnorm_scale=gnorm_scale,
        max_unorm=max_unorm,
        skip_zeros=skip_zeros,
    )
    state.step += 1
    mark_changed(*changed)
    return float(norm)
