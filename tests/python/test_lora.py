"""Adapters that PEFT saves give PEFT's logits, and what we lack is refused by name."""

import codecs
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import anybit
from checkpoints import edit_json
from command import anybit_command, assert_one_line_error
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded, train

BASE = LLAMA | {"intermediate_size": 128}
TIED = BASE | {"tie_word_embeddings": True}
ALL = {"target_modules": "all-linear"}
SOME = {"target_modules": ["q_proj", "down_proj"]}
ADAPTERS = {
    "plain": (BASE, ALL | {"r": 4, "lora_alpha": 6}),
    "rslora": (BASE | {"model_type": "qwen3"}, ALL | {"r": 5, "use_rslora": True}),
    "patterns": (
        BASE,
        ALL
        | {
            "rank_pattern": {"q_proj": 3, r"^model\.layers\.1\.mlp\.(up|gate)_proj": 11},
            "alpha_pattern": {"layers.0.self_attn.v_proj": 1.5, "v_proj": 30, "proj": 999},
        },
    ),
    "one-layer": (BASE, SOME | {"layers_to_transform": [1], "init_lora_weights": "gaussian"}),
    "saved-modules": (BASE, SOME | {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "tied-saved-head": (TIED, SOME | {"modules_to_save": ["lm_head"]}),
    "tied-saved-embedding": (TIED, SOME | {"modules_to_save": ["embed_tokens"]}),
    "embedding-and-head": (BASE, {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "biases": (BASE | {"model_type": "qwen2"}, SOME | {"bias": "all", "lora_bias": True}),
    "gpt2": (GPT2 | {"n_embd": 64}, {"target_modules": ["c_attn", "c_proj"], "bias": "lora_only"}),
    "dora": (BASE | {"model_type": "qwen2"}, ALL | {"use_dora": True}),
    "dora-embedding": (BASE, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "dora-gpt2": (GPT2 | {"n_embd": 64}, {"target_modules": ["c_attn"], "use_dora": True}),
    "tokens": (BASE, SOME | {"trainable_token_indices": [7, 3, 4]}),
    "tokens-tied": (TIED, SOME | {"trainable_token_indices": [7, 3, 4]}),
    "tokens-by-module": (
        BASE,
        SOME | {"trainable_token_indices": {"embed_tokens": [3, 4], "lm_head": [9]}},
    ),
    "kept-tied": (TIED, SOME | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept-tied-lora": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
}


def peft_logits(base, adapter, quant="none"):
    return oracle_logits(PeftModel.from_pretrained(load_oracle(base, quant), adapter), TOKENS)


@pytest.fixture
def pair(tmp_path):
    base = save_seeded(tmp_path / "base", BASE)
    return base, train(base, tmp_path / "adapter é", **SOME)


@pytest.mark.parametrize("quant", ["none", "nf4"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_matches_peft(tmp_path, name, quant):
    config, settings = ADAPTERS[name]
    base = save_seeded(tmp_path / "base", config)
    adapter = train(base, tmp_path / "adapter", quant, **settings)
    expected = peft_logits(base, adapter, quant)
    assert relative_error(logits(base, quant, adapter=adapter), expected) < 1e-4
    assert relative_error(logits(base, quant), expected) > 0.01
    if quant == "nf4":
        anybit.quantize(base, tmp_path / "stored")
        assert relative_error(logits(tmp_path / "stored", adapter=adapter), expected) < 1e-4


def test_an_adapter_that_was_trained_with_double_quantization(pair):
    base, adapter = pair
    oracle = load_oracle(base, "nf4", bnb_4bit_use_double_quant=True)
    expected = oracle_logits(PeftModel.from_pretrained(oracle, adapter), TOKENS)
    error = relative_error(logits(adapter, "nf4", double_quant=True), expected)
    assert error < 0.2 * relative_error(logits(adapter, "nf4"), expected)
    anybit.quantize(base, base / "stored", double_quant=True)
    np.testing.assert_array_equal(
        logits(adapter, "nf4", double_quant=True), logits(base / "stored", adapter=adapter)
    )


@pytest.mark.parametrize("start", ["orthogonal", "eva", "gaussian", False])
def test_fields_that_change_nothing(pair, start):
    edit_json(pair[1] / "adapter_config.json", init_lora_weights=start)
    expected = peft_logits(*pair)
    harmless = {"unsloth_fixed": True, "corda_config": {"corda_method": "ipm"}}
    edit_json(pair[1] / "adapter_config.json", ensure_weight_tying=True, **harmless)
    assert relative_error(logits(pair[0], adapter=pair[1]), expected) < 1e-4


def test_the_first_pattern_in_the_file_counts(pair):
    edit_json(pair[1] / "adapter_config.json", alpha_pattern={"q_proj": 40, ".*0.*": 2})
    assert relative_error(logits(pair[0], adapter=pair[1]), peft_logits(*pair)) < 1e-4


def test_a_base_without_the_prefix_and_a_config_in_another_spelling(pair):
    base, adapter = pair
    expected = logits(base, adapter=adapter)
    tensors = load_file(base / "model.safetensors")
    save_file({name.removeprefix("model."): x for name, x in tensors.items()}, base / "bare")
    (base / "bare").rename(base / "model.safetensors")
    config = adapter / "adapter_config.json"
    text = config.read_bytes().replace(b"\n", b"\r\n").replace(b'"LORA"', b'"lora"')
    config.write_bytes(codecs.BOM_UTF8 + text)
    np.testing.assert_array_equal(logits(base, adapter=adapter), expected)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"invented_next_year": 1}, "invented_next_year"),
        ({"alpha_pattern": {"(?<=a)b": 1}}, "regular expression"),
        ({"r": 3}, r"lora_A.weight is of shape \[8, 64\], but must be floats of shape \[3, 64\]"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(pair, change, named):
    edit_json(pair[1] / "adapter_config.json", **change)
    with pytest.raises(anybit.Error, match=named):
        anybit.load(pair[0], adapter=pair[1])


@pytest.mark.only_on("linux")  # libc++ refuses it instead.
def test_a_pattern_that_backtracks_does_not_hang(pair):
    before = anybit.load(pair[0], adapter=pair[1]).session().feed([1, 2])
    edit_json(pair[1] / "adapter_config.json", alpha_pattern={"((.*)*)*#": 1})
    assert (anybit.load(pair[0], adapter=pair[1]).session().feed([1, 2]) == before).all()


def test_the_wrong_folder_is_explained(pair, tiny):
    base, adapter = pair
    assert_one_line_error(anybit_command("run", tiny, "Hi", "--adapter", adapter), "another model")
    assert_one_line_error(anybit_command("run", adapter, "Hi", "--adapter", adapter), "only one")
    result = anybit_command("run", tiny, "Hi", "--adapter", base)
    assert_one_line_error(result, "adapter_config.json")

    weights = adapter / "adapter_model.safetensors"
    save_file(
        load_file(weights) | {"base_model.model.score.weight": torch.ones(2)}, adapter / "new"
    )
    (adapter / "new").rename(weights)
    with pytest.raises(anybit.Unsupported, match=r"no place for tensor base_model\.model\.score"):
        anybit.load(base, adapter=adapter)
    weights.rename(adapter / "adapter_model.bin")
    with pytest.raises(anybit.Unsupported, match="pickled"):
        anybit.load(base, adapter=adapter)


def test_another_adapter_is_a_cache_miss(tiny, tmp_path):
    first, second = (train(tiny, tmp_path / name, **SOME) for name in "ab")
    cache = anybit.PrefixCache()

    def reused(adapter):
        generation = anybit.load(tiny, adapter=adapter, cache=cache).generate("Hello", max_tokens=1)
        generation.finish()
        return generation.reused_prefix_len

    assert [reused(adapter) for adapter in (None, first, second, first)] == [0, 0, 0, 4]
    config = json.loads((first / "adapter_config.json").read_text())
    edit_json(first / "adapter_config.json", lora_alpha=config["lora_alpha"] + 1)
    assert reused(first) == 0


@pytest.mark.parametrize("config", [BASE, TIED], ids=["untied", "tied"])
def test_a_larger_vocabulary(tmp_path, config):
    base = save_seeded(tmp_path / "base", config)
    model = load_oracle(base)
    model.resize_token_embeddings(100, mean_resizing=False)
    settings = LoraConfig(
        modules_to_save=["embed_tokens", "lm_head"], init_lora_weights=False, **SOME
    )
    model = get_peft_model(model, settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    session = anybit.load(
        base, quant="none", precision="exact", adapter=tmp_path / "adapter"
    ).session()
    assert relative_error(session.feed_all([99, 3]), oracle_logits(model, [99, 3])) < 1e-4


def test_the_adapters_own_template_and_tokens_count(tiny, tmp_path):
    adapter = train(tiny, tmp_path / "adapter", **SOME)
    (tiny / "chat_template.jinja").write_text("the base's")
    message = [{"role": "user", "content": "Hi"}]
    tokenizer = anybit.load(tiny, adapter=adapter).tokenizer
    assert tokenizer.decode(tokenizer.encode_chat(message)) == "the base's"
    edit_json(
        adapter / "tokenizer_config.json",
        chat_template="{{ messages[0].content }}{{ eos_token }}",
        eos_token="<end>",
        added_tokens_decoder={"256": {"content": "<end>", "special": True}},
    )
    tokenizer = anybit.load(tiny, adapter=adapter).tokenizer
    assert tokenizer.encode_chat(message) == [*tokenizer.encode("Hi"), 256]
    assert tokenizer.end_tokens == [256]
    with pytest.raises(anybit.InvalidArgument, match="a role and a content"):
        tokenizer.encode_chat(["Hi"])
