"""Where a run writes: its adapter, its plot, and what it needs to go on after a stop."""

import fcntl
import json
import os
import shutil
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType

from anybit._core import FileError, FormatError, InvalidArgument
from anybit.hub.repository import ADAPTER_CONFIG
from anybit.quantizing import is_gguf
from anybit.system.files import replacing
from anybit.text.dialect.tools import Json
from anybit.training.plot import plot
from anybit.training.trainer import Trainer


@dataclass
class History:
    #: The mean loss of a token, in each step.
    losses: list[float] = field(default_factory=list)
    #: The same on the held-out data, by how many steps had been taken.
    held_out: dict[int, float] = field(default_factory=dict)


class Output:
    """It is locked against other runs, and takes the place of nothing."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path = path
        self.plot = path.with_suffix(".loss.svg") if is_gguf(path) else path / "loss.svg"
        self._work = Path(f"{path}.resume") if is_gguf(path) else path / "anybit-resume"
        self._save = self._work / "state.npz"
        is_taken = path.exists() and (not path.is_dir() or {*path.iterdir()} - {self._work})
        if self._save.exists() and not resume:
            raise FileError(f"{path} has a run that was stopped; go on with --resume, or remove it")
        if is_taken and not self._save.exists():
            further = "; to train an adapter further, give it as --adapter"
            raise FileError(
                f"{path} exists already{', and has no run to resume' if resume else ''}; name a "
                f"new output{further if (path / ADAPTER_CONFIG).exists() else ''}"
            )
        self._made = [folder for folder in (self._work, self._work.parent) if not folder.exists()]
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._work, os.O_RDONLY)
        except OSError as error:
            raise FileError(f"cannot write {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise FileError(f"another run is writing {path}") from None

    def __enter__(self) -> "Output":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        for folder in self._made if error else ():
            with suppress(OSError):
                folder.rmdir()  # Unless something has been saved.
        os.close(self._lock)

    def restore(self, trainer: Trainer, settings: Json) -> History:
        """It is empty if nothing has been saved. `settings` must be those that were saved."""
        import numpy as np

        if not self._save.exists():
            return History()
        try:
            with np.load(self._save) as saved:
                about = json.loads(saved["about"].tobytes())
                other = [key for key, value in settings.items() if about[key] != value]
                for i, part in enumerate([] if other else trainer._core.state()):
                    part[:] = saved[f"arr_{i}"]
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise FormatError(f"{self._save} is damaged; remove it to begin again") from None
        if other:
            told = (key if key in ("data", "model") else f"{key} ({about[key]})" for key in other)
            raise InvalidArgument(
                f"the run in {self.path} differs in its {', '.join(told)}; give the same again, "
                f"or remove {self.path if self._work.parent == self.path else self._work} to "
                "begin anew"
            )
        trainer.steps = len(about["losses"])
        return History(about["losses"], {int(step): loss for step, loss in about["held"].items()})

    def save(self, trainer: Trainer, settings: Json, history: History) -> None:
        import numpy as np

        about = json.dumps(settings | {"losses": history.losses, "held": history.held_out})
        with replacing(self._save) as file:
            np.savez(file, *trainer._core.state(), about=np.frombuffer(about.encode(), np.uint8))
        self._draw(history, settings["steps"])

    def _draw(self, history: History, steps: int) -> None:
        with replacing(self.plot) as file:
            file.write(plot(history.losses, history.held_out, steps).encode())

    def finish(self, trainer: Trainer, history: History) -> None:
        trainer.save(self.path)
        self._draw(history, len(history.losses))
        shutil.rmtree(self._work)
