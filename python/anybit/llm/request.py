"""From a prompt and its options to what the core runs."""

import numbers
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from anybit import _core
from anybit._core import InvalidArgument
from anybit.llm import constraints
from anybit.llm.loaded import LoadedModel
from anybit.llm.options import Options, whole
from anybit.text.chat_template import Message, TooLong
from anybit.text.stops import StopStrings
from anybit.text.tokenizer import TextStream, Tokenizer

#: Text, messages, or token ids.
Prompt = str | Sequence[Message] | Sequence[int]


class OverBudget(TooLong):
    """A text fits the model's context, but not an engine's memory budget."""


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    #: Whether the answer goes on with the prompt's text, and does not begin a message.
    continues: bool


def encode(tokenizer: Tokenizer, prompt: Prompt, options: Options, context_length: int) -> Encoded:
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        raise InvalidArgument(f"prompt is {prompt!r:.60}, but must be text or messages")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise InvalidArgument("the prompt is empty")
    ids = isinstance(prompt[0], numbers.Integral)
    shaped = options.template or options.template_args or options.continue_final_message
    plain = (ids or isinstance(prompt, str)) and options.system is None and not shaped
    if (options.raw or ids) and not plain:
        raise InvalidArgument(
            "a raw prompt is plain text, with no system prompt, messages or template"
        )
    if ids:
        return Encoded(list(cast(Sequence[int], prompt)), continues=True)
    if isinstance(prompt, str):
        if plain and (options.raw or not tokenizer.has_chat_template):
            return Encoded(tokenizer.encode(prompt, context_length=context_length), continues=True)
        prompt = [{"role": "user", "content": prompt}]
    opening = [] if options.system is None else [{"role": "system", "content": options.system}]
    tokens = tokenizer.encode_chat(
        [*opening, *cast(Sequence[Message], prompt)],
        template=options.template,
        template_args=options.template_args,
        continue_final_message=options.continue_final_message,
        parse_special=options.parse_special,
        context_length=context_length,
    )
    return Encoded(tokens, options.continue_final_message)


def _sampling(options: Options) -> dict[str, Any]:
    narrowed = options.top_k or options.min_p or options.top_p not in (None, 1)
    unchanged = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    return {name: getattr(options, name) for name in (*unchanged, "logit_bias")} | {
        "temperature": float(bool(narrowed))
        if options.temperature is None
        else options.temperature,
        "top_k": whole("top_k", options.top_k or 0, 63),
    }


@dataclass(frozen=True)
class Request:
    """For one answer, since its parts keep track of that."""

    core: _core.Request
    options: Options
    prompt: list[int]
    seed: int
    stream: TextStream
    stops: StopStrings
    #: The end tokens that the core is not told of, so that it gives them out with their scores.
    scored_ends: Sequence[int]


def prepare(
    model: LoadedModel, prompt: Prompt, options: Options, context_length: int, n: int = 1
) -> list[Request]:
    """`n` requests that differ in their seeds, which count up."""
    tokenizer = model.tokenizer_for(options.adapter)
    if options.model_defaults:
        options = options.with_defaults(model.sampling_defaults)
    encoded = encode(tokenizer, prompt, options, model.context_length)
    tokens = encoded.tokens
    size = f"the prompt has {len(tokens)} tokens"
    if len(tokens) > model.context_length:
        raise TooLong(f"{size}, but the model's context length is {model.context_length}")
    if len(tokens) > context_length:
        raise OverBudget(
            f"{size}, but the memory budget limits the context length to {context_length}"
        )
    ends = list(dict.fromkeys(model._core.end_tokens + tokenizer.end_tokens))
    most = context_length if options.max_tokens is None else options.max_tokens
    seed = random.SystemRandom().getrandbits(32) if options.seed is None else options.seed
    settings = _sampling(options) | {
        "max_tokens": whole("max_tokens", most, 63),
        "end_tokens": [] if options.score_prompt else ends,
        "logprobs": options.logprobs or 0 if options.score_prompt else options.logprobs,
        "score_prompt": bool(options.score_prompt),
        "adapter": options.adapter,
        "cache_scope": options.cache_scope,
    }
    new_filter = constraints.compile_filter(tokenizer, options, tokens, model.vocab_size, ends)

    def request(seed: int) -> Request:
        core = _core.Request(tokens, seed=seed, filter=new_filter and new_filter(), **settings)
        # The core refuses a bad token id, but only after the stream has looked at it.
        known = all(0 <= token < model.vocab_size for token in tokens[-8:])
        context = tokens if encoded.continues and known else ()
        stream = TextStream(tokenizer, context, options.keep_special)
        scored_ends = ends if options.score_prompt else ()
        return Request(core, options, tokens, seed, stream, StopStrings(options.stop), scored_ends)

    return [request((whole("seed", seed, 64) + i) % 2**64) for i in range(n)]
