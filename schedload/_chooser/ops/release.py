"""Ending reservations and drains, and cancelling bookings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from schedload._chooser.ops import persist
from schedload._chooser.ops.each_host import answer_for_each
from schedload._chooser.ops.hosts import connected_reporter
from schedload._chooser.session import Session, arguments
from schedload._core.bookings.booking import Booking
from schedload._core.bookings.calendar import EVENTS
from schedload._core.bookings.words import in_words, notice
from schedload._model.errors import AuthError, RefusedError
from schedload._model.fields import DRAINED, RESERVED, reopened
from schedload._model.keywords import parse_host
from schedload._model.sentences import sentence
from schedload._model.text import parse_text

if TYPE_CHECKING:
    from schedload._model.messages import Notice
    from schedload._wire import Message

_ENDED = {RESERVED: "released", DRAINED: "undrained"}


def _host(frame: Message) -> str:
    name: str = arguments(frame, {"host": parse_host}, "host")["host"]
    return name


def _may_end(session: Session, booking: Booking) -> bool:
    return session.caller.admin or (booking.kind, booking.user) == (RESERVED, session.caller.user)


async def _end(session: Session, booking: Booking) -> None:
    service, farm, user = session.service, session.service.farm, session.caller.user
    key, name = booking.key, farm.listings.names.get(booking.key, booking.key)
    reporter, event = service.reporters.get(key), EVENTS[booking.kind][1]
    if farm.calendar.is_upcoming(booking):
        farm.cancel_booking(booking, service.now())
        session.audit("unbook", sentence(f"cancelled on {name} ", in_words(booking)))
        service.record("unbook", name, user, in_words(booking))
        if unstored := await persist.store(service):
            raise RefusedError(f"it is cancelled, but a restart would bring it back: {unstored}")
        return
    is_stored = booking.kind == RESERVED and RESERVED not in farm.calendar.pending(key)
    if reporter and is_stored:
        await persist.set_reservation(service, reporter, reopened(RESERVED))
    else:
        farm.cancel_booking(booking, service.now())
    session.audit(event, f"{_ENDED[booking.kind]} {name}, which {booking.user} had {booking.kind}")
    service.record(event, name, user, f"{booking.user} had {booking.kind} it")
    if not (reporter and is_stored):
        await persist.store_or_say_so(service, key, event)


def _still_booked(session: Session, kind: str, key: str) -> list[Notice]:
    """Notes, since `release` and `undrain` leave what has not started."""
    farm, user = session.service.farm, session.caller.user
    return [
        notice(
            "still_booked",
            f"{farm.listings.names.get(key, key)} still has ",
            in_words(one),
            f"; to cancel it: rschedule release --id {one.id}",
        )
        for one in farm.calendar.by_host.get(key, ())
        if one.kind == kind and (kind == DRAINED or one.user == user)
    ][:1]


async def release(session: Session, frame: Message, now: float) -> Message:
    farm = session.service.farm
    key = farm.listings.resolve(_host(frame))
    if (booking := farm.calendar.present(RESERVED, key, now)) is None:
        connected_reporter(session, key)  # Only it can be sure.
    elif _may_end(session, booking):
        await _end(session, booking)
    else:
        name = farm.listings.names[key]
        raise AuthError(
            f"{name} is reserved by {booking.user}; ask them or an administrator", cause="not_admin"
        )
    return {"op": "ok", "released": bool(booking), "notices": _still_booked(session, RESERVED, key)}


async def undrain(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("undrain a host")
    service, farm = session.service, session.service.farm
    key = farm.listings.resolve(_host(frame))
    farm.set_pending(DRAINED, key, reopened(DRAINED), now)
    session.audit("undrain", f"undrained {farm.listings.names[key]}: it is open")
    service.record("undrain", farm.listings.names[key], session.caller.user)
    await persist.store_or_say_so(service, key, "undrain")
    return {"op": "ok", "notices": _still_booked(session, DRAINED, key)}


async def cancel_booking(session: Session, frame: Message, now: float) -> Message:
    name, farm = parse_text(frame.get("id"), "id"), session.service.farm
    if not (named := await session.look(farm.calendar.named(name, now))):
        raise RefusedError(
            f"no reservation has the id {name}; it may have ended, and `rschedule reservations`"
            " lists the rest",
            cause="unknown_booking",
            id=name,
        )
    if not (allowed := [one for one in named if _may_end(session, one)]):
        what = f"{named[0].user}'s {named[0].noun}"
        raise AuthError(f"{name} is {what}; ask them or an administrator", cause="not_admin")

    async def end(index: int) -> Message:
        booking = allowed[index]
        # By now it may have started, or been replaced.
        for one in farm.calendar.on_host(booking.key, session.service.now()):
            if (one.id, one.user) == (booking.id, booking.user):
                await _end(session, one)
        return {"op": "ok"}

    await answer_for_each(session, [one.key for one in allowed], end)
    return {"op": "ok"}
