"""A running average that starts as the plain mean, then forgets slowly, and limits outliers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

# Samples before the average turns from plain to exponential.
THRESHOLD = 20
# No sample counts for more than this many times the average.
LIMIT = 10


@dataclass(slots=True)
class Average:
    count: int = 0
    mean: float = 0
    variance: float = 0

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
