"""That it runs and adds up. How fast anything is, no test says."""

import pytest

from command import anybit_command, anybit_json, assert_one_line_error


def test_without_a_model():
    report = anybit_json("bench", "--threads", 1)
    assert "1 thread" in report["cpu"]
    one, many = report["results"]
    assert one["rate"] * one["value"] / 1000 == pytest.approx(4096**2 * (1 / 2 + 4 / 64))
    assert many["share"] == pytest.approx(many["rate"] / report["limits"]["integer"])
    assert_one_line_error(anybit_command("bench", "--quant", "int8"), "need a MODEL")


def test_with_a_model(tiny):
    prompt, _ = anybit_json("bench", tiny, "--precision", "exact")["results"]
    # With one layer, only q, k and v are computed for every token.
    assert prompt["rate"] / prompt["value"] == pytest.approx(3 * 64 * 64)
    assert b"% of the memory read" in anybit_command("bench", tiny).stdout
