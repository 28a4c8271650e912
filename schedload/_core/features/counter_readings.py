"""A counter that follows a sensor: how many seats the licence server has left for new grants."""

from __future__ import annotations

import math
from collections import Counter

from schedload._core.features.counter_seats import Seats, listing_in
from schedload._core.holds.hold import Hold
from schedload._core.hosts.state import HostState
from schedload._core.policy import CounterSensor
from schedload._model.units import as_number, brief, format_duration


class Reading:
    """The latest value of the sensor's field, from whichever host gave it."""

    def __init__(self, sensor: CounterSensor) -> None:
        self.sensor = sensor
        self._host: HostState | None = None
        self._value: object = None
        self._taken_at = -math.inf
        # Holds whose jobs may not have checked out when it was taken: since when, and how many.
        self.unseen: dict[Hold, tuple[float, int]] = {}
        # Where it names each seat's user and host: those, and how many each hold is seen to have.
        self._seats = Seats()
        self._shown: Counter[Hold] = Counter()
        # Holds that have ended, and when. A reading from before then may list their seats.
        self._ended: dict[Hold, tuple[float, int]] = {}

    def take(self, host: HostState, now: float, holders: dict[Hold, tuple[float, int]]) -> None:
        """A host that has the field has reported. A value that comes with no time is current."""
        field = self.sensor.free_field
        taken_at = host.sensed_at.get(field, now)
        if taken_at < self._taken_at and host is not self._host:
            return
        self._host, self._value, self._taken_at = host, as_number(host.fields[field]), taken_at
        if (listing := listing_in(host.fields, field)) is None:
            cutoff, self._shown = taken_at - self.sensor.checkout_time, Counter()
            self.unseen = {hold: its for hold, its in self.unseen.items() if its[0] > cutoff}
            self._ended.clear()
            return
        self._seats.take(listing, now)
        self._ended = {hold: its for hold, its in self._ended.items() if its[0] >= taken_at}
        units = {hold: its[1] for hold, its in (self._ended | holders).items()}
        shown = self._shown = self._seats.match(units)
        self.unseen = {hold: its for hold, its in holders.items() if shown[hold] < its[1]}

    def forget(self, hold: Hold, now: float, units: int) -> None:
        """It has ended."""
        self.unseen.pop(hold, None)
        self._ended[hold] = now, units

    def seats(self) -> int:
        """Free at the last reading, less the grants that it may not show. It may be below 0."""
        unseen = sum(max(0, units - self._shown[hold]) for hold, (_, units) in self.unseen.items())
        return self.value - unseen if self.has_value else 0

    @property
    def value(self) -> int:
        """The free seats that it showed."""
        return int(self._value) if isinstance(self._value, int | float) else 0

    @property
    def has_value(self) -> bool:
        return isinstance(self._value, int | float)

    def problem(self, now: float) -> str | None:
        """Why it cannot be relied on."""
        host, field = self._host, self.sensor.free_field
        if host is None:
            return f"no host reports the field {field}"
        if not host.answering:
            return f"its reading is stale: {host.name}, which reads {field}, is not reporting"
        if field not in host.fields:
            return f"its reading is stale: {host.name} no longer reports {field}; see its log"
        if not self.has_value:
            return f"{field} on {host.name} is {brief(self._value)}, not a number"
        if (age := now - self._taken_at) > self.sensor.stale_after:
            return f"its reading is stale: {host.name} read {field} {format_duration(age)} ago"
        return None
