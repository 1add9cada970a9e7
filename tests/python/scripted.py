"""A model that says what a test wants it to say."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, pre_tokenizers

from checkpoints import byte_tokenizer

#: It ends with the last message, whose last character chooses the script.
TEMPLATE = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
WIDTH = 128


def _make_hybrid(config, weights):
    """Its one layer becomes recurrent, and a second one attends."""
    config |= {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2}
    config |= {"head_dim": WIDTH // 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    config |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_key_value_heads": 2}
    for name in [name for name in weights if "layers.0" in name]:
        value = weights.pop(name) if "self_attn" in name else weights[name]
        weights[name.replace("layers.0", "layers.1")] = value
    shapes = {"q_proj.weight": (2 * WIDTH, WIDTH), "q_norm.weight": 64, "k_norm.weight": 64}
    weights |= {f"model.layers.1.self_attn.{name}": np.zeros(s) for name, s in shapes.items()}
    rows = {"in_proj_qkv": 24, "in_proj_z": 8, "in_proj_a": 1, "in_proj_b": 1}
    shapes = {f"{name}.weight": (count, WIDTH) for name, count in rows.items()}
    shapes |= {"conv1d.weight": (24, 1, 4), "A_log": 1, "dt_bias": 1, "norm.weight": 8}
    shapes["out_proj.weight"] = (WIDTH, 8)
    weights |= {f"model.layers.0.linear_attn.{name}": np.zeros(s) for name, s in shapes.items()}
    weights["model.norm.weight"] = np.zeros(WIDTH)  # This family adds 1.


def _spelling(piece):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return to_bytes.pre_tokenize_str(piece)[0][0]


def choosing(folder, first_piece):
    """A request's field that begins a script whatever the prompt is. The bias outweighs the end
    token, and not the next piece of a script."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return {"logit_bias": {str(tokenizer.token_to_id(_spelling(first_piece))): 20}}


def in_pieces(text):
    """Of growing lengths, so that no two are alike."""
    pieces = []
    while text:
        pieces.append(text[: len(pieces) + 2])
        text = text[len(pieces[-1]) :]
    return pieces


def write_scripted(folder, scripts, template=TEMPLATE, special=(), end="<|end|>", kind="llama"):
    """`scripts` has, by the prompt's last character, the pieces of the answer. Each piece is a
    token, or a single byte, and must be the only one of its spelling, but for a last one that
    makes a loop. A script under a longer name begins only by `choosing` it. The `kind` may be
    `windowed` or `hybrid`."""
    content = json.loads(byte_tokenizer().to_str())
    vocabulary = content["model"]["vocab"]

    def token(piece):
        if isinstance(piece, bytes):  # Latin-1 letters stand for themselves.
            return vocabulary[piece.decode("latin-1")]
        spelling = piece if piece in special else _spelling(piece)
        return vocabulary.setdefault(spelling, len(vocabulary))

    special = [end, *special]
    end = token(end)
    following = {}
    for start, pieces in scripts.items():
        chain = [*map(token, [start] * (len(start) == 1 or start in special) + pieces), end]
        for before, after in pairwise(chain):
            assert following.setdefault(before, after) == after or after == end, pieces
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.add_special_tokens(special)

    size = tokenizer.get_vocab_size()
    embedding, head = np.zeros((2, size, WIDTH), np.float32)
    embedding[:, 0] = head[end, 0] = 1
    for place, (before, after) in enumerate(following.items(), 1):
        embedding[before] = np.eye(WIDTH)[place]
        head[after, place] = 3
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(WIDTH)}
    for name in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{name}"] = np.ones(WIDTH)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{name}_proj"] = np.zeros((WIDTH, WIDTH))
    config = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 100_000,
        "tie_word_embeddings": False,
        "eos_token_id": end,
    }
    weights = {f"{name}.weight": value for name, value in weights.items()}
    if kind == "windowed":
        config |= {"model_type": "mistral", "sliding_window": 64, "num_key_value_heads": 2}
    elif kind == "hybrid":
        _make_hybrid(config, weights)
    folder.mkdir()
    tensors = {name: value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    (folder / "chat_template.jinja").write_text(template)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
