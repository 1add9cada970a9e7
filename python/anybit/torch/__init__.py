"""`accelerate`: faster fine-tuning of a PyTorch model on the CPU."""

import functools
import types
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from anybit._core import InvalidArgument
from anybit.torch.dense import Linear
from anybit.torch.modules import Fusion, fusion_for, has_own_code

__all__ = ["Linear", "accelerate", "explain"]

_Model = TypeVar("_Model", bound=nn.Module)


def _install(module: nn.Module, fusion: Fusion) -> None:
    """On the instance, so that the class stays what transformers and PEFT look for."""
    stock = type(module).forward

    @functools.wraps(stock)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        fuses = type(self).forward is stock and not torch.compiler.is_compiling()
        result = fusion.forward(self, *args, **kwargs) if fuses else None
        return type(self).forward(self, *args, **kwargs) if result is None else result

    vars(forward)["fusion"] = forward, fusion.name  # Who wraps it copies this too.
    module.forward = types.MethodType(forward, module)


def accelerate(model: _Model, *, precision: Literal["exact", "fast"] = "exact") -> _Model:
    """Fuse what surrounds the model's products, forward and backward, and return the model.

    Call it after adding adapters. Parameters, state dicts and hooks stay as they are, and so does
    any module that it does not know. `explain` lists what it did.

    Args:
        precision: With `fast`, weights that are not trained are multiplied as 16-bit integers.
    """
    if precision not in ("exact", "fast"):
        raise InvalidArgument(f"precision is {precision!r}, but must be 'exact' or 'fast'")
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif has_own_code(module) and (fusion := fusion_for(module, precision)):
            _install(module, fusion)
    return model


def explain(model: nn.Module) -> dict[str, str]:
    """What anybit computes for each module that `accelerate` has changed, by the module's name."""
    return {
        name: "dense product" if type(module) is Linear else module.forward.fusion[1]
        for name, module in model.named_modules()
        if type(module) is Linear or hasattr(module.forward, "fusion")
    }
