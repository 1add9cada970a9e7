"""From what the user calls a model to a folder or a GGUF file on this machine."""

import os
import re
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal

from anybit._core import Error, FileError, FormatError, InvalidArgument, Unsupported
from anybit.hub import catalog, gguf_files
from anybit.hub.catalog import Listed
from anybit.hub.repository import ADAPTER_CONFIG, Repository, is_adapter
from anybit.hub.transfer import Report
from anybit.system.files import expand, read_optional_json
from anybit.system.terminal import tell

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# Ollama puts the host first.
_HUB_FILE = re.compile(r"(?:hf\.co/)?(\w[\w.-]*/\w[\w.-]*):(.+)", re.ASCII)

Name = str | os.PathLike[str]


def _local(path: Path, choice: str | None, kind: str, *, progress: bool) -> Path:
    if (
        kind == "adapter"
        and path.is_file()
        and path.suffix.lower() in (".safetensors", ".json", ".bin")
    ):
        raise FileError(
            f"{path} is a file; give the adapter's folder, the one with {ADAPTER_CONFIG}"
        )
    sizes = gguf_files.sizes_in(path)
    if not choice and (path / "config.json").exists():  # Then only files that can be this model.
        has_weights = any(path.glob("*.safetensors")) or any(path.glob("*/*.safetensors"))
        sizes = {name: size for name, size in sizes.items() if "/" not in name and not has_weights}
    if not choice and (not sizes or (path / ADAPTER_CONFIG).exists()):
        return path
    first = gguf_files.choose(str(path), sizes, choice)[0]
    if progress and not choice and (why := gguf_files.explain_choice(sizes, first)):
        tell(why)
    return path / first


def elsewhere(model: Name) -> Listed | None:
    """One that is on this machine under a name that the hub's client would not find there."""
    if isinstance(model, Listed):
        return model
    if not isinstance(model, str) or not model or os.path.lexists(expand(model)):
        return None
    found = catalog.find(model)
    return found if found and (found.source != "hub" or "@" in found.name) else None


def pull(
    model: str, revision: str | None = None, *, progress: bool = False, report: Report | None = None
) -> Listed:
    """The newest version of what a hub id names. It is never taken for a path."""
    name, _, own = model.partition("@")
    revision = revision or own or None
    name, choice = found.groups() if (found := _HUB_FILE.fullmatch(name)) else (name, None)
    if not _HUB_ID.fullmatch(name := name.removeprefix("hf.co/")):
        raise InvalidArgument(
            f"{model!r:.80} is no id on the Hugging Face hub, which anybit pulls from; those "
            "look like owner/repo, or owner/repo:Q4_K_M for a GGUF file"
        )
    choice = None if choice == "latest" else choice
    repository = Repository(name, revision, PurePosixPath(), False, choice, progress, report)
    try:
        path = repository.download(None, None)
    except Error:
        raise
    except Exception as error:
        raise FileError(f"cannot pull {model}: {_explain(error)}") from error
    known = (one for one in catalog.scan() if one.path == path)
    return next(known, None) or catalog.listed(model, path, "hub")


def resolve(
    model: Name,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    update: bool = False,
    progress: bool = False,
    kind: Literal["model", "adapter"] = "model",
    quant: str | None = None,
    outline_in: Path | None = None,
) -> Path:
    """A folder or a GGUF file as it is, or a hub id from the Hugging Face cache.

    That is downloaded first if need be. A model may turn out to be an adapter. `quant` is what
    it will be loaded as. With `outline_in`, an empty folder, only a model's outline is fetched.
    """
    if not isinstance(model, str | os.PathLike):
        raise InvalidArgument(f"{kind} is {model!r:.60}, but must be a folder or a hub id")
    if not (name := os.fspath(model)):
        raise FileError(f"the {kind}'s name is empty")
    inner = PurePosixPath(subfolder or "")
    if inner.is_absolute() or ".." in inner.parts:
        raise InvalidArgument(f"subfolder is {subfolder}, but must lie within the {kind}")
    if kind == "model" and not (revision or subfolder or update) and (own := elsewhere(model)):
        if own.snapshot and own.path.is_dir():  # Another program may have left files out.
            repo = own.name.partition("@")[0]
            Repository(repo, own.snapshot.name, PurePosixPath(), False).cached()
        return own.path
    choice = None
    if not os.path.lexists(expand(name)):
        where, _, word = name.rpartition(":")
        if word and where and expand(where).is_dir():
            name, choice = where, word
        elif found := _HUB_FILE.fullmatch(name):
            name, choice = found.groups()
    path = expand(name)
    if path.exists():
        if revision is not None:
            raise InvalidArgument(f"{path} is on this machine, and only a hub id has revisions")
        return _local(path / inner, choice, kind, progress=progress)
    is_file = name.lower().endswith(".gguf")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name) or (is_file and not choice):
        what = "file" if is_file else "folder"
        raise FileError(f"{kind} {what} {expand(model)} does not exist")
    repository = Repository(name, revision, inner, kind == "adapter", choice, progress)
    try:
        return (not update and repository.cached()) or repository.download(quant, outline_in)
    except Error:
        raise
    except Exception as error:  # The hub client raises its HTTP library's errors as they are.
        if not update and (only := repository.cached_gguf(offline=True)):
            return only
        why = "; ".join(filter(None, [_explain(error), catalog.suggestion(model)]))
        raise FileError(f"{kind} folder {model} does not exist, and {why}") from error


def resolve_adapter(adapter: Name, *, update: bool = False, progress: bool = False) -> Path:
    """The same for an adapter."""
    return resolve(adapter, update=update, progress=progress, kind="adapter")


def resolve_with_adapter(
    model: Name,
    adapter: Name | None,
    *,
    revision: str | None,
    subfolder: str | None,
    update: bool,
    progress: bool,
    quant: str | None = None,
    outline_in: Path | None = None,
) -> tuple[Path, Path | None]:
    """The base model and the adapter. If `model` is an adapter, its config names the base."""
    own = None if revision or subfolder or update else elsewhere(model)
    if own and own.adapter and adapter:
        raise InvalidArgument(f"{own.name} has an adapter already, and runs with only one")
    model, adapter = own or model, adapter if own is None else own.adapter or adapter
    # An adapter is small, and may be refused.
    lora = None if adapter is None else resolve_adapter(adapter, update=update, progress=progress)
    find = partial(resolve, update=update, progress=progress, outline_in=outline_in)
    under_adapter = "nf4" if quant in (None, "auto") else quant
    folder = find(
        model, revision=revision, subfolder=subfolder, quant=under_adapter if lora else quant
    )
    model = own.name if own else model
    if not is_adapter(lambda name: (folder / name).exists()):
        return folder, lora
    if lora is not None:
        raise InvalidArgument(f"{model} is an adapter itself, and a model runs with only one")
    config = read_optional_json(folder / ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path")
    advice = "name the base as the model, and give this as the adapter"
    if not base or not isinstance(base, str):
        raise FormatError(f"{model} is an adapter whose config names no base model; {advice}")
    try:
        revision = None if expand(base).exists() else config.get("revision")
        return find(base, revision=revision, quant=under_adapter), folder
    except (FileError, Unsupported) as error:
        raise type(error)(f"{model} is an adapter for {base}: {error}; or {advice}") from error


def _explain(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the hub's model of that name is gated: accept its licence and run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub's model of that name has no such revision"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no model of that name that you may read"
    detail = str(error).strip().split("\n")[0] or type(error).__name__
    return f"downloading it from the hub failed: {detail}"
