"""GGUF's narrowest types, those with a factor beside them, and those that `gguf` cannot read."""

import gguf
import numpy as np
import pytest
import torch

import anybit
from families import QWEN3_MOE
from gguf_files import TYPES, dequantized_by_transformers, in_floats, rewrite_gguf, write_gguf
from oracle import relative_error
from seeded import LLAMA, TOKENS, logits, save_seeded
from stored import check_stored

BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
MIXTURE = QWEN3_MOE | BLOCKS | {"head_dim": 64, "moe_intermediate_size": 256}
VOCABULARY = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_seeded(tmp_path_factory.mktemp("mixture"), MIXTURE)


@pytest.mark.parametrize("kind", TYPES[TYPES.index("NVFP4") :])
def test_in_experts(mixture, kind, tmp_path):
    path = write_gguf(mixture, tmp_path / "model.gguf", [kind], VOCABULARY)
    expected = logits(in_floats(path, tmp_path / "floats.gguf"))
    assert relative_error(logits(path), expected) < 1e-4
    whole = anybit.load(path).session().feed_all(TOKENS)
    assert np.median(abs(whole - expected)) < 0.08 * np.median(abs(expected))


def q1_0(shape, random):
    scales = random.uniform(-0.1, 0.1, (*shape[:-1], shape[-1] // 128, 1)).astype(np.float16)
    bits = random.integers(0, 256, (*scales.shape[:-1], 16), np.uint8)
    weights = (np.unpackbits(bits, axis=-1, bitorder="little") * 2.0 - 1) * scales
    return 41, np.concatenate([scales.view(np.uint8), bits], axis=-1), weights


def q2_0(shape, random):
    scales = random.uniform(-0.1, 0.1, (*shape[:-1], shape[-1] // 64, 1)).astype(np.float16)
    codes = random.integers(0, 256, (*scales.shape[:-1], 16), np.uint8)
    levels = (codes[..., None] >> np.arange(0, 8, 2) & 3).reshape(*scales.shape[:-1], 64) - 1.0
    return 42, np.concatenate([scales.view(np.uint8), codes], axis=-1), levels * scales


def f8_e4m3(shape, random):
    codes = torch.tensor(random.normal(0, 0.1, shape)).to(torch.float8_e4m3fn)
    return 43, codes.view(torch.uint8).numpy(), codes.float().numpy()


def nvfp4(shape, random):
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // 64, 36), np.uint8)
    blocks[..., :4] = random.integers(1, 24, blocks[..., :4].shape)
    return 40, blocks, gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)


def with_matrices_of(make, source, folder):
    """That file, and one in floats. The 8-bit and 4-bit floats get factors, as ModelOpt's have."""
    random, floats = np.random.default_rng(0), {}

    def quantized(_, tensors):
        for name, (data, _) in list(tensors.items()):
            if data.ndim < 2:
                continue
            number, blocks, weights = make(data.shape, random)
            tensors[name] = (blocks, number, data.shape)
            floats[name] = weights.reshape(data.shape).astype(np.float32)
            if make in (f8_e4m3, nvfp4) and name.startswith("blk"):
                factors = random.uniform(0.5, 1.5, data.shape[:-2] or 1).astype(np.float32)
                tensors[name.replace(".weight", ".scale")] = factors
                tensors[name.replace(".weight", ".input_scale")] = factors + 7
                floats[name] *= factors.reshape(-1, *[1] * (data.ndim - 1))

    path = rewrite_gguf(source, folder / "model.gguf", quantized)
    return path, rewrite_gguf(source, folder / "floats.gguf", lambda _, all_: all_.update(floats))


@pytest.mark.parametrize("make", [q1_0, q2_0, f8_e4m3, nvfp4])
def test_types_by_their_formulas(mixture, make, tmp_path):
    dense = save_seeded(tmp_path / "dense", LLAMA | BLOCKS)
    source = write_gguf(dense, tmp_path / "source.gguf", vocabulary=VOCABULARY)
    path, floats = with_matrices_of(make, source, tmp_path)
    check_stored(path, dequantized_by_transformers(floats, tmp_path / "plain"), tmp_path)

    (folder := tmp_path / "mixture").mkdir()
    source = write_gguf(mixture, folder / "source.gguf", vocabulary=VOCABULARY)
    path, floats = with_matrices_of(make, source, folder)
    assert relative_error(logits(path), logits(floats)) < 1e-4


@pytest.mark.parametrize("kind", TYPES[TYPES.index("NVFP4") :])
def test_they_take_about_their_files_size(kind, tmp_path_factory, wide):
    path = write_gguf(wide, tmp_path_factory.mktemp(kind) / "model.gguf", [kind], VOCABULARY)
    before = anybit.get_active_memory()
    model = anybit.load(path, backend="cpu")
    assert anybit.get_active_memory() - before < 1.15 * path.stat().st_size
    del model


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 128}
    return save_seeded(tmp_path_factory.mktemp("wide"), LLAMA | BLOCKS | sizes)
