"""From what the user calls a model to a folder on this machine."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from anybit._core import FileError, Unsupported
from anybit.chat_template import find_template
from anybit.files import expand, read_optional_json

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.jinja")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
    "LICENSE",
    "LICENSE.txt",
)


def resolve(model: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """A folder as it is, or a hub id from the Hugging Face cache, downloaded first if need be."""
    return _resolve(
        model,
        "model",
        "config.json",
        lambda repo: _cached(repo) or _download(repo, progress=progress),
    )


def resolve_adapter(adapter: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """The same for a PEFT adapter."""
    return _resolve(
        adapter, "adapter", _ADAPTER_FILES[0], lambda repo: _fetch_adapter(repo, progress=progress)
    )


def _resolve(
    given: str | os.PathLike[str], kind: str, config: str, fetch: Callable[[str], Path]
) -> Path:
    name = os.fspath(given)
    if not name:
        raise FileError(f"the {kind}'s name is empty")
    path = expand(name)
    if path.is_dir():
        return path
    if path.is_file() and path.suffix.lower() == ".gguf":
        raise Unsupported(f"{path} is GGUF; use the safetensors {kind} that it was made from")
    if path.exists():
        raise FileError(f"{path} is a file; give the {kind}'s folder, the one with {config}")
    if not isinstance(given, str) or not _HUB_ID.fullmatch(name):
        raise FileError(f"{kind} folder {path} does not exist")
    try:
        return fetch(name)
    except Unsupported:
        raise
    except Exception as error:  # The hub client raises its HTTP library's errors as they are.
        raise FileError(f"{kind} folder {name} does not exist, and {_explain(error)}") from error


def _explain(error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return "the hub's model of that name is gated: accept its licence and run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return "the hub has no model of that name that you may read"
    detail = str(error).strip().split("\n")[0] or type(error).__name__
    return f"downloading it from the hub failed: {detail}"


def _weight_files(folder: Path) -> list[str]:
    shards = read_optional_json(folder / _INDEX).get("weight_map")
    return sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else [_SINGLE]


def _listing(repo: str, revision: str | None = None) -> set[str]:
    from huggingface_hub import model_info

    return {
        file.rfilename for file in model_info(repo, revision=revision, timeout=20).siblings or []
    }


def _settle(repo: str, folder: Path, names: Sequence[str], listed: set[str]) -> None:
    """Fetch those of these optional files that exist, from the folder's own commit, and have the
    cache remember which do not. So a missing chat template, which would change every prompt, is
    known to be missing without the network."""
    from huggingface_hub import hf_hub_download

    absent = folder.parent.parent / ".no_exist" / folder.name  # As the hub's client keeps them.
    absent.mkdir(parents=True, exist_ok=True)
    for name in names:
        if name in listed:
            hf_hub_download(repo, name, revision=folder.name)
        else:
            (absent / name).touch()


def _cached(repo: str) -> Path | None:
    """The cached copy if it is whole. A cached model needs no network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if not all((folder / name).exists() for name in ["tokenizer.json", *_weight_files(folder)]):
        return None

    def unknown_files() -> list[str]:
        if find_template(folder) is not None and (folder / _TEMPLATE_FILES[0]).exists():
            return []
        return [name for name in _TEMPLATE_FILES if try_to_load_from_cache(repo, name) is None]

    if unknown_files():  # Another program may have cached the weights alone.
        with contextlib.suppress(Exception):
            _settle(repo, folder, _SMALL_FILES, _listing(repo, folder.name))
    if unknown := unknown_files():
        warnings.warn(
            f"the cached {repo} has no {' or '.join(unknown)}, and the hub does not answer; "
            "if the model has a chat template, it is missing",
            stacklevel=1,
        )
    return folder


def _explain_listing(files: set[str]) -> str:
    """For a repository that lacks a config or safetensors weights."""
    suffixes = {Path(name).suffix.lower() for name in files}
    if _ADAPTER_FILES[0] in files:
        return "is an adapter; name its base model, and give this as the adapter"
    if ".gguf" in suffixes:
        return "holds a GGUF model; use the safetensors checkpoint that it was made from"
    if files & {"quantize_config.json", "quant_config.json"}:
        return "holds a GPTQ or AWQ model; use the original model, which anybit quantizes itself"
    if suffixes & {".bin", ".pt", ".pth", ".ckpt"}:
        return (
            "holds only pickled weights, which can run code when read; load the model in "
            "transformers and call save_pretrained to get safetensors"
        )
    return "has no config.json with safetensors weights, which anybit needs"


def _fetch_adapter(repo: str, *, progress: bool) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    paths = [try_to_load_from_cache(repo, name) for name in _ADAPTER_FILES]
    if not all(isinstance(path, str) for path in paths):
        paths = [hf_hub_download(repo, _ADAPTER_FILES[0])]
        if progress:
            print(f"downloading {repo}", file=sys.stderr)
        folder = Path(str(paths[0])).parent
        own_text = [name for name in _SMALL_FILES if "token" in name or "chat" in name]
        _settle(repo, folder, own_text, _listing(repo, folder.name))
        hf_hub_download(repo, _ADAPTER_FILES[1], revision=folder.name)
    return Path(str(paths[0])).parent


def _download(repo: str, *, progress: bool) -> Path:
    """File by file on this thread, so that Ctrl-C works. The weights come last, so that a copy
    that has them has everything."""
    from huggingface_hub import hf_hub_download

    listed = _listing(repo)
    if "config.json" not in listed or not listed & {_SINGLE, _INDEX}:
        raise Unsupported(f"{repo} {_explain_listing(listed)}")
    if progress:
        print(f"downloading {repo}", file=sys.stderr)

    folder = Path(hf_hub_download(repo, "config.json")).parent
    _settle(repo, folder, [*_SMALL_FILES, *[_INDEX] * (_SINGLE not in listed)], listed)
    stored = read_optional_json(folder / "config.json").get("quantization_config")
    method = stored.get("quant_method", "bitsandbytes") if isinstance(stored, dict) else None
    # Refused before gigabytes are fetched.
    if method is not None and str(method).lower() != "bitsandbytes":
        raise Unsupported(
            f"{repo} is quantized with {method}; use the original, which anybit quantizes itself"
        )
    for name in _weight_files(folder):
        if name in listed:  # Otherwise loading says what is wrong with the index.
            hf_hub_download(repo, name, revision=folder.name)
    return folder
