"""Files that llama.cpp quantized from SmolLM2, and the tokens and the quality that it gets."""

import ctypes
import math
import re
import sys

import gguf
import llama_cpp
import numpy as np
import pytest
import torch

import anybit
from anybit.text.splittings import SPLITTINGS
from checkpoints import PROSE, ROOT, SMOLLM, write_tiny_llama
from command import anybit_json, run
from gguf_files import (
    TEXTS,
    byte_level_vocabulary,
    dequantized_by_transformers,
    rewrite_gguf,
    train_sentencepiece,
    write_gguf,
)
from oracle import load_oracle, oracle_logits, relative_error
from seeded import LLAMA, TOKENS, logits, save_seeded

sys.path.append(str(ROOT / "bench"))
import gguf_writing
import narrow

WINDOW = 512


def convert(model, path):
    folder = anybit.hub.resolve(model)
    template = anybit.text.chat_template.find_templates(folder)["default"]
    vocabulary = byte_level_vocabulary(folder, "smollm") | {"bos_token_id": 1, "eos_token_id": 2}
    return write_gguf(folder, path, ["F16"], vocabulary, {"tokenizer.chat_template": template})


def quantize(source, path, name):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}", 0)
    options.pure = name == "Q2_K"  # Or the one matrix whose rows fit that gets Q3_K.
    if name == "MXFP4":  # It has no mix with that for a dense model.
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
        options.token_embedding_type = gguf.GGMLQuantizationType.MXFP4
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) == 0
    return path


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return convert(SMOLLM, tmp_path_factory.mktemp("small") / "f16.gguf")


@pytest.mark.parametrize(
    "name",
    [
        "Q8_0",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q2_K",
        "Q3_K_S",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
        "MXFP4",
        "BF16",
    ],
)
def test_exact_matches_transformers(small, tmp_path, name):
    path = quantize(small, tmp_path / "model.gguf", name)
    model = anybit.load(path, precision="exact")
    tokens = model.tokenizer.encode(PROSE.read_text())[:100]
    expected = oracle_logits(
        load_oracle(dequantized_by_transformers(path, tmp_path / "plain")), tokens
    )
    error = relative_error(model.session().feed_all(tokens), expected)
    print(name, error)
    assert re.sub("_[SM]$", "", name) in anybit_json("info", path)["formats"]
    assert error < 1e-4


@pytest.mark.parametrize("name", narrow.TYPES.split())
def test_narrow_types_as_llama_cpp_quantizes_and_reads_them(tmp_path, name):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    source = write_gguf(
        save_seeded(tmp_path / "base", LLAMA | sizes),
        tmp_path / "source.gguf",
        vocabulary={"model": "gpt2", "tokens": [str(i) for i in range(97)]},
    )
    ggml, number, floats = gguf_writing._ggml(), gguf_writing.type_number(name), {}
    dequantize = getattr(ggml, f"dequantize_row_{name.lower().replace('_k', '_K')}")

    def quantized(_, tensors):
        for key, (data, _) in tensors.items():
            if data.ndim == 2:
                blocks, floats[key] = gguf_writing.quantize_rows(name, data), np.empty_like(data)
                dequantize(blocks.ctypes, floats[key].ctypes, ctypes.c_int64(data.size))
                tensors[key] = (blocks, number, data.shape)

    path = rewrite_gguf(source, tmp_path / "model.gguf", quantized)
    plain = rewrite_gguf(
        source, tmp_path / "floats.gguf", lambda _, tensors: tensors.update(floats)
    )
    oracle = load_oracle(dequantized_by_transformers(plain, tmp_path / "plain"))
    error = relative_error(logits(path), oracle_logits(oracle, TOKENS))
    print(name, error)
    assert error < 1e-4


@pytest.mark.parametrize("name", ["Q4_0", "IQ4_NL", "Q4_K_M", "Q8_0"])
def test_fastest_is_as_close_to_the_original_as_llama_cpp(small, tmp_path, name):
    path = quantize(small, tmp_path / "model.gguf", name)
    model = anybit.load(path, precision="fastest")
    tokens = model.tokenizer.encode(PROSE.read_text())[: 4 * WINDOW]
    peer = llama_cpp.Llama(str(path), n_ctx=len(tokens), logits_all=True, verbose=False)
    peer.eval(tokens)
    original = oracle_logits(load_oracle(anybit.hub.resolve(SMOLLM)), tokens)
    wanted, *others = (
        torch.as_tensor(scores).log_softmax(1)
        for scores in (original, model.session().feed_all(tokens), peer.scores[: len(tokens)])
    )
    ours, theirs = ((wanted.exp() * (wanted - given)).sum(1).mean().item() for given in others)
    print(name, ours, theirs)
    assert ours < 1.05 * theirs


@pytest.mark.parametrize("pre", [*SPLITTINGS, None])
def test_tokens_are_llama_cpps(tmp_path, pre):
    folder = anybit.hub.resolve("openai-community/gpt2")  # It merges digits, so the patterns show.
    vocabulary = (
        byte_level_vocabulary(folder, pre) | {"bos_token_id": 50256}
        if pre
        else train_sentencepiece()[0]
    )
    path = write_gguf(
        write_tiny_llama(tmp_path / "tiny"), tmp_path / "model.gguf", vocabulary=vocabulary
    )
    ours, theirs = (
        anybit.Tokenizer(path),
        llama_cpp.Llama(str(path), vocab_only=True, verbose=False),
    )
    for text in [*TEXTS, PROSE.read_text(), "a<s> b<|endoftext|>c"]:
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True)


def perplexity_in_llama_cpp(path, text):
    model = llama_cpp.Llama(str(path), n_ctx=WINDOW, logits_all=True, verbose=False)
    tokens, scores = model.tokenize(text.encode()), []
    for first in range(0, len(tokens) - 1, WINDOW - 1):
        window = tokens[first : first + WINDOW]
        model.reset()
        model.eval(window)
        logprobs = model.logits_to_logprobs(model.scores[: len(window) - 1])
        scores += logprobs[np.arange(len(window) - 1), window[1:]].tolist()
    return math.exp(-np.mean(scores))


def test_a_model_of_a_gigabyte(tmp_path):
    source = convert("HuggingFaceTB/SmolLM2-1.7B-Instruct", tmp_path / "f16.gguf")
    path = quantize(source, tmp_path / "model.gguf", "Q4_K_M")
    source.unlink()
    assert "Paris" in anybit_json("run", path, "What is the capital of France?")["text"]

    ours = anybit.load(path).perplexity(PROSE.read_text(), window=WINDOW).perplexity
    theirs = perplexity_in_llama_cpp(path, PROSE.read_text())
    print("perplexity", ours, theirs)
    assert ours == pytest.approx(theirs, rel=0.01)

    script = f"""
import anybit
from anybit.system.process_memory import peak_resident_bytes as peak
anybit.backends()
before = peak()
anybit.load({str(path)!r}).session().feed(list(range(0, 49000, 500)))
print(peak() - before)
"""
    grown = int(run(sys.executable, "-c", script))
    print("memory", grown, path.stat().st_size)
    assert grown < 1.1 * path.stat().st_size
