"""The conformance kit, the bounds and the atomics on `cuda`, and faults that are planted there."""

import json

import pytest

from card import TILINGS, emulated
from command import anybit_command, anybit_json, assert_one_line_error, run
from documented import documented, found_in
from plugin_builds import BUILD


def options_for(ops):
    return [word for op in ops for word in ("--op", op)]


def test_passes_the_whole_kit_and_has_the_documented_ops():
    # By name, since a check of all ops would go on to time the card.
    ops = [line.partition("(")[0] for line in anybit_json("check", "--list")["ops"]]
    report = anybit_json("check", "cuda", *options_for(ops))
    assert sum(counts["passed"] for counts in report["ops"].values()) > 2000
    table = documented("op")
    assert found_in(report) == {op: table[op]["opencl, cuda, sycl"].split(":")[0] for op in table}


@pytest.mark.parametrize("tiling", TILINGS)
def test_every_tiling_passes_the_kit(tiling):
    options = ("--seed", 2 + TILINGS.index(tiling), "--op", "fused_linear")
    assert anybit_json("check", "cuda", *options, ANYBIT_CUDA_TILING=tiling)["ok"]


def test_an_unknown_tiling_is_refused():
    result = anybit_command("check", "cuda", "--op", "relu", ANYBIT_CUDA_TILING="rows9")
    assert_one_line_error(result, "ANYBIT_CUDA_TILING is 'rows9'", "rows8, rows16")


@emulated
@pytest.mark.parametrize("capability", ["75", "86"])
def test_older_cards_pass_within_their_limits(capability):
    """The first lacks our `mma`, and neither has dependent launch or much shared memory."""
    ops = options_for(["fused_linear", "paged_attention", "causal_conv"])
    report = anybit_json("check", "cuda", *ops, CUDA_EMULATOR_CAPABILITY=capability)
    assert report["runtime"] == f"cuda (emulated sm_{capability})"
    assert report["ok"]


@emulated
def test_a_card_that_is_too_old_is_named():
    result = anybit_command("check", "cuda", CUDA_EMULATOR_CAPABILITY="61")
    assert_one_line_error(result, "no code for a card of compute capability 6.1")


@pytest.mark.parametrize("program", ["cuda_bounds_test", "cuda_atomics_test"])
def test_the_programs_of_tests_pass(program):
    assert "PASSED" in run(BUILD / "bin" / program, "--gtest_brief")


# Which kernels, what in their PTX becomes what, and how that is found out.
FAULTS = {
    "no wait for a copy": ("affine4_.*", r"cp.async.wait_group \d+;", "", "not been waited for"),
    "too short a wait": ("affine4_.*", "wait_group 2", "wait_group 3", "not been waited for"),
    "no barrier of the warp": ("lookup_rows8", r"bar.warp.sync\s+-1;", "", "race in shared memory"),
    "no barrier of the block": ("round_rows", r"bar.sync\s+0;", "", "race in shared memory"),
    "no wait for earlier kernels": ("lookup_.*", "griddepcontrol.wait;", "", "dependent launch"),
    "a misaligned load": ("lookup_rows8", r"(ld.global.v4.u32.*\[%rd\d+)\]", "$1+8]", "misaligned"),
    "a store out of bounds": (
        "round_rows",
        r"(st.global.[fu]32\s+\[%rd\d+)\]",
        "$1+1000000000]",
        "out of bounds",
    ),
    "a forgotten store": ("round_rows", r"st.global.[fu]32.*;", "", "nan at index"),
    "swapped operands": (
        "lookup_.*",
        r"(mma.*?\}, \{)(%r\d+), (%r\d+)",
        "$1$3, $2",
        "but must have",
    ),
    "another order of summing": (
        "lookup_rows8",
        r"add.rn.f32",
        "add.rz.f32",
        "with only 1 of its rows",
    ),
}


@emulated
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_is_planted_in_a_real_kernel_is_found(fault):
    *edit, sign = FAULTS[fault]
    options = ("check", "cuda", "--op", "fused_linear", "--json")
    result = anybit_command(*options, CUDA_EMULATOR_EDIT="\n".join(edit))
    assert result.returncode == 1
    failures = json.loads(result.stdout)["ops"]["fused_linear"]["failures"]
    assert any(sign in failure for failure in failures), failures[:3]
