"""Changing the period or the comment of a booking, on all its hosts or on none."""

from __future__ import annotations

from collections.abc import Sequence

from schedload._core.bookings.booking import Booking, Terms
from schedload._core.bookings.calendar import Calendar
from schedload._core.bookings.desk import Desk
from schedload._core.bookings.words import in_words
from schedload._model.errors import Error, RefusedError
from schedload._model.sentences import sentence


def put_back(
    calendar: Calendar, old: Sequence[Booking], new: Sequence[Booking], now: float
) -> None:
    for booking in new:
        calendar.cancel(booking, now)
    for booking in old:
        calendar.add(booking, now)


def change(
    calendar: Calendar, desk: Desk, changes: Sequence[tuple[Booking, Terms]], now: float
) -> list[Booking]:
    """Put each booking on its new terms, or raise and leave all as they were.

    It is one step, so no waiter gets a host in between. The caller then serves the queue.
    """
    old, new = [booking for booking, _ in changes], list[Booking]()
    for booking in old:
        calendar.cancel(booking, now)
    try:
        for booking, terms in changes:
            fitted = desk.fit(terms, booking.key, now)
            if other := desk.displaced(fitted, now):
                raise RefusedError(sentence("it would take the place of ", in_words(other)))
            calendar.add(fitted, now)
            new.append(fitted)
    except Error as error:
        put_back(calendar, old, new, now)
        error.args = (sentence(error.args[0], "; nothing is changed"),)
        raise
    return new
