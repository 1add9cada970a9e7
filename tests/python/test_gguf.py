"""A GGUF file is enough by itself, and gives the logits that transformers computes from it."""

import json
import math
import struct

import gguf
import numpy as np
import pytest
from transformers import AutoTokenizer

import anybit
from checkpoints import GPT2 as REAL_GPT2
from checkpoints import PROSE, byte_tokenizer
from command import anybit_command, anybit_json, assert_one_line_error
from gguf_files import (
    TEXTS,
    TYPES,
    byte_level_vocabulary,
    dequantized_by_transformers,
    in_floats,
    train_sentencepiece,
    write_gguf,
)
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded
from stored import check_adapter, check_stored

BLOCKS = LLAMA | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
VOCABULARY = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_seeded(tmp_path_factory.mktemp("base"), BLOCKS)


@pytest.fixture
def tiny_gguf(tiny):
    def write(name="tiny.gguf", types=("Q8_0",), vocabulary=(), **options):
        stored = byte_level_vocabulary(tiny, "gpt-2") | dict(vocabulary)
        return write_gguf(
            tiny,
            tiny.parent / name,
            types,
            {k: v for k, v in stored.items() if v is not None},
            **options,
        )

    return write


@pytest.mark.parametrize("kind", TYPES)
def test_each_type(base, kind, tmp_path):
    path = write_gguf(base, tmp_path / "model.gguf", [kind], VOCABULARY)
    floats = in_floats(path, tmp_path / "floats.gguf")  # transformers lacks some of the types.
    check_stored(path, dequantized_by_transformers(floats, tmp_path / "plain"), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        BLOCKS | {"num_hidden_layers": 2, "tie_word_embeddings": True},
        BLOCKS | {"model_type": "qwen2"},
        BLOCKS | {"model_type": "qwen3", "head_dim": 128},
        GPT2 | {"n_embd": 256, "n_positions": 1024},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_each_architecture_in_a_mix_of_types(settings, tmp_path):
    path = write_gguf(
        save_seeded(tmp_path / "base", settings), tmp_path / "model.gguf", TYPES[::-3], VOCABULARY
    )
    plain = dequantized_by_transformers(
        in_floats(path, tmp_path / "floats.gguf"), tmp_path / "plain"
    )
    assert relative_error(logits(path), oracle_logits(load_oracle(plain), TOKENS)) < 1e-4
    check_adapter(path, plain, tmp_path / "adapter", target_modules="all-linear")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "embed_tokens", "q_proj"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [3, 4, 12]},
    ],
)
def test_adapters_on_quantized_tables(base, settings, tmp_path):
    path = write_gguf(base, tmp_path / "model.gguf", ["Q6_K", "Q4_K"], VOCABULARY)
    check_adapter(
        path,
        dequantized_by_transformers(path, tmp_path / "plain"),
        tmp_path / "adapter",
        **settings,
    )


def test_biases_and_rope_scaling(tmp_path):
    def check(name, settings, **options):
        folder = save_seeded(tmp_path / name, LLAMA | settings)
        model = load_oracle(folder)
        options = {
            key: value(model) if callable(value) else value for key, value in options.items()
        }
        path = write_gguf(folder, tmp_path / f"{name}.gguf", **options)
        assert relative_error(logits(path), oracle_logits(model, TOKENS)) < 1e-4

    def divisors(model):
        plain = 1e4 ** -(np.arange(8) / 8)
        return {
            "rope_freqs.weight": (plain / model.model.rotary_emb.inv_freq.numpy()).astype(
                np.float32
            )
        }

    check("biases", {"attention_bias": True, "mlp_bias": True})
    linear = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
    check("linear", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, keys=linear)
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    check(
        "llama3",
        {"rope_parameters": llama3 | {"original_max_position_embeddings": 32}},
        tensors=divisors,
    )


def test_other_spellings_of_a_file_give_the_same(tiny_gguf, tmp_path):
    path = tiny_gguf()
    wanted = logits(path)
    second = tmp_path / "sha256-0123"  # As Ollama names them.
    second.write_bytes(b"GGUF" + struct.pack("<I", 2) + path.read_bytes()[8:])
    aligned = tiny_gguf("ALIGNED.GGUF", keys={"general.alignment": 4096})
    (tmp_path / "parts").mkdir()
    tiny_gguf("parts/tiny.gguf", split_max_tensors=4)
    parts = sorted((tmp_path / "parts").iterdir())
    assert len(parts) == 3
    for other in (second, aligned, parts[0], parts[2], tmp_path / "parts", f"{tmp_path}:aligned"):
        assert np.array_equal(logits(other), wanted)
    assert anybit.load(parts[1]).tokenizer.encode("a") == byte_tokenizer().encode("a").ids

    parts[1].unlink()
    with pytest.raises(anybit.FileError, match=r"tiny-00002-of-00003\.gguf"):
        anybit.load(parts[0])
    with pytest.raises(anybit.FileError, match="one of 3 parts"):
        anybit.load(parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(("model", "pre"), [(None, "smollm"), (REAL_GPT2, "gpt-2")])
def test_byte_level_tokens_are_the_originals(smollm, tiny_gguf, model, pre):
    folder = anybit.hub.resolve(model) if model else smollm
    ours = anybit.Tokenizer(tiny_gguf(vocabulary=byte_level_vocabulary(folder, pre)))
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in [*TEXTS, PROSE.read_text(), "a<|endoftext|> b"]:
        assert ours.encode(text) == theirs.encode(text)
    assert [ours.decode(ours.encode(text)) for text in TEXTS] == TEXTS


def test_sentencepiece_tokens_are_the_originals(tiny, tmp_path):
    vocabulary, theirs = train_sentencepiece()
    ours = anybit.Tokenizer(write_gguf(tiny, tmp_path / "model.gguf", vocabulary=vocabulary))
    for text in [*TEXTS, PROSE.read_text()]:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text
    assert ours.end_tokens == [theirs.eos_id()]

    # As the converter writes a tokenizer that it has only as tokenizer.json.
    flat = vocabulary | {"scores": [-1000.0] * len(vocabulary["tokens"])}
    ours = anybit.Tokenizer(write_gguf(tiny, tmp_path / "flat.gguf", vocabulary=flat))
    assert ours.encode(PROSE.read_text()) == theirs.encode(PROSE.read_text(), add_bos=True)


def test_the_default_precision_is_fastest_for_gguf_alone(tiny, tiny_gguf):
    file = tiny_gguf()
    assert [anybit.load(model).precision for model in (file, tiny)] == ["fastest", "fast"]
    assert anybit.load(file, precision="fast").precision == "fast"
    report = anybit_json("run", file, "hi", "--raw", "--max-tokens", 2, "--kv-bits", 8)
    assert report["precision"] == "fastest"


def test_stray_files_do_not_change_what_a_folder_is(tiny, tiny_gguf):
    wanted = logits(tiny, "nf4")
    (tiny / "quantize_config.json").write_text('{"bits": 4, "desc_act": false}')
    tiny_gguf(f"{tiny.name}/draft.gguf")
    assert np.array_equal(logits(tiny, "nf4"), wanted)
    with pytest.raises(anybit.FileError, match=r"folder llama3\.2:3b does not exist$"):
        anybit.load("llama3.2:3b")


def test_the_template_and_the_end_tokens_are_the_files(tiny, tiny_gguf):
    tokens = [*byte_level_vocabulary(tiny, "")["tokens"][:-3], "<|im_start|>", "<|eot_id|>", "</s>"]
    vocabulary = {"tokens": tokens, "token_type": [1] * 253 + [3] * 3, "eos_token_id": 255}
    keys = {"tokenizer.chat_template": TEMPLATE, "tokenizer.chat_template.terse": "!"}
    tokenizer = anybit.load(tiny_gguf(vocabulary=vocabulary, keys=keys)).tokenizer
    message = [{"role": "user", "content": "</s>"}]
    assert tokenizer.encode_chat(message) == [253, *map(tokens.index, "</s>"), 255]
    assert tokenizer.encode_chat(message, template="terse") == [tokens.index("!")]
    assert tokenizer.end_tokens == [255, 254]


def test_the_commands_take_it(tiny, tiny_gguf, tmp_path):
    path = tiny_gguf(types=["F32"])
    question = ("What is it that a computer does all day? " * 2, "--max-tokens", 8)
    wanted = anybit_json("run", tiny, *question, "--quant", "none", "--no-cache")
    cold, warm = (anybit_json("run", path, *question) for _ in range(2))
    assert cold["tokens"] == warm["tokens"] == wanted["tokens"]
    assert (cold["quant"], cold["reused_prefix_len"], warm["reused_prefix_len"] > 0) == (
        "gguf",
        0,
        True,
    )

    (text := tmp_path / "text").write_text(question[0])
    original = anybit_json("perplexity", tiny, text, "--quant", "none")["perplexity"]
    assert math.isclose(anybit_json("perplexity", path, text)["perplexity"], original, rel_tol=1e-5)
    assert_one_line_error(anybit_command("quantize", path, tmp_path / "out"), "is GGUF")


def test_info_says_what_a_model_holds_and_needs(base, tmp_path):
    path = write_gguf(base, tmp_path / "model.gguf", ["Q4_0", "Q6_K"])
    sizes = {}
    for tensor in gguf.GGUFReader(path).tensors:
        if len(tensor.shape) == 2:
            sizes[tensor.tensor_type.name] = sizes.get(tensor.tensor_type.name, 0) + int(
                tensor.n_bytes
            )
    report = anybit_json("info", path)
    assert (report["architecture"], report["formats"]) == ("llama", sizes)
    assert report["state_bytes_per_token"] == 2 * 128 * 2
    assert "Q6_K" in anybit_command("info", path).stdout.decode()

    for model in (path, base):
        before = anybit.get_active_memory()
        loaded = anybit.load(model, backend="cpu")
        needed = anybit_json("info", model)["weight_bytes"]
        assert anybit.get_active_memory() - before == pytest.approx(needed, rel=0.1)
        del loaded


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensors": {"x": np.ones(1, np.int16)}}, "of type I16, but the supported types are: F32"),
        ({"keys": {"general.type": "adapter"}}, "give this as the adapter"),
        ({"keys": {"llama.rope.dimension_count": 16}}, "rope.dimension_count is 16"),
        ({"keys": {"llama.rope.scaling.type": "dynamic"}}, "dynamic"),
        ({"keys": {"llama.attention.causal": False}}, "causal"),
        ({"tensors": {"blk.0.attn_q.scale": np.float32([2])}}, "attn_q.scale scales a matrix"),
        (
            {"tensors": {"blk.0.attn_q.gain": np.float32([2])}},
            "no place for tensor blk.0.attn_q.gain",
        ),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"vocabulary": {"model": "gpt2", "pre": "falcon", "tokens": ["a"]}}, "pre is 'falcon'"),
        ({"vocabulary": {"model": "gpt2", "tokens": ["a"]}}, "pre is missing"),
        ({"vocabulary": {"model": "rwkv"}}, "model is 'rwkv'"),
    ],
)
def test_what_we_lack_is_refused_by_name(base, tmp_path, options, cause):
    with pytest.raises(anybit.Unsupported, match=cause):
        anybit.load(write_gguf(base, tmp_path / "model.gguf", **options)).generate("a")


def test_an_unknown_architecture_is_named(tiny_gguf):
    path = tiny_gguf()
    path.write_bytes(path.read_bytes().replace(b"llama", b"mamba"))
    assert_one_line_error(anybit_command("run", path, "Hi"), '"mamba"', "llama, qwen2")


def test_a_cut_off_or_lying_file_gets_a_clear_error(tiny_gguf):
    path = tiny_gguf()
    whole = path.read_bytes()
    tokens = whole.index(b"tokenizer.ggml.tokens") + 21
    tensor = whole.index(b"token_embd.weight") + 17

    def put(offset, layout, *values):
        return (
            whole[:offset]
            + struct.pack(layout, *values)
            + whole[offset + struct.calcsize(layout) :]
        )

    damaged = [
        *(
            (whole[:size], "cut off")
            for size in (0, 3, 20, tokens + 40, tensor + 9, len(whole) - 40)
        ),
        (put(8, "<Q", 2**63), "tensors are over the limit"),
        (put(16, "<Q", 2**40), "keys are over the limit"),
        (put(24, "<Q", 2**64 - 1), "cut off or damaged"),
        (put(tokens, "<I", 77), "cannot be of type 77"),
        (put(tokens + 4, "<I", 9), "cannot be of type 9"),
        (put(tokens + 8, "<Q", 2**61), "tokenizer.ggml.tokens: .* items are over the limit"),
        (put(tensor, "<I", 2**31), "dimensions"),
        (put(tensor + 4, "<QQ", 2**32, 2**32), "token_embd.weight: a dimension"),
        (put(tensor + 4, "<q", -64), "a dimension of -64"),
        (put(tensor + 4, "<Q", 48), "no whole blocks"),
        (put(tensor + 4, "<QQ", 128, 128), "calls for"),
        (put(tensor + 20, "<I", 2), "does not begin where"),
        (put(tensor + 24, "<Q", 2**64 - 32), "over the limit"),
        (put(tensor + 24, "<Q", 32), "does not begin where|overlaps"),
        (put(whole.index(b"rope.freq_base") + 18, "<f", math.nan), 'freq_base is "-?nan"'),
        (json.dumps({"model_type": "llama"}).encode(), "not GGUF"),
    ]
    for content, cause in damaged:
        path.write_bytes(content)
        with pytest.raises(anybit.FormatError, match=cause):
            anybit.load(path)
