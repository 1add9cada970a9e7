import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from anybit.tokenizer import TextStream, Tokenizer
from checkpoints import byte_tokenizer, edit_json


def llama2_style_tokenizer():
    """Bytes as a fallback, and a leading space that decoding strips."""
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return backend


@pytest.fixture(scope="module", params=[byte_tokenizer, llama2_style_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@given(st.text("a é語🙂\n"), st.sampled_from(["a", "語", "a 🙂"]))
def test_pieces_are_whole_characters_that_add_up_to_the_text(tokenizer, text, prompt):
    context = tokenizer.encode(prompt)
    stream = TextStream(tokenizer, context)
    pieces = [stream.add(token) for token in tokenizer.encode(prompt + text)[len(context) :]]
    assert "".join(pieces) + stream.finish() == text


def test_a_character_that_is_cut_off_is_left_out(tokenizer):
    stream = TextStream(tokenizer)
    pieces = [stream.add(token) for token in tokenizer.encode("a🙂")[:-1]]
    assert "".join(pieces) + stream.finish() == "a"


def test_a_token_that_only_the_config_adds_may_be_in_the_vocabulary(tiny):
    content = json.loads((tiny / "tokenizer.json").read_text())
    content["model"]["vocab"]["<end>"] = 256
    (tiny / "tokenizer.json").write_text(json.dumps(content))
    added = {"256": {"content": "<end>", "special": True}}
    edit_json(tiny / "tokenizer_config.json", added_tokens_decoder=added)
    expected = PreTrainedTokenizerFast.from_pretrained(tiny).encode("a<end>")
    assert Tokenizer(tiny).encode("a<end>") == expected
    assert expected[1:] == [256]
