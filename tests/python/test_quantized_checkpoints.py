"""Checkpoints that transformers and bitsandbytes saved, and those that `anybit quantize` writes."""

import codecs
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from bitsandbytes.nn import Linear8bitLt
from safetensors.torch import load_file, save_file

import anybit
from command import anybit_command, anybit_json, assert_one_line_error
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded

WIDE = LLAMA | {"intermediate_size": 320}
LAYER = "model.layers.0.mlp.up_proj"
KINDS = {
    "nf4": (WIDE, "nf4", {}),
    "fp4": (WIDE, "fp4", {}),
    "double": (WIDE, "nf4", {"bnb_4bit_use_double_quant": True}),
    "fp4-double-f32": (
        WIDE,
        "fp4",
        {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.float32},
    ),
    "bf16-storage": (WIDE, "nf4", {"bnb_4bit_quant_storage": torch.bfloat16}),
    "mixed": (WIDE, "nf4", {"llm_int8_skip_modules": ["lm_head", "down_proj", "model.layers.1"]}),
    "quantized-head": (WIDE, "nf4", {"llm_int8_skip_modules": ["o_proj"]}),
    "odd-rows": (LLAMA, "nf4", {}),
    "gpt2": (GPT2 | {"n_embd": 64}, "nf4", {}),
}


def saved_by_transformers(folder, config, quant, settings):
    model = load_oracle(save_seeded(folder / "original", config), quant, **settings)
    model.save_pretrained(folder / "saved", max_shard_size="60KB" if config is WIDE else "1GB")
    return folder / "saved", model


@pytest.mark.parametrize("kind", KINDS)
def test_runs_as_stored(tmp_path, kind):
    folder, oracle = saved_by_transformers(tmp_path, *KINDS[kind])
    expected = oracle_logits(oracle, TOKENS)
    for asked in ("none", "nf4", "int8"):
        assert relative_error(logits(folder, asked), expected) < 1e-4
    model = anybit.load(folder, quant="int8")
    assert (model.quant, model.already_quantized) == (KINDS[kind][1], True)
    assert relative_error(model.session().feed_all(TOKENS), expected) < 0.03


@pytest.mark.parametrize("config", [WIDE, GPT2], ids=["llama", "gpt2"])
def test_int8_runs_on_its_stored_weights(tmp_path, config):
    folder, oracle = saved_by_transformers(tmp_path, config, "int8", {})
    ours = logits(folder)
    # bitsandbytes also rounds the activations to 8 bits, which anybit's product has no need of.
    assert relative_error(ours, oracle_logits(oracle, TOKENS)) < 0.15
    for layer in oracle.modules():
        if isinstance(layer, Linear8bitLt):
            weight = layer.state.CB * layer.state.SCB[:, None] / 127
            layer.forward = lambda x, w=weight, b=layer.bias: torch.nn.functional.linear(x, w, b)
    assert relative_error(ours, oracle_logits(oracle, TOKENS)) < 1e-4


def edit_state(tensors, **changes):
    key = f"{LAYER}.weight.quant_state.bitsandbytes__nf4"
    text = json.dumps(json.loads(bytes(tensors[key].tolist())) | changes)
    tensors[key] = torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda t: t.pop(f"{LAYER}.weight.absmax"), "absmax is missing"),
        (lambda t: t.update({f"{LAYER}.weight.absmax": torch.ones(3)}), r"absmax is f32\[3\]"),
        (lambda t: t.update({f"{LAYER}.weight": torch.ones(3)}), "but must be 2048 bytes"),
        (lambda t: t[f"{LAYER}.weight.quant_map"].mul_(2), "not the codebook of nf4"),
        (lambda t: edit_state(t, blocksize=100), "blocksize is 100"),
        (lambda t: edit_state(t, shape=[32, 128]), r"shape is \[32,128\]"),
        (lambda t: edit_state(t, quant_type="af4"), "af4"),
        (lambda t: edit_state(t, nested_offset=1, nested_blocksize=64), "nested_blocksize is 64"),
    ],
)
def test_a_damaged_layer_is_named(tiny, tmp_path, damage, cause):
    anybit.quantize(tiny, tmp_path / "out")
    tensors = load_file(tmp_path / "out/model.safetensors")
    damage(tensors)
    save_file(tensors, tmp_path / "damaged")
    (tmp_path / "damaged").rename(tmp_path / "out/model.safetensors")
    with pytest.raises(anybit.Error, match=f"{LAYER}.*{cause}"):
        anybit.load(tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("quant", "double"), [("nf4", False), ("nf4", True), ("fp4", True)])
@pytest.mark.parametrize(
    "config",
    [WIDE | {"model_type": "qwen2", "tie_word_embeddings": True}, LLAMA, GPT2],
    ids=["qwen2", "llama", "gpt2"],
)
def test_transformers_loads_what_we_write(tmp_path, config, quant, double, dtype):
    original = save_seeded(tmp_path / "original", config, dtype, max_shard_size="60KB")
    anybit.quantize(original, tmp_path / "out", quant=quant, double_quant=double)
    ours = logits(tmp_path / "out")
    oracle = load_oracle(tmp_path / "out")
    assert oracle.is_loaded_in_4bit
    assert relative_error(ours, oracle_logits(oracle, TOKENS)) < 1e-4
    if double:
        assert relative_error(ours, logits(original, quant)) < 0.1
    else:
        np.testing.assert_array_equal(ours, logits(original, quant))


def test_transformers_loads_our_int8_as_its_own(tmp_path):
    original = save_seeded(tmp_path / "original", WIDE, torch.float16)
    anybit.quantize(original, tmp_path / "out", quant="int8")
    np.testing.assert_array_equal(logits(tmp_path / "out"), logits(original, "int8"))
    load_oracle(original, "int8").save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "theirs"))
    assert ours.keys() == theirs.keys()
    for name in ours:  # bitsandbytes scales in f16, which moves a code here and there.
        assert (ours[name].float() - theirs[name].float()).abs().max() <= (
            ours[name].dtype == torch.int8
        )
    loaded = oracle_logits(load_oracle(tmp_path / "out"), TOKENS)
    assert relative_error(loaded, logits(original, "int8")) < 0.15


def test_real_checkpoints_round_trip_a_tensor_at_a_time(real_checkpoint, tmp_path):
    script = "import anybit, sys; anybit.quantize(*sys.argv[1:]); print(anybit.get_peak_memory())"
    peak = subprocess.check_output([sys.executable, "-c", script, real_checkpoint, tmp_path])
    assert int(peak) < (real_checkpoint / "model.safetensors").stat().st_size / 3
    ours = logits(tmp_path)
    np.testing.assert_array_equal(ours, logits(real_checkpoint, "nf4"))
    assert relative_error(ours, oracle_logits(load_oracle(tmp_path), TOKENS)) < 1e-4


def test_the_command(tiny, tmp_path):
    out = tmp_path / "new é/out"
    tokenizer = (tiny / "tokenizer.json").read_bytes()
    (tiny / "tokenizer.json").write_bytes(codecs.BOM_UTF8 + tokenizer)
    (tiny / "modeling.py").write_text("raise SystemExit")
    assert anybit_command("quantize", tiny, f"{out}/", "--quant", "FP4").returncode == 0
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer.json"]  # noqa: PTH208
    assert (out / "tokenizer.json").read_bytes() == tokenizer
    expected = anybit_json("run", tiny, "Hi", "--quant", "fp4")["tokens"]
    assert anybit_json("run", out, "Hi")["tokens"] == expected
    assert b"already fp4" in anybit_command("run", out, "Hi", "--quant", "nf4").stderr

    assert_one_line_error(anybit_command("quantize", tiny, out), "already exists")
    assert_one_line_error(anybit_command("quantize", tiny, tiny), "already exists")
    assert_one_line_error(anybit_command("quantize", out, tmp_path / "again"), "already quantized")
    result = anybit_command("quantize", tiny, tmp_path / "no", "--quant", "int8", "--double-quant")
    assert_one_line_error(result, "not int8")
    assert {path.name for path in tmp_path.iterdir()} == {tiny.name, "new é"}


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit(3)"])
def test_an_interrupted_quantize_leaves_nothing_to_misread(tiny, tmp_path, ending):
    out = tmp_path / "parent/out"
    script = f"""
import os, sys
from anybit import _core
def progress(done, total):
    if done > total * 0.7:
        {ending}
_core.quantize_checkpoint(*sys.argv[1:], "nf4", False, progress)
"""
    status = subprocess.run([sys.executable, "-c", script, tiny, out], check=False).returncode
    left = list(out.parent.iterdir())
    assert len(left) == (status == -signal.SIGKILL)
    for folder in (out, *left):
        with pytest.raises(anybit.FileError):
            anybit.load(folder)
    anybit.quantize(tiny, out)
    assert list(out.parent.iterdir()) == [out]


def test_an_empty_folder_is_filled_and_not_replaced(tiny, tmp_path, monkeypatch):
    out = tmp_path / "private"
    out.mkdir(0o700)
    before = out.stat()
    monkeypatch.chdir(out)
    assert anybit_command("quantize", tiny, ".").returncode == 0
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert len(list(out.iterdir())) == 3
    assert anybit.load(".").already_quantized
