"""MLX on a Mac's GPU, and the Metal atomics under contention. docs/backends.md says if they ran."""

import numpy as np
import pytest

from checkpoints import ROOT, SMOLLM
from command import anybit_json

pytestmark = pytest.mark.only_on("darwin")

THREADS, SLOTS, START = 1 << 18, 4, 1 << 21
EACH = THREADS // SLOTS
OPENING = """
using anybit::atomics::Order;
namespace a = anybit::atomics;
const uint i = thread_position_in_grid.x;
device T* slot = slots + i % 4;
const T value = values[i];
"""
RETRY = """
T old = a::load(slot, ORDER);
for (;;) {
  const a::Attempt<T> attempt = a::compare_and_swap(slot, old, T(old + 1), ORDER);
  if (attempt.success) break;
  old = attempt.old;
}
seen[i] = old;
"""


@pytest.fixture(params=["int32", "uint32", "float32"])
def dtype(request):
    return request.param


@pytest.fixture(params=["relaxed", "seq_cst"])
def contend(request, dtype):
    """Runs a statement on every thread. Gives the slots, and what each slot's threads found."""
    import mlx.core as mx

    def run(statement, values=1, start=START):
        kernel = mx.fast.metal_kernel(
            name="contend",
            input_names=["values"],
            output_names=["slots", "seen"],
            header=(ROOT / "ext/mlx/atomics.metal").read_text(),
            source=OPENING + statement.replace("ORDER", f"Order::{request.param}"),
        )
        slots, seen = kernel(
            inputs=[mx.array(np.full(THREADS, values, dtype))],
            template=[("T", getattr(mx, dtype))],
            grid=(THREADS, 1, 1),
            threadgroup=(256, 1, 1),
            output_shapes=[(SLOTS,), (THREADS,)],
            output_dtypes=[getattr(mx, dtype)] * 2,
            init_value=start,
            stream=mx.gpu,
        )
        return np.array(slots), np.array(seen).reshape(EACH, SLOTS)

    return run


def test_counting_gives_each_old_value_once(contend):
    for statement, step in [
        ("seen[i] = a::add(slot, value, ORDER);", 1),
        ("seen[i] = a::sub(slot, value, ORDER);", -1),
        (RETRY, 1),
    ]:
        slots, seen = contend(statement)
        assert (slots == START + step * EACH).all()
        assert (np.sort(START + step * np.arange(EACH)) == np.sort(seen, axis=0).T).all()


def test_swaps_form_one_chain(contend):
    values = START + 1 + np.arange(THREADS) // SLOTS
    slots, seen = contend("seen[i] = a::swap(slot, value, ORDER);", values)
    assert (START + np.arange(EACH + 1) == np.sort(np.vstack([seen, slots]), axis=0).T).all()


def test_the_extremes_and_the_bits(contend, dtype):
    values = np.random.default_rng(0).integers(1, 2 * START, THREADS)
    reductions = {"min": np.minimum, "max": np.maximum}
    if dtype != "float32":
        reductions |= {
            "bit_and": np.bitwise_and,
            "bit_or": np.bitwise_or,
            "bit_xor": np.bitwise_xor,
        }
    for name, oracle in reductions.items():
        slots, _ = contend(f"seen[i] = a::{name}(slot, value, ORDER);", values)
        assert (slots == oracle.reduce(values.reshape(EACH, SLOTS), initial=START)).all(), name


def test_mlx_on_metal_conforms_and_gives_the_tokens_of_the_cpu():
    report = anybit_json("check", "mlx", ANYBIT_MLX_DEVICE="gpu")
    assert report["ok"]
    assert report["runtime"].endswith("(gpu)")
    command = ("run", SMOLLM, "The capital of France is", "--precision", "exact", "--max-tokens", 8)
    on_metal = anybit_json(*command, "--backend", "mlx", ANYBIT_MLX_DEVICE="gpu")
    assert on_metal["tokens"] == anybit_json(*command, "--backend", "cpu")["tokens"]
