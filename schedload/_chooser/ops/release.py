"""Ending reservations and drains, and cancelling bookings. Each returns once that is durable.

`_core/bookings/desk.py` decides who may end what.
"""

from __future__ import annotations

from schedload._chooser.ops import persist
from schedload._chooser.ops.each_host import answer_for_each
from schedload._chooser.session import Session
from schedload._core.bookings.booking import Booking
from schedload._core.bookings.desk import HostEvent
from schedload._model.errors import RefusedError
from schedload._model.fields import DRAINED, RESERVED, reopened
from schedload._wire import Message


async def _end(session: Session, booking: Booking, now: float) -> None:
    service, farm = session.service, session.service.farm
    ending, reporter = farm.desk.ending_event(booking), service.reporters.get(booking.key)
    if reporter and farm.desk.is_kept_by_reporter(booking):
        await persist.set_reservation(service, reporter, reopened(RESERVED))
        session.record(ending)
        return
    farm.cancel_booking(booking, now)
    session.record(ending)
    if ending.event != "unbook":
        await persist.store_or_say_so(service, booking.key, ending.event)
    elif unstored := await persist.store(service):
        raise RefusedError(f"it is cancelled, but a restart would bring it back: {unstored}")


async def release(session: Session, given: Message, now: float) -> Message:
    desk, key = session.service.farm.desk, given["host"]
    if booking := desk.to_release(session.caller, key, now):
        await _end(session, booking, now)
    notices = desk.still_booked(RESERVED, key, session.caller.user)
    return {"op": "ok", "released": bool(booking), "notices": notices}


async def undrain(session: Session, given: Message, now: float) -> Message:
    farm, key = session.service.farm, given["host"]
    name = farm.table.name_of(key)
    farm.set_pending(DRAINED, key, reopened(DRAINED), now)
    session.record(HostEvent("undrain", name, "", f"undrained {name}: it is open"))
    await persist.store_or_say_so(session.service, key, "undrain")
    return {"op": "ok", "notices": farm.desk.still_booked(DRAINED, key, session.caller.user)}


async def cancel_booking(session: Session, given: Message, now: float) -> None:
    service, desk = session.service, session.service.farm.desk
    bookings = await session.run_read_only(desk.to_cancel(session.caller, given["id"], now))

    async def end(index: int) -> None:
        for booking in desk.as_it_stands(bookings[index], service.now()):
            await _end(session, booking, service.now())

    await answer_for_each(session, [one.key for one in bookings], end)
