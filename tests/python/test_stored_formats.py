"""Checkpoints that auto-round, compressed-tensors, transformers and MLX have quantized give the
logits of the weights that those libraries dequantize from them."""

import json
import math
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch.qlinear_torch import QuantLinear as QuantLinearAsStored
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import anybit
from checkpoints import edit_json
from command import anybit_json
from oracle import load_oracle
from seeded import logits
from stored import WIDE, check_quantized, save_base


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def layers_in(folder, suffix):
    """By module, its tensors by their last names."""
    tensors = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]
    return {
        m: {n.removeprefix(f"{m}."): t for n, t in tensors.items() if n.startswith(f"{m}.")}
        for m in modules
    }


def auto_round(base, out, method, **settings):
    rounder = AutoRound(str(base), iters=0, disable_opt_rtn=True, **settings)
    rounder.quantize_and_save(str(out), format=method)
    return next(out.rglob("config.json")).parent


@pytest.fixture(scope="module")
def gptq(base, tmp_path_factory):
    return auto_round(
        base, tmp_path_factory.mktemp("gptq"), "auto_gptq", bits=4, group_size=32, sym=False
    )


def dequantize_gptq(layer, bits):
    inputs = layer["qweight"].shape[0] * 32 // bits
    # With a group for each input, since its own use of g_idx fails for some shapes.
    module = QuantLinear(bits, 1, inputs, layer["qweight"].shape[1], bias=False)
    module.qweight, module.qzeros = layer["qweight"], layer["qzeros"][layer["g_idx"]]
    module.scales = layer["scales"].float()[layer["g_idx"]]
    return module(torch.eye(inputs)).T


@pytest.mark.parametrize(("bits", "group", "sym"), [(4, 128, False), (8, -1, True), (4, 24, True)])
def test_gptq(base, tmp_path, bits, group, sym):
    folder = auto_round(base, tmp_path / "gptq", "auto_gptq", bits=bits, group_size=group, sym=sym)
    weights = {
        name: dequantize_gptq(layer, bits) for name, layer in layers_in(folder, ".qweight").items()
    }
    check_quantized(base, folder, weights, tmp_path)


@pytest.mark.parametrize(
    ("settings", "packing"),
    [
        (
            {
                "bits": 3,
                "group_size": 32,
                "layer_config": {"down_proj": {"bits": 8, "group_size": 64}},
            },
            ":auto_gptq",
        ),
        ({"bits": 3, "group_size": 64, "sym": False}, ""),
        ({"bits": 4, "group_size": 64, "sym": False}, ":auto_awq"),
    ],
)
def test_auto_rounds_own_layout(base, tmp_path, settings, packing):
    folder = auto_round(
        base, tmp_path / "own", "auto_round" + packing * ("awq" in packing), **settings
    )
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert (stated["quant_method"], stated["packing_format"]) == (
        "auto-round",
        f"auto_round{packing}",
    )
    weights = {}
    for name, layer in layers_in(folder, ".qweight").items():
        own = (
            settings["layer_config"]["down_proj"]
            if packing == ":auto_gptq" and "down" in name
            else settings
        )
        tables = (layer["qweight"], layer["qzeros"], layer["scales"].float())
        if "awq" in packing:
            weights[name] = dequantize_gemm(*tables, 4, 64).T
            continue
        inputs = len(layer["qweight"]) * 32 // own["bits"]
        kind = QuantLinear if packing else QuantLinearAsStored
        module = kind(own["bits"], own["group_size"], inputs, layer["qweight"].shape[1], bias=False)
        module.qweight, module.qzeros, module.scales = tables
        weights[name] = module(torch.eye(inputs)).T
    check_quantized(base, folder, weights, tmp_path)


def changed(folder, out, change=lambda name, tensor: tensor, **settings):
    """A copy of a checkpoint, with other tensors or other settings of its quantization."""
    out.mkdir()
    tensors = {
        name: change(name, tensor)
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(
        {n: t.contiguous() for n, t in tensors.items() if t is not None}, out / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    edit_json(
        out / "config.json",
        **config | {"quantization_config": config["quantization_config"] | settings},
    )
    return out


def test_gptq_with_groups_in_any_order(base, gptq, tmp_path):
    """They differ in length too. tests/peers has files that GPTQModel wrote with `desc_act`."""
    torch.manual_seed(0)
    shuffle = lambda name, t: t[torch.randint(len(t), t.shape)] if name.endswith("g_idx") else t  # noqa: E731
    folder = changed(gptq, tmp_path / "shuffled", shuffle, desc_act=True)
    weights = {
        name: dequantize_gptq(layer, 4) for name, layer in layers_in(folder, ".qweight").items()
    }
    check_quantized(base, folder, weights, tmp_path)


def test_gptq_in_other_spellings_is_the_same(gptq, tmp_path):
    wanted = logits(gptq)
    raised = lambda name, t: t + 0x11111111 if name.endswith("qzeros") else t  # noqa: E731
    assert np.array_equal(
        logits(changed(gptq, tmp_path / "v2", raised, checkpoint_format="gptq_v2")), wanted
    )

    old = changed(gptq, tmp_path / "old", lambda name, t: None if name.endswith("g_idx") else t)
    edit_json(old / "config.json", quantization_config=None)
    edit_json(old / "quantize_config.json", bits=4, group_size=32, desc_act=False)
    (old / "model.safetensors").rename(old / "gptq_model-4bit-32g.safetensors")
    assert np.array_equal(logits(old), wanted)


def test_the_same_bytes_under_the_other_convention_are_other_weights(gptq, tmp_path):
    first = anybit.load(same := changed(gptq, tmp_path / "v1"))
    second = anybit.load(changed(same, tmp_path / "v2", checkpoint_format="gptq_v2"))
    assert not np.array_equal(first.session().feed([1]), second.session().feed([1]))


def test_awq_with_a_layer_left_out(base, tmp_path):
    folder = auto_round(
        base,
        tmp_path / "awq",
        "auto_awq",
        bits=4,
        group_size=64,
        sym=False,
        ignore_layers="down_proj",
    )
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert "down_proj" in str(settings["modules_to_not_convert"])
    weights = {
        name: dequantize_gemm(layer["qweight"], layer["qzeros"], layer["scales"].float(), 4, 64).T
        for name, layer in layers_in(folder, ".qweight").items()
    }
    check_quantized(base, folder, weights, tmp_path)
    floats = {"f16", "bf16", "f32"}  # Which of them auto-round saves depends on the CPU.
    assert anybit_json("info", folder)["formats"].keys() - floats == {"awq 4-bit"}


def _extremes(weight, args):
    rows, columns = weight.shape
    height, width = args.block_structure or (
        rows if args.strategy == "tensor" else 1,
        args.group_size or columns,
    )
    pool = lambda x: torch.nn.functional.max_pool2d(x[None], (height, width), ceil_mode=True)[0]  # noqa: E731
    return -pool(-weight), pool(weight)


def compress(base, folder, weights, activations=None, targets=("Linear",)):
    """As llmcompressor does without calibration. Gives the weights that it stands for."""
    model = load_oracle(base)
    scheme = {"targets": list(targets), "weights": weights, "input_activations": activations}
    apply_quantization_config(
        model,
        QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", "re:.*0.mlp.up_proj"]),
    )
    dequantized = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            args = module.quantization_scheme.weights
            whole = None
            if hasattr(module, "weight_global_scale"):
                whole = generate_gparam(module.weight.data.min(), module.weight.data.max())
                module.weight_global_scale.data.copy_(whole)
            scale, zero = calculate_qparams(*_extremes(module.weight.data, args), args, whole)
            module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zero.reshape(module.weight_scale.shape))
            dequantized[name] = fake_quantize(
                module.weight.data, scale, zero, args, global_scale=whole
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return dequantized


INT8 = {"num_bits": 8, "strategy": "token", "dynamic": True}
FP8 = {"num_bits": 8, "type": "float"}
SCHEMES = {
    "int4": ({"num_bits": 4, "strategy": "group", "group_size": 64}, None, ("Linear", "Embedding")),
    "int4-asymmetric": (
        {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
    ),
    "int3-asymmetric": (
        {"num_bits": 3, "strategy": "group", "group_size": 8, "symmetric": False},
        None,
        ("Linear", "Embedding"),
    ),
    "int8": ({"num_bits": 8, "strategy": "channel"},),
    "int8-asymmetric": ({"num_bits": 8, "strategy": "channel", "symmetric": False},),
    "w8a8": ({"num_bits": 8, "strategy": "channel"}, INT8),
    "w8a8-asymmetric": ({"num_bits": 8, "strategy": "tensor", "symmetric": False}, INT8),
    "fp8-tensor": (FP8 | {"strategy": "tensor"}, FP8 | {"strategy": "tensor"}),
    "fp8-channel": (FP8 | {"strategy": "channel"}, INT8 | FP8),
    "fp8-block": (FP8 | {"strategy": "block", "block_structure": [128, 128]}, INT8 | FP8),
    "nvfp4": (
        {
            "num_bits": 4,
            "type": "float",
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": torch.float8_e4m3fn,
        },
    ),
    "mxfp4": (
        {
            "num_bits": 4,
            "type": "float",
            "strategy": "group",
            "group_size": 32,
            "scale_dtype": torch.uint8,
        },
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(base, tmp_path, scheme):
    weights = compress(base, tmp_path / "stored", *SCHEMES[scheme])
    check_quantized(base, tmp_path / "stored", weights, tmp_path)


@pytest.mark.parametrize(("scheme", "algorithm"), [("nvfp4", "NVFP4"), ("fp8-tensor", "FP8")])
def test_modelopts_names(base, tmp_path, scheme, algorithm):
    """tests/peers has files that ModelOpt itself wrote."""
    weights = compress(base, folder := tmp_path / "stored", *SCHEMES[scheme])
    tensors = {
        name.replace("_packed", "").replace("weight_global_scale", "weight_scale_2"): (
            1 / tensor[0] if "global" in name else tensor
        )
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=None)
    edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": algorithm})
    check_quantized(base, folder, weights, tmp_path)


def quantize_to_fp8(base, folder, **settings):
    config = FineGrainedFP8Config(**settings)
    owner = SimpleNamespace(quantization_config=config)
    tensors, weights = load_file(base / "model.safetensors"), {}
    for name in [name for name in tensors if "_proj" in name]:
        if len(stored := Fp8Quantize(owner).convert({name: tensors[name]})) == 2:
            weights[name.removesuffix(".weight")] = Fp8Dequantize(owner)._dequantize_one(
                *stored.values(), torch.float32
            )
        tensors |= stored
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    edit_json(
        folder / "config.json",
        **json.loads((base / "config.json").read_text()),
        quantization_config=config.to_dict(),
    )
    return weights


@pytest.mark.parametrize("settings", [{}, {"weight_block_size": (32, 64), "scale_fmt": "ue8m0"}])
def test_transformers_fp8(base, tmp_path, settings):
    weights = quantize_to_fp8(base, tmp_path / "stored", **settings)
    check_quantized(base, tmp_path / "stored", weights, tmp_path)


def test_a_nan_in_fp8_stays_one(base, tmp_path):
    quantize_to_fp8(base, tmp_path / "stored")

    def damage(name, tensor):
        if name.endswith("0.self_attn.o_proj.weight"):
            tensor[5, 7] = math.nan
        return tensor

    assert np.isnan(logits(changed(tmp_path / "stored", tmp_path / "damaged", damage))).all()


def mixed(path, _module):
    if "o_proj" in path:
        return False
    return {"bits": 6, "group_size": 32} if "down_proj" in path or "embed" in path else True


@pytest.mark.parametrize(
    ("bits", "group", "mode", "predicate"),
    [
        *((bits, 64, "affine", None) for bits in (2, 3, 4, 5, 6, 8)),
        (3, 64, "affine", mixed),
        (4, 32, "mxfp4", None),
        (8, 32, "mxfp8", None),
        (4, 16, "nvfp4", None),
    ],
)
def test_mlx(tmp_path, bits, group, mode, predicate):
    base = save_base(tmp_path / "base", WIDE | {"tie_word_embeddings": bits % 2 == 0})
    model, config = mlx_lm.utils.load_model(base)
    model, config = mlx_lm.utils.quantize_model(
        model, config, group, bits, mode, quant_predicate=predicate
    )
    folder = tmp_path / "stored"
    mlx_lm.utils.save_model(folder, model)
    mlx_lm.utils.save_config(config, folder / "config.json")
    weights = {}
    for name, layer in model.named_modules():
        if "scales" in layer:
            tables = (
                [layer[key].astype(mx.float32) for key in ("scales", "biases")]
                if mode == "affine"
                else [layer.scales]
            )
            options = {
                "group_size": layer.group_size,
                "bits": layer.bits,
                "mode": layer.mode,
                "dtype": mx.float32,
            }
            weights[name] = torch.tensor(np.array(mx.dequantize(layer.weight, *tables, **options)))
    check_quantized(base, folder, weights, tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"bits": 3}, "bits is 3"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "hqq"}, "hqq.*supported methods.*original"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "auto-round", "rotation_config": {"size": 32}}, "rotation_config"),
        (
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}},
            "transform",
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "sparsity_config": {"format": "sparse-24-bitmask"},
            },
            "sparse",
        ),
        ({"quant_method": None, "desc_act": None, "damp_percent": None, "mode": "nvfp6"}, "nvfp6"),
    ],
)
def test_what_we_lack_is_refused_by_name(gptq, tmp_path, settings, cause):
    with pytest.raises(anybit.Unsupported, match=cause):
        anybit.load(changed(gptq, tmp_path / "changed", **settings))


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("g_idx", lambda t: t + 1, "g_idx .* from 0 to 3, not 4"),
        ("g_idx", lambda t: t - 1, "not -1"),
        ("qweight", lambda t: t[1:], "qweight .* bits"),
        ("qweight", lambda t: t.short(), "qweight is I16"),
        ("qzeros", lambda t: t[:, 1:], "qzeros .* shape"),
        ("qzeros", lambda t: None, "qzeros is missing"),
        ("scales", lambda t: t[:0], "scales"),
    ],
)
def test_tensors_that_do_not_fit_are_named(gptq, tmp_path, suffix, damage, cause):
    folder = changed(
        gptq, tmp_path / "damaged", lambda n, t: damage(t) if n.endswith(f"q_proj.{suffix}") else t
    )
    with pytest.raises(anybit.FormatError, match=cause):
        anybit.load(folder)
