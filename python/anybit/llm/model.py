"""A language model that takes and gives text."""

import math
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from anybit import _core, hub
from anybit._core import InvalidArgument, PrefixCache, Session
from anybit.choices import Precision, Quant
from anybit.hub import gguf_files
from anybit.hub.removal import Hold
from anybit.hub.repository import ADAPTER_CONFIG
from anybit.llm.engine import Engine, EngineGeneration
from anybit.llm.generation import Generation, SessionGeneration
from anybit.llm.loaded import LoadedModel, Origin, brings_tokenizer
from anybit.llm.options import DEFAULT_MAX_TOKENS, Options, whole
from anybit.llm.request import Prompt, prepare
from anybit.llm.speech import Transcriber, expect_speech_model, run_together
from anybit.media.sound import Audio
from anybit.media.transcript import Transcript
from anybit.system.files import Snapshot, expand, read_optional_json
from anybit.system.progress import progress_bar
from anybit.text.sentence_settings import MODULES

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DEFAULT_WINDOW = 1024


@dataclass(frozen=True)
class Perplexity:
    """What `Model.perplexity` gives."""

    perplexity: float
    #: How many tokens were predicted: all but the first.
    tokens: int
    #: With `against`: the mean Kullback-Leibler divergence from that model's predictions, and how
    #: often both have the same likeliest token.
    kl: float | None = None
    top1: float | None = None


class _Cancelled(Exception):
    pass


class Model(LoadedModel):
    """A loaded checkpoint; see `load`. Several threads may use it at once."""

    def session(self, adapter: str | None = None) -> Session:
        """An empty sequence, for working on token ids and logits, with an adapter by its name."""
        self._check_adapter(adapter)
        return Session(self._core, adapter or "")

    def resume(self, file: str | os.PathLike[str]) -> Session:
        """A session that `Session.save` wrote, with the same weights and an adapter that this has.

        If anything else differs, such as the precision or the CPU, its tokens are computed again.
        """
        return _core.resume_session(self._core, expand(file))

    def set_adapter(self, adapter: str | os.PathLike[str] | None) -> None:
        """Answer with this adapter from now on, or with none, also in engines that are running.

        Answers that have begun and sessions that exist keep the one before. The weights stay as
        they are quantized, and in memory once.
        """
        lora = None if adapter is None else hub.resolve_adapter(adapter)
        with self._files.reading(but=self.adapter):
            files = Snapshot(self.folder, *filter(None, [lora, self._mmproj]))
            options = self._options_with(lora)
            core = _core.load_model(self.folder, options, self._origin.backend, None)
        if brings_tokenizer(self.adapter) or brings_tokenizer(lora):
            vars(self).pop("tokenizer", None)
        vars(self).pop("_processor", None)
        vars(self).pop("_searcher", None)
        self._hold = Hold(self.folder, *filter(None, [lora]))
        self._core, self._files, self.adapter = core, files, lora
        self.vocab_size = core.vocab_size

    def generate(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        parse_special: bool = False,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        session: Session | None = None,
        progress: bool = False,
        speculate: bool | None = None,
        draft: "Model | None" = None,
        cancel: threading.Event | None = None,
        **more: Any,
    ) -> Generation:
        """Compute the prompt, and return an iterator that streams the text after it.

        `Options` explains the arguments up to `seed`, and has more: `stop`, `schema`, `logprobs`...

        Args:
            prompt: Text, messages such as `{"role": "user", "content": "Hi"}`, or token ids. Text
                becomes a user's message if the model has a chat template.
            session: Generate in this session and with its adapter. What it holds is reused.
            progress: Show a bar on a terminal while a long prompt is computed.
            speculate: Guess that text repeats, or let the model's drafting head guess, and check
                several tokens in one pass. It changes only the speed. By default it is on unless
                there is a `session`, which it would move ahead of the text that has been read.
            draft: A smaller model with the same tokenizer, which guesses too.
            cancel: Once this is set, the generation ends, also while the prompt is computed.
        """
        if session is not None and not (isinstance(session, Session) and self._core.owns(session)):
            raise InvalidArgument("the session belongs to another model")
        if session and more.get("adapter") not in (None, session.adapter):
            raise InvalidArgument(
                "the session has another adapter; make one with `session(adapter)`"
            )
        if session:
            more["adapter"] = session.adapter
        options = Options(
            system=system,
            raw=raw,
            template=template,
            template_args=template_args,
            continue_final_message=continue_final_message,
            parse_special=parse_special,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            **more,
        )
        ngrams = session is None if speculate is None else bool(speculate)
        if options.score_prompt or options.cache_scope is not None:
            if session or cancel:
                raise InvalidArgument(
                    "score_prompt and cache_scope run in an engine of their own, which takes no "
                    "session or cancel; call `close` to stop it"
                )
            return Engine(self, speculate=ngrams, draft=draft).submit(prompt, **vars(options))
        (request,) = prepare(self, prompt, options, self.context_length)
        guesser = self._draft(draft)
        with progress_bar("reading the prompt", enabled=progress, delay=0.5) as report:

            def check(done: int, total: int) -> None:
                if cancel and cancel.is_set():
                    raise _Cancelled
                if report:
                    report(done, total)

            try:
                core = _core.Generation(
                    session or self.session(options.adapter),
                    request.core,
                    check,
                    self.cache,
                    ngrams,
                    guesser,
                )
            except _Cancelled:
                core = None
        return SessionGeneration(request, core, cancel)

    @cached_property
    def _engines(self) -> "weakref.WeakSet[Engine]":
        return weakref.WeakSet()

    def _engine(self) -> Engine:
        """One for all callers, which lives for as long as it has work."""
        engine = next(iter(self._engines), None) or Engine(self)
        self._engines.add(engine)
        return engine

    def generate_many(
        self, prompts: Sequence[Prompt], *, n: int = 1, **options: Any
    ) -> Sequence[Generation]:
        """Finished answers, `n` to each prompt, in order. `Options` has the options.

        They are computed together, and each is what `generate` would give. The seeds of one
        prompt's answers count up from `seed`.
        """
        generations = self._engine().submit_many(prompts, n=n, **options)
        try:
            for generation in generations:
                generation.finish()
        finally:
            for generation in generations:
                generation.close()
        return generations

    def generate_async(self, prompt: Prompt, **options: Any) -> EngineGeneration:
        """Start an answer for `async for` or `finish_async`. Those that overlap are computed
        together. `Options` has the options."""
        return self._engine().submit(prompt, **options)

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
        progress: bool = False,
    ) -> "NDArray[np.float32]":
        """A row for each text, or one vector for a string, as sentence-transformers gives them.

        A vector does not depend on the other texts.

        Args:
            texts: What to embed.
            prompt: Goes before each text.
            prompt_name: One of the prompts that the model brings, such as `query`.
            dimensions: Keep only the first so many elements, before normalizing.
            normalize: Scale each vector to length 1. By default the model's files decide.
            truncate: Cut a text that is past the model's limit. Otherwise it is refused.
            progress: Show a bar on a terminal.
        """
        with progress_bar("embedding", enabled=progress, delay=0.5) as report:
            found = self._searcher.embed(
                [texts] if isinstance(texts, str) else texts,
                prompt=prompt,
                prompt_name=prompt_name,
                dimensions=dimensions,
                normalize=normalize,
                truncate=truncate,
                report=report,
            )
        return found.values[0, :] if isinstance(texts, str) else found.values

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        prompt: str | None = None,
        truncate: bool = False,
        progress: bool = False,
    ) -> "NDArray[np.float32]":
        """A score for each document, in their order. The higher, the better it answers the query.

        `prompt` goes before the query; for Qwen3's reranker it is the instruction. With `truncate`,
        what is past the model's limit is cut; otherwise it is refused.
        """
        with progress_bar("reranking", enabled=progress, delay=0.5) as report:
            found = self._searcher.rerank(
                query, documents, prompt=prompt, truncate=truncate, report=report
            )
        return found.values

    @overload
    def transcribe(self, audio: Audio, **options: Any) -> Transcript: ...
    @overload
    def transcribe(self, audio: list[Audio], **options: Any) -> list[Transcript]: ...

    def transcribe(
        self, audio: "Audio | list[Audio]", *, progress: bool = False, **options: Any
    ) -> Transcript | list[Transcript]:
        """The words of a recording, with Whisper. Those of a list are computed together.

        Args:
            audio: The path or the bytes of a sound or video file, or an array of samples at 16 kHz.
            progress: Show a bar on a terminal.
            options: `language`, a code such as "de", which is otherwise detected; `translate=True`
                for English text; a `prompt` with names and spellings to expect; `temperature`.
        """
        expect_speech_model(self)
        engine = self._engine()
        sources = audio if isinstance(audio, list) else [audio]
        names = [f"recording {i}" for i in range(len(audio))] if isinstance(audio, list) else [None]
        all_of_them = [
            Transcriber(engine, source, name=name, **options)
            for source, name in zip(sources, names, strict=True)
        ]
        with progress_bar("transcribing", enabled=progress, delay=0.5) as report:
            for _ in run_together(all_of_them, report):
                pass
        done = [one.transcript for one in all_of_them]
        return done if isinstance(audio, list) else done[0]

    def perplexity(
        self,
        text: str,
        *,
        window: int | None = None,
        against: "Model | None" = None,
        progress: bool = False,
    ) -> Perplexity:
        """exp of the mean negative log probability of each token but the first.

        The text is read in windows of `window` tokens (by default 1,024, or the context length if
        that is less). Each starts afresh from the last token of the one before. `against` is a
        model with the same vocabulary, such as the one that this was quantized from.
        """
        if not isinstance(against, Model | None):
            raise InvalidArgument(f"against is {against!r:.60}, but must be a model from `load`")
        context = min(self.context_length, (against or self).context_length)
        if window is None:
            window = min(DEFAULT_WINDOW, context)
        if not 2 <= whole("window", window, 63) <= context:
            raise InvalidArgument(
                f"window is {window}, but must be from 2 to the context length, {context}"
            )
        tokens = self.tokenizer.encode(text)
        if len(tokens) < 2:
            raise InvalidArgument(
                f"perplexity needs 2 tokens or more, but the text has {len(tokens)}"
            )
        if against and against.vocab_size != self.vocab_size:
            raise InvalidArgument(
                f"the vocabularies differ: {self.vocab_size} and {against.vocab_size} tokens"
            )
        plain = {"add_special_tokens": False}
        if against and against.tokenizer.encode(text, **plain) != self.tokenizer.encode(
            text, **plain
        ):
            raise InvalidArgument(
                "the models' vocabularies differ: they cut the text into other tokens"
            )
        session, divergence = self.session(), _core.Divergence()
        scores: list[float] = []
        with progress_bar("scoring", enabled=progress) as report:

            def report_window(done: int, _: int) -> None:
                if report:
                    report(len(scores) + done, len(tokens))

            for first in range(0, len(tokens) - 1, window - 1):
                part = tokens[first : first + window]
                if against:
                    scores += divergence.score(against._core, self._core, part, report_window)
                else:
                    session.rewind(0)
                    scores += session.score(part, report_window)
        mean = -math.fsum(scores) / len(scores)
        if not mean < 700:
            raise _core.Error(f"the model gave a mean loss of {mean}; its weights are damaged")
        compared = (divergence.kl, divergence.top1) if against else ()
        return Perplexity(math.exp(mean), len(scores), *compared)


def quant_for(folder: Path, quant: Quant | None) -> Quant | None:
    """By its config alone, Qwen3's reranker would be taken for a model that generates."""
    return "none" if quant in (None, "auto") and (folder / MODULES).exists() else quant


def load(
    model: str | os.PathLike[str],
    *,
    quant: Quant | None = None,
    double_quant: bool = False,
    precision: Precision | None = None,
    kv_bits: int | None = None,
    long_context: bool = False,
    batch_tokens: int | None = None,
    backend: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    draft_head: str | os.PathLike[str] | bool | None = True,
    mmproj: str | os.PathLike[str] | None = None,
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
            Any name that `anybit list` shows works too.
        quant: What the linear layers are quantized to: `int8`, `int5`, `nf4`, `fp4` or `none`.
            The default, `auto`, is `int8` under 3 billion weights and else `int5`; `nf4` with an
            adapter; and `none` for embedders and encoders. A checkpoint that is already
            quantized runs as it is stored.
        double_quant: For 4 bits, round the scales to 8 bits, as `bnb_4bit_use_double_quant` does.
            Set it for an adapter that was trained so.
        precision: `exact`, `fast` or `fastest`. The default is `fast`, or `fastest` for GGUF.
        kv_bits: 8 keeps keys and values in bytes, for half the memory of a long context.
        long_context: For a model that has other rotations for long texts, as Phi-3 has: use those,
            and its whole context.
        batch_tokens: The most tokens that go through the model at once, from 128 to 16,384. The
            default is 256, and a GPU wants 2,048. It changes no result.
        backend: The backend to start from; those ranked below it are its fallback.
        adapter: A LoRA adapter: PEFT's folder, a GGUF file or a hub id. It runs unmerged.
        adapters: Several, by name, of which each request may choose one.
        draft_head: A head that was trained to guess this model's next tokens: an EAGLE-3 head, a
            Gemma 4 assistant or an MTP layer, named as `model` is. True takes the model's own, if
            it has one in its checkpoint or in a GGUF file beside it; False takes none. It
            changes only the speed.
        mmproj: For a GGUF file, the file with its tower for pictures. By default it is the one
            beside it. Its weights are loaded when the first picture comes.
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
    if not isinstance(adapters, Mapping | None):
        raise InvalidArgument(f"adapters is {adapters!r:.60}, but must be a dict of folders")
    named = {
        str(name): hub.resolve_adapter(path, update=update, progress=progress)
        for name, path in (adapters or {}).items()
    }
    own = None if revision or subfolder or update else hub.elsewhere(model)
    folder, lora = hub.resolve_with_adapter(
        own or model,
        adapter,
        revision=revision,
        subfolder=subfolder,
        update=update,
        progress=progress,
        quant=quant,
    )
    head = None
    if not isinstance(draft_head, bool | None):
        head = hub.resolve(draft_head, update=update, progress=progress)
    if mmproj is not None and not folder.is_file():
        raise InvalidArgument("mmproj is for a GGUF file; a folder has its tower within it")
    tower = expand(mmproj) if mmproj else (own and own.mmproj) or gguf_files.mmproj_beside(folder)
    files = Snapshot(folder, *filter(None, [lora, tower]), *named.values())
    quant = quant_for(folder, quant)
    options = partial(
        _core.ModelOptions,
        precision=precision,
        double_quant=bool(double_quant),
        kv_bits=kv_bits,
        adapters=named,
        long_context=bool(long_context),
        batch_tokens=batch_tokens,
        draft_head=head,
        own_draft_head=bool(draft_head),
        head_beside=gguf_files.head_beside(folder) if draft_head else None,
        mmproj=tower,
    )
    with progress_bar("loading", enabled=progress) as report:
        core = _core.load_model(folder, options(quant=quant, adapter=lora), backend, report)
    if mmproj and core.tower.fault:
        raise _core.FormatError(core.tower.fault)
    # No recording begins as another does, so its states would only push prompts out.
    prefixes = None if core.task == "transcription" else PrefixCache() if cache is True else cache
    preset = own.preset if own else None
    if lora and adapter is None and not own:  # The model is an adapter, which names its base.
        config = read_optional_json(lora / ADAPTER_CONFIG)
        model, revision, subfolder = config["base_model_name_or_path"], config.get("revision"), None
    names_base = isinstance(model, str) and not (subfolder or (own and own.adapter))
    is_id = names_base and not expand(model).exists() and (folder.is_dir() or ":" in str(model))
    name, revision = (model, revision) if is_id else (folder.absolute(), None)
    origin = Origin(str(name), revision, options, backend)
    return Model(core, folder, files, origin, prefixes or None, lora, named, preset, tower)
