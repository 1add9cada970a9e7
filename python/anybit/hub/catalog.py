"""The models on this machine: in the hub's cache, and in Ollama's and LM Studio's folders."""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from anybit._core import Error
from anybit.hub import gguf_files
from anybit.hub.repository import ADAPTER_CONFIG, cache_folder, is_adapter, needed_files
from anybit.hub.transfer import PART
from anybit.system.files import expand, read_optional_json, read_text
from anybit.text.ollama import Preset

Source = Literal["hub", "Ollama", "LM Studio", "given"]
#: Stands for a file or a folder that cannot be read, and that must not hide the others.
_UNREADABLE = (Error, OSError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class Listed:
    """A model or an adapter. `anybit.load` takes it as it takes a path."""

    name: str
    #: A folder, or the first GGUF file.
    path: Path
    source: Source
    files: tuple[Path, ...]
    size: int
    modified: float
    #: It changes when a file does, and is not that of their contents.
    digest: str
    #: One that is always applied.
    adapter: Path | None = None
    preset: Preset = field(default_factory=Preset, compare=False)
    #: In the hub's cache: its commit's folder, and the branch or tag that its name stands for.
    snapshot: Path | None = None
    ref: str | None = None
    #: Ollama's file with the tower. Others lie beside their models.
    mmproj: Path | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def is_same(self, other: "Listed") -> bool:
        """Whatever their names are. Ollama's models share weights, but not all their files."""
        ours, theirs = ((one.path.resolve(), one.digest, one.adapter) for one in (self, other))
        return ours == theirs

    @property
    def is_adapter(self) -> bool:
        return is_adapter(lambda name: (self.path / name).exists())

    @property
    def base(self) -> str:
        """The model that an adapter's config names."""
        return str(read_optional_json(self.path / ADAPTER_CONFIG).get("base_model_name_or_path"))


def listed(name: str, path: Path, source: Source = "given", files: Sequence[Path] = ()) -> Listed:
    files = files or (gguf_files.parts_of(path) if path.is_file() else _files_of(path))
    found = [(file.resolve().name, file.stat()) for file in files]
    stamps = [(own, status.st_size, status.st_mtime_ns) for own, status in found]
    return Listed(
        *(name, path, source, tuple(files)),
        size=sum(status.st_size for _, status in found),
        modified=max((status.st_mtime for _, status in found), default=0),
        digest=hashlib.sha256(ascii(stamps).encode()).hexdigest(),
    )


def _files_of(folder: Path) -> list[Path]:
    """A subfolder with weights of its own is another model."""
    inner = [sorted(one.glob("*")) for one in sorted(folder.iterdir()) if one.is_dir()]
    weights = (".safetensors", ".gguf", ".bin", ".onnx")
    inner = [files for files in inner if not any(file.suffix in weights for file in files)]
    files = [*sorted(folder.iterdir()), *(file for files in inner for file in files)]
    return [file for file in files if file.is_file() and file.suffix.lower() != ".gguf"]


def in_folder(name: str, folder: Path, source: Source) -> list[Listed]:
    """Those that are whole."""
    found = []
    with contextlib.suppress(*_UNREADABLE):
        for tag, names in gguf_files.by_tag(gguf_files.sizes_in(folder)).items():
            files = [folder / one for one in names]
            found.append(listed(f"{name}:{tag}", files[0], source, files))
        adapter = is_adapter(lambda one: (folder / one).exists())
        if all((folder / one).exists() for one in needed_files(folder, of_adapter=adapter)):
            found.append(listed(name, folder, source))
    return found


def _id_of(root: Path) -> str:
    return root.name.removeprefix("models--").replace("--", "/")


def _in_repository(root: Path) -> Iterator[Listed]:
    """Another revision than `main` has a name that ends in `@` and its own. But a GGUF file
    keeps its name when the download of another moves `main` on."""
    files = (file for file in sorted((root / "refs").rglob("*")) if file.is_file())
    refs = {str(file.relative_to(root / "refs")): file.read_text().strip() for file in files}
    snapshots = sorted(
        root.glob("snapshots/*"),
        key=lambda one: (one.name != refs.get("main"), -one.stat().st_mtime),
    )
    taken = set()
    for snapshot in snapshots:
        own = [ref for ref, commit in refs.items() if commit == snapshot.name]
        ref = "main" if "main" in own else next(iter(own), None)
        for model in in_folder(_id_of(root), snapshot, "hub"):
            is_plain = ref == "main" or (not own and model.path.is_file())
            suffix = "" if is_plain and model.name not in taken else f"@{ref or snapshot.name[:8]}"
            taken.add(model.name + suffix)
            yield replace(model, name=model.name + suffix, snapshot=snapshot, ref=ref)


def _in_cache() -> Iterator[Listed]:
    for root in sorted(cache_folder().glob("models--*")):
        with contextlib.suppress(*_UNREADABLE):
            yield from _in_repository(root)


def _of_manifest(root: Path, manifest: Path) -> Listed:
    host, owner, model, tag = manifest.parts[-4:]
    name = f"{host}/{owner}/{model}:{tag}".removeprefix("registry.ollama.ai/")
    blobs = {
        layer["mediaType"].removeprefix("application/vnd.ollama.image."): root / "blobs" / blob
        for layer in read_optional_json(manifest)["layers"]
        if re.fullmatch(r"sha256-\w{64}", blob := layer["digest"].replace(":", "-"))
    }
    texts = {k: read_text(blobs[k]) for k in ("system", "params", "messages") if k in blobs}
    found = listed(name.removeprefix("library/"), blobs["model"], "Ollama", [*blobs.values()])
    return replace(
        found,
        adapter=blobs.get("adapter"),
        preset=Preset.of_layers(texts),
        mmproj=blobs.get("projector"),
    )


def _of_ollama() -> Iterator[Listed]:
    own = os.environ.get("OLLAMA_MODELS")
    usual = ["~/.ollama/models", "/usr/share/ollama/.ollama/models"]  # The second is its service's.
    for root in map(expand, [own] if own else usual):
        with contextlib.suppress(OSError):
            for manifest in sorted(root.glob("manifests/*/*/*/*")):
                with contextlib.suppress(*_UNREADABLE):
                    yield _of_manifest(root, manifest)


def _of_lm_studio() -> Iterator[Listed]:
    for home in map(expand, ("~/.lmstudio", "~/.cache/lm-studio")):
        with contextlib.suppress(*_UNREADABLE):
            own = read_optional_json(home / "settings.json").get("downloadsFolder")
            for folder in sorted(expand(own or home / "models").glob("*/*")):
                yield from in_folder("/".join(folder.parts[-2:]), folder, "LM Studio")


def scan() -> list[Listed]:
    """By name. Of two with one name, the hub's counts. No header is read, so some may not run."""
    found: dict[str, Listed] = {}
    for model in (*_in_cache(), *_of_ollama(), *_of_lm_studio()):
        if model.name.isprintable():
            found.setdefault(_plain(model.name), model)
    return [found[name] for name in sorted(found)]


def _plain(name: str) -> str:
    return re.sub(r"^(hf|huggingface)\.co/|:latest$", "", name.lower())


def matching(wanted: str, names: Collection[str], *, loosely: bool = True) -> list[str]:
    """Those that fit best. Letter case, `hf.co/` and `:latest` do not matter. If `loosely`, the
    owner and the tag may be left out."""
    parts = ["", *([r"^[^@]*/", r"[:@].*", r"^[^@]*/|[:@].*"] if loosely else [])]
    found = [name for name in names if name == wanted]
    for part in parts:
        found = found or [n for n in names if re.sub(part, "", _plain(n)) == _plain(wanted)]
    # Another revision makes a name ambiguous, but is never taken for the usual one.
    return found if "@" in wanted or any("@" not in name for name in found) else []


def unfinished() -> dict[str, list[Path]]:
    """What stopped downloads have left, by repository."""
    found: dict[str, list[Path]] = {}
    for file in sorted(cache_folder().glob(f"models--*/blobs/*{PART}")):
        found.setdefault(_id_of(file.parents[1]), []).append(file)
    return found


def find(name: str) -> Listed | None:
    models = {model.name: model for model in scan()}
    return next((models[one] for one in matching(name, models, loosely=False)), None)


def suggestion(name: str) -> str:
    """For a name that is not a whole one. It may be empty."""
    near = matching(name, [model.name for model in scan()])
    return f"did you mean {' or '.join(near)}?" if near else ""
