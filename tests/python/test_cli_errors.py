"""Bad input gives one line that names the cause, a non-zero status and no traceback."""

import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints import edit_json
from command import ANYBIT, anybit_command, assert_one_line_error


def test_missing_folder(tmp_path):
    assert_one_line_error(anybit_command("run", tmp_path / "no", "Hi"), "no does not exist")
    result = anybit_command("run", "nobody/nothing", "Hi", HF_HUB_OFFLINE="1")
    assert_one_line_error(result, "nobody/nothing does not exist", "hub")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: data + b"\0", "inconsistent"),
        (lambda data: data.replace(b"[256,64]", b"[256,65]"), "66560 bytes apart"),
        (lambda data: data.replace(b"model.norm", b"model.nerm"), "model.norm.weight is missing"),
    ],
)
def test_damaged_weights(tiny, damage, cause):
    file = tiny / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert_one_line_error(anybit_command("run", tiny, "Hi"), tiny.name, cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, '"mamba", but the supported architectures are: llama'),
        ({"intermediate_size": 32}, "gate_proj.weight has shape [64, 64], but config.json calls"),
        ({"hidden_size": "big"}, 'hidden_size is "big"'),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_hidden_layers": None}, "num_hidden_layers is missing"),
    ],
)
def test_wrong_config(tiny, change, cause):
    edit_json(tiny / "config.json", **change)
    assert_one_line_error(anybit_command("run", tiny, "Hi"), cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_file_that_is_not_json(tiny, name):
    (tiny / name).write_text("{oops")
    assert_one_line_error(anybit_command("run", tiny, "Hi"), name, "valid")


def test_nan_in_the_weights(tiny):
    weights = load_file(tiny / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan
    save_file(weights, tiny / "model.safetensors")
    assert_one_line_error(anybit_command("run", tiny, "Hi", "--json"), "nan")


def test_a_template_cannot_leave_its_sandbox(tiny):
    (tiny / "chat_template.jinja").write_text("{{ ''.__class__.__mro__ }}")
    assert_one_line_error(anybit_command("run", tiny, "Hi"), "chat template", "unsafe")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "the prompt is empty"),
        (["-"], "the prompt is empty"),
        (["x" * 201], "201 tokens, but the model's context length is 200"),
        (["caf\udce9"], "not UTF-8"),
        (["Hi", "--system", "Be"], "no chat template"),
        (["Hi", "--temperature", "-1"], "temperature is -1"),
        (["Hi", "--top-p", "1.5"], "top_p is 1.5"),
        (["Hi", "--max-tokens", "9" * 30], "max_tokens"),
        (["Hi", "--threads", "0"], "--threads"),
        (["Hi", "--quant", "q5"], "nf4"),
        (["Hi", "--backend", "tpu"], "cpu, reference"),
    ],
)
def test_bad_arguments(tiny, arguments, cause):
    assert_one_line_error(anybit_command("run", tiny, *arguments), cause)


@pytest.mark.parametrize("name", ["TENSOR_BACKEND", "CPU_TARGET", "NUM_THREADS"])
def test_bad_environment(tiny, name):
    for command in (["info"], ["run", tiny, "Hi"]):
        result = anybit_command(*command, **{f"ANYBIT_{name}": "2x"})
        assert_one_line_error(result, f"ANYBIT_{name} is '2x'", "must be")


def test_bad_text_for_perplexity(tiny, tmp_path):
    assert_one_line_error(anybit_command("perplexity", tiny, tmp_path / "no"), "cannot read")
    assert_one_line_error(anybit_command("perplexity", tiny, "-", stdin=b"x"), "2 tokens")
    assert_one_line_error(anybit_command("perplexity", tiny, "-", stdin=b"a\xff"), "UTF-8")


def test_an_option_cannot_be_abbreviated(tiny):
    assert_one_line_error(anybit_command("run", tiny, "Hi", "--temp", 0), "--temp")


@pytest.mark.parametrize("command", ["run", "perplexity"])
def test_closed_standard_input(tiny, command):
    closing = ["sh", "-c", 'exec "$@" <&-', "sh", ANYBIT, command, tiny, "-"]
    assert_one_line_error(subprocess.run(closing, capture_output=True), "standard input is closed")
