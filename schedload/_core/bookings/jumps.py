"""What becomes of bookings when the farm's time jumps, or a chooser starts after a long stop."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from schedload._core.bookings.booking import Booking, Terms, in_force
from schedload._core.bookings.calendar import Calendar, read_booking, record_of
from schedload._core.bookings.words import in_words
from schedload._core.clock import TOLERANCE
from schedload._core.effects import Effects
from schedload._core.hosts.membership import Membership
from schedload._core.hosts.table import HostTable
from schedload._core.work import finish
from schedload._model.fields import CLOSURES, Fields, reopened
from schedload._model.sentences import sentence


def _passed_key(booking: Booking) -> str:
    return f"booking/{booking.key}/passed/{booking.kind}/{booking.id}"


class Jumps:
    def __init__(
        self, calendar: Calendar, table: HostTable, membership: Membership, effects: Effects
    ) -> None:
        self._calendar, self._table = calendar, table
        self._membership, self._effects = membership, effects
        # By kind and key, the id of the last one made to start at once, if it was given no date.
        self._undated: dict[tuple[str, str], str | None] = {}
        # Those that the last stop or jump forwards started or ended. The time may come back.
        self._passed: list[Booking] = []

    def restore(self, stored: dict[str, dict[str, Any]], now: float) -> None:
        """Call this after the calendar is restored, and before its first tick."""
        records = stored["booking"].values()
        self._passed = [read_booking(record) for record in records if record.get("passed")]
        for record in stored["clock"].values():
            if self._calendar.wall(now) - record["time"] > TOLERANCE:
                self._keep_passed(record["time"], now)

    def note_terms(self, booking: Booking, terms: Terms, now: float) -> None:
        """Call this before making a booking, so that one with no date can keep its length."""
        if booking.start <= self._calendar.wall(now):
            self._undated[booking.kind, booking.key] = None if terms.is_dated else booking.id

    def _in_force_at(self, wall: float) -> list[Booking]:
        """Each has the start that its host's fields give, even if that is later."""
        found = []
        for key in self._table.names:
            fields = self._membership.closure_fields(key)
            for one in filter(None, (in_force(fields, kind, key, wall) for kind in CLOSURES)):
                found.append(one._replace(start=fields.get(f"{one.kind}_at", 0)))
        return found

    def _hand_over(self, booking: Booking, fields: Fields, now: float) -> None:
        self._calendar.set_pending(booking.kind, booking.key, fields, now)
        self._effects.hand_overs.append(booking.key)

    def follow(self, seconds: float, now: float) -> None:
        """The farm's time has just moved. What was dated by the wrong time keeps its length."""
        wall = self._calendar.wall(now)
        before = wall - seconds
        if seconds < 0:
            self._bring_back(before, now)
        for old in self._in_force_at(before):
            is_undated = self._undated.get((old.kind, old.key)) == old.id
            if is_undated or old.start > wall + TOLERANCE:
                moved = old._replace(start=old.start + seconds, end=old.end + seconds)
                self._hand_over(old, moved.fields(), now)
        if seconds > 0:
            self._keep_passed(before, now)
        finish(self._calendar.tick(now))

    def _keep_passed(self, before: float, now: float) -> None:
        """Keep the bookings that are about to start or end because it is no longer `before`."""
        wall = self._calendar.wall(now)
        ended = [one for one in self._in_force_at(before) if one.end <= wall]
        self._set_passed(
            [*ended, *takewhile(lambda one: one.start <= wall, self._calendar.upcoming)]
        )

    def _set_passed(self, bookings: list[Booking]) -> None:
        changes = self._effects.changes
        changes |= dict.fromkeys(map(_passed_key, self._passed))
        changes |= {_passed_key(one): record_of(one) | {"passed": True} for one in bookings}
        self._passed = bookings

    def _bring_back(self, before: float, now: float) -> None:
        """The time has come back from `before`, so book again what it started or ended too soon."""
        wall, passed = self._calendar.wall(now), self._passed
        self._set_passed([one for one in passed if one.end <= wall])
        for one in passed:
            if one.end <= wall or one.key not in self._table.names:
                continue
            present = self._calendar.present(one.kind, one.key, now)
            if not (present and present.id == one.id):
                is_due_back = one.end <= before  # Otherwise someone has ended it.
            elif is_due_back := one.start > wall:
                self._hand_over(one, reopened(one.kind), now)
            elif one.end <= before:  # Its reporter may have ended it, and not told us yet.
                self._hand_over(one, one.fields(), now)
            if is_due_back:
                self._calendar.store(one)
                text = sentence(in_words(one), " stands again, since the time has come back")
                name = self._table.name_of(one.key)
                self._effects.note("clock", sentence(f"on {name}, ", text))
                self._calendar.note_event("book", one.key, None, text)
