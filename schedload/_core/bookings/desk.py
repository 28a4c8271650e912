"""Booking policy: what may be booked, who may end it, and what the caller is told.

Nothing here changes the farm. The caller passes what it gets to `Farm.book` or
`Farm.cancel_booking`, and does the waiting for stores and reporters.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from schedload._core.bookings.booking import Booking, Overlap, Terms
from schedload._core.bookings.calendar import EVENTS
from schedload._core.bookings.words import in_words, notice, why_taken
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import not_connected
from schedload._core.reports.listings import Listings
from schedload._core.request import Caller, Request, build_part
from schedload._core.state import FarmState
from schedload._core.work import Work
from schedload._model.errors import AuthError, RefusedError, UsageError
from schedload._model.fields import DRAINED, RESERVED, Fields, comment_in
from schedload._model.messages import Notice
from schedload._model.sentences import sentence
from schedload._model.text import MAX_TEXT

_ENDED = {RESERVED: "released", DRAINED: "undrained"}
_SELECTING = ("classes", "match", "pool", "host", "hosts", "count")


class HostEvent(NamedTuple):
    """Something that a caller did to a host."""

    # These three are for the history.
    event: str
    hostname: str
    remark: str
    # For the chooser's log, where it follows the caller's name.
    action: str


def _may_end(caller: Caller, booking: Booking) -> bool:
    return caller.admin or booking.is_reservation_of(caller.user)


def _not_yours(message: str) -> AuthError:
    return AuthError(f"{message}; ask them or an administrator", cause="not_admin")


class Desk:
    def __init__(self, farm: FarmState, listings: Listings) -> None:
        self._farm, self._listings = farm, listings

    def _host(self, key: str, *, must_be_up: bool) -> HostState:
        host = self._farm.membership.last_known(key)
        assert host, "the key was resolved in this step"
        if must_be_up and not host.present:
            raise not_connected(host.name)
        return host

    # Booking a named host

    def made_before(self, terms: Terms, key: str, now: float) -> Booking | None:
        """The booking with this id, if the client is asking again because it missed the answer."""
        for booking in self._farm.calendar.on_host(key, now):
            if booking.id == terms.id:
                if booking.user != terms.user:
                    raise RefusedError(f"the id {booking.id} is in use")
                return booking
        return None

    def fit(self, terms: Terms, key: str, now: float) -> Booking:
        """The booking that these terms would make on a host. It raises if they are refused."""
        wall, is_reservation = self._farm.wall(now), terms.kind == RESERVED
        host = self._host(key, must_be_up=is_reservation and (terms.start or 0) <= wall)
        if is_reservation and not host.fields.get("reservable"):
            raise RefusedError(f"{host.name} is not reservable; give its reporter reservable=1")
        found = self._farm.calendar.fit(terms, key, now)
        if isinstance(found, Overlap):
            raise RefusedError(why_taken(host.name, found, wall))
        limits, policy = self._farm.booking_limits, self._farm.policy
        if is_reservation and (why := limits.why_refused(terms, found, policy, now)):
            raise RefusedError(why, cause="limit")
        return found

    def displaced(self, booking: Booking, now: float) -> Booking | None:
        """The present one of its kind, if a new booking starts now. Only one of them can stand."""
        present = self._farm.calendar.present(booking.kind, booking.key, now)
        return None if self.is_for_later(booking, now) else present

    def outlasts(self, old: Booking, new: Booking) -> bool:
        """Whether a present drain stands. One that ends at the same time can give a new comment."""
        is_longer = old.end > new.end or (old.end == new.end and not comment_in(new.text))
        return old.kind == DRAINED and is_longer

    def standing_notice(self, old: Booking) -> Notice:
        start = (
            f"{self._farm.table.name_of(old.key)} is drained for at least that long already, so "
        )
        return notice("drain_stands", start, in_words(old), " stands")

    def replacing_notice(self, old: Booking, new: Booking) -> Notice:
        start = f"on {self._farm.table.name_of(old.key)} this replaces "
        if new.end < old.end:
            return notice("shortened", start, in_words(old), ", and ends sooner, at ", new.end)
        return notice("replaced", start, in_words(old))

    def is_for_later(self, booking: Booking, now: float) -> bool:
        return booking.start > self._farm.wall(now)

    def while_asking(self, booking: Booking, now: float) -> Booking:
        """What to keep the host for while its reporter is asked to store a reservation.

        If that fails, the present reservation stays, so this lasts as long as the longer one.
        """
        present = self._farm.calendar.present(RESERVED, booking.key, now)
        return booking._replace(end=max(booking.end, present.end)) if present else booking

    def notices(self, booking: Booking, terms: Terms, now: float) -> list[Notice]:
        """Whether a new booking was given an end that was not asked for, and what it overlaps."""
        name = self._farm.table.name_of(booking.key)
        others = self._farm.calendar.on_host(booking.key, now)
        notices = []
        if not terms.has_end and booking.until:
            why = "by max_reservation"
            if following := next((one for one in others if one.start == booking.end), None):
                why = sentence("to make way for ", in_words(following))
            what = f"the {booking.noun} of {name}"
            notices.append(notice("ends_early", f"{what} ends at ", booking.end, ", ", why))
        return notices + [
            notice("overlaps", f"{name} also has ", in_words(one))
            for one in others
            if one.id != booking.id and one.overlaps(booking)
        ]

    def making_event(self, booking: Booking) -> HostEvent:
        """Call this after the booking is made."""
        name = self._farm.table.name_of(booking.key)
        if self._farm.calendar.is_upcoming(booking):
            words = in_words(booking)
            return HostEvent("book", name, words, sentence(f"booked {name}: ", words))
        action = f"{booking.kind} {name}: {booking.text}"
        return HostEvent(EVENTS[booking.kind][0], name, booking.text, action)

    def changing_event(self, booking: Booking) -> HostEvent:
        name, words = self._farm.table.name_of(booking.key), sentence("now ", in_words(booking))
        return HostEvent("rebook", name, words, sentence(f"changed a booking of {name}: ", words))

    # Reserving the best hosts of a selection

    def request(
        self, caller: Caller, terms: Terms, given: Mapping[str, Any], now: float
    ) -> Work[Request]:
        """A request for `Farm.pick`, whose grant books hosts instead of charging them."""
        if terms.start and given.get("wait"):
            raise UsageError("a booking for later cannot wait")
        policy, is_for_later = self._farm.policy, bool(terms.start)
        asked = {name: given[name] for name in _SELECTING if name in given}
        asked = yield from self._listings.part_with_keys(asked, caller.user)
        if given.get("each") and "hosts" in asked:
            asked["count"] = len(asked["hosts"])
        asked |= {"distinct": True, "hold_load": 0, "allow_reserved": is_for_later}
        part = build_part(asked | {"allow_drained": is_for_later}, policy, allow_none=False)
        comment = f"to reserve: {given['comment']}" if given.get("comment") else "to reserve"
        options = {"hold_time": 0, "comment": comment[:MAX_TEXT], "waited": given.get("waited", 0)}
        request = Request((part,), caller, policy.account_for(caller.user, None), options, now)
        request.terms = terms._replace(if_free=True)
        # It stops waiting a second before its end. `wait` among the options would need a free CPU.
        left = terms.until - self._farm.wall(now) - 1 if terms.until else math.inf
        request.wait = max(0, min(given.get("wait", 0), left))
        return request

    def made_for(self, terms: Terms, now: float) -> Work[list[Booking]]:
        """What an earlier request with this id booked. A crash may have left only some of it."""
        named = yield from self._farm.calendar.named(str(terms.id), now)
        return [one for one in named if one.user == terms.user]

    def soonest_free(self, request: Request, now: float) -> Work[str]:
        """Of the booked hosts that a refused request selects, say which is free first."""
        assert request.terms
        selection, found = request.parts[0].query.selection._replace(allow_reserved=True), []
        for host in self._listings.selected(selection):
            if host and host.fields.get("reservable"):
                overlap = self._farm.calendar.fit(request.terms, host.key, now)
                if isinstance(overlap, Overlap):
                    found.append((overlap.next_free, host.name, overlap))
            yield
        return why_taken(*min(found)[1:], self._farm.wall(now)) if found else ""

    # Ending

    def to_release(self, caller: Caller, key: str, now: float) -> Booking | None:
        """A host's present reservation. It raises unless the caller may end it."""
        booking = self._farm.calendar.present(RESERVED, key, now)
        # A host that is down may have been reserved through another chooser.
        host = self._host(key, must_be_up=booking is None)
        if booking and not _may_end(caller, booking):
            raise _not_yours(f"{host.name} is reserved by {booking.user}")
        return booking

    def to_cancel(self, caller: Caller, name: str, now: float) -> Work[list[Booking]]:
        """The bookings of this id that the caller may end. It raises if there are none."""
        if not (named := (yield from self._farm.calendar.named(name, now))):
            self._farm.role.check_knows_all(f"the booking {name}")
            raise RefusedError(
                f"no reservation has the id {name}; it may have ended, and `rschedule reservations`"
                " lists the rest",
                cause="unknown_booking",
                id=name,
            )
        if not (allowed := [one for one in named if _may_end(caller, one)]):
            raise _not_yours(f"{name} is {named[0].user}'s {named[0].noun}")
        return allowed

    def as_it_stands(self, booking: Booking, now: float) -> list[Booking]:
        """A booking found some steps ago may since have started, ended or been replaced."""
        on_host = self._farm.calendar.on_host(booking.key, now)
        return [one for one in on_host if (one.id, one.user) == (booking.id, booking.user)]

    def is_kept_by_reporter(self, booking: Booking) -> bool:
        """Whether it is a present reservation that its host's reporter has stored."""
        calendar = self._farm.calendar
        is_present = booking.kind == RESERVED and not calendar.is_upcoming(booking)
        return is_present and RESERVED not in calendar.pending(booking.key)

    def ending_event(self, booking: Booking) -> HostEvent:
        """Call this before the booking is ended."""
        name = self._farm.table.name_of(booking.key)
        if self._farm.calendar.is_upcoming(booking):
            words = in_words(booking)
            return HostEvent("unbook", name, words, sentence(f"cancelled on {name} ", words))
        whose = f"{booking.user} had {booking.kind}"
        action = f"{_ENDED[booking.kind]} {name}, which {whose}"
        return HostEvent(EVENTS[booking.kind][1], name, f"{whose} it", action)

    def still_booked(self, kind: str, key: str, user: str) -> list[Notice]:
        """`release` and `undrain` leave what has not started, so tell of the next such booking."""
        for one in self._farm.calendar.by_host.get(key, ()):
            if one.kind == kind and (kind == DRAINED or one.user == user):
                start = f"{self._farm.table.name_of(key)} still has "
                advice = f"; to cancel it: rschedule release --id {one.id}"
                return [notice("still_booked", start, in_words(one), advice)]
        return []

    def timed_out(
        self, host: HostState, stored: Fields, slack: float, now: float
    ) -> Iterator[tuple[str, float]]:
        """The event and the end of each booking that a report removes because its time is up.

        `stored` has the report's changes. The reporter may be `slack` seconds early.
        """
        for kind, (_, event) in EVENTS.items():
            until = host.stored.get(f"{kind}_until")
            if until and until <= self._farm.wall(now) + slack and stored.get(kind) == 0:
                yield event, until
