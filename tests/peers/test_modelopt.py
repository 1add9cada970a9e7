"""Checkpoints that NVIDIA's ModelOpt quantized and exported."""

import copy

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file

from oracle import load_oracle
from seeded import TOKENS
from stored import WIDE, check_quantized, save_base


@pytest.mark.parametrize(
    "scheme",
    [
        "NVFP4_DEFAULT_CFG",
        "FP8_DEFAULT_CFG",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    ],
)
def test_modelopt(tmp_path, scheme):
    base, folder = (
        save_base(tmp_path / "base", WIDE | {"intermediate_size": 256, "num_key_value_heads": 4}),
        tmp_path / "out",
    )
    model = load_oracle(base)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, scheme)), lambda m: m(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=folder)
    tensors, weights = load_file(folder / "model.safetensors"), {}
    for module in [n.removesuffix(".weight_scale") for n in tensors if n.endswith(".weight_scale")]:
        codes, scales = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
        if codes.dtype == torch.uint8:
            stored = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            factor = tensors[f"{module}.weight_scale_2"]
            weights[module] = stored.dequantize(
                scale=scales, double_scale=factor, block_sizes={-1: 16}
            )
        elif scales.ndim == 4:
            blocks = codes.float().view(len(scales), 128, -1, 128)
            weights[module] = (blocks * scales).view(codes.shape)
        else:
            weights[module] = codes.float() * scales.reshape(-1, 1)
    check_quantized(base, folder, weights, tmp_path)
