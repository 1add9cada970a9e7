"""What the compiler has made of the kernels, for each architecture, as NVIDIA's tools show it."""

import os
import re
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from card import TILINGS
from command import run
from plugin_builds import BUILD

TOOLS = Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin")
BINARY = BUILD / "ext/cuda/anybit_cuda.cu.fatbin"
DECODERS = [*(f"affine{bits}" for bits in (2, 3, 4, 5, 6, 8)), "lookup", "fp8", "floats"]
ON_TENSOR_CORES = {f"{decoder}_{tiling}" for decoder in DECODERS for tiling in TILINGS} | {
    "attend_tile_f16",
    "attend_tile_i8",
}
# These keep an array in local memory on purpose: for huge angles, and for rows of odd lengths.
WITH_ARRAYS = {"rope_table", "unaligned_one_row", "unaligned_rows"}
ARCHITECTURES = re.search(
    r"ANYBIT_CUDA_ARCHITECTURES:STRING=(.*)", (BUILD / "CMakeCache.txt").read_text()
)[1].split(";")


def dump(architecture, option):
    path = f"{TOOLS}:{os.environ['PATH']}"
    return run(TOOLS / "cuobjdump", "-arch", f"sm_{architecture}", option, BINARY, PATH=path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_kernel_spills_registers(architecture):
    stacks = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", dump(architecture, "-res-usage"))
    assert len(stacks) > (100 if int(architecture) >= 80 else 45)
    assert {name for name, stack in stacks if stack != "0"} <= WITH_ARRAYS


def test_products_and_attention_have_matrix_instructions_from_8_0_on():
    with ThreadPoolExecutor() as pool:
        listings = pool.map(lambda architecture: dump(architecture, "-sass"), ARCHITECTURES)
    for architecture, listing in zip(ARCHITECTURES, listings, strict=True):
        kernels = dict(part.split(None, 1) for part in listing.split("Function : ")[1:])
        found = {name for name, code in kernels.items() if "HMMA.16816.F32" in code}
        assert found == (ON_TENSOR_CORES if int(architecture) >= 80 else set()), architecture
