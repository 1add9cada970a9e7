"""Training a LoRA adapter on the model that is served.

a file ─► records.py ─► examples.py ─► schedule.py ─► trainer.py ─► output.py
"""

import hashlib
import inspect
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from anybit import _core
from anybit._core import InvalidArgument, Unsupported
from anybit.llm.model import Model, load
from anybit.llm.options import whole
from anybit.quantizing import is_gguf
from anybit.system.files import expand
from anybit.system.progress import step_bar
from anybit.system.terminal import format_bytes, tell
from anybit.training import schedule
from anybit.training.examples import examples_of
from anybit.training.output import Output
from anybit.training.records import read_records
from anybit.training.trainer import (
    LEARNING_RATE,
    LENGTH,
    Example,
    Trainer,
    loss_of,
    packed,
    positive,
)

Name = str | os.PathLike[str]
#: Saving takes at most about this share of the time.
_SAVING = 0.01


@dataclass(frozen=True)
class TrainReport:
    """What `train` gives."""

    adapter: Path
    #: The model that it is for, without any adapter: a hub id or a path.
    base: str
    #: The curve of the loss, as an SVG file.
    plot: Path
    #: The mean loss of a token, in each step.
    losses: list[float]
    #: The same on the held-out data, by how many steps had been taken.
    eval_losses: dict[int, float]


def _load(model: Name, loading: dict[str, Any], *, progress: bool = False) -> Model:
    if loading.get("backend") not in (None, "cpu"):
        raise Unsupported(f"the backend is {loading['backend']!r:.60}, but training runs on cpu")
    # That is also what a model is loaded as once it has an adapter.
    quant = "nf4" if loading.get("quant") in (None, "auto") else loading["quant"]
    own: dict[str, Any] = {"quant": quant, "backend": "cpu", "draft_head": False, "cache": False}
    loaded = load(model, progress=progress, **loading | own)
    if loaded.task != "generation":
        raise Unsupported(f"the model is for {loaded.task}, and generates no text to train")
    return loaded


def _start(model: Name, loading: dict[str, Any], shape: dict[str, Any]) -> Trainer:
    return Trainer(_load(model, loading), **shape)


def _seconds_for_a_token(trainer: Trainer, examples: Sequence[Example]) -> float:
    """By a short pass that changes nothing."""
    short = schedule.averaged(
        [Example(one.tokens[-256:], [0, *one.weights[-256:][1:]]) for one in examples[:64]]
    )
    pack = next(packed(short, min(256, trainer.length)))
    start = time.perf_counter()
    next(trainer._gradients([pack]))
    return (time.perf_counter() - start) / sum(len(one.tokens) for one in pack)


def _in_words(seconds: float) -> str:
    unit, size = (
        ("hours", 3600) if seconds > 7200 else ("minutes", 60) if seconds > 120 else ("seconds", 1)
    )
    return f"{max(2, round(seconds / size))} {unit}"


def train(
    model: Name,
    data: Name,
    out: Name,
    *,
    steps: int | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    learning_rate: float = LEARNING_RATE,
    length: int | None = None,
    batch: int = 1,
    seed: int = 0,
    eval_data: Name | None = None,
    resume: bool = False,
    recompute: bool | None = None,
    ray: str | None = None,
    ray_threads: int | None = None,
    progress: bool = False,
    **loading: Any,
) -> TrainReport:
    """Train a LoRA adapter, and write it. The same arguments give the same file, bit for bit.

    Args:
        model: As for `load`, whose options may follow. Unless it is quantized already, it is
            trained in `nf4`. With an `adapter`, training goes on from that one.
        data: A file of chats in JSONL, whose answers are learned; or of plain text.
        out: A new folder, for PEFT's files; or a new file that ends in `.gguf`.
        steps: By default, enough to see all data twice, and at least 30.
        rank, alpha, recompute: As for `Trainer`.
        learning_rate: The highest. It rises over a twentieth of the steps, and then falls.
        length: The most tokens of a pass. By default it is 512, or that of the longest chat.
        batch: The passes of a step.
        seed: For the adapter's first values, and the order of the examples.
        eval_data: Held-out data, whose loss is measured after each tenth of the steps.
        resume: Go on with a run that was stopped.
        ray: The address of a Ray cluster that shares out the passes of each step. It has a worker
            for each node, or for each `ray_threads` CPUs.
        progress: Say what it will take, and show progress, on standard error.
    """
    rate = positive("learning_rate", learning_rate)
    for name, count in {"steps": steps, "batch": batch, "length": length}.items():
        if count is not None and whole(name, count, 31) == 0:
            raise InvalidArgument(f"{name} is 0, but must be 1 or more")
    if ray is not None and batch == 1:
        raise InvalidArgument("a cluster shares out the passes of a step, so raise --batch")
    for name, path in {"data": data, "out": out, "eval_data": eval_data or ""}.items():
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"{name} is {path!r:.60}, but must be a path")
    if unknown := loading.keys() - inspect.signature(load).parameters:
        raise TypeError(f"train() got an unexpected keyword argument {min(unknown)!r}")
    if not os.fspath(out):
        raise InvalidArgument("the output's name is empty")
    records = [read_records(expand(name)) for name in (data, eval_data) if name is not None]
    with ExitStack() as stack:
        output = stack.enter_context(Output(expand(out), resume=resume))
        loaded = _load(model, loading, progress=progress)
        examples, *held = (examples_of(loaded, own, length) for own in records)
        if not all([examples, *held]):
            raise InvalidArgument(f"{eval_data if examples else data} has nothing to learn")
        contents = ascii([record for _, record in records.pop(0)]) + loaded.tokenizer.fingerprint()
        data_key = hashlib.sha256(contents.encode()).hexdigest()
        del records, contents
        longest = max(len(one.tokens) for own in (examples, *held) for one in own)
        length = length or max(LENGTH, longest)
        shape: dict[str, Any] = {"rank": rank, "alpha": alpha, "length": length, "seed": seed}
        trainer = Trainer(loaded, recompute=recompute, progress=progress, **shape)
        if is_gguf(out):
            trainer._core.check_gguf()
        steps = steps or schedule.usual_steps(examples, length, batch, seed)
        settings = shape | {"steps": steps, "batch": batch, "learning rate": rate, "data": data_key}
        settings |= {"rank": trainer._core.rank, "alpha": trainer._core.alpha}
        settings |= {"quant": loaded.quant, "model": loaded._core.identity}
        history = output.restore(trainer, settings)

        def remaining() -> "islice[list[Example]]":
            return islice(schedule.batches(examples, length, batch, seed), trainer.steps, steps)

        seconds = _seconds_for_a_token(trainer, examples) if progress else 0
        if ray is not None:
            from anybit.training.cluster import Passes

            # A worker has another working directory.
            loading = loading | {"adapter": loaded.adapter and loaded.adapter.absolute()}
            loading |= {"revision": loaded._origin.revision, "subfolder": None, "update": False}
            start = partial(_start, loaded._origin.name, loading, shape | {"recompute": recompute})
            passes = stack.enter_context(closing(Passes(ray, trainer, start, ray_threads)))
            vars(trainer)["_gradients"] = passes
            seconds /= min(batch, passes.workers)
        if progress:
            tokens = sum(len(one.tokens) for own in remaining() for one in own)
            # A pass without gradients takes about a third of the time.
            also = 11 / 3 * sum(len(one.tokens) for own in held for one in own)
            tell(
                f"examples: {len(examples):,}; steps: {steps - trainer.steps:,}; tokens: {tokens:,}"
                f". That will take about {_in_words(seconds * (tokens + also))} and "
                f"{format_bytes(trainer.memory)} of memory, on {_core.host_runtime()}"
            )

        def evaluate() -> None:
            for own in map(schedule.averaged, held):
                history.held_out[trainer.steps] = loss_of(own, trainer.logprobs(own))

        if trainer.steps == 0:
            evaluate()
            for loss in history.held_out.values() if progress else ():
                tell(f"held out, before training: {loss:.4f}")
        next_save = 0.0
        with step_bar("step", trainer.steps, steps, enabled=progress) as advance:
            for own in remaining():
                share = schedule.share_of_rate(done := trainer.steps, steps)
                loss = trainer.step(schedule.averaged(own), learning_rate=rate * share).loss
                history.losses.append(loss)
                if 10 * (done + 1) // steps != 10 * done // steps:
                    evaluate()
                if (now := time.monotonic()) >= next_save:
                    output.save(trainer, settings, history)
                    next_save = now + (time.monotonic() - now) / _SAVING
                last = [f", held out {one:.4f}" for one in history.held_out.values()][-1:]
                advance(f"loss {loss:.4f}{''.join(last)}")
        output.finish(trainer, history)
    return TrainReport(
        output.path, loaded._origin.name, output.plot, history.losses, history.held_out
    )
