"""The farm's time of day. It follows the system's clock, but not through a jump that may be wrong.

Bookings, logins and the history all end by this time, and what has ended cannot be brought back.
So after a jump the farm goes on counting from where it was, until there is reason to believe the
new time. A chooser that starts believes at once any likely time since it last ran.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

from schedload._model.units import DAY, MINUTE, format_duration

# Two clocks agree if they differ by no more than this.
TOLERANCE = 2 * MINUTE
# A jump is believed once it has lasted this long, unless the hosts contradict it.
PATIENCE = 5 * MINUTE
# A chooser believes at once that it was off for up to this long.
_LIKELY_ABSENCE = 45 * DAY
# After a jump forwards, old records age this many times faster until they have caught up.
_CATCH_UP_RATE = 24
# They catch up at once when it has lasted this long.
_LONGEST_LAG = 7 * DAY


class Reading(NamedTuple):
    # Seconds on a clock that nobody can set.
    uptime: float
    # The system's time of day.
    system: float


class Witnesses(NamedTuple):
    """The clocks of the other machines."""

    times: Sequence[float] = ()
    # How many more are expected soon.
    absent: int = 0

    def majority(self) -> tuple[float, int] | None:
        """The time on which most agree, and how many do."""
        middle = median_low(self.times) if self.times else 0
        count = sum(abs(time - middle) <= TOLERANCE for time in self.times)
        return (middle, count) if 2 * count > len(self.times) + self.absent else None


class Jump(NamedTuple):
    """A move of the farm's time that is more than a small correction."""

    seconds: float
    # Whether the chooser has learnt that it was off for that much longer.
    was_off: bool = False


def _agree(one: float, other: float) -> bool:
    return abs(one - other) <= TOLERANCE


def by_how_much(ahead: float) -> str:
    return f"{format_duration(round(abs(ahead)))} {'ahead' if ahead > 0 else 'behind'}"


class Clock:
    def __init__(self, reading: Reading, note: Callable[[str], None]) -> None:
        self._note, self._last = note, reading
        self._offset = reading.system - reading.uptime
        # The seconds of jumps forwards by which old records have not aged yet.
        self._lag: float = 0
        self._lag_ends: float = 0
        # False until the time has been compared with a store's, or with the hosts'.
        self._is_checked = False
        # The uptime at which the system's clock last jumped, or the chooser started.
        self._steady_since = reading.uptime
        self._is_in_doubt = False
        # Whether several hosts have contradicted the system's clock since then.
        self._is_outvoted = False
        # When the chooser last ran, until it is settled how long it was off. Then infinite.
        self._last_ran = math.inf

    def wall(self, uptime: float) -> float:
        return uptime + self._offset

    def aged(self, uptime: float) -> float:
        """The time from which to measure the age of a record that is to be thinned or deleted."""
        return self.wall(uptime) - self._lag if self._is_checked else 0

    def record(self) -> dict[str, float]:
        time, lag = self.wall(self._last.uptime), self._lag
        return {"time": time, "lag": lag, "lag_ends": self._lag_ends, "doubted": self._is_in_doubt}

    @property
    def _gap(self) -> float:
        return self._last.system - self.wall(self._last.uptime)

    @property
    def possible_jump(self) -> float:
        """The seconds by which the farm's time may be about to move. 0 if it is sure."""
        return self._gap if self._is_in_doubt and not self._is_outvoted else 0

    @property
    def problem(self) -> str | None:
        if not self._is_in_doubt:
            return None
        own = "the time when it last ran" if self._last_ran < math.inf else "the farm's time"
        return (
            f"the chooser's clock is {by_how_much(self._gap)}, compared with {own}; it keeps to"
            " that time until the hosts' clocks confirm the new one, or for"
            f" {format_duration(PATIENCE)} if they do not contradict it"
        )

    def _is_likely(self, time: float) -> bool:
        return self._last_ran - TOLERANCE <= time < self._last_ran + _LIKELY_ABSENCE

    def resume(self, record: dict[str, float] | None, reading: Reading) -> None:
        """Go on from a store's `record`."""
        was_checked, self._is_checked = self._is_checked, True
        if was_checked or not record:
            return
        self._last, self._steady_since = reading, reading.uptime
        self._lag, self._lag_ends = record["lag"], record["lag_ends"]
        self._offset, self._last_ran = record["time"] - reading.uptime, record["time"]
        if _agree(reading.system, self._last_ran):
            self._believe("")
        elif self._is_likely(reading.system) and not record.get("doubted"):
            self._move_to(reading.system)
        else:
            self._doubt()

    def check(self, reading: Reading, ask: Callable[[], Witnesses]) -> Jump | None:
        """Call this often. It returns the jump that the farm's time has just made."""
        last, self._last = self._last, reading
        passed = reading.uptime - last.uptime
        before, was_resumed = self.wall(reading.uptime), self._last_ran < math.inf
        self._lag = (
            max(0, self._lag - passed * (_CATCH_UP_RATE - 1)) if before < self._lag_ends else 0
        )
        has_jumped = not _agree(reading.system, last.system + passed)
        if has_jumped:
            self._steady_since, self._is_outvoted = reading.uptime, False
        if _agree(reading.system, before):
            self._move_to(reading.system)
            if self._is_in_doubt:
                self._believe("the chooser's clock agrees with the farm's time again")
        elif has_jumped and reading.system < last.system and self._is_likely(reading.system):
            self._is_in_doubt = True
            self._believe(f"{self._moved}, since that was put back soon after the start")
        elif has_jumped or not self._is_in_doubt:
            self._doubt()
        if self._is_in_doubt or was_resumed or not self._is_checked:
            self._weigh(ask())
        after = self.wall(reading.uptime)
        return None if _agree(after, before) else Jump(after - before, was_resumed)

    @property
    def _moved(self) -> str:
        return f"the farm's time has moved {by_how_much(self._gap)}, to the chooser's clock"

    def _weigh(self, witnesses: Witnesses) -> None:
        uptime, system = self._last
        theirs, count = witnesses.majority() or (system, 0)
        if count and _agree(theirs, system):
            self._is_checked = True
            self._believe(f"{self._moved}, since the hosts' clocks agree with that")
            return
        # After a stop any later time is possible, and the earlier of two ends fewer things.
        earliest = self._last_ran - TOLERANCE
        is_safer = earliest <= theirs and not earliest <= system < theirs
        if is_safer and count >= (1 if self._is_in_doubt else 2):
            self._last_ran = math.inf
            self._move_to(theirs)
            self._note("the farm's time is taken from the hosts, which contradict the chooser")
            self._doubt()
        if count >= 2 and self._last_ran == math.inf:
            self._is_outvoted = True
        if uptime >= self._steady_since + PATIENCE and not self._is_outvoted:
            self._is_checked = True
            why = f"since that has been steady for {format_duration(PATIENCE)}"
            self._believe(f"{self._moved}, {why}")

    def _doubt(self) -> None:
        self._is_in_doubt = True
        self._note(str(self.problem))

    def _believe(self, why: str) -> None:
        if self._is_in_doubt:
            self._note(why)
        self._is_in_doubt, self._is_outvoted, self._last_ran = False, False, math.inf
        self._move_to(self._last.system)

    def _move_to(self, time: float) -> None:
        jump = time - self.wall(self._last.uptime)
        if abs(jump) > TOLERANCE:
            self._lag, self._lag_ends = max(0, self._lag + jump), time + _LONGEST_LAG
        self._offset += jump
