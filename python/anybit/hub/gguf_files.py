"""Which of the GGUF files in a repository or a folder is meant."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from anybit._core import InvalidArgument
from anybit.system.terminal import format_bytes

_NAME = re.compile(r"(.*?)(?:-\d{5}-of-(\d{5}))?\.gguf", re.IGNORECASE)
#: A vision tower, or the statistics that a quantizer used.
_COMPANION = re.compile(r"mmproj|^(?!.*(q\d|f16|f32)).*imatrix", re.IGNORECASE)


def sizes_in(folder: Path) -> dict[str, int]:
    """Of the GGUF files there and one level down, by their paths from there."""
    files = [file for pattern in ("*", "*/*") for file in folder.glob(pattern)]
    return {
        str(f.relative_to(folder)): f.stat().st_size
        for f in files
        if _NAME.fullmatch(f.name) and f.is_file()
    }


def _models(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """Each model's files, by its name without a part's number. One file outranks its parts."""
    models: dict[str, list[str]] = defaultdict(list)
    for name in sorted(sizes):
        if (found := _NAME.fullmatch(name)) and not _COMPANION.search(Path(name).name):
            models[found[1]] = [*models[found[1]], name] if found[2] else [name]
    return models


def is_whole(files: list[str]) -> bool:
    found = _NAME.fullmatch(files[0])
    return found is not None and len(files) == int(found[2] or 1)


def choose(
    where: str, sizes: Mapping[str, int], choice: str | None, *, complete: bool = True
) -> list[str]:
    """The files of the one model whose name has `choice` as a word, in any letter case.

    Unless the list is `complete`, a better match may be missing from it, so the name must end so.
    """
    models = _models(sizes)
    wanted = re.escape(found[1] if choice and (found := _NAME.fullmatch(choice)) else choice or "")
    # The best first. Unsloth's UD-Q4_K_M is another file than Q4_K_M.
    patterns = [rf"(^|/){wanted}$", rf"[-._](?<!UD-){wanted}$"]
    if complete:
        patterns += [rf"(^|[-._/])(?<!UD-){wanted}[-./]", rf"UD-{wanted}$"]
    matching: list[str] = []
    for pattern in patterns if choice else [""]:
        matching = matching or [name for name in models if re.search(pattern, name, re.IGNORECASE)]
    if len(matching) == 1:
        return models[matching[0]]
    if not models:
        raise InvalidArgument(
            f"{where} holds no GGUF model"
            + (f", so there is no {choice} to choose" if choice else "")
        )
    names = {model: Path(model).name for model in matching or models}
    shared = re.sub(r"[^-.]*$", "", os.path.commonprefix(list(names.values())))  # noqa: RUF071
    if len(set(names.values())) < len(names):
        names, shared = {model: model for model in names}, ""
    by_size = sorted(
        (sum(sizes[file] for file in models[model]), name) for model, name in names.items()
    )
    listing = ", ".join(
        f"{name.removeprefix(shared)} ({format_bytes(size)})" for size, name in by_size
    )
    fault = f"has no {choice}" if not matching else "holds several GGUF models"
    raise InvalidArgument(f"{where} {fault}; choose one, as {where}:NAME, from: {listing}")
