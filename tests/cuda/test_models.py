"""Whole models on `cuda`, at the precisions that use tensor cores."""

import sys

import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import anybit
from card import TILINGS, counting, emulated
from checkpoints import SMOLLM, write_tiny_llama
from command import anybit_json, run
from families import FAMILIES
from gguf_files import TYPES, write_gguf
from heads import check_heads_on
from seeded import LLAMA, TOKENS, save_seeded, train
from split_mixture import LARGE_MIXTURE, check_split_mixture
from towers import check_tower_on

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.02}
EXPERTS = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 2, "moe_intermediate_size": 64}
MODELS = {
    "mixture": (FAMILIES["qwen3-moe"] | EXPERTS, {"quant": "nf4"}),
    "hybrid": (
        FAMILIES["qwen3.5-moe"]
        | EXPERTS
        | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 64},
        {"quant": "int8"},
    ),
    "windows, sinks and bytes": (
        FAMILIES["gpt-oss"] | {"head_dim": 16},
        {"quant": "int5", "kv_bits": 8},
    ),
}


def write_llama(folder, types, vocabulary=97, **sizes):
    base = save_seeded(folder / "base", LLAMA | WIDE | {"vocab_size": vocabulary} | sizes)
    tokens = {
        "model": "gpt2",
        "pre": "gpt-2",
        "merges": ["1 0"],
        "tokens": [str(i) for i in range(vocabulary)],
    }
    return write_gguf(base, folder / "model.gguf", types, tokens)


def held_on_card():
    return anybit.get_memory_by_device().get("cuda", {"active": 0})["active"]


def backends_of(model):
    return {place["backend"] for place in model.placements if not place["folded"]}


def error_of(logits, exact):
    """The median, since a token whose experts are nearly tied gets others on any backend."""
    return np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1))


def check_bound(got, logits_at):
    """As in docs/cuda.md. `logits_at(precision)` gives those of the CPU."""
    exact = logits_at("exact")
    assert 1e-5 < error_of(got, exact) < 3 * error_of(logits_at("fast"), exact)


@pytest.fixture(scope="module", params=["every GGUF type", *MODELS])
def loaded(request, tmp_path_factory):
    """The model on the card, its logits of TOKENS there, and a function for those of the CPU."""
    folder = tmp_path_factory.mktemp("model")
    if request.param in MODELS:
        settings, options = MODELS[request.param]
        path = save_seeded(folder, settings)
        words = WordLevel({str(i): i for i in range(97)}, "0")
        Tokenizer(words).save(str(path / "tokenizer.json"))
    else:
        path, options = write_llama(folder, TYPES[::-1]), {}
    model = anybit.load(path, backend="cuda", cache=False, **options)

    def logits_at(precision):
        on_cpu = anybit.load(path, backend="cpu", precision=precision, **options)
        return on_cpu.session().feed_all(TOKENS)

    return model, model.session().feed_all(TOKENS), logits_at


def test_nothing_falls_back_and_the_logits_are_within_the_bound(loaded):
    model, got, logits_at = loaded
    assert backends_of(model) == {"cuda"}
    check_bound(got, logits_at)


@pytest.mark.parametrize("tiling", TILINGS)
def test_the_bits_are_the_same_alone_batched_and_cut(loaded, tiling, monkeypatch):
    model, whole, _ = loaded
    monkeypatch.setenv("ANYBIT_CUDA_TILING", tiling)
    session = model.session()
    for start, end in [(0, 1), (1, 38), (38, 39), (39, 40), (40, 41), (41, 44)]:
        assert session.feed_all(TOKENS[start:end]).tobytes() == whole[start:end].tobytes()

    prompts = [TOKENS[5:8], TOKENS[:21], TOKENS[9:10]]
    options = {"max_tokens": 3, "logprobs": 2}
    together = model.generate_many(prompts, **options)
    alone = model.generate(prompts[1], **options)
    alone.finish()
    assert together[1].logprobs == alone.logprobs
    assert alone.tokens[0] == whole[20].argmax()


def test_adapters_by_request_stay_on_the_card(tmp_path):
    base = save_seeded(tmp_path / "base", LLAMA | {"head_dim": 16})
    adapters = {"a": train(base, tmp_path / "a", r=4, target_modules="all-linear")}

    def logits_at(precision, backend="cpu"):
        model = anybit.load(
            base, adapters=adapters, quant="nf4", precision=precision, backend=backend
        )
        assert backends_of(model) == {backend}
        return model.session(adapter="a").feed_all(TOKENS[:11])

    check_bound(logits_at("fast", "cuda"), logits_at)


def test_drafting_heads_run_on_the_card(tmp_path):
    check_heads_on("cuda", tmp_path)


def test_a_mixture_is_split_over_a_card_that_is_too_small(tmp_path):
    folder = save_seeded(tmp_path, LARGE_MIXTURE)
    got = check_split_mixture(folder, "cuda", quant="int8", limit=14_000_000)

    def logits_at(precision):
        model = anybit.load(folder, quant="int8", precision=precision, backend="cpu")
        return model.session().feed_all(TOKENS[: len(got)])

    check_bound(got, logits_at)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    path = write_llama(tmp_path_factory.mktemp("llama"), ["Q4_0"], vocabulary=4096, **sizes)
    return anybit.load(path, backend="cuda", cache=False)


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0.3}, {"temperature": 1, "top_k": 20}, {"temperature": 1, "top_p": 0.9}],
)
def test_a_shortlist_gives_the_tokens_of_whole_rows(llama, sampling):
    options = {"max_tokens": 12, "seed": 5, **sampling}
    # Log probabilities need whole rows.
    listed, whole = (
        llama.generate(TOKENS[:4], **options, **more) for more in ({}, {"logprobs": 0})
    )
    listed.finish(), whole.finish()
    assert listed.tokens == whole.tokens


@emulated
def test_the_launches_and_the_bytes_of_a_token(llama):
    def done_for(tokens):
        generation = llama.generate([1], max_tokens=tokens, speculate=False)
        with counting() as done:
            generation.finish()
        return done

    step = done_for(5) - done_for(4)
    layers, pages = 2, llama.context_length // 32
    assert (step["graph launches"], step["launches"], step["kernel shortlist"]) == (1, 1, 1)
    # Besides the layers: the embedding, the rotations, two gathers of rows, and the head's two.
    assert step["kernels"] == 11 * layers + 6 + 1
    assert (step["uploads"], step["bytes of uploads"]) == (6, 4 * (5 + pages))
    assert (step["downloads"], step["bytes of downloads"]) == (1, 4352)


@emulated
def test_one_graph_serves_a_range_of_rows(llama):
    session = llama.session()
    with counting() as done:
        for rows in (8, 5, 6, 7, 8, 5):
            session.rewind(0)
            session.feed_all(TOKENS[:rows])
    assert (done["graphs"], done["graph launches"]) == (1, 5)


def test_a_small_card_keeps_room_for_the_logits(tmp_path):
    """The weights take 23 MB and would fit, but a batch's logits take 17 more."""
    sizes = {"hidden_size": 128, "intermediate_size": 2048, "vocab_size": 16384}
    folder = save_seeded(tmp_path, LLAMA | sizes)
    previous = anybit.set_memory_limit(27_000_000 + held_on_card())
    try:
        with pytest.warns(UserWarning, match="does not fit the device"):
            model = anybit.load(folder, backend="cuda", quant="none")
        assert np.isfinite(model.session().feed([1, 2])).all()
    finally:
        anybit.set_memory_limit(previous)


def test_packed_weights_are_counted_once_and_shared(tmp_path):
    path = write_llama(tmp_path, ["Q4_0"])
    before = held_on_card()
    models = [anybit.load(path, backend="cuda")]
    first = held_on_card() - before
    assert 0.9 < first / path.stat().st_size < 1.1
    models.append(anybit.load(path, backend="cuda"))
    assert held_on_card() - before == first


def test_padding_takes_no_page_past_the_budget(llama):
    page = 2 * 2 * 32 * 32 * 2  # Two layers' keys and values of 32 positions, in f16.
    engine = anybit.Engine(llama, memory=6 * page, speculate=False)
    before = held_on_card()
    for answer in engine.submit_many([[token] * 30 for token in (3, 4, 5)], max_tokens=6):
        answer.finish()
    engine.close()
    assert (held_on_card() - before) // page == 6


@emulated
def test_a_prompt_goes_in_batches_of_2048_where_the_card_has_room(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    script = f"""
import anybit, card
model = anybit.load({str(save_seeded(tmp_path, LLAMA | sizes | heads))!r}, backend="cuda")
model.session().feed([1] * 2100)
print(card.counts()["kernel rope_table"])
"""
    batches = {
        gigabytes: run(
            sys.executable,
            "-c",
            script,
            CUDA_EMULATOR_MEMORY=str(gigabytes << 30),
            PYTHONPATH=":".join(sys.path),
        )
        for gigabytes in (8, 1)
    }
    assert batches == {8: "2\n", 1: "9\n"}


@emulated
def test_tilings_are_timed_once_for_a_card(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    path = write_llama(tmp_path, ["Q4_0"], vocabulary=16384, **sizes)
    script = f"""
import anybit, card, hashlib
model = anybit.load({str(path)!r}, backend="cuda")
logits = model.session().feed([1])
print(card.counts()["events"], hashlib.sha256(logits.tobytes()).hexdigest())
"""

    def events_and_logits(capability):
        variables = {"CUDA_EMULATOR_CAPABILITY": capability, "PYTHONPATH": ":".join(sys.path)}
        return run(sys.executable, "-c", script, **variables).split()

    first, again, on_another = map(events_and_logits, ["90", "90", "86"])
    assert int(first[0]) > 0
    assert again == ["0", first[1]]
    assert on_another == first


@emulated
def test_a_cache_is_kept_for_each_kind_of_card(tmp_path):
    folder = write_tiny_llama(tmp_path / "tiny")

    def reused(capability):
        options = ("A fish. " * 9, "--backend", "cuda", "--max-tokens", 1)
        return anybit_json("run", folder, *options, CUDA_EMULATOR_CAPABILITY=capability)[
            "reused_prefix_len"
        ]

    assert [reused(capability) > 0 for capability in ("90", "86", "90")] == [False, False, True]


@pytest.mark.slow
def test_a_trained_model_is_within_the_bound():
    def logits_at(precision, backend="cpu"):
        model = anybit.load(SMOLLM, quant="nf4", backend=backend, precision=precision)
        return model.session().feed_all(model.tokenizer.encode("The capital of France is Paris."))

    check_bound(logits_at("fast", "cuda"), logits_at)


def test_pictures(tmp_path):
    check_tower_on("cuda", tmp_path, "gemma3")
