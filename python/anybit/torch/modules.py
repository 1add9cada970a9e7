"""The modules of transformers, PEFT and bitsandbytes that `accelerate` knows, and their fusions.

A module is known by the source of its forward pass, not by its name. A fusion gives None for a call
that it does not take, which then goes to the module's own code.
"""

import copy
import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from anybit.bnb import kernels, status
from anybit.bnb.sources import fingerprint, with_globals
from anybit.ops.blockwise import NESTED_BLOCKSIZE
from anybit.ops.torch_calls import is_plain
from anybit.torch import functions, known
from anybit.torch.dense import Linear
from anybit.torch.loss import causal_loss, deferred_logits
from anybit.torch.products import Frozen, without_autocast

_ATTENTIONS = "ALL_ATTENTION_FUNCTIONS"


class Fusion(NamedTuple):
    name: str
    #: It takes the module, and then the module's arguments.
    forward: Callable[..., Any]


def has_own_code(module: nn.Module) -> bool:
    """False if anyone else has replaced its forward pass, also by wrapping a fused one."""
    forward = vars(module).get("forward")
    if forward is None:
        return True
    # Unpickling leaves the class's own on the instance.
    own = type(module).forward, getattr(forward, "fusion", (None,))[0]
    return getattr(forward, "__func__", forward) in own


def _is_bare(module: nn.Module) -> bool:
    """Whether nobody would notice if the module were not called."""
    return has_own_code(module) and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def _is_matrix(module: Any) -> bool:
    """Whether it is only a product with its weight."""
    return (
        type(module) in (nn.Linear, Linear)
        and module.bias is None
        and _is_bare(module)
        and is_plain(module.weight)
    )


def _takes(x: object) -> bool:
    return isinstance(x, Tensor) and is_plain(x) and x.numel() > 0


def _working_dtype(asked: torch.dtype) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else asked


def _linear_4bit(
    precision: str, self: Any, x: Tensor, lora: functions.Lora | None = None
) -> Tensor | None:
    weight, bias = self.weight, self.bias
    state = getattr(weight, "quant_state", None)
    if (
        state is None
        or not (_takes(x) and weight.is_cpu and state.shape[1:] == x.shape[-1:])
        or getattr(state, "packing_format_for_cpu", False)
        or (state.nested and state.state2.blocksize != NESTED_BLOCKSIZE)
        or (bias is not None and bias.requires_grad)
    ):
        return None
    frozen = Frozen(weight, precision, _working_dtype(self.compute_dtype or x.dtype), state)
    return functions.layer(x, frozen, bias, lora)


def _lora(precision: str, self: Any, x: Tensor) -> Tensor | None:
    names = [name for name in self.active_adapters if name in self.lora_A]
    if len(names) != 1 or names[0] in self.lora_variant or self.disable_adapters or self.merged:
        return None
    base, name = self.base_layer, names[0]
    a, b, dropout = self.lora_A[name], self.lora_B[name], self.lora_dropout[name]
    if type(dropout) not in (nn.Identity, nn.Dropout) or not (
        _is_matrix(a) and _is_matrix(b) and _is_bare(dropout) and _is_bare(base)
    ):
        return None
    chance = getattr(dropout, "p", 0) if dropout.training else 0
    lora = functions.Lora(a.weight, b.weight, self.scaling[name], chance)
    return _linear_4bit(precision, base, x, lora) if chance < 1 else None


def _norm(eps_name: str, kind: str, self: Any, x: Tensor) -> Tensor | None:
    weight = getattr(self, "weight", None)
    if weight is None or not (_takes(x) and is_plain(weight) and weight.shape == x.shape[-1:]):
        return None
    if kind == "promoting" and weight.dtype is not x.dtype:
        return None
    eps = getattr(self, eps_name)
    return functions.rms_norm(x, 1 + weight.float() if kind == "from one" else weight, eps)


def _activation_of(act_fn: Any) -> str | None:
    """By what it computes, since transformers has several classes for each."""
    if type(act_fn).__module__ not in ("transformers.activations", "torch.nn.modules.activation"):
        return None
    x = torch.linspace(-20, 20, 161, dtype=torch.float64, device="cpu")
    y = x if list(act_fn.parameters()) else act_fn.forward(x.clone())
    for name, activation in functions.ACTIVATIONS.items():
        if y.shape == x.shape and torch.allclose(y, activation(x), rtol=0, atol=1e-8):
            return name
    return None


_remembered_activation = lru_cache(maxsize=1024)(_activation_of)


def _gated(activation: str, self: Any, x: Tensor) -> Any:
    act_fn = self.act_fn
    if not (_takes(x) and _remembered_activation(act_fn) == activation and _is_bare(act_fn)):
        return None
    a, b = self.gate_proj(x), self.up_proj(x)
    alike = is_plain(a) and is_plain(b) and (a.dtype, a.shape) == (b.dtype, b.shape)
    return self.down_proj(functions.gate(a, b, activation) if alike else act_fn(a) * b)


def _rope(stock: Callable[..., Any], *args: Any, unsqueeze_dim: int = 1) -> Any:
    """The arguments are one or two of [batch, heads, tokens, d], or with `unsqueeze_dim` 2 of
    [batch, tokens, heads, d]; and then cos and sin, which are [batch or 1, tokens, d]."""
    if all(map(_takes, args)) and unsqueeze_dim in (1, 2) and args[0].dim() == 4:
        inputs = [x.transpose(unsqueeze_dim, 2) for x in args[:-2]]
        if tables := functions.rope_tables(args[-2], args[-1], inputs):
            outputs = [functions.Rope.apply(x, *tables).transpose(unsqueeze_dim, 2) for x in inputs]
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
    return stock(*args, unsqueeze_dim=unsqueeze_dim)


class _AttentionInFloat32:
    """Stands for transformers' table of attention functions. PyTorch's backward pass in 16 bits is
    twice as slow even with AVX512-BF16."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __getattr__(self, name: str) -> Any:
        return getattr(self.table, name)

    def __getitem__(self, name: str) -> Any:
        return self.table[name]

    def get_interface(self, name: str, default: Any) -> Any:
        attend = self.table.get_interface(name, default)

        def widened(
            module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **rest: Any
        ) -> Any:
            mask = attention_mask
            dtype = _working_dtype(q.dtype) if is_plain(q) and q.requires_grad else torch.float32
            if dtype is torch.float32 or (kernels.NATIVE_TILES and dtype is torch.bfloat16):
                return attend(module, q, k, v, mask, **rest)
            if mask is not None and mask.is_floating_point():
                mask = mask.float()
            wide = q.float(), k.float(), v.float()
            out, weights = without_autocast(attend)(module, *wide, mask, **rest)
            return out.to(dtype), weights

        return widened if name == "sdpa" else attend


def _causal(precision: str, caps: bool, loss: object, self: Any, *args: Any, **kwargs: Any) -> Any:
    head = self.lm_head
    if not (
        torch.is_grad_enabled()
        and isinstance(kwargs.get("labels"), Tensor)
        and self.loss_function is loss
        and _is_matrix(head)
    ):
        return None
    weight, read = head.weight, []
    cap = (self.config.get_text_config().final_logit_softcapping if caps else None) or 0.0

    def no_logits(hidden: Tensor) -> Tensor:
        read.append(hidden)
        return hidden[..., :0]

    def fused_loss(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        own = "exact" if weight.requires_grad else precision
        frozen = Frozen(weight, own, _working_dtype(weight.dtype))
        return causal_loss(read[0], frozen, cap, labels, **options)

    # The model's own forward pass runs, on a twin that shares all but these two.
    twin = copy.copy(self)
    vars(twin).update(lm_head=no_logits, _loss_function=fused_loss)
    outputs = type(self).forward(twin, *args, **kwargs)
    logits = deferred_logits(read[0], weight, cap)
    if isinstance(outputs, tuple):
        empty = read[0][..., :0].shape
        return tuple(logits if getattr(part, "shape", ()) == empty else part for part in outputs)
    outputs.logits = logits
    return outputs


def _of_one_input(forward: Callable[..., Any], *settings: object) -> Callable[..., Any]:
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(*settings, self, *args) if len(args) == 1 and not kwargs else None

    return call


def _causal_fusion(module: Any, precision: str) -> Fusion | None:
    caps = known.HEADS.get(fingerprint(inspect.unwrap(type(module).forward), about="logits"))
    loss = None if caps is None else getattr(module, "loss_function", None)
    helper = getattr(loss, "__globals__", {}).get("fixed_cross_entropy")
    if caps is None or fingerprint(loss, helper) not in known.LOSSES:
        return None
    if type(module.lm_head) not in (nn.Linear, Linear):
        return None
    return Fusion("head and loss", partial(_causal, precision, caps, loss))


def _rope_fusion(forward: Any) -> Fusion | None:
    inner = inspect.unwrap(forward)
    if not inspect.isfunction(inner) or "apply_rotary_pos_emb" not in inner.__code__.co_names:
        return None
    stock: Any
    stock = plain = inner.__globals__.get("apply_rotary_pos_emb")
    if isinstance(stock, nn.Module):  # The package `kernels` wraps it so.
        plain = inspect.getclosurevars(stock.forward).nonlocals.get("func")
    if fingerprint(plain, inner.__globals__.get("rotate_half")) not in known.ROPES:
        return None
    names: dict[str, object] = {"apply_rotary_pos_emb": partial(_rope, stock)}
    if table := inner.__globals__.get(_ATTENTIONS):
        names[_ATTENTIONS] = _AttentionInFloat32(table)
    return Fusion("rope", with_globals(forward, **names))


def fusion_for(module: Any, precision: str) -> Fusion | None:
    kind = type(module)
    source = fingerprint(kind.forward)
    if source in known.LINEARS_4BIT + known.LORAS and "dequantize_4bit" in status.declined:
        return None
    if source in known.LINEARS_4BIT:
        return Fusion("4-bit product", _of_one_input(_linear_4bit, precision))
    if source in known.LORAS and fingerprint(type(module.base_layer).forward) in known.LINEARS_4BIT:
        is_plain_lora = any(name not in module.lora_variant for name in module.lora_A)
        fusion = Fusion("4-bit product with LoRA", _of_one_input(_lora, precision))
        return fusion if is_plain_lora else None
    if norm := known.NORMS.get(fingerprint(kind.forward, getattr(kind, "_norm", None))):
        return Fusion("RMSNorm", _of_one_input(_norm, *norm))
    if source in known.GATES and (activation := _activation_of(module.act_fn)):
        return Fusion("gated activation", _of_one_input(_gated, activation))
    return _rope_fusion(kind.forward) or _causal_fusion(module, precision)
