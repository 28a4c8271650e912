"""Looking again at each bucket now and then, in the background."""

from __future__ import annotations

from collections.abc import Callable

from schedload._core.queue.buckets import Bucket
from schedload._core.timers import Timers
from schedload._core.work import STEP, Budget, Work, rest_after


class Reviews:
    """Reviews run one at a time within a budget, so each of many buckets gets fewer."""

    def __init__(self, review: Callable[[Bucket, float], Work[float]]) -> None:
        # It returns the time at which the bucket is next due.
        self._review = review
        self.timers: Timers[Bucket] = Timers()
        self._budget = Budget()
        self.is_running = False

    def run_due(self, now: float) -> Work[None] | None:
        self._budget.fill(now)
        if self.is_running or not self._budget or not self.timers.is_due(now):
            return None
        self.is_running = True
        return self._run(now)

    def _run(self, now: float) -> Work[None]:
        try:
            while self._budget and (bucket := next(self.timers.due(now), None)):
                work, steps = self._review(bucket, now), 1
                try:
                    while True:
                        yield next(work)
                        steps += 1
                except StopIteration as finished:
                    if bucket.lanes:
                        self.timers.set(bucket, max(finished.value, now + rest_after(steps)))
                self._budget.spend(steps * STEP)
                yield
        finally:
            self.is_running = False
