"""What a model gets when nothing is asked for, and what counts as asked for."""

import json
import struct

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import anybit
from checkpoints import PROSE, byte_tokenizer, edit_json
from command import anybit_json
from families import QWEN3_MOE
from oracle import load_oracle, oracle_logits, relative_error
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded, train


def write_hollow(folder, settings):
    """A checkpoint whose weights are a hole in the file."""
    config = AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    header, size = {}, 0
    for name, weight in model.state_dict().items():
        places = [size, size := size + 2 * weight.numel()]
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": places}
    config.save_pretrained(folder)
    text = json.dumps(header).encode().ljust(2**18)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    return folder


WIDE = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
LARGE = LLAMA | WIDE | {"intermediate_size": 11008, "vocab_size": 128256}


@pytest.mark.parametrize(
    ("settings", "quant"),
    [
        (LARGE | {"num_hidden_layers": 36, "tie_word_embeddings": True}, "int5"),
        # Its file holds 3.2B weights, since the tied head is there twice.
        (LARGE | {"num_hidden_layers": 34, "tie_word_embeddings": True}, "int8"),
        (LARGE | {"num_hidden_layers": 34, "tie_word_embeddings": False}, "int5"),
        (QWEN3_MOE | WIDE | {"num_experts": 128, "moe_intermediate_size": 2048}, "int5"),
    ],
)
def test_auto_goes_by_the_models_size(tmp_path, settings, quant):
    assert anybit_json("info", write_hollow(tmp_path, settings))["quant"] == quant


def test_auto_is_nf4_for_what_was_trained_so(tiny, tmp_path):
    adapter = train(tiny, tmp_path / "adapter", target_modules=["q_proj"])
    for options in ({"adapter": adapter}, {"adapters": {"a": adapter}}, {"double_quant": True}):
        assert anybit.load(tiny, **options).quant == "nf4"
    assert anybit.load(tiny).quant == anybit.load(tiny, quant="auto").quant == "int8"
    anybit.quantize(tiny, tmp_path / "out")
    assert anybit.load(tmp_path / "out").quant == "nf4"


def test_the_default_does_a_small_model_little_damage(smollm):
    base, text = anybit.load(smollm, quant="none"), PROSE.read_text()[:3000]
    assert anybit.load(smollm).perplexity(text, against=base).kl < 0.005


def rounded_to_5_bits(matrix):
    groups = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % 64))).reshape(len(matrix), -1, 64)
    furthest = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)
    scales = torch.from_numpy(furthest / -16).bfloat16().float().numpy()
    levels = np.clip(np.rint(groups / scales), -16, 15)
    return np.ascontiguousarray((levels * scales).reshape(len(matrix), -1)[:, : matrix.shape[1]])


@pytest.mark.parametrize("settings", [LLAMA, GPT2, QWEN3_MOE], ids=lambda s: s["model_type"])
def test_int5_gives_the_logits_of_weights_that_are_rounded_so(tmp_path, settings):
    folder = save_seeded(tmp_path, settings)
    ours = logits(folder, "int5")
    weights = load_file(folder / "model.safetensors")
    for name, matrix in weights.items():
        if ".c_" in name and matrix.ndim == 2:
            weights[name] = np.ascontiguousarray(rounded_to_5_bits(matrix.T).T)
        elif name.endswith("_proj.weight"):
            weights[name] = rounded_to_5_bits(matrix)
    save_file(weights, tmp_path / "new", {"format": "pt"})
    (tmp_path / "new").replace(folder / "model.safetensors")
    assert relative_error(ours, oracle_logits(load_oracle(folder), TOKENS)) < 1e-4


def test_an_option_that_is_given_outranks_the_models(tiny):
    edit_json(tiny / "generation_config.json", top_k=1, top_p=0.01, temperature=9.0)
    model = anybit.load(tiny)

    def tokens(**options):
        generation = model.generate("Hello", max_tokens=20, seed=1, **options)
        generation.finish()
        return generation.tokens

    unlimited = tokens(temperature=9)
    assert tokens(model_defaults=True, top_k=0, top_p=1.0) == unlimited != tokens()
    assert tokens(model_defaults=True, top_k=None, top_p=None) == tokens()
    flags = ("--model-defaults", "--top-k", 0, "--top-p", 1, "--seed", 1, "--max-tokens", 20)
    assert anybit_json("run", tiny, "Hello", *flags)["tokens"] == unlimited


def test_suppressed_tokens_are_those_that_transformers_leaves_out(tmp_path):
    folder = save_seeded(tmp_path, LLAMA | {"vocab_size": 256})
    byte_tokenizer().save(str(folder / "tokenizer.json"))

    def ours():
        model = anybit.load(folder, quant="none", precision="exact")
        generation = model.generate(TOKENS, max_tokens=9)
        generation.finish()
        return generation.tokens

    edit_json(folder / "generation_config.json", suppress_tokens=ours())
    theirs = load_oracle(folder).generate(torch.tensor([TOKENS]), max_new_tokens=9)
    assert ours() == theirs[0, len(TOKENS) :].tolist()


def test_a_message_is_never_dropped_for_its_role(tiny):
    turns = "{% for m in messages if m.role in ('user', 'assistant', 'note') %}{{ m.content }}"
    (tiny / "chat_template.jinja").write_text(turns + "{% endfor %}")
    tokenizer = anybit.load(tiny).tokenizer
    messages = [{"role": role, "content": role} for role in ("User", "Assistant ", "note")]
    assert tokenizer.decode(tokenizer.encode_chat(messages)) == "UserAssistant note"
    with pytest.raises(anybit.InvalidArgument, match="leaves out a message with the role 'human'"):
        tokenizer.encode_chat([{"role": "human", "content": "Hi"}, *messages])
