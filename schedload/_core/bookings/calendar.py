"""The bookings that have yet to start, and the changes that reporters have yet to store."""

from __future__ import annotations

import math
from collections import Counter
from itertools import takewhile
from typing import Any

from sortedcontainers import SortedList

from schedload._core.bookings.booking import Booking, Overlap, Terms, fit, in_force
from schedload._core.bookings.words import in_words
from schedload._core.changes import CALLER_SPECIFIC, Changes
from schedload._core.effects import Effects
from schedload._core.hosts.membership import Membership
from schedload._core.hosts.table import HostTable
from schedload._core.nested import remove_from
from schedload._core.timers import Timers
from schedload._core.work import Pace, Work
from schedload._model.errors import RefusedError
from schedload._model.fields import CLOSURES, DRAINED, RESERVED, Fields, reopened
from schedload._model.sentences import sentence

MAX_BOOKINGS = 100_000
MAX_ON_A_HOST = 1000
# The topic of a refusal that the end of a reservation could lift.
RESERVATIONS = ("rule", "reservations")
# For each kind of booking, the events of its start and its end.
EVENTS = {RESERVED: ("reserve", "release"), DRAINED: ("drain", "undrain")}
# For each kind of booking, the kind of record that holds its pending fields in the store.
_PENDING_KINDS = {RESERVED: "reserve", DRAINED: "drain"}


def _store_key(booking: Booking) -> str:
    return f"booking/{booking.key}/{booking.start}/{booking.id}"


def record_of(booking: Booking) -> dict[str, Any]:
    return {
        "start": booking.start,
        "end": booking.until,
        "kind": booking.kind,
        "key": booking.key,
        "user": booking.user,
        "text": booking.text,
        "id": booking.id,
    }


def read_booking(record: dict[str, Any]) -> Booking:
    return Booking(
        start=record["start"],
        end=record["end"] or math.inf,
        kind=record["kind"],
        key=record["key"],
        user=record["user"],
        text=record["text"],
        id=record["id"],
    )


class Calendar:
    def __init__(
        self, table: HostTable, membership: Membership, effects: Effects, changes: Changes
    ) -> None:
        self._table, self._membership = table, membership
        self._effects, self._changes = effects, changes
        # Those that have yet to start, in order: all of them, and by the host's key.
        self.upcoming: SortedList[Booking] = SortedList()
        self.by_host: dict[str, list[Booking]] = {}
        self.by_user: Counter[str] = Counter()
        # Each user's upcoming reservations, in order.
        self._booked_by: dict[str, SortedList[Booking]] = {}
        # The reservation that each host's fields describe: by the host's key, and by its user too.
        self._reserved: dict[str, Booking] = {}
        self._reserved_by: dict[str, dict[str, Booking]] = {}
        self._reserved_ends: Timers[str] = Timers()
        membership.on_new_fields = self._note_fields
        # Counts the bookings that have been made.
        self.version = 0
        # The last answer of `last_start_before`, with the moments between which it holds.
        self._last_start: tuple[float | None, float, float] = (None, 0, 0)
        # By kind and key, the fields that are in force although the reporter does not have them.
        self._pending: dict[tuple[str, str], Fields] = {}
        self._pending_ends: Timers[tuple[str, str]] = Timers()
        # Reservations that a reporter is being asked for. Meanwhile nobody else gets the host.
        self._asked: dict[str, Booking] = {}
        # While the time is in doubt, the seconds by which it may be about to move.
        self.possible_jump: float = 0

    def wall(self, now: float) -> float:
        return now + self._effects.wall_offset

    # These only read.

    def present(self, kind: str, key: str, now: float) -> Booking | None:
        return in_force(self._membership.closure_fields(key), kind, key, self.wall(now))

    def on_host(self, key: str, now: float) -> list[Booking]:
        """Present and future, in order of their starts."""
        fields, wall = self._membership.closure_fields(key), self.wall(now)
        present = sorted(filter(None, (in_force(fields, kind, key, wall) for kind in CLOSURES)))
        return present + self.by_host.get(key, [])

    def last_start_before(self, moment: float) -> float | None:
        start, after, through = self._last_start
        if not after < moment <= through:
            upcoming, count = self.upcoming, self.upcoming.bisect_left((moment,))  # type: ignore[arg-type]
            start = upcoming[count - 1].start if count else None
            through = upcoming[count].start if count < len(upcoming) else math.inf
            self._last_start = start, start or 0, through
        return start

    def named(self, name: str, now: float) -> Work[list[Booking]]:
        found, pace = [], Pace()
        for key in list(self._table.names):
            bookings = self.on_host(key, now)
            found += [one for one in bookings if one.is_named(name)]
            if pace.is_due(8 + 3 * len(bookings)):
                yield
        return found

    def fit(self, terms: Terms, key: str, now: float) -> Booking | Overlap:
        return fit(terms, key, self.on_host(key, now), self.wall(now))

    def users(self) -> set[str]:
        """Those who have a reservation, present or to come."""
        return self._reserved_by.keys() | self._booked_by.keys()

    def reserved_by(self, user: str, before: float, now: float) -> list[Booking]:
        """A user's present reservations, and those that start before this time."""
        wall, present = self.wall(now), self._reserved_by.get(user, {}).values()
        booked = takewhile(lambda one: one.start < before, self._booked_by.get(user, ()))
        return [*(one._replace(start=wall) for one in present if one.end > wall), *booked]

    def pending(self, key: str) -> dict[str, Fields]:
        """The fields that a host's reporter has yet to store, by the kind of booking."""
        return {kind: its for kind in CLOSURES if (its := self._pending.get((kind, key)))}

    def is_upcoming(self, booking: Booking) -> bool:
        return booking in self.by_host.get(booking.key, ())

    # Changes

    def restore(self, stored: dict[str, dict[str, Any]], now: float) -> None:
        for record in stored["booking"].values():
            if not record.get("passed"):  # `Jumps` keeps those.
                self._enter(read_booking(record))
        for kind, stored_as in _PENDING_KINDS.items():
            for key, fields in stored[stored_as].items():
                self.set_pending(kind, key, fields, now)

    def add(self, booking: Booking, now: float) -> None:
        """Add the booking that `fit()` returned."""
        if booking.start <= self.wall(now):
            self.set_pending(booking.kind, booking.key, booking.fields(), now)
            return
        is_limited = booking.kind == RESERVED  # So that users cannot crowd out maintenance.
        if is_limited and len(self.upcoming) >= MAX_BOOKINGS:
            raise RefusedError(f"the farm may have {MAX_BOOKINGS:,} bookings")
        if is_limited and len(self.by_host.get(booking.key, ())) >= MAX_ON_A_HOST:
            raise RefusedError(f"a host may have {MAX_ON_A_HOST:,} bookings")
        self.store(booking)

    def store(self, booking: Booking) -> None:
        """Keep it until the tick that starts it, whatever the limits."""
        self._enter(booking)
        self._effects.changes[_store_key(booking)] = record_of(booking)
        self._effects.durable = True

    def _enter(self, booking: Booking) -> None:
        self.upcoming.add(booking)
        self.version += 1
        # This user's waiters must start to allow for their own bookings.
        if booking.user not in self.by_user:
            self._changes.announce(CALLER_SPECIFIC)
        self.by_user[booking.user] += 1
        if booking.kind == RESERVED:
            self._booked_by.setdefault(booking.user, SortedList()).add(booking)
        self._set_bookings(booking.key, sorted([*self.by_host.get(booking.key, ()), booking]))

    def _remove(self, booking: Booking) -> None:
        self.upcoming.remove(booking)
        self.by_user[booking.user] -= 1
        if not self.by_user[booking.user]:
            del self.by_user[booking.user]
        if booking.kind == RESERVED:
            self._booked_by[booking.user].remove(booking)
            if not self._booked_by[booking.user]:
                del self._booked_by[booking.user]
            self._changes.announce(RESERVATIONS)
        self._set_bookings(
            booking.key, [one for one in self.by_host[booking.key] if one != booking]
        )
        self._effects.changes[_store_key(booking)] = None
        self._effects.durable = True

    def _note_fields(self, key: str) -> None:
        """Keep the index of present reservations in step with a host's fields."""
        old = self._reserved.get(key)
        new = in_force(self._membership.closure_fields(key), RESERVED, key, wall=0)
        if new == old:
            return
        if old:
            del self._reserved[key]
            remove_from(self._reserved_by, old.user, key)
            self._reserved_ends.cancel(key)
        if new:
            self._reserved[key] = self._reserved_by.setdefault(new.user, {})[key] = new
            self._reserved_ends.set(key, new.end)
        self._changes.announce(RESERVATIONS)

    def _set_bookings(self, key: str, bookings: list[Booking]) -> None:
        self.by_host[key], self._last_start = bookings, (None, 0, 0)
        if not bookings:
            del self.by_host[key]
        if host := self._table.hosts.get(key):
            self._table.changed(host)

    def cancel(self, booking: Booking, now: float) -> None:
        """Cancel a booking, even after its start. One that is over or replaced is left alone."""
        present = self.present(booking.kind, booking.key, now)
        if self.is_upcoming(booking):
            self._remove(booking)
        elif present and (present.id, present.user) == (booking.id, booking.user):
            self.set_pending(booking.kind, booking.key, reopened(booking.kind), now)

    def set_pending(self, kind: str, key: str, fields: Fields | None, now: float) -> None:
        """Keep fields in force until the host's reporter has stored them. Then pass None."""
        self._pending_ends.cancel((kind, key))
        if fields is None:
            self._pending.pop((kind, key), None)
        else:
            self._pending[kind, key] = fields
            if until := fields.get(f"{kind}_until"):
                self._pending_ends.set((kind, key), until)
        self._effects.changes[f"{_PENDING_KINDS[kind]}/{key}"] = fields
        self._effects.durable = True
        self._set_overlay(key, now)

    def set_asked(self, booking: Booking, now: float, *, is_asked: bool) -> None:
        if is_asked:
            self._asked[booking.key] = booking
        elif self._asked.get(booking.key) is booking:
            del self._asked[booking.key]
        self._set_overlay(booking.key, now)

    def _set_overlay(self, key: str, now: float) -> None:
        overlay: Fields = {}
        for fields in self.pending(key).values():
            overlay |= fields
        if key in self._asked:
            overlay |= self._asked[key].fields()
        self._membership.set_overlay(key, overlay, now)

    def drop_outdated(self, key: str, stored: Fields, now: float) -> None:
        """A joining host may have been reserved or drained through another chooser meanwhile.

        Then a pending release must not end that reservation, nor a pending drain cut that drain.
        """
        for kind, fields in self.pending(key).items():
            host, wall = self._membership.last_known(key), self.wall(now)
            if host and any(host.stored.get(one) != stored.get(one) for one in CLOSURES[kind]):
                ours, its = in_force(fields, kind, key, wall), in_force(stored, kind, key, wall)
                is_shorter_drain = kind == DRAINED and ours and its and ours.end < its.end
                if is_shorter_drain or fields == reopened(RESERVED):
                    self.set_pending(kind, key, None, now)

    def forget(self, key: str, now: float) -> None:
        for booking in self.by_host.get(key, ()):
            self._remove(booking)
        for kind in self.pending(key):
            self.set_pending(kind, key, None, now)

    # Time

    def tick(self, now: float) -> Work[None]:
        """Starts go first, so that no waiter gets a host between two bookings that adjoin."""
        wall, pace = self.wall(now), Pace()
        while self.upcoming and self.upcoming[0].start <= wall:
            self._start(self.upcoming[0], now)
            if pace.is_due(300):
                yield
        for kind, key in self._pending_ends.due(wall):
            self.set_pending(kind, key, reopened(kind), now)
            self.note_event(EVENTS[kind][1], key, None, "its time was up")
            if pace.is_due(200):
                yield
        for _ in self._reserved_ends.due(wall):  # The fields of a host that is down do not change.
            self._changes.announce(RESERVATIONS)

    def start_adjoining(self, key: str, end: float, now: float) -> None:
        """A reporter has just ended a booking. Leave no gap before one that adjoins."""
        for booking in self.by_host.get(key, ()):
            if booking.start <= end:
                self._start(booking, now)

    def _start(self, booking: Booking, now: float) -> None:
        self._remove(booking)
        kind, key = booking.kind, booking.key
        present = self.present(kind, key, now)
        if booking.end <= self.wall(now):
            missed = sentence(in_words(booking), " was over before this chooser could start it")
            self._effects.note("missed", sentence(f"on {self._table.name_of(key)}, ", missed))
            self.note_event("unbook", key, None, missed)
            return
        is_anothers = present and kind == RESERVED and present.user != booking.user
        if present and present.end >= booking.end and not is_anothers:
            # Keep the present one, which lasts longer.
            self.note_event("unbook", key, None, f"{booking.id} became part of {present.id}")
            return
        if present and is_anothers and present.end > booking.start:
            text = f"{present.user}'s reservation gave way to the booking {booking.id}"
            self.note_event("release", key, None, text)
        self.set_pending(kind, key, booking.fields(), now)
        self.note_event(EVENTS[kind][0], key, booking.user, booking.text)

    def note_event(self, event: str, key: str, user: str | None, text: str) -> None:
        self._effects.record_event(event, self._table.name_of(key), text, user)
        self._effects.hand_overs.append(key)
