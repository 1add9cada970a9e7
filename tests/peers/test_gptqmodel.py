"""Files that GPTQModel wrote, with the inputs in the order of their importance."""

import pytest
import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

from stored import check_quantized, save_base


@pytest.mark.parametrize("convention", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 128)])
def test_desc_act(tmp_path, monkeypatch, convention, bits, group):
    monkeypatch.chdir(tmp_path)  # It writes logs.
    base, folder = save_base(tmp_path / "base"), tmp_path / "stored"
    order = {"desc_act": True, "act_group_aware": False}
    config = QuantizeConfig(
        bits=bits,
        group_size=group,
        sym=False,
        format=convention,
        device="cpu",
        offload_to_disk=False,
        **order,
    )
    model = GPTQModel.load(str(base), config)
    # A row of positive weights has the zero point 0, which the first convention cannot hold.
    model.model.model.layers[0].mlp.up_proj.weight.data[3].abs_().add_(0.1)
    mask = torch.ones(1, 64, dtype=torch.long)
    model.quantize(
        [{"input_ids": torch.randint(3, 97, (1, 64)), "attention_mask": mask} for _ in range(8)]
    )
    model.save(str(folder))

    weights = {}
    for name, layer in GPTQModel.load(
        str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16
    ).model.named_modules():
        if hasattr(layer, "qweight"):
            assert not torch.equal(layer.g_idx, layer.g_idx.sort().values) or layer.g_idx.max() == 0
            layer.scales = layer.scales.float()
            weights[name] = layer.dequantize_weight().T
    check_quantized(base, folder, weights, tmp_path)
