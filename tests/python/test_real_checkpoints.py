import math

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import anybit
from checkpoints import GPT2, PROSE
from gguf_files import write_gguf
from oracle import load_oracle, oracle_logits, relative_error

TEXT = PROSE.read_text()


@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_exact_matches_transformers(real_checkpoint, quant):
    oracle = load_oracle(real_checkpoint, quant)
    model = anybit.load(real_checkpoint, quant=quant, precision="exact")
    tokens = model.tokenizer.encode(TEXT)[:300]
    error = relative_error(model.session().feed_all(tokens), oracle_logits(oracle, tokens))
    print(f"relative error {error:.1e}")
    assert error < 1e-4

    prompt = "The history of the bicycle begins"
    tokenizer = AutoTokenizer.from_pretrained(real_checkpoint)
    inputs = tokenizer(prompt, return_tensors="pt")
    output = oracle.generate(**inputs, max_new_tokens=32, do_sample=False)[0]
    generation = model.generate(prompt, raw=True, max_tokens=32)
    assert prompt + generation.finish() == tokenizer.decode(output)
    assert generation.tokens == output[inputs.input_ids.shape[1] :].tolist()
    assert len(generation.tokens) == 32


def test_fast_and_fastest_keep_the_perplexity_of_exact(real_checkpoint):
    fast = anybit.load(real_checkpoint, precision="fast").perplexity(TEXT)
    exact = anybit.load(real_checkpoint, precision="exact").perplexity(TEXT)
    fastest = anybit.load(real_checkpoint, precision="fastest", kv_bits=8).perplexity(TEXT)
    print(fastest, fast, exact)
    assert fast.tokens >= 4000
    assert fast.perplexity == pytest.approx(exact.perplexity, rel=0.005)
    assert fastest.perplexity == pytest.approx(exact.perplexity, rel=0.01)


def test_perplexity_matches_transformers(smollm):
    model = anybit.load(smollm, quant="none", precision="exact")
    tokens = model.tokenizer.encode(TEXT[:600])
    oracle = load_oracle(smollm)
    windows = [torch.tensor([tokens[:100]]), torch.tensor([tokens[99:]])]
    loss = sum(oracle(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows)
    expected = math.exp(loss / (len(tokens) - 1))
    result = model.perplexity(TEXT[:600], window=100)
    assert result.perplexity == pytest.approx(expected, rel=1e-4)
    assert result.tokens == len(tokens) - 1


@pytest.mark.parametrize("precision", ["fastest", "fast", "exact"])
def test_logits_do_not_depend_on_threads_or_batches(real_checkpoint, precision):
    model = anybit.load(real_checkpoint, precision=precision)
    tokens = model.tokenizer.encode(TEXT)[:270]
    whole = model.session().feed_all(tokens)
    try:
        for threads, piece in [(1, 270), (5, 270), (5, 37), (2, 1)]:
            anybit.set_num_threads(threads)
            session = model.session()
            pieces = [session.feed_all(tokens[i : i + piece]) for i in range(0, 270, piece)]
            assert np.concatenate(pieces).tobytes() == whole.tobytes()
    finally:
        anybit.set_num_threads(0)


def test_chat_prompt_matches_transformers(smollm):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Ça va? 🙂"},
    ]
    oracle = AutoTokenizer.from_pretrained(smollm)
    tokenizer = anybit.load(smollm).tokenizer
    for conversation in (messages, messages[1:]):
        expected = oracle.apply_chat_template(conversation, add_generation_prompt=True)
        assert tokenizer.encode_chat(conversation) == expected["input_ids"]


def test_loading_never_holds_the_whole_checkpoint(real_checkpoint):
    anybit.reset_peak_memory()
    before = anybit.get_active_memory()
    anybit.load(real_checkpoint, quant="nf4")
    assert (
        anybit.get_peak_memory() - before
        < 0.85 * (real_checkpoint / "model.safetensors").stat().st_size
    )


def test_gpt2s_outliers_survive_fastest_with_a_quantized_head(tmp_path):
    """With activations of 8 bits for the head too, the divergence is several times as large."""
    folder = anybit.hub.resolve(GPT2)
    oracle = load_oracle(folder)
    oracle.save_pretrained(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "model.gguf", ["Q5_0"])
    tokens = anybit.Tokenizer(folder).encode(TEXT)[:200]
    exact, fastest = (
        torch.from_numpy(
            anybit.load(path, precision=precision).session().feed_all(tokens)
        ).log_softmax(1)
        for precision in ("exact", "fastest")
    )
    divergence = (exact.exp() * (exact - fastest)).sum(1).mean().item()
    print(divergence)
    assert divergence < 0.003
