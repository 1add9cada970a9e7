"""Adapters in GGUF, on experts, and on multimodal models give PEFT's logits."""

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import anybit
from checkpoints import edit_json
from families import FAMILIES, GEMMA3, QWEN3_5, save_multimodal
from gguf_files import read_file, write_file, write_gguf
from oracle import load_oracle, oracle_logits, relative_error
from seeded import LLAMA, TOKENS, logits, save_seeded, train

VOCABULARY = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def merged(base, adapter):
    return PeftModel.from_pretrained(load_oracle(base), adapter).merge_and_unload()


def as_gguf(base, adapter, folder, kind="F32"):
    """What the adapter changes in each matrix of the model's GGUF file, factored again.

    So its rows and columns are where the converter puts the model's.
    """
    merged(base, adapter).save_pretrained(folder / "merged")
    (keys, before), (_, after) = (
        read_file(write_gguf(model, folder / f"{model.name}.gguf", vocabulary=VOCABULARY))
        for model in (base, folder / "merged")
    )
    rank, alpha, tensors = 32, 48.0, {}
    for name, (data, _) in after.items():
        if np.array_equal(data, before[name][0]):
            continue
        change = np.float64(data) - before[name][0]
        change = change.T if name.startswith("token_embd") else change
        left, sizes, right = np.linalg.svd(change, full_matrices=False)
        a, b = right[..., :rank, :], left[..., :rank] * sizes[..., None, :rank]
        b *= b.shape[-1] / alpha
        tensors[f"{name}.lora_a"] = a.T if name.startswith("token_embd") else a
        tensors[f"{name}.lora_b"] = b
    writer = gguf.GGUFWriter(folder / "adapter.gguf", keys["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    number = gguf.GGMLQuantizationType[kind]
    for name, data in tensors.items():
        writer.add_tensor(
            name, gguf.quantize(np.ascontiguousarray(data, np.float32), number), raw_dtype=number
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "adapter.gguf"


@pytest.mark.parametrize(
    ("settings", "targets"),
    [
        (LLAMA, {"target_modules": ["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"]}),
        (
            FAMILIES["qwen3.5-moe"],
            {
                "target_modules": ["in_proj_qkv", "in_proj_z", "in_proj_b", "out_proj", "q_proj"],
                "target_parameters": BOTH,
            },
        ),
        (FAMILIES["gemma4-moe"], {"target_modules": ["o_proj"], "target_parameters": BOTH}),
    ],
    ids=["llama", "qwen3.5-moe", "gemma4-moe"],
)
def test_an_adapter_in_gguf(tmp_path, settings, targets):
    base = save_seeded(tmp_path / "base", settings)
    adapter = train(base, tmp_path / "adapter", **targets)
    expected = oracle_logits(merged(base, adapter), TOKENS)
    assert relative_error(logits(base), expected) > 0.05
    file = as_gguf(base, adapter, tmp_path)
    for model in (base, tmp_path / "base.gguf"):
        assert relative_error(logits(model, adapter=file), expected) < 1e-4


def test_an_adapter_in_gguf_may_be_quantized_and_must_be_for_this_model(tmp_path):
    base = save_seeded(tmp_path / "base", LLAMA)
    adapter = train(base, tmp_path / "adapter", target_modules=["q_proj"])
    file = as_gguf(base, adapter, tmp_path, "Q8_0")
    assert relative_error(logits(base, adapter=file), logits(base, adapter=adapter)) < 0.03
    other = save_seeded(tmp_path / "other", LLAMA | {"model_type": "qwen2"})
    with pytest.raises(anybit.FormatError, match=r'"llama", but the model is "qwen2"'):
        anybit.load(other, adapter=file)
    with pytest.raises(anybit.FormatError, match="is a model, and no adapter"):
        anybit.load(base, adapter=write_file(tmp_path / "m.gguf", "llama", {}, None, {}))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3-moe", {"target_parameters": BOTH, "rank_pattern": {"experts.down_proj": 3}}),
        ("qwen3-moe", {"target_parameters": [BOTH[1], "mlp.gate.weight"], "use_rslora": True}),
        ("gpt-oss", {"target_parameters": BOTH}),
        ("gpt-oss", {"target_parameters": [f"1.mlp.{BOTH[0]}"]}),
    ],
)
def test_on_experts(tmp_path, name, settings):
    base = save_seeded(tmp_path / "base", FAMILIES[name])
    adapter = train(base, tmp_path / "adapter", target_modules=["q_proj"], **settings)
    expected = oracle_logits(PeftModel.from_pretrained(load_oracle(base), adapter), TOKENS)
    assert relative_error(logits(base, adapter=adapter), expected) < 1e-4


def test_on_experts_that_were_modules(tmp_path):
    """As they were in transformers 4."""
    base, adapter = save_seeded(tmp_path / "base", FAMILIES["qwen3-moe"]), tmp_path / "adapter"
    weights, factors = load_file(base / "model.safetensors"), {}
    for name in [name for name in weights if ".experts." in name and ".3.up" not in name]:
        a, b = torch.randn(2, weights[name].shape[1]), torch.randn(len(weights[name]), 2)
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        weights[name] = weights[name] + 0.05 * b @ a
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=0.1)
    ours = logits(base, adapter=adapter)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert relative_error(ours, oracle_logits(load_oracle(base), TOKENS)) < 1e-4


@pytest.mark.parametrize("settings", [GEMMA3, QWEN3_5], ids=lambda s: s["model_type"])
def test_trained_on_a_multimodal_model(tmp_path, settings):
    whole = save_multimodal(tmp_path / "base", settings)
    # `qkv` is in Qwen's tower, and `q_proj` in Gemma's too.
    config = LoraConfig(
        target_modules=["q_proj", "down_proj", "qkv"], rank_pattern={"down_proj": 2}
    )
    model = get_peft_model(whole, config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "whole")
    assert any("vis" in name for name in load_file(tmp_path / "whole/adapter_model.safetensors"))
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    assert relative_error(logits(tmp_path / "base", adapter=tmp_path / "whole"), expected) < 1e-4


def test_trained_on_the_text_model_of_a_multimodal_checkpoint(tmp_path):
    save_multimodal(base := tmp_path / "base", QWEN3_5)
    adapter = train(base, tmp_path / "adapter", target_modules="all-linear")
    assert not any("language" in name for name in load_file(adapter / "adapter_model.safetensors"))
    expected = oracle_logits(PeftModel.from_pretrained(load_oracle(base), adapter), TOKENS)
    assert relative_error(logits(base, adapter=adapter), expected) < 1e-4
