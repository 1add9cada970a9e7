"""The autograd functions of a layer.

The output of a norm or a gate is cheap to compute again from inputs that are kept anyway. So a
LoRA layer that reads such an output keeps its *recipe* for the backward pass, and not the output.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from anybit.ops.torch_calls import empty, op, run
from anybit.torch.products import Frozen, is_last_derivative, without_autocast

#: By the names that ops have for them.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def gradients_of(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> tuple[Tensor, ...]:
    """By PyTorch's own ops, which can be batched and differentiated again."""
    gradients: tuple[Tensor, ...] = torch.func.vjp(formula, *inputs)[1](grad)
    return gradients


class _Recipe(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    #: Of the output, which counts its changes in place.
    version: int


_recipes = WeakIdKeyDictionary()


def _with_recipe(make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    out = make(*inputs)
    if out.requires_grad:
        _recipes[out] = _Recipe(make, inputs, out._version)
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, x: Tensor, weight: Tensor) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, weight)
        if x.dtype is weight.dtype:
            return run(op("rms_norm", eps=eps), (x, weight), empty(x.shape, x.dtype))
        out = empty(x.shape, torch.float32)
        return run(op("rms_norm", eps=eps), (x.float(), weight.float()), out).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if ctx.needs_input_grad[2] or not is_last_derivative(grad):

            def formula(x: Tensor, weight: Tensor) -> Tensor:
                wide = x.float()
                unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + ctx.eps)
                return (unit * weight).to(x.dtype)

            return None, *gradients_of(formula, (x, weight), grad)
        dtype = x.dtype if x.dtype is weight.dtype else torch.float32
        inputs = [tensor.to(dtype) for tensor in (grad, x, weight)]
        return None, run(op("rms_norm_backward", eps=ctx.eps), inputs, empty(x.shape, dtype)), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In the dtype of x."""
    return _with_recipe(partial(_Norm.apply, eps), x, weight)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, a: Tensor, b: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(a, b)
        return run(op("gate", activation=activation), (a, b), empty(a.shape, a.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, activate = ctx.saved_tensors, ACTIVATIONS[ctx.activation]
        if not is_last_derivative(grad):
            return None, *gradients_of(lambda a, b: activate(a) * b, inputs, grad)
        outputs = empty(grad.shape, grad.dtype), empty(grad.shape, grad.dtype)
        run(op("gate_backward", activation=ctx.activation), (grad, *inputs), *outputs)
        return None, *outputs


def gate(a: Tensor, b: Tensor, activation: str) -> Tensor:
    """activation(a) · b"""
    return _with_recipe(partial(_Gate.apply, activation), a, b)


def _turned(x: Tensor, table: Tensor) -> Tensor:
    out = empty(x.shape, x.dtype)
    run(op("rope"), (x.reshape(len(table), -1), table), out.view(len(table), -1))
    return out


_tables = WeakIdKeyDictionary()


def rope_tables(cos: Tensor, sin: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
    """For `Rope`, if it can turn these inputs. All layers share them."""
    batch, tokens, _, size = inputs[0].shape
    if (
        cos.shape not in ((batch, tokens, size), (1, tokens, size))
        or sin.shape != cos.shape
        or cos.requires_grad
        or any(x.dtype != torch.promote_types(x.dtype, cos.dtype) for x in inputs)
    ):
        return None
    key = None if cos.is_inference() else (id(sin), cos._version, sin._version, batch)
    if key is None or _tables.get(cos, (None,))[0] != key:
        first, second = torch.stack([cos, sin], 2).float().expand(batch, -1, -1, -1).chunk(2, -1)
        table = first.flatten(0, 1).contiguous()
        reverse = table * table.new_tensor([[1], [-1]])
        _tables[cos] = key, (table, reverse) if torch.equal(first, second) else None, sin
    tables: tuple[Tensor, Tensor] | None = _tables[cos][1]
    return tables


class Rope(torch.autograd.Function):
    """x[..., heads, d], and the op's table with a row for each token; also with negated sines."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, reverse: Tensor) -> Tensor:
        ctx.reverse = reverse
        return _turned(x, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if is_last_derivative(grad):
            return _turned(grad, ctx.reverse), None, None
        cos, sin = ctx.reverse.view(*grad.shape[:-2], 1, 2, -1).unbind(-2)
        a, b = grad.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1), None, None


class Lora(NamedTuple):
    a: Tensor
    b: Tensor
    scaling: float
    #: The chance that dropout takes an input away.
    dropout: float


def _dropped(x: Tensor, kept: Tensor | None) -> Tensor:
    return x.float() if kept is None else x.float() * kept


class _Layer(torch.autograd.Function):
    """x · Wᵀ + bias + scale · (x · kept) · aᵀ · bᵀ, in float32 until the end."""

    @staticmethod
    @without_autocast
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        frozen: Frozen,
        bias: Tensor | None,
        scale: float,
        kept: Tensor | None,
    ) -> Tensor:
        ctx.frozen, ctx.scale, ctx.make = frozen, scale, None
        wide = x.float()
        y = frozen.times(wide, bias)
        if a is not None and b is not None:
            branch = y, _dropped(wide, kept), None, a.float(), b.float() * scale
            y = run(op("add_lora", single=True), branch, empty(y.shape, torch.float32))
            inputs: tuple[Tensor, ...] = (x,)
            if (recipe := _recipes.get(x)) and recipe.version == x._version:
                ctx.make, inputs = recipe.make, recipe.inputs
            ctx.save_for_backward(a, b, kept, *inputs)
        return y.to(x.dtype)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        last, grad, for_x = is_last_derivative(grad), grad.float(), None
        if ctx.needs_input_grad[0]:
            for_x = ctx.frozen.times(grad, backward=True) if last else grad @ ctx.frozen.expanded()
        if not (saved := ctx.saved_tensors):
            return for_x, *[None] * 6
        a, b, kept, *inputs = saved
        x = _dropped(ctx.make(*inputs) if ctx.make else inputs[0], kept)
        a, b = a.float(), b.float() * ctx.scale
        so_far = for_x if last and kept is None else None
        if last:
            own, for_a, for_b = (empty(one.shape, torch.float32) for one in (x, a, b))
            run(op("add_lora_backward"), (grad, x, a, b, so_far), own, for_a, for_b)
        else:
            own, for_a, for_b = gradients_of(lambda x, a, b: x @ a.T @ b.T, (x, a, b), grad)
        if for_x is not None:
            for_x = for_x + _dropped(own, kept) if so_far is None else own
        return for_x, for_a, for_b * ctx.scale, *[None] * 4


def layer(x: Tensor, frozen: Frozen, bias: Tensor | None, lora: Lora | None = None) -> Tensor:
    a, b, scale, dropout = lora or (None, None, 0, 0)
    # These are the random numbers that PyTorch's dropout would draw, so a seed gives the same run.
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
    y: Tensor = _Layer.apply(x, a, b, frozen, bias, scale / (1 - dropout), kept)
    return y
