"""Every setting that changes the arithmetic, on small seeded models that transformers makes."""

import json

import pytest
import torch
from bitsandbytes.functional import int8_vectorwise_quant
from safetensors.torch import load_file, save_file

import anybit
from checkpoints import edit_json
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BARE_LLAMA3_ROPE = {key: x for key, x in LLAMA3_ROPE.items() if not key.startswith("original")}
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}
CONFIGS = {
    "llama": LLAMA,
    "llama-tied-biased": LLAMA
    | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 10},
    "llama-3-rope": LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
    "llama-linear-rope": LLAMA
    | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0}},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 9},
    "mistral-no-window": LLAMA | {"model_type": "mistral", "sliding_window": None, "head_dim": 8},
    "qwen2": LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 5},
    "qwen2-sliding": LLAMA | {"model_type": "qwen2"} | SECOND_LAYER_SLIDES,
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 24},
    "qwen3-biased-sliding": LLAMA
    | {"model_type": "qwen3", "attention_bias": True}
    | SECOND_LAYER_SLIDES,
    "gpt2": GPT2,
    "gpt2-variant": GPT2
    | {
        "n_inner": 70,
        "activation_function": "gelu",
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "gpt2-unscaled": GPT2 | {"scale_attn_weights": False, "activation_function": "relu"},
}


@pytest.mark.parametrize("quant", ["none", "nf4", "fp4"])
@pytest.mark.parametrize("name", CONFIGS)
def test_matches_transformers(tmp_path, name, quant):
    save_seeded(tmp_path, CONFIGS[name])
    expected = oracle_logits(load_oracle(tmp_path, quant), TOKENS)
    for backend in ("cpu", "reference"):
        assert relative_error(logits(tmp_path, quant, backend=backend), expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision_checkpoint(tmp_path, dtype):
    save_seeded(tmp_path, LLAMA, dtype, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert relative_error(logits(tmp_path), oracle_logits(load_oracle(tmp_path), TOKENS)) < 1e-4


def test_config_of_transformers_4(tmp_path):
    save_seeded(tmp_path, CONFIGS["llama-3-rope"])
    expected = oracle_logits(load_oracle(tmp_path), TOKENS)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 500, "rope_scaling": LLAMA3_ROPE}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert relative_error(logits(tmp_path), expected) < 1e-4


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen2-sliding", "qwen3-biased-sliding"])
def test_config_of_transformers_4_without_layer_types(tmp_path, name):
    save_seeded(tmp_path, CONFIGS[name])
    config = json.loads((tmp_path / "config.json").read_text()) | CONFIGS[name]
    config |= {"rope_theta": 777.0, "torch_dtype": config.pop("dtype")}
    del config["rope_parameters"]
    config.pop("layer_types", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert relative_error(logits(tmp_path), oracle_logits(load_oracle(tmp_path), TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama-3-rope", {"original_max_position_embeddings": 16}),
        ("llama-3-rope", {"rope_parameters": BARE_LLAMA3_ROPE, "max_position_embeddings": 80}),
        ("gpt2", {"num_attention_heads": 2}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"]}),
        ("llama", {"time_step_limit": [0, float("inf"), -float("inf"), float("nan")]}),
    ],
)
def test_a_config_edited_by_hand(tmp_path, name, change):
    edit_json(save_seeded(tmp_path, CONFIGS[name]) / "config.json", **change)
    expected = oracle_logits(load_oracle(tmp_path), TOKENS)
    assert relative_error(logits(tmp_path), expected) < 1e-4
    edit_json(tmp_path / "config.json", rope_scaling={})
    assert relative_error(logits(tmp_path), expected) < 1e-4


def test_fewer_layers_than_the_file_has_are_noted(tmp_path):
    edit_json(save_seeded(tmp_path, LLAMA) / "config.json", num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"model\.layers\.1\."):
        found = logits(tmp_path)
    assert relative_error(found, oracle_logits(load_oracle(tmp_path), TOKENS)) < 1e-4


def test_linear_rope_does_not_lengthen_the_stated_context(tmp_path):
    save_seeded(tmp_path, CONFIGS["llama-linear-rope"] | {"max_position_embeddings": 90})
    assert anybit.load(tmp_path).context_length == 90


def test_tied_weights_that_are_stored_only_as_the_head(tmp_path):
    tensors = load_file(save_seeded(tmp_path, CONFIGS["llama-tied-biased"]) / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "named.safetensors", {"format": "pt"})
    edit_json(tmp_path / "config.json", transformers_weights="named.safetensors")
    (tmp_path / "model.safetensors").unlink()
    assert relative_error(logits(tmp_path), oracle_logits(load_oracle(tmp_path), TOKENS)) < 1e-4
    anybit.quantize(tmp_path, tmp_path / "stored")
    assert (logits(tmp_path / "stored") == logits(tmp_path, "nf4")).all()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "mish"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm.*the original model"),
        ({"quantization": {"bits": 4}}, "bits.*use the original"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["linear_attention"]}, "linear_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, change, named):
    edit_json(tiny / "config.json", **change)
    with pytest.raises(anybit.Unsupported, match=named):
        anybit.load(tiny)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_int8_is_the_model_with_the_weights_of_llm_int8(tmp_path, name):
    save_seeded(tmp_path, CONFIGS[name])
    oracle = load_oracle(tmp_path)
    for module in oracle.base_model.modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            weight = module.weight.data.T if name == "gpt2" else module.weight.data
            codes, absmax, _ = int8_vectorwise_quant(weight.contiguous())
            weight.copy_(codes * absmax[:, None] / 127)
    assert relative_error(logits(tmp_path, "int8"), oracle_logits(oracle, TOKENS)) < 1e-4
