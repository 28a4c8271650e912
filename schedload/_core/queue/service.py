"""Admitting requests to the queue, and serving them the moment there is room."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable

from schedload._core.changes import CALLER_SPECIFIC
from schedload._core.features.turns import Turn
from schedload._core.holds.grants import Grants, key_taken
from schedload._core.holds.hold import Hold
from schedload._core.placement.rule import Kind, Refusal
from schedload._core.queue.buckets import Bucket, Lane, Shape, Waiter, shape_of
from schedload._core.queue.reviews import Reviews
from schedload._core.queue.starvation import StarvationGuard
from schedload._core.queue.wakeups import Openings, Wakeups
from schedload._core.request import Request
from schedload._core.state import FarmState
from schedload._core.work import Pace, Work, finish, rest_after
from schedload._model.errors import Error, RefusedError

# An event does this much of the serving that it causes. The rest is left to `step`.
_STEPS_AT_ONCE = 8
# A try that takes more steps than this, and one for every few slots, goes on in the background
# while later waiters are served.
_STEPS_IN_TURN = 60
_SLOTS_A_STEP = 4
# Hosts that might have served a request are forgotten, or their fields are changed.
_FEASIBILITY_REVIEW_SECONDS = 10

_DONE = object()


class QueueService:
    def __init__(self, farm: FarmState, grants: Grants) -> None:
        self._farm, self._grants = farm, grants
        self._wakeups = Wakeups(farm.table, farm.changes, farm.placer.index.compiled)
        self._starvation = Reviews(StarvationGuard(farm).review)
        self._feasibility = Reviews(self._review_feasibility)
        # The serving in progress, and other work that has not finished.
        self._pass: Work[None] | None = None
        self._background: deque[Work[None]] = deque()
        self._tried_in_background: set[Bucket] = set()
        # The waiters of `compete`, which take up none of the places that the limits count.
        self._visitors: set[Waiter] = set()
        self._now = 0.0
        # A refusal from before this version of the table is out of date.
        self._oldest_valid = 0
        self.is_paused = False

    # Joining and leaving

    def add(self, request: Request, refusal: Refusal, now: float) -> Work[Waiter]:
        """Queue a request that `Farm.pick` has refused. Raise if it could never be served.

        It may be served before this returns. Only the last step changes anything.
        """
        queue, user = self._farm.queue, request.caller.user
        if (
            self._shape_of(request).asked not in queue.siblings
            or refusal.kind is Kind.CALLER_BLOCKED
        ):
            yield from self._farm.check_possible(request, now)
        commitment = self._farm.groups.commitment(request)
        platform = commitment[1] if commitment else None
        if earlier := queue.find(user, request.key):
            request.since = min(request.since, earlier.request.since)
            self.displace(earlier, now)
        else:
            self._check_room(user, platform)
        key, age = request.key or self._grants.new_key(), (request.since, request.arrival)
        waiter = Waiter(request, key, age, platform, is_apart=CALLER_SPECIFIC in refusal.topics)
        if earlier and earlier.request.since == request.since:
            waiter.age = earlier.age
        lane = self._enqueue(waiter, now)
        if lane.waiters[0] is waiter:
            sleeper = self._sleep(lane, refusal, now)
            # Try it again if the refusal may be out of date: the request has inherited an earlier
            # one's age, its key may name another hold, or its topic came up before it slept.
            has_missed = refusal.version != self._farm.table.version and (
                refusal.topics or self._farm.ledger.find(user, request.key)
            )
            if earlier or has_missed:
                self._wakeups.wake(sleeper)
        self.serve(now)
        return waiter

    def compete(
        self, make_room: Work[None], requests: Iterable[Request], now: float
    ) -> Work[dict[Request, Hold]]:
        """Do `make_room`, and serve the waiters and these requests, in fair order.

        The requests have keys that are not in use. Those that are not granted leave the queue.
        """
        changes, visitors = self._farm.changes, []
        try:
            changes.unfinished_releases += 1  # Serve nobody until the requests are in the queue.
            try:
                yield from make_room
                for request in requests:
                    visitors.append(self._visit(request, now))
            finally:
                changes.unfinished_releases -= 1
            self.serve(now)
            yield from self.finish_serving()
        except BaseException:
            for hold in filter(None, (waiter.hold for waiter in visitors)):
                finish(self._grants.revoke(hold, now))
            raise
        finally:
            for waiter in visitors:
                self.remove(waiter, now)
            self.serve(now)
        return {waiter.request: waiter.hold for waiter in visitors if waiter.hold}

    def _visit(self, request: Request, now: float) -> Waiter:
        age = request.since, request.arrival
        waiter = Waiter(request, request.key or "", age, platform=None, is_apart=False)
        self._visitors.add(waiter)
        lane = self._enqueue(waiter, now)
        if lane.waiters[0] is waiter:
            self._wakeups.wake(lane.bucket)
        return waiter

    def _shape_of(self, request: Request, *, is_apart: bool = False) -> Shape:
        replaces = self._farm.ledger.find(request.caller.user, request.key)
        return shape_of(request, replaces, is_apart=is_apart)

    def _enqueue(self, waiter: Waiter, now: float) -> Lane:
        request = waiter.request
        lane = self._farm.queue.add(waiter, self._shape_of(request, is_apart=waiter.is_apart))
        self._farm.changes.is_watched = True
        if lane.waiters[0] is waiter:
            starves_at = request.since + self._farm.policy.starvation_age
            self._starvation.timers.advance(lane.bucket, starves_at)
            self._feasibility.timers.advance(lane.bucket, now + _FEASIBILITY_REVIEW_SECONDS)
            self._unpark(lane)
        return lane

    def _check_room(self, user: str, platform: str | None) -> None:
        queue, policy = self._farm.queue, self._farm.policy
        visiting = sum(waiter.request.caller.user == user for waiter in self._visitors)
        if len(queue.by_user.get(user, ())) - visiting >= policy.max_waiters_per_user:
            raise RefusedError(
                f"{user} has {policy.max_waiters_per_user} waiters, the limit", cause="limit"
            )
        if policy.queue_limit is None:
            return
        places = self._farm.groups.places(policy.queue_limit, platform)
        if queue.length - len(self._visitors) >= policy.queue_limit:
            raise RefusedError(
                f"the queue is full, at {policy.queue_limit}; try again later", cause="limit"
            )
        if queue.by_platform[platform] - (0 if platform else len(self._visitors)) >= places:
            whose = f"platform {platform}" if platform else "requests with no platform"
            raise RefusedError(
                f"the queue's {places} places for {whose} are taken; try again later", cause="limit"
            )

    def remove(self, waiter: Waiter, now: float) -> None:
        if (lane := waiter.lane) is None:
            return
        bucket = lane.bucket
        self._farm.queue.remove(waiter, lane)
        self._visitors.discard(waiter)
        if self._farm.set_aside.clear(waiter):
            self._starvation.timers.set(bucket, now)
        if not lane.waiters:
            self._wakeups.forget(lane)
        if not bucket.lanes:
            self._wakeups.forget(bucket)
            self._starvation.timers.cancel(bucket)
            self._feasibility.timers.cancel(bucket)
        self._farm.changes.is_watched = bool(self._farm.queue.length)

    def answer(self, waiter: Waiter, answer: Hold | Error, now: float) -> None:
        self.remove(waiter, now)
        if isinstance(answer, Hold):
            waiter.hold = answer
        else:
            waiter.error = answer
        if waiter.on_answer:
            waiter.on_answer()

    def move(self, waiter: Waiter, change: Callable[[Request], None], now: float) -> None:
        """Give a waiter the place that its request has after `change`."""
        self.remove(waiter, now)
        change(waiter.request)
        waiter.age = waiter.request.since, waiter.request.arrival
        self._wakeups.wake(self._enqueue(waiter, now).bucket)

    def displace(self, waiter: Waiter, now: float) -> None:
        self.answer(waiter, key_taken(waiter.key), now)

    def start_over(self, now: float) -> None:
        """Try every waiter again, as after a change of policy."""
        self._farm.table.version += 1
        self._oldest_valid = self._farm.table.version
        for waiter in list(self._farm.set_aside.by_waiter):
            self._farm.set_aside.clear(waiter)
        for lane in self._farm.queue.lanes():
            self._unpark(lane)
        for bucket in self._farm.queue.buckets.values():
            self._wakeups.wake(bucket)
            self._starvation.timers.set(bucket, now)
        self.serve(now)

    # Serving

    def _sleep(self, lane: Lane, refusal: Refusal, now: float) -> Bucket | Lane:
        """Put the lane to sleep if only its caller was refused, and otherwise its whole bucket."""
        sleeper: Bucket | Lane = lane.bucket
        if refusal.kind is Kind.CALLER_BLOCKED:
            sleeper, lane.is_parked = lane, True
            lane.bucket.reorder(lane)
        self._wakeups.sleep(sleeper, refusal, now)
        if refusal.version < self._oldest_valid:
            self._wakeups.wake(sleeper)
        return sleeper

    def _unpark(self, lane: Lane) -> None:
        if lane.is_parked:
            self._wakeups.forget(lane)
            lane.is_parked = False
            lane.bucket.reorder(lane)

    def _serve_in_turn(self) -> Work[None]:
        """Try the first waiter of each bucket that is awake, fairest first, until none is.

        A grant only ever moves others back, so a stale entry of the heap comes up too early, and
        is then put back in its new place.
        """
        wakeups, pace, arrivals = self._wakeups, Pace(), itertools.count()
        awake: dict[Bucket, Openings] = {}
        heap: list[tuple[Turn, int, Bucket]] = []
        while True:
            if wakeups.has_changes:
                yield from wakeups.read_changes()
            self._note_holds()
            while wakeups.woken:
                if (bucket := self._rouse(awake)) and (head := bucket.head()):
                    heapq.heappush(heap, (head[0], next(arrivals), bucket))
                elif bucket:
                    del awake[bucket]
                    wakeups.forget(bucket)
                if pace.is_due(20):
                    yield
            if not heap:
                return
            turn, _, bucket = heapq.heappop(heap)
            if bucket not in awake:
                continue
            if not wakeups.is_worth_trying(bucket, awake[bucket]):
                del awake[bucket]
            elif (head := bucket.head()) is None:
                del awake[bucket]
                wakeups.forget(bucket)
            elif head[0] != turn or (yield from self._try_in_turn(head[1], bucket)):
                heapq.heappush(heap, (head[0], next(arrivals), bucket))
                if head[0] == turn:
                    pace.spent += 200
            else:
                del awake[bucket]
                pace.spent += 200
            if pace.is_due(20):
                yield

    def _note_holds(self) -> None:
        """Move the waiters whose turn, or whose bucket, a change of holds has changed."""
        changes = self._farm.changes
        self._farm.queue.follow_size()
        if changes.members:
            self._farm.queue.holdings_changed(changes.members, self._now)
            changes.members.clear()
        while changes.keys:
            if waiter := self._farm.queue.find(*changes.keys.popitem()[0]):
                self._change_bucket(waiter)

    def _change_bucket(self, waiter: Waiter) -> None:
        is_visitor = waiter in self._visitors
        self.remove(waiter, self._now)
        self._wakeups.wake(self._enqueue(waiter, self._now).bucket)
        if is_visitor:
            self._visitors.add(waiter)

    def _rouse(self, awake: dict[Bucket, Openings]) -> Bucket | None:
        """Take one sleeper that was woken, and return the bucket that is awake because of it."""
        wakeups = self._wakeups
        sleeper, openings = wakeups.woken.popitem()
        if isinstance(sleeper, Bucket):
            bucket = sleeper
        elif sleeper.is_parked and sleeper.waiters and wakeups.is_worth_trying(sleeper, openings):
            self._unpark(sleeper)
            bucket, openings = sleeper.bucket, awake.get(sleeper.bucket)
            if bucket not in awake and wakeups.refusal_of(bucket):
                return None  # That refusal holds for this lane too.
        else:
            return None
        if not bucket.lanes or bucket in self._tried_in_background:
            return None
        if self._now < bucket.rests_until:
            wakeups.wake_at(bucket, bucket.rests_until)
            return None
        earlier = awake.get(bucket, [])
        if openings is None or earlier is None:
            awake[bucket] = None
        else:
            awake[bucket] = earlier if openings is earlier else earlier + openings
        return bucket

    def _try_in_turn(self, waiter: Waiter, bucket: Bucket) -> Work[bool]:
        """Say whether the bucket's next waiter should be tried too."""
        work = self._try(waiter)
        slots = sum(part.slots for part in waiter.request.parts)
        try:
            for _ in range(_STEPS_IN_TURN + slots // _SLOTS_A_STEP):
                next(work)
                if self._farm.changes.unfinished_releases:
                    break  # Serving pauses for a release, so this one must not be part of it.
                yield
        except StopIteration as finished:
            return bool(finished.value)
        self._tried_in_background.add(bucket)
        self._background.append(self._finish_trying(work, bucket))
        return False

    def _finish_trying(self, work: Work[bool], bucket: Bucket) -> Work[None]:
        try:
            has_more = yield from work
        finally:
            self._tried_in_background.remove(bucket)
        refusal = self._wakeups.refusal_of(bucket)
        if has_more or (refusal and not refusal.watch):  # It may have missed its topic.
            self._wakeups.wake(bucket)

    def _try(self, waiter: Waiter) -> Work[bool]:
        """Grant a waiter its hold, or put it to sleep. False if its whole bucket is refused."""
        work, steps = self._grants.grant(waiter.request, waiter.key, self._now), 1
        try:
            while True:
                yield next(work)
                steps += 1
        except StopIteration as finished:
            answer: Hold | Refusal | Error = finished.value
        except Error as error:
            answer = error
        except Exception as error:  # Otherwise this waiter would block the queue for ever.
            self._farm.effects.errors.append(error)
            answer = RefusedError("the chooser met an internal error; its log has the details")
        if waiter.lane is None:  # It left between the steps.
            if isinstance(answer, Hold):
                self._background.append(self._grants.revoke(answer, self._now))
            return True
        if not isinstance(answer, Refusal):
            self.answer(waiter, answer, self._now)
            return True
        if CALLER_SPECIFIC in answer.topics and not waiter.is_apart:
            waiter.is_apart = True
            self._change_bucket(waiter)
            return True
        self._wakeups.charge_for_failure(answer, steps)
        if steps > _STEPS_IN_TURN:
            waiter.lane.bucket.rests_until = self._now + rest_after(steps) / 4
        return isinstance(self._sleep(waiter.lane, answer, self._now), Lane)

    def serve(self, now: float) -> None:
        """Call this after each event."""
        if self._farm.queue.length:
            self._now = max(self._now, now)
            self._note_holds()
            for _ in range(_STEPS_AT_ONCE):
                if not self._step_pass():
                    return

    def finish_serving(self) -> Work[None]:
        """Finish the serving in progress, so that a new request does not overtake the waiters."""
        current = self._pass
        for _ in range(100 * _STEPS_IN_TURN):
            if current is None or self._pass is not current or not self._step_pass():
                return
            yield

    @property
    def _has_serving(self) -> bool:
        if self.is_paused or self._farm.changes.unfinished_releases:
            return False
        queue, wakeups = self._farm.queue, self._wakeups
        return bool(self._pass or (queue.length and (wakeups.woken or wakeups.has_changes)))

    def _step_pass(self) -> bool:
        """Do one step of serving, and say whether more is left."""
        if not self._has_serving:
            return False
        work, self._pass = self._pass or self._serve_in_turn(), None
        if next(work, _DONE) is not _DONE:
            self._pass = work
        return self._pass is not None

    @property
    def is_busy(self) -> bool:
        """Whether there is work left over, for which `step` should be called soon."""
        if self._background:
            return True
        return bool(self._pass or self._farm.queue.length) and self._has_serving

    def step(self, now: float) -> None:
        self._now = max(self._now, now)
        self._step_pass()
        if self._background:
            work = self._background.popleft()
            if next(work, _DONE) is not _DONE:
                self._background.append(work)

    def tick(self, now: float) -> None:
        if self._farm.queue.length:
            self._wakeups.tick(now)
            due = (self._starvation.run_due(now), self._feasibility.run_due(now))
            self._background += filter(None, due)
            self.serve(now)

    def _review_feasibility(self, bucket: Bucket, now: float) -> Work[float]:
        """Fail the waiters that can no longer ever be served. Only limits differ by lane."""
        is_possible = False
        for lane in list(bucket.lanes.values()):
            if lane.waiters and (lane.is_parked or not is_possible):
                try:
                    yield from self._farm.check_possible(lane.waiters[0].request, now)
                    is_possible = True
                except Error as error:
                    while lane.waiters:
                        self.answer(lane.waiters[0], error, now)
                        yield
                yield
        return now + _FEASIBILITY_REVIEW_SECONDS
