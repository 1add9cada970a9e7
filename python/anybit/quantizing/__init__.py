"""Writing a quantized model."""

import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anybit import _core, hub
from anybit._core import InvalidArgument
from anybit.choices import StoredQuant
from anybit.llm.options import whole
from anybit.quantizing import calibration as texts
from anybit.system.files import expand
from anybit.system.progress import progress_bar
from anybit.text import gguf_export
from anybit.text.tokenizer import Tokenizer

DEFAULT_BITS = 5.0


@dataclass(frozen=True)
class QuantizeReport:
    """What `quantize` gives."""

    #: Of the file with the weights.
    bytes: int
    bits_per_weight: float
    #: If it was tuned: as in `Perplexity`, against the original, on text that it was not tuned on.
    kl: float | None = None
    top1: float | None = None


def is_gguf(out: str | os.PathLike[str]) -> bool:
    return os.fspath(out).lower().endswith(".gguf")


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    quant: StoredQuant = "nf4",
    double_quant: bool = False,
    tune: bool = False,
    bits: float | None = None,
    calibration: str | None = None,
    calibration_tokens: int = texts.DEFAULT_TOKENS,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    update: bool = False,
    progress: bool = False,
) -> QuantizeReport:
    """Write a checkpoint as transformers saves one that bitsandbytes has quantized, or a GGUF file.

    It takes a layer at a time, and `out` appears whole or not at all. Tuning that was stopped goes
    on where it was, if it is called in the same way again.

    Args:
        model: A folder, or a hub id.
        out: A folder that does not exist yet, or is empty; or a new file that ends in `.gguf`.
        quant: For a folder: `nf4`, `fp4` or `int8`.
        double_quant: For 4 bits, store the scales in 8 bits too.
        tune: Choose the scales and codes that change the model least. GGUF is always tuned.
        bits: For GGUF: the most that the whole file takes for each weight; by default 5.
        calibration: The text to tune on. By default the model writes its own.
        calibration_tokens: How much of either is used.
        adapter: A LoRA adapter to merge first.
        revision, subfolder, update: As for `load`.
        progress: Show progress on standard error.
    """
    if is_gguf(out) and (quant != "nf4" or double_quant):
        raise InvalidArgument("a GGUF file has types of its own; choose its size with bits")
    if bits is not None and not (is_gguf(out) and isinstance(bits, int | float)):
        raise InvalidArgument("bits takes a number, and needs an output that ends in .gguf")
    tune = bool(tune) or is_gguf(out)
    if calibration is not None and not (tune and isinstance(calibration, str)):
        raise InvalidArgument("calibration is a text, and only for tuning")
    count = whole("calibration_tokens", calibration_tokens, 31)
    folder, lora = hub.resolve_with_adapter(
        model, adapter, revision=revision, subfolder=subfolder, update=update, progress=progress
    )
    target: str | Path = os.fspath(out) and expand(out)
    run = partial(
        _core.quantize_checkpoint, folder, target, quant, bool(double_quant), adapter=lora
    )

    samples: list[list[int]] = []
    if tune:  # All that can be refused is, before minutes of work.
        size = DEFAULT_BITS if bits is None else bits
        run(calibration=[[]], gguf=(1000, "{}") if is_gguf(out) else None, only_check=True)
        about = _core.describe_model(folder, _core.ModelOptions("none", None, None, False, None))
        if is_gguf(out):
            keys = gguf_export.describe(folder, lora, about["vocab_size"], about["architecture"])
            run = partial(run, gguf=(size, json.dumps(keys)))
            run(only_check=True)
        samples = (
            texts.sample(
                folder, lora, count, progress=progress, keep_in=_core.work_folder_for(target)
            )
            if calibration is None
            else texts.cut(calibration, Tokenizer(folder, lora), about["context_length"], count)
        )
    with progress_bar("quantizing", enabled=progress) as report:
        made = run(progress=report, calibration=samples)
    compared = (made.divergence.kl, made.divergence.top1) if tune else ()
    return QuantizeReport(made.bytes, 8 * made.bytes / made.weights, *compared)
