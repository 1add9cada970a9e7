"""From a prompt and its options to what the core runs."""

import numbers
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, cast

from anybit import _core
from anybit._core import InvalidArgument
from anybit.llm import constraints
from anybit.llm.guide import Form, Guide
from anybit.llm.loaded import LoadedModel
from anybit.llm.options import Options, whole
from anybit.llm.pictures import Gallery, with_images
from anybit.media import Medium
from anybit.text import infill
from anybit.text.chat_template import Message, TooLong, as_plain_data
from anybit.text.dialect.reasoning import find_thinking
from anybit.text.dialect.tools import Tools, as_json, tools_of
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
    form: Form
    media: Sequence[Medium] = ()
    #: As in anybit/llm/request.hpp.
    first_timestamp: int | None = None


def _chat_form(tokenizer: Tokenizer, tokens: list[int], options: Options, tools: Tools) -> Form:
    """The prompt's end shows whether the chat template has begun or ended the reasoning."""
    thinking = find_thinking(tokenizer.is_added)
    tail = tokenizer.decode(tokens[-12:], keep_special=True).rstrip()
    is_free = options.think_first or bool(tools.offered) or not constraints.kind_of(options)
    is_reasoning = is_free and tail.endswith(thinking.opening)
    may_reason = is_free and not tail.endswith(thinking.end) and not options.continue_final_message
    syntax = (
        tokenizer.chat_template(options.template, has_tools=True).syntax if tools.offered else None
    )
    is_object = isinstance(options.schema, Mapping) and options.schema.get("type") == "object"
    has_choice = bool(tools.callable) and not tools.required and not thinking.between
    preamble = is_object and has_choice and not options.continue_final_message
    return Form(tokenizer, thinking, syntax, tools, is_reasoning, may_reason, preamble)


def _encode_chat(
    model: LoadedModel, prompt: Sequence[Any], options: Options, context_length: int
) -> Encoded:
    tokenizer = model.tokenizer_for(options.adapter)
    gallery = Gallery(model, context_length, open_paths=options.open_paths)
    prompt = gallery.take(with_images(prompt, options.images) if options.images else prompt)
    tools = tools_of(options.tools, options.tool_choice, bool(options.parallel_tool_calls))
    messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    messages = tokenizer.preset.opened([*messages, *prompt])
    if isinstance(options.schema, Mapping) and tools.callable and not tools.required:
        # Or the model could not tell how to answer, and would go on calling.
        schema = as_json(as_plain_data(options.schema))
        told = f"Give your final answer, and only that, as JSON in this format: {schema}"
        roles = (isinstance(one, Mapping) and one.get("role") for one in messages)
        place = len(list(takewhile(lambda role: role in ("system", "developer"), roles)))
        messages.insert(place, {"role": "system", "content": told})
    tokens = tokenizer.encode_chat(
        messages,
        tools=tools,
        template=options.template,
        template_args=options.template_args,
        continue_final_message=options.continue_final_message,
        parse_special=options.parse_special,
        context_length=context_length,
        pictures=gallery.pictures,
    )
    form = _chat_form(tokenizer, tokens, options, tools)
    return Encoded(tokens, options.continue_final_message, form, gallery.media)


def encode(model: LoadedModel, prompt: Prompt, options: Options, context_length: int) -> Encoded:
    if model.task == "transcription":
        raise InvalidArgument(
            "the model turns speech into text, and takes no prompt; use transcribe"
        )
    tokenizer = model.tokenizer_for(options.adapter)
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        raise InvalidArgument(f"prompt is {prompt!r:.60}, but must be text or messages")
    fills = options.suffix is not None
    if not (fills or options.images) and (
        not prompt or (isinstance(prompt, str) and prompt.isspace())
    ):
        raise InvalidArgument("the prompt is empty")
    ids = bool(prompt) and isinstance(prompt[0], numbers.Integral)
    shaped = options.template or options.template_args or options.continue_final_message
    plain = (ids or isinstance(prompt, str)) and options.system is None
    plain = plain and not shaped and not options.tools and not options.images
    if (options.raw or ids or fills) and not plain:
        raise InvalidArgument(
            "a raw prompt is plain text, with no system prompt, messages, tools, images or template"
        )
    if options.suffix is not None:
        tokens = tokenizer.encode_infill(
            cast(str, prompt), options.suffix, options.files, context_length=context_length
        )
    elif ids:
        tokens = list(cast(Sequence[int], prompt))
    elif plain and (options.raw or not tokenizer.has_chat_template):
        tokens = tokenizer.encode(cast(str, prompt), context_length=context_length)
    else:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return _encode_chat(model, messages, options, context_length)
    return Encoded(tokens, True, Form(tokenizer))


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
    form: Form
    stream: TextStream
    stops: StopStrings
    #: The end tokens that the core is not told of, so that it gives them out with their scores.
    scored_ends: Sequence[int]


def prepare(
    model: LoadedModel, prompt: Prompt | Encoded, options: Options, context_length: int, n: int = 1
) -> list[Request]:
    """`n` requests that differ in their seeds, which count up."""
    tokenizer = model.tokenizer_for(options.adapter)
    if options.model_defaults:
        options = options.with_defaults(model._defaults(as_ollama=options.ollama_defaults))
    encoded = (
        prompt
        if isinstance(prompt, Encoded)
        else encode(model, prompt, options, model.context_length)
    )
    tokens = encoded.tokens
    size = f"the prompt has {len(tokens)} tokens"
    if len(tokens) > model.context_length:
        raise TooLong(
            f"{size}, but the model's context length is {model.context_length}",
            len(tokens),
            model.context_length,
        )
    if len(tokens) > context_length:
        raise OverBudget(
            f"{size}, but the memory budget limits the context length to {context_length}",
            len(tokens),
            context_length,
        )
    more_ends = map(tokenizer.token_id, () if options.suffix is None else infill.ENDS)
    ends = model._core.end_tokens + tokenizer.end_tokens + [t for t in more_ends if t is not None]
    ends = list(dict.fromkeys(ends))
    most = context_length if options.max_tokens is None else options.max_tokens
    seed = random.SystemRandom().getrandbits(32) if options.seed is None else options.seed
    settings = _sampling(options) | {
        "max_tokens": whole("max_tokens", most, 63),
        "end_tokens": [] if options.score_prompt else ends,
        "logprobs": options.logprobs or 0 if options.score_prompt else options.logprobs,
        "score_prompt": bool(options.score_prompt),
        "adapter": options.adapter,
        "cache_scope": options.cache_scope,
        "media": encoded.media,
        "first_timestamp": encoded.first_timestamp,
    }
    form = encoded.form
    guide = Guide(form, options, model.vocab_size, ends)

    def request(seed: int) -> Request:
        core = _core.Request(tokens, seed=seed, filter=guide.new_filter(), **settings)
        # The core refuses a bad token id, but only after the stream has looked at it.
        known = all(0 <= token < model.vocab_size for token in tokens[-8:])
        context = tokens if encoded.continues and known else ()
        stream = TextStream(tokenizer, context, [*options.keep_special, *form.markers])
        scored_ends = ends if options.score_prompt else ()
        stops = StopStrings(options.stop)
        return Request(core, options, tokens, seed, form, stream, stops, scored_ends)

    return [request((whole("seed", seed, 64) + i) % 2**64) for i in range(n)]
