"""Making and changing reservations and drains. Each returns once the change is durable.

`_core/bookings/desk.py` decides what may be booked.
"""

from __future__ import annotations

import time

from schedload._chooser.ops import persist
from schedload._chooser.ops.pick import grant
from schedload._chooser.reporter import NoAnswer
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.bookings import changing
from schedload._core.bookings.booking import Booking, Terms
from schedload._core.bookings.rows import booking_row
from schedload._core.bookings.terms import changed_terms, read_terms
from schedload._core.request import Request
from schedload._model.errors import Error, NoHostError, NoMatchError, RefusedError
from schedload._model.fields import RESERVED
from schedload._model.messages import Notice
from schedload._model.sentences import sentence
from schedload._wire import Message


def _answer(service: Service, booking: Booking, terms: Terms, *notices: Notice) -> Message:
    desk, now = service.farm.desk, service.now()
    row = booking_row(service.farm, booking, service.processes_on, now)
    return {
        "op": "ok",
        "reservation": row,
        "notices": [*notices, *desk.notices(booking, terms, now)],
    }


async def _reserve_now(service: Service, booking: Booking) -> None:
    farm, reporter, fields = service.farm, service.reporter_of(booking.key), booking.fields()
    before = {name: reporter.host.stored.get(name) for name in fields}
    asked = farm.desk.while_asking(booking, service.now())
    farm.set_asked(asked, service.now(), is_asked=True)
    try:
        await persist.set_reservation(service, reporter, fields)
    except NoAnswer:
        # Others may book the host now, so undo the reservation in case it is stored late.
        reporter.tell({"op": "set_stored", "fields": before, "expect": fields})
        raise RefusedError(f"the reporter of {reporter.host.name} did not answer in time") from None
    finally:
        farm.set_asked(asked, service.now(), is_asked=False)
        service.flush()


async def book(kind: str, session: Session, given: Message, now: float) -> Message:
    service, farm, key = session.service, session.service.farm, given["host"]
    desk = farm.desk
    terms = read_terms(farm, kind, session.caller, given, now, time.localtime)
    if kind == RESERVED or terms.start:  # A drain that starts now takes nothing from anyone.
        farm.role.check_may_book()
    if booking := desk.made_before(terms, key, now):
        await persist.store_or_cancel(service, [booking])
        return _answer(service, booking, terms)
    booking = desk.fit(terms, key, now)
    old = desk.displaced(booking, now)
    if old and desk.outlasts(old, booking):
        await persist.store_or_say_so(service, key, "drain")
        return _answer(service, old, terms, desk.standing_notice(old))
    farm.jumps.note_terms(booking, terms, now)
    if desk.is_for_later(booking, now):
        farm.book(booking, now)
        await persist.store_or_cancel(service, [booking])
        session.record(desk.making_event(booking))
    elif kind == RESERVED:
        await _reserve_now(service, booking)
        session.record(desk.making_event(booking))
    else:
        farm.book(booking, now)
        session.record(desk.making_event(booking))
        await persist.store_or_say_so(service, key, "drain")
    return _answer(service, booking, terms, *[desk.replacing_notice(old, booking)] if old else [])


async def _choose(session: Session, request: Request, given: Message, now: float) -> list[Booking]:
    service, desk = session.service, session.service.farm.desk
    try:
        bookings = list((await grant(session, request, given, now)).bookings)
    except NoMatchError:
        raise
    except NoHostError as error:
        if soonest := await session.run_read_only(desk.soonest_free(request, service.now())):
            error.args = (sentence(error.args[0], "\n", soonest),)
        raise
    await persist.store_or_cancel(service, bookings)
    for booking in bookings:
        session.record(desk.making_event(booking))
        await service.pause()
    return bookings


async def reserve_best(session: Session, given: Message, now: float) -> None:
    """Reserve hosts, all or none, through the pipeline and the queue as a pick would."""
    service, desk = session.service, session.service.farm.desk
    terms = read_terms(service.farm, RESERVED, session.caller, given, now, time.localtime)
    request = await session.run_read_only(desk.request(session.caller, terms, given, now))
    bookings = await session.run_read_only(desk.made_for(terms, now))
    if len(bookings) == request.parts[0].slots:
        await persist.store_or_cancel(service, bookings)
    else:
        if bookings:
            await persist.cancel_all(service, bookings)
        bookings = await _choose(session, request, given, now)
    await session.send_rows(_answer(service, one, terms) for one in bookings)


async def change(session: Session, given: Message, now: float) -> None:
    """Change every booking of an id, or none."""
    service, farm, caller = session.service, session.service.farm, session.caller
    farm.role.check_may_book()
    named = await session.run_read_only(farm.desk.to_cancel(caller, given["id"], now))
    now = service.now()
    old = [one for booking in named for one in farm.desk.as_it_stands(booking, now)]
    if len(old) < len(named):
        raise RefusedError(f"{given['id']} has just ended")
    terms = [changed_terms(farm, one, caller, given, now, time.localtime) for one in old]
    try:
        new = changing.change(farm.calendar, farm.desk, list(zip(old, terms, strict=True)), now)
    except Error:
        await persist.store(service, [one.key for one in old])
        raise
    if unstored := await persist.store(service, [one.key for one in new]):
        changing.put_back(farm.calendar, old, new, service.now())
        await persist.store(service, [one.key for one in old])
        raise unstored
    farm.queue_service.serve(service.now())
    for booking in new:
        session.record(farm.desk.changing_event(booking))
    await session.send_rows(_answer(service, *pair) for pair in zip(new, terms, strict=True))
