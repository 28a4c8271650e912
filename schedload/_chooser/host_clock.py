"""What a host's own clock shows."""

from __future__ import annotations

import math
import time
from functools import partial

from schedload._core.clock import PATIENCE, TOLERANCE

# Unlike trio's clock, this one goes on while the machine sleeps.
uptime = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class HostClock:
    """A host's own clock, from the times in its reporter's frames."""

    __slots__ = ("_offset", "_last", "_jumped_at")

    def __init__(self) -> None:
        self._offset: float | None = None
        self._last = self._jumped_at = -math.inf

    def hear(self, its_time: float) -> None:
        """A delayed frame makes a clock seem behind, so use the later of the last two readings."""
        offset = its_time - uptime()
        if self._offset is not None and abs(offset - self._last) > TOLERANCE:
            self._jumped_at = uptime()
        self._offset, self._last = max(offset, self._last), offset

    def time(self) -> float | None:
        """None if its reporter does not tell the time."""
        return None if self._offset is None else uptime() + self._offset

    @property
    def is_steady(self) -> bool:
        """A clock that has just jumped may have been set by the same bad source as ours."""
        return uptime() >= self._jumped_at + PATIENCE
