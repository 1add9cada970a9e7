"""A tokenizer's several files, merged into one definition as transformers 5 merges them."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anybit._core import Error, FileError, FormatError
from anybit.system.files import read_optional_json
from anybit.text import gguf

#: The most characters of tokenizer.json.
LONGEST_DEFINITION = 2**26

_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END = "<|endoftext|>"
#: The tokens that transformers' classes name where no file does.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GPT2Tokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "Qwen2Tokenizer": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
}

Json = dict[str, Any]


@dataclass
class Definition:
    #: In the form of tokenizer.json.
    content: Json
    #: Such as `{"eos_token": "</s>"}`.
    named: dict[str, str]
    #: Further tokens that end an answer.
    ends: list[str] = field(default_factory=list)


def to_json(content: Json) -> str:
    """Without the settings for training batches, which would cut or pad a prompt unasked."""
    return json.dumps(content | {"truncation": None, "padding": None})


def build(content: Json | str) -> Any:
    """From a definition's content, or from what `to_json` has made of that."""
    import tokenizers

    text = content if isinstance(content, str) else to_json(content)
    tokenizer = tokenizers.Tokenizer.from_str(text)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.


def _token(value: str | Json, *, special: bool) -> Json:
    """An added token with all its flags."""
    given = {"content": value} if isinstance(value, str) else value
    special = bool(given.get("special", special))
    usual = dict.fromkeys(_FLAGS, False) | {"special": special, "normalized": not special}
    return {"content": given["content"]} | {flag: given.get(flag, usual[flag]) for flag in _FLAGS}


def _class_name(config: Json, model: Json) -> str:
    kind = model.get("model_type")
    if kind in ("qwen2", "mistral"):  # Whatever their files say.
        return "Qwen2Tokenizer" if kind == "qwen2" else ""
    usual = {"gpt2": "GPT2Tokenizer", "qwen3": "Qwen2Tokenizer", "qwen3_moe": "Qwen2Tokenizer"}.get(
        str(kind), ""
    )
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or usual
    return str(name).removesuffix("Fast")


def _split_as_llama(content: Json, config: Json) -> None:
    """Files from Llama 2's time put a space before the text that follows each special token."""
    steps = json.dumps([content.get("pre_tokenizer"), content.get("decoder")])
    if "ByteLevel" in steps or content["model"].get("type", "BPE") != "BPE":
        return
    spaced = config.get("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if config.get("legacy") else "first"
    content["normalizer"] = None
    content["pre_tokenizer"] = {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": scheme,
        "split": False,
    }
    content["decoder"] = gguf.sentencepiece_decoder(spaced=spaced)
    content["model"] |= {"fuse_unk": True, "byte_fallback": True}


def _special_tokens(settings: Json) -> tuple[dict[str, Json], list[Json]]:
    """Those that have a name, and the others."""
    extra = settings.get("extra_special_tokens") or []
    given = dict.fromkeys(_NAMES) | settings | (extra if isinstance(extra, dict) else {})
    named = {
        name: _token(value, special=True) | {"special": True}
        for name, value in given.items()
        if (name.endswith("_token") or (isinstance(extra, dict) and name in extra))
        and (isinstance(value, str) or (isinstance(value, dict) and "content" in value))
    }
    if not extra or isinstance(extra, dict):
        extra = settings.get("additional_special_tokens") or []
    return named, [_token(value, special=True) | {"special": True} for value in extra]


def _merge(content: Json, config: Json, kind: str, token_map: Json, ids: Json) -> Definition:
    """`token_map` is special_tokens_map.json, and `ids` is added_tokens.json."""
    settings = _CLASS_TOKENS.get(kind, {}) | config | token_map
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(config.get(key), list) and isinstance(token_map.get(key), list):
            settings[key] = config[key] + token_map[key]
    named, others = _special_tokens(settings)
    special = [*named.values(), *others]
    special_texts = {token["content"] for token in special}

    in_file = {token["id"]: token for token in content.get("added_tokens") or []}
    by_id = {i: _token(text, special=text in special_texts) for text, i in ids.items()} | in_file
    stated = config.get("added_tokens_decoder") or {}
    by_id |= {int(i): _token(token, special=False) for i, token in stated.items()}

    added = {token["content"]: token for token in in_file.values()}
    added |= {by_id[i]["content"]: by_id[i] | {"id": i} for i in sorted(by_id)}
    for token in special:  # The library gives each its id.
        added.setdefault(token["content"], token | {"id": 0})
    for token in named.values():
        added[token["content"]]["special"] = True
    content["added_tokens"] = [token for text, token in added.items() if text]
    if kind == "LlamaTokenizer":
        _split_as_llama(content, config)
    return Definition(content, {name: token["content"] for name, token in named.items()})


def read_definition(folder: Path, adapter: Path | None) -> Definition:
    """An adapter's files come first. If it has a config of its own, the base's older files, which
    would outrank that, do not count."""

    def find(name: str, base: Path = folder) -> Path:
        return adapter / name if adapter and (adapter / name).exists() else base / name

    path, config_path = find("tokenizer.json"), find("tokenizer_config.json")
    in_gguf = folder.is_file() and not path.exists()
    if not path.exists() and not in_gguf:
        raise FileError(
            f"{folder} has no tokenizer.json; load the tokenizer in transformers and call "
            "save_pretrained to get one"
        )
    config = read_optional_json(config_path)
    kind = "" if in_gguf else _class_name(config, read_optional_json(folder / "config.json"))
    token_map, ids = (
        {}
        if "added_tokens_decoder" in config
        else read_optional_json(find(name, config_path.parent))
        for name in ("special_tokens_map.json", "added_tokens.json")
    )
    try:
        content, named, ends = (
            gguf.read_tokenizer(folder)
            if in_gguf
            else (read_optional_json(path, LONGEST_DEFINITION), {}, [])
        )
        return replace(_merge(content, named | config, kind, token_map, ids), ends=ends)
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        what = (
            f"{folder}: the tokenizer's metadata is"
            if in_gguf
            else f"{path.parent}: the tokenizer's files are"
        )
        raise FormatError(f"{what} not valid: {error!r:.200}") from None
