"""The models and text that tests run on."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
ROOT = Path(__file__).parents[2]
PROSE = ROOT / "examples/prose.txt"


def byte_tokenizer():
    """One token per byte, so that most characters outside ASCII span several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def llama2_tokenizer():
    """Bytes as a fallback, a leading space that decoding strips, and normalized special tokens."""
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.add_special_tokens([AddedToken(text, normalized=True) for text in special])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def write_tiny_llama(folder):
    shapes = {"embed_tokens": (256, 64), "norm": (64,)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        shapes[f"layers.0.{name}"] = (64,)
    for name in ("q", "k", "v", "o"):
        shapes[f"layers.0.self_attn.{name}_proj"] = (64, 64)
    for name in ("gate", "up", "down"):
        shapes[f"layers.0.mlp.{name}_proj"] = (64, 64)
    random = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": random.normal(0, 0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    config = {
        "model_type": "llama",
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 200,
        "tie_word_embeddings": True,
    }
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes, indent=1))
