"""transformers and bitsandbytes, as they compute without anybit."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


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
    return model.eval()


def oracle_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def relative_error(got, expected):
    """The worst row's largest error, relative to that row's largest logit."""
    return (np.abs(got - expected).max(axis=-1) / np.abs(expected).max(axis=-1)).max()
