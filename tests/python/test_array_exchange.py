import inspect
import subprocess
import sys
import threading
from typing import get_origin

import numpy as np
import pytest
import torch

import anybit
from checkpoints import ROOT


def test_results_are_of_the_kind_that_went_in():
    assert isinstance(anybit.relu(np.ones(2, np.float16)), np.ndarray)
    result = anybit.add(torch.ones(2, requires_grad=True), np.ones(2, np.float32))
    assert torch.equal(result, torch.full((2,), 2.0))
    result += 1  # It is writable.


@pytest.mark.parametrize("ones", [torch.ones, lambda n: np.ones(n, np.float32)])
def test_contiguous_input_is_not_copied_and_results_are_freed(ones):
    x = ones(1 << 20)
    before = anybit.get_active_memory()
    anybit.reset_peak_memory()
    assert anybit.matmul(x, x) == 1 << 20
    assert anybit.get_peak_memory() - before < 1024
    result = anybit.relu(x)
    assert anybit.get_active_memory() - before >= 4 << 20
    del result
    assert anybit.get_active_memory() == before


def test_read_only_and_misaligned_input_can_be_read_but_not_written():
    data = np.frombuffer(b"\0" + np.float32([-1, 2]).tobytes(), np.float32, offset=1)
    assert anybit.relu(data).tolist() == [0, 2]
    with pytest.raises(anybit.InvalidArgument, match="param is read-only"):
        anybit.optimizer_step(data, data, anybit.make_optimizer_state("lion", data))


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ([1.0], "of type list"),
        (np.ones(2), "float64"),
        (torch.ones(2).bool(), "bool"),
        (np.ones(2, ">f4"), "of type"),
    ],
)
def test_what_cannot_be_an_input_is_named(x, cause):
    with pytest.raises(anybit.InvalidArgument, match=f"relu: x is {cause}"):
        anybit.relu(x)


def test_autograd_notices_an_update_in_place():
    param = torch.ones(3, requires_grad=True)
    loss = (param * param).sum()
    anybit.optimizer_step(torch.ones(3), param, anybit.make_optimizer_state("adam", param))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_gil_is_released():
    """With switching turned off, this thread gets its turn only where the other lets go."""
    x = np.ones((1500, 1500), np.float32)
    anybit.matmul(x[:1], x)
    finished = []
    worker = threading.Thread(
        target=lambda: finished.extend(anybit.matmul(x, x)[0, 0] for _ in range(5))
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker.start()
        assert len(finished) < 5
    finally:
        sys.setswitchinterval(interval)
        worker.join()


def test_everything_public_has_a_docstring():
    for name in set(anybit.__all__) - {"__version__"}:
        if get_origin(getattr(anybit, name)):  # A type's alias cannot have one.
            continue
        # Dataclasses and nanobind make one up from the signature.
        lines = (inspect.getdoc(getattr(anybit, name)) or "").splitlines()
        assert [line for line in lines if line and not line.startswith(f"{name}(")], name


def test_the_example():
    result = subprocess.run(
        [sys.executable, ROOT / "examples/generate.py"], capture_output=True, text=True, check=True
    )
    assert result.stdout.startswith("NF4 is off by ")
    assert "Paris" in result.stdout
