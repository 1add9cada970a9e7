"""From what the user calls a model to a folder on this machine."""

import os
import re
import sys
from pathlib import Path

from anybit._core import FileError, Unsupported
from anybit.files import read_optional_json

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
)


def resolve(model: str | os.PathLike[str], *, progress: bool = False) -> Path:
    """A folder as it is, or a hub id from the Hugging Face cache, downloaded first if need be."""
    name = os.fspath(model)
    if not name:
        raise FileError("the model's name is empty")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises for an unknown user.
    if path.is_dir():
        return path
    if path.exists():
        raise FileError(f"{path} is a file; give the model's folder, the one with config.json")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name):
        raise FileError(f"model folder {path} does not exist")
    try:
        return _cached(name) or _download(name, progress=progress)
    except Unsupported:
        raise
    except Exception as error:  # The hub client raises its HTTP library's errors as they are.
        reason = _explain(error)
        raise FileError(f"model folder {name} does not exist, and {reason}") from error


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


def _cached(repo: str) -> Path | None:
    """The cached copy if it is whole. A cached model needs no network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = ["tokenizer.json", *_weight_files(folder)]
    return folder if all((folder / name).exists() for name in needed) else None


def _download(repo: str, *, progress: bool) -> Path:
    """File by file on this thread, so that Ctrl-C works. The weights come last, so that a copy
    that has them has everything."""
    from huggingface_hub import hf_hub_download, model_info

    listed = {sibling.rfilename for sibling in model_info(repo).siblings or []}
    if "config.json" not in listed or not listed & {_SINGLE, _INDEX}:
        raise Unsupported(f"{repo} has no config.json with safetensors weights, which anybit needs")
    if progress:
        print(f"downloading {repo}", file=sys.stderr)

    small = [name for name in _SMALL_FILES if name in listed]
    paths = [hf_hub_download(repo, name) for name in small + [_INDEX] * (_SINGLE not in listed)]
    folder = Path(paths[0]).parent
    for name in _weight_files(folder):
        if name in listed:  # Otherwise loading says what is wrong with the index.
            hf_hub_download(repo, name)
    return folder
