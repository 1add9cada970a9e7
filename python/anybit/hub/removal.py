"""Removes a model from the hub's cache, but nothing that is in use or that another shares."""

import contextlib
import fcntl
import os
import secrets
import weakref
from collections.abc import Iterator
from pathlib import Path

from anybit._core import InvalidArgument
from anybit.hub.catalog import Listed, in_folder
from anybit.hub.gguf_files import head_beside, mmproj_beside
from anybit.hub.repository import cache_folder


class Hold:
    """For as long as it lives, no process of anybit removes these files or folders."""

    def __init__(self, *paths: Path) -> None:
        for path in paths:
            with contextlib.suppress(OSError):  # Some file systems have no locks.
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                weakref.finalize(self, os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def _remove(model: Listed, snapshot: Path) -> int:
    """The hub's client knows which blobs are shared, but removes only whole revisions. So the
    model's files first become a revision of their own."""
    from huggingface_hub import scan_cache_dir

    root = snapshot.parents[1]
    if root.resolve() not in {repo.repo_path for repo in scan_cache_dir(cache_folder()).repos}:
        raise InvalidArgument(f"the hub's client cannot read {root}; remove that folder by hand")
    files = (file for file in (root / "refs").rglob("*") if file.is_file())
    refs = [file for file in files if file.read_text().strip() == snapshot.name]
    if model.ref and len(refs) > 1:
        if len(in_folder(model.name, snapshot, "hub")) == 1:
            (root / "refs" / model.ref).unlink()
            return 0
        if model.path.is_dir():
            raise InvalidArgument(
                f"{model.name} is also another revision's; remove the GGUF files beside it first"
            )
    own = snapshot.with_name(secrets.token_hex(20))
    others = [one for one in in_folder(model.name, snapshot, "hub") if one.path != model.path]
    finds = (head_beside, mmproj_beside)
    theirs = {find(one.path) for one in others for find in finds}
    for file in (*model.files, *filter(None, {find(model.path) for find in finds} - theirs)):
        os.renames(file, own / file.relative_to(snapshot))  # It removes the folders left empty.
    for ref in refs if not snapshot.exists() else ():
        ref.unlink()
    removal = scan_cache_dir(cache_folder()).delete_revisions(own.name)
    removal.execute()
    return removal.expected_freed_size


@contextlib.contextmanager
def _unless_held(path: Path, name: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgument(
                f"{name} is in use; unload it with `anybit stop`, or end the program that was "
                "started with it"
            ) from None
        except OSError:  # Then nobody could hold it either.
            pass
        yield
    finally:
        os.close(descriptor)


def remove(model: Listed) -> int:
    """Gives the bytes that are freed."""
    if model.snapshot is None:
        raise InvalidArgument(f"{model.name} belongs to {model.source}; remove it there")
    with _unless_held(model.path, model.name):
        return _remove(model, model.snapshot)


def remove_unfinished(name: str, parts: list[Path]) -> int:
    freed = sum(part.stat().st_size for part in parts)
    for part in parts:
        with _unless_held(part, name):
            part.unlink()
    return freed
