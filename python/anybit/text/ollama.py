"""What Ollama's own GGUF files leave out, because its program or its manifest has it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anybit.system.files import parse_object

#: By architecture: its template in the folder `templates`, and the keys of which only Ollama's
#: files have any. A base model from llama.cpp's converter has no template either, and gets none.
_FAMILIES = {
    "gemma3": ("gemma3", "mm.tokens_per_image rope.local.freq_base rope.global.freq_base"),
    "gemma4": ("gemma4", "vision.block_count audio.block_count"),
    "qwen35": ("qwen3_5", "vision.block_count ssm.v_head_reordered rope.mrope_interleaved"),
    "qwen35moe": ("qwen3_5", "vision.block_count ssm.v_head_reordered rope.mrope_interleaved"),
    "gptoss": ("gpt_oss", "block_count"),
}
_LLAMA3_END = 128009
#: A Modelfile's parameters, by the names of `anybit.Options`.
_PARAMETERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "seed")},
    "repetition_penalty": "repeat_penalty",
}


@dataclass(frozen=True)
class Preset:
    """What a Modelfile adds to a model."""

    system: str = ""
    messages: Sequence[Any] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        """Defaults for `anybit.Options`. A seed of -1 is none."""
        given = {name: value for name, value in self.parameters.items() if value != -1}
        return {ours: given[theirs] for ours, theirs in _PARAMETERS.items() if theirs in given}

    @classmethod
    def of_layers(cls, texts: Mapping[str, str]) -> "Preset":
        given = parse_object(texts.get("params", "{}"), "the parameters")
        examples = parse_object(f'{{"": {texts.get("messages", "[]")}}}', "the messages")[""]
        return cls(texts.get("system", ""), tuple(examples or ()), given)

    def opened(self, messages: Sequence[Any]) -> list[Any]:
        """A conversation's own system prompt takes the place of the preset's."""
        first = messages[0] if messages and isinstance(messages[0], Mapping) else {}
        if first.get("role") in ("system", "developer"):
            return [first, *self.messages, *messages[1:]]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.messages, *messages]


def tokenizer_keys(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Corrections of those that follow `tokenizer.ggml.`."""
    pre = metadata.get("tokenizer.ggml.pre", "default")
    if metadata.get("general.architecture") == "gptoss":
        return {"pre": "gpt-4o"}
    if pre == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama":
        return {"model": "gemma4"}
    is_llama3 = metadata.get("tokenizer.ggml.tokens", [])[_LLAMA3_END:][:1] == ["<|eot_id|>"]
    return {"pre": "llama-bpe"} if pre == "default" and is_llama3 else {}


def missing_template(metadata: Mapping[str, Any]) -> str | None:
    architecture = str(metadata.get("general.architecture"))
    if architecture not in _FAMILIES or metadata.get("general.type") == "adapter":
        return None
    name, signs = _FAMILIES[architecture]
    is_ollamas = (
        any(f"{architecture}.{key}" in metadata for key in signs.split())
        or f"{architecture}.attention.layer_norm_rms_epsilon" not in metadata
        or (architecture == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama")
    )
    file = Path(__file__).with_name("templates") / f"{name}.jinja"
    return file.read_text(encoding="utf-8") if is_ollamas else None
