"""Whose seats a licence server lists, and which of them are those of our holds."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from itertools import count, takewhile
from typing import NamedTuple

from schedload._core.holds.hold import Hold
from schedload._model.fields import Fields

_SEAT = re.compile(r"([^\s@]+)@([^\s/]+)/([^\s*]*)(?:\*([0-9]{1,9}))?")


class Seat(NamedTuple):
    """One checkout. `handle` tells it from the user's others on that host."""

    user: str
    host: str
    handle: str
    units: int


def listing_in(fields: Fields, free_field: str) -> str | None:
    """The text of X_users, X_users2 and so on, beside X_free. None if the sensor gives none."""
    first = free_field.removesuffix("_free") + "_users"
    names = (f"{first}{number}" if number > 1 else first for number in count(1))
    texts = [str(fields[name]) for name in takewhile(fields.__contains__, names)]
    return " ".join(texts) if texts else None


def _short(host: str) -> str:
    return host.lower() if host.replace(".", "").isdigit() else host.lower().partition(".")[0]


def _places(hold: Hold) -> set[tuple[str, str]]:
    """As whom, and where, its work may check out. A hold with no job may be its caller's own."""
    names = [] if hold.request.job_id else [hold.request.caller.host]
    for host in {slot.host for slot in hold.slots}:
        names += (host.name, host.fields.get("nodename", ""), host.fields.get("address", ""))
    return {(hold.user.removesuffix("?"), _short(str(name))) for name in names if name}


class Seats:
    def __init__(self) -> None:
        self._listing = ""
        # When each listed seat was first heard of, and the hold that it is taken to belong to.
        self._heard_at: dict[Seat, float] = {}
        self._holds: dict[Seat, Hold] = {}

    def take(self, listing: str, now: float) -> None:
        if listing != self._listing:
            self._listing = listing
            seats = (
                Seat(user, _short(host), handle, int(units or 1))
                for user, host, handle, units in _SEAT.findall(listing)
            )
            self._heard_at = {seat: self._heard_at.get(seat, now) for seat in seats}

    def match(self, units: dict[Hold, int]) -> Counter[Hold]:
        """Give the seats to these holds, each up to its units. Return the units that each has."""
        self._holds = {
            seat: hold
            for seat, hold in self._holds.items()
            if seat in self._heard_at and hold in units
        }
        shown, unclaimed = Counter[Hold](), defaultdict(list)
        for seat in self._heard_at:
            if seat in self._holds:
                shown[self._holds[seat]] += seat.units
            else:
                unclaimed[seat.user, seat.host].append(seat)
        for hold in [one for one in units if unclaimed and shown[one] < units[one]]:
            for seat in (one for place in _places(hold) for one in unclaimed.get(place, ())):
                is_new = self._heard_at[seat] > hold.granted_at and seat not in self._holds
                if is_new and shown[hold] < units[hold]:
                    self._holds[seat] = hold
                    shown[hold] += seat.units
        return shown
