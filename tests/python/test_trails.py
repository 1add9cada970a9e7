"""Recurrent states and windows cannot be rewound. Checkpoints bound the work, in the same bits."""

import random

import numpy as np
import pytest

import anybit
from anybit import _core
from checkpoints import PROSE, byte_tokenizer
from families import GEMMA3, GEMMA4, QWEN3_5
from seeded import save_seeded

TEXT = PROSE.read_text().encode("ascii", "ignore").decode()
OPTIONS = {"max_tokens": 12, "temperature": 1, "seed": 1, "logprobs": 1}


MODELS = {
    "hybrid": QWEN3_5,
    "windows": GEMMA4 | {"sliding_window": 70},
    "only-windows": GEMMA3 | {"num_hidden_layers": 2},
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    settings = MODELS[request.param] | {"vocab_size": 300, "max_position_embeddings": 20000}
    folder = save_seeded(tmp_path_factory.mktemp(request.param), settings)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def cold(folder):
    return anybit.load(folder, cache=False)


def test_a_session_has_the_bits_of_a_cold_run_wherever_it_goes_back_to(cold, tmp_path):
    choose = random.Random(0)
    session = cold.session()
    for _ in range(60):
        tokens = [choose.randrange(256) for _ in range(choose.choice([1, 1, 4, 16, 17, 300]))]
        held = len(session.tokens)
        session.rewind(max(held - choose.choice([0, 0, 1, 3, 9, 200, 700]), 0))
        if choose.random() < 0.2:
            session.save(tmp_path / "saved")
            session = cold.resume(tmp_path / "saved")
        got = session.feed(tokens) if choose.random() < 0.5 else session.feed_all(tokens)[-1]
        assert np.array_equal(got, cold.session().feed(session.tokens))


def generate_alone(model, prompt):
    return model.generate(prompt, **OPTIONS)


def generate_in_an_engine(model, prompt):
    return model.generate_many([prompt], **OPTIONS)[0]


@pytest.mark.parametrize("generate", [generate_alone, generate_in_an_engine])
def test_a_later_prompt_computes_a_bounded_tail(folder, cold, tmp_path, generate):
    def computed_again(prompt, shared):
        """By a model of its own, which finds the cache on disk."""
        answer = generate(anybit.load(folder, cache=anybit.PrefixCache(tmp_path)), prompt)
        wanted = cold.generate(prompt, speculate=False, **OPTIONS)
        assert (answer.finish(), answer.logprobs) == (wanted.finish(), wanted.logprobs)
        return shared - answer.reused_prefix_len

    first = TEXT[:3000] + "<think>"
    assert computed_again(first, 0) == 0
    # The template has rewritten the first answer, and what opened it.
    assert 0 <= computed_again(TEXT[:3000] + "An answer. And now?", 3000) < 32
    assert 0 <= computed_again(first, len(first)) <= 32
    # Windows reach back a fixed way, and recurrent states further, ever more thinly.
    for shared in (2900, 2550) if "windows" in folder.name else (2900, 2000, 700):
        assert 0 <= computed_again(TEXT[:shared] + "#" * 400, shared) <= max(256, 3000 - shared)
    # Where two prompts have parted, a third finds a checkpoint.
    computed_again(TEXT[:2000] + "#" * 400, 2000)
    assert 0 <= computed_again(TEXT[:2000] + "@" * 400, 2000) <= 64


def describe(folder):
    return _core.describe_model(folder, _core.ModelOptions("nf4", None, None, False, None))


def test_the_state_does_not_grow_with_the_text_as_keys_do(folder, cold):
    def beside_the_keys(length):
        before = anybit.get_active_memory()
        session = cold.session()
        session.feed([7] * length)
        for _ in range(300):
            session.feed([9])
        keys = (
            describe(folder)["state_bytes_per_token"] * len(session.tokens) * 1.14
        )  # With room to grow.
        return anybit.get_active_memory() - before - keys

    # A recurrent state has one more checkpoint or two for each doubling.
    more = 0 if "windows" in folder.name else 8 * describe(folder)["fixed_state_bytes"]
    # Both end at the same place in a batch, so that their windows lie across as many pages.
    assert beside_the_keys(16000) <= beside_the_keys(16000 - 55 * 256) + more
    if folder.name.startswith("only"):
        assert describe(folder)["state_bytes_per_token"] == 0
