"""A tokenizer's files, however they are spread, give the ids that transformers gives."""

import codecs
import json

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

import anybit
from checkpoints import byte_tokenizer, edit_json, llama2_tokenizer

TEXTS = [
    "a</s>a",
    "<s>a a</s> a",
    "a </s>",
    " a",
    "a <x> <y> a<z>a <end> é<|endoftext|>a",
    "a<unk>",
]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
NORMALIZED = {"content": "</s>", "normalized": True, "special": True}
STRIPS = {"content": "<x>", "lstrip": True, "rstrip": True}

# The tokenizer, its config, special_tokens_map.json and added_tokens.json.
FOLDERS = {
    "llama2": (llama2_tokenizer, LLAMA, None, None),
    "llama2-fast": (llama2_tokenizer, {"tokenizer_class": "LlamaTokenizerFast"}, None, None),
    "llama2-legacy": (llama2_tokenizer, LLAMA | {"legacy": True}, None, None),
    "llama2-no-space": (llama2_tokenizer, LLAMA | {"add_prefix_space": False}, None, None),
    "llama2-decoder": (
        llama2_tokenizer,
        LLAMA | {"legacy": False, "added_tokens_decoder": {"2": NORMALIZED | {"rstrip": True}}},
        None,
        None,
    ),
    "llama2-as-its-file": (llama2_tokenizer, PLAIN, None, None),
    "llama2-no-class": (llama2_tokenizer, {}, None, None),
    "map": (byte_tokenizer, PLAIN, {"eos_token": "<end>", "pad_token": STRIPS}, None),
    "map-outranks": (byte_tokenizer, PLAIN | {"eos_token": "<y>"}, {"eos_token": "<end>"}, None),
    "map-list": (byte_tokenizer, PLAIN, {"additional_special_tokens": ["<y>", "<x>"]}, None),
    "both-lists": (
        byte_tokenizer,
        PLAIN | {"extra_special_tokens": ["<z>"]},
        {"extra_special_tokens": ["<y>", STRIPS]},
        None,
    ),
    "ids": (byte_tokenizer, PLAIN | {"eos_token": "<y>"}, None, {"<y>": 257, "<x>": 256}),
    "decoder-outranks": (
        byte_tokenizer,
        PLAIN | {"eos_token": "<x>", "added_tokens_decoder": {"256": STRIPS | {"special": True}}},
        {"eos_token": "<end>"},
        {"<y>": 257},
    ),
    "not-special": (
        byte_tokenizer,
        PLAIN | {"added_tokens_decoder": {"257": {"content": "<y>"}, "256": STRIPS}},
        None,
        None,
    ),
    "extra-list": (byte_tokenizer, PLAIN | {"extra_special_tokens": ["<z>", "<x>"]}, None, None),
    "extra-names": (
        byte_tokenizer,
        PLAIN | {"extra_special_tokens": {"image_token": "<z>"}, "eos_token": "<end>"},
        None,
        None,
    ),
    "own-name": (byte_tokenizer, PLAIN | {"tool_token": "<y>", "pad_token": "<x>"}, None, None),
    "gpt2-class": (byte_tokenizer, {"tokenizer_class": "GPT2Tokenizer"}, None, None),
    "qwen2-class": (byte_tokenizer, {"tokenizer_class": "Qwen2Tokenizer"}, None, None),
}


def assert_same_as_transformers(folder):
    ours, theirs = anybit.Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        tokens = theirs.encode(text)
        assert ours.encode(text) == tokens, text
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True), text
    assert ours.end_tokens == ([] if theirs.eos_token is None else [theirs.eos_token_id])


def write_files(folder, make, *files):
    make().save(str(folder / "tokenizer.json"))
    names = ("tokenizer_config", "special_tokens_map", "added_tokens")
    for name, content in zip(names, files, strict=True):
        if content is not None:
            edit_json(folder / f"{name}.json", **content)


@pytest.mark.parametrize("name", FOLDERS)
def test_matches_transformers(tiny, name):
    write_files(tiny, *FOLDERS[name])
    assert_same_as_transformers(tiny)


def test_the_configs_flags_outrank_those_of_the_tokenizer(tiny):
    backend = byte_tokenizer()
    backend.add_tokens([AddedToken("<x>"), AddedToken("<y>", lstrip=True)])
    decoder = {"256": STRIPS | {"special": True}}
    write_files(tiny, lambda: backend, PLAIN | {"added_tokens_decoder": decoder}, None, None)
    assert_same_as_transformers(tiny)


def test_real_tokenizers(real_checkpoint):
    assert_same_as_transformers(real_checkpoint)


@pytest.mark.parametrize("name", ["tokenizer", "tokenizer_config", "special_tokens_map", "config"])
def test_other_spellings_give_the_same_ids_or_name_the_encoding(tiny, name):
    write_files(tiny, byte_tokenizer, PLAIN, {"eos_token": "<é>"}, None)
    file = tiny / f"{name}.json"
    text = json.dumps(json.loads(file.read_text()) | {"é": None}, indent=1, ensure_ascii=False)
    if name == "tokenizer":
        text = file.read_text()

    def encode(data):
        file.write_bytes(data)
        return anybit.load(tiny).tokenizer.encode("a<é>")

    assert encode(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())[1:] == [256]
    for encoding in ("utf-32", "utf-16-le", "utf-16-be", "latin-1"):
        with pytest.raises(anybit.FormatError, match=rf"{name}.json.*encoding"):
            encode(text.encode(encoding, "replace"))
