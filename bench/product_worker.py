"""Times one engine's product. Usage: product_worker.py ENGINE THREADS.

Each input line is a number of rows, and is answered with the milliseconds of a product. The 4-bit
engines go through over 100 MB of weights, so that those come from memory and not from cache.
"""

import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIDE = 4096
BLOCK = 64
COPIES = 12
Matrix = NDArray[np.float32]
Product = Callable[[Matrix], object]
RANDOM = np.random.default_rng(0)


def _matrix(rows: int, columns: int) -> Matrix:
    return RANDOM.standard_normal((rows, columns), np.float32)


def _anybit(
    precision: str, threads: int, block: int = BLOCK, dtype: str = "float32"
) -> list[Product]:
    """With the weights packed once, as in a model, and as ONNX Runtime packs its own."""
    import anybit

    anybit.set_num_threads(threads)
    op = anybit._core.product_op("nf4", shape=(SIDE, SIDE), precision=precision, group=block)
    # Plans would share equal weights.
    weights = (
        anybit.quantize_4bit(_matrix(SIDE, SIDE).astype(dtype), blocksize=block)
        for _ in range(COPIES)
    )
    x = _matrix(256, SIDE)
    return [anybit._core.PlannedOp(op, [x, None, w.packed, w.absmax]) for w in weights]


def _dense(threads: int) -> list[Product]:
    import anybit

    anybit.set_num_threads(threads)
    b = _matrix(1024, 1024)
    return [lambda a: anybit.matmul(a, b)]


def _torch(threads: int) -> list[Product]:
    import torch

    torch.set_num_threads(threads)
    b = torch.from_numpy(_matrix(1024, 1024))
    return [lambda a: torch.from_numpy(a) @ b]


def _onnx(op: str, layout: tuple[int, ...], threads: int, **attributes: int) -> list[Product]:
    """One session with all the copies side by side, since sessions would each spin a pool."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = [], []
    for i in range(COPIES):
        constants += [
            numpy_helper.from_array(RANDOM.integers(0, 256, layout, np.uint8), f"codes{i}"),
            numpy_helper.from_array(np.abs(_matrix(1, SIDE * SIDE // BLOCK)[0]), f"scales{i}"),
        ]
        inputs = ["x", f"codes{i}", f"scales{i}"]
        settings: dict[str, Any] = {"K": SIDE, "N": SIDE, "block_size": BLOCK} | attributes
        nodes.append(helper.make_node(op, inputs, [f"y{i}"], domain="com.microsoft", **settings))
    x, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", SIDE])
        for name in ["x", *(f"y{i}" for i in range(COPIES))]
    )
    model = helper.make_model(
        helper.make_graph(nodes, op, [x], outputs, constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [lambda x: session.run(None, {"x": x})] + [lambda _: None] * (COPIES - 1)


def _mlx(_threads: int) -> list[Product]:
    """Its CPU kernel has one thread."""
    import mlx.core as mx

    def multiply(stored: Any, x: Matrix) -> None:
        mx.eval(mx.quantized_matmul(mx.array(x), *stored, group_size=BLOCK, bits=4))

    stored = mx.quantize(mx.array(_matrix(SIDE, SIDE)), group_size=BLOCK, bits=4)
    return [partial(multiply, stored)]  # It is far from being bound by memory.


ENGINES: dict[str, Callable[[int], list[Product]]] = {
    "fast": partial(_anybit, "fast"),
    "fast32": partial(_anybit, "fast", block=32),
    "half": partial(_anybit, "fast", dtype="float16"),
    "half32": partial(_anybit, "fast", block=32, dtype="float16"),
    "exact": partial(_anybit, "exact"),
    "dense": _dense,
    "torch": _torch,
    "nbits": partial(
        _onnx, "MatMulNBits", (SIDE, SIDE // BLOCK, BLOCK // 2), bits=4, accuracy_level=4
    ),
    "bnb4": partial(_onnx, "MatMulBnb4", (SIDE * SIDE // 2,), quant_type=1),
    "mlx": _mlx,
}


def main() -> None:
    engine, threads = sys.argv[1:]
    products = ENGINES[engine](int(threads))
    for line in sys.stdin:
        x = _matrix(int(line), 1024 if engine in ("dense", "torch") else SIDE)
        start = time.perf_counter()
        for rounds in itertools.count(1):
            for product in products:
                product(x)
            if (elapsed := time.perf_counter() - start) > 0.2:
                print(1000 * elapsed / rounds / len(products), flush=True)
                break


if __name__ == "__main__":
    main()
