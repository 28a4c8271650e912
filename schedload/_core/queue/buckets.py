"""The waiters, and the order in which they are served.

Waiters that ask for the same thing share a bucket: if its first does not fit, none does. Within
it, one user's waiters of one priority and account share a lane, oldest first.

Waiters of different programs and lengths share a bucket too, as do owned and timed holds. One that
is refused by a track record or a booking that the others need not obey moves to a sibling bucket.
So the number of buckets grows only with what gets in the way.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from sortedcontainers import SortedDict, SortedKeyList

from schedload._core.features.turns import Age, Member, Turn, Turns
from schedload._core.holds.hold import Hold
from schedload._core.nested import remove_from
from schedload._core.request import Request
from schedload._core.work import Work, collect
from schedload._model.errors import Error

# A request that takes nothing counts as this part of the farm, so that such waiters take turns too.
_LEAST_PART = 1e-9


@dataclass(slots=True, eq=False)
class Waiter:
    """A request in the queue. It ends with `hold` or `error` set, or is withdrawn."""

    request: Request
    key: str
    # When it began to wait, and its number in order of arrival.
    age: Age
    # The platform class whose share of the queue it takes, if its group has one.
    platform: str | None
    # Whether it belongs in a sibling bucket.
    is_apart: bool
    # None once it has left the queue.
    lane: Lane | None = None
    hold: Hold | None = None
    error: Error | None = None
    # Called once `hold` or `error` is set. It must not call the farm.
    on_answer: Callable[[], None] | None = None


class Lane:
    def __init__(self, bucket: Bucket, priority: int, member: Member) -> None:
        self.bucket = bucket
        self.priority = priority
        self.member = member
        self.waiters: SortedKeyList[Waiter, Any] = SortedKeyList(key=attrgetter("age"))
        self.place: tuple[Any, ...] | None = None
        # Whether it is passed over, because a rule refused this caller alone.
        self.is_parked = False


class Shape(NamedTuple):
    """Everything that decides whether a request fits. It leaves out what only ranks hosts."""

    # Sibling buckets have this in common.
    asked: Hashable
    # Which track records and bookings its waiters obey, if they were moved apart.
    apart: Hashable
    # The job, and the copy of it, from which they may borrow CPUs.
    parent: Hashable


def shape_of(request: Request, replaces: Hold | None, *, is_apart: bool) -> Shape:
    parts = tuple(part._replace(favor_host=None) for part in request.parts)
    group = (request.caller.user, request.group, request.platform) if request.group else None
    # Each user's sticky request may have a host of its own.
    sticky = request.options.get("sticky") and (request.caller.user, not request.key)
    app = request.named_app or bool(request.app)
    asked = parts, app, group, replaces, bool(request.terms), sticky
    bookings = request.terms or (request.length and (request.length, request.caller.user))
    apart = (request.app, bool(request.job), bookings) if is_apart else None
    return Shape(
        asked, apart, request.parent and (request.parent, request.options.get("parent_rank"))
    )


class Bucket:
    def __init__(self, shape: Shape, turns: Turns) -> None:
        self.shape = shape
        self.lanes: dict[tuple[int, Member], Lane] = {}
        # Lanes that may be out of place, since their first waiter or their user's holds changed.
        self.moved: set[Lane] = set()
        # After a costly try that failed, it is not tried again before this time.
        self.rests_until = 0.0
        self._turns = turns
        # By priority and account, the lanes in the order in which they would be served.
        self._order: SortedDict[int, dict[str, SortedKeyList[Lane, Any]]] = SortedDict()

    def heads(self) -> list[Waiter]:
        """The first waiter of each lane, oldest first."""
        return sorted((lane.waiters[0] for lane in self.lanes.values()), key=attrgetter("age"))

    def reorder(self, lane: Lane) -> None:
        place = None
        if lane.waiters and not lane.is_parked:
            place = self._turns.in_account(lane.member, lane.waiters[0].age)
        if place == lane.place:
            return
        accounts, account = self._order.setdefault(lane.priority, {}), lane.member[0]
        if account not in accounts:
            accounts[account] = SortedKeyList(key=attrgetter("place"))
        if lane.place is not None:
            accounts[account].remove(lane)
        lane.place = place
        if place is not None:
            accounts[account].add(lane)
        elif not accounts[account]:
            del accounts[account]
            if not accounts:
                del self._order[lane.priority]

    def head(self) -> tuple[Turn, Waiter] | None:
        """Who is served next, if any lane is not parked."""
        while self.moved:
            self.reorder(self.moved.pop())
        if not self._order:
            return None
        level = self._turns.account_level
        firsts = [lanes[0] for lanes in self._order.peekitem(0)[1].values()]
        first = min(firsts, key=lambda lane: (level(lane.member[0]), lane.place)).waiters[0]
        return self._turns.turn(first.request, first.age), first


class Queue:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.buckets: dict[Shape, Bucket] = {}
        self.siblings: dict[Hashable, dict[Bucket, None]] = {}
        self.by_user: dict[str, dict[str, Waiter]] = {}
        self.by_member: dict[Member, dict[Lane, None]] = {}
        # Of those, the lanes that have shared their bucket. No other can be out of place.
        self._contested: dict[Member, dict[Lane, None]] = {}
        self.by_platform: Counter[str | None] = Counter()
        self.length = 0

    def __iter__(self) -> Iterator[Waiter]:
        for waiters in self.by_user.values():
            yield from waiters.values()

    def lanes(self) -> list[Lane]:
        return list(itertools.chain.from_iterable(self.by_member.values()))

    def waiters_of(self, user: str) -> list[Waiter]:
        return list(self.by_user.get(user, {}).values())

    def find(self, user: str, key: str | None) -> Waiter | None:
        waiters = self.by_user.get(user)
        return waiters.get(key) if waiters and key else None

    def add(self, waiter: Waiter, shape: Shape) -> Lane:
        request = waiter.request
        bucket = self.buckets.get(shape)
        if bucket is None:
            bucket = self.buckets[shape] = Bucket(shape, self._turns)
            self.siblings.setdefault(shape.asked, {})[bucket] = None
        member = (request.account, request.caller.user)
        lane = bucket.lanes.get((request.priority, member))
        if lane is None:
            lane = bucket.lanes[request.priority, member] = Lane(bucket, request.priority, member)
            self.by_member.setdefault(member, {})[lane] = None
            if len(bucket.lanes) > 1:
                for one in next(iter(bucket.lanes.values())), lane:
                    self._contested.setdefault(one.member, {})[one] = None
                    bucket.moved.add(one)
        waiter.lane = lane
        lane.waiters.add(waiter)
        bucket.reorder(lane)
        self.by_user.setdefault(request.caller.user, {})[waiter.key] = waiter
        self.by_platform[waiter.platform] += 1
        self.length += 1
        return lane

    def remove(self, waiter: Waiter, lane: Lane) -> None:
        bucket, user = lane.bucket, waiter.request.caller.user
        waiter.lane = None
        lane.waiters.remove(waiter)
        bucket.reorder(lane)
        if not lane.waiters:
            del bucket.lanes[lane.priority, lane.member]
            bucket.moved.discard(lane)
            remove_from(self.by_member, lane.member, lane)
            remove_from(self._contested, lane.member, lane)
            if lane.member not in self.by_member:
                self._turns.forget(lane.member)
        if not bucket.lanes:
            del self.buckets[bucket.shape]
            remove_from(self.siblings, bucket.shape.asked, bucket)
        remove_from(self.by_user, user, waiter.key)
        self.by_platform[waiter.platform] -= 1
        self.length -= 1

    def holdings_changed(self, members: Iterable[Member], now: float) -> None:
        for member in members:
            if member in self.by_member:
                self._turns.send_to_back(member, now)
                self._move(member)

    def _move(self, member: Member) -> None:
        for lane in self._contested.get(member, ()):
            lane.bucket.moved.add(lane)

    def follow_size(self) -> None:
        """Call this before serving, in case hosts have come or gone."""
        for member in self._contested if self._turns.follow_size() else ():
            self._move(member)

    def turn(self, waiter: Waiter) -> Turn:
        return self._turns.turn(waiter.request, waiter.age)

    def _size(self, waiter: Waiter) -> float:
        return max(_LEAST_PART, self._turns.part_asked(waiter.request))

    def in_order(self, limit: int | None = None) -> Work[list[Waiter]]:
        """The first waiters, whatever they ask for, in the order of service if no hold ended."""
        waiters = [one for lane in self.lanes() for one in itertools.islice(lane.waiters, limit)]
        waiters.sort(key=lambda one: (one.request.priority, one.age))
        gained: dict[Member, float] = defaultdict(float)

        def expected(waiter: Waiter) -> Turn:
            turn, member = self.turn(waiter), (waiter.request.account, waiter.request.caller.user)
            level = round(turn.member_level + gained[member], 12)
            gained[member] += self._size(waiter)
            return turn._replace(member_level=level)

        turns = yield from collect(map(expected, waiters), 20)
        ordered = sorted(zip(turns, waiters, strict=True), key=itemgetter(0))
        return [one for _, one in ordered[:limit]]

    def place_of(self, waiter: Waiter) -> int:
        """Its place among those who ask for the same, from 1, if no hold ended."""
        if (own := waiter.lane) is None:
            return 0
        mine, size = self.turn(waiter), self._size(waiter)
        siblings = self.siblings[own.bucket.shape.asked]
        lanes = [lane for bucket in siblings for lane in bucket.lanes.values()]
        ours = [one for one in lanes if (one.priority, one.member) == (own.priority, own.member)]
        ahead = sum(lane.waiters.bisect_key_left(waiter.age) for lane in ours)
        level = mine.member_level + ahead * size
        for lane in lanes:
            theirs = self.turn(lane.waiters[0])
            if theirs[:2] < mine[:2]:
                ahead += len(lane.waiters)
            elif theirs[:2] == mine[:2] and lane.member != own.member:
                # They are served until they hold as much as this waiter's user then will.
                grants = round((level - theirs.member_level) / size, 3)
                grants = math.floor(grants) + 1 if theirs[3:] < mine[3:] else math.ceil(grants)
                ahead += min(max(0, grants), len(lane.waiters))
        return ahead + 1
