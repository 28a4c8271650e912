"""What bookings add to the pipeline.

Work of known length is kept off a host that is booked before it would end. Other work takes a
host last if a booking is near. Both are asked of the index as `Selection.unbooked`.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import islice

from schedload._core.bookings.booking import Booking, Overlap, Terms
from schedload._core.bookings.calendar import Calendar
from schedload._core.changes import CALLER_SPECIFIC
from schedload._core.holds.hold import Slot
from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import EMPTY, NOW, Attempt
from schedload._core.placement.pipeline import PartRules
from schedload._core.placement.rule import BOOKED_SOON, NORMAL, Rule
from schedload._core.policy import Policy
from schedload._core.request import Part, Query, Request, Selection, Unbooked
from schedload._core.work import Work
from schedload._model.fields import DRAINED, RESERVED
from schedload._model.units import HOUR, MINUTE, format_duration

# A booking is near from an hour before its start. That limit moves in steps of 5 minutes, so
# that the index can reuse a view.
_NEAR_SECONDS = HOUR
_NEAR_STEP = 5 * MINUTE
_MOST_NAMED = 3
# Seconds. Work that ends as a booking begins must not seem to overlap it.
_ROUNDING = 1e-6
# This many rules and queries are cached, since making them would add a tenth to a pick.
_KEPT = 64
_UNBOOKED = "unbooked"

_RESERVABLE = Rule(
    "reservable",
    "is not reservable",
    "a host that is reservable",
    lambda host: host.fields.get("reservable"),
    lambda host: "its reporter does not have reservable=1",
    lambda host, table: "reservable" in host.dynamic,
)
_DUE_BACK = Rule(
    "no drain without an end",
    "is drained with no end",
    "a host that is not drained",
    lambda host: host.undrained or "drained_until" in host.fields,
    lambda host: f"drained: {host.fields['drained']}",
)


def near_until(wall: float) -> float:
    return math.ceil((wall + _NEAR_SECONDS) / _NEAR_STEP) * _NEAR_STEP


def _describe(booking: Booking) -> str:
    return f"{booking.user} has booked a {booking.noun} ({booking.id})"


def _no_booking(when: str, first: Callable[[HostState], Booking | None]) -> Rule:
    """`first` gives the booking that closes a host, if one does."""
    return Rule(
        f"no booking {when}",
        f"is booked {when}",
        f"a host that is not booked {when}",
        lambda host: not first(host),
        lambda host: _describe(booking) if (booking := first(host)) else "it had one",
        cost=3,
    )


@lru_cache(_KEPT)
def _narrowed(unbooked: Unbooked, query: Query) -> Query:
    return query._replace(selection=query.selection._replace(unbooked=unbooked))


class BookingRules:
    def __init__(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self._avoiding = lru_cache(_KEPT)(self._make_avoiding)

    def _length(self, request: Request, now: float) -> float | None:
        """How long it would have its hosts from now, if that is known."""
        if not (terms := request.terms):
            return request.length
        if terms.start:
            return None
        return terms.until - self._calendar.wall(now) if terms.until else terms.duration

    def _to_keep_off(
        self, user: str, length: float | None, selection: Selection, now: float
    ) -> Unbooked | None:
        """The bookings that matter to some work, in a form that many requests have in common."""
        calendar = self._calendar
        wall = calendar.wall(now)
        through = calendar.last_start_before(
            wall + length - _ROUNDING if length else near_until(wall)
        )
        if through is None:
            return None
        return Unbooked(through, user if user in calendar.by_user else "", selection.allow_reserved)

    def _first_in_the_way(self, unbooked: Unbooked) -> Callable[[HostState], Booking | None]:
        (through, user, allow_reserved), by_host = unbooked, self._calendar.by_host

        def first(host: HostState) -> Booking | None:
            for one in by_host.get(host.key, ()):
                if one.start > through:
                    break
                if one.kind == DRAINED or not (allow_reserved or one.user == user):
                    return one
            return None

        return first

    def unbooked(self, query: Query, policy: Policy) -> Iterable[Rule]:
        if query.selection.unbooked:
            first = self._first_in_the_way(query.selection.unbooked)
            yield _no_booking("before the work would end", first)._replace(code=_UNBOOKED)

    def by_length(self, attempt: Attempt, query: Query) -> Query:
        request, now = attempt.request, attempt.now
        if not self._calendar.by_host or attempt.horizon is EMPTY:
            return query
        length = self._length(request, now)
        unbooked = length and self._to_keep_off(request.caller.user, length, query.selection, now)
        if not unbooked:
            return query
        if CALLER_SPECIFIC not in attempt.topics:
            attempt.topics += (CALLER_SPECIFIC,)
        return _narrowed(unbooked, query)

    def rules(self, attempt: Attempt, part: Part) -> Iterable[Rule]:
        request = attempt.request
        rules = self._to_reserve(attempt, request.terms) if request.terms else []
        if self._calendar.by_host and attempt.horizon is NOW:
            user, selection, now = request.caller.user, part.query.selection, attempt.now
            is_unknown = not self._length(request, now)
            if is_unknown and (unbooked := self._to_keep_off(user, None, selection, now)):
                rules.append(self._avoiding(unbooked))
        if self._calendar.possible_jump > 0 and attempt.horizon is not EMPTY:
            rules.append(self._unbooked_after_jump(attempt, part.query.selection))
        return rules

    def _unbooked_after_jump(self, attempt: Attempt, selection: Selection) -> Rule:
        """While the time is in doubt, keep work off a host that is booked by the later time too."""
        start = self._calendar.wall(attempt.now) + self._calendar.possible_jump
        end = start + (self._length(attempt.request, attempt.now) or 0)
        is_allowed = {DRAINED: selection.allow_drained, RESERVED: selection.allow_reserved}

        def first(host: HostState) -> Booking | None:
            bookings = self._calendar.by_host.get(host.key, ())
            closing = (one for one in bookings if not is_allowed[one.kind])
            return next((one for one in closing if one.start <= end and one.end > start), None)

        rule = _no_booking("by the chooser's clock, which is in doubt", first)
        return rule._replace(is_temporary=True)

    def _make_avoiding(self, unbooked: Unbooked) -> Rule:
        first = self._first_in_the_way(unbooked)
        return Rule(
            "no booking soon",
            "is booked soon",
            "a host that is not booked soon",
            test=lambda host: True,  # It only ranks hosts, and closes none.
            actual=lambda host: "",
            cost=3,
            rank=lambda host: BOOKED_SOON if first(host) else NORMAL,
            normal_hosts=partial(_narrowed, unbooked),
        )

    def _to_reserve(self, attempt: Attempt, terms: Terms) -> list[Rule]:
        def overlap(host: HostState) -> Overlap | None:
            found = self._calendar.fit(terms, host.key, attempt.now)
            return found if isinstance(found, Overlap) else None

        is_free = Rule(
            "no other booking at that time",
            "is booked at that time",
            "a host that is not booked at that time",
            lambda host: not overlap(host),
            lambda host: _describe(found.booking) if (found := overlap(host)) else "it had one",
            cost=30,
            code="booked",
            is_temporary=True,
            topics=(CALLER_SPECIFIC,),
        )
        return [_RESERVABLE, _DUE_BACK, is_free] if terms.start else [_RESERVABLE, is_free]

    def _in_words(self, host: HostState, booking: Booking, now: float) -> str:
        left = format_duration(booking.start - self._calendar.wall(now))
        return f"on {host.name}, {_describe(booking)} that starts in {left}"

    def in_the_way(
        self, request: Request, slots: list[Slot], seconds: float, now: float
    ) -> str | None:
        """Which booking a request's slots would run into, if they lasted so long."""
        user, pending = request.caller.user, iter(slots)
        # A hold that was restored or adopted has no parts.
        for part in request.parts or [Part(Query(), len(slots))]:
            hosts = [slot.host for slot in islice(pending, part.slots)]
            if unbooked := self._to_keep_off(user, seconds, part.query.selection, now):
                first = self._first_in_the_way(unbooked)
                for host in hosts:
                    if booking := first(host):
                        return self._in_words(host, booking, now)
        return None

    def notes(self, part: PartRules, *, is_refused: bool) -> Work[list[str]]:
        """For `explain`: the soonest bookings on hosts that a request could otherwise have."""
        attempt, selection = part.attempt, part.part.query.selection
        now, length = attempt.now, self._length(attempt.request, attempt.now)
        unbooked = self._to_keep_off(attempt.request.caller.user, length, selection, now)
        if not unbooked or (is_refused and not length):
            return []
        first, found = self._first_in_the_way(unbooked), []
        rules = part.compiled.matching_rules + part.compiled.room_rules
        tests = [rule.test for rule in rules if rule.code != _UNBOOKED]
        for host in filter(None, map(attempt.table.hosts.get, list(self._calendar.by_host))):
            if (booking := first(host)) and all(test(host) for test in tests):
                found.append((booking, host))
            if attempt.pace.is_due(part.cost):
                yield
        outcome = "so that host ranks last for work of unknown length"
        if length:
            outcome = f"and this work may take {format_duration(length)}"
        return [
            f"{self._in_words(host, booking, now)}, {outcome}"
            for booking, host in heapq.nsmallest(_MOST_NAMED, found, key=lambda pair: pair[0])
        ]
