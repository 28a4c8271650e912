"""Whether chance can explain a host's failures, given how often the other hosts fail."""

from __future__ import annotations

import math
from dataclasses import dataclass

# Chance benches a host about once in this many jobs, and singles one out about once in this many.
BENCH_ODDS, BLAME_ODDS = 1000, 20_000


@dataclass(slots=True)
class Tally:
    """Recent results. They are not whole numbers, since older ones count for less."""

    ok: float = 0
    failed: float = 0

    @property
    def rate(self) -> float:
        return self.failed / (self.ok + self.failed) if self.failed > 0 else 0

    def halve(self) -> None:
        self.ok /= 2
        self.failed /= 2

    def log_likelihood(self) -> float:
        """Of these results, at the rate of failure that fits them best."""
        total = self.ok + self.failed
        return sum(count * math.log(count / total) for count in (self.ok, self.failed) if count > 0)


def is_long_run(failures: int, others: Tally, odds: float) -> bool:
    """Whether so many failures in a row are that unlikely at the others' rate."""
    return others.rate**failures * odds <= 1


def is_higher_rate(own: Tally, others: Tally, odds: float) -> bool:
    """A likelihood-ratio test: whether two rates fit the results that much better than one."""
    both = Tally(own.ok + others.ok, own.failed + others.failed)
    gain = own.log_likelihood() + others.log_likelihood() - both.log_likelihood()
    return own.rate > others.rate and gain >= math.log(odds)
