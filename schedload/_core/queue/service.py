"""Admitting requests to the queue, and serving them the moment there is room."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from schedload._core.placement.feasibility import check_counters, why_impossible
from schedload._core.queue.buckets import Bucket, Waiter, shape_of
from schedload._core.queue.wakeups import Queue
from schedload._core.request import Request
from schedload._core.timers import Timers
from schedload._model.errors import Error, NoMatchError, RefusedError, UsageError

if TYPE_CHECKING:
    from schedload._core.farm import Farm

# After a restart, hosts get this long to return before a request is called impossible.
RECOVERY_SECONDS = 30
# And owners and waiters get this long to say what they held and where they stood.
SETTLING_SECONDS = 1
# Quotas, probes and benches lift with time, and hosts that might have served are forgotten.
_OBSTACLE_REVIEW_SECONDS = 1
_HOPE_REVIEW_SECONDS = 10


class Waiting:
    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self.queue = Queue(farm.shares, lambda query: farm.views.compiled(query))
        self._seen_version = 0
        self._obstacles_moved = False
        self._next_obstacle_review = 0.0
        self._hope_reviews: Timers[Bucket] = Timers()
        self._restarted_at: float | None = None
        self.is_settling = False

    def restarted(self, now: float) -> None:
        self._restarted_at = now
        self.is_settling = True

    @property
    def is_recovering(self) -> bool:
        return self._restarted_at is not None

    @property
    def awaits_hosts(self) -> bool:
        return self.is_recovering and bool(self._farm.membership.awaited)

    def check_possible(self, request: Request, now: float) -> None:
        """Raise if waiting could never help. Soon after a restart, nobody can tell."""
        if self.awaits_hosts or (self.is_recovering and request.wait):
            return
        check_counters(self._farm, request)
        if reason := why_impossible(self._farm, request, now):
            raise NoMatchError(reason)

    def add(self, request: Request, now: float) -> Waiter:
        farm, queue, user = self._farm, self.queue, request.caller.user
        replaces = farm.ledger.find(user, request.key)
        if shape_of(request, replaces) not in queue.lines or farm.shares.has_limits:
            self.check_possible(request, now)
        commitment = farm.groups.commitment(request)
        platform = commitment[1] if commitment else None
        earlier = queue.find(user, request.key)
        if earlier:
            request.since = min(request.since, earlier.request.since)
            self.displace(earlier, now)
        else:
            self._check_room(user, platform)
        waiter = Waiter(request, request.key or farm.new_key())
        waiter.platform = platform
        if earlier and earlier.request.since == request.since:
            waiter.age = earlier.age
        self._enqueue(waiter, now)
        self.serve(now)
        return waiter

    def _check_room(self, user: str, platform: str | None) -> None:
        queue, policy = self.queue, self._farm.policy
        if len(queue.by_user.get(user, ())) >= policy.max_waiters_per_user:
            raise RefusedError(f"{user} has {policy.max_waiters_per_user} waiters, the limit")
        if policy.queue_limit is None:
            return
        places = self._farm.groups.places(policy.queue_limit, platform)
        if queue.length >= policy.queue_limit:
            raise RefusedError(f"the queue is full, at {policy.queue_limit}; try again later")
        if queue.by_platform[platform] >= places:
            whose = f"platform {platform}" if platform else "requests with no platform"
            raise RefusedError(
                f"the queue's {places} places for {whose} are taken; try again later"
            )

    def _enqueue(self, waiter: Waiter, now: float) -> None:
        farm, request = self._farm, waiter.request
        if not self.queue.length:
            self._seen_version = farm.table.version
        line = self.queue.add(waiter, farm.ledger.find(request.caller.user, request.key))
        farm.starvation.queued(waiter, line)
        if farm.placer.obstructed:
            self.queue.obstructed.add(line)
        if len(line.by_age) == 1:
            self._hope_reviews.set(line, now + _HOPE_REVIEW_SECONDS)

    def remove(self, waiter: Waiter, now: float) -> None:
        line = waiter.line
        if line:
            self.queue.remove(waiter)
            self._obstacles_moved |= self._farm.starvation.left(waiter, line, now)
            if not line.by_age:
                self._hope_reviews.cancel(line)

    def fail(self, waiter: Waiter, error: Error, now: float) -> None:
        self.remove(waiter, now)
        waiter.error = error
        self._farm.effects.answered.append(waiter)

    def displace(self, waiter: Waiter, now: float) -> None:
        self.fail(waiter, RefusedError(f"a newer request took the key {waiter.key}"), now)

    def requeue_all(self, now: float) -> None:
        """Sort every waiter into line again, under a new policy."""
        for waiter in list(self.queue):
            self.remove(waiter, now)
            try:
                for part in waiter.request.parts:
                    self._farm.views.compiled(part.query)
            except UsageError as error:
                self.fail(waiter, error, now)
            else:
                self._enqueue(waiter, now)
        self._serve(self.queue.lines.values(), now)

    def serve(self, now: float, *, obstacles_moved: bool = False) -> None:
        if self.queue.length:
            self._obstacles_moved |= obstacles_moved
            if self._obstacles_moved or self._seen_version != self._farm.table.version:
                self._serve((), now)

    def _serve(self, regardless: Iterable[Bucket], now: float) -> None:
        farm, queue, table = self._farm, self.queue, self._farm.table
        if self.is_settling:
            return
        changed = table.changed_since(self._seen_version)
        awake = queue.helped_by(changed) | dict.fromkeys(regardless)
        while awake or (self._obstacles_moved and queue.obstructed):
            if self._obstacles_moved:
                awake |= dict.fromkeys(queue.obstructed)
                queue.obstructed.clear()
                self._obstacles_moved = False
            changed = []
            for waiter in queue.in_turn(awake):
                request = waiter.request
                replaced = farm.ledger.find(request.caller.user, request.key)
                waiter.hold = farm.grant(request, waiter.key, now)
                if waiter.hold:
                    self.remove(waiter, now)
                    farm.effects.answered.append(waiter)
                    self._obstacles_moved |= bool(replaced)
                    slots = waiter.hold.slots + (replaced.slots if replaced else [])
                    changed += [slot.host for slot in slots]
                elif farm.placer.obstructed and waiter.line:
                    queue.obstructed.add(waiter.line)
            awake = queue.helped_by(changed)
        # What failed attempts charged and took back again is no progress_frame.
        self._seen_version = table.version
        self._obstacles_moved = False

    def tick(self, now: float, *, obstacles_moved: bool) -> None:
        if self._restarted_at is not None:
            if self.is_settling and now >= self._restarted_at + SETTLING_SECONDS:
                self.is_settling = False
                self._serve(self.queue.lines.values(), now)
            if now >= self._restarted_at + RECOVERY_SECONDS:
                self._restarted_at = None
                self._farm.membership.stop_awaiting(now)
        if not self.queue.length:
            return
        self._farm.starvation.tick(now)
        if line := next(self._hope_reviews.due(now), None):
            self._review_hope(line, now)
        if now >= self._next_obstacle_review:
            self._next_obstacle_review = now + _OBSTACLE_REVIEW_SECONDS
            obstacles_moved = True
        self.serve(now, obstacles_moved=obstacles_moved)

    def _review_hope(self, line: Bucket, now: float) -> None:
        self._hope_reviews.set(line, now + _HOPE_REVIEW_SECONDS)
        for lane in list(line.lanes()):
            try:
                self.check_possible(lane.waiters[0].request, now)
            except Error as error:
                for waiter in list(lane.waiters):
                    self.fail(waiter, error, now)
            else:
                if not self._farm.shares.has_limits:
                    return
