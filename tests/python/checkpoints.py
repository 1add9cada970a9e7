"""The models and text that tests run on."""

import json
from pathlib import Path

import numpy as np
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from bench.shapes import Shape, tensor_shapes, write_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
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
    shape, random = Shape("tiny", 1, 64, 64, 2, 2, 256, context=200), np.random.default_rng(0)
    weights = [
        (*names, random.normal(0, 0.5, size).astype(np.float32))
        for *names, size in tensor_shapes(shape)
    ]
    write_checkpoint(shape, weights, folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes, indent=1))
