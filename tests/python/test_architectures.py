"""Every setting that changes the arithmetic, on small seeded models that transformers makes."""

import json

import pytest
import torch
from bitsandbytes.functional import int8_vectorwise_quant
from transformers import AutoConfig, AutoModelForCausalLM

import anybit
from checkpoints import edit_json
from oracle import load_oracle, oracle_logits, relative_error

TOKENS = [(i * i + 3) % 97 for i in range(70)]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPT2 = {"model_type": "gpt2", "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 70}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": LLAMA,
    "llama-tied-biased": LLAMA
    | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 10},
    "llama-3-rope": LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
    "llama-linear-rope": LLAMA
    | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0}},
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


def save_seeded(folder, settings, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(vocab_size=97, bos_token_id=1, eos_token_id=2, **settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **options)


def logits(folder, quant="none", **options):
    return anybit.load(folder, quant=quant, precision="exact", **options).session().feed_all(TOKENS)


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


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "mish"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, "(?i)gptq"),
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
