# ruff: noqa: RUF001 - the patterns have characters of many scripts.
"""GGUF's pre-tokenizers: how a text is cut into words before their bytes are merged."""

from typing import NamedTuple


class Splitting(NamedTuple):
    #: Each cuts the pieces of the one before.
    patterns: tuple[str, ...]
    #: A word that is in the vocabulary is taken as it is.
    whole_words: bool = False
    #: Unless the file says otherwise, a text begins with the start token.
    starts: bool = False


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_ANY_CASE = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_BY_CASE = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_BETWEEN_STOPS = r" ?[^(\s|.,!?…。，、।۔،)]+"
_LINE_ENDS = r"[\r\n]"
_HAN_TO_HANGUL = r"[一-龥ࠀ-一가-퟿]+"


def _pattern(words: str, digits: int | str, after_symbols: str = "") -> str:
    symbols = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{symbols}|{_BLANKS}"


_LLAMA3, _QWEN2 = _pattern(_ANY_CASE, 3), _pattern(_ANY_CASE, 1)
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_GPT4O = _pattern(f"(?:{_BY_CASE})(?i:{_ENDINGS})?", 3, "/")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[一-龥぀-ゟ゠-ヿ]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS,
)
_CASED = r"\s?[\p{Lu}\p{Ll}\p{Lt}]+"
_DEEPSEEK_LLM = (
    _LINE_ENDS,
    _CASED,
    r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
    r"\s+\z",
    _HAN_TO_HANGUL,
    r"\p{N}+",
)

#: The first name of a row is the one that anybit writes.
_ROWS = {
    "gpt-2 phi-2 mellum olmo mpt jais trillion granite-docling a.x-4.0 gigachat exaone4 "
    "modern-bert": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting(
        (r"\p{N}", _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Splitting(
        (_LLAMA3,), True, True
    ),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan "
    "solar-open": Splitting((_QWEN2,)),
    "tekken pixtral": Splitting((_pattern(_BY_CASE, 1, "/"),), True, True),
    "qwen35": Splitting((_QWEN35,)),
    "smaug-bpe dbrx chatglm-bpe": Splitting((_LLAMA3,)),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_GPT4O,)),
    "glm4 glm5": Splitting((_LLAMA3,), True),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK_V3),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting((_LINE_ENDS, r"\s?\p{L}+", r"\s?\p{P}+", _HAN_TO_HANGUL, r"\p{N}")),
    "seed-coder": Splitting((rf"{_ANY_CASE}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_BLANKS}",)),
    "minicpm5": Splitting((r"\p{N}{1,3}", _pattern(_ANY_CASE, "")), True),
    "viking": Splitting((_BETWEEN_STOPS, r"\p{N}")),
    "poro-chat": Splitting((_BETWEEN_STOPS,)),
}
#: By `tokenizer.ggml.pre`.
SPLITTINGS = {name: row for names, row in _ROWS.items() for name in names.split()}
