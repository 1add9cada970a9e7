"""Files that hold a model otherwise than llama.cpp's converter does by default."""

import numpy as np
import pytest

import anybit
from conversations import SHAPES, TOOLS, assert_no_word_is_lost
from families import FAMILIES
from gguf_files import byte_level_vocabulary, rewrite_gguf, write_gguf
from seeded import LLAMA, logits, save_seeded

BIASES = LLAMA | {"attention_bias": True}


def written(folder, settings, tiny):
    base = save_seeded(folder / "base", settings | {"vocab_size": 256})
    return write_gguf(base, folder / "usual.gguf", vocabulary=byte_level_vocabulary(tiny, "gpt-4o"))


def fuse_qkv(_, tensors):
    for name in [name for name in tensors if ".attn_v." in name]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{part}"))[0] for part in "qkv"]
        tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate(parts)


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "qwen3.5-moe", "gpt-oss", "gemma4"])
def test_fused_projections(tmp_path, tiny, name):
    usual = written(tmp_path, FAMILIES.get(name, BIASES), tiny)
    fused = rewrite_gguf(usual, tmp_path / "fused.gguf", fuse_qkv)
    assert np.array_equal(logits(fused), logits(usual))


def rename(named, old, new):
    for name in [name for name in named if old in name]:
        named[name.replace(old, new)] = named.pop(name)


def as_ollamas(keys, tensors):
    """What Ollama's own list of differences says, in its folder llama/compat."""
    name = keys["general.architecture"]
    towers = ("v.blk.0.attn_q.weight", "mm.0.weight", "a.conv.weight", "mtp.fc.weight")
    if name != "gpt-oss":
        tensors |= dict.fromkeys(towers, np.ones((2, 2), np.float32))
        keys[f"{name}.vision.block_count"] = 1
    if name == "gemma3":
        del keys["gemma3.attention.layer_norm_rms_epsilon"]
        keys["tokenizer.ggml.tokens"].append("<image_soft_token>")
        keys["tokenizer.ggml.token_type"].append(3)
    elif name == "gemma4":
        rename(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    elif name == "gpt-oss":
        fuse_qkv(keys, tensors)
        for old, new in [
            ("attn_output", "attn_out"),
            ("sinks.weight", "sinks"),
            ("post_attention", "ffn"),
        ]:
            rename(tensors, old, new)
        for key in ("expert_feed_forward_length", "feed_forward_length", "rope.scaling.type"):
            del keys[f"gpt-oss.{key}"]
        rename(keys, "gpt-oss.", "gptoss.")
        keys |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    else:
        layers, heads = range(keys[f"{name}.block_count"]), f"{name}.attention.head_count_kv"
        keys[heads] = [keys[heads] * (f"blk.{i}.attn_k.weight" in tensors) for i in layers]
        keys[f"{name}.rope.dimension_sections"] = [1, 1, 1]
        if name == "qwen35moe":
            keys["qwen35moe.feed_forward_length"] = 0
        rename(tensors, "ssm_dt.bias", "ssm_dt")


@pytest.mark.parametrize("name", ["gemma3", "gemma4-moe", "qwen3.5", "qwen3.5-moe", "gpt-oss"])
def test_ollamas_files(tmp_path, tiny, name):
    usual = written(tmp_path, FAMILIES[name], tiny)
    theirs = rewrite_gguf(usual, tmp_path / "sha256-0123", as_ollamas)
    assert np.array_equal(logits(theirs), logits(usual))
    assert not anybit.Tokenizer(usual).has_chat_template  # It may be a base model.
    tokenizer = anybit.Tokenizer(theirs)
    assert tokenizer.encode("A fish's 12345") == anybit.Tokenizer(usual).encode("A fish's 12345")
    for shape in SHAPES.values():
        assert_no_word_is_lost(tokenizer, shape, TOOLS)
