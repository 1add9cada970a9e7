"""Writing a quantized checkpoint."""

import os

from anybit import _core, hub
from anybit.choices import StoredQuant
from anybit.files import expand
from anybit.progress import progress_bar


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    quant: StoredQuant = "nf4",
    double_quant: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    update: bool = False,
    progress: bool = False,
) -> None:
    """Write a checkpoint as transformers saves one that bitsandbytes has quantized.

    It takes one tensor at a time, and `out` appears whole or not at all.

    Args:
        model: A folder, or a hub id.
        out: A folder that does not exist yet, or is empty.
        quant: `nf4`, `fp4` or `int8`.
        double_quant: For 4 bits, store the scales in 8 bits too.
        revision, subfolder, update: As for `load`.
        progress: Show progress on standard error.
    """
    folder = hub.resolve(
        model, revision=revision, subfolder=subfolder, update=update, progress=progress
    )
    with progress_bar("quantizing", enabled=progress) as report:
        _core.quantize_checkpoint(
            folder, os.fspath(out) and expand(out), quant, bool(double_quant), report
        )
