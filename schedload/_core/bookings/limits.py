"""The limits on reservations: their length, and what a user or an account may have.

A reserved host counts with all its CPUs, memory and GPUs. What is held on it is not counted again.
A hold counts now, and later for as long as it is known to last.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

from schedload._core.bookings.booking import Booking, Terms, with_neighbours
from schedload._core.bookings.calendar import RESERVATIONS, Calendar
from schedload._core.changes import CALLER_SPECIFIC, Topic
from schedload._core.features.shares import (
    LIMIT,
    UNDER_A_LIMIT,
    Amounts,
    Shares,
    asked_by,
    shown,
    taken_by,
)
from schedload._core.holds.hold import Hold
from schedload._core.hosts.membership import Membership
from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import EMPTY, Attempt
from schedload._core.placement.rule import LAST_RESORT, NORMAL, Quota, Rule
from schedload._core.policy import Policy
from schedload._core.request import Part
from schedload._model.fields import RESERVED
from schedload._model.units import format_duration

# It absorbs rounding in sums of loads, and in the times at which work ends.
_ROUNDING = 1e-6
# Hosts that are too large for an even part of what is left are ranked by size, in this many steps.
_RANKS = 1000


def known_end(hold: Hold) -> float | None:
    limit = hold.request.options.get("time_limit")
    return hold.granted_at + limit if limit else hold.expires


class Standing(NamedTuple):
    """One limit at one moment."""

    # The user or the account.
    holder: Topic
    kind: str
    most: float
    # Seconds from now.
    delay: float
    # What counts for each host that the holder has reserved then, and for each other that it uses.
    reserved: Mapping[str, float]
    held: Mapping[str, float]
    total: float

    @property
    def spare(self) -> float:
        return self.most - self.total + _ROUNDING

    def topics(self) -> tuple[Topic, ...]:
        # Shorter work would not last until a later moment, so it must not wait behind this.
        return self.holder, RESERVATIONS, *([CALLER_SPECIFIC] if self.delay else [])

    def added_by(self, key: str, size: Amounts) -> float:
        """How much more counts if this host is reserved too."""
        amount: float = getattr(size, self.kind)
        return 0 if key in self.reserved else amount - self.held.get(key, 0)

    def describe(self, asked: float) -> str:
        show = partial(shown, self.kind)
        has = f"in {format_duration(self.delay)} will have" if self.delay else "has"
        return (
            f"{' '.join(self.holder)} is limited to {self.kind} = {show(self.most)}, {has}"
            f" {show(self.total)} in reserved hosts and holds, and asks for {show(asked)} more"
        )

    def quota(self, asked: float) -> Quota:
        times = max(0, int(self.spare / asked))
        name, reason = "a limit on the user or account", partial(self.describe, asked)
        return Quota(LIMIT, name, UNDER_A_LIMIT, times, reason, self.topics(), is_personal=True)


class BookingLimits:
    def __init__(self, calendar: Calendar, membership: Membership, shares: Shares) -> None:
        self._calendar, self._membership, self._shares = calendar, membership, shares

    def _size(self, key: str) -> Amounts:
        host = self._membership.last_known(key)
        get = (host.fields if host else {}).get
        return Amounts(get("cpus", 0), get("mem_total", 0), get("gpus", 0))

    def _reservations(
        self, holder: Topic, policy: Policy, start: float, end: float, now: float
    ) -> list[Booking]:
        """Those that overlap a period, the latest first."""
        kind, name = holder
        users: Iterable[str] = [name]
        if kind == "account":
            users = (one for one in self._calendar.users() if policy.account_for(one, None) == name)
        found = (one for user in users for one in self._calendar.reserved_by(user, end, now))
        return sorted((one for one in found if one.end > start), reverse=True)

    def _standings(
        self,
        holder: Topic,
        limit: Mapping[str, float],
        waiting: list[Booking],
        start: float,
        now: float,
        replacing: Hold | None = None,
    ) -> Iterator[Standing]:
        """At `start`, and whenever one of `waiting` starts. What counts never grows in between."""
        wall, size = self._calendar.wall(now), cache(self._size)
        holds = [hold for hold in self._shares.holds_of(holder) if hold is not replacing]
        active: list[Booking] = []
        for moment in sorted({start, *(max(start, one.start) for one in waiting)}):
            while waiting and waiting[-1].start <= moment:
                active.append(waiting.pop())
            active = [one for one in active if one.end > moment]
            if delay := moment - wall:
                holds = [one for one in holds if (known_end(one) or now) > now + delay + _ROUNDING]
            slots, keys = defaultdict(list), {one.key for one in active}
            for hold in holds:
                for slot in hold.slots:
                    slots[slot.host.key].append(slot)
            elsewhere = {
                key: Amounts(*taken_by(its)) for key, its in slots.items() if key not in keys
            }
            for kind, most in limit.items():
                reserved = {key: getattr(size(key), kind) for key in keys}
                held = {key: getattr(amounts, kind) for key, amounts in elsewhere.items()}
                total = sum(reserved.values()) + sum(held.values())
                yield Standing(holder, kind, most, delay, reserved, held, total)

    # Reserving

    def _over_period(self, terms: Terms, policy: Policy, now: float) -> list[Standing]:
        """The user's limits, over the longest period that these terms could be given."""
        wall, found = self._calendar.wall(now), list[Standing]()
        longest = terms.on("", wall)
        start = max(longest.start, wall)
        for holder, limit in self._shares.limits(terms.user, policy.account_for(terms.user, None)):
            reservations = self._reservations(holder, policy, start, longest.end, now)
            found += self._standings(holder, limit, reservations, start, now)
        return found

    def _asked(
        self, standings: list[Standing], bookings: list[Booking], now: float
    ) -> Iterator[tuple[Standing, float]]:
        """Each standing to which these new reservations add, and how much they add."""
        wall = self._calendar.wall(now)
        sizes = [(one.key, one.end - wall, self._size(one.key)) for one in bookings]
        for one in standings:
            asked = sum(one.added_by(key, size) for key, left, size in sizes if one.delay < left)
            if asked > _ROUNDING:
                yield one, asked

    def _excess(self, standings: list[Standing], booking: Booking, now: float) -> str | None:
        asked = self._asked(standings, [booking], now)
        return next((one.describe(amount) for one, amount in asked if amount > one.spare), None)

    def _why_too_long(self, booking: Booking, terms: Terms, now: float) -> str | None:
        """Whether a new reservation and its user's adjoining ones would pass `terms.longest`."""
        if terms.longest == math.inf:
            return None
        others = self._calendar.by_host.get(booking.key, [])
        if present := self._calendar.present(RESERVED, booking.key, now):
            if booking.start > self._calendar.wall(now):
                others = [present, *others]
            elif booking.end <= present.end:
                return None  # It only shortens the one that it replaces.
        run = with_neighbours(booking, others, terms.longest)
        length = max(one.end for one in run) - run[0].start
        # A start at once is rounded down to a whole second.
        if len(run) == 1 or length <= terms.longest + 1:
            return None
        neighbour = next(one for one in run if one is not booking)
        lasting = "have no end" if length == math.inf else f"last {format_duration(length)}"
        return (
            f"a reservation may last {format_duration(terms.longest)}, by max_reservation, and"
            f" adjoining ones count together; with {neighbour.id} this one would {lasting}"
        )

    def why_refused(self, terms: Terms, booking: Booking, policy: Policy, now: float) -> str | None:
        """Which limit a reservation would pass. `booking` is what `Calendar.fit` returned."""
        return self._why_too_long(booking, terms, now) or self._excess(
            self._over_period(terms, policy, now), booking, now
        )

    def _fitted(self, terms: Terms, keys: Iterable[str], now: float) -> list[Booking]:
        found = (self._calendar.fit(terms, key, now) for key in keys)
        return [one for one in found if isinstance(one, Booking)]

    def _rules_to_reserve(self, attempt: Attempt, terms: Terms, count: int) -> Iterator[Rule]:
        now = attempt.now
        standings = self._over_period(terms, attempt.policy, now)

        def too_long(booking: Booking) -> str | None:
            return self._why_too_long(booking, terms, now)

        def rule(condition: str, failure: str, why: Callable[[Booking], str | None]) -> Rule:
            def reason(host: HostState) -> str:
                return next(filter(None, map(why, self._fitted(terms, [host.key], now))), "")

            return Rule(
                condition,
                failure,
                f"a host with {condition}",
                lambda host: not reason(host),
                reason,
                cost=40 + len(standings),
                code=LIMIT,
                is_temporary=True,
                topics=(*{one.holder for one in standings}, RESERVATIONS, CALLER_SPECIFIC),
                is_personal=True,
            )

        def could_fit(host: HostState, table: object) -> bool:
            size = self._size(host.key)
            return all(getattr(size, one.kind) <= one.most for one in standings)

        def rank(host: HostState) -> int:
            asked = self._asked(standings, self._fitted(terms, [host.key], now), now)
            share = max((amount / one.spare for one, amount in asked), default=0)
            return NORMAL if share * count <= 1 else LAST_RESORT + int(share * _RANKS)

        if terms.longest < math.inf:
            yield rule(
                "no reservation of yours next to it, by max_reservation",
                "would pass max_reservation with an adjoining reservation of yours",
                too_long,
            )
        if standings:
            within = rule(
                "a size within your limits",
                "is too large for your limits",
                partial(self._excess, standings, now=now),
            )
            yield within._replace(could_pass_later=could_fit, rank=rank if count > 1 else None)

    def _quotas_to_reserve(self, attempt: Attempt, terms: Terms) -> Iterator[Quota]:
        """The hosts that have been chosen must fit together."""
        now = attempt.now
        if keys := [key for key, count in attempt.taken_on.items() if count]:
            standings = self._over_period(terms, attempt.policy, now)
            for one, amount in self._asked(standings, self._fitted(terms, keys, now), now):
                # A smaller host may become free.
                yield one.quota(amount)._replace(watch=lambda: _is_reservable)

    # Holding

    def _is_far_below(
        self, holder: Topic, limit: Mapping[str, float], reservations: list[Booking], asked: Amounts
    ) -> bool:
        """Whether it fits even if nothing overlaps. That spares a pick a look at every hold."""
        parts = [
            self._shares.held_by(holder),
            asked,
            *(self._size(one.key) for one in reservations),
        ]
        return all(sum(map(attrgetter(kind), parts)) <= most for kind, most in limit.items())

    def _for_hold(self, attempt: Attempt) -> Iterator[tuple[Standing, float, bool]]:
        """Each limit that reserved hosts use, what is asked of it, and whether they would do."""
        request, now = attempt.request, attempt.now
        wall = self._calendar.wall(now)
        end = wall + max((request.length or 0) - _ROUNDING, _ROUNDING)
        for holder, limit in self._shares.limits(request.caller.user, request.account):
            if not (reservations := self._reservations(holder, attempt.policy, wall, end, now)):
                continue
            asked, selections = asked_by(attempt), [one.query.selection for one in request.parts]
            if attempt.is_real and self._is_far_below(holder, limit, reservations, asked):
                continue
            takes_reserved = any(one.allow_reserved or one.reserved_by for one in selections)
            for one in self._standings(holder, limit, reservations, wall, now, attempt.replacing):
                if amount := getattr(asked, one.kind):
                    yield one, amount, bool(one.reserved and (one.delay or takes_reserved))

    # The pipeline

    def quotas(self, attempt: Attempt) -> Iterable[Quota]:
        if not self._shares.has_limits or attempt.horizon is EMPTY:
            return ()
        if terms := attempt.request.terms:
            return self._quotas_to_reserve(attempt, terms)
        taken = {key for key, count in attempt.taken_on.items() if count}
        return [
            one.quota(amount)
            for one, amount, could_serve in self._for_hold(attempt)
            if not (could_serve and taken <= one.reserved.keys())
        ]

    def rules(self, attempt: Attempt, part: Part) -> Iterable[Rule]:
        if terms := attempt.request.terms:
            return self._rules_to_reserve(attempt, terms, part.slots)
        if not self._shares.has_limits or attempt.horizon is EMPTY:
            return ()
        return [
            _only_reserved(one, amount)
            for one, amount, could_serve in self._for_hold(attempt)
            if could_serve and amount > one.spare
        ]


def _is_reservable(host: HostState) -> bool:
    return bool(host.fields.get("reservable"))


def _only_reserved(standing: Standing, asked: float) -> Rule:
    holder = f"{' '.join(standing.holder)}, whose limit is used up"
    return Rule(
        f"a reservation of {holder}",
        f"is not reserved by {holder}",
        f"a host reserved by {holder}",
        lambda host: host.key in standing.reserved,
        lambda host: standing.describe(asked),
        code=LIMIT,
        is_temporary=True,
        topics=standing.topics(),
        is_personal=True,
    )
