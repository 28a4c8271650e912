"""Waiters that ask for the same thing stand in one line: if its head does not fit, none does."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any

from sortedcontainers import SortedDict, SortedKeyList

from schedload._core.features.shares import Shares, asked_for
from schedload._core.holds.hold import Hold
from schedload._core.request import Request
from schedload._model.errors import Error

# Priority, the account's level, the user's level, age and arrival. Lower is served first.
Standing = tuple[int, float, float, float, int]

_arrivals = itertools.count()


class Waiter:
    """A request in line. It ends with `hold` or `error` set, or is withdrawn."""

    __slots__ = ("request", "key", "age", "line", "platform", "hold", "error", "wake")

    def __init__(self, request: Request, key: str) -> None:
        self.request = request
        self.key = key
        self.age = (request.since, next(_arrivals))
        self.line: Bucket | None = None
        # The platform class whose share of the queue it takes, if its group has one.
        self.platform: str | None = None
        self.hold: Hold | None = None
        self.error: Error | None = None
        # For the driver's use.
        self.wake: Callable[[], None] | None = None


class Lane:
    """One user's waiters of one priority and account, in one line; oldest first."""

    __slots__ = ("line", "identity", "waiters", "place")

    def __init__(self, line: Bucket, identity: tuple[int, str, str]) -> None:
        self.line = line
        self.identity = identity
        self.waiters: SortedKeyList[Waiter, Any] = SortedKeyList(key=attrgetter("age"))
        self.place: tuple[float, float, int] | None = None


def shape_of(request: Request, replaces: Hold | None) -> Hashable:
    """All that decides whether a request fits, as opposed to where it would go."""
    parts = tuple(part._replace(favor_host=None) for part in request.parts)
    group = (request.caller.user, request.group, request.platform) if request.group else None
    return parts, request.app, group, replaces


class Bucket:
    def __init__(
        self, shape: Hashable, example: Request, shares: Shares, *, replaces_a_hold: bool
    ) -> None:
        self.replaces_a_hold = replaces_a_hold
        self.shape = shape
        self.parts = example.parts
        self.amounts = asked_for(example.parts)
        self.by_age: SortedKeyList[Waiter, Any] = SortedKeyList(key=attrgetter("age"))
        self.was_limited = False
        self._shares = shares
        self._lanes: dict[tuple[int, str, str], Lane] = {}
        # By priority and account, the lanes in the order in which they would be served.
        self._order: SortedDict[int, dict[str, SortedKeyList[Lane, Any]]] = SortedDict()

    def lane_of(self, request: Request) -> Lane:
        identity = (request.priority, request.account, request.caller.user)
        lane = self._lanes.get(identity)
        if lane is None:
            lane = self._lanes[identity] = Lane(self, identity)
        return lane

    def lanes(self) -> Iterable[Lane]:
        return self._lanes.values()

    def reorder(self, lane: Lane) -> None:
        """Put a lane in its place, after its waiters or what its user holds have changed."""
        priority, account, user = lane.identity
        place = None
        if lane.waiters:
            place = (self._shares.member_level(account, user), *lane.waiters[0].age)
        if place == lane.place:
            return
        accounts = self._order.setdefault(priority, {})
        if account not in accounts:
            accounts[account] = SortedKeyList(key=attrgetter("place"))
        if lane.place is not None:
            accounts[account].remove(lane)
        lane.place = place
        if place is not None:
            accounts[account].add(lane)
            return
        del self._lanes[lane.identity]
        if not accounts[account]:
            del accounts[account]
        if not accounts:
            del self._order[priority]

    def head(self) -> tuple[Standing, Waiter] | None:
        """Who is served next, passing over those at their limit."""
        shares = self._shares
        self.was_limited = False
        for priority in self._order:
            best: tuple[Standing, Waiter] | None = None
            for account, lanes in self._order[priority].items():
                lane = (
                    next(filter(self._within_limits, lanes), None)
                    if shares.has_limits
                    else lanes[0]
                )
                if lane and lane.place:
                    standing = (priority, shares.account_level(account), *lane.place)
                    if best is None or standing < best[0]:
                        best = standing, lane.waiters[0]
            if best:
                return best
        return None

    def _within_limits(self, lane: Lane) -> bool:
        request = lane.waiters[0].request
        # One that replaces a hold gives that back first, which only placing it can weigh.
        if self.replaces_a_hold or not self._shares.past_limit(request, self.amounts):
            return True
        self.was_limited = True
        return False
