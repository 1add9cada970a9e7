"""The result of timing anybit beside a peer."""

from dataclasses import dataclass
from statistics import median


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
    def ratio(self) -> float:
        """Above 1, anybit is better. The median over the rounds, so that drift cancels."""
        ratios = [a / b for a, b in zip(self.ours, self.theirs, strict=True)]
        return median(ratios) if self.unit.endswith("/s") else 1 / median(ratios)

    def __str__(self) -> str:
        verdict = "" if self.ratio >= self.target else ", MISSED"
        return (
            f"{self.name}: {self.ratio:.2f}x (target {self.target}x{verdict}); "
            f"anybit {_spread(self.ours)}, {self.peer} {_spread(self.theirs)} {self.unit}"
        )
