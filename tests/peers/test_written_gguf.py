"""llama.cpp runs the GGUF files that anybit writes."""

import llama_cpp
import numpy as np
import pytest
from peft import PeftModel

import anybit
from anybit.text.tokenizer import Tokenizer
from families import FAMILIES
from oracle import load_oracle, oracle_logits, relative_error
from seeded import LLAMA, TOKENS, logits
from test_gradients import begun
from test_tuning import SHORT, WIDE, save
from test_writing_gguf import WRITABLE

ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
#: llama.cpp has one size for a recurrent layer's keys and values.
HEADS = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 8}
MODELS = WRITABLE | {
    "llama3": WIDE | {"rope_parameters": ROPE, "tie_word_embeddings": True},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": None},
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 32},
    "phi3": FAMILIES["phi3"] | {"sliding_window": None},  # llama.cpp would ignore it.
    # Past that, llama.cpp takes the long rotations, and its context is at least 256.
    "phi3-partial": FAMILIES["phi3-partial"] | {"original_max_position_embeddings": 256},
    "qwen3.5": FAMILIES["qwen3.5"] | HEADS,
    "qwen3.5-moe": FAMILIES["qwen3.5-moe"] | HEADS,
}


def in_llama_cpp(path, **options):
    model = llama_cpp.Llama(str(path), n_ctx=100, logits_all=True, verbose=False, **options)
    model.eval(TOKENS)
    return model, np.array(model.scores[: len(TOKENS)])


def usual_error(got, wanted):
    """llama.cpp rounds activations, so a token may go to another expert."""
    return np.median([relative_error(a, b) for a, b in zip(got, wanted, strict=True)])


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture(tmp_path, name):
    base = save(tmp_path / "base", MODELS[name])
    anybit.quantize(base, tmp_path / "m.gguf", bits=1000, **SHORT)
    model, got = in_llama_cpp(tmp_path / "m.gguf")
    wanted = oracle_logits(load_oracle(base), TOKENS)
    assert (usual_error if name in FAMILIES else relative_error)(got, wanted) < 0.01
    assert model.tokenize("Grüße, 123".encode()) == Tokenizer(base).encode("Grüße, 123")


@pytest.mark.parametrize("name", MODELS)
def test_an_adapter_for_each_architecture(tmp_path, name):
    base = save(tmp_path / "base", MODELS[name])
    anybit.quantize(base, tmp_path / "m.gguf", bits=1000, **SHORT)
    # With the usual noise, llama.cpp's rounding puts Gemma 4's mixture 3% off, also when merged.
    trainer = begun(anybit.load(base, quant="none"), noise=2)
    folder, file = (trainer.save(tmp_path / out) for out in ("adapter", "adapter.gguf"))
    got = in_llama_cpp(tmp_path / "m.gguf", lora_path=str(file))[1]
    wanted = oracle_logits(PeftModel.from_pretrained(load_oracle(base), folder), TOKENS)
    assert usual_error(got, wanted) < 0.01
    assert usual_error(oracle_logits(load_oracle(base), TOKENS), wanted) > 0.05


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5"])
@pytest.mark.parametrize("bits", [2.7, 3.5])
def test_a_mixture_and_a_hybrid_in_few_bits(tmp_path, name, bits):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    settings = MODELS[name] | sizes | {"head_dim": 64} | (layers if name == "qwen3.5" else {})
    base = save(tmp_path / "base", settings)
    anybit.quantize(base, tmp_path / "m.gguf", bits=bits, **SHORT)
    ours, original = logits(tmp_path / "m.gguf"), oracle_logits(load_oracle(base), TOKENS)
    theirs = in_llama_cpp(tmp_path / "m.gguf")[1]
    assert usual_error(theirs, ours) < 0.3 * usual_error(ours, original)
