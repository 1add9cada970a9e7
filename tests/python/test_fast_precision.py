"""`fast` and the 8-bit KV cache on whole models, against transformers with their roundings."""

import pytest
import torch
from bitsandbytes.functional import get_4bit_type, int8_vectorwise_quant, quantize_4bit
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import anybit
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded


def round_runs(x, limit):
    """Each run of 64 to whole numbers of at most `limit`, times one scale."""
    runs = x.unflatten(-1, (-1, 64))
    step = runs.abs().amax(-1, keepdim=True) / limit
    return ((runs / step).round() * step).flatten(-2)


def rounded_weights(weight, quant):
    if quant == "int8":
        codes, absmax, _ = int8_vectorwise_quant(weight)
        return codes * absmax[:, None] / 127
    packed, state = quantize_4bit(weight, blocksize=64, quant_type=quant)
    codes = torch.cat([packed >> 4, packed & 15], dim=1).view(-1, 64).long()
    codebook = (get_4bit_type(quant, device="cpu") * 2048).round() / 2048
    return (codebook[codes] * state.absmax[:, None]).view_as(weight)


def attend_in_f16(module, query, key, value, *args, **options):
    key, value = key.half().float(), value.half().float()
    return sdpa_attention_forward(module, query, key, value, *args, **options)


def multiply_in_integers(layer):
    layer.register_forward_pre_hook(lambda _, inputs: round_runs(inputs[0], 16383))


def fast_oracle(folder, quant):
    model = load_oracle(folder)
    AttentionInterface.register("f16_cache", attend_in_f16)
    model.set_attn_implementation("f16_cache")
    if quant == "none":
        return model
    is_gpt2 = model.config.model_type == "gpt2"
    for layer in model.base_model.modules():
        if type(layer).__name__ in ("Linear", "Conv1D"):
            weight = layer.weight.data.T if is_gpt2 else layer.weight.data
            weight.copy_(rounded_weights(weight.contiguous(), quant))
            multiply_in_integers(layer)
    head = model.lm_head.weight.data
    model.lm_head.weight = torch.nn.Parameter(
        head.half().float() if is_gpt2 else round_runs(head, 127)
    )
    if not is_gpt2:
        multiply_in_integers(model.lm_head)
    return model


@pytest.mark.parametrize("quant", ["none", "nf4", "fp4", "int8"])
@pytest.mark.parametrize(
    "settings", [LLAMA | {"intermediate_size": 192}, GPT2 | {"n_embd": 64}], ids=["llama", "gpt2"]
)
def test_fast_rounds_what_it_says_and_nothing_else(tmp_path, settings, quant):
    save_seeded(tmp_path, settings)
    expected = oracle_logits(fast_oracle(tmp_path, quant), TOKENS)
    fast, exact = (
        anybit.load(tmp_path, quant=quant, precision=precision).session().feed_all(TOKENS)
        for precision in ("fast", "exact")
    )
    # A last bit can tip a rounding the other way, so the two never agree as closely as at `exact`.
    assert relative_error(fast, expected) < 2e-3
    assert abs(fast - expected).mean() < abs(exact - expected).mean() / 2


def attend_in_bytes(module, query, key, value, *args, **options):
    scales = torch.tensor([(1 + i % 8 / 8) * 2.0 ** (i // 8 - 22) for i in range(255)])

    def rounded(x):
        step = scales[torch.searchsorted(scales, x.abs().amax(-1, keepdim=True).contiguous() / 127)]
        return (x / step).round() * step

    return sdpa_attention_forward(module, query, rounded(key), rounded(value), *args, **options)


def test_a_cache_of_bytes_rounds_each_key_and_value(tmp_path):
    save_seeded(tmp_path, LLAMA)
    oracle = load_oracle(tmp_path)
    AttentionInterface.register("byte_cache", attend_in_bytes)
    oracle.set_attn_implementation("byte_cache")
    expected = oracle_logits(oracle, TOKENS)
    in_bytes, in_floats = (logits(tmp_path, kv_bits=bits) for bits in (8, None))
    assert abs(in_bytes - expected).mean() < abs(in_floats - expected).mean() / 10


def test_a_cache_of_bytes_is_saved_and_shared_apart_from_others(tiny, tmp_path):
    prompt = [i % 200 for i in range(70)]
    cache = anybit.PrefixCache(tmp_path / "cache", memory_bytes=0)
    model, plain = (anybit.load(tiny, kv_bits=bits, cache=cache) for bits in (8, None))
    runs, texts = [], []
    for each in (plain, model, model):
        runs.append(each.generate("A prompt to cache. " * 4, raw=True, max_tokens=4))
        texts.append(runs[-1].finish())
    assert [run.reused_prefix_len > 0 for run in runs] == [False, False, True]
    assert texts[1] == texts[2]

    session = model.session()
    session.feed(prompt)
    session.save(tmp_path / "saved")
    expected = session.feed([5]).tobytes()
    assert model.resume(tmp_path / "saved").feed([5]).tobytes() == expected
    recomputed = plain.resume(tmp_path / "saved").feed([5])
    assert recomputed.tobytes() == plain.session().feed([*prompt, 5]).tobytes()


@pytest.mark.parametrize("bits", [4, "8", 2**40])
def test_other_kv_bits_are_refused(tiny, bits):
    with pytest.raises(anybit.InvalidArgument, match=r"kv_bits is .*, but must be 8"):
        anybit.load(tiny, kv_bits=bits)
