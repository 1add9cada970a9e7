"""GGUF files of the models and tokenizers that tests have, written with the `gguf` package."""

import io
import json

import gguf
import numpy as np
import sentencepiece
from safetensors.torch import load_file

import gguf_families
from checkpoints import PROSE

TYPES = [
    "F32",
    "F16",
    "BF16",
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "NVFP4",
    "IQ1_S",
    "IQ1_M",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "IQ3_XXS",
    "IQ3_S",
    "TQ1_0",
    "TQ2_0",
]
TEXTS = [
    "Hello, world! It's 12345678 o'clock; THEY'LL pay 3.14159²/camelCase.",
    " Grüße,   déjà vu\n\n\tЖизнь, щи!\r\n日本語のテキスト 한국어 مرحبا",
    "🦉 and 👩‍👩‍👧 e\u0301\u00a0",
    *(f"a{' ' * count}b{' ' * count}" for count in (2, 3, 7, 16, 17, 40)),
]


def random_blocks(kind, shape, random):
    """Any bytes are a block. These are some that give weights of an ordinary size."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    pool = random.integers(0, 256, (20_000, size), np.uint8)
    if kind.name == "NVFP4":  # Its four scales would seldom all be small.
        pool[:, :4] = random.integers(8, 24, (len(pool), 4))
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(pool, kind)).max(axis=1)
    pool = pool[(largest > 0.03) & (largest < 0.3)]
    assert len(pool) > 50
    chosen = pool[random.integers(0, len(pool), (*shape[:-1], shape[-1] // weights))]
    return chosen.reshape(*shape[:-1], -1)


def byte_level_vocabulary(folder, pre):
    content = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token for token in content["added_tokens"]}
    ids = content["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [(3 if added[t]["special"] else 4) if t in added else 1 for t in tokens],
        "merges": [m if isinstance(m, str) else " ".join(m) for m in content["model"]["merges"]]
        or ["a b"],
    }


def train_sentencepiece():
    """With Llama 2's settings. Gives the trained model too."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.read_text().splitlines() + TEXTS[3:] * 20),
        model_writer=trained,
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(model.vocab_size())
    types = [
        2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1
        for i in ids
    ]
    pieces = {
        "tokens": [model.id_to_piece(i) for i in ids],
        "scores": [model.get_score(i) for i in ids],
    }
    return {"model": "llama", "token_type": types} | pieces, model


def _settings(config):
    gpt2 = config["model_type"] == "gpt2"
    get = lambda ours, gpt2s: config[gpt2s if gpt2 else ours]  # noqa: E731
    width = get("hidden_size", "n_embd")
    settings = {
        "block_count": get("num_hidden_layers", "n_layer"),
        "context_length": get("max_position_embeddings", "n_positions"),
        "embedding_length": width,
        "feed_forward_length": 4 * width if gpt2 else config["intermediate_size"],
        "attention.head_count": get("num_attention_heads", "n_head"),
    }
    if gpt2:
        return settings | {"attention.layer_norm_epsilon": config["layer_norm_epsilon"]}
    head_size = config.get("head_dim") or width // config["num_attention_heads"]
    return settings | {
        "attention.head_count_kv": config.get("num_key_value_heads", config["num_attention_heads"]),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "rope.dimension_count": head_size,
        "rope.freq_base": float(config.get("rope_parameters", config).get("rope_theta", 1e4)),
    }


def _start(path, name, settings, vocabulary, keys=(), **options):
    writer = gguf.GGUFWriter(path, name, **options)
    metadata = {f"{name}.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in (vocabulary or {}).items()}
    for key, value in (metadata | dict(keys)).items():
        if value is None:
            continue
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    return writer


def _finish(writer, tensors):
    for key, data in dict(tensors).items():
        writer.add_tensor(key, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_file(path, name, settings, vocabulary, tensors):
    """Of tensors that have their names in GGUF already."""
    _finish(_start(path, name, settings, vocabulary), tensors)
    return path


def write_gguf(
    folder, path, types=("F32",), vocabulary=None, keys=(), tensors=(), exact=(), **options
):
    """The matrices take `types` in turn. Those that the package cannot quantize get random blocks.

    Those whose names end in one of `exact` stay floats.
    `vocabulary` has the keys under tokenizer.ggml, and `keys` and `tensors` any others.
    """
    config = json.loads((folder / "config.json").read_text())
    name = gguf_families.NAMES.get(config["model_type"], config["model_type"])
    stored = {key: x.float().numpy() for key, x in load_file(folder / "model.safetensors").items()}
    settings = _settings(config) | gguf_families.convert(name, config, stored)
    writer = _start(path, name, settings, vocabulary, keys, **options)
    architecture = next(key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.get_tensor_name_map(architecture, settings["block_count"])
    random = np.random.default_rng(0)
    kinds = [gguf.GGMLQuantizationType[kind] for kind in types]
    for key, data in sorted(stored.items()):
        if name == "gpt2" and ".c_" in key:
            data = np.ascontiguousarray(data.T)
        if name in ("llama", "smollm3") and ("q_proj" in key or "k_proj" in key):
            halves = data.reshape(-1, 2, settings["attention.key_length"] // 2, *data.shape[1:])
            data = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(data.shape)
        kind = None
        if data.ndim >= 2 and key.endswith(".weight") and not key.endswith(exact):
            kinds.append(kind := kinds.pop(0))
            try:
                data = gguf.quantize(data, kind)
            except NotImplementedError:
                data = random_blocks(kind, data.shape, random)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")) or key, data, raw_dtype=kind)
    _finish(writer, tensors)
    return path


def read_file(path):
    """Its keys, and its tensors as (data, type)."""
    reader = gguf.GGUFReader(path)
    keys = {k: field.contents() for k, field in reader.fields.items() if not k.startswith("GGUF.")}
    return keys, {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}


def rewrite_gguf(path, out, change):
    """`change(keys, tensors)` edits what `read_file` gives. An array alone is of floats.

    For a type that the package lacks, it is a number, and a shape follows it.
    """
    keys, tensors = read_file(path)
    change(keys, tensors)
    writer = _start(out, keys.pop("general.architecture"), {}, None, keys)
    for name, stored in tensors.items():
        data, kind, *shape = stored if isinstance(stored, tuple) else (stored, None)
        data = np.ascontiguousarray(data)
        if shape:
            writer.add_tensor(name, data.view(np.int8), raw_shape=shape[0], raw_dtype=kind)
        else:
            writer.add_tensor(name, data, raw_dtype=kind)
    _finish(writer, {})
    return out


def in_floats(path, out):
    """The same file, dequantized by the package."""

    def change(_, tensors):
        tensors |= {name: gguf.dequantize(*stored) for name, stored in tensors.items()}

    return rewrite_gguf(path, out, change)


def dequantized_by_transformers(path, folder):
    """It reads the config, the names and the order of the rows by itself."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    plain = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
    plain.load_state_dict(model.state_dict())
    plain.save_pretrained(folder)
    return folder
