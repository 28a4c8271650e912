"""Making reservations and drains. Each returns once the change is durable."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

from schedload._chooser.ops import persist
from schedload._chooser.ops.calendar import booking_row
from schedload._chooser.ops.hosts import connected_reporter
from schedload._chooser.ops.pick import grant
from schedload._chooser.reporter import NoAnswer
from schedload._chooser.session import Session, arguments
from schedload._core.bookings.booking import Booking, Overlap, Terms
from schedload._core.bookings.calendar import EVENTS
from schedload._core.bookings.words import in_words, notice, why_taken
from schedload._core.farm import Farm
from schedload._core.request import Request
from schedload._core.work import Work
from schedload._model import keywords
from schedload._model.errors import NoHostError, NoMatchError, RefusedError, UsageError
from schedload._model.fields import DRAINED, RESERVED
from schedload._model.sentences import sentence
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
    from schedload._wire import Message

_ARGUMENTS: dict[str, keywords.Parser] = {
    "host": keywords.parse_host,
    "comment": parse_text,
    "duration": parse_time_limit,
    **dict.fromkeys(("from", "until"), parse_positive),
    "id": keywords.parse_job_id,
    **dict.fromkeys(("if_free", "each"), parse_switch),
    "wait": parse_wait,
}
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
        raise UsageError(sentence(start, " is in the past; by the chooser's clock it is ", wall))
    end = until or (start or wall) + (duration or math.inf)
    if end <= max(start or 0, wall):
        raise UsageError(sentence("the end, ", end, ", is not after ", max(start or 0, wall)))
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


def _answer(session: Session, booking: Booking, terms: Terms) -> Message:
    """The booking; a `warning` if it was given an end; and `notes` on what else is there then."""
    service, now = session.service, session.service.now()
    row = booking_row(service, booking, now)
    others = service.farm.calendar.on_host(booking.key, now)
    name, notices = row["hostname"], []
    if not terms.has_end and booking.until:
        following = (one for one in others if one.start == booking.end)
        why = next(
            (sentence("to make way for ", in_words(one)) for one in following), "by max_reservation"
        )
        notices.append(
            notice("ends_early", f"the {booking.noun} of {name} ends at ", booking.end, ", ", why)
        )
    notices += [
        notice("overlaps", f"{name} also has ", in_words(one))
        for one in others
        if one.id != booking.id and one.overlaps(booking)
    ]
    return {"op": "ok", "reservation": row, "notices": notices}


def _record(session: Session, booking: Booking) -> None:
    service = session.service
    name = service.farm.listings.names.get(booking.key, booking.key)
    if service.farm.calendar.is_upcoming(booking):
        session.audit("book", sentence(f"booked {name}: ", in_words(booking)))
        service.record("book", name, booking.user, in_words(booking))
    else:
        session.audit(booking.kind, f"{booking.kind} {name}: {booking.text}")
        service.record(EVENTS[booking.kind][0], name, booking.user, booking.text)


async def _reserve_now(session: Session, booking: Booking) -> None:
    service, farm = session.service, session.service.farm
    reporter, fields = connected_reporter(session, booking.key), booking.fields()
    before = {name: reporter.host.stored.get(name) for name in fields}
    # If this fails, the one that it replaces stays, so keep the host for the longer of the two.
    present = farm.calendar.present(RESERVED, booking.key, service.now())
    asked = booking._replace(end=max(booking.end, present.end)) if present else booking
    farm.set_asked(asked, service.now(), is_asked=True)
    try:
        await persist.set_reservation(service, reporter, fields)
    except NoAnswer:
        # Others may book the host now, so a late success must not stand.
        reporter.tell({"op": "set_stored", "fields": before, "expect": fields})
        raise RefusedError(f"the reporter of {reporter.host.name} did not answer in time") from None
    finally:
        farm.set_asked(asked, service.now(), is_asked=False)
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
    service, farm = session.service, session.service.farm
    given = arguments(frame, _ARGUMENTS, "host")
    key, terms = farm.listings.resolve(given["host"]), _terms(session, kind, given)
    if booking := _made_before(session, key, given):
        await persist.store_or_cancel(service, [booking])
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
        raise RefusedError(why_taken(host.name, found, wall))
    if found.start > wall:
        farm.book(found, now)
        await persist.store_or_cancel(service, [found])
        _record(session, found)
    elif kind == RESERVED:
        await _reserve_now(session, found)
        _record(session, found)
    else:
        farm.book(found, now)
        _record(session, found)
        await persist.store_or_say_so(service, key, "drain")
    return _answer(session, found, terms)


async def reserve(session: Session, frame: Message, now: float) -> Message:
    return await _book(session, RESERVED, frame)


async def drain(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("drain a host")
    return await _book(session, DRAINED, frame)


async def _request(session: Session, frame: Message, given: Message, now: float) -> Request:
    terms = _terms(session, RESERVED, given)._replace(if_free=True)
    if terms.start and given.get("wait"):
        raise UsageError("a booking for later cannot wait")
    asked = {
        name: frame.get(name) for name in ("classes", "match", "pool", "host", "hosts", "count")
    }
    comment = f"to reserve: {given.get('comment', '')}".removesuffix(": ")[:MAX_TEXT]
    options = {"hold_time": 0, "comment": comment, "waited": frame.get("waited")}
    parts = [asked | {"distinct": True, "hold_load": 0}]
    request = await session.read_request({"parts": parts, **options}, now)
    (part,) = request.parts
    is_later = bool(terms.start)
    selection = part.query.selection._replace(allow_reserved=is_later, allow_drained=is_later)
    slots = len(selection.among) if given.get("each") and selection.among else part.slots
    request.parts = (part._replace(query=part.query._replace(selection=selection), slots=slots),)
    # As an option, `wait` would make it need a free CPU.
    left = terms.until - time.time() - 1 if terms.until else math.inf
    request.terms, request.wait = terms, max(0, min(given.get("wait", 0), left))
    return request


def _soonest_free(farm: Farm, request: Request, now: float) -> Work[str]:
    """Of the hosts that a request selects, the booked one that is free first, in words."""
    assert request.terms
    selection, found = request.parts[0].query.selection._replace(allow_reserved=True), []
    for host in farm.listings.selected(selection):
        if host and host.fields.get("reservable"):
            overlap = farm.calendar.fit(request.terms, host.key, now)
            found += (
                [(overlap.next_free, host.name, overlap)] if isinstance(overlap, Overlap) else []
            )
        yield
    return why_taken(*min(found)[1:], farm.calendar.wall(now)) if found else ""


async def _choose(session: Session, request: Request, frame: Message, now: float) -> list[Booking]:
    service = session.service
    try:
        bookings = list((await grant(session, request, frame, now)).bookings)
    except NoMatchError:
        raise
    except NoHostError as error:
        soonest = await session.look(_soonest_free(service.farm, request, service.now()))
        if soonest:
            error.args = (sentence(error.args[0], "\n", soonest),)
        raise
    await persist.store_or_cancel(service, bookings)
    for booking in bookings:
        _record(session, booking)
        await service.pause()
    return bookings


async def reserve_best(session: Session, frame: Message, now: float) -> Message:
    """Reserve hosts, all or none, through the pipeline and the queue as a pick would."""
    service, given = session.service, arguments(frame, _ARGUMENTS, "id")
    request = await _request(session, frame, given, now)
    terms = request.terms
    assert terms
    # The client may have asked before, and a crash may have cut that short.
    named = await session.look(service.farm.calendar.named(given["id"], now))
    bookings = [one for one in named if one.user == terms.user]
    if len(bookings) == request.parts[0].slots:
        await persist.store_or_cancel(service, bookings)
    else:
        if bookings:
            await persist.cancel_all(service, bookings)
        bookings = await _choose(session, request, frame, now)
    await session.send_rows(_answer(session, one, terms) for one in bookings)
    return {"op": "ok"}
