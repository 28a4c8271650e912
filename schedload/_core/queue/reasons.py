"""What each waiter waits for, in a phrase that stands alone."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from schedload._core.placement.explain import awaited
from schedload._core.queue.buckets import Lane, Waiter, shape_of
from schedload._core.queue.service import QueueService
from schedload._core.state import FarmState
from schedload._core.work import STEP, Budget, Work

UNKNOWN = "waiting; the chooser is too busy to say what for"

# A reason is worked out afresh each time, while that is cheap. If not, it is used for this long.
_FRESH_SECONDS = 5
# If there is no time to work it out even then, it is used for this long.
_KEPT_SECONDS = 30


class Reasons:
    def __init__(self, farm: FarmState, service: QueueService) -> None:
        self._farm, self._service = farm, service
        # When each reason was found, oldest first, by `_likeness`.
        self._found: OrderedDict[Hashable, tuple[float, str]] = OrderedDict()
        # Reasons that are still fresh have their own budget, so that they never hold up the rest.
        self._for_fresh, self._for_others = Budget(), Budget()

    def of(self, waiter: Waiter, now: float, *, has_time: bool = False) -> Work[str]:
        """Nothing, if it has left the queue. With `has_time`, the caller limits the cost.

        Like waiters that are asked about at the same `now` share one answer.
        """
        if waiter.lane is None:
            return ""
        if self._service.is_paused:
            return "waiting for the chooser to finish restarting"
        farm, found = self._farm, self._found
        if refusal := farm.placer.check_quotas(farm.trial(waiter.request, now)):
            return f"waiting for {refusal.awaited}"
        while found and next(iter(found.values()))[0] < now - _KEPT_SECONDS:
            found.popitem(last=False)
        likeness = self._likeness(waiter, waiter.lane)
        found_at, reason = found.get(likeness, (now - _KEPT_SECONDS, UNKNOWN))
        is_fresh = now - found_at < _FRESH_SECONDS
        budget = self._for_fresh if is_fresh else self._for_others
        budget.fill(now)
        is_free = has_time and not is_fresh
        if found_at < now and (is_free or budget):
            work = awaited(farm.placer, farm.trial(waiter.request, now))
            try:
                while True:
                    budget.spend(0 if is_free else STEP)
                    yield next(work)
            except StopIteration as finished:
                reason = f"waiting for {finished.value}"
            found.pop(likeness, None)
            found[likeness] = now, reason
        return reason

    def _likeness(self, waiter: Waiter, lane: Lane) -> Hashable:
        """All that the rules read of a request. The waiters of one bucket may differ in it."""
        farm, request = self._farm, waiter.request
        return (
            lane.bucket,
            shape_of(request, None, is_apart=True).apart,
            farm.shares.has_limits and lane.member,
            (bool(request.session), bool(request.wait), request.hold_time == 0),
            len([one for one in farm.set_aside.by_waiter if one.request.since <= request.since]),
        )
