"""A key that llama.cpp computes with is honoured or refused, and the others are passed over."""

import numpy as np
import pytest

import anybit
import gguf_families
from families import FAMILIES, GEMMA3, GEMMA4, YARN
from gguf_files import byte_level_vocabulary, train_sentencepiece, write_gguf
from oracle import load_oracle, oracle_logits, relative_error
from seeded import LLAMA, TOKENS, logits, save_seeded

VOCABULARY = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}
QWEN3_YARN = LLAMA | {
    "model_type": "qwen3",
    "head_dim": 16,
    "max_position_embeddings": 128,
    "rope_parameters": YARN,
}


def write(folder, settings, keys, **options):
    """`keys` follow the architecture's name. One that is None is left out."""
    base = save_seeded(folder / "base", settings)
    name = gguf_families.NAMES.get(settings["model_type"], settings["model_type"])
    keys = {f"{name}.{key}": value for key, value in keys.items()}
    return base, write_gguf(base, folder / "m.gguf", vocabulary=VOCABULARY, keys=keys, **options)


def gemma3_with(full, **settings):
    local = {"rope_type": "default", "rope_theta": 200.0}
    rope = {"full_attention": {"rope_theta": 1e6} | full, "sliding_attention": local}
    return GEMMA3 | {"rope_parameters": rope} | settings


OLLAMAS = dict.fromkeys(("rope.freq_base", "rope.freq_base_swa")) | {"rope.local.freq_base": 200.0}
UNSCALED = dict.fromkeys(("rope.scaling.type", "rope.scaling.factor"))
CASES = {
    "yarn_attn_factor": (QWEN3_YARN, {"rope.scaling.yarn_attn_factor": 0.878}),
    "unread": (
        QWEN3_YARN,
        {
            "rope.scaling.yarn_ext_factor": -1.0,
            "rope.scaling.yarn_log_multiplier": 0.1,
            "attention.scale": 0.5,
            "final_logit_softcapping": 2.0,
        },
    ),
    "yarn without a factor": (LLAMA, {"rope.scaling.type": "yarn"}),
    "Ollama's gemma3:1b": (
        gemma3_with({"rope_type": "default", "rope_theta": 5e5}, max_position_embeddings=32768),
        OLLAMAS | {"rope.global.freq_base": 5e5},
    ),
    "Ollama's larger gemma3": (
        gemma3_with({"rope_type": "linear", "factor": 8.0}),
        OLLAMAS | UNSCALED,
    ),
    "gemma4's cap": (GEMMA4 | {"final_logit_softcapping": 30.0}, {"final_logit_softcapping": None}),
    "the experts' width": (
        FAMILIES["qwen3-moe"],
        {"expert_feed_forward_length": None, "feed_forward_length": 120},
    ),
    "sections": (FAMILIES["qwen3.5"], {"rope.dimension_sections": [1, 1, 1, 0]}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_transformers(tmp_path, name):
    base, file = write(tmp_path, *CASES[name])
    assert relative_error(logits(file), oracle_logits(load_oracle(base), TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3-moe", "expert_group_count", 7),
        ("qwen3-moe", "expert_used_count", [3, 2]),
        ("gpt-oss", "rope.freq_base_swa", 5.0),
        ("gpt-oss", "attention.sliding_window", None),
        ("qwen3.5", "rope.dimension_sections", [1, 1, 0, 1]),
        ("phi3-partial", "rope.scaling.factor", 2.0),
        ("gemma4", "attention.sliding_window_pattern", [True] * 6),
        ("smollm3", "pooling_type", 4),
    ],
)
def test_a_key_that_we_cannot_honour_is_named(tmp_path, family, key, value):
    with pytest.raises((anybit.Unsupported, anybit.FormatError), match=key):
        anybit.load(write(tmp_path, FAMILIES[family], {key: value})[1])


def test_a_scale_for_each_expert_is_not_passed_over(tmp_path):
    scales = {"blk.0.ffn_up_exps.scale": np.full(7, 2, np.float32)}
    with pytest.raises(anybit.Unsupported, match=r"ffn_up_exps\.scale"):
        anybit.load(write(tmp_path, FAMILIES["qwen3-moe"], {}, tensors=scales)[1])


def with_tokens(vocabulary, added):
    """`added` has their types."""
    more = {"tokens": list(added), "token_type": list(added.values()), "scores": [0.0] * len(added)}
    return vocabulary | {key: vocabulary[key] + more[key] for key in more if key in vocabulary}


def test_phi3s_special_tokens_take_the_blanks_after_them(tiny, tmp_path):
    vocabulary, pieces = train_sentencepiece()
    vocabulary = with_tokens(vocabulary, {"<|user|>": 3, "<|end|>": 3, "<|assistant|>": 3})
    template = "<|user|>\n{{ messages[0].content }}<|end|>\n<|assistant|>\n"
    keys = {"general.name": "Phi3 Mini", "tokenizer.chat_template": template + "\n"}
    ours = anybit.Tokenizer(write_gguf(tiny, tmp_path / "m.gguf", vocabulary=vocabulary, keys=keys))
    chat = ours.encode_chat([{"role": "user", "content": "Hello"}])
    assert chat == [1000, *pieces.encode("Hello"), 1001, 1002]
    assert ours.encode("<s> a", add_special_tokens=False) == [1, *pieces.encode(" a")]


@pytest.mark.parametrize("spelling", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma4_always_has_its_first_token_and_no_first_space(tiny, tmp_path, spelling):
    vocabulary = {"tokens": ["<bos>", "a", "▁", "▁a"], "token_type": [3, 1, 1, 1]}
    vocabulary |= spelling | {"merges": ["▁ a"], "bos_token_id": 0, "add_bos_token": False}
    tokenizer = anybit.Tokenizer(write_gguf(tiny, tmp_path / "m.gguf", vocabulary=vocabulary))
    assert tokenizer.encode("a a") == [0, 1, 3]


def test_suppressed_tokens_are_never_generated(tiny, tmp_path):
    def answer(name, **keys):
        vocabulary = byte_level_vocabulary(tiny, "gpt-2") | keys
        model = anybit.load(write_gguf(tiny, tmp_path / name, vocabulary=vocabulary))
        generation = model.generate("Hi", max_tokens=1)
        generation.finish()
        return generation.tokens[0], np.argsort(-model.session().feed(generation.prompt)).tolist()

    _, order = answer("plain.gguf")
    assert answer("other.gguf", suppress_tokens=[*order[:2], 9999]) == (order[2], order)


def test_the_tokens_that_end_an_answer(tiny, tmp_path):
    def ends(added, **keys):
        vocabulary = with_tokens(byte_level_vocabulary(tiny, "gpt-2"), added) | keys
        tokenizer = anybit.Tokenizer(write_gguf(tiny, tmp_path / "m.gguf", vocabulary=vocabulary))
        return {vocabulary["tokens"][token] for token in tokenizer.end_tokens}

    usual = {"<eos>": 3, "</s>": 3, "<|file_sep|>": 4, "<|fim_pad|>": 3, "<|end|>": 3}
    assert ends(usual | {"<|fim_prefix|>": 3}) == set(usual)
    assert ends({"</s>": 1, "<|fim_pad|>": 3, "<x>": 3}, fim_pad_token_id=258) == {"<x>"}
    harmony = dict.fromkeys(("<|return|>", "<|call|>", "<|endoftext|>"), 3)
    assert ends(harmony | {"<|end|>": 3}) == set(harmony)


def test_a_cased_bert_keeps_its_accents(tiny, tmp_path):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁É", "▁E"]
    vocabulary = {"model": "bert", "tokens": tokens, "token_type": [3, 3, 3, 1, 1]}
    vocabulary |= {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    file = write_gguf(tiny, tmp_path / "m", vocabulary=vocabulary | {"normalizer.lowercase": False})
    assert anybit.Tokenizer(file).encode("É") == [1, 3, 2]
