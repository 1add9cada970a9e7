"""`fast` on whole models, against transformers with each of its documented roundings put in."""

import pytest
import torch
from bitsandbytes.functional import get_4bit_type, int8_vectorwise_quant, quantize_4bit
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import anybit
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, save_seeded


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
