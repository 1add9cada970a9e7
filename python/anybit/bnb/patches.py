"""All that reaches past the op registry. Each patch first checks the source of what it replaces.

bitsandbytes computes some products by dequantizing the whole weight and calling PyTorch. Here they
become subclasses that hand the rest back: other devices, weight gradients, second derivatives.
"""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import bitsandbytes
import torch
from bitsandbytes import functional
from bitsandbytes.autograd import _functions
from bitsandbytes.nn import modules
from torch import Tensor

from anybit.bnb import kernels
from anybit.bnb.custom_ops import grad_4bit, grad_8bit, product_8bit
from anybit.bnb.kernels import layer_4bit, scales_of
from anybit.bnb.optimizers import in_one_call
from anybit.bnb.sources import fingerprint, with_globals
from anybit.ops import torch_calls
from anybit.ops.blockwise import NESTED_BLOCKSIZE
from anybit.ops.torch_calls import FLOATS, autocast, is_plain

REPACKING = "Linear4bit without repacking"
_IN_ONE_CALL = "optimizer steps in one call"
_REPACKS = "support_avx512bf16_for_cpu"
_CHANGED = "its source has changed"


def _is_traced(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.device.type == "cpu" and x.dtype in FLOATS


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
    return layer_4bit(autocast(x), packed, state, bias)


def _forward_8bit(
    stock: Any, ctx: Any, x: Tensor, weight: Tensor, out: Any, bias: Any, state: Any
) -> Any:
    traced = _is_traced(x)
    if not (traced or is_plain(x)) or state.has_fp16_weights or state.CB is None:
        return stock.forward(ctx, x, weight, out, bias, state)
    ctx.state, ctx.A, ctx.dtype_A, ctx.grad_shape = state, x, x.dtype, x.shape
    ctx.dtype_bias = None if bias is None else bias.dtype
    inputs = autocast(x), bias, state.CB, state.SCB.float()
    return product_8bit(*inputs) if traced else torch_calls.product_8bit(*inputs)


def _grad_4bit(packed_axis: int) -> Callable[[Any, Tensor], Tensor | None]:
    def input_grad(ctx: Any, grad: Tensor) -> Tensor | None:
        if ctx.is_empty:
            return None
        packed, state = ctx.tensors[1], ctx.state
        if not _serves_4bit(packed, state, packed_axis):
            return None
        result: Tensor = grad_4bit(
            grad, packed, list(state.shape), state.blocksize, state.quant_type, scales_of(state)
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


def _never_repacks(layer: Any) -> bool:
    """`Linear4bit` asks this before each product. Where stock would then compute in bf16, float32
    cannot keep up. The 16-bit integers of `fast` can, and are closer than bf16."""
    if torch.compiler.is_compiling() or (state := layer.weight.quant_state) is None:
        return False
    # On the CPUs that have AMX, stock's kernel is the slower one as it is.
    outruns = vars(layer).get(_REPACKS) and not kernels.NATIVE_TILES
    state.stock_takes_bf16 = outruns and not layer.training
    return False


def _keep_answer(layer: Any, repacks: bool) -> None:
    vars(layer)[_REPACKS] = repacks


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
            precision = "fast" if getattr(quant_state, "stock_takes_bf16", False) else "exact"
            return layer_4bit(autocast(A), B, quant_state, bias, precision=precision)
        return stock(A, B, quant_state, out, bias)

    return matmul_4bit


def _allow_cpu(function: Any) -> Any:
    """An optimizer step of 0.49, which refuses CPU tensors before it reaches its op. The function
    is the same, and only its own view of that check changes."""

    def check(tensors: list[Tensor | None]) -> None:
        if not all(tensor is None or tensor.is_cpu for tensor in tensors):
            functional.is_on_gpu(tensors)

    return with_globals(function, is_on_gpu=check)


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


# `Optimizer8bit.step`, and each `update_step` that it may call.
_STEP = "6190b0d800c1"
_UPDATES = ("8bd2de930c70", "119ae9b5af0d", "0b717b1d89e5", "71c60e6b7dea", "ad43c69cb13b")


def _is_known(update: Any) -> bool:
    """bitsandbytes decorates its own with PyTorch's `no_grad`, and with nothing else."""
    by_torch = getattr(update, "__globals__", {}).get("__name__", "").startswith("torch.")
    return fingerprint(getattr(update, "__wrapped__", None) if by_torch else update) in _UPDATES


def _has_known_updates(optimizer: object) -> bool:
    """But for the abstract one, which comes last."""
    owners = map(vars, (optimizer, *type(optimizer).__mro__))
    return all(map(_is_known, [own["update_step"] for own in owners if "update_step" in own][:-1]))


def _patch_optimizers(causes: dict[str, str]) -> list[str]:
    from bitsandbytes.optim.optimizer import Optimizer8bit

    applied = []
    refuses_cpu = 'on_gpu&=t.device.type!="cpu"' in _source(functional, "is_on_gpu")
    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise"):
        if refuses_cpu and f"torch.ops.bitsandbytes.{name}(" in _source(functional, name):
            setattr(functional, name, _allow_cpu(getattr(functional, name)))
            applied.append(f"{name} on the CPU")
    if fingerprint(inspect.unwrap(Optimizer8bit.step)) != _STEP:
        causes[_IN_ONE_CALL] = _CHANGED
        return applied
    Optimizer8bit.step = in_one_call(Optimizer8bit.step, _has_known_updates)
    return [*applied, _IN_ONE_CALL]


def apply(causes: dict[str, str]) -> list[str]:
    """Returns what was replaced. `causes` has the changed ops, and gains what is left alone."""
    applied = []
    for name, known in _REPLACEMENTS.items():
        # A patch reads the stored weights itself, so it trusts them to be as this op makes them.
        maker = "dequantize_4bit" if name == "MatMul4Bit" else "int8_vectorwise_quant"
        if maker in causes:
            causes[name] = f"{maker} has changed"
        elif parts := known.get(_fingerprint(name)):
            setattr(_functions, name, _subclass(getattr(_functions, name), *parts))
            applied.append(name)
        else:
            causes[name] = _CHANGED
    if _fingerprint("matmul_4bit") == _MATMUL_4BIT and not {"dequantize_4bit", "gemm_4bit"} & set(
        causes
    ):
        bitsandbytes.matmul_4bit = _with_shortcut(_functions.matmul_4bit)
        applied.append("matmul_4bit")
    applied += _patch_optimizers(causes)
    # With AVX512-BF16, Linear4bit would rewrite its stored weights for a kernel of its own.
    if f"self.{_REPACKS}=has_avx512bf16()" in _source(modules, "Linear4bit"):
        setattr(modules.Linear4bit, _REPACKS, property(_never_repacks, _keep_answer))
        applied.append(REPACKING)
    else:
        causes[REPACKING] = _CHANGED
    return applied
