"""llama.cpp runs the GGUF files that anybit writes."""

import llama_cpp
import numpy as np
import pytest

import anybit
from anybit.text.tokenizer import Tokenizer
from oracle import load_oracle, oracle_logits, relative_error
from seeded import LLAMA, TOKENS
from test_tuning import SHORT, WIDE, save

ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    "settings",
    [
        WIDE | {"rope_parameters": ROPE, "tie_word_embeddings": True},
        LLAMA | {"model_type": "mistral", "sliding_window": None},
        LLAMA | {"model_type": "qwen2"},
        LLAMA | {"model_type": "qwen3", "head_dim": 32},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_each_architecture(tmp_path, settings):
    base = save(tmp_path / "base", settings)
    anybit.quantize(base, tmp_path / "m.gguf", bits=17, **SHORT)
    model = llama_cpp.Llama(str(tmp_path / "m.gguf"), logits_all=True, verbose=False)
    model.eval(TOKENS)
    got = np.array(model.scores[: len(TOKENS)])
    assert relative_error(got, oracle_logits(load_oracle(base), TOKENS)) < 0.01
    assert model.tokenize("Grüße, 123".encode()) == Tokenizer(base).encode("Grüße, 123")
