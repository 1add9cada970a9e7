import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from anybit.text.tokenizer import TextStream, Tokenizer
from checkpoints import byte_tokenizer, edit_json, llama2_tokenizer


@pytest.fixture(scope="module", params=[byte_tokenizer, llama2_tokenizer])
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
    pieces = [stream.add(token) for token in tokenizer.encode("a🙂", add_special_tokens=False)[:-1]]
    assert "".join(pieces) + stream.finish() == "a"


@given(st.lists(st.sampled_from(["🦉".encode(), b"\x80", b"\xf0\x9f", b"\xff", b"B"])))
@example(["🦉".encode(), b"\x80"])
def test_a_stray_byte_spoils_no_other_character(tmp_path_factory, parts):
    folder = tmp_path_factory.getbasetemp()
    llama2_tokenizer().save(str(folder / "tokenizer.json"))
    data = b"".join(parts) + b"B"
    stream = TextStream(Tokenizer(folder))
    pieces = [stream.add(3 + byte) for byte in data]
    assert "".join(pieces) + stream.finish() == data.decode(errors="replace")


def test_a_token_that_only_the_config_adds_may_be_in_the_vocabulary(tiny):
    content = json.loads((tiny / "tokenizer.json").read_text())
    content["model"]["vocab"]["<end>"] = 256
    (tiny / "tokenizer.json").write_text(json.dumps(content))
    added = {"256": {"content": "<end>", "special": True}}
    edit_json(tiny / "tokenizer_config.json", added_tokens_decoder=added)
    expected = PreTrainedTokenizerFast.from_pretrained(tiny).encode("a<end>")
    assert Tokenizer(tiny).encode("a<end>") == expected
    assert expected[1:] == [256]
