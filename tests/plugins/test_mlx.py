"""What only the `mlx` plug-in does. test_accelerators.py has what all plug-ins do."""

import numpy as np
import pytest

import anybit
from families import GPT_OSS, QWEN3_MOE
from gguf_files import write_gguf
from seeded import LLAMA, TOKENS, save_seeded

VOCABULARY = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}
MIXTURE = QWEN3_MOE | {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64}


def on_mlx(path, **options):
    model = anybit.load(path, backend="mlx", precision="exact", **options)
    assert {place["backend"] for place in model.placements if not place["folded"]} == {"mlx"}
    return model


def logits_on_cpu(path, tokens=TOKENS, **options):
    return anybit.load(path, backend="cpu", precision="exact", **options).session().feed_all(tokens)


def assert_close(got, wanted):
    assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()


def temporary_bytes(model, tokens):
    """The most that MLX holds beyond anybit's buffers while the model reads these tokens."""
    session = model.session()
    session.feed(tokens)  # This allocates the session's buffers.
    anybit.reset_peak_memory()
    session.feed(tokens)
    memory = anybit.get_memory_by_device()["mlx"]
    return memory["peak"] - memory["active"]


@pytest.mark.parametrize("settings", [LLAMA, GPT_OSS], ids=["plain", "sinks and a window"])
def test_attends_to_a_cache_of_bytes(settings, tmp_path):
    folder = save_seeded(tmp_path, settings)
    session = on_mlx(folder, quant="none", kv_bits=8).session()
    got = [*session.feed_all(TOKENS[:60]), *(session.feed([token]) for token in TOKENS[60:])]
    in_bytes, in_floats = (logits_on_cpu(folder, quant="none", kv_bits=bits) for bits in (8, None))
    # A key's last bits may decide which byte it is rounded to, so a few logits differ by more.
    assert np.abs(got - in_bytes).mean() < np.abs(in_floats - in_bytes).mean() / 10


@pytest.mark.parametrize("kind", ["Q4_1", "MXFP4", "Q5_1", "BF16"])
def test_multiplies_by_experts_as_they_are_stored_or_expanded(kind, tmp_path):
    base = save_seeded(tmp_path / "base", MIXTURE)
    path = write_gguf(base, tmp_path / "model.gguf", [kind], VOCABULARY)
    assert_close(on_mlx(path).session().feed_all(TOKENS), logits_on_cpu(path))


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_1"])
def test_experts_that_are_not_chosen_take_no_temporary_memory(kind, tmp_path):
    def needed(count):
        settings = MIXTURE | {"num_hidden_layers": 1, "num_experts": count}
        base = save_seeded(tmp_path / str(count), settings)
        path = write_gguf(base, tmp_path / f"{count}.gguf", [kind], VOCABULARY)
        return temporary_bytes(on_mlx(path), TOKENS[:1])

    # The scales of one stack of 128 experts would take 1 MB or more.
    assert needed(128) < needed(4) + 500_000


@pytest.mark.parametrize("kind", ["Q5_1", "BF16"])
def test_a_large_matrix_is_expanded_in_parts(kind, tmp_path):
    count, tokens = 150_000, [0, 149_999, 77_777]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": count}
    base = save_seeded(tmp_path / "base", LLAMA | sizes | {"tie_word_embeddings": True})
    vocabulary = VOCABULARY | {"tokens": [str(i) for i in range(count)]}
    path = write_gguf(base, tmp_path / "model.gguf", [kind], vocabulary)
    model = on_mlx(path)
    assert_close(model.session().feed_all(tokens), logits_on_cpu(path, tokens))
    assert temporary_bytes(model, tokens) < 80_000_000  # As floats, the head takes 154 MB.
