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


def write_scripted(folder, scripts, template=TEMPLATE, special=(), end="<|end|>"):
    """`scripts` has, by the prompt's last character, the pieces of the answer. Each piece is a
    token, or a single byte, and must be the only one of its spelling, but for a last one that
    makes a loop."""
    content = json.loads(byte_tokenizer().to_str())
    vocabulary = content["model"]["vocab"]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def token(piece):
        if isinstance(piece, bytes):  # Latin-1 letters stand for themselves.
            return vocabulary[piece.decode("latin-1")]
        spelling = piece if piece in special else to_bytes.pre_tokenize_str(piece)[0][0]
        return vocabulary.setdefault(spelling, len(vocabulary))

    special = [end, *special]
    end = token(end)
    following = {}
    for start, pieces in scripts.items():
        chain = [token(start), *map(token, pieces), end]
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
    folder.mkdir()
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    (folder / "chat_template.jinja").write_text(template)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
