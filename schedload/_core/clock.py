"""The farm's time of day. It follows the system's clock, but not through a jump that may be wrong.

Bookings, logins and the history all end by this time, and what has ended cannot be brought back.
So after a jump the farm goes on counting from where it was, until there is reason to believe the
new time. To a chooser that starts, the time since it last ran is such a jump.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

from schedload._model.units import DAY, MINUTE, format_duration

# Two clocks agree if they differ by no more than this.
TOLERANCE = 2 * MINUTE
# A jump is believed once it has lasted this long, unless the hosts contradict it.
PATIENCE = 5 * MINUTE
# A chooser that has no other machine to ask believes at once that it was off for up to this long.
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
        # Whether the time is still counted from when the chooser last ran.
        self._is_resumed = False

    def wall(self, uptime: float) -> float:
        return uptime + self._offset

    def aged(self, uptime: float) -> float:
        """The time from which to measure the age of a record that is to be thinned or deleted."""
        return self.wall(uptime) - self._lag if self._is_checked else 0

    def record(self) -> dict[str, float]:
        return {"time": self.wall(self._last.uptime), "lag": self._lag, "lag_ends": self._lag_ends}

    @property
    def problem(self) -> str | None:
        if not self._is_in_doubt:
            return None
        gap = self._last.system - self.wall(self._last.uptime)
        own = "the time when it last ran" if self._is_resumed else "the farm's time"
        return (
            f"the chooser's clock is {by_how_much(gap)}, compared with {own}; it keeps to that"
            f" time until the hosts' clocks confirm the new one, or for {format_duration(PATIENCE)}"
            " if they do not contradict it"
        )

    def resume(self, record: dict[str, float] | None, reading: Reading, *, is_alone: bool) -> None:
        """Go on from a store's `record`. `is_alone` says that the store has no other machine."""
        was_checked, self._is_checked = self._is_checked, True
        if was_checked or not record:
            return
        self._last, self._steady_since = reading, reading.uptime
        self._lag, self._lag_ends = record["lag"], record["lag_ends"]
        self._offset = record["time"] - reading.uptime
        gap = reading.system - record["time"]
        if abs(gap) <= TOLERANCE or (is_alone and 0 < gap < _LIKELY_ABSENCE):
            self._move_to(reading.system)
        else:
            self._is_resumed = True
            self._doubt()

    def check(self, reading: Reading, ask: Callable[[], Witnesses]) -> float:
        """Call this often. It returns how long the chooser has just learnt that it was off."""
        last, self._last = self._last, reading
        passed = reading.uptime - last.uptime
        before, was_resumed = self.wall(reading.uptime), self._is_resumed
        self._lag = (
            max(0, self._lag - passed * (_CATCH_UP_RATE - 1)) if before < self._lag_ends else 0
        )
        has_jumped = abs(reading.system - last.system - passed) > TOLERANCE
        if has_jumped:
            self._steady_since = reading.uptime
        if abs(reading.system - before) <= TOLERANCE:
            self._believe("the chooser's clock agrees with the farm's time again")
        elif has_jumped or not self._is_in_doubt:
            self._doubt()
        if self._is_in_doubt or not self._is_checked:
            self._weigh(ask())
        return max(0, self.wall(reading.uptime) - before) if was_resumed else 0

    def _weigh(self, witnesses: Witnesses) -> None:
        uptime, system = self._last
        wall = self.wall(uptime)
        theirs, count = witnesses.majority() or (wall, 0)
        # After a stop any later time is possible, and the earlier of two ends fewer things.
        is_safer = self._is_resumed and wall < system < theirs
        moved = f"the farm's time has moved {by_how_much(system - wall)}, to the chooser's clock"
        if count and abs(theirs - system) <= TOLERANCE:
            self._is_checked = True
            self._believe(f"{moved}, since the hosts' clocks agree with that")
        elif self._is_resumed and wall < theirs and not is_safer:
            self._is_resumed = False
            self._move_to(theirs)
            self._note("the farm's time is taken from the hosts, which contradict the chooser")
        elif uptime >= self._steady_since + PATIENCE and (count < 2 or is_safer):
            self._is_checked = True
            self._believe(f"{moved}, since that has been steady for {format_duration(PATIENCE)}")

    def _doubt(self) -> None:
        self._is_in_doubt = True
        self._note(str(self.problem))

    def _believe(self, why: str) -> None:
        was_in_doubt, self._is_in_doubt, self._is_resumed = self._is_in_doubt, False, False
        self._move_to(self._last.system)
        if was_in_doubt:
            self._note(why)

    def _move_to(self, time: float) -> None:
        jump = time - self.wall(self._last.uptime)
        if abs(jump) > TOLERANCE:
            self._lag, self._lag_ends = max(0, self._lag + jump), time + _LONGEST_LAG
        self._offset += jump
