"""Which of the GGUF files in a repository or a folder is meant."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from anybit._core import InvalidArgument, get_memory_limit
from anybit.system.terminal import format_bytes

_NAME = re.compile(r"(.*?)(?:-\d{5}-of-(\d{5}))?\.gguf", re.IGNORECASE)
#: A vision tower, or the statistics that a quantizer used.
_COMPANION = re.compile(r"mmproj|^(?!.*(q\d|f16|f32)).*imatrix", re.IGNORECASE)
_MMPROJ = re.compile("mmproj", re.IGNORECASE)
#: A head that drafts tokens for a model beside it. Some whole models have such a word too.
_DRAFTER = re.compile(r"(^|[-._/])(mtp|dflash|dspark|eagle3)($|[-._/])", re.IGNORECASE)
#: With that word in the middle of its name, a file is a whole model that has such a layer.
_MTP = re.compile(r"^mtp[-._]|[-._]mtp$", re.IGNORECASE)
#: The word of a name that says how it is quantized.
_TYPE = re.compile(
    r"(?<![^-._])(UD-)?([IT]?Q\d(_[A-Z0-9]+)*|(?P<floats>B?F16|FP?32|FP16)|(MX|NV)FP4(_MOE)?|F8_E4M3)"
    r"(?![^-.])",
    re.IGNORECASE,
)
#: The share of the memory that the weights of a file may take which nobody has named.
_SHARE = 2 / 3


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


def parts_of(file: Path) -> list[Path]:
    """All files of the model that this one is of."""
    found = _NAME.fullmatch(file.name)
    if not (found and found[2]):
        return [file]
    return sorted(file.parent.glob(f"{glob.escape(found[1])}-?????-of-{found[2]}{file.suffix}"))


def type_in(name: str) -> str | None:
    found = _TYPE.search(re.split("[/:]", name)[-1])
    return found[0] if found else None


def by_tag(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """The files of each model that is whole, by a word that chooses it."""
    models = {name: files for name, files in _models(sizes).items() if is_whole(files)}
    models = {n: files for n, files in models.items() if not _DRAFTER.search(n)} or models
    words = {name: word for name in models if (word := type_in(name))}
    unique = {name: word for name, word in words.items() if [*words.values()].count(word) == 1}
    return {unique.get(name, name): files for name, files in models.items()}


def _bare(name: str) -> str:
    """What the files of one model have in common, whatever their types."""
    return re.sub(r"\W|_", "", _TYPE.sub("", Path(name).name)).lower()


def head_for(file: str, sizes: Mapping[str, int]) -> str | None:
    """The file with the MTP layer of this model: one of the same type, or else the smallest."""
    found = _NAME.fullmatch(file)
    if not found or _DRAFTER.search(Path(file).name):
        return None
    heads = [
        files[0]
        for name, files in _models(sizes).items()
        if _MTP.search(Path(name).name)
        and len(files) == 1
        and _bare(_MTP.sub("", Path(name).name)) == _bare(found[1])
    ]
    kind = type_in(file)
    return min(heads, key=lambda name: (type_in(name) != kind, sizes[name]), default=None)


def mmproj_for(file: str, sizes: Mapping[str, int]) -> str | None:
    """The file with this model's tower. It has the model's name, unless there is no other model.

    Of several, 8 bits come first, and then the smallest.
    """
    if not (found := _NAME.fullmatch(file)):
        return None
    own = _bare(found[1])
    is_alone = all(_bare(name) == own for name in _models(sizes) if not _DRAFTER.search(name))
    names = {
        name: _bare(_MMPROJ.sub("", stem[1]))
        for name in sizes
        if _MMPROJ.search(Path(name).name) and (stem := _NAME.fullmatch(name))
    }
    fitting = [name for name, bare in names.items() if bare == own]
    # Some leave a part of the model's name out.
    fitting = fitting or [
        n for n, bare in names.items() if is_alone and re.sub("^model|model$", "", bare) in own
    ]
    return min(
        fitting, key=lambda n: ((type_in(n) or "").upper() != "Q8_0", sizes[n], n), default=None
    )


def _beside(file: Path, choose: Callable[[str, Mapping[str, int]], str | None]) -> Path | None:
    """A model in parts may be in a subfolder of its repository."""
    folders = [file.parent, *[file.parent.parent] * bool(type_in(file.parent.name))]
    found = (folder / name for folder in folders if (name := choose(file.name, sizes_in(folder))))
    return next(found, None) if file.is_file() else None


def head_beside(file: Path) -> Path | None:
    return _beside(file, head_for)


def mmproj_beside(file: Path) -> Path | None:
    """One in a subfolder would be another model's."""

    def among_neighbours(name: str, sizes: Mapping[str, int]) -> str | None:
        return mmproj_for(name, {other: size for other, size in sizes.items() if "/" not in other})

    return _beside(file, among_neighbours)


def _best_that_fits(sizes: Mapping[str, int]) -> str | None:
    """If they are all one model: the largest that leaves room, or else the smallest.

    Floats are twice as slow as 8 bits, and no better.
    """
    types = {name: found for name in sizes if (found := _TYPE.search(Path(name).name))}
    models = set(map(_bare, types))
    # Not even llama.cpp reads Q4_0_4_4 and its like any more.
    usable = [name for name, word in types.items() if not re.search(r"_\d_\d_\d$", word[0])]
    usable = [name for name in usable if not types[name]["floats"]] or usable
    if len(models) != 1 or not usable or not all(sizes.values()):
        return None
    usable.sort(key=lambda name: (sizes[name], name))
    return ([name for name in usable if sizes[name] <= _SHARE * get_memory_limit()] or usable[:1])[
        -1
    ]


def explain_choice(sizes: Mapping[str, int], chosen: str) -> str:
    """For one that was not named."""
    count = sum(not _DRAFTER.search(name) for name in _models(sizes))
    why = f"the best of {count} for {format_bytes(get_memory_limit())} of memory"
    return f"taking {chosen}, {why}; add :NAME for another" if count > 1 else ""


def choose(
    where: str, sizes: Mapping[str, int], choice: str | None, *, complete: bool = True
) -> list[str]:
    """The files of the one model whose name has `choice` as a word, in any letter case.

    Without a choice, it is the best that fits this machine. Unless the list is `complete`, a
    better match may be missing from it, so the name must end with the word.
    """
    models = _models(sizes)
    whole = {name: files for name, files in models.items() if not _DRAFTER.search(name)}
    if whole and not _DRAFTER.search(choice or ""):
        models = whole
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
    totals = {model: sum(sizes[file] for file in files) for model, files in models.items()}
    if not choice and (
        best := _best_that_fits({m: totals[m] for m in models if is_whole(models[m])})
    ):
        return models[best]
    if not models:
        raise InvalidArgument(
            f"{where} holds no GGUF model"
            + (f", so there is no {choice} to choose" if choice else "")
        )
    names = {model: Path(model).name for model in matching or models}
    shared = re.sub(r"[^-.]*$", "", os.path.commonprefix(list(names.values())))  # noqa: RUF071
    if len(set(names.values())) < len(names):
        names, shared = {model: model for model in names}, ""
    by_size = sorted((totals[model], name) for model, name in names.items())
    listing = ", ".join(
        f"{name.removeprefix(shared)} ({format_bytes(size)})" for size, name in by_size
    )
    fault = f"has no {choice}" if not matching else "holds several GGUF models"
    raise InvalidArgument(f"{where} {fault}; choose one, as {where}:NAME, from: {listing}")
