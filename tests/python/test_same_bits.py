"""What lets a user check the promise of the same bits. tests/api has the digests themselves."""

import json
import re

import pytest

import anybit
from checkpoints import ROOT
from command import anybit_json
from serving import serve

PROMISED = [name for name in anybit.cpu_targets() if name.startswith(("AVX", "NEON"))]
SAMPLED = {"prompt": "Hi", "max_tokens": 8, "temperature": 1, "seed": 3, "logprobs": 2}


@pytest.mark.parametrize("target", anybit.cpu_targets()[: len(PROMISED) + 1])
def test_check_holds_each_instruction_set_to_the_record_or_says_why_not(target):
    report = anybit_json("check", "--op", "digests", "--op", "relu", ANYBIT_CPU_TARGET=target)
    assert ("digests" in report["ops"]) == (target in PROMISED)
    assert ("the same bits" if target in PROMISED else "bits of its own") in report["verdict"]


def answered(model, *options, **environment):
    with serve(model, *options, **environment) as server:
        whole = server.http.post("/v1/completions", json=SAMPLED).json()
        lines = server.http.post(
            "/v1/completions", json=SAMPLED | {"stream": True}
        ).text.splitlines()
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]
    assert {chunk["system_fingerprint"] for chunk in chunks} == {whole["system_fingerprint"]}
    return whole["system_fingerprint"], whole["choices"]


def test_equal_fingerprints_mean_equal_answers(tiny):
    usual = answered(tiny)
    least = (PROMISED or anybit.cpu_targets())[-1]
    moved = tiny.rename(tiny.with_name("another name"))
    assert answered(moved, "--threads", 1, ANYBIT_CPU_TARGET=least) == usual
    for options in (("--precision", "exact"), ("--backend", "reference")):
        fingerprint, choices = answered(moved, *options)
        assert fingerprint != usual[0]
        assert choices != usual[1]


def test_no_result_comes_from_the_c_library_or_an_approximate_instruction():
    """The reference is the oracle, and so keeps them."""
    names = "exp2?|expm1|log(?:2|10|1p)?|pow|a?(?:sin|cos|tan)h?|atan2|erfc?|cbrt|hypot"
    forbidden = re.compile(
        rf"std::(?:{names})f?\(|std::\w+_distribution<|hn::(?:Approximate\w+|SumOfLanes\(df)"
    )
    sources = [
        file
        for folder in ("src", "include")
        for file in (ROOT / folder).rglob("*pp")
        if not {"reference", "conformance"} & set(file.relative_to(ROOT).parts)
    ]
    assert len(sources) > 50
    assert not {file: found for file in sources if (found := forbidden.findall(file.read_text()))}
