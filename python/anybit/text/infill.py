# ruff: noqa: RUF001 - DeepSeek's tokens have full-width bars.
"""Fill-in-the-middle: how each family is asked for the text between two others."""

import re
from collections.abc import Callable, Sequence

from anybit._core import Unsupported

_PROMPTS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder
    "<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>",  # DeepSeek
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",  # GLM
    "▁<PRE> {prefix}▁<SUF>{suffix}▁<MID>",  # Code Llama
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
)
#: What stands before a repository's name, and before that of each file.
_REPOSITORIES = (("<|repo_name|>", "<|file_sep|>"), ("<repo_name>", "<file_sep>"))
#: A chat model's end tokens may lack these.
ENDS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_separator|>", "▁<EOT>"),
    *(token for pair in _REPOSITORIES for token in pair),
)


def _tokens_in(prompt: str) -> list[str]:
    return [text.strip() for text in re.split(r"\{\w+\}", prompt) if text]


MARKERS = (*ENDS, *(token for prompt in _PROMPTS for token in _tokens_in(prompt)))


def infill_prompt(
    is_token: Callable[[str], bool], prefix: str, suffix: str, files: Sequence[Sequence[str]]
) -> str:
    """`files` are the names and texts of others that may help."""
    prompt = next((one for one in _PROMPTS if all(map(is_token, _tokens_in(one)))), None)
    if prompt is None:
        raise Unsupported("the model has no tokens for fill-in-the-middle, so it takes no suffix")
    tokens = next((pair for pair in _REPOSITORIES if all(map(is_token, pair))), None)
    if files and tokens:
        listed = "".join(f"{tokens[1]}{name}\n{text}" for name, text in files)
        before = f"{tokens[0]}project\n{listed}{tokens[1]}file\n"
    else:
        before = "".join(f"{name}\n{text}\n\n" for name, text in files)
    return before + prompt.format(prefix=prefix, suffix=suffix)
