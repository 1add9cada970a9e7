"""The tokenizer in a GGUF file's metadata, as the `tokenizers` library's files would have it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from anybit import _core
from anybit._core import Unsupported

Json = dict[str, Any]

#: A file names one end token. Where it has these too, llama.cpp also stops at them.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|endoftext|>",
    "<|end_of_text|>",
)
_HARMONY_ENDS = ("<|return|>", "<|call|>")

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_ANY_CASE = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_BY_CASE = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def end_tokens(has: Callable[[str], bool]) -> list[str]:
    """Of a vocabulary. In gpt-oss's, `<|end|>` ends only a part of an answer."""
    if all(map(has, _HARMONY_ENDS)):
        return list(_HARMONY_ENDS)
    return list(filter(has, _END_TOKENS))


def _pattern(words: str, digits: int, after_symbols: str = "") -> str:
    symbols = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+"


class _Splitting(NamedTuple):
    """How a text is cut into words before their bytes are merged."""

    patterns: tuple[str, ...]
    #: A word that is in the vocabulary is taken as it is, and a text begins with the start token.
    like_llama3: bool = False


_LLAMA3 = _Splitting((_pattern(_ANY_CASE, 3),), like_llama3=True)
_QWEN2 = _Splitting((_pattern(_ANY_CASE, 1),))
#: By `tokenizer.ggml.pre`.
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "falcon3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _Splitting((_pattern(_BY_CASE, 1, "/"),), like_llama3=True),
    "smaug-bpe": _Splitting(_LLAMA3.patterns),
    "gpt-4o": _Splitting((_pattern(f"(?:{_BY_CASE})(?i:{_ENDINGS})?", 3, "/"),)),
}


def read_templates(file: Path) -> dict[str, Any]:
    """By name; the usual one is `default`."""
    key = "tokenizer.chat_template"
    metadata = json.loads(_core.gguf_metadata(file, long_lists=False))
    named = {k.removeprefix(f"{key}."): v for k, v in metadata.items() if k.startswith(f"{key}.")}
    return ({"default": metadata[key]} if key in metadata else {}) | named


def sentencepiece_decoder(*, spaced: bool) -> Json:
    """If a text is `spaced`, it got a space before it, which this takes off."""
    steps: list[Json] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if spaced:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _byte_level(file: Path, stored: Json, ids: dict[str, int]) -> tuple[Json, bool]:
    splitting = _SPLITTINGS.get(stored.get("pre", ""))
    if splitting is None:
        name = f"{stored['pre']!r:.60}" if "pre" in stored else "missing"
        raise Unsupported(
            f"{file}: tokenizer.ggml.pre is {name}, but the supported pre-tokenizers are: "
            + ", ".join(_SPLITTINGS)
        )
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    # llama.cpp puts up with merges of tokens that do not exist, and the library does not.
    merges = [
        m for m in stored["merges"] if all(t in ids for t in (*m.split(" "), m.replace(" ", "")))
    ]
    content = {
        "normalizer": {"type": "NFC"} if stored.get("normalizer.nfc") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"merges": merges, "ignore_merges": splitting.like_llama3},
        "decoder": to_bytes,
    }
    return content, splitting.like_llama3


def _merges_by_score(stored: Json, ids: dict[str, int], pieces: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece of the best score; of equals, the leftmost.

    That is a merge for each way to cut a piece in two; of equals, the one that goes on growing.
    """
    scores = [float(score) for score in stored["scores"]]
    if len({scores[ids[piece]] for piece in pieces}) == 1:
        scores = [-i for i in ids.values()]  # The converter had none. The order tells the same.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, min(len(piece), 256))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    return sorted(merges, key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0])))


def _sentencepiece(stored: Json, ids: dict[str, int], pieces: list[str]) -> tuple[Json, bool]:
    """Gemma 4's is written in the same way, but lists its merges."""
    listed = stored["model"] == "gemma4"
    merges = stored["merges"] if listed else _merges_by_score(stored, ids, pieces)
    spaced = stored.get("add_space_prefix", True)
    steps = [{"type": "Prepend", "prepend": "▁"}] if spaced else []
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    content = {
        "normalizer": {"type": "Sequence", "normalizers": [*steps, replace]},
        "pre_tokenizer": None,
        "model": {"merges": merges, "byte_fallback": True},
        "decoder": sentencepiece_decoder(spaced=spaced),
    }
    return content, True


def _surrounding(before: list[str], after: list[str], ids: dict[str, int]) -> Json:
    text = {"Sequence": {"id": "A", "type_id": 0}}
    start, end = (
        [{"SpecialToken": {"id": token, "type_id": 0}} for token in side]
        for side in (before, after)
    )
    return {
        "type": "TemplateProcessing",
        "single": [*start, text, *end],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in before + after},
    }


def read_tokenizer(file: Path) -> tuple[Json, Json]:
    """As tokenizer.json and tokenizer_config.json."""
    metadata = json.loads(_core.gguf_metadata(file, long_lists=True))
    prefix = "tokenizer.ggml."
    stored = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    if (kind := stored.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise Unsupported(
            f"{file}: tokenizer.ggml.model is {kind!r:.60}, "
            "but the supported ones are: gpt2, llama, gemma4"
        )
    ids: dict[str, int] = {}
    for i, text in enumerate(stored["tokens"]):
        ids[text if text and text not in ids else f"{text}[UNUSED {i}]"] = i
    tokens = list(ids)
    types = dict(zip(tokens, stored.get("token_type") or [_NORMAL] * len(tokens), strict=True))
    types |= dict.fromkeys(end_tokens(ids.__contains__), _CONTROL)

    if kind == "gpt2":
        content, starts = _byte_level(file, stored, ids)
        usual = {}
    else:
        content, starts = _sentencepiece(stored, ids, [t for t in tokens if types[t] == _NORMAL])
        usual = {"unknown": 0, "bos": 1, "eos": 2}
    named = {}
    for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if 0 <= (place := stored.get(f"{key}_token_id", usual.get(key, -1))) < len(tokens):
            named[name] = tokens[place]
    before = [named["bos"]] if stored.get("add_bos_token", starts) else []
    after = [named["eos"]] if stored.get("add_eos_token") else []
    content["post_processor"] = _surrounding(before, after, ids)
    content["model"] |= {"type": "BPE", "vocab": ids}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    content["added_tokens"] = [
        {"id": ids[token], "content": token, "special": sort != _USER_DEFINED} | flags
        for token, sort in types.items()
        if sort in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    # To be named makes a token special, which one that pads with ordinary text must not become.
    if types.get(named.get("pad", "")) == _NORMAL:
        del named["pad"]
    return content, {f"{name}_token": token for name, token in named.items()}
