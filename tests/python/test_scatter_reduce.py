import numpy as np
import pytest

import anybit

NUMPY = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@pytest.mark.parametrize(("rows", "updates", "width"), [(3, 1_000_000, 1), (50, 70, 9)])
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [(dtype, name) for dtype in (np.int32, np.int64) for name in NUMPY]
    + [(np.float32, name) for name in ("sum", "min", "max")],
)
def test_matches_numpy(dtype, reduction, rows, updates, width):
    random = np.random.default_rng(0)
    limit = 9 if dtype == np.float32 else np.iinfo(dtype).max
    x = random.integers(-limit, limit, (rows, width)).astype(dtype)
    values = random.integers(-limit, limit, (updates, width)).astype(dtype)
    index = random.integers(0, rows, updates)
    expected = x.copy()
    NUMPY[reduction].at(expected, index, values)
    np.testing.assert_array_equal(anybit.scatter_reduce(x, index, values, reduction), expected)


def test_bad_input_is_named():
    x = np.zeros(2, np.float32)
    for arguments, cause in [
        ((x, np.array([0, 2]), x), "index holds 2, but x has 2 rows"),
        ((x, np.array([0]), x), r"values is f32\[2\], but must be f32\[1\]"),
        ((x, np.array([0, 1]), x, "xor"), "i32 or i64 for the reduction 'xor'"),
        ((x, np.array([0, 1]), x, "mean"), "one of: sum, min, max, and, or, xor"),
    ]:
        with pytest.raises(anybit.InvalidArgument, match=cause):
            anybit.scatter_reduce(*arguments)
