"""Reading this machine's clocks and the hosts' for `_core/clock.py`, and passing on its time."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import trio

from schedload._chooser.host_clock import uptime
from schedload._chooser.reporter import Reporter
from schedload._core.clock import Clock, Reading, Witnesses
from schedload._core.farm import Farm
from schedload._core.store_format import CLOCK, read_clock
from schedload._core.work import Work
from schedload._model.fields import CLOSURES

_SAVE_SECONDS = 30
# When the farm's time moves by more than this, it is stored and the reporters are told at once.
_MOVE_SECONDS = 1
_MOST_WITNESSES = 100


def _read() -> Reading:
    return Reading(uptime(), time.time())


class Timekeeper:
    """The chooser's only source of the time of day."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._clock = note, Clock(_read(), self._note_news)
        self._machine = socket.gethostname().lower().partition(".")[0]
        self._save_at = -math.inf
        # The offset of the time that the reporters have. None while this chooser does not lead.
        self._told: float | None = None
        # When this chooser took up a store that had no time to compare its own with.
        self._began_unchecked = -math.inf

    def _note_news(self, text: str) -> None:
        self._save_at = -math.inf  # The store must know of a doubt before the chooser next starts.
        self._note(text)

    def wall(self) -> float:
        return self._clock.wall(uptime())

    def aged(self) -> float:
        """The time from which to measure the age of a record that is to be thinned or deleted."""
        return self._clock.aged(uptime())

    def offset(self) -> float:
        """Added to trio's time, this gives the time of day."""
        return self.wall() - trio.current_time()

    @property
    def problem(self) -> str | None:
        return self._clock.problem

    @property
    def possible_jump(self) -> float:
        return self._clock.possible_jump

    def ahead(self, reporter: Reporter) -> float:
        """Seconds by which a host's clock is ahead of the farm's time."""
        its_time = reporter.clock.time()
        return 0 if its_time is None else its_time - self.wall()

    def _is_elsewhere(self, key: str) -> bool:
        return key.partition(".")[0] != self._machine

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Call this with a store's records, before a farm is made from them."""
        record = read_clock(saved)
        self._clock.resume(record, _read())
        self._began_unchecked = -math.inf if record else self.wall()

    def save(self, farm: Farm) -> None:
        """Give the time to the store. A chooser that starts compares its own with that."""
        self._save_at = uptime() + _SAVE_SECONDS
        farm.effects.changes[CLOCK] = self._clock.record()

    def time_for(self, reporter: Reporter) -> float:
        """The time by which a reporter is to end its host's reservation and drain."""
        its_time, stored = reporter.clock.time() or math.inf, reporter.host.stored
        ends = (stored.get(f"{kind}_until", 0) for kind in CLOSURES)
        # A new chooser's clock may be wrong, so it does not end what was made before it began.
        return (
            its_time
            if any(its_time < end <= self._began_unchecked for end in ends)
            else self.wall()
        )

    def tell(self, reporter: Reporter) -> None:
        """Send the time. A booking must follow it, or the reporter may end that by an old time."""
        if reporter.can_administer and reporter.clock.time() is not None:
            reporter.post({"op": "pong", "time": self.time_for(reporter)})

    def _witnesses(self, reporters: Mapping[str, Reporter], awaited: set[str]) -> Witnesses:
        clocks = (one.clock for key, one in reporters.items() if self._is_elsewhere(key))
        readings = (one.time() for one in islice(clocks, _MOST_WITNESSES) if one.is_steady)
        times = [one for one in readings if one is not None]
        absent = sum(map(self._is_elsewhere, islice(awaited, _MOST_WITNESSES - len(times))))
        return Witnesses(times, absent)

    def tick(
        self, farm: Farm, reporters: Mapping[str, Reporter], *, is_leading: bool
    ) -> Work[None]:
        """Give the time to the farm; and in a leader, to the store and the reporters."""
        reading = _read()
        jump = self._clock.check(
            reading, partial(self._witnesses, reporters, farm.membership.awaited)
        )
        told, offset = self._told, self._clock.wall(0)
        has_moved = told is None or abs(offset - told) > _MOVE_SECONDS
        if has_moved or not is_leading:
            self._told = offset if is_leading else None
        if is_leading and (has_moved or reading.uptime >= self._save_at):
            self.save(farm)
        farm.calendar.possible_jump = self.possible_jump
        farm.ageing_lag = self.wall() - self.aged()
        yield from farm.set_wall_offset(self.offset(), trio.current_time(), jump)
        for reporter in list(reporters.values()) if is_leading and has_moved else ():
            self.tell(reporter)
            yield
