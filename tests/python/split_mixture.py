"""A mixture on a device that has room for only some of its experts."""

from collections import Counter

import numpy as np
import pytest

import anybit
from families import FAMILIES
from seeded import TOKENS

LARGE_MIXTURE = FAMILIES["qwen3-moe"] | {
    "num_hidden_layers": 6,
    "head_dim": 32,
    "num_experts": 48,
    "moe_intermediate_size": 256,
    "max_position_embeddings": 128,
}


def check_split_mixture(folder, backend, limit, **options):
    """The device has `limit` bytes free, and `options` are those of `load`. Gives logits."""
    tokens = TOKENS[:12]
    held = anybit.get_memory_by_device().get(backend, {"active": 0})["active"]
    previous = anybit.set_memory_limit(limit + held)
    try:
        with pytest.warns(UserWarning, match="does not fit the device"):
            model = anybit.load(folder, backend=backend, **options)
    finally:
        anybit.set_memory_limit(previous)
    nodes = Counter()
    for place in model.placements:
        nodes[place["op"], place["backend"]] += 0 if place["folded"] else place["nodes"]
    # Whole layers of experts are on the CPU, and nothing else is.
    layers = nodes["mix_experts", "cpu"]
    assert 0 < layers < 6, nodes
    on_cpu = {op: count for (op, where), count in (+nodes).items() if where == "cpu"}
    assert on_cpu == {"routed_matmul": 3 * layers} | dict.fromkeys(
        ["silu", "mul", "mix_experts"], layers
    )

    got = model.session().feed_all(tokens)
    session = model.session()
    if backend != "mlx":  # Its bits depend on the batch.
        assert np.array_equal([session.feed([token]) for token in tokens], got)
    return got
