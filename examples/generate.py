"""Multiplies by an NF4 matrix, and streams a model's answer."""

import numpy as np

import anybit

weight = np.random.default_rng(0).standard_normal((256, 512), np.float32)
small = anybit.quantize_4bit(weight, "nf4")
exact = weight[:1] @ weight.T
error = np.linalg.norm(anybit.matmul_4bit(weight[:1], small) - exact) / np.linalg.norm(exact)
print(f"NF4 is off by {error:.0%}")

model = anybit.load("HuggingFaceTB/SmolLM2-135M-Instruct", progress=True)
for piece in model.generate("What is the capital of France?", max_tokens=7):
    print(piece, end="", flush=True)
print()
