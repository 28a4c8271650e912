"""One reservation or drain of one host, and whether a new one fits among the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from hashlib import blake2s
from typing import NamedTuple

from schedload._model.fields import CLOSURES, DRAINED, RESERVED, Fields
from schedload._model.sentences import LAST_DATE
from schedload._model.units import HOUR

# A user's reservations count as one if the gap between them is less than this part of the longest
# that is allowed, and less than an hour.
_TRIVIAL_GAP = 1 / 4


def _derived_id(kind: str, key: str, user: str, start: float) -> str:
    """The id of a booking that was given none. Every chooser derives the same one."""
    return kind[0] + blake2s(f"{key} {user} {int(start)}".encode(), digest_size=5).hexdigest()


def numbered(name: str | None, index: int, count: int) -> str | None:
    """One command's bookings of several hosts have the ids NAME.1, NAME.2 and so on."""
    return f"{name}.{index + 1}" if name and count > 1 else name


class Booking(NamedTuple):
    start: float
    # Infinite if it has no end.
    end: float
    # RESERVED or DRAINED.
    kind: str
    key: str
    user: str
    # The value of the host's `reserved` or `drained` field.
    text: str
    id: str

    @property
    def until(self) -> float | None:
        return self.end if self.end < math.inf else None

    @property
    def noun(self) -> str:
        return "drain" if self.kind == DRAINED else "reservation"

    def fields(self) -> Fields:
        is_derived = self.id == _derived_id(self.kind, self.key, self.user, self.start)
        values = self.text, self.user, self.start, None if is_derived else self.id, self.until
        return dict(zip(CLOSURES[self.kind], values, strict=True))

    def overlaps(self, other: Booking) -> bool:
        return self.start < other.end and other.start < self.end

    def is_reservation_of(self, user: str) -> bool:
        return self.kind == RESERVED and self.user == user

    def is_named(self, name: str) -> bool:
        return self.id == name or self.id.startswith(name + ".")


def in_force(fields: Fields, kind: str, key: str, wall: float) -> Booking | None:
    """The reservation or drain that a host's fields describe, unless it has run out."""
    if not fields.get(kind):
        return None
    text, user, start, name, until = map(fields.get, CLOSURES[kind])
    user, start = str(user or ""), start or 0
    name = str(name or _derived_id(kind, key, user, start))
    # It is in force, even if it was dated by a clock that is ahead of ours.
    booking = Booking(min(start, wall), until or math.inf, kind, key, user, str(text), name)
    return booking if booking.end > wall else None


class Terms(NamedTuple):
    """What a caller asks for, on whichever host."""

    kind: str
    user: str
    text: str
    id: str | None = None
    # None is at once.
    start: float | None = None
    until: float | None = None
    duration: float | None = None
    if_free: bool = False
    # The cap on a reservation that is given no end.
    longest: float = math.inf

    @property
    def has_end(self) -> bool:
        return self.until is not None or self.duration is not None

    @property
    def is_dated(self) -> bool:
        """Whether it names a time of day, and not only a length."""
        return self.start is not None or self.until is not None

    def on(self, key: str, wall: float) -> Booking:
        begins = wall if self.start is None else self.start
        end = self.until or round(begins + (self.duration or self.longest), 3)
        end = min(end, LAST_DATE) if self.has_end else end
        start = int(wall) if self.start is None else self.start
        name = self.id or _derived_id(self.kind, key, self.user, start)
        return Booking(start, end, self.kind, key, self.user, self.text, name)


class Overlap(NamedTuple):
    booking: Booking
    # When the same length would fit, if ever.
    next_free: float


def _is_in_the_way(old: Booking, new: Booking, terms: Terms, wall: float) -> bool:
    """Whether `old` blocks `new`, which overlaps it.

    A drain may overlap a reservation, and can always start now.
    """
    if old.kind == DRAINED:
        # A drain with no end says nothing of when the host will be back.
        has_ends = old.end < math.inf and (new.kind == RESERVED or new.end < math.inf)
        return new.start > wall and has_ends
    if new.kind == DRAINED:
        return False
    if old.user != new.user or new.start > wall:
        return True
    # A reservation replaces its user's present one. With no end, it runs on through their bookings.
    return terms.if_free if old.start <= wall else terms.has_end


def with_neighbours(new: Booking, others: Sequence[Booking], longest: float) -> list[Booking]:
    """A reservation and those of `others` that count as one with it, in order of their starts."""
    gap, run, end = min(longest * _TRIVIAL_GAP, HOUR), list[Booking](), -math.inf
    for one in sorted([new, *(one for one in others if one.is_reservation_of(new.user))]):
        if one.start >= end + gap:
            if new in run:
                break
            run = []
        run.append(one)
        end = max(end, one.end)
    return run


def fit(terms: Terms, key: str, others: Sequence[Booking], wall: float) -> Booking | Overlap:
    """The booking, cut short if it has no end of its own. `others` are in order of their starts."""
    new = terms.on(key, wall)
    first = next(
        (old for old in others if old.overlaps(new) and _is_in_the_way(old, new, terms, wall)), None
    )
    if first is None:
        return new
    if not terms.has_end and first.start > max(new.start, wall):
        return new._replace(end=first.start)
    length, free = new.end - max(new.start, wall), first.end
    for old in others:
        later = new._replace(start=free, end=free + length)
        is_reached = old.overlaps(later) and (terms.has_end or old.start <= free)
        if is_reached and _is_in_the_way(old, later, terms, wall):
            free = old.end
    return Overlap(first, free)
