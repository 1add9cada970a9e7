"""Small seeded models that transformers makes."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import anybit
from oracle import load_oracle

TOKENS = [(i * i + 3) % 97 for i in range(70)]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPT2 = {"model_type": "gpt2", "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 70}


def save_seeded(folder, settings, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        **{"vocab_size": 97, "bos_token_id": 1, "eos_token_id": 2} | copy.deepcopy(settings)
    )
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
            buffer += 0.15 * torch.randn_like(buffer)
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def logits(folder, quant="none", **options):
    return anybit.load(folder, quant=quant, precision="exact", **options).session().feed_all(TOKENS)


def train(base, out, quant="none", **settings):
    model = get_peft_model(load_oracle(base, quant), LoraConfig(task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(out)
    return out
