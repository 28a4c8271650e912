"""Long work, done in steps so that other clients can be served in between.

A function that may take long is a generator. Each bare `yield` ends a step, and whoever drives
it may let anything else happen to the farm there. The core has no clock, so it estimates cost
in units of one simple test of one host, about a quarter of a microsecond.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

Work = Generator[None, None, T]
# Items, with a None at the end of each step.
Stream = Iterator[T | None]

STEP = 1000
_UNITS_A_SECOND = 4_000_000
# Each kind of work that no client is waiting for may take this share of the chooser's time.
_BACKGROUND_SHARE = 0.015
_MOST_SAVED = 200 * STEP
_LONGEST_REST_SECONDS = 2


class Pace:
    """Adds up costs, and says when a step is full."""

    __slots__ = ("spent",)

    def __init__(self) -> None:
        self.spent = 0

    def is_due(self, cost: int) -> bool:
        self.spent += cost
        if self.spent < STEP:
            return False
        self.spent = 0
        return True


def chunks(items: Sequence[T], cost: int) -> Iterator[Sequence[T]]:
    """As many items at a time as fit in a step, if each takes `cost`."""
    size = STEP // cost or 1
    return (items[start : start + size] for start in range(0, len(items), size))


def collect(items: Iterable[T], cost: int) -> Work[list[T]]:
    """Read a lazy iterable in steps. What it iterates over must not change meanwhile."""
    found, size = [], STEP // cost or 1
    for item in items:
        found.append(item)
        if not len(found) % size:
            yield
    return found


def finish(work: Work[T]) -> T:
    """Do all the steps at once."""
    try:
        while True:
            next(work)
    except StopIteration as finished:
        result: T = finished.value
        return result


def rest_after(steps: int) -> float:
    """The seconds to wait before repeating background work that took this many steps."""
    return steps * STEP / _UNITS_A_SECOND / _BACKGROUND_SHARE


class Budget:
    """A token bucket for background work. It fills with time, and is true while in credit."""

    def __init__(self) -> None:
        self._units: float = _MOST_SAVED
        self._filled_at: float | None = None

    def __bool__(self) -> bool:
        return self._units > 0

    def fill(self, now: float) -> None:
        if self._filled_at is not None:
            self.earn((now - self._filled_at) * _UNITS_A_SECOND * _BACKGROUND_SHARE)
        self._filled_at = now

    def earn(self, units: float) -> None:
        self._units = min(_MOST_SAVED, self._units + units)

    def spend(self, units: int) -> None:
        """Debt is capped, so that one costly item does not stop the rest for long."""
        deepest = -_LONGEST_REST_SECONDS * _UNITS_A_SECOND * _BACKGROUND_SHARE
        self._units = max(deepest, self._units - units)
