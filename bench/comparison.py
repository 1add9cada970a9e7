"""The result of timing anybit beside a peer."""

import math
from dataclasses import dataclass
from statistics import fmean, median, stdev
from typing import NamedTuple

from scipy import stats


class Ratio(NamedTuple):
    value: float
    #: The half width of its 95% confidence interval, as a share of it.
    margin: float

    @classmethod
    def of(cls, above: list[float], below: list[float]) -> "Ratio":
        """The geometric mean over the rounds that both took part in, so that drift cancels."""
        logs = [math.log(a / b) for a, b in zip(above, below, strict=False)]
        if len(logs) == 1:
            return cls(math.exp(logs[0]), math.inf)
        error = stats.t.ppf(0.975, len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))
        return cls(math.exp(fmean(logs)), math.expm1(min(error, 10)))


def _spread(samples: list[float]) -> str:
    return f"{median(samples):.4g} ({min(samples):.4g}-{max(samples):.4g})"


@dataclass(frozen=True)
class Comparison:
    """Samples with the same index were taken one right after the other."""

    name: str
    peer: str
    unit: str
    ours: list[float]
    theirs: list[float]
    target: float

    @classmethod
    def of_pairs(
        cls, name: str, peer: str, unit: str, samples: list[tuple[float, float]], target: float
    ) -> "Comparison":
        return cls(name, peer, unit, [a for a, _ in samples], [b for _, b in samples], target)

    @property
    def ratio(self) -> Ratio:
        """Above 1, anybit is better."""
        more_is_better = self.unit.endswith("/s")
        return Ratio.of(*((self.ours, self.theirs) if more_is_better else (self.theirs, self.ours)))

    def __str__(self) -> str:
        value, margin = self.ratio
        verdict = "" if value >= self.target else ", MISSED"
        return (
            f"{self.name}: {value:.2f}x ± {margin:.0%} (target {self.target:.3g}x{verdict}); "
            f"anybit {_spread(self.ours)}, {self.peer} {_spread(self.theirs)} {self.unit}, "
            f"{min(len(self.ours), len(self.theirs))} rounds"
        )
