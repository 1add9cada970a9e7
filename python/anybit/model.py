"""A language model that takes and gives text."""

import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from anybit import _core, hub
from anybit._core import InvalidArgument, PrefixCache, Session
from anybit.chat_template import Message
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


def _check_range(name: str, value: int, bits: int) -> int:
    if not 0 <= value < 2**bits:
        raise InvalidArgument(f"{name} is {value}, but must be from 0 to 2^{bits} - 1")
    return value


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
        self, prompt: str | Sequence[Message], system: str | None, raw: bool
    ) -> tuple[list[int], TextStream]:
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise InvalidArgument("the prompt is empty")
        if raw and (system is not None or not isinstance(prompt, str)):
            raise InvalidArgument("a raw prompt is plain text, with no system prompt or messages")
        if isinstance(prompt, str):
            if system is None and (raw or not self.tokenizer.has_chat_template):
                tokens = self.tokenizer.encode(prompt)
                return tokens, TextStream(self.tokenizer, context=tokens)
            prompt = [{"role": "user", "content": prompt}]
        opening = [] if system is None else [{"role": "system", "content": system}]
        return self.tokenizer.encode_chat([*opening, *prompt]), TextStream(self.tokenizer)

    def generate(
        self,
        prompt: str | Sequence[Message],
        *,
        system: str | None = None,
        raw: bool = False,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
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
            max_tokens: Stop after this many tokens at the latest.
            temperature: 0 always takes the likeliest token. That is the default, unless `top_k`
                or `top_p` is given; then it is 1.
            top_k: Sample from this many likeliest tokens; 0 is all.
            top_p: Sample from the likeliest tokens that add up to this probability.
            seed: Makes sampling repeatable. A random one by default.
            session: Generate in this session, and reuse what it holds of the prompt.
            progress: Show a bar on a terminal while a long prompt is computed.
        """
        if session is not None and not self._core.owns(session):
            raise InvalidArgument("the session belongs to another model")
        tokens, stream = self._encode(prompt, system, raw)
        if temperature is None:
            temperature = 0.0 if top_k == 0 and top_p == 1 else 1.0
        if seed is None:
            seed = random.SystemRandom().getrandbits(32)
        with progress_bar("reading the prompt", enabled=progress, delay=0.5) as report:
            generation = _core.Generation(
                session or self.session(),
                tokens,
                _check_range("max_tokens", max_tokens, 63),
                temperature,
                _check_range("top_k", top_k, 63),
                top_p,
                _check_range("seed", seed, 64),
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
        if not 2 <= window <= self.context_length:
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
    quant: str = "nf4",
    precision: str = "fast",
    backend: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    cache: PrefixCache | bool = True,
    progress: bool = False,
) -> Model:
    """Load a Hugging Face checkpoint.

    Args:
        model: A folder, or a hub id, which is downloaded once.
        quant: What the linear layers are quantized to: `nf4`, `fp4`, `int8` or `none`. A
            checkpoint that is already quantized runs as it is stored.
        precision: `fast` or `exact`.
        backend: The backend to start from; those ranked below it are its fallback.
        adapter: A PEFT LoRA adapter's folder or hub id. It runs beside the weights, unmerged.
        cache: Where `generate` looks prompts up and stores them. True is a cache in memory.
        progress: Show progress on standard error.
    """
    if not isinstance(cache, PrefixCache | bool | None):
        raise InvalidArgument(f"cache is {cache!r}, but must be True, False or a PrefixCache")
    if backend is not None and not backend.isascii():
        raise InvalidArgument(
            f"backend is {backend!a}, but must be a tensor backend of `anybit info`"
        )
    folder = hub.resolve(model, progress=progress)
    lora = None if adapter is None else hub.resolve_adapter(adapter, progress=progress)
    prefixes = PrefixCache() if cache is True else cache or None
    with progress_bar("loading", enabled=progress) as report:
        return Model(
            _core.load_model(folder, quant, precision, backend, report, lora),
            folder,
            prefixes,
            lora,
        )
