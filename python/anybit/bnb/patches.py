"""All that reaches past the op registry. Each patch first checks the source of what it replaces.

bitsandbytes computes some products by dequantizing the whole weight and calling PyTorch. Here they
become subclasses that hand the rest back: other devices, weight gradients, second derivatives.
"""

import functools
import hashlib
import inspect
import re
import types
from collections.abc import Callable
from typing import Any

import bitsandbytes
import torch
from bitsandbytes import functional
from bitsandbytes.autograd import _functions
from bitsandbytes.nn import modules
from torch import Tensor

from anybit.bnb.custom_ops import grad_4bit, grad_8bit, product_8bit
from anybit.bnb.kernels import gemm_4bit
from anybit.ops.blockwise import NESTED_BLOCKSIZE
from anybit.torch_calls import FLOATS, autocast, is_plain, op, product

REPACKING = "Linear4bit without repacking"


def _is_traced(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.device.type == "cpu" and x.dtype in FLOATS


def _scales(state: Any) -> list[Tensor]:
    if state.nested:
        return [state.state2.absmax, state.absmax, state.state2.code, state.offset]
    return [state.absmax]


def _product_4bit(x: Tensor, packed: Tensor, state: Any, bias: Tensor | None) -> Tensor:
    absmax, *nested = _scales(state)
    return gemm_4bit(
        x, packed, state.shape, absmax, state.blocksize, state.quant_type, bias, *nested
    )


def _serves_4bit(packed: Tensor, state: Any, packed_axis: int) -> bool:
    """The packed bytes are a row or a column. The other one means the transposed weight."""
    usual_blocks = not state.nested or state.state2.blocksize == NESTED_BLOCKSIZE
    return (
        usual_blocks and len(state.shape) == 2 and packed.shape[packed_axis] == packed.numel() > 1
    )


def _forward_4bit(
    stock: Any, ctx: Any, x: Tensor, packed: Tensor, out: Any, bias: Any, state: Any
) -> Any:
    if not (is_plain(x) and x.numel() and _serves_4bit(packed, state, -1)):
        return stock.forward(ctx, x, packed, out, bias, state)
    ctx.is_empty, ctx.state, ctx.tensors = False, state, (None, packed)
    ctx.dtype_bias = None if bias is None else bias.dtype
    return _product_4bit(x, packed, state, bias)


def _forward_8bit(
    stock: Any, ctx: Any, x: Tensor, weight: Tensor, out: Any, bias: Any, state: Any
) -> Any:
    traced = _is_traced(x)
    if not (traced or is_plain(x)) or state.has_fp16_weights or state.CB is None:
        return stock.forward(ctx, x, weight, out, bias, state)
    ctx.state, ctx.A, ctx.dtype_A, ctx.grad_shape = state, x, x.dtype, x.shape
    ctx.dtype_bias = None if bias is None else bias.dtype
    inputs = autocast(x), bias, state.CB, state.SCB.float()
    return product_8bit(*inputs) if traced else product(op("matmul_8bit"), len(state.CB), *inputs)


def _grad_4bit(packed_axis: int) -> Callable[[Any, Tensor], Tensor | None]:
    def input_grad(ctx: Any, grad: Tensor) -> Tensor | None:
        if ctx.is_empty:
            return None
        packed, state = ctx.tensors[1], ctx.state
        if not _serves_4bit(packed, state, packed_axis):
            return None
        result: Tensor = grad_4bit(
            grad, packed, list(state.shape), state.blocksize, state.quant_type, _scales(state)
        )
        return result

    return input_grad


def _grad_8bit(ctx: Any, grad: Tensor) -> Tensor | None:
    if (hasattr(ctx, "is_empty") and ctx.is_empty) or ctx.state.CB is None:
        return None
    result: Tensor = grad_8bit(grad.to(ctx.dtype_A), ctx.state.CB, ctx.state.SCB.float())
    return result


def _subclass(
    stock: Any, own_forward: Any, input_grad: Callable[[Any, Tensor], Tensor | None]
) -> type:
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, out: Any = None, bias: Any = None, state: Any = None
    ) -> Any:
        return own_forward(stock, ctx, x, weight, out, bias, state)

    def backward(ctx: Any, grad: Tensor) -> Any:
        for_input, for_weight, _, for_bias, _ = ctx.needs_input_grad
        wanted = for_input and not for_weight and not torch.is_grad_enabled()
        ours = input_grad(ctx, grad) if wanted and (_is_traced(grad) or is_plain(grad)) else None
        if ours is None:
            return stock.backward(ctx, grad)
        return ours, None, None, grad.sum(0, dtype=ctx.dtype_bias) if for_bias else None, None

    methods = {"backward": staticmethod(backward)} | (
        {"forward": staticmethod(forward)} if own_forward else {}
    )
    return type(stock)(stock.__name__, (stock,), methods | {"__module__": __name__})  # type: ignore[no-any-return]


def _with_shortcut(stock: Callable[..., Any]) -> Callable[..., Any]:
    """`matmul_4bit`, without the way through the dispatcher when nobody is watching. For a small
    layer that way takes longer than the product."""
    usual_types = (modules.Params4bit, torch.nn.Parameter, Tensor)

    @functools.wraps(stock)
    def matmul_4bit(
        A: Tensor,  # noqa: N803 - callers may use bitsandbytes' names.
        B: Tensor,  # noqa: N803
        quant_state: Any,
        out: Any = None,
        bias: Any = None,
    ) -> Any:
        if (
            is_plain(A)
            and not (
                torch.is_grad_enabled()
                or torch._C._len_torch_dispatch_stack()
                or torch._C._autograd._profiler_enabled()
            )
            and out is None
            and type(B) in usual_types
            and getattr(quant_state, "shape", ())[1:] == A.shape[-1:] != ()
            and not getattr(quant_state, "packing_format_for_cpu", False)
            and (not quant_state.nested or quant_state.state2.blocksize == NESTED_BLOCKSIZE)
        ):
            return _product_4bit(A, B, quant_state, bias)
        return stock(A, B, quant_state, out, bias)

    return matmul_4bit


def _allow_cpu(function: Any) -> Any:
    """An optimizer step of 0.49, which refuses CPU tensors before it reaches its op. The function
    is the same, and only its own view of that check changes."""

    def check(tensors: list[Tensor | None]) -> None:
        if not all(tensor is None or tensor.is_cpu for tensor in tensors):
            functional.is_on_gpu(tensors)

    names = function.__globals__ | {"is_on_gpu": check}
    copy = types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
    return functools.update_wrapper(copy, function)


# That of 0.50 and 0.51. In 0.49 the function does not go through the dispatcher.
_MATMUL_4BIT = "aa7b52b05750"

# By the fingerprint of the class in each version: its forward pass, and its input's gradient.
_REPLACEMENTS: dict[str, dict[str, tuple[Any, Any]]] = {
    "MatMul4Bit": {
        "911888a68221": (_forward_4bit, _grad_4bit(-1)),
        "c6c79b7c3ace": (None, _grad_4bit(0)),
    },
    "MatMul8bitFp": {"b43bb5280a78": (_forward_8bit, _grad_8bit)},
    "MatMul8bitLt": dict.fromkeys(
        ("c7c643732c86", "db2cd91a0c48", "84c540f13af2"), (None, _grad_8bit)
    ),
}


def _source(owner: object, name: str) -> str:
    """Without comments and spaces; empty if it cannot be had."""
    try:
        return re.sub(r"#.*|\s", "", inspect.getsource(getattr(owner, name)))
    except (AttributeError, OSError, TypeError):
        return ""


def _fingerprint(name: str) -> str:
    return hashlib.sha256(_source(_functions, name).encode()).hexdigest()[:12]


def apply() -> tuple[list[str], list[str]]:
    """Returns what was replaced, and what was left alone."""
    applied, declined = [], []
    for name, known in _REPLACEMENTS.items():
        if parts := known.get(_fingerprint(name)):
            setattr(_functions, name, _subclass(getattr(_functions, name), *parts))
            applied.append(name)
        else:
            declined.append(name)
    if _fingerprint("matmul_4bit") == _MATMUL_4BIT:
        bitsandbytes.matmul_4bit = _with_shortcut(_functions.matmul_4bit)
        applied.append("matmul_4bit")
    refuses_cpu = 'on_gpu&=t.device.type!="cpu"' in _source(functional, "is_on_gpu")
    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise"):
        source = _source(functional, name)
        if refuses_cpu and f"torch.ops.bitsandbytes.{name}(" in source:
            setattr(functional, name, _allow_cpu(getattr(functional, name)))
            applied.append(f"{name} on the CPU")
    # With AVX512-BF16, Linear4bit would rewrite its stored weights for a kernel of its own.
    if "self.support_avx512bf16_for_cpu=has_avx512bf16()" in _source(modules, "Linear4bit"):
        modules.has_avx512bf16 = lambda: False
        applied.append(REPACKING)
    else:
        declined.append(REPACKING)
    return applied, declined
