"""Making and ending reservations and drains. Each returns once the change is durable."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trio

from schedload._chooser.ops.calendar import NOUNS, booking_row, in_words, utc
from schedload._chooser.ops.each_host import answer_for_each
from schedload._chooser.ops.hosts import connected_reporter
from schedload._chooser.ops.pick import grant
from schedload._chooser.reporter import Reporter
from schedload._chooser.session import Session, arguments
from schedload._core.bookings.booking import Booking, Overlap, Terms
from schedload._core.bookings.calendar import EVENTS
from schedload._model import keywords
from schedload._model.errors import AuthError, RefusedError, UsageError
from schedload._model.fields import DRAINED, RESERVED, reopened
from schedload._model.text import MAX_TEXT, parse_text
from schedload._model.units import (
    DAY,
    format_duration,
    parse_positive,
    parse_switch,
    parse_time_limit,
    parse_wait,
)

if TYPE_CHECKING:
    from schedload._model.fields import Fields
    from schedload._wire import Message

_ARGUMENTS: dict[str, keywords.Parser] = {
    "host": keywords.parse_host,
    "comment": parse_text,
    "duration": parse_time_limit,
    **dict.fromkeys(("from", "until"), parse_positive),
    "id": keywords.parse_job_id,
    "if_free": parse_switch,
    "wait": parse_wait,
    "count": keywords.PART["count"],
}
# The change is in force already; this is only the wait for the reporter to store it too.
_HAND_OVER_SECONDS = 2
# A start that has only just passed is now: the request took a while, or the clocks differ.
_LATE_SECONDS = 60
_FURTHEST_YEARS = 10


def _terms(session: Session, kind: str, given: Message) -> Terms:
    caller, wall = session.caller, time.time()
    start, until, duration = map(given.get, ("from", "until", "duration"))
    if until and duration:
        raise UsageError("give only one of an end and a duration")
    if max(start or 0, until or 0) > wall + _FURTHEST_YEARS * 366 * DAY:
        raise UsageError(f"a booking may be at most {_FURTHEST_YEARS} years ahead")
    if start and start < wall - _LATE_SECONDS:
        raise UsageError(f"{utc(start)} is in the past; by the chooser's clock it is {utc(wall)}")
    end = until or (start or wall) + (duration or math.inf)
    if end <= max(start or 0, wall):
        raise UsageError(f"the end, {utc(end)}, is not after {utc(max(start or 0, wall))}")
    longest = session.service.farm.policy.max_reservation
    if caller.admin or not longest:
        longest = math.inf
    if (until or duration) and (duration or end - (start or wall)) > longest:
        raise RefusedError(
            f"a reservation may last {format_duration(longest)}, by max_reservation;"
            " an administrator can make a longer one"
        )
    text = f"{caller.user} at {time.strftime('%d-%b %H:%M', time.localtime(start))}"
    if (comment := given.get("comment", "")).startswith("-"):
        text = comment[1:].strip() or text
    elif comment:
        text += " " + comment
    return Terms(
        kind, caller.user, text[:MAX_TEXT], given.get("id"), start, until, duration,
        given.get("if_free", False), longest,
    )  # fmt: skip


def _refusal(name: str, overlap: Overlap, wall: float) -> RefusedError:
    booking, next_free = overlap
    if booking.kind == RESERVED and booking.start <= wall:
        reason = f"{name} is already reserved: {in_words(booking)}"
    else:
        reason = f"{name} is booked then: {in_words(booking)}"
    if next_free == math.inf:
        return RefusedError(f"{reason}; there is no free time until someone releases it")
    return RefusedError(f"{reason}; it is next free at {utc(math.ceil(next_free))}")


def _answer(session: Session, booking: Booking, terms: Terms) -> Message:
    """The booking; a `warning` if it was given an end; and `notes` on what else is there then."""
    service, now = session.service, session.service.now()
    row = booking_row(service, booking, now)
    others = service.farm.calendar.on_host(booking.key, now)
    answer: Message = {"op": "ok", "reservation": row}
    if not terms.has_end and booking.until:
        why = next(
            (f"to make way for {in_words(one)}" for one in others if one.start == booking.end),
            "by max_reservation",
        )
        answer["warning"] = (
            f"the {row['kind']} of {row['hostname']} ends at {utc(booking.end)}, {why}"
        )
    answer["notes"] = [
        f"{row['hostname']} also has {in_words(one)}"
        for one in others
        if one.id != booking.id and one.overlaps(booking)
    ]
    return answer


def _record(session: Session, booking: Booking) -> None:
    service = session.service
    name = service.farm.listings.names.get(booking.key, booking.key)
    if service.farm.calendar.is_upcoming(booking):
        session.audit(f"booked {name}: {in_words(booking)}")
        service.record("book", name, booking.user, in_words(booking))
    else:
        session.audit(f"{booking.kind} {name}: {booking.text}")
        service.record(EVENTS[booking.kind][0], name, booking.user, booking.text)


async def _store(session: Session, keys: Sequence[str]) -> RefusedError | None:
    """Have the store and the hosts' reporters keep a change. Return the store's error, if any."""
    service, unstored = session.service, None
    try:
        await service.sync()
    except RefusedError as error:
        unstored = error
    with trio.move_on_after(_HAND_OVER_SECONDS):
        async with trio.open_nursery() as nursery:
            for reporter in filter(None, map(service.reporters.get, keys)):
                nursery.start_soon(service.hand_over, reporter)
    return unstored


async def _store_now(session: Session, key: str, event: str) -> None:
    """Of a change that is in force, and stays so. It is safe if either has kept it."""
    unstored = await _store(session, [key])
    if unstored and session.service.farm.calendar.pending(key):
        raise RefusedError(f"the {event} is in force, but a restart would lose it: {unstored}")


async def _store_or_cancel(session: Session, bookings: Sequence[Booking]) -> None:
    service = session.service
    farm, keys = service.farm, [one.key for one in bookings]
    unstored, calendar = await _store(session, keys), farm.calendar
    if unstored and any(calendar.is_upcoming(one) or calendar.pending(one.key) for one in bookings):
        for booking in bookings:
            farm.cancel_booking(booking, service.now())
        await _store(session, keys)
        raise unstored


async def _ask_reporter(session: Session, reporter: Reporter, fields: Fields) -> None:
    # The reporter checks that nobody has got in between, perhaps through another chooser.
    farm, key = session.service.farm, reporter.host.key
    expect = {"reserved_by": reporter.host.stored.get("reserved_by")}
    pending = farm.calendar.pending(key).get(RESERVED)
    await reporter.ask({"op": "set_stored", "fields": fields, "expect": expect})
    if pending and farm.calendar.pending(key).get(RESERVED) is pending:
        farm.set_pending(RESERVED, key, None, session.service.now())
        await _store(session, [])


async def _reserve_now(session: Session, booking: Booking) -> None:
    service, farm = session.service, session.service.farm
    reporter = connected_reporter(session, booking.key)
    farm.set_asked(booking, service.now(), is_asked=True)
    try:
        await _ask_reporter(session, reporter, booking.fields())
    finally:
        farm.set_asked(booking, service.now(), is_asked=False)
        service.flush()


def _made_before(session: Session, key: str, given: Message) -> Booking | None:
    """The client may have asked again because it missed the answer."""
    for booking in session.service.farm.calendar.on_host(key, session.service.now()):
        if booking.id == given.get("id"):
            if booking.user != session.caller.user:
                raise RefusedError(f"the id {booking.id} is in use")
            return booking
    return None


async def _book(session: Session, kind: str, frame: Message) -> Message:
    service, farm, given = (
        session.service,
        session.service.farm,
        arguments(frame, _ARGUMENTS, "host"),
    )
    key, terms = farm.listings.resolve(given["host"]), _terms(session, kind, given)
    if booking := _made_before(session, key, given):
        await _store_or_cancel(session, [booking])
        return _answer(session, booking, terms)
    now, host = service.now(), farm.listings.last_known(key)
    wall = farm.calendar.wall(now)
    assert host
    if kind == RESERVED and (terms.start or 0) <= wall:
        connected_reporter(session, key)
    if kind == RESERVED and not host.fields.get("reservable"):
        raise RefusedError(f"{host.name} is not reservable; give its reporter reservable=1")
    found = farm.calendar.fit(terms, key, now)
    if isinstance(found, Overlap):
        raise _refusal(host.name, found, wall)
    if found.start > wall:
        farm.book(found, now)
        await _store_or_cancel(session, [found])
        _record(session, found)
    elif kind == RESERVED:
        await _reserve_now(session, found)
        _record(session, found)
    else:
        farm.book(found, now)
        _record(session, found)
        await _store_now(session, key, "drain")
    return _answer(session, found, terms)


async def reserve(session: Session, frame: Message, now: float) -> Message:
    return await _book(session, RESERVED, frame)


async def drain(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("drain a host")
    return await _book(session, DRAINED, frame)


async def reserve_best(session: Session, frame: Message, now: float) -> Message:
    """Reserve `count` hosts, all or none, through the pipeline and the queue as a pick would."""
    service, given = session.service, arguments(frame, _ARGUMENTS, "id")
    terms = _terms(session, RESERVED, given)._replace(if_free=True)
    named = await session.look(service.farm.calendar.named(given["id"], now))
    if not (bookings := [one for one in named if one.user == terms.user]):
        if terms.start and given.get("wait"):
            raise UsageError("a booking for later cannot wait")
        part = {name: frame.get(name) for name in (*keywords.WIRE_SELECTION, "count")}
        part |= {
            "mine": None,
            "allow_reserved": bool(terms.start),
            "distinct": True,
            "hold_load": 0,
        }
        comment = f"to reserve: {given.get('comment', '')}".removesuffix(": ")[:MAX_TEXT]
        pick = {"parts": [part], "hold_time": 0, "comment": comment, "waited": frame.get("waited")}
        request = await session.read_request(pick, now)
        # As an option, `wait` would make it need a free CPU.
        left = terms.until - time.time() - 1 if terms.until else math.inf
        request.terms, request.wait = terms, max(0, min(given.get("wait", 0), left))
        if terms.has_end and not terms.start:
            request.options["time_limit"] = terms.duration or left
        bookings = list((await grant(session, request, frame, now)).bookings)
        await _store_or_cancel(session, bookings)
        for booking in bookings:
            _record(session, booking)
            await service.pause()
    await session.send_rows(_answer(session, one, terms) for one in bookings)
    return {"op": "ok"}


def _may_end(session: Session, booking: Booking) -> bool:
    return session.caller.admin or (booking.kind, booking.user) == (RESERVED, session.caller.user)


async def _end(session: Session, booking: Booking) -> None:
    service, farm, user = session.service, session.service.farm, session.caller.user
    key, name = booking.key, farm.listings.names.get(booking.key, booking.key)
    reporter, event = service.reporters.get(key), EVENTS[booking.kind][1]
    if farm.calendar.is_upcoming(booking):
        farm.cancel_booking(booking, service.now())
        session.audit(f"cancelled on {name} {in_words(booking)}")
        service.record("unbook", name, user, in_words(booking))
        if unstored := await _store(session, []):
            raise RefusedError(f"it is cancelled, but a restart would bring it back: {unstored}")
        return
    is_stored = booking.kind == RESERVED and RESERVED not in farm.calendar.pending(key)
    if reporter and is_stored:
        await _ask_reporter(session, reporter, reopened(RESERVED))
    else:
        farm.cancel_booking(booking, service.now())
    session.audit(f"{event.removesuffix('e')}ed {name}, which {booking.user} had {booking.kind}")
    service.record(event, name, user, f"{booking.user} had {booking.kind} it")
    if not (reporter and is_stored):
        await _store_now(session, key, event)


def _still_booked(session: Session, kind: str, key: str) -> list[str]:
    """Notes, since `release` and `undrain` leave what has not started."""
    farm, user = session.service.farm, session.caller.user
    return [
        f"{farm.listings.names.get(key, key)} still has {in_words(one)};"
        f" to cancel it: rschedule release --id {one.id}"
        for one in farm.calendar.by_host.get(key, ())
        if one.kind == kind and (kind == DRAINED or one.user == user)
    ][:1]


async def release(session: Session, frame: Message, now: float) -> Message:
    farm = session.service.farm
    key = farm.listings.resolve(arguments(frame, _ARGUMENTS, "host")["host"])
    if (booking := farm.calendar.present(RESERVED, key, now)) is None:
        connected_reporter(session, key)  # Only it can be sure.
    elif _may_end(session, booking):
        await _end(session, booking)
    else:
        name = farm.listings.names[key]
        raise AuthError(f"{name} is reserved by {booking.user}; ask them or an administrator")
    return {"op": "ok", "released": bool(booking), "notes": _still_booked(session, RESERVED, key)}


async def undrain(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("undrain a host")
    service, farm = session.service, session.service.farm
    key = farm.listings.resolve(arguments(frame, _ARGUMENTS, "host")["host"])
    farm.set_pending(DRAINED, key, reopened(DRAINED), now)
    session.audit(f"undrained {farm.listings.names[key]}: it is open")
    service.record("undrain", farm.listings.names[key], session.caller.user)
    await _store_now(session, key, "undrain")
    return {"op": "ok", "notes": _still_booked(session, DRAINED, key)}


async def cancel_booking(session: Session, frame: Message, now: float) -> Message:
    name, farm = parse_text(frame.get("id"), "id"), session.service.farm
    if not (named := await session.look(farm.calendar.named(name, now))):
        raise RefusedError(
            f"no reservation has the id {name}; it may have ended, and `rschedule reservations`"
            " lists the rest"
        )
    if not (allowed := [one for one in named if _may_end(session, one)]):
        what = f"{named[0].user}'s {NOUNS[named[0].kind]}"
        raise AuthError(f"{name} is {what}; ask them or an administrator")

    async def end(index: int) -> Message:
        booking = allowed[index]
        # By now it may have started, or been replaced.
        for one in farm.calendar.on_host(booking.key, session.service.now()):
            if (one.id, one.user) == (booking.id, booking.user):
                await _end(session, one)
        return {"op": "ok"}

    await answer_for_each(session, [one.key for one in allowed], end)
    return {"op": "ok"}
