"""transformers and bitsandbytes, as they compute without anybit."""

import copy

import numpy as np
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def dequantize_as_one_row(layer):
    """With AVX-512, bitsandbytes takes the wrong scales where blocks straddle rows."""
    state = copy.copy(layer.weight.quant_state)
    state.shape = torch.Size([1, state.shape.numel()])
    weight = dequantize_4bit(layer.weight.data, state).view(layer.out_features, -1)
    layer.forward = lambda x: torch.nn.functional.linear(x, weight.to(x.dtype), layer.bias)


def load_oracle(folder, quant="none"):
    options = {}
    if quant != "none":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=quant, bnb_4bit_compute_dtype=torch.float32
        )
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **options
    )
    for module in model.modules():
        # On CPUs with AVX512-BF16, bitsandbytes would compute in bfloat16 whatever was asked.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if isinstance(module, Linear4bit) and module.in_features % module.weight.blocksize:
            dequantize_as_one_row(module)
    return model.eval()


def oracle_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def relative_error(got, expected):
    """The worst row's largest error, relative to that row's largest logit."""
    return (np.abs(got - expected).max(axis=-1) / np.abs(expected).max(axis=-1)).max()
