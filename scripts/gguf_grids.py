"""Prints src/io/gguf/grids.hpp: the grids of GGUF's IQ types, as `VectorCodes` lays them out."""

import numpy as np
from gguf import quants

HEAD = """\
// The grids of GGUF's IQ types. They are Iwan Kawrakow's design, and part of the format. This file
// is printed by scripts/gguf_grids.py from the numbers in the `gguf` package, whose licence is MIT,
// copyright 2023 Georgi Gerganov. A code is the rank of a value among those of its grid.
#pragma once

#include <array>
#include <cstdint>

namespace anybit::io {

// clang-format off"""
TAIL = "// clang-format on\n\n}  // namespace anybit::io"


def table(name: str) -> str:
    kind = getattr(quants, name)
    kind.init_grid()
    values = kind.grid.reshape(kind.grid.shape[-2:])
    weight = np.arange(values.shape[1])
    shifts = weight % 2 * 8 + weight // 2 * (16 // values.shape[1])
    entries = (np.searchsorted(np.unique(values), values) << shifts).sum(axis=1)
    lines = [" ".join(f"{entry:5}," for entry in row) for row in entries.reshape(-1, 16)]
    constant = "kGrid" + name.title().replace("_", "")
    start = f"inline constexpr std::array<std::uint16_t, {len(entries)}> {constant}{{"
    return "\n    ".join([start, *lines]) + "\n};"


if __name__ == "__main__":
    names = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
    print(HEAD, *map(table, names), TAIL, sep="\n")
