"""The newer families against transformers, on small seeded models."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

import anybit
from checkpoints import byte_tokenizer, edit_json
from families import (
    DEEPSEEK,
    FAMILIES,
    GEMMA3,
    GEMMA4,
    GEMMA4_UNIFIED,
    MINISTRAL3,
    MUSE_GLIMMER,
    OTHER_FAMILIES,
    PHI3_LONG,
    QWEN3_5,
    QWEN3_MOE,
    QWEN4_MOE,
    VARIANTS,
    save_multimodal,
)
from gguf_files import write_gguf
from oracle import load_oracle, oracle_logits, relative_error
from seeded import LLAMA, TOKENS, logits, save_seeded, train
from stored import check_adapter

ALL = FAMILIES | OTHER_FAMILIES | VARIANTS
VOCABULARY = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}
CUTS = [(0, 1), (1, 14), (14, 15), (15, 47), (47, 70)]


def in_pieces(model):
    session = model.session()
    return np.concatenate([session.feed_all(TOKENS[a:b]) for a, b in CUTS])


@pytest.mark.parametrize("name", ALL)
def test_matches_transformers_over_uneven_cuts(tmp_path, name):
    expected = oracle_logits(load_oracle(save_seeded(tmp_path, ALL[name])), TOKENS)
    for backend in ("cpu", "reference"):
        model = anybit.load(tmp_path, quant="none", precision="exact", backend=backend)
        assert relative_error(in_pieces(model), expected) < 1e-4
        assert {place["backend"] for place in model.placements} == {backend}


@pytest.mark.filterwarnings("error:.*has no place")
@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_tensors_may_have_the_names_of_transformers_modules(tmp_path, name):
    published = save_seeded(tmp_path / "published", ALL[name])
    renamed = save_seeded(tmp_path / "renamed", ALL[name], save_original_format=False)
    assert np.array_equal(logits(renamed), logits(published))


@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers_from_gguf(tmp_path, name):
    base = save_seeded(tmp_path / "base", FAMILIES[name])
    path = write_gguf(base, tmp_path / "model.gguf", vocabulary=VOCABULARY)
    model = anybit.load(path, precision="exact")
    assert relative_error(in_pieces(model), oracle_logits(load_oracle(base), TOKENS)) < 1e-4


@pytest.mark.parametrize("name", FAMILIES | OTHER_FAMILIES)
def test_the_same_bits_alone_batched_cached_and_resumed(tmp_path, name):
    base = save_seeded(tmp_path / "base", ALL[name] | {"vocab_size": 300})
    byte_tokenizer().save(str(base / "tokenizer.json"))
    cold = anybit.load(base, cache=False)
    whole = cold.session().feed_all(TOKENS)
    assert np.array_equal(in_pieces(cold), whole)

    session = cold.session()
    session.feed(TOKENS[:37])
    session.save(tmp_path / "saved")
    assert np.array_equal(cold.resume(tmp_path / "saved").feed_all(TOKENS[37:]), whole[37:])

    prompts = ["A fish and a bird met by the old mill. " + "Then? " * count for count in range(5)]
    options = {"max_tokens": 20, "temperature": 1, "seed": 1, "logprobs": 1}
    alone = [cold.generate(prompt, speculate=False, **options) for prompt in prompts]
    warm = anybit.load(base)
    together = warm.generate_many(prompts, **options)
    cached = [warm.generate(prompt, **options) for prompt in prompts]
    for answers in zip(alone, together, cached, strict=True):
        assert len({answer.finish() for answer in answers}) == 1
        assert answers[0].logprobs == answers[1].logprobs == answers[2].logprobs
    assert all(answer.reused_prefix_len > 20 for answer in cached)


@pytest.mark.parametrize(
    "name",
    ["phi3", "smollm3", "gemma3", "gemma4", "qwen3.5", "gemma2", "lfm3", "nemotron-h", "qwen4"],
)
def test_nf4_is_that_of_bitsandbytes_and_can_be_stored(tmp_path, name):
    base = save_seeded(tmp_path / "base", ALL[name])
    assert (
        relative_error(logits(base, "nf4"), oracle_logits(load_oracle(base, "nf4"), TOKENS)) < 1e-4
    )
    anybit.quantize(base, tmp_path / "stored")
    assert np.array_equal(logits(tmp_path / "stored"), logits(base, "nf4"))


@pytest.mark.parametrize("name", ["phi3", "gemma4", "qwen3.5"])
def test_adapters_run(tmp_path, name):
    base = save_seeded(tmp_path / "base", FAMILIES[name])
    path = write_gguf(base, tmp_path / "model.gguf", vocabulary=VOCABULARY)
    check_adapter(path, base, tmp_path / "adapter", target_modules="all-linear")


@pytest.mark.filterwarnings("ignore:target_parameters")
@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_latent_attention_takes_an_adapter_on_every_layer(tmp_path, quant):
    base = save_seeded(tmp_path / "base", DEEPSEEK | {"first_k_dense_replace": 3})
    adapter = train(base, tmp_path / "adapter", quant, target_modules="all-linear")
    expected = oracle_logits(PeftModel.from_pretrained(load_oracle(base, quant), adapter), TOKENS)
    assert relative_error(logits(base, quant, adapter=adapter), expected) < 1e-4
    if quant == "nf4":
        anybit.quantize(base, tmp_path / "stored")
        assert np.array_equal(logits(tmp_path / "stored"), logits(base, "nf4"))


@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_longrope_has_one_context_for_short_texts_and_one_for_long(tmp_path, container):
    path = save_seeded(tmp_path / "base", PHI3_LONG)
    oracle = load_oracle(path)
    if container == "gguf":
        path = write_gguf(path, tmp_path / "model.gguf", vocabulary=VOCABULARY)
    short = anybit.load(path, quant="none", precision="exact")
    assert short.context_length == 50
    session = short.session()
    assert relative_error(session.feed_all(TOKENS[:50]), oracle_logits(oracle, TOKENS[:50])) < 1e-4
    with pytest.raises(anybit.InvalidArgument, match="is 50; the option long_context makes it 400"):
        session.feed([1])

    long = anybit.load(path, quant="none", precision="exact", long_context=True)
    assert long.context_length == 400
    expected = oracle_logits(oracle, TOKENS)
    assert relative_error(in_pieces(long), expected) < 1e-4
    session.save(tmp_path / "saved")
    assert (
        relative_error(long.resume(tmp_path / "saved").feed_all(TOKENS[50:]), expected[50:]) < 1e-4
    )


def rewrite_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_table_of_ngrams_may_have_fewer_bits(tmp_path, dtype):
    path = save_seeded(tmp_path, QWEN4_MOE) / "model.safetensors"
    tensors, scale = load_file(path), 0.5 if dtype == torch.float8_e4m3fn else 1
    shards = {name: (x / scale).to(dtype) for name, x in tensors.items() if ".shard_" in name}
    assert len(shards) == 4
    save_file(tensors | {name: x.float() * scale for name, x in shards.items()}, path)
    wanted = logits(tmp_path)
    if scale != 1:
        shards[min(shards).replace("shard_0.weight", "weight_scale")] = torch.tensor(scale)
    path.unlink()
    save_file(tensors | shards, path)
    assert np.array_equal(logits(tmp_path), wanted)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        (
            "lfm3",
            lambda config: config["rope_parameters"]["full_attention"].update(rope_type="default"),
        ),
        ("nemotron-h", lambda config: config.update(time_step_limit=[0.0, 1e308])),
    ],
)
def test_a_published_config_may_spell_a_setting_otherwise(tmp_path, name, published):
    expected = logits(save_seeded(tmp_path, ALL[name]))
    rewrite_config(tmp_path, published)
    assert np.array_equal(logits(tmp_path), expected)


def test_gemma3_config_of_transformers_4(tmp_path):
    def change(config):
        for key in ("rope_parameters", "layer_types", "hidden_activation", "tie_word_embeddings"):
            del config[key]
        config |= {"rope_theta": 900.0, "rope_local_base_freq": 70.0, "sliding_window_pattern": 3}
        config["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}

    rewrite_config(save_seeded(tmp_path, GEMMA3), change)
    assert relative_error(logits(tmp_path), oracle_logits(load_oracle(tmp_path), TOKENS)) < 1e-4


def test_gemma4_config_without_per_layer_config(tmp_path):
    def change(config):
        del config["per_layer_config"]
        config |= {"global_head_dim": 40, "num_global_key_value_heads": 1}

    rewrite_config(save_seeded(tmp_path, FAMILIES["gemma4-moe"]), change)
    assert relative_error(logits(tmp_path), oracle_logits(load_oracle(tmp_path), TOKENS)) < 1e-4


@pytest.mark.filterwarnings("error:.*has no place")
@pytest.mark.parametrize("old_names", [False, True])
@pytest.mark.parametrize("settings", [GEMMA3, GEMMA4, QWEN3_5], ids=lambda s: s["model_type"])
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, settings, old_names):
    oracle = save_multimodal(tmp_path / "base", settings, save_original_format=old_names)
    with torch.no_grad():
        expected = oracle(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    assert any("vis" in name for name in load_file(tmp_path / "base/model.safetensors"))
    assert relative_error(logits(tmp_path / "base"), expected) < 1e-4
    # A session resumes only with the same weights, and the other towers' are not among those.
    anybit.load(tmp_path / "base").session().save(tmp_path / "saved")
    tensors = load_file(tmp_path / "base/model.safetensors")
    for part in ("vis", "layers.0.input_layernorm"):
        tensors |= {name: x + 1 for name, x in tensors.items() if part in name}
        save_file(tensors, tmp_path / "base/model.safetensors")
        with nullcontext() if part == "vis" else pytest.raises(anybit.InvalidArgument):
            anybit.load(tmp_path / "base").resume(tmp_path / "saved")
    with pytest.raises(anybit.Unsupported, match="is multimodal"):
        anybit.quantize(tmp_path / "base", tmp_path / "out")


@pytest.mark.filterwarnings("error:.*has no place")
@pytest.mark.parametrize("old_names", [False, True])
@pytest.mark.parametrize(
    ("outer", "settings"),
    [
        ("mistral3", MINISTRAL3),
        ("mistral3", LLAMA | {"model_type": "mistral"}),
        (None, GEMMA4_UNIFIED),
        (None, MUSE_GLIMMER),
    ],
)
def test_other_multimodal_checkpoints(tmp_path, outer, settings, old_names):
    oracle = save_multimodal(tmp_path, settings, outer=outer, save_original_format=old_names)
    with torch.no_grad():
        expected = oracle(input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    model = anybit.load(tmp_path, quant="none", precision="exact")
    assert relative_error(in_pieces(model), expected) < 1e-4


@pytest.mark.filterwarnings("error:.*has no place")
def test_layers_that_share_keys_may_have_stored_their_own(tmp_path):
    wanted = logits(save_seeded(tmp_path, GEMMA4))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.5.self_attn.k_proj.weight"] = torch.ones(80, 64)
    save_file(tensors, tmp_path / "model.safetensors")
    assert np.array_equal(logits(tmp_path), wanted)


@pytest.mark.parametrize(
    ("settings", "change", "named"),
    [
        (GEMMA3, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA3, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA4, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4, {"per_layer_config": {"2": {"sliding_window": 5}}}, "sliding_window"),
        (GEMMA4, {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        (PHI3_LONG, {"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        (QWEN3_MOE, {"num_experts_per_tok": 8}, "num_experts_per_tok"),
    ],
)
def test_a_setting_that_cannot_be_run_is_named(tmp_path, settings, change, named):
    edit_json(save_seeded(tmp_path, settings) / "config.json", **change)
    with pytest.raises(anybit.Error, match=named):
        anybit.load(tmp_path)
