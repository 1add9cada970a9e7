"""A model's weights with what its files say: all that a request or an engine needs of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from anybit import _core
from anybit._core import InvalidArgument, PrefixCache, Unsupported
from anybit.hub.removal import Hold
from anybit.llm.options import OLLAMA_DEFAULTS, read_sampling_defaults
from anybit.llm.search import Searcher
from anybit.media.processor import Processor
from anybit.system.files import Snapshot
from anybit.text.ollama import Preset
from anybit.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Origin:
    """What it takes to load a model again."""

    #: What another machine could load it by, if it is from the hub; or else its path.
    name: str
    revision: str | None
    #: It takes `quant` and `adapter`.
    options: Callable[..., _core.ModelOptions]
    backend: str | None


def brings_tokenizer(adapter: Path | None) -> list[Path]:
    """An adapter's own files for the tokenizer and the chat template."""
    return [*adapter.glob("*token*.json"), *adapter.glob("*.jinja")] if adapter else []


class LoadedModel:
    """`Model` adds what can be done with it."""

    def __init__(
        self,
        core: _core.Model,
        folder: Path,
        files: Snapshot,
        origin: Origin,
        cache: PrefixCache | None = None,
        adapter: Path | None = None,
        adapters: Mapping[str, Path] | None = None,
        preset: Preset | None = None,
        mmproj: Path | None = None,
    ) -> None:
        self._preset = preset or Preset()
        self._hold = Hold(folder, *filter(None, [adapter]), *(adapters or {}).values())
        self._core = core
        self._files = files
        self._origin = origin
        self._tokenizers: dict[str, Tokenizer] = {}
        self.adapter = adapter
        #: The adapters that a request can ask for, by name.
        self.adapters = dict(adapters or {})
        self.cache = cache
        #: For GGUF, the file.
        self.folder = folder
        self.architecture = core.architecture
        #: `generation`, `embedding`, `classification` or `transcription`.
        self.task = core.task
        self.takes_pictures = bool(core.tower.patch)
        self._mmproj = mmproj
        self.quant = core.quant
        self.already_quantized = core.already_quantized
        self.precision = core.precision
        #: The kind of its drafting head, if it has one: `mtp`, `assistant` or `eagle3`.
        self.draft_head = core.draft_head or None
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

    def facts(self) -> dict[str, Any]:
        """What a command needs to know of it, in JSON's types."""
        facts: dict[str, Any] = {
            "quant": self.quant,
            "precision": self.precision,
            "runtime": self.runtime,
        }
        facts["takes_pictures"] = self.takes_pictures
        return facts | {"has_chat_template": self.tokenizer.has_chat_template}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Read on first use, so a folder without one still works on token ids."""
        with self._files.reading():
            return Tokenizer(self.folder, self.adapter, self._preset)

    def _options_with(self, adapter: Path | None) -> _core.ModelOptions:
        """Those that give the very weights that it has now."""
        quant = None if self.already_quantized else self.quant
        return self._origin.options(quant=quant, adapter=adapter)

    def _check_adapter(self, adapter: object) -> None:
        if adapter is not None and (not isinstance(adapter, str) or adapter not in self.adapters):
            raise InvalidArgument(f"the model was loaded with no adapter named {adapter!r:.60}")

    def tokenizer_for(self, adapter: str | None) -> Tokenizer:
        """An adapter may bring a chat template of its own."""
        self._check_adapter(adapter)
        if adapter is None:
            return self.tokenizer
        if adapter not in self._tokenizers:
            folder = self.adapters[adapter]
            own = brings_tokenizer(folder)
            with self._files.reading():
                tokenizer = Tokenizer(self.folder, folder, self._preset) if own else self.tokenizer
            self._tokenizers[adapter] = tokenizer
        return self._tokenizers[adapter]

    @cached_property
    def _recommended(self) -> dict[str, Any]:
        with self._files.reading():
            return read_sampling_defaults(self.folder)

    def _defaults(self, *, as_ollama: bool) -> dict[str, Any]:
        usual = OLLAMA_DEFAULTS if as_ollama else {"temperature": 1.0}
        return {**(self._recommended or usual), **self._preset.options}

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The options that generation_config.json recommends. If it is silent, they sample at a
        temperature of 1."""
        return self._defaults(as_ollama=False)

    @cached_property
    def _processor(self) -> Processor:
        if not self.takes_pictures:
            why = self._core.tower.fault
            if not why and self.folder.is_file():
                why = "if it is a model for pictures, pull it again, or give its file with --mmproj"
            raise Unsupported(
                "; ".join(filter(None, ["the model reads only text, and takes no pictures", why]))
            )
        with self._files.reading():
            return Processor(self._mmproj or self.folder, self._core.tower)

    @cached_property
    def _searcher(self) -> Searcher:
        with self._files.reading():
            return Searcher(self._core, self.folder, self.tokenizer)

    def _draft(self, draft: "LoadedModel | None") -> _core.Model | None:
        if draft is None:
            return None
        if not isinstance(draft, LoadedModel):
            raise InvalidArgument(
                f"draft is {draft!r:.60}, but must be a model from `load`; "
                "a drafting head goes to `load`, as draft_head"
            )
        sample = "The draft's 12 guesses:\n  né, 世界"
        ours, theirs = (m.tokenizer.encode(sample, add_special_tokens=False) for m in (self, draft))
        if ours != theirs:
            raise InvalidArgument("the draft model has another tokenizer than the model")
        return draft._core
