"""The ways in which a mixture's experts are stored, or quantized while they load."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import anybit
import seeded
from anybit import _core
from checkpoints import byte_tokenizer, edit_json
from families import FAMILIES, GPT_OSS, QWEN3_MOE, save_multimodal
from gguf_files import write_gguf
from oracle import load_oracle, oracle_logits, relative_error
from seeded import TOKENS, save_seeded

WHOLE_BLOCKS = QWEN3_MOE | {"head_dim": 16, "moe_intermediate_size": 64}
WHOLE_GPT_OSS = GPT_OSS | {"head_dim": 16, "intermediate_size": 128}
VOCABULARY = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}


def load_within(room, folder, **options):
    gc.collect()
    usual = anybit.get_memory_limit()
    anybit.set_memory_limit(anybit.get_active_memory() + room)
    try:
        with pytest.warns(UserWarning, match="experts do not fit the memory limit"):
            return anybit.load(folder, **options)
    finally:
        anybit.set_memory_limit(usual)


def logits(folder, quant="none"):
    """They are the same if some experts have to stay in the file."""
    weights = _core.describe_model(folder, _core.ModelOptions(quant, "exact", None, False, None))
    paged = load_within(weights["weight_bytes"] * 11 // 10, folder, quant=quant, precision="exact")
    expected = seeded.logits(folder, quant)
    assert np.array_equal(paged.session().feed_all(TOKENS), expected)
    return expected


def rewrite(folder, change):
    """`change` gives the tensors that stand for one, by name; or None to keep it."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(name, tensor) or {name: tensor}
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    return folder


def expected_of(folder):
    return oracle_logits(load_oracle(folder), TOKENS)


def is_layer(name):
    return name.endswith("_proj.weight")


def test_a_module_for_each_expert_is_the_same_as_one_tensor_for_all(tmp_path):
    apart = save_seeded(tmp_path / "apart", WHOLE_BLOCKS)
    joined = save_seeded(tmp_path / "joined", WHOLE_BLOCKS, save_original_format=False)
    assert "model.layers.0.mlp.experts.6.up_proj.weight" in load_file(apart / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(joined / "model.safetensors")
    assert np.array_equal(logits(apart), logits(joined))


def test_experts_are_quantized_while_they_load_and_the_router_is_not(tmp_path):
    def rounded(name, tensor):
        if is_layer(name):
            return {name: dequantize_4bit(*quantize_4bit(tensor, blocksize=64, quant_type="nf4"))}
        return None

    base = save_seeded(tmp_path / "base", WHOLE_BLOCKS)
    expected = expected_of(rewrite(save_seeded(tmp_path / "rounded", WHOLE_BLOCKS), rounded))
    assert relative_error(logits(base, "nf4"), expected) < 1e-4
    with pytest.raises(anybit.Unsupported, match="has experts"):
        anybit.quantize(base, tmp_path / "out")


def test_experts_that_bitsandbytes_quantized_twice(tmp_path):
    def codes_and_state(tensor):
        return quantize_4bit(tensor, blocksize=64, quant_type="nf4", compress_statistics=True)

    def stored(name, tensor):
        if is_layer(name):
            codes, state = codes_and_state(tensor)
            return {name: codes} | {
                f"{name}.{k}": t.clone() for k, t in state.as_dict(True).items()
            }
        return None

    def rounded(name, tensor):
        if is_layer(name):
            return {name: dequantize_4bit(*codes_and_state(tensor))}
        return None

    folder = rewrite(save_seeded(tmp_path / "stored", WHOLE_BLOCKS), stored)
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    expected = expected_of(rewrite(save_seeded(tmp_path / "rounded", WHOLE_BLOCKS), rounded))
    assert relative_error(logits(folder), expected) < 1e-4
    routed = [p for p in anybit.load(folder).placements if p["op"] == "routed_matmul"]
    assert sum(place["nodes"] for place in routed) == 2 * 3


def test_a_mixture_in_which_the_router_and_some_experts_are_not_quantized(tmp_path):
    scheme = QuantizationArgs(num_bits=8, strategy="channel")

    def codes_and_scales(name, tensor):
        if is_layer(name) and ".experts.2." not in name and ".experts.6.up" not in name:
            scales = tensor.abs().amax(dim=1, keepdim=True) / 127
            return quantize(tensor, scales, None, scheme, torch.int8), scales
        return None

    def stored(name, tensor):
        if both := codes_and_scales(name, tensor):
            return {name: both[0], f"{name}_scale": both[1]}
        return None

    def rounded(name, tensor):
        if both := codes_and_scales(name, tensor):
            return {name: dequantize(*both, None, scheme)}
        return None

    folder = rewrite(save_seeded(tmp_path / "stored", WHOLE_BLOCKS), stored)
    group = {"targets": ["Linear"], "weights": scheme.model_dump(mode="json")}
    settings = {"format": "int-quantized", "config_groups": {"all": group}}
    edit_json(
        folder / "config.json",
        quantization_config={"quant_method": "compressed-tensors"} | settings,
    )
    expected = expected_of(rewrite(save_seeded(tmp_path / "rounded", WHOLE_BLOCKS), rounded))
    assert relative_error(logits(folder), expected) < 1e-4


def test_the_mxfp4_of_gpt_oss(tmp_path):
    def blocks_and_scales(name, tensor):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensor.shape
            torch.manual_seed(sum(name.encode()))
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(0, 256, (*groups, 16), dtype=torch.uint8)
            return blocks, torch.randint(121, 124, groups, dtype=torch.uint8)
        return None

    def stored(name, tensor):
        if both := blocks_and_scales(name, tensor):
            return {f"{name}_blocks": both[0], f"{name}_scales": both[1]}
        return None

    def expanded(name, tensor):
        if both := blocks_and_scales(name, tensor):
            return {name: convert_moe_packed_tensors(*both, dtype=torch.float32)}
        return None

    folder = rewrite(save_seeded(tmp_path / "stored", WHOLE_GPT_OSS), stored)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected = expected_of(rewrite(save_seeded(tmp_path / "plain", WHOLE_GPT_OSS), expanded))
    assert relative_error(logits(folder, "nf4"), expected) < 1e-4
    assert anybit.load(folder).quant == "mxfp4"


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "MXFP4"])
def test_experts_in_the_types_of_gguf(tmp_path, kind):
    number = gguf.GGMLQuantizationType[kind]

    def rounded(name, tensor):
        if tensor.ndim == 2:
            return {
                name: torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), number), number))
            }
        return None

    base = save_seeded(tmp_path / "base", WHOLE_BLOCKS)
    path = write_gguf(base, tmp_path / "model.gguf", [kind], VOCABULARY)
    assert relative_error(logits(path), expected_of(rewrite(base, rounded))) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        WHOLE_BLOCKS | {"rope_theta": 1e4},
        GPT_OSS
        | {
            "head_dim": 16,
            "rope_theta": 1e4,
            "rope_scaling": {"rope_type": "default"},
            "layer_types": ["sliding_attention", "full_attention"],
        },
        FAMILIES["gemma4-moe"]
        | {
            "head_dim": 16,
            "global_head_dim": 32,
            "intermediate_size": 96,
            "moe_intermediate_size": 32,
        },
        FAMILIES["qwen3.5-moe"]
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "moe_intermediate_size": 32},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_mlx_has_names_and_layouts_of_its_own(tmp_path, settings):
    base = tmp_path / "base"
    if "qwen3_5" in settings["model_type"]:
        save_multimodal(base, settings, save_original_format=False)
    else:
        save_seeded(base, settings)
    if settings["model_type"] == "gpt_oss":  # MLX takes its matrices only as in MXFP4.
        rewrite(base, lambda n, t: {f"{n}.weight": t.mT} if n.endswith("_proj") else None)
    if "qwen3_5" not in settings["model_type"]:  # MLX reads them as transformers 4 spelled them.
        edit_json(base / "config.json", **settings)
    model, config = mlx_lm.utils.load_model(base)
    model, config = mlx_lm.utils.quantize_model(model, config, 32, 4)
    mlx_lm.utils.save_model(tmp_path / "stored", model)
    mlx_lm.utils.save_config(config, tmp_path / "stored/config.json")
    expected = np.array(model(mx.array([TOKENS]))[0])
    assert relative_error(logits(tmp_path / "stored"), expected) < 1e-4


def test_mlxs_nvfp4_with_a_factor_for_each_expert(tmp_path):
    base = save_seeded(tmp_path / "base", WHOLE_BLOCKS | {"rope_theta": 1e4})
    edit_json(base / "config.json", **WHOLE_BLOCKS, rope_theta=1e4)
    model, config = mlx_lm.utils.load_model(base)
    model, config = mlx_lm.utils.quantize_model(
        model, config, 16, 4, "nvfp4", True, lambda path, _: not path.endswith(".gate")
    )
    mlx_lm.utils.save_model(tmp_path / "stored", model)
    mlx_lm.utils.save_config(config, tmp_path / "stored/config.json")
    stored = mx.load(str(tmp_path / "stored/model.safetensors"))

    def rounded(name, _):
        expert = re.search(r"experts\.(\d+)", name)
        module = re.sub(r"experts\.\d+", "switch_mlp", name.removesuffix(".weight"))
        if f"{module}.scales" not in stored:
            return None
        codes, scales, *factor = (
            stored[f"{module}.{key}"][int(expert[1]) if expert else ...]
            for key in ("weight", "scales", "global_scale")[: 3 if expert else 2]
        )
        options = {"global_scale": factor[0]} if factor else {}
        weights = mx.dequantize(codes, scales, None, 16, 4, "nvfp4", dtype=mx.float32, **options)
        return {name: torch.tensor(np.array(weights))}

    assert relative_error(logits(tmp_path / "stored"), expected_of(rewrite(base, rounded))) < 1e-4


@pytest.mark.parametrize(("quant", "room"), [("none", 20e6), ("int8", 8e6), ("int5", 6e6)])
def test_experts_past_the_memory_limit_run_from_their_own_file(tmp_path, quant, room):
    many = {"num_hidden_layers": 8, "num_experts": 64, "moe_intermediate_size": 128}
    folder = save_seeded(tmp_path / "model", WHOLE_BLOCKS | many)  # The experts take 50 MB.
    expected = anybit.load(folder, quant=quant).session().feed_all(TOKENS)
    written = re.compile(r"wchar: (\d+)").search
    before = int(written(Path("/proc/self/io").read_text())[1])
    model = load_within(int(room), folder, quant=quant)
    assert int(written(Path("/proc/self/io").read_text())[1]) < before + 10_000

    def in_steps(_):
        session = model.session()
        return [*session.feed_all(TOKENS[:40]), *(session.feed([one]) for one in TOKENS[40:])]

    held = anybit.get_active_memory()
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(got, expected) for got in pool.map(in_steps, range(3)))
    assert anybit.get_active_memory() < held + 100_000


def test_a_mixture_that_fills_the_memory_leaves_room_for_its_work(tmp_path):
    many = {"num_hidden_layers": 8, "num_experts": 64, "moe_intermediate_size": 128}
    folder = save_seeded(tmp_path, WHOLE_BLOCKS | many | {"vocab_size": 8000})
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    gc.collect()
    usual = anybit.set_memory_limit(anybit.get_active_memory() + 40_000_000)
    try:
        with pytest.warns(UserWarning, match="experts do not fit"):
            model = anybit.load(folder, quant="none")
        for first in range(40):  # The prefix cache would take 12 MB.
            model.generate([first, *TOKENS * 4], max_tokens=1).finish()
        assert len(model.generate_many([TOKENS[:3], TOKENS[3:6]], max_tokens=2)) == 2
    finally:
        anybit.set_memory_limit(usual)
