"""The GGUF files that anybit writes."""

import json
from itertools import pairwise

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import anybit
from anybit import hub
from anybit.quantizing import calibration
from anybit.text import gguf_export
from anybit.text.tokenizer import Tokenizer
from checkpoints import SMOLLM, edit_json, llama2_tokenizer
from command import anybit_json
from families import FAMILIES, GPT_OSS, QWEN3_5, QWEN3_MOE, VARIANTS, save_multimodal
from gguf_files import (
    TEXTS,
    dequantized_by_transformers,
    read_file,
    rewrite_gguf,
    write_file,
    write_gguf,
)
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded, train
from test_tuning import SHORT, WIDE, kl_by_anybit, save

LEAST = SHORT | {"calibration_tokens": 1}
WRITABLE = FAMILIES | {
    "gemma4": FAMILIES["gemma4"] | {"num_kv_shared_layers": 3, "vocab_size_per_layer_input": 260},
    "gpt2": GPT2 | {"n_positions": 300},
}
MIXTURE = QWEN3_MOE | {"hidden_size": 256, "moe_intermediate_size": 64, "num_hidden_layers": 1}


def test_every_type_is_written_as_the_gguf_package_reads_it_and_more_bits_do_less_damage(tmp_path):
    base = save(tmp_path / "base", WIDE | {"num_hidden_layers": 2, "intermediate_size": 512})
    original = load_file(base / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].numpy()
    types, damages = set(), []
    for bits in (2.25, 2.7, 3.3, 3.9, 4.6, 5.7, 6.8, 8.8):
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
    assert types >= {
        "IQ2_XXS",
        "IQ2_XS",
        "IQ3_XXS",
        "IQ3_S",
        "IQ4_XS",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "Q8_0",
    }
    assert all(less < 0.8 * more for more, less in pairwise(damages))


@pytest.mark.parametrize("family", WRITABLE)
def test_each_family_has_the_tensors_of_the_converter_and_the_logits_of_transformers(
    tmp_path, family
):
    base = save(tmp_path / "base", WRITABLE[family])
    anybit.quantize(base, tmp_path / "m.gguf", bits=1000, **LEAST)
    assert (
        relative_error(logits(tmp_path / "m.gguf"), oracle_logits(load_oracle(base), TOKENS)) < 1e-4
    )
    ours, theirs = (
        read_file(f)[1] for f in (tmp_path / "m.gguf", write_gguf(base, tmp_path / "c.gguf"))
    )
    # The converter may also join matrices, and keeps those of Gemma 4 that no layer reads.
    shared = ours.keys() & theirs.keys()
    assert len(shared) > 0.7 * len(ours)
    for name in shared:
        np.testing.assert_allclose(ours[name][0], theirs[name][0], 1e-3, 1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ("qwen2-yarn", "scale_columns's weight"),
        ("smollm3-sliding", "the op"),
        ("qwen3-moe-partly-dense", "cannot be written to GGUF"),
        ("gpt-oss-tight", "clamped_swiglu's alpha, which is 1.1"),
        ("gemma3-capped", "paged_attention's scale"),
        ("gemma4-wide-heads", "num_kv_shared_layers"),
    ],
)
def test_a_setting_that_gguf_has_no_key_for_is_refused(tmp_path, variant, cause):
    with pytest.raises(anybit.Unsupported, match=cause):
        anybit.quantize(save(tmp_path / "base", VARIANTS[variant]), tmp_path / "m.gguf", **LEAST)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_a_multimodal_model_gives_its_text_model(tmp_path):
    text = save(tmp_path / "text", QWEN3_5)
    model = save_multimodal(tmp_path / "base", QWEN3_5, vocab_size=260)
    for parameter in model.parameters():
        parameter.data = parameter.data.half().float()
    model.save_pretrained(tmp_path / "base")
    (text / "tokenizer.json").rename(tmp_path / "base/tokenizer.json")
    with pytest.warns(UserWarning, match="only the text model"):
        anybit.quantize(tmp_path / "base", tmp_path / "m.gguf", bits=1000, **LEAST)
    assert relative_error(logits(tmp_path / "m.gguf"), oracle_logits(model, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        MIXTURE,
        QWEN3_5
        | {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 4}
        | {"linear_num_value_heads": 8, "linear_value_head_dim": 64, "head_dim": 64},
    ],
    ids=["mixture", "hybrid"],
)
def test_tuning_does_less_damage_than_the_nearest_codes_of_the_same_size(tmp_path, settings):
    base = save(tmp_path / "base", settings)
    nearest = write_gguf(
        base, tmp_path / "nearest.gguf", exact=("gate.weight", "conv1d.weight"), types=["Q4_0"]
    )
    weights = sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(nearest).tensors)
    made = anybit.quantize(
        base, tmp_path / "m.gguf", bits=8 * nearest.stat().st_size / weights, **SHORT
    )
    assert made.bytes <= nearest.stat().st_size
    original = oracle_logits(load_oracle(base), TOKENS)
    ours, theirs = (np.linalg.norm(logits(f) - original) for f in (tmp_path / "m.gguf", nearest))
    assert ours < theirs


def test_experts_that_few_tokens_or_none_choose_are_rounded_nearly_as_well_as_others(tmp_path):
    base = save(
        tmp_path / "base",
        GPT_OSS | {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256},
    )
    weights = load_file(base / "model.safetensors")
    weights["model.layers.0.mlp.router.bias"][:2] = torch.tensor([-1000, -4])
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    anybit.quantize(base, tmp_path / "m.gguf", bits=3.5, **SHORT)
    floats = write_gguf(base, tmp_path / "floats.gguf")

    def damage_through(pair):
        def choose(_, tensors):
            tensors["blk.0.ffn_gate_inp.bias"] = np.float32([100 * (i in pair) for i in range(5)])

        def choose_among_rounded(keys, tensors):
            rounded = read_file(tmp_path / "m.gguf")[1]
            tensors |= {name: rounded[name] for name in rounded if name.endswith("exps.weight")}
            choose(keys, tensors)

        wanted, got = (
            logits(rewrite_gguf(floats, tmp_path / f"{change.__name__}{pair}.gguf", change))
            for change in (choose, choose_among_rounded)
        )
        return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)

    assert damage_through((0, 1)) < 1.5 * damage_through((2, 3)) < 0.75


def test_experts_in_mxfp4_stay_as_they_are(tmp_path):
    base = save(tmp_path / "base", GPT_OSS | {"num_hidden_layers": 1})
    weights, wanted = load_file(base / "model.safetensors"), {}
    for name in ("gate_up_proj", "down_proj"):
        key = f"model.layers.0.mlp.experts.{name}"
        wanted[name] = gguf.quantize(
            weights.pop(key).mT.contiguous().numpy(), gguf.GGMLQuantizationType.MXFP4
        )
        blocks = wanted[name].reshape(*wanted[name].shape[:2], -1, 17)
        codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
        weights[f"{key}_blocks"] = torch.tensor(codes[..., ::2] | codes[..., 1::2] << 4)
        weights[f"{key}_scales"] = torch.tensor(blocks[..., 0])
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    edit_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    anybit.quantize(base, tmp_path / "m.gguf", bits=1000, **LEAST)
    tensors = read_file(tmp_path / "m.gguf")[1]
    assert np.array_equal(tensors["blk.0.ffn_down_exps.weight"][0], wanted["down_proj"])
    assert np.array_equal(tensors["blk.0.ffn_up_exps.weight"][0], wanted["gate_up_proj"][:, 1::2])
    assert relative_error(logits(tmp_path / "m.gguf"), logits(base)) < 0.01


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


ON_EXPERTS = {
    "target_modules": [],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


@pytest.mark.parametrize(
    ("settings", "lora", "options"),
    [
        (LLAMA, {"target_modules": "all-linear"}, SHORT | {"bits": 17}),
        (LLAMA, {"target_modules": "all-linear", "use_dora": True}, SHORT | {"bits": 17}),
        (QWEN3_MOE, ON_EXPERTS, LEAST | {"bits": 1000}),
    ],
    ids=["lora", "dora", "experts"],
)
def test_an_adapter_is_merged(tmp_path, settings, lora, options):
    base = save(tmp_path / "base", settings)
    adapter = train(base, tmp_path / "lora", **lora)
    anybit.quantize(base, tmp_path / "m.gguf", adapter=adapter, **options)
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


def with_sentencepiece(tmp_path, change):
    """A folder whose tokenizer also has a token for two blanks, and what `change` does to it."""
    folder = save_seeded(tmp_path / "base", LLAMA)
    content = json.loads(llama2_tokenizer().to_str())
    content["model"]["vocab"]["▁▁"] = len(content["model"]["vocab"])
    content["model"]["merges"].append(["▁", "▁"])
    del content["normalizer"]["normalizers"][0]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content))
    change(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, tokenizer


def through_gguf(folder, architecture=""):
    keys = gguf_export.describe(folder, None, 270, architecture)
    path = write_file(folder / "t.gguf", "llama", {}, None, {})
    return Tokenizer(rewrite_gguf(path, folder / "u.gguf", lambda old, _: old.update(keys))), keys


def test_added_runs_of_blanks_stay_blanks(tmp_path):
    blanks = tokenizers.AddedToken("▁▁", normalized=False)
    folder, original = with_sentencepiece(tmp_path, lambda t: t.add_tokens([blanks]))
    written, _ = through_gguf(folder)
    assert written.encode("b    b") == original.encode("b    b").ids
    assert written.decode(written.encode("b    b")) == "b    b"


def test_tokens_that_take_the_blanks_after_them_still_do(tmp_path):
    user = tokenizers.AddedToken("<|user|>", rstrip=True, special=True)
    folder, original = with_sentencepiece(tmp_path, lambda t: t.add_special_tokens([user]))
    assert through_gguf(folder)[0].encode("<|user|>\nb") == original.encode("<|user|>\nb").ids


def test_a_start_token_that_only_the_template_writes_begins_every_text(tmp_path):
    folder, _ = with_sentencepiece(tmp_path, lambda t: setattr(t, "post_processor", None))
    settings = {"bos_token": "<s>", "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    keys = through_gguf(folder, "gemma4_text")[1]
    assert (keys["tokenizer.ggml.model"], keys["tokenizer.ggml.add_bos_token"]) == ("gemma4", True)
    assert {
        text[0] for text in calibration.cut(SHORT["calibration"], Tokenizer(folder), 256, 1)
    } == {1}
