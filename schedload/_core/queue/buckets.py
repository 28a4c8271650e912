"""The waiters, and the order in which they are served.

Waiters that ask for the same thing share a bucket: if its first does not fit, none does. Within
it, one user's waiters of one priority and account share a lane, oldest first.

Waiters of different programs and lengths share a bucket too, as do owned and timed holds. One that
is refused by a track record or a booking that the others need not obey moves to a sibling bucket.
So the number of buckets grows only with what gets in the way.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from sortedcontainers import SortedDict, SortedKeyList

from schedload._core.features.shares import Shares
from schedload._core.holds.hold import Hold
from schedload._core.nested import remove_from
from schedload._core.request import Request
from schedload._core.work import Work, collect
from schedload._model.errors import Error

# Priority, the account's level, the user's level, age and arrival. Lower is served first.
Turn = tuple[int, float, float, float, int]


@dataclass(slots=True, eq=False)
class Waiter:
    """A request in the queue. It ends with `hold` or `error` set, or is withdrawn."""

    request: Request
    key: str
    # When it began to wait, and its number in order of arrival.
    age: tuple[float, int]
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
    def __init__(self, bucket: Bucket, priority: int, member: tuple[str, str]) -> None:
        self.bucket = bucket
        self.priority = priority
        # Its account and user.
        self.member = member
        self.waiters: SortedKeyList[Waiter, Any] = SortedKeyList(key=attrgetter("age"))
        self.place: tuple[float, float, int] | None = None
        # Whether it is passed over, because a rule refused this caller alone.
        self.is_parked = False


class Shape(NamedTuple):
    """Everything that decides whether a request fits. It leaves out what only ranks hosts."""

    # Sibling buckets have this in common.
    asked: Hashable
    # Which track records and bookings its waiters obey, if they were moved apart.
    apart: Hashable


def shape_of(request: Request, replaces: Hold | None, *, is_apart: bool) -> Shape:
    parts = tuple(part._replace(favor_host=None) for part in request.parts)
    group = (request.caller.user, request.group, request.platform) if request.group else None
    # Each user's sticky request may have a host of its own.
    sticky = request.options.get("sticky") and (request.caller.user, not request.key)
    app = request.named_app or bool(request.app)
    asked = parts, app, group, replaces, bool(request.terms), sticky
    bookings = request.terms or (request.length and (request.length, request.caller.user))
    return Shape(asked, (request.app, bool(request.job), bookings) if is_apart else None)


class Bucket:
    def __init__(self, shape: Shape, shares: Shares) -> None:
        self.shape = shape
        self.lanes: dict[tuple[int, tuple[str, str]], Lane] = {}
        # Lanes that may be out of place, since their first waiter or their user's holds changed.
        self.moved: set[Lane] = set()
        # After a costly try that failed, it is not tried again before this time.
        self.rests_until = 0.0
        self._shares = shares
        # By priority and account, the lanes in the order in which they would be served.
        self._order: SortedDict[int, dict[str, SortedKeyList[Lane, Any]]] = SortedDict()

    def heads(self) -> list[Waiter]:
        """The first waiter of each lane, oldest first."""
        return sorted((lane.waiters[0] for lane in self.lanes.values()), key=attrgetter("age"))

    def reorder(self, lane: Lane) -> None:
        place = None
        if lane.waiters and not lane.is_parked:
            place = (self._shares.member_level(*lane.member), *lane.waiters[0].age)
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
        priority, accounts = self._order.peekitem(0)
        level = self._shares.account_level
        return min(
            ((priority, level(account), *lanes[0].place), lanes[0].waiters[0])
            for account, lanes in accounts.items()
            if lanes[0].place
        )


class Queue:
    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self.buckets: dict[Shape, Bucket] = {}
        self.siblings: dict[Hashable, dict[Bucket, None]] = {}
        self.by_user: dict[str, dict[str, Waiter]] = {}
        self.by_member: dict[tuple[str, str], dict[Lane, None]] = {}
        self.by_platform: Counter[str | None] = Counter()
        self.length = 0

    def __iter__(self) -> Iterator[Waiter]:
        for waiters in self.by_user.values():
            yield from waiters.values()

    def lanes(self) -> list[Lane]:
        return list(itertools.chain.from_iterable(self.by_member.values()))

    def find(self, user: str, key: str | None) -> Waiter | None:
        waiters = self.by_user.get(user)
        return waiters.get(key) if waiters and key else None

    def add(self, waiter: Waiter, shape: Shape) -> Lane:
        request = waiter.request
        bucket = self.buckets.get(shape)
        if bucket is None:
            bucket = self.buckets[shape] = Bucket(shape, self._shares)
            self.siblings.setdefault(shape.asked, {})[bucket] = None
        member = (request.account, request.caller.user)
        lane = bucket.lanes.get((request.priority, member))
        if lane is None:
            lane = bucket.lanes[request.priority, member] = Lane(bucket, request.priority, member)
            self.by_member.setdefault(member, {})[lane] = None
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
        if not bucket.lanes:
            del self.buckets[bucket.shape]
            remove_from(self.siblings, bucket.shape.asked, bucket)
        remove_from(self.by_user, user, waiter.key)
        self.by_platform[waiter.platform] -= 1
        self.length -= 1

    def holdings_changed(self, members: Iterable[tuple[str, str]]) -> None:
        for member in members:
            for lane in self.by_member.get(member, ()):
                lane.bucket.moved.add(lane)

    def turn(self, waiter: Waiter) -> Turn:
        request, shares = waiter.request, self._shares
        return (
            request.priority,
            shares.account_level(request.account),
            shares.member_level(request.account, request.caller.user),
            *waiter.age,
        )

    def in_order(self, limit: int | None = None) -> Work[list[Waiter]]:
        """The first waiters by their turn, whatever they ask for."""
        waiters = [one for lane in self.lanes() for one in itertools.islice(lane.waiters, limit)]
        turns = yield from collect(map(self.turn, waiters), 8)
        ordered = sorted(zip(turns, waiters, strict=True), key=itemgetter(0))
        return [one for _, one in ordered[:limit]]

    def place_of(self, waiter: Waiter) -> int:
        """Its place among those who ask for the same, from 1, as things stand."""
        if waiter.lane is None:
            return 0
        mine, ahead = self.turn(waiter)[:3], 0
        siblings = self.siblings[waiter.lane.bucket.shape.asked]
        for lane in itertools.chain.from_iterable(one.lanes.values() for one in siblings):
            theirs = self.turn(lane.waiters[0])[:3]
            if theirs < mine:
                ahead += len(lane.waiters)
            elif theirs == mine:
                ahead += lane.waiters.bisect_key_left(waiter.age)
        return ahead + 1
