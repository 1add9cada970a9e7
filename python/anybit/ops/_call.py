"""Passing arrays to the C++ ops and back."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from anybit import _core

#: A NumPy array or a PyTorch tensor on the CPU.
Array = TypeVar("Array")


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def dtype_name(dtype: object) -> str:
    """For a dtype of NumPy or PyTorch, a scalar type such as `np.float32`, or a name."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def from_capsules(capsules: list[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    return [None if capsule is None else torch.from_dlpack(capsule) for capsule in capsules]


def _export(array: Any) -> Any:
    if not is_torch(array):
        return array
    # A tensor's own __dlpack__ is slower, and refuses one that requires a gradient.
    return sys.modules["torch"].utils.dlpack.to_dlpack(array.resolve_neg())


def call(name: str, *inputs: Any, **attributes: object) -> list[Any]:
    return run(_core.Op(name, **attributes), inputs)


def run(op: _core.Op, inputs: Sequence[Any]) -> list[Any]:
    exported = [_export(array) for array in inputs]
    if not is_torch(inputs[0]):
        return _core.call(op, exported, [], False, 0)
    return from_capsules(_core.call(op, exported, [], True, sys.modules["torch"].get_num_threads()))


def call_one(name: str, first: Array, *others: Any, **attributes: object) -> Array:
    result: Array = call(name, first, *others, **attributes)[0]
    return result


def shape_of(array: object) -> tuple[int, ...]:
    """What has no shape is left for the op to refuse."""
    return tuple(getattr(array, "shape", ()))


def product(
    weights: str, x: Array, bias: Any, *stored: Any, nested: bool = False, **attributes: object
) -> Array:
    """`quantized_matmul`, with the tensors that these `weights` are stored in."""
    attributes.setdefault("shape", shape_of(stored[0]))
    try:
        result: Array = run(_core.product_op(weights, nested, **attributes), (x, bias, *stored))[0]
    except _core.InvalidArgument as error:  # Callers know the scales by bitsandbytes' name.
        raise _core.InvalidArgument(str(error).replace(": scales is", ": absmax is")) from None
    return result


def mark_changed(*arrays: Any) -> None:
    """Lets autograd notice that a tensor which it saved has been changed in place."""
    for array in filter(is_torch, arrays):
        sys.modules["torch"].autograd.graph.increment_version(array)


def like(model: Array, array: Any) -> Array:
    """A NumPy array as the same kind of thing as `model`."""
    result: Array = sys.modules["torch"].as_tensor(array) if is_torch(model) else array
    return result
