"""A tokenizer as the keys of a GGUF file: the reverse of gguf.py, which also checks the result."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anybit._core import Unsupported
from anybit.system.files import read_optional_json
from anybit.text import gguf
from anybit.text.definition import Json, build, read_definition
from anybit.text.splittings import SPLITTINGS
from anybit.text.tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
#: Each rule for cutting words shows in this.
_PROBE = (
    "It's 1234567 o'clock; THEY'LL pay 3.14²/camelCase!!/\n\n\tGrüße  Жизнь, 日本語 हिन्दी 🦉.\r\n"
    "def f(x):\n        return  x[10]+2000 "
)


def _vocabulary(content: Json, size: int) -> Json:
    added = {token["content"]: token["special"] for token in content["added_tokens"]}
    by_id = {i: text for text, i in content["model"]["vocab"].items()}
    find = build(content).token_to_id
    by_id |= {find(text): text for text in added}

    def sort(text: str | None) -> int:
        if text is None:
            return gguf.UNUSED
        # Gemma 3 also adds its runs of blanks, which would be printed as they are spelled.
        is_blanks = "▁" in text and text in content["model"]["vocab"] and not added.get(text)
        if text in added and not is_blanks:
            return gguf.CONTROL if added[text] else gguf.USER_DEFINED
        is_byte = content["model"].get("byte_fallback") and re.fullmatch("<0x..>", text)
        return gguf.BYTE if is_byte else gguf.NORMAL

    return {
        "tokens": [by_id.get(i, f"[PAD{i}]") for i in range(size)],
        "token_type": [sort(by_id.get(i)) for i in range(size)],
    }


def _ways(content: Json, tokens: list[str], architecture: str) -> Iterator[Json]:
    """The kinds of tokenizer that it might be."""
    merges = [m.split(" ") if isinstance(m, str) else m for m in content["model"]["merges"]]
    if content["model"].get("byte_fallback"):
        if architecture.startswith("gemma4"):
            listed = list(map(" ".join, merges))
            yield {"model": "gemma4", "pre": "gemma4", "merges": listed, "add_bos_token": True}
        ranks = {"".join(pair): -1.0 - rank for rank, pair in reversed(list(enumerate(merges)))}
        scores = [ranks.get(token, 0.0) for token in tokens]
        for spaced in (True, False):
            yield {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": spaced}
        return
    written = json.dumps(content["pre_tokenizer"])
    stated = [name for name, rule in SPLITTINGS.items() if json.dumps(rule.patterns[0]) in written]
    whole_words = bool(content["model"].get("ignore_merges"))
    for name in dict.fromkeys([*stated, *SPLITTINGS]):
        if SPLITTINGS[name].whole_words == whole_words:
            yield {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges)) or ["a b"]}


def describe(
    folder: Path, adapter: Path | None, vocab_size: int, architecture: str = ""
) -> dict[str, Any]:
    """With the chat templates, and the tokens that end an answer."""
    tokenizer, definition = Tokenizer(folder, adapter), read_definition(folder, adapter)
    content = definition.content
    refusal = Unsupported(
        f"{folder}: anybit cannot write this tokenizer to GGUF; llama.cpp's converter may"
    )
    if "merges" not in content["model"]:
        raise refusal
    (before, after), _ = tokenizer.frame(1)
    stored = _vocabulary(content, vocab_size)
    stored |= {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    for name, key in gguf.KEYS.items():
        if (token := tokenizer.token_id(definition.named.get(f"{name}_token", ""))) is not None:
            stored[f"{key}_token_id"] = token
    if before:
        stored["bos_token_id"] = before[0]
    ends: list[Any] = list(tokenizer.end_tokens)
    for file in ("generation_config.json", "config.json"):
        listed = read_optional_json(folder / file).get("eos_token_id")
        ends += listed if isinstance(listed, list) else [listed]
    ends = list(dict.fromkeys(token for token in ends if isinstance(token, int)))
    if len(ends) > len(_END_KEYS):  # Those that llama.cpp knows by their spellings need no key.
        spelled = gguf.end_tokens(lambda text: tokenizer.token_id(text) is not None)
        ends[1:] = [token for token in ends[1:] if token not in map(tokenizer.token_id, spelled)]
    if len(ends) > len(_END_KEYS):
        raise Unsupported(f"{folder} has the end tokens {ends}, but GGUF holds only three")
    stored |= dict(zip(_END_KEYS, ends, strict=False))

    def pieces(built: Any) -> Any:
        cutter = getattr(built, "pre_tokenizer", None) if "pre_tokenizer" in content else None
        words = (
            cutter.pre_tokenize_str(_PROBE)
            if cutter and not content["model"].get("byte_fallback")
            else ()
        )
        return list(built.encode(_PROBE, add_special_tokens=False).ids), [span for _, span in words]

    wanted = pieces(build(content))
    for way in _ways(content, stored["tokens"], architecture):
        if pieces(build(gguf.tokenizer_from(folder, stored | way)[0])) == wanted:
            keys = {_PREFIX + key: value for key, value in (stored | way).items()}
            if way["model"] == "llama" and any(t.get("rstrip") for t in content["added_tokens"]):
                # Only this name makes its tokens take the blanks after them.
                keys["general.name"] = "Phi3"
            for name, template in tokenizer.chat_templates.items():
                keys["tokenizer.chat_template" + f".{name}" * (name != "default")] = template
            return keys
    raise refusal
