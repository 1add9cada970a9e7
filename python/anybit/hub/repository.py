"""A model or an adapter on the Hugging Face hub, and its copy in the hub's cache."""

import contextlib
import os
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from anybit import _core
from anybit._core import InvalidArgument, Unsupported
from anybit.hub import gguf_files, outline, transfer
from anybit.media import processor
from anybit.system.files import read_optional_json
from anybit.system.terminal import format_bytes, tell
from anybit.text.chat_template import ADDITIONAL, PROCESSORS_TEMPLATE, find_templates
from anybit.text.sentence_settings import DENSE_FILES, dense_files
from anybit.text.sentence_settings import FILES as SENTENCE_FILES

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_TEMPLATE = "chat_template.jinja"
# A repository need not have these, but the answers change if it does and they are left out.
_TEXT_FILES = ("tokenizer_config.json", _TEMPLATE, "tokenizer.json")
_OLDER_TEXT_FILES = ("special_tokens_map.json", "added_tokens.json")
_PICTURE_FILES = (*processor.FILES, PROCESSORS_TEMPLATE)
# ModelOpt, and the first GPTQ and AWQ models, say in these how they are quantized.
_SETTINGS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_LONGEST_WAIT = 60

Result = TypeVar("Result")


def is_adapter(has: Callable[[str], bool]) -> bool:
    """`has` tells which files there are. Some trainers save the base's config with an adapter."""
    return has(ADAPTER_CONFIG) and not (has(_CONFIG) and (has(_SINGLE) or has(_INDEX)))


def _patiently(request: Callable[[], Result]) -> Result:
    """Tries once more if the hub answers 429, too many requests, after as long as it asks."""
    try:
        return request()
    except Exception as error:
        answers: list[Any] = [getattr(e, "response", None) for e in (error, error.__cause__)]
        busy = [answer for answer in answers if getattr(answer, "status_code", 0) == 429]
        if not busy:
            raise
        headers = busy[0].headers
        asked = re.search(r"t=(\d+)", f"t={headers.get('Retry-After')} {headers.get('RateLimit')}")
    time.sleep(min(int(asked[1]), _LONGEST_WAIT) if asked else 2)
    return request()


def _safetensors_in(files: Iterable[str]) -> list[str]:
    return [name for name in files if re.fullmatch(r"[^/]+\.safetensors", name)]


def _weight_files(folder: Path, files: Collection[str]) -> list[str]:
    """The one file, or an index and the shards that it names, if it is in the folder."""
    config = read_optional_json(folder / _CONFIG)
    named = config.get("transformers_weights")
    # Older quantizers name their one file as they like.
    quantized = {*_SETTINGS} & {*files} or config.keys() & {"quantization", "quantization_config"}
    if quantized and len(others := _safetensors_in(files)) == 1 and _INDEX not in files:
        named = named or others[0]
    first = str(named or (_SINGLE if _SINGLE in files else _INDEX))
    shards = read_optional_json(folder / first).get("weight_map") if first.endswith(".json") else 0
    return [first, *sorted(set(map(str, shards.values() if isinstance(shards, dict) else [])))]


def needed_files(folder: Path, *, of_adapter: bool) -> list[str]:
    """The config and the weights."""
    if of_adapter:
        return [ADAPTER_CONFIG, _ADAPTER_WEIGHTS]
    return [_CONFIG, *_weight_files(folder, [file.name for file in folder.iterdir()])]


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _explain_listing(files: set[str]) -> str:
    """For a repository that lacks a config or safetensors weights."""
    suffixes = {Path(name).suffix.lower() for name in files if "/" not in name}
    inner = sorted(n.rpartition("/")[0] for n in files if re.search(r"/(adapter_)?config.json$", n))
    if suffixes & {".bin", ".pt", ".pth", ".ckpt"} and files & {_CONFIG, ADAPTER_CONFIG}:
        return (
            "holds only pickled weights, which can run code when read; load it in transformers "
            "and call save_pretrained to get safetensors"
        )
    if inner:
        return f"has its files in subfolders; choose a subfolder from: {', '.join(inner[:10])}"
    return "has no config with safetensors weights, which anybit needs"


def _explain_missing_tokenizer(name: str, files: set[str]) -> str:
    others = sorted(files & {"tekken.json", "tokenizer.model", "vocab.json", "vocab.txt"})
    return (
        f"has no tokenizer.json{f', only {others[0]}' if others else ''}; use a GGUF file of it, "
        f"or fetch it with `hf download {name}`, save a tokenizer there with transformers' "
        "save_pretrained, and name that folder"
    )


@dataclass(frozen=True)
class _Download:
    commit: str
    listed: set[str]
    #: The files with tensors.
    weights: list[str]
    #: Where the cache has its config, unless it is GGUF.
    folder: Path | None = None
    is_adapter: bool = False
    #: The GGUF files of its drafting head and of its tower. It runs without them.
    companions: Collection[str] = ()


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    subfolder: PurePosixPath
    #: Whether to take the adapter even if there is a whole model beside it.
    only_adapter: bool
    #: Which of its GGUF files to take.
    choice: str | None = None
    #: Whether to say on standard error what is chosen and downloaded.
    progress: bool = False
    report: transfer.Report | None = None

    @property
    def _root(self) -> Path:
        return cache_folder() / "--".join(["models", *self.name.split("/")])

    def _info(
        self, revision: str | None, timeout: int, *, sizes: bool = False
    ) -> tuple[Any, dict[str, int]]:
        """What the hub says, and the files in the subfolder whose names are safe to show."""
        from huggingface_hub import model_info

        info = _patiently(
            lambda: model_info(self.name, revision=revision, timeout=timeout, files_metadata=sizes)
        )
        paths = {PurePosixPath(file.rfilename): file.size or 0 for file in info.siblings or []}
        inside = {
            str(p.relative_to(self.subfolder)): size
            for p, size in paths.items()
            if self.subfolder in p.parents and ".." not in p.parts
        }
        return info, {name: size for name, size in inside.items() if name.isprintable()}

    def _list(self, revision: str | None, timeout: int) -> tuple[str, set[str]]:
        """The commit, and those files' names."""
        info, files = self._info(revision, timeout)
        return str(info.sha), set(files)

    def _fetch(self, name: str, revision: str | None) -> Path:
        """One file at a time and on this thread, so that Ctrl-C works."""
        from huggingface_hub import hf_hub_download

        path = str(self.subfolder / name)
        return Path(_patiently(lambda: hf_hub_download(self.name, path, revision=revision)))

    def _fetch_weights(self, name: str, commit: str) -> Path:
        from huggingface_hub import hf_hub_url

        if not isinstance(self._in_cache(name, commit), str) and not name.endswith(".json"):
            url = hf_hub_url(self.name, str(self.subfolder / name), revision=commit)
            _patiently(lambda: transfer.fetch_blob(url, name, self._root / "blobs", self.report))
        return self._fetch(name, commit)

    def _in_cache(self, name: str, revision: str | None) -> object:
        """A path, or None if the cache does not know whether there is such a file."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, str(self.subfolder / name), revision=revision)

    def _snapshot(self, folder: Path) -> Path:
        """The cache's folder for a commit, whose name is that commit."""
        return [folder, *folder.parents][len(self.subfolder.parts)]

    def _settle(self, folder: Path, names: Iterable[str], listed: set[str]) -> None:
        """Fetch those of these optional files that exist, and have the cache remember which do
        not. So a missing chat template is known to be missing without the network."""
        snapshot = self._snapshot(folder)
        absent = snapshot.parents[1] / ".no_exist" / snapshot.name / self.subfolder  # The client's.
        templates = [name for name in listed if re.fullmatch(rf"{ADDITIONAL}/[^/]+\.jinja", name)]
        for name in (*sorted(templates), *names):
            if name in listed:
                self._fetch(name, snapshot.name)
            else:
                (absent / name).parent.mkdir(parents=True, exist_ok=True)
                (absent / name).touch()

    def _top_up(self, folder: Path, names: Iterable[str]) -> None:
        """Another program, such as PEFT, may have cached the weights alone."""
        commit = self._snapshot(folder).name

        def unknown() -> list[str]:
            return [name for name in names if self._in_cache(name, commit) is None]

        if unknown():
            with contextlib.suppress(Exception):
                self._settle(folder, unknown(), self._list(commit, timeout=5)[1])
        missing = [name for name in unknown() if name not in (*_OLDER_TEXT_FILES, *_PICTURE_FILES)]
        if _TEMPLATE in missing and find_templates(folder):
            missing.remove(_TEMPLATE)
        if missing:
            raise _core.FileError(
                f"the cached {self.name} has no {', no '.join(missing)}, and the hub does not "
                "answer whether it should; try again with a network, or if the copy is whole, "
                f"name its folder: {folder}"
            )

    def cached_gguf(self, *, offline: bool = False) -> Path | None:
        """The chosen file. If the hub does not answer, an older version of it will do."""
        root = self._root
        branch = root / "refs" / (self.revision or "main")
        commit = branch.read_text() if branch.is_file() else self.revision
        snapshots = [root / "snapshots" / commit] if commit else []
        if offline and self.revision is None:
            snapshots += sorted(root.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
        for folder in (snapshot / self.subfolder for snapshot in snapshots):
            with contextlib.suppress(InvalidArgument):
                files = gguf_files.choose(
                    self.name, gguf_files.sizes_in(folder), self.choice, complete=False
                )
                if gguf_files.is_whole(files):
                    return folder / files[0]
        return None

    def cached(self) -> Path | None:
        """The cached copy if it has the config and the weights. It then needs no network."""
        if self.choice:
            return self.cached_gguf()
        configs = [self._in_cache(name, self.revision) for name in (_CONFIG, ADAPTER_CONFIG)]
        folder = next((Path(path).parent for path in configs if isinstance(path, str)), None)
        if folder is None:
            return None

        def has(name: str) -> bool:
            return (folder / name).exists()

        optional = [*_TEXT_FILES, *_OLDER_TEXT_FILES]
        of_adapter = self.only_adapter or is_adapter(has)
        if not of_adapter:
            optional.append("generation_config.json")
            if has(SENTENCE_FILES[0]) or b"bert" in (folder / _CONFIG).read_bytes():
                optional += SENTENCE_FILES
            if b"vision_config" in (folder / _CONFIG).read_bytes():
                optional += _PICTURE_FILES
        if not all(map(has, needed_files(folder, of_adapter=of_adapter))):
            return None
        self._top_up(folder, optional)
        self._top_up(folder, dense_files(folder))
        return folder

    def _plan_gguf(self, commit: str, listed: set[str]) -> _Download:
        sizes = self._info(commit, timeout=20, sizes=True)[1]
        files = gguf_files.choose(self.name, sizes, self.choice)
        if (
            self.progress
            and not self.choice
            and (why := gguf_files.explain_choice(sizes, files[0]))
        ):
            tell(why)
        found = (find(files[0], sizes) for find in (gguf_files.head_for, gguf_files.mmproj_for))
        companions = [name for name in found if name and not self.only_adapter]
        return _Download(commit, listed, files, is_adapter=self.only_adapter, companions=companions)

    def _plan(self) -> _Download:
        """It fetches the config, and refuses what that says would not load."""
        commit, listed = self._list(self.revision, timeout=20)
        has_gguf = any(name.lower().endswith(".gguf") for name in listed)
        if self.choice or (has_gguf and not _safetensors_in(listed)):
            return self._plan_gguf(commit, listed)
        adapter = self.only_adapter or is_adapter(listed.__contains__)
        config = ADAPTER_CONFIG if adapter else _CONFIG
        if config not in listed:
            lacks = f"has no {config}" if adapter else _explain_listing(listed)
            raise Unsupported(f"{self.name} {lacks}")
        folder = self._fetch(config, commit).parent
        for name in sorted(listed.intersection(_SETTINGS)):
            self._fetch(name, commit)
        with self.named_in_errors(folder):
            is_head = not adapter and _core.is_draft_head(folder)
            if not is_head:
                (_core.check_adapter_config if adapter else _core.check_config)(folder)
        first = _ADAPTER_WEIGHTS if adapter else _weight_files(folder, listed)[0]
        if first not in listed:
            raise Unsupported(f"{self.name} {_explain_listing(listed)}")
        if adapter:
            return _Download(commit, listed, [first], folder, is_adapter=True)
        if "tokenizer.json" not in listed and not is_head:
            raise Unsupported(f"{self.name} {_explain_missing_tokenizer(self.name, listed)}")
        if first.endswith(".json"):
            self._fetch(first, commit)
        # If a shard is not listed, loading says what is wrong with the index.
        return _Download(
            commit, listed, [n for n in _weight_files(folder, listed) if n in listed], folder
        )

    @contextlib.contextmanager
    def named_in_errors(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except _core.Error as error:
            raise type(error)(str(error).replace(str(folder), self.name)) from None

    def _request(self, method: str, name: str, commit: str, **headers: str) -> Any:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        url = hf_hub_url(self.name, str(self.subfolder / name), revision=commit)
        headers |= build_hf_headers() | {"Accept-Encoding": "identity"}

        def send() -> Any:
            response = get_session().request(method, url, headers=headers, timeout=20)
            hf_raise_for_status(response)
            return response

        return _patiently(send)

    def _outline(self, plan: _Download, scratch: Path) -> Path | None:
        """None if the hub, which may be a mirror, sends only whole files."""
        small = (
            [_CONFIG, *_SETTINGS, "generation_config.json", *SENTENCE_FILES, *DENSE_FILES]
            if plan.folder
            else []
        )
        for name in plan.listed.intersection(small) | {
            n for n in plan.weights if n.endswith(".json")
        }:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._fetch(name, plan.commit), scratch / name)

        def write(name: str) -> bool:
            def read(begin: int, end: int) -> bytes:
                wanted = f"bytes={begin}-{end - 1}"
                return bytes(self._request("GET", name, plan.commit, Range=wanted).content)

            about = self._request("HEAD", name, plan.commit).headers
            if sends_ranges := about.get("Accept-Ranges") == "bytes":
                outline.write_outline(scratch / name, int(about["Content-Length"]), read)
            return bool(sends_ranges)

        with ThreadPoolExecutor(8) as pool:
            if not all(pool.map(write, [n for n in plan.weights if not n.endswith(".json")])):
                return None
        return scratch if plan.folder else scratch / plan.weights[0]

    def _download(self, plan: _Download) -> Path:
        if plan.folder:
            others = [
                "generation_config.json",
                "LICENSE",
                "LICENSE.txt",
                *SENTENCE_FILES,
                *_PICTURE_FILES,
            ]
            names = [*_TEXT_FILES, *_OLDER_TEXT_FILES, *([] if plan.is_adapter else others)]
            self._settle(plan.folder, names, plan.listed)
            self._settle(plan.folder, dense_files(plan.folder), plan.listed)
        paths = [self._fetch_weights(name, plan.commit) for name in plan.weights]
        for name in plan.companions:
            try:
                self._fetch_weights(name, plan.commit)
            except Exception as error:
                warnings.warn(f"cannot download {name}: {error}", stacklevel=1)
        config = ADAPTER_CONFIG if plan.is_adapter else _CONFIG
        # Only now does the cache's branch move, so an update that fails leaves the old version.
        self._fetch(config if plan.folder else plan.weights[0], self.revision)
        return plan.folder or paths[0]

    def download(self, quant: str | None, outline_in: Path | None) -> Path:
        """What would not load is refused from its headers, before gigabytes are fetched.

        With `outline_in`, a model's outline is written to that folder instead.
        """
        plan = self._plan()
        if all(isinstance(self._in_cache(name, plan.commit), str) for name in plan.weights):
            return self._download(plan)
        about = ""
        with tempfile.TemporaryDirectory() as scratch:
            folder = outline_in or Path(scratch)
            with self.named_in_errors(folder):
                path = None if plan.is_adapter else self._outline(plan, folder)
                if path and (outline_in or not _core.is_draft_head(path)):
                    report = outline.check(path, quant)
                    if outline_in:
                        return path
                    size = sum((folder / name).stat().st_size for name in plan.weights)
                    needs = f"needs {format_bytes(report['weight_bytes'])} of memory"
                    about = ", ".join(
                        filter(
                            None,
                            [
                                f" ({format_bytes(size)})",
                                f"which {needs}",
                                outline.shortage(report),
                            ],
                        )
                    )
        if self.progress:
            tell(
                f"downloading {'' if plan.folder else f'{plan.weights[0]} from '}{self.name}{about}"
            )
        return self._download(plan)
