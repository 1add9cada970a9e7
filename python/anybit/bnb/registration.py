"""Entering the kernels in PyTorch's op registry, for the CPU alone."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from anybit import _core
from anybit.bnb.kernels import KERNELS
from anybit.bnb.schemas import SCHEMAS
from anybit.bnb.self_check import disagreement

# The registrations last as long as this object.
_library = torch.library.Library("bitsandbytes", "IMPL")


def _find(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.bitsandbytes, packet, None), overload or "default", None)


def _has_schema(op: Any, expected: str) -> bool:
    # Both as PyTorch prints them, so that spacing does not matter.
    wanted = torch._C.parse_schema(op.name() + expected)
    return str(op._schema) == str(wanted)


def _stock_kernel(op: Any) -> Any:
    try:
        return torch.library.get_kernel(op, "CPU")
    except RuntimeError:  # It has no CPU kernel.
        return None


def _is_foreign(name: str, args: tuple[Any, ...]) -> bool:
    """Whether this is a call that only bitsandbytes understands: in float64, or on weights that
    it has repacked, which it marks by a bfloat16 absmax."""
    if name.startswith("gemv_4bit") and args[3].dtype == torch.bfloat16:
        return True
    return any(getattr(arg, "dtype", arg) is torch.float64 for arg in args)


def _with_fallback(name: str, kernel: Callable[..., Any], stock: Any) -> Callable[..., Any]:
    def serve(keys: Any, *args: Any) -> Any:
        try:
            return kernel(*args)
        except _core.InvalidArgument:  # Raised before anything is written.
            if stock is None or not _is_foreign(name, args):
                raise
        return stock.call_boxed(keys, *args)

    # torch.compile is to treat the op as a whole, and not trace into it.
    opaque: Callable[..., Any] = torch.compiler.disable(serve)
    return opaque


def find_changes(*, self_check: bool) -> dict[str, str]:
    """The ops that exist but are not as expected, and how."""
    causes = {}
    for name, schema in SCHEMAS.items():
        if (op := _find(name)) is None:
            continue
        if not _has_schema(op, schema):
            causes[name] = "its schema has changed"
        elif self_check and (cause := disagreement(name, op)):
            causes[name] = cause
    return causes


def register(causes: dict[str, str]) -> list[str]:
    """Serves the ops that have no cause against them, and returns them. It may add causes."""
    served = []
    for name in SCHEMAS:
        if name in causes or (op := _find(name)) is None:
            continue
        kernel = _with_fallback(name, KERNELS[name], _stock_kernel(op))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Overriding is the very purpose.
                _library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
        except (RuntimeError, TypeError) as error:
            causes[name] = f"PyTorch refuses the kernel: {error}"
        else:
            served.append(name)
    return served
