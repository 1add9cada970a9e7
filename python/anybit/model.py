"""A language model that takes and gives text."""

import math
import numbers
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from anybit import _core, hub
from anybit._core import InvalidArgument, PrefixCache, Session
from anybit.chat_template import Message
from anybit.choices import Precision, Quant
from anybit.files import expand
from anybit.generation import Generation
from anybit.progress import progress_bar
from anybit.tokenizer import TextStream, Tokenizer

DEFAULT_MAX_TOKENS = 256
DEFAULT_WINDOW = 1024


@dataclass(frozen=True)
class Perplexity:
    """What `Model.perplexity` gives."""

    perplexity: float
    #: How many tokens were predicted: all but the first.
    tokens: int


def _whole(name: str, value: int, bits: int) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= value < 2**bits:
        raise InvalidArgument(
            f"{name} is {value!r:.60}, but must be a whole number from 0 to 2^{bits} - 1"
        )
    return int(value)


class Model:
    """A loaded checkpoint; see `load`. Several threads may use it at once."""

    def __init__(
        self,
        core: _core.Model,
        folder: Path,
        cache: PrefixCache | None = None,
        adapter: Path | None = None,
    ) -> None:
        self._core = core
        self.adapter = adapter
        self.cache = cache
        #: For GGUF, the file.
        self.folder = folder
        self.architecture = core.architecture
        self.quant = core.quant
        self.already_quantized = core.already_quantized
        self.precision = core.precision
        self.vocab_size = core.vocab_size
        self.context_length = core.context_length
        #: The weights of the linear layers that every token of a prompt goes through.
        self.weights_per_token = core.weights_per_token

    @property
    def runtime(self) -> str:
        """What the model runs on, such as `cpu (AVX2, 2 threads)`."""
        return " + ".join(self._core.runtimes)

    @property
    def placements(self) -> "list[_core.Placement]":
        """Which backend runs each kind of node, and why those that were asked first declined."""
        return self._core.placements

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Read on first use, so a folder without one still works on token ids."""
        return Tokenizer(self.folder, self.adapter)

    def session(self) -> Session:
        """An empty sequence, for working on token ids and logits."""
        return Session(self._core)

    def resume(self, file: str | os.PathLike[str]) -> Session:
        """A session that `Session.save` wrote, with the same weights and adapter.

        If anything else differs, such as the precision or the CPU, its tokens are computed again.
        """
        return _core.resume_session(self._core, expand(file))

    def _encode(
        self, prompt: str | Sequence[Message], system: str | None, raw: bool, **chat: Any
    ) -> tuple[list[int], TextStream]:
        """`chat` is the options of `Tokenizer.encode_chat`."""
        if not isinstance(prompt, Sequence):
            raise InvalidArgument(f"prompt is {prompt!r:.60}, but must be text or messages")
        if not prompt or (isinstance(prompt, str) and prompt.isspace()):
            raise InvalidArgument("the prompt is empty")
        shaped = any(value for name, value in chat.items() if name != "parse_special")
        plain = isinstance(prompt, str) and system is None and not shaped
        if raw and not plain:
            raise InvalidArgument(
                "a raw prompt is plain text, with no system prompt, messages or template"
            )
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            if plain and (raw or not tokenizer.has_chat_template):
                tokens = tokenizer.encode(prompt, context_length=self.context_length)
                return tokens, TextStream(tokenizer, context=tokens)
            prompt = [{"role": "user", "content": prompt}]
        opening = [] if system is None else [{"role": "system", "content": system}]
        tokens = tokenizer.encode_chat(
            [*opening, *prompt], context_length=self.context_length, **chat
        )
        return tokens, TextStream(tokenizer, tokens if chat["continue_final_message"] else ())

    def generate(
        self,
        prompt: str | Sequence[Message],
        *,
        system: str | None = None,
        raw: bool = False,
        template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        parse_special: bool = False,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_k: int | None = 0,
        top_p: float | None = 1.0,
        seed: int | None = None,
        session: Session | None = None,
        progress: bool = False,
    ) -> Generation:
        """Compute the prompt, and return an iterator that streams the text after it.

        Args:
            prompt: Text, or messages such as `{"role": "user", "content": "Hi"}`. Text becomes a
                user's message if the model has a chat template.
            system: A system prompt to put first.
            raw: Continue the text as it is, with no chat template.
            template: Which chat template, if the model has several. By default it is the one
                named `default`, or `tool_use` if there are tools.
            template_args: Variables for the template, such as `tools` or `enable_thinking`.
            continue_final_message: Go on with the last message, and do not start a new one.
            parse_special: Let a special token's spelling in a message, such as `<|im_end|>`,
                become that token. Otherwise it is text. In a raw prompt it always does.
            max_tokens: Stop after this many tokens at the latest; None is no limit.
            temperature: 0 always takes the likeliest token. That is the default, unless `top_k`
                or `top_p` is given; then it is 1.
            top_k: Sample from this many likeliest tokens; 0 or None is all.
            top_p: Sample from the likeliest tokens that add up to this probability; None is 1.
            seed: Makes sampling repeatable. A random one by default.
            session: Generate in this session, and reuse what it holds of the prompt.
            progress: Show a bar on a terminal while a long prompt is computed.
        """
        if session is not None and not (isinstance(session, Session) and self._core.owns(session)):
            raise InvalidArgument("the session belongs to another model")
        tokens, stream = self._encode(
            prompt,
            system,
            raw,
            template=template,
            template_args=template_args,
            continue_final_message=continue_final_message,
            parse_special=parse_special,
        )
        max_tokens = self.context_length if max_tokens is None else max_tokens
        top_k, top_p = top_k or 0, 1.0 if top_p is None else top_p
        if temperature is None:
            temperature = 0.0 if top_k == 0 and top_p == 1 else 1.0
        if seed is None:
            seed = random.SystemRandom().getrandbits(32)
        with progress_bar("reading the prompt", enabled=progress, delay=0.5) as report:
            generation = _core.Generation(
                session or self.session(),
                tokens,
                _whole("max_tokens", max_tokens, 63),
                temperature,
                _whole("top_k", top_k, 63),
                top_p,
                _whole("seed", seed, 64),
                self._core.end_tokens + self.tokenizer.end_tokens,
                report,
                self.cache,
            )
        return Generation(generation, stream, seed)

    def perplexity(
        self, text: str, *, window: int | None = None, progress: bool = False
    ) -> Perplexity:
        """exp of the mean negative log probability of each token but the first.

        The text is read in windows of `window` tokens (by default 1,024, or the context length if
        that is less). Each starts afresh from the last token of the one before.
        """
        if window is None:
            window = min(DEFAULT_WINDOW, self.context_length)
        if not 2 <= _whole("window", window, 63) <= self.context_length:
            raise InvalidArgument(
                f"window is {window}, but must be from 2 to the context length, "
                f"{self.context_length}"
            )
        tokens = self.tokenizer.encode(text)
        if len(tokens) < 2:
            raise InvalidArgument(
                f"perplexity needs 2 tokens or more, but the text has {len(tokens)}"
            )
        session = self.session()
        scores: list[float] = []
        with progress_bar("scoring", enabled=progress) as report:

            def report_window(done: int, _: int) -> None:
                if report:
                    report(len(scores) + done, len(tokens))

            for first in range(0, len(tokens) - 1, window - 1):
                session.rewind(0)
                scores += session.score(tokens[first : first + window], report_window)
        mean = -math.fsum(scores) / len(scores)
        if not mean < 700:
            raise _core.Error(f"the model gave a mean loss of {mean}; its weights are damaged")
        return Perplexity(math.exp(mean), len(scores))


def load(
    model: str | os.PathLike[str],
    *,
    quant: Quant = "nf4",
    double_quant: bool = False,
    precision: Precision | None = None,
    kv_bits: int | None = None,
    backend: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    update: bool = False,
    cache: PrefixCache | bool = True,
    progress: bool = False,
) -> Model:
    """Load a Hugging Face checkpoint, or a GGUF file.

    Args:
        model: A folder, a GGUF file, or a hub id, which is downloaded once. `owner/repo:Q4_K_M`
            is one GGUF file of several. An adapter runs on the base model that its config names.
        quant: What the linear layers are quantized to: `nf4`, `fp4`, `int8` or `none`. A
            checkpoint that is already quantized runs as it is stored.
        double_quant: For 4 bits, round the scales to 8 bits, as `bnb_4bit_use_double_quant` does.
            Set it for an adapter that was trained so.
        precision: `exact`, `fast` or `fastest`. The default is `fast`, or `fastest` for GGUF.
        kv_bits: 8 keeps keys and values in bytes, for half the memory of a long context.
        backend: The backend to start from; those ranked below it are its fallback.
        adapter: A PEFT LoRA adapter's folder or hub id. It runs beside the weights, unmerged.
        revision: A branch, tag or commit of `model` on the hub.
        subfolder: Where in `model` its files are.
        update: Ask the hub for a newer version than the one that was downloaded.
        cache: Where `generate` looks prompts up and stores them. True is a cache in memory.
        progress: Show progress on standard error.
    """
    if not isinstance(cache, PrefixCache | bool | None):
        raise InvalidArgument(f"cache is {cache!r}, but must be True, False or a PrefixCache")
    if isinstance(backend, str) and not backend.isascii():
        raise InvalidArgument(
            f"backend is {backend!a}, but must be a tensor backend of `anybit info`"
        )
    folder, lora = hub.resolve_with_adapter(
        model, adapter, revision=revision, subfolder=subfolder, update=update, progress=progress
    )
    prefixes = PrefixCache() if cache is True else cache or None
    options = _core.ModelOptions(quant, precision, lora, bool(double_quant), kv_bits)
    with progress_bar("loading", enabled=progress) as report:
        return Model(_core.load_model(folder, options, backend, report), folder, prefixes, lora)
