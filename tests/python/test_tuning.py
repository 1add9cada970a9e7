"""Tuned checkpoints and GGUF files, as the tools that they are for read them."""

import shutil
from itertools import pairwise

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import anybit
from anybit import hub
from anybit.text import gguf_export
from anybit.text.tokenizer import Tokenizer
from checkpoints import PROSE, SMOLLM, byte_tokenizer, edit_json, llama2_tokenizer
from command import anybit_command, anybit_json, assert_one_line_error
from families import GEMMA4, QWEN3_5, QWEN3_MOE
from gguf_files import TEXTS, dequantized_by_transformers, write_file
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
        if parameter.ndim == 2:
            parameter.data *= 0.3
        elif name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight")):
            parameter.data[::9] += 3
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


def test_every_type_is_written_as_the_gguf_package_reads_it_and_more_bits_do_less_damage(tmp_path):
    base = save(tmp_path / "base", WIDE | {"num_hidden_layers": 2})
    original = load_file(base / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].numpy()
    types, damages = set(), []
    for bits in (3.1, 3.8, 4.4, 4.8, 5.7, 6.8, 8.8):
        out = tmp_path / f"{bits}.gguf"
        made = anybit.quantize(base, out, bits=bits, **SHORT)
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(out).tensors}
        weights = sum(int(tensor.n_elements) for tensor in tensors.values())
        assert 0.97 * bits < made.bits_per_weight == 8 * out.stat().st_size / weights <= bits
        types |= {tensor.tensor_type.name for tensor in tensors.values()}
        up = tensors["blk.0.ffn_up.weight"]
        error = gguf.dequantize(up.data, up.tensor_type) - original
        assert error.std() < 4 * original.std() * 2 ** -(8 * up.n_bytes / up.n_elements - 0.6)
        damages.append(kl_by_anybit(base, out))
    assert types >= {"Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q5_K", "Q6_K", "Q8_0"}
    assert all(less < 0.8 * more for more, less in pairwise(damages))


def test_a_head_whose_inputs_have_an_outlier_gets_short_blocks(tmp_path):
    """llama.cpp rounds the inputs to bytes, and the outlier ruins the rest of its block."""

    def block_of_the_head(name, outlier):
        base = save(tmp_path / name, WIDE | {"num_hidden_layers": 2})
        weights = load_file(base / "model.safetensors")
        weights["model.norm.weight"][0] *= outlier
        weights["lm_head.weight"][:, 0] /= outlier
        save_file(weights, base / "model.safetensors", {"format": "pt"})
        anybit.quantize(base, tmp_path / f"{name}.gguf", bits=6, **SHORT)
        tensors = gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors
        head = next(tensor for tensor in tensors if tensor.name == "output.weight")
        return gguf.GGML_QUANT_SIZES[head.tensor_type][0]

    assert block_of_the_head("plain", 1) == 256
    assert block_of_the_head("outlier", 100) <= 32


@pytest.mark.parametrize(
    "settings",
    [
        WIDE | {"tie_word_embeddings": True},
        LLAMA | {"model_type": "qwen2"},
        LLAMA | {"model_type": "qwen3", "head_dim": 128},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_transformers_reads_the_model_from_the_file(tmp_path, settings):
    base = save(tmp_path / "base", settings)
    anybit.quantize(base, tmp_path / "m.gguf", bits=17, **SHORT)
    read = dequantized_by_transformers(tmp_path / "m.gguf", tmp_path / "read")
    got, wanted = (oracle_logits(load_oracle(folder), TOKENS) for folder in (read, base))
    assert relative_error(got, wanted) < 0.01


def test_a_scaled_rope_and_a_window_are_kept(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    base = save(
        tmp_path / "base",
        LLAMA | {"model_type": "mistral", "sliding_window": 9, "rope_parameters": rope},
    )
    anybit.quantize(base, tmp_path / "m.gguf", bits=17, **SHORT)
    assert (
        relative_error(logits(tmp_path / "m.gguf"), oracle_logits(load_oracle(base), TOKENS)) < 0.01
    )


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_is_merged(tmp_path, dora):
    base = save(tmp_path / "base", LLAMA)
    adapter = train(base, tmp_path / "lora", target_modules="all-linear", use_dora=dora)
    anybit.quantize(base, tmp_path / "m.gguf", bits=17, adapter=adapter, **SHORT)
    wanted = oracle_logits(PeftModel.from_pretrained(load_oracle(base), adapter), TOKENS)
    assert (
        relative_error(logits(tmp_path / "m.gguf"), wanted)
        < 0.01
        < relative_error(logits(base), wanted)
    )


def test_the_same_inputs_give_the_same_file_on_any_number_of_threads(tmp_path):
    base = save(tmp_path / "base", LLAMA)
    options = ("--bits", 9, "--calibration-tokens", 2000)
    one, two = (
        anybit_json("quantize", base, tmp_path / f"{n}.gguf", *options, "--threads", n)
        for n in (1, 3)
    )
    assert (tmp_path / "1.gguf").read_bytes() == (tmp_path / "3.gguf").read_bytes()
    assert (one["kl"], one["quant"]) == (two["kl"], "gguf")


def test_the_end_tokens_of_the_config_are_kept(tmp_path):
    base = save(tmp_path / "base", LLAMA | {"eos_token_id": [10, 11, 12, 13]})
    (base / "generation_config.json").unlink()
    with pytest.raises(anybit.Unsupported, match=r"13\], but GGUF holds only three"):
        gguf_export.describe(base, None, 300)
    edit_json(base / "config.json", eos_token_id=[10, 11])
    keys = gguf_export.describe(base, None, 300)
    assert {10, 11} <= {keys.get(f"tokenizer.ggml.{n}_token_id") for n in ("eos", "eot", "eom")}


def test_tokenizers_survive_the_way_through_gguf(tmp_path):
    save_seeded(tmp_path / "llama2", LLAMA)
    llama2_tokenizer().save(str(tmp_path / "llama2/tokenizer.json"))
    for folder, pre in ((hub.resolve(SMOLLM), "smollm"), (tmp_path / "llama2", "default")):
        oracle = AutoTokenizer.from_pretrained(folder)
        keys = gguf_export.describe(folder, None, len(oracle) + 3)
        assert keys["tokenizer.ggml.pre"] == pre
        stored = {k.removeprefix("tokenizer.ggml."): v for k, v in keys.items() if "ggml" in k}
        written = Tokenizer(write_file(tmp_path / f"{pre}.gguf", "llama", {}, stored, {}))
        assert [written.encode(text) for text in TEXTS[:1]] == oracle(TEXTS[:1]).input_ids
        assert keys.get("tokenizer.chat_template") == oracle.chat_template


def test_what_cannot_be_done_is_refused_before_any_work(tmp_path):
    base = save(tmp_path / "base", LLAMA)
    (tmp_path / "there.gguf").write_text("mine")
    (tmp_path / "short").write_text("Too short.")
    yarn = shutil.copytree(base, tmp_path / "yarn")
    edit_json(yarn / "config.json", rope_parameters={"rope_type": "yarn", "factor": 2.0})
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
        (yarn, "a.gguf", [], "yarn"),
        (save(tmp_path / "gpt2", GPT2), "a.gguf", [], "cannot write gpt2"),
        (save_seeded(tmp_path / "moe", QWEN3_MOE), "a", ["--tune"], "has experts"),
    ]:
        assert_one_line_error(anybit_command("quantize", model, tmp_path / out, *options), cause)
    assert not list(tmp_path.glob("*a.gguf*")) + list(tmp_path.glob("a"))
    assert (tmp_path / "there.gguf").read_text() == "mine"
