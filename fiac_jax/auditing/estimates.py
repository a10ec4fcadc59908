"""Numbers with their sampling error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

BATCHES = 128  # independent ones, from which every standard error comes


class Estimate(NamedTuple):
    value: float
    standard_error: float

    def __str__(self) -> str:
        return f"{self.value:.3g} ± {self.standard_error:.2g}"

    @property
    def is_resolved(self) -> bool:
        """Whether it is clearly above 0."""
        return self.value > 2 * self.standard_error

    def root(self) -> "Estimate":
        """The square root. Two of its standard errors cover two of the square's, either way."""
        low, value, high = np.sqrt(np.maximum(self._range(), 0)).tolist()
        return Estimate(value, max(high - value, value - low) / 2)

    def _range(self) -> np.ndarray:
        return self.value + 2 * self.standard_error * np.array([-1, 0, 1])


class Share(NamedTuple):
    """One size over another, with its range over two standard errors of each."""

    low: float
    value: float  # NaN if the divisor could be 0
    high: float

    @classmethod
    def of(cls, squared: Estimate, squared_whole: Estimate) -> "Share":
        parts, wholes = np.maximum(squared._range(), 0), np.maximum(squared_whole._range(), 0)
        if not parts.any():
            return cls(0.0, 0.0, 0.0)
        with np.errstate(divide="ignore", invalid="ignore"):
            low, value, high = np.sqrt(np.where(parts > 0, parts / wholes[::-1], 0)).tolist()
        return cls(low, value if squared_whole.is_resolved else math.nan, high)

    def __str__(self) -> str:
        low, value, high = map(_percent, self)
        if math.isnan(self.value):
            return "unknown" if self.low in (0, math.inf) else f"at least {low}"
        return value if low == high else f"{value} ({low} to {high})"


def jackknife(statistics: Callable[[np.ndarray], np.ndarray], count: int) -> list[Estimate]:
    """Each of `statistics(kept)`, where `kept` lists some of `count` independent batches."""
    everything = np.arange(count)
    with np.errstate(invalid="ignore", divide="ignore"):
        without_one = np.stack([statistics(np.delete(everything, i)) for i in everything])
        errors = np.sqrt((count - 1) * (without_one - without_one[0]).var(axis=0))
        return list(map(Estimate, statistics(everything).tolist(), errors.tolist()))


def _percent(share: float) -> str:
    percent = float(f"{100 * share:.2g}")
    return f"{percent:,.0f}%" if percent >= 10 else f"{round(percent, 1):g}%"
