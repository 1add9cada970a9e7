"""Quantized layers, and the weights that they stand for, worked out without their kernels."""

import bitsandbytes as bnb
import torch

from tensors import randn

INPUTS, OUTPUTS = 128, 70


def linear_4bit(dtype=torch.float32, seed=0, **options):
    layer = bnb.nn.Linear4bit(
        INPUTS, OUTPUTS, compute_dtype=dtype, **{"quant_type": "nf4", **options}
    )
    layer.load_state_dict({"weight": randn(OUTPUTS, INPUTS, seed=seed), "bias": randn(OUTPUTS)})
    return layer.to("cpu")


def linear_8bit(seed=0, threshold=3.0):
    layer = bnb.nn.Linear8bitLt(INPUTS, OUTPUTS, has_fp16_weights=False, threshold=threshold)
    layer.weight = bnb.nn.Int8Params(
        randn(OUTPUTS, INPUTS, seed=seed), False, has_fp16_weights=False
    )
    return layer.to("cpu")


def weight_4bit(packed, state):
    data = packed.data.flatten().view(torch.uint8).long()
    absmax = state.absmax
    if state.nested:
        scales = state.state2.absmax.repeat_interleave(256)[: len(absmax)]
        absmax = state.state2.code[absmax.long()] * scales + state.offset
    values = state.code[torch.stack([data >> 4, data & 15], 1).flatten()]
    return (values * absmax.repeat_interleave(state.blocksize)).view(state.shape).double()


def weight_of(layer):
    if isinstance(layer, bnb.nn.Linear4bit):
        return weight_4bit(layer.weight, layer.weight.quant_state)
    absmax = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    return layer.weight.data.double() * absmax[:, None] / 127
