"""A running average that starts as the plain mean, then forgets slowly, and limits outliers."""

from __future__ import annotations

from typing import Any

# Samples before the average turns from plain to exponential.
THRESHOLD = 20
# No sample counts for more than this many times the average.
LIMIT = 10


class Average:
    __slots__ = ("count", "mean", "variance")

    def __init__(self, count: int = 0, mean: float = 0, variance: float = 0) -> None:
        self.count = count
        self.mean = mean
        self.variance = variance

    @classmethod
    def from_record(cls, record: list[Any]) -> Average:
        count, mean, variance = record
        return cls(count=count, mean=mean, variance=variance)

    @property
    def deviation(self) -> float:
        return float(self.variance**0.5)

    def add(self, sample: float, weight: float) -> None:
        if not 0 <= sample < 1e100:  # NaN fails this too.
            return
        if self.mean > 0:
            sample = min(sample, LIMIT * self.mean)
        self.count += 1
        difference = sample - self.mean
        if self.count < THRESHOLD:
            self.mean += difference / self.count
            self.variance += (difference * (sample - self.mean) - self.variance) / self.count
        else:
            self.mean += weight * difference
            self.variance += weight * (difference * difference - self.variance)

    def record(self) -> list[float]:
        return [self.count, self.mean, self.variance]
