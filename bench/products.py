"""Single products beside ONNX Runtime, MLX and PyTorch."""

from collections.abc import Iterator

from comparison import Comparison
from settings import Settings
from worker import Worker

# The name; our engine and the peer's, as product_worker.py knows them; the peer; targets by rows.
WORK: list[tuple[str, str, str, str, dict[int, float]]] = [
    ("NF4 fast", "fast", "nbits", "ONNX Runtime MatMulNBits", {1: 1.2, 8: 1.3, 256: 1.4}),
    ("NF4 fast in blocks of 32", "fast32", "fast", "blocks of 64", {1: 0.9, 8: 0.9, 256: 0.9}),
    ("the same from f16 weights", "half32", "half", "blocks of 64", {1: 0.9}),
    ("NF4 exact", "exact", "bnb4", "ONNX Runtime MatMulBnb4", {1: 5, 8: 3, 256: 1.2}),
    ("NF4 exact", "exact", "mlx", "MLX quantized_matmul", {1: 1, 8: 1}),
    ("f32 matmul 1024 x 1024", "dense", "torch", "PyTorch", {1024: 0.9}),
]
ROUNDS = 15


def comparisons(settings: Settings) -> Iterator[Comparison]:
    for name, our_engine, their_engine, peer, targets in WORK:
        with (
            Worker("product_worker.py", our_engine, settings.threads) as ours,
            Worker("product_worker.py", their_engine, settings.threads) as theirs,
        ):
            for rows, target in targets.items():
                samples = [(ours.ask(rows), theirs.ask(rows)) for _ in range(ROUNDS + 1)][1:]
                label = f"{name}, {rows} row{'s' * (rows > 1)}"
                yield Comparison.of_pairs(label, peer, "ms", samples, target)
