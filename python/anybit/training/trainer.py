"""The step of training, on token ids."""

import json
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from anybit import _core
from anybit._core import Error, FileError, InvalidArgument
from anybit.hub.repository import ADAPTER_CONFIG
from anybit.llm.generation import Generation
from anybit.llm.loaded import LoadedModel, brings_tokenizer
from anybit.llm.options import whole
from anybit.quantizing import is_gguf
from anybit.system.files import expand, replacing
from anybit.system.progress import progress_bar
from anybit.text import gguf

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Vector = NDArray[np.float32]

RANK, LENGTH, LEARNING_RATE = 16, 512, 2e-4
SHORTEST, LONGEST, MOST_IN_A_PASS = 128, 16384, 64


@dataclass(frozen=True)
class Example:
    """Token ids, and how much each one counts.

    The loss is the sum of each weight times minus its token's log probability. So 0 leaves a token
    out, as the first must be, and a negative weight makes it less likely.
    """

    tokens: Sequence[int]
    weights: Sequence[float]

    @classmethod
    def of_tokens(cls, prompt: Sequence[int], answer: Sequence[int], weight: float) -> "Example":
        """Each token of the answer has this weight, and those of the prompt have none."""
        return cls([*prompt, *answer], [0.0] * len(prompt) + [weight] * len(answer))

    @classmethod
    def of_answer(cls, answer: Generation, weight: float) -> "Example":
        """The same for what a model has written, with the token that ended it."""
        answer.finish()
        end = [] if answer.end_token is None else [answer.end_token]
        return cls.of_tokens(answer.prompt, answer.tokens + end, weight)


@dataclass(frozen=True)
class Step:
    """What `Trainer.step` gives. All is from before the adapter changed."""

    loss: float
    #: Before it was clipped.
    gradient_norm: float
    #: For each example, those of its tokens whose weight is not 0.
    logprobs: list[list[float]]


def packed(examples: Iterable[Example], length: int) -> Iterator[list[Example]]:
    """In their order, as many to a pass as it takes."""
    pack: list[Example] = []
    tokens = 0
    for example in examples:
        if not isinstance(example, Example):
            raise InvalidArgument(f"an example is {example!r:.60}, but must be an anybit.Example")
        if pack and (tokens + len(example.tokens) > length or len(pack) == MOST_IN_A_PASS):
            yield pack
            pack, tokens = [], 0
        pack.append(example)
        tokens += len(example.tokens)
    if pack:
        yield pack


def amount(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InvalidArgument(f"{name} is {value!r:.60}, but must be a number, and not negative")
    return float(value)


def positive(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InvalidArgument(f"{name} is {value!r:.60}, but must be a number above 0")
    return float(value)


def _by_example(examples: Sequence[Example], scores: Iterable[float]) -> list[list[float]]:
    import numpy as np

    each = iter(scores)  # The core has the weights in float32.
    counts = (np.count_nonzero(np.asarray(one.weights, np.float32)) for one in examples)
    return [[next(each) for _ in range(count)] for count in counts]


class Trainer:
    """Trains a LoRA adapter on a model's weights as they are loaded, which the two share.

    Every linear layer gets one, but for routers, experts and the output head. If the model has an
    adapter, training goes on from that, with its layers, rank and alpha. It runs on the CPU.

    Args:
        rank: The inner size of each pair of matrices. The default is 16.
        alpha: Their product is scaled by alpha / rank. The default is twice the rank.
        length: The most tokens of one pass, and so of an example: from 128 to 16,384.
        seed: For the first values of the matrices.
        recompute: Compute each layer again for its gradients, which takes far less memory and more
            time, and changes no bit. By default it is done if a pass would take over 3 GB, or over
            half of the free memory.
    """

    def __init__(
        self,
        model: LoadedModel,
        *,
        rank: int | None = None,
        alpha: float | None = None,
        length: int = LENGTH,
        seed: int = 0,
        recompute: bool | None = None,
        progress: bool = False,
    ) -> None:
        import numpy as np

        if not isinstance(model, LoadedModel):
            raise InvalidArgument(f"model is {model!r:.60}, but must be a model from `load`")
        if not SHORTEST <= whole("length", length, 63) <= LONGEST:
            raise InvalidArgument(f"length is {length}, but must be from {SHORTEST} to {LONGEST}")
        inner = RANK if rank is None else whole("rank", rank, 31)
        scale = 2 * inner if alpha is None else positive("alpha", alpha)
        settings = inner, scale, length, whole("seed", seed, 64)
        with progress_bar("preparing", enabled=progress) as report, model._files.reading():
            self._core = _core.make_trainer(
                model.folder,
                model._options_with(model.adapter),
                *settings,
                None if recompute is None else bool(recompute),
                report,
            )
        for name, given in {"rank": rank, "alpha": alpha}.items():
            if given and not math.isclose(given, own := getattr(self._core, name), rel_tol=1e-6):
                raise InvalidArgument(f"{name} is {given}, but the adapter keeps its own, {own:g}")
        self._origin, self._architecture = model._origin, model.architecture
        self._inherited = {file.name: file.read_bytes() for file in brings_tokenizer(model.adapter)}
        self._lock = threading.Lock()
        # Neither takes up memory until it is written.
        self._gradient, self._spare = (np.empty_like(self._core.state()[0]) for _ in range(2))
        self.length = length
        #: How many steps have been taken.
        self.steps = 0

    @property
    def memory(self) -> int:
        """About the bytes that training takes, with the model's weights."""
        return self._core.bytes

    def logprobs(self, examples: Sequence[Example]) -> list[list[float]]:
        """For each example, those of its tokens whose weight is not 0. They have the very bits that
        the model gives on the CPU once it has this adapter."""
        with self._lock:
            passes = [self._core.run(pack, None) for pack in packed(examples, self.length)]
        return _by_example(examples, chain(*passes))

    def _gradients(self, packs: list[list[Example]]) -> Iterator[tuple[list[float], "Vector"]]:
        """Of each pass in order, with its log probabilities."""
        for i, pack in enumerate(packs):
            into = self._spare if i else self._gradient
            yield self._core.run(pack, into), into

    def step(
        self,
        examples: Sequence[Example],
        *,
        learning_rate: float = LEARNING_RATE,
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
    ) -> Step:
        """One step of AdamW down the summed loss of any number of examples.

        No example sees another. A gradient that is longer than `max_grad_norm` is shortened to
        that, unless it is 0.
        """
        how = (
            amount("learning_rate", learning_rate),
            amount("weight_decay", weight_decay),
            amount("max_grad_norm", max_grad_norm),
        )
        if not (packs := list(packed(examples := list(examples), self.length))):
            raise InvalidArgument("a step needs an example")
        scores: list[float] = []
        with self._lock:
            for i, (own, gradient) in enumerate(self._gradients(packs)):
                scores += own
                if i > 0:
                    self._gradient += gradient
                elif gradient is not self._gradient:
                    self._gradient[:] = gradient
            norm = self._core.update(self._gradient, self.steps + 1, *how)
            if not math.isfinite(norm):
                raise Error("the gradient is not finite; try a lower learning rate")
            self.steps += 1
        logprobs = _by_example(examples, scores)
        return Step(loss_of(examples, logprobs), norm, logprobs)

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Write the adapter into a folder, as PEFT does, or to a file that ends in `.gguf`.

        It replaces an adapter that is there, and nothing else.
        """
        path = expand(out)
        with self._lock:
            if is_gguf(path):
                if path.exists() and not _is_gguf_adapter(path):
                    raise FileError(f"{path} exists, and is no adapter")
                self._core.write_gguf(path)
                return path
            if (path / "config.json").exists():
                raise FileError(f"{path} holds a model; give the adapter a folder of its own")
            path.mkdir(parents=True, exist_ok=True)
            self._core.write_safetensors(path / "adapter_model.safetensors")
        for name, content in (self._inherited | {ADAPTER_CONFIG: self._config()}).items():
            with replacing(path / name) as file:
                file.write(content)
        return path

    def _config(self) -> bytes:
        alpha = self._core.alpha
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._origin.name,
            "revision": self._origin.revision,
            "r": self._core.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "fan_in_fan_out": self._architecture == "gpt2",
            "target_modules": self._core.modules,
        }
        return json.dumps(config, indent=2).encode() + b"\n"


def loss_of(examples: Sequence[Example], logprobs: Sequence[Sequence[float]]) -> float:
    import numpy as np

    weights = np.concatenate([np.asarray(one.weights, np.float32) for one in examples])
    return -math.fsum(weights[weights != 0] * np.fromiter(chain(*logprobs), np.float64))


def _is_gguf_adapter(path: Path) -> bool:
    try:
        return gguf.read_keys(path).get("general.type") == "adapter"
    except Error:
        return False
