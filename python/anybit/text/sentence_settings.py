"""How a model's texts become vectors or scores, from sentence-transformers' files."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anybit._core import Error, FormatError, Unsupported
from anybit.system.files import read_optional_json, read_text
from anybit.text import gguf

MODULES = "modules.json"
FILES = (
    MODULES,
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
#: The layers after the pooling, in their order. The runtime takes the folders that are there.
DENSE_FOLDERS = ("2_Dense", "3_Dense", "4_Dense")
DENSE_FILES = [
    f"{at}/{name}" for at in DENSE_FOLDERS for name in ("config.json", "model.safetensors")
]

#: Older files have a flag for each way of pooling. The vectors are joined in this order.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_IN_GGUF = {1: "mean", 2: "cls", 3: "lasttoken"}
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore")


@dataclass(frozen=True)
class SentenceSettings:
    #: The most tokens of a text.
    limit: int
    pooling: str = "mean"
    normalize: bool = False
    pools_prompt: bool = True
    lowercase: bool = False
    dimensions: int | None = None
    #: What may be put before a text, by name.
    prompts: dict[str, str] = field(default_factory=dict)
    usual_prompt: str | None = None
    #: Otherwise a reranker's scores are its logits.
    sigmoid: bool = True


def _pooling(config: dict[str, Any], source: Path) -> str:
    flagged = [mode for flag, mode in _FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    if not isinstance(modes, str) and len(modes) > 1:
        raise Unsupported(f"{source} joins several poolings, and only one is supported")
    return modes if isinstance(modes, str) else str(modes[0])


def dense_files(folder: Path) -> list[str]:
    """Those that its list of modules calls for."""
    listed = read_text(folder / MODULES) if (folder / MODULES).exists() else ""
    return [name for name in DENSE_FILES if f'"{name.partition("/")[0]}"' in listed]


def _check_dense(folder: Path, listed: list[dict[str, Any]]) -> None:
    """They must follow the pooling at once, each in the folder of its number."""
    named = {
        i: module["path"] for i, module in enumerate(listed) if module["type"].endswith(".Dense")
    }
    present = [name for name in DENSE_FOLDERS if (folder / name / "config.json").exists()]
    if named != dict(enumerate(DENSE_FOLDERS[: len(named)], 2)):
        raise Unsupported(
            f"{folder / MODULES}: up to three Dense modules are supported, right after "
            f"the Pooling, in {', '.join(DENSE_FOLDERS)}"
        )
    if [*named.values()] != present:
        raise FormatError(
            f"{folder} has the Dense modules {present}, but {MODULES} names {[*named.values()]}"
        )


def _of_folder(folder: Path, context_length: int) -> SentenceSettings:
    listed = json.loads(read_text(folder / MODULES)) if (folder / MODULES).exists() else []
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    for name, path in modules.items():
        if name not in _MODULES or (name == "Pooling" and path != "1_Pooling"):
            raise Unsupported(
                f"{folder / MODULES} has the module {name!r:.60} in {path!r:.60}, but the "
                "supported ones are: Transformer, Pooling in 1_Pooling, Dense, Normalize, "
                "LogitScore"
            )
    _check_dense(folder, listed)
    pooling, transformer, general = (read_optional_json(folder / name) for name in FILES[1:])
    if "Pooling" in modules and not pooling:
        raise FormatError(f"{folder} has no {FILES[1]}, which {MODULES} names")
    config, tokenizer = (
        read_optional_json(folder / name) for name in ("config.json", "tokenizer_config.json")
    )
    limit = transformer.get("max_seq_length") or tokenizer.get("model_max_length")
    activation = (
        general.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise Unsupported(f"{folder}: the activation is {activation:.60}, not Sigmoid or Identity")
    prompts = {"query": "", "document": ""} | (general.get("prompts") or {})
    return SentenceSettings(
        limit=int(min(limit or context_length, context_length)),
        pooling=_pooling(pooling, folder / FILES[1]),
        normalize="Normalize" in modules,
        pools_prompt=bool(pooling.get("include_prompt", True)),
        lowercase=bool(transformer.get("do_lower_case")),
        dimensions=general.get("truncate_dim"),
        prompts={name: str(text or "") for name, text in prompts.items()},
        usual_prompt=general.get("default_prompt_name"),
        sigmoid=activation == "Sigmoid",
    )


def read_settings(path: Path, context_length: int) -> SentenceSettings:
    """A GGUF file says only how to pool. As in llama.cpp, its vectors are normalized."""
    if path.is_file():
        metadata = gguf.read_keys(path)
        kind = metadata.get(f"{metadata['general.architecture']}.pooling_type")
        pooling = _IN_GGUF.get(kind, "mean") if isinstance(kind, int) else "mean"
        return SentenceSettings(context_length, pooling, normalize=True, sigmoid=False)
    try:
        return _of_folder(path, context_length)
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        message = f"{path}: the files of sentence-transformers are not valid: {error!r:.200}"
        raise FormatError(message) from None
