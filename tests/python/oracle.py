"""transformers and bitsandbytes, as they compute without anybit."""

import copy

import numpy as np
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit, Params4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def dequantize_as_one_row(layer):
    """With AVX-512, bitsandbytes takes the wrong scales where blocks straddle rows."""
    state = copy.copy(layer.weight.quant_state)
    state.shape = torch.Size([1, state.shape.numel()])
    state.dtype = torch.float32
    weight = dequantize_4bit(layer.weight.data, state).view(layer.out_features, -1)
    layer.forward = lambda x: torch.nn.functional.linear(x, weight.to(x.dtype), layer.bias)


def load_oracle(folder, quant="none", **settings):
    options = {}
    if quant == "int8":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True, **settings)
    elif quant != "none":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quant,
            bnb_4bit_compute_dtype=torch.float32,
            **settings,
        )
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **options
    )
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default one leaves the cap out.
    for parameter in model.parameters():
        # In a checkpoint that is already quantized, the others keep their stored dtype.
        if parameter.is_floating_point() and not isinstance(parameter, Params4bit):
            parameter.data = parameter.data.float()
    for module in model.modules():
        # On CPUs with AVX512-BF16, bitsandbytes would compute in bfloat16 whatever was asked.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if isinstance(module, Linear4bit):
            module.compute_dtype = torch.float32
            if module.in_features % module.weight.quant_state.blocksize:
                dequantize_as_one_row(module)
    return model.eval()


def oracle_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def relative_error(got, expected):
    """The worst row's largest error, relative to that row's largest logit."""
    return (np.abs(got - expected).max(axis=-1) / np.abs(expected).max(axis=-1)).max()
