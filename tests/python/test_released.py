"""Every later commit opens and runs what a release wrote. tests/released/README.md has the list."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import anybit
from checkpoints import ROOT, edit_json
from command import anybit_command, anybit_json, assert_one_line_error, run
from oracle import load_oracle, oracle_logits, relative_error

RELEASED = ROOT / "tests/released/0.1.0"
SECOND = ROOT / "tests/released/54d066e"
TEXT = "Kept from the first release."


def exact_error(folder, oracle):
    model = anybit.load(folder, precision="exact")
    tokens = model.tokenizer.encode(TEXT)
    return relative_error(model.session().feed_all(tokens), oracle_logits(oracle, tokens))


def test_the_4_bit_checkpoint():
    assert exact_error(RELEASED / "nf4", load_oracle(RELEASED / "nf4")) < 1e-4


def test_the_8_bit_checkpoint(tmp_path):
    """The oracle gets its weights in floats, since bitsandbytes would round the inputs too."""
    plain = shutil.copytree(RELEASED / "int8", tmp_path / "plain")
    stored = load_file(plain / "model.safetensors")
    weights = {name: tensor for name, tensor in stored.items() if name.endswith(".weight")}
    for name, codes in weights.items():
        if codes.dtype == torch.int8:
            weights[name] = codes * stored[name.removesuffix("weight") + "SCB"][:, None] / 127
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    edit_json(plain / "config.json", quantization_config=None)
    assert exact_error(RELEASED / "int8", load_oracle(plain)) < 1e-4


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_saved_session(backend):
    model = anybit.load(RELEASED / "nf4", backend=backend)
    session = model.resume(RELEASED / "saved.session")
    tokens = model.tokenizer.encode(TEXT)
    assert session.tokens == tokens
    assert (session.feed([7]) == model.session().feed([*tokens, 7])).all()


def test_the_prefix_cache(tmp_path):
    cache = ("--cache-dir", shutil.copytree(RELEASED / "cache", tmp_path / "cache"))
    (entry,) = anybit_json("cache", "list", *cache)["entries"]
    assert entry["tokens"] == len(TEXT) + 3
    command = ("run", RELEASED / "nf4", TEXT, "--backend", "reference", "--max-tokens", 4)
    warm = anybit_json(*command, *cache)
    assert warm["reused_prefix_len"] == len(TEXT) - 1
    assert warm["tokens"] == anybit_json(*command, "--no-cache")["tokens"]


def test_the_output_of_batch_is_resumed_on_request(tmp_path):
    source, written = SECOND / "requests.jsonl", (SECOND / "answers.jsonl").read_bytes()
    (out := tmp_path / "out").write_bytes(written)
    command = ("batch", RELEASED / "nf4", source, out)
    assert_one_line_error(anybit_command(*command), "--resume-unchecked")
    for options in (["--resume-unchecked"], []):  # From then on, it is checked.
        assert anybit_command(*command, *options).returncode == 0
        assert out.read_bytes().startswith(written)
        assert [json.loads(line)["line"] for line in out.read_text().splitlines()] == [1, 2, 3]


def test_the_example_plugin_with_its_own_header(tmp_path):
    source, plugin = RELEASED / "plugin", tmp_path / "example.so"
    compiler = os.environ.get("CC", "cc")
    run(compiler, "-shared", "-fPIC", f"-I{source}", source / "example.c", "-o", plugin, "-lm")
    assert anybit_json("check", plugin)["ok"]
    command = ("run", RELEASED / "nf4", TEXT, "--max-tokens", 8, "--explain")
    result = anybit_json(*command, "--backend", "example", ANYBIT_BACKEND_PLUGINS=str(plugin))
    norms = [place for place in result["placements"] if place["op"] == "rms_norm"]
    assert [(place["backend"], place["nodes"]) for place in norms] == [("example", 3)]
    assert result["tokens"] == anybit_json(*command)["tokens"]
