"""Which of a batch's jobs should join the chooser's queue next.

Each waiter costs a connection, so only some wait at a time: the first in order, and beyond those
the first that asks for each different thing. That one can then pass larger jobs that do not fit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from schedload._jobs.job import StartError
from schedload._model import keywords

IN_ORDER = 32
MOST_WAITING = 128
_SHAPING = [row for row in keywords.TABLE if row.shapes]


class Needs(NamedTuple):
    """The keywords in which lines can differ, and which decide whether a job fits."""

    # What the amounts are of, and the keywords that are not amounts.
    kind: tuple[Hashable, ...]
    amounts: tuple[float, ...]


def _needs(request: dict[str, Any]) -> Needs:
    kind: list[Hashable] = []
    amounts: list[float] = []
    for row in _SHAPING:
        if request.get(row.name) is None:
            continue
        value = row.parse(request[row.name], row.name)
        if row.shapes == "kind":
            kind.append((row.name, value))
            continue
        # `use` has an amount for each of its counters.
        for name, amount in value if isinstance(value, tuple) else [("", value)]:
            kind.append((row.name, name))
            amounts.append(amount)
    return Needs(tuple(kind), tuple(amounts))


@dataclass(eq=False)
class Task:
    """A line of the job file or a submitted command, through all its tries."""

    number: int
    request: dict[str, Any]
    # What decides whether it fits, beside its needs. A shorter job may fit before a booking.
    kind: Hashable = None
    failures: int = 0
    # How many ids it has used up.
    starts: int = 0
    # Hosts to avoid. One in `failed_on` is used again if no other is left.
    failed_on: list[str] = field(default_factory=list)
    unstarted_on: list[str] = field(default_factory=list)
    start_errors: list[StartError] = field(default_factory=list)

    @property
    def avoid(self) -> list[str]:
        return self.failed_on + self.unstarted_on

    @cached_property
    def needs(self) -> Needs:
        return _needs(self.request)

    @property
    def shape(self) -> Hashable:
        return self.needs, frozenset(self.avoid), self.kind

    @cached_property
    def place(self) -> tuple[int, int]:
        priority = keywords.PUBLIC["priority"].parse(self.request.get("priority", 0), "priority")
        return priority, self.number

    def check(self) -> None:
        """Raise UsageError now for what a backlog could not read."""
        hash((self.needs, self.place))

    def __lt__(self, other: Task) -> bool:
        return self.place < other.place


class Backlog:
    """A task must not change between `add` and `left_the_queue`."""

    def __init__(self) -> None:
        self._by_shape: dict[Hashable, SortedList[Task]] = {}
        self._heads: SortedList[Task] = SortedList()
        self._waiting: Counter[Hashable] = Counter()

    def __bool__(self) -> bool:
        return bool(self._heads)

    def __contains__(self, task: Task) -> bool:
        return task in self._by_shape.get(task.shape, ())

    @property
    def is_uniform(self) -> bool:
        """Whether all that are here or waiting ask for the same."""
        return len(self._by_shape) <= 1 and self._waiting.keys() <= self._by_shape.keys()

    def first(self, count: int) -> list[Task]:
        """Of a backlog that is uniform."""
        return [task for alike in self._by_shape.values() for task in alike[:count]]

    def add(self, task: Task) -> None:
        if alike := self._by_shape.get(task.shape):
            self._heads.remove(alike[0])
        else:
            alike = self._by_shape[task.shape] = SortedList()
        alike.add(task)
        self._heads.add(alike[0])

    def remove(self, task: Task) -> None:
        alike = self._by_shape[task.shape]
        self._heads.remove(alike[0])
        alike.remove(task)
        if alike:
            self._heads.add(alike[0])
        else:
            del self._by_shape[task.shape]

    def take(self) -> Task | None:
        """The next to ask for room, if one should now. It counts as waiting from here on."""
        waiting = self._waiting.total()
        if waiting >= MOST_WAITING:
            return None
        for task in self._heads:
            if waiting < IN_ORDER or task.shape not in self._waiting:
                break
        else:
            return None
        self.remove(task)
        self._waiting[task.shape] += 1
        return task

    def left_the_queue(self, task: Task) -> None:
        self._waiting -= Counter([task.shape])
