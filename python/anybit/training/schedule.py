"""Which examples each step takes, and at what learning rate."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice

from anybit.training.trainer import Example, packed

EPOCHS, FEWEST_STEPS = 2, 30


def _epoch(examples: Sequence[Example], length: int, seed: int, number: int) -> list[list[Example]]:
    draw = random.Random(seed * 2**32 + number).random  # The one method that never changes.
    return list(packed(sorted(examples, key=lambda _: draw()), length))


def usual_steps(examples: Sequence[Example], length: int, batch: int, seed: int) -> int:
    passes = sum(len(_epoch(examples, length, seed, number)) for number in range(EPOCHS))
    return max(FEWEST_STEPS, math.ceil(passes / batch))


def batches(
    examples: Sequence[Example], length: int, batch: int, seed: int
) -> Iterator[list[Example]]:
    """For ever. Each has the examples of `batch` passes."""
    packs = chain.from_iterable(_epoch(examples, length, seed, number) for number in count())
    while True:
        yield list(chain.from_iterable(islice(packs, batch)))


def averaged(examples: Sequence[Example]) -> list[Example]:
    """With weights that make the loss the mean of a token's."""
    share = 1 / sum(sum(one.weights) for one in examples)
    return [Example(list(one.tokens), [share * w for w in one.weights]) for one in examples]


def share_of_rate(done: int, steps: int) -> float:
    """It rises over the first twentieth of the steps, and then falls in a straight line."""
    warmup = math.ceil(steps / 20)
    return min((done + 1) / warmup, (steps - done) / (steps - warmup + 1))
