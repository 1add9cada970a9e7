"""Tuned checkpoints as the tools that they are for read them, and tuning as a job."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import anybit
from anybit.text.tokenizer import Tokenizer
from checkpoints import PROSE, byte_tokenizer
from command import anybit_command, anybit_json, assert_one_line_error
from families import GEMMA4, QWEN3_5, QWEN3_MOE
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded, train

TEXT = PROSE.read_text()
SHORT = {"calibration": TEXT[:12000], "calibration_tokens": 6000}
OTHER = TEXT[-1500:]
WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1}


def save(folder, settings):
    """Some inputs are much larger than others, as in a trained model."""
    save_seeded(folder, settings | {"vocab_size": 260})
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            parameter.data *= 0.3
        elif name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight")):
            parameter.data[::9] += 3
        parameter.data = parameter.data.half().float()  # So that F16 loses nothing.
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def kl_of(base, other):
    p, q = (torch.tensor(x).double().log_softmax(1) for x in (base, other))
    return float((p.exp() * (p - q)).sum(1).mean())


def kl_by_anybit(base, path):
    original = anybit.load(base, quant="none", precision="exact")
    return anybit.load(path, quant="nf4", precision="exact").perplexity(OTHER, against=original).kl


def test_the_divergence_is_that_of_the_logits(tmp_path):
    base = save(tmp_path / "base", LLAMA)
    (tmp_path / "text").write_text(OTHER[:300])
    tokens = Tokenizer(base).encode(OTHER[:300])
    windows = [tokens[:200][:-1], tokens[199:-1]]
    p, q = (
        np.concatenate([oracle_logits(load_oracle(base, quant), window) for window in windows])
        for quant in ("none", "nf4")
    )
    options = ("--against", base, "--window", 200, "--precision", "exact")
    got = anybit_json("perplexity", base, tmp_path / "text", *options, "--quant", "nf4")
    assert got["kl"] == pytest.approx(kl_of(p, q), rel=0.01)
    assert got["top1"] == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)), abs=0.01)
    same = anybit_json("perplexity", base, tmp_path / "text", *options, "--quant", "none")
    assert (same["kl"], same["top1"]) == (0, 1)
    save_seeded(tmp_path / "wider", LLAMA | {"vocab_size": 300})
    other = anybit_command("perplexity", base, tmp_path / "text", "--against", tmp_path / "wider")
    assert_one_line_error(other, "vocabularies differ")


@pytest.mark.parametrize("double_quant", [False, True])
def test_stock_bitsandbytes_runs_and_trains_a_tuned_checkpoint(tmp_path, double_quant):
    base = save(tmp_path / "base", LLAMA | {"intermediate_size": 192})
    made = anybit.quantize(base, tmp_path / "out", tune=True, double_quant=double_quant, **SHORT)
    assert made.bytes == (tmp_path / "out/model.safetensors").stat().st_size
    assert kl_by_anybit(base, tmp_path / "out") < 0.6 * kl_by_anybit(base, base)
    assert made.kl == pytest.approx(kl_by_anybit(base, tmp_path / "out"), rel=0.5)

    stock = load_oracle(tmp_path / "out")
    assert relative_error(logits(tmp_path / "out"), oracle_logits(stock, TOKENS)) < 1e-4
    if not double_quant:
        scales = load_file(tmp_path / "out/model.safetensors")
        assert (scales["model.layers.0.mlp.up_proj.weight.absmax"] < 0).any()
    model = get_peft_model(stock, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    losses = []
    for _ in range(5):
        loss = model(torch.tensor([TOKENS]), labels=torch.tensor([TOKENS])).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.filterwarnings("ignore:.* is not tuned")
@pytest.mark.parametrize(
    "settings",
    [
        GPT2 | {"n_embd": 64, "n_positions": 300},
        QWEN3_5 | {"intermediate_size": 128, "num_hidden_layers": 4},
        GEMMA4 | {"intermediate_size": 128, "head_dim": 16, "global_head_dim": 32},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_any_dense_family_can_be_tuned(tmp_path, settings):
    base = save(tmp_path / "base", settings)
    anybit.quantize(base, tmp_path / "out", tune=True, **SHORT)
    assert kl_by_anybit(base, tmp_path / "out") < 0.8 * kl_by_anybit(base, base)


KILLED = """
import os, signal, sys
from contextlib import contextmanager
import anybit, anybit.quantizing

@contextmanager
def bar(label, enabled):
    def report(done, total):
        print(done / total, flush=True)
        if done / total > float(sys.argv[3]):
            os.kill(os.getpid(), signal.SIGKILL)
    yield report

anybit.quantizing.progress_bar = bar
anybit.quantize(sys.argv[1], sys.argv[2], tune=True, calibration_tokens=2000)
"""


@pytest.mark.parametrize("name", ["m.gguf", "folder", "empty"])
def test_a_run_that_is_killed_goes_on_to_the_same_file(tmp_path, name):
    base = save(tmp_path / "base", LLAMA | {"intermediate_size": 128, "num_hidden_layers": 4})
    outs = [tmp_path / place / name for place in ("whole", "killed")]
    for out in outs:
        (out if name == "empty" else out.parent).mkdir(parents=True)
    anybit.quantize(base, outs[0], tune=True, calibration_tokens=2000)
    starts = []
    for until in (0.25, 0.8, 1):
        ran = subprocess.run(
            [sys.executable, "-c", KILLED, base, outs[1], str(until)],
            capture_output=True,
            check=False,
        )
        assert ran.returncode == (0 if until == 1 else -signal.SIGKILL), ran.stderr
        starts.append(float(ran.stdout.split()[0]))
    assert starts[0] == 0 < starts[1] <= starts[2]
    whole, resumed = (
        {p.relative_to(out.parent): p.is_dir() or p.read_bytes() for p in out.parent.rglob("*")}
        for out in outs
    )
    assert resumed == whole
    assert not [path for path in whole if "resume" in str(path)]


def test_work_for_another_model_or_size_is_not_taken_over(tmp_path, monkeypatch):
    @contextmanager
    def stopping(label, enabled):
        def report(done, total):
            if done / total > 0.9:
                raise KeyboardInterrupt

        yield report

    base, other = (save(tmp_path / name, WIDE) for name in ("base", "other"))
    weights = load_file(other / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= -1
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    anybit.quantize(base, tmp_path / "wanted.gguf", bits=4, **SHORT)
    for name, model, bits in (("model", other, 4), ("size", base, 6)):
        out = tmp_path / f"{name}.gguf"
        with monkeypatch.context() as patch:
            patch.setattr(anybit.quantizing, "progress_bar", stopping)
            with pytest.raises(KeyboardInterrupt):
                anybit.quantize(model, out, bits=bits, **SHORT)
        assert any((tmp_path / f"{name}.gguf.anybit-resume").iterdir())
        anybit.quantize(base, out, bits=4, **SHORT)
        assert out.read_bytes() == (tmp_path / "wanted.gguf").read_bytes()


def test_what_cannot_be_done_is_refused_before_any_work(tmp_path):
    base = save(tmp_path / "base", LLAMA)
    (tmp_path / "there.gguf").write_text("mine")
    (tmp_path / "short").write_text("Too short.")
    on_table = train(base, tmp_path / "lora", target_modules=["embed_tokens"])
    for model, out, options, cause in [
        (base, "there.gguf", [], "exists already"),
        (base, "a.gguf", ["--bits", 2], "smallest file takes"),
        (base, "a.gguf", ["--bits", "nan"], "bits is nan"),
        (base, "a.gguf", ["--quant", "fp4"], "types of its own"),
        (base, "a.gguf", ["--bits", 9, "--adapter", on_table], "cannot be merged"),
        (base, "a", ["--bits", 4], ".gguf"),
        (base, "a", ["--tune", "--quant", "int8"], "for 4 bits"),
        (base, "a", ["--calibration", tmp_path / "short"], "only for tuning"),
        (base, "a", ["--tune", "--calibration", tmp_path / "short"], "has 10 tokens"),
        (save_seeded(tmp_path / "moe", QWEN3_MOE), "a", ["--tune"], "has experts"),
    ]:
        assert_one_line_error(anybit_command("quantize", model, tmp_path / out, *options), cause)
    assert not list(tmp_path.glob("*a.gguf*")) + list(tmp_path.glob("a"))
    assert (tmp_path / "there.gguf").read_text() == "mine"
