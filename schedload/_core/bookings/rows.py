"""Listing reservations and drains, with the work that runs into them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from schedload._core.bookings.booking import Booking
from schedload._core.bookings.limits import known_end
from schedload._core.bookings.rules import near_until
from schedload._core.holds.hold import Hold
from schedload._core.request import Selection
from schedload._core.state import FarmState
from schedload._core.work import Stream
from schedload._model.command_lines import command_and_comment
from schedload._model.fields import Fields, comment_in
from schedload._model.messages import ReservationRow, Running

# It is given a host's key, and returns the busy processes there.
ProcessesOn = Callable[[str], Iterable[Fields]]


def _runs_into(hold: Hold, booking: Booking, wall: float, now: float) -> bool:
    if booking.is_reservation_of(hold.user):
        return False
    if booking.start <= wall:
        return True
    ends_at = known_end(hold)
    return booking.start < (near_until(wall) if ends_at is None else wall + ends_at - now)


def _with_comment(row: Running, comment: str | None) -> Running:
    return {**row, "comment": comment} if comment else row


def _held(hold: Hold) -> Running:
    command, comment = command_and_comment(hold.request.options)
    row: Running = {
        "user": hold.user,
        "key": hold.key,
        "jobs": hold.job_ids,
        "pid": None,
        "command": command or comment,
    }
    return _with_comment(row, comment)


def _running(
    farm: FarmState, booking: Booking, processes_on: ProcessesOn, now: float
) -> list[Running]:
    """Holds; and once it has started, the busy processes of users who have no hold there."""
    wall, holds = farm.wall(now), farm.ledger.on_host(booking.key)
    found = [_held(hold) for hold in holds if _runs_into(hold, booking, wall, now)]
    holders = {hold.user for hold in holds}
    for process in processes_on(booking.key) if booking.start <= wall else ():
        user, pid, command = process["user"], process["pid"], process["command"]
        if user not in holders and not booking.is_reservation_of(user):
            row: Running = {"user": user, "key": None, "jobs": [], "pid": pid, "command": command}
            found.append(_with_comment(row, process.get("comment")))
    return found


def booking_row(
    farm: FarmState, booking: Booking, processes_on: ProcessesOn, now: float
) -> ReservationRow:
    return {
        "id": booking.id,
        "hostname": farm.table.name_of(booking.key),
        "user": booking.user,
        "from": booking.start,
        "until": booking.until,
        "comment": comment_in(booking.text),
        "kind": booking.noun,
        "running": _running(farm, booking, processes_on, now),
    }


def booking_rows(
    farm: FarmState, selection: Selection, processes_on: ProcessesOn, now: float
) -> Stream[ReservationRow]:
    """With `reserved_by`, that user's reservations, whether or not they have started."""
    user = selection.reserved_by
    is_selected = farm.is_selected(selection._replace(reserved_by=None))
    for key in selection.among or list(farm.table.names):
        bookings = farm.calendar.on_host(key, now)
        if bookings and (host := farm.membership.last_known(key)) and is_selected(host):
            for one in bookings:
                is_meant = user is None or one.is_reservation_of(user)
                yield booking_row(farm, one, processes_on, now) if is_meant else None
        yield None
