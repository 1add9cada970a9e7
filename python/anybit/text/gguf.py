"""The tokenizer in a GGUF file's metadata, as the `tokenizers` library's files would have it."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from anybit import _core
from anybit._core import Unsupported
from anybit.system.files import stamp
from anybit.text import ollama
from anybit.text.splittings import SPLITTINGS

Json = dict[str, Any]

#: A file names one end token. Where it has these too, llama.cpp also stops at them.
_END_TOKENS = """<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <end_of_turn>
    <end_of_utterance> <turn|> <|tool_response> <|endoftext|> <|end_of_text|> <eos> <EOT> _<EOT>
    [EOT] [EOS] [e~[ <\uff5cend▁of▁sentence\uff5c> <|return|> <|call|> <|flush|> <|calls|>
    """.split()  # noqa: SIM905
#: So it does at these three of a model that fills in code: by their keys, or else their spellings.
_FILL_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
#: The special tokens of Phi-3 that leave the blanks after them alone.
_KEEP_BLANKS = ("<unk>", "<s>", "<|endoftext|>")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

#: What the keys of the named tokens begin with; and their ids where a file is silent, by its model.
KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_USUAL_IDS: dict[Any, dict[str, int]] = {
    "gpt2": {},
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "gemma4": {},
    "bert": {"unk": 100, "bos": 101, "sep": 102},
    "t5": {"bos": 0, "eos": 2, "unk": 3},
}


def end_tokens(has: Callable[[str], bool]) -> list[str]:
    """Of a vocabulary. In gpt-oss's, `<|end|>` ends only a part of an answer."""
    in_parts = (has("<|call|>") or has("<|calls|>")) and (has("<|return|>") or has("<|flush|>"))
    return [token for token in _END_TOKENS if has(token) and not (in_parts and token == "<|end|>")]


def _marked_end_tokens(stored: Json, types: dict[str, int]) -> list[str]:
    """Those that a spelling alone does not give away.

    llama.cpp also stops at a `</s>` that is plain text, as in Qwen's vocabulary, where it is HTML.
    """
    tokens, found = list(types), ["</s>"] * (types.get("</s>") == CONTROL)
    for key, spellings in _FILL_ENDS.items():
        place = stored.get(f"{key}_token_id", -1)
        named = [tokens[place]] if 0 <= place < len(tokens) else []
        found += (named or [spelling for spelling in spellings if spelling in types])[:1]
    return found


def _expect(file: Path, stored: Json, key: str, usual: object) -> None:
    if stored.get(key, usual) != usual:
        raise Unsupported(
            f"{file}: tokenizer.ggml.{key} is {stored[key]!r:.60}, but only {usual} is supported"
        )


@lru_cache(8)
def _keys(file: Path, _stamp: object) -> dict[str, Any]:
    keys: dict[str, Any] = json.loads(_core.gguf_metadata(file, long_lists=False))
    return keys


def read_keys(file: Path) -> Mapping[str, Any]:
    """All but the long lists. They are parsed once for as long as the file stays as it is."""
    return _keys(file, stamp(file))


def read_templates(file: Path) -> dict[str, Any]:
    """By name; the usual one is `default`."""
    key = "tokenizer.chat_template"
    metadata = read_keys(file)
    named = {k.removeprefix(f"{key}."): v for k, v in metadata.items() if k.startswith(f"{key}.")}
    usual = metadata.get(key) or ollama.missing_template(metadata)
    return ({"default": usual} if usual else {}) | named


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
    splitting = SPLITTINGS.get(stored.get("pre", ""))
    if splitting is None:
        name = f"{stored['pre']!r:.60}" if "pre" in stored else "missing"
        raise Unsupported(
            f"{file}: tokenizer.ggml.pre is {name}, but the supported pre-tokenizers are: "
            + ", ".join(SPLITTINGS)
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
    has_all = frozenset(ids).issuperset
    merges = [m for m in stored["merges"] if m.replace(" ", "") in ids and has_all(m.split(" "))]
    content = {
        "normalizer": {"type": "NFC"} if stored.get("normalizer.nfc") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"merges": merges, "ignore_merges": splitting.whole_words},
        "decoder": to_bytes,
    }
    return content, splitting.starts


def _merges_by_score(stored: Json, ids: dict[str, int], pieces: list[str]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose piece has the best score, leftmost first.

    That is a merge for each way to cut a piece in two; of equals, the one that goes on growing.
    """
    scores = [float(score) for score in stored.get("scores") or [0] * len(ids)]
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
    spaced = not listed and stored.get("add_space_prefix", True)
    steps = [{"type": "Prepend", "prepend": "▁"}] if spaced else []
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    content = {
        "normalizer": {"type": "Sequence", "normalizers": [*steps, replace]},
        "pre_tokenizer": None,
        "model": {"merges": merges, "byte_fallback": True},
        "decoder": sentencepiece_decoder(spaced=spaced),
    }
    return content, True


def _word_pieces(stored: Json, types: dict[str, int], unknown: str) -> Json:
    """BERT marks the pieces that continue a word, and GGUF those that begin one."""
    vocab = {
        text if sort != NORMAL else text[1:] if text.startswith("▁") else f"##{text}": i
        for i, (text, sort) in enumerate(types.items())
    }
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    normalizer["lowercase"] = stored.get("normalizer.lowercase", True)
    normalizer["strip_accents"] = stored.get("normalizer.strip_accents", normalizer["lowercase"])
    model = {
        "type": "WordPiece",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return {
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model | {"vocab": vocab, "unk_token": unknown},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _unigram(stored: Json, ids: dict[str, int], unknown: str) -> Json:
    """XLM-RoBERTa's, whose settings hold where the file is silent."""
    table = base64.b64encode(
        bytes(byte % 256 for byte in stored.get("precompiled_charsmap", ()))
    ).decode()
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    cutters: list[Json] = [{"type": "WhitespaceSplit"}, spaces]
    if not stored.get("remove_extra_whitespaces", True):
        cutters = [spaces | ({} if stored.get("add_space_prefix") else {"prepend_scheme": "never"})]
    vocab = list(zip(ids, map(float, stored["scores"]), strict=True))
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table} if table else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": cutters},
        "model": {"type": "Unigram", "vocab": vocab, "unk_id": ids[unknown]},
        "decoder": spaces,
    }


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


def read_tokenizer(file: Path) -> tuple[Json, Json, list[str]]:
    """As tokenizer.json and tokenizer_config.json; and further end tokens."""
    metadata = json.loads(_core.gguf_metadata(file, long_lists=True))
    prefix = "tokenizer.ggml."
    stored = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    content, named, ends = tokenizer_from(file, stored | ollama.tokenizer_keys(metadata))
    # GGUF has no key for this, so llama.cpp goes by the model's name.
    if re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE):
        for token in content["added_tokens"]:
            token["rstrip"] = token["content"] not in _KEEP_BLANKS
    return content, named, ends


def tokenizer_from(file: Path, stored: Json) -> tuple[Json, Json, list[str]]:
    """The same, from the keys that follow `tokenizer.ggml.`."""
    if (kind := stored.get("model")) not in list(_USUAL_IDS):
        raise Unsupported(
            f"{file}: tokenizer.ggml.model is {kind!r:.60}, but the supported ones are: "
            + ", ".join(_USUAL_IDS)
        )
    ids: dict[str, int] = {}
    for i, text in enumerate(stored["tokens"]):
        ids[text if text and text not in ids else f"{text}[UNUSED {i}]"] = i
    tokens = list(ids)
    types = dict(zip(tokens, stored.get("token_type") or [NORMAL] * len(tokens), strict=True))
    ends = _marked_end_tokens(stored, types)
    types |= dict.fromkeys(end_tokens(ids.__contains__) + ends, CONTROL)
    if kind == "t5":
        _expect(file, stored, "add_bos_token", usual=True)
        _expect(file, stored, "add_eos_token", usual=True)
    if kind in ("gpt2", "gemma4"):
        _expect(file, stored, "metaspace.prepend_scheme", "never")

    named = {}
    for name, key in KEYS.items():
        place = stored.get(f"{key}_token_id", _USUAL_IDS[kind].get(name, -1))
        if 0 <= place < len(tokens):
            named[name] = tokens[place]
    if kind in ("bert", "t5"):
        unknown = named["unk"]
        content = (
            _word_pieces(stored, types, unknown)
            if kind == "bert"
            else _unigram(stored, ids, unknown)
        )
        first, last = (
            named[name] for name in (("bos", "sep") if kind == "bert" else ("bos", "eos"))
        )
        content["post_processor"] = {
            "type": "BertProcessing" if kind == "bert" else "RobertaProcessing",
            "cls": (first, ids[first]),
            "sep": (last, ids[last]),
        } | ({} if kind == "bert" else {"trim_offsets": False, "add_prefix_space": False})
    else:
        pieces = [token for token in tokens if types[token] == NORMAL]
        content, starts = (
            _byte_level(file, stored, ids)
            if kind == "gpt2"
            else _sentencepiece(stored, ids, pieces)
        )
        # Gemma 4 needs its start token, though its first files say otherwise.
        before = [named["bos"]] if kind == "gemma4" or stored.get("add_bos_token", starts) else []
        after = [named["eos"]] if stored.get("add_eos_token") else []
        content["post_processor"] = _surrounding(before, after, ids)
        content["model"] |= {"type": "BPE", "vocab": ids}
        named.pop("sep", None)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    content["added_tokens"] = [
        {"id": ids[token], "content": token, "special": sort != USER_DEFINED} | flags
        for token, sort in types.items()
        if sort in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    # To be named makes a token special, which one that pads with ordinary text must not become.
    if types.get(named.get("pad", "")) == NORMAL:
        del named["pad"]
    return content, {f"{name}_token": token for name, token in named.items()}, ends
