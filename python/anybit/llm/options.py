"""What can be asked of an answer."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anybit import _core
from anybit.media.parts import Source
from anybit.system.files import read_optional_json
from anybit.text import gguf
from anybit.text.dialect.tools import Tools

DEFAULT_MAX_TOKENS = 256
OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}

#: The options that a model may recommend, and their keys under `general.sampling` in GGUF.
_RECOMMENDED = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def whole(name: str, value: int, bits: int) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= value < 2**bits:
        raise _core.InvalidArgument(
            f"{name} is {value!r:.60}, but must be a whole number from 0 to 2^{bits} - 1"
        )
    return int(value)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `Model.generate`, `Model.generate_many` and `Engine.submit`."""

    #: A system prompt to put first.
    system: str | None = None
    #: Pictures that go before the user's text, each a path, bytes or a Pillow image. A message can
    #: also have them among its parts, as `{"type": "image", "image": ...}`.
    images: Sequence[Source] = ()
    #: Whether a picture may be a path. Turn it off for messages that come from strangers.
    open_paths: bool = True
    #: Continue the text as it is, with no chat template.
    raw: bool = False
    #: Which chat template, if the model has several. By default it is the one named `default`, or
    #: `tool_use` if there are tools.
    template: str | None = None
    #: Variables for the template, such as `enable_thinking`.
    template_args: Mapping[str, Any] | None = None
    #: Go on with the last message, and do not start a new one.
    continue_final_message: bool = False
    #: Let a special token's spelling in a message, such as `<|im_end|>`, become that token.
    #: Otherwise it is text. In a raw prompt it always does.
    parse_special: bool = False

    #: The functions that the model may call, each with a `name`, a `description`, and a JSON schema
    #: in `parameters`. OpenAI's and Anthropic's forms work too. See `Generation.tool_calls`.
    tools: Sequence[Mapping[str, Any]] | Tools | None = None
    #: `auto`, `none`, `required`, or the name of the tool that must be called.
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    #: End the model's reasoning after so many tokens, and let it answer.
    reasoning_budget: int | None = None
    #: The same, but only if the chat template cannot tell the model of a `reasoning_effort`.
    effort_budget: int | None = None
    #: Fill in the text between the prompt and this.
    suffix: str | None = None
    #: With `suffix`, the names and texts of other files that the model is shown.
    files: Sequence[tuple[str, str]] = ()

    #: Stop after this many tokens at the latest; None is no limit.
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    #: Stop at the first of these strings, which is left out of the text. Reasoning and tool calls
    #: are not stopped.
    stop: str | Sequence[str] | None = None
    #: Special tokens, by their spelling, that are to appear in the text. The others never do.
    keep_special: Sequence[str] = ()

    #: 0 always takes the likeliest token. That is the default, unless `top_k`, `top_p` or `min_p`
    #: is given; then it is 1.
    temperature: float | None = None
    #: Sample from this many likeliest tokens; 0 is all.
    top_k: int | None = None
    #: Sample from the likeliest tokens that add up to this probability.
    top_p: float | None = None
    #: Sample from the tokens that are at least this share as likely as the likeliest.
    min_p: float | None = None
    #: Above 1, makes the tokens of the prompt and the answer less likely, as in `transformers`.
    repetition_penalty: float | None = None
    #: Taken from the logit of a token in the answer: once, and once for each time that it is there.
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    #: By token id, what is added to its logit. Minus infinity forbids it.
    logit_bias: Mapping[int, float] | None = None
    #: Makes sampling repeatable. A random one by default.
    seed: int | None = None
    #: Sampling options that are None, and so not given, take those of `Model.sampling_defaults`.
    model_defaults: bool = False
    #: With that, a model that recommends nothing samples as it would in Ollama, and not from all
    #: tokens at a temperature of 1.
    ollama_defaults: bool = False

    #: Give each token's log probability, with so many alternatives; see `Generation.logprobs`.
    logprobs: int | None = None
    #: The same for the prompt's tokens, and for the end token. None of the prompt is then reused.
    score_prompt: bool = False

    #: The answer is JSON that fits this JSON schema,
    schema: Mapping[str, Any] | None = None
    #: or matches this regular expression,
    regex: str | None = None
    #: or is one of these strings,
    choices: Sequence[str] | None = None
    #: or follows this grammar, in llguidance's Lark or in GBNF.
    grammar: str | None = None
    #: With one of these four, a model may still reason first. With tools it always may.
    think_first: bool = False

    #: One of the names that `load` was given in `adapters`.
    adapter: str | None = None
    #: Share computed prefixes only with the requests that have this same scope, and only in whole
    #: pages. Then neither the time nor `reused_prefix_len` tells of another's prompt.
    cache_scope: str | None = None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Options":
        unset = (name for name in defaults if getattr(self, name) is None)
        return replace(self, **{name: defaults[name] for name in unset})


def read_sampling_defaults(model: Path) -> dict[str, Any]:
    """From generation_config.json, or from what a GGUF file has kept of it. They are empty if
    it is silent."""
    config: dict[str, Any]
    if model.is_file():
        metadata = gguf.read_keys(model)
        config = {k: metadata.get(f"general.sampling.{key}") for k, key in _RECOMMENDED.items()}
    else:
        config = read_optional_json(model / "generation_config.json")
    found = {name: config[name] for name in _RECOMMENDED if config.get(name) is not None}
    for name, value in found.items():
        if type(value) not in (int, float):
            raise _core.FormatError(f"{model}: the default {name} is {value!r:.60}, not a number")
    if "top_k" in found:
        found["top_k"] = max(int(found["top_k"]), 0)  # Some write -1 for all.
    greedy = {"temperature": 0.0} if config.get("do_sample") is False else {}
    is_silent = not found and config.get("do_sample") is None
    return {} if is_silent else {"temperature": 1.0} | found | greedy
