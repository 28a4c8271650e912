"""Showing reservations and drains, and what is still running in their way."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.bookings.booking import Booking
from schedload._core.bookings.rules import near_until
from schedload._core.holds.hold import Hold
from schedload._core.work import Stream
from schedload._model.fields import RESERVED, comment_in

if TYPE_CHECKING:
    from schedload._model.messages import ReservationRow, Running
    from schedload._wire import Message

_SETTLING_SECONDS = 2


def _runs_into(hold: Hold, booking: Booking, wall: float, now: float) -> bool:
    if booking.kind == RESERVED and hold.user == booking.user:
        return False
    if booking.start <= wall:
        return True
    limit = hold.request.options.get("time_limit")
    ends_at = hold.granted_at + limit if limit else hold.expires
    return booking.start < (near_until(wall) if ends_at is None else wall + ends_at - now)


def _running(service: Service, booking: Booking, now: float) -> list[Running]:
    """Holds; and once it has started, the busy processes of those who have no hold there."""
    wall, holds = service.farm.calendar.wall(now), service.farm.listings.holds_on(booking.key)
    found: list[Running] = [
        {
            "user": hold.user,
            "key": hold.key,
            "jobs": hold.job_ids,
            "pid": None,
            "command": hold.request.options.get("command") or hold.request.comment,
        }
        for hold in holds
        if _runs_into(hold, booking, wall, now)
    ]
    if booking.start <= wall and (reporter := service.reporters.get(booking.key)):
        known = {hold.user for hold in holds} | {booking.kind == RESERVED and booking.user}
        found += [
            {
                "user": one["user"],
                "key": None,
                "jobs": [],
                "pid": one["pid"],
                "command": one["command"],
            }
            for one in reporter.processes(with_large=False)
            if one["user"] not in known
        ]
    return found


def booking_row(service: Service, booking: Booking, now: float) -> ReservationRow:
    return {
        "id": booking.id,
        "hostname": service.farm.listings.names.get(booking.key, booking.key),
        "user": booking.user,
        "from": booking.start,
        "until": booking.until,
        "comment": comment_in(booking.text),
        "kind": booking.noun,
        "running": _running(service, booking, now),
    }


async def reservations(session: Session, frame: Message, now: float) -> Message:
    """With `mine`, the caller's own reservations, whether or not they have started."""
    service, farm = session.service, session.service.farm
    with trio.move_on_after(_SETTLING_SECONDS):
        while farm.is_settling:  # Owners have yet to say what they hold.
            await trio.sleep(0.05)
    selection = await session.read_selection(frame)
    user, selection = selection.reserved_by, selection._replace(reserved_by=None)
    is_selected, now = farm.listings.is_selected(selection), service.now()

    def rows() -> Stream[ReservationRow]:
        for key in selection.among or list(farm.listings.names):
            bookings = farm.calendar.on_host(key, now)
            if bookings and (host := farm.listings.last_known(key)) and is_selected(host):
                for one in bookings:
                    is_meant = user is None or (one.user, one.kind) == (user, RESERVED)
                    yield booking_row(service, one, now) if is_meant else None
            yield None

    await session.send_rows(rows())
    return {"op": "ok"}
