import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from anybit.tokenizer import TextStream, Tokenizer
from checkpoints import byte_tokenizer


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
