"""Confidence intervals for rates and means, and paired tests of two methods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

lazy from scipy.special import stdtrit

from steer.arrays import Array

_Z_95 = 1.959964

type Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class PairedDifference:
    wins: int
    losses: int
    difference: float
    interval: Interval
    p: float


class RunningMean:
    """The mean of a stream of values and its uncertainty, in constant memory."""

    def __init__(self, values: Array | None = None) -> None:
        self.count, self._sum, self._square_sum = 0, 0.0, 0.0
        if values is not None:
            self.add_values(values)

    def add_values(self, values: Array) -> None:
        values = values.astype(float)
        self.count += len(values)
        self._sum += float(values.sum())
        self._square_sum += float((values**2).sum())

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def standard_error(self) -> float:
        """Infinite if there is only one value, or an infinite one."""
        if self.count < 2 or math.isinf(self._square_sum):
            return math.inf
        return math.sqrt(max(0.0, self._square_sum / self.count - self.mean**2) / (self.count - 1))

    def compute_interval(self, minimum: float, maximum: float) -> Interval:
        """Student's 95% interval of the mean, clipped to the range that the values can have."""
        if math.isinf(self.standard_error):
            return minimum, maximum
        radius = float(stdtrit(self.count - 1, 0.975)) * self.standard_error
        return max(minimum, self.mean - radius), min(maximum, self.mean + radius)


def compute_wilson_interval(success_count: int, count: int) -> Interval:
    """The 95% Wilson score interval of a rate."""
    failure_count = count - success_count
    center = (success_count + _Z_95**2 / 2) / (count + _Z_95**2)
    radius = _Z_95 * math.sqrt(success_count * failure_count / count + _Z_95**2 / 4) / (count + _Z_95**2)
    return center - radius if success_count else 0.0, center + radius if failure_count else 1.0


def compute_paired_difference(first: Sequence[bool], second: Sequence[bool]) -> PairedDifference:
    """The difference in success rate, with Agresti and Min's 95% interval and McNemar's exact p."""
    outcomes = list(zip(first, second, strict=True))
    wins, losses = outcomes.count((True, False)), outcomes.count((False, True))
    adjusted_count = len(outcomes) + 2
    center = (wins - losses) / adjusted_count
    radius = _Z_95 * math.sqrt(wins + losses + 1 - (wins - losses) ** 2 / adjusted_count) / adjusted_count
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1)) / 2 ** (wins + losses)
    return PairedDifference(
        wins=wins,
        losses=losses,
        difference=(wins - losses) / len(outcomes),
        interval=(max(-1.0, center - radius), min(1.0, center + radius)),
        p=min(1.0, 2 * tail),
    )
