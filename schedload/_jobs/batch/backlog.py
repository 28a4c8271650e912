"""Which of a batch's jobs should join the chooser's queue next.

Each waiter costs a connection, so only some wait at a time: the first in order, and beyond those
the first that asks for each different thing. That one can then pass larger jobs that do not fit.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from sortedcontainers import SortedList

from schedload._jobs.batch.job_file import Line
from schedload._model import keywords

IN_ORDER = 32
MOST_WAITING = 128
_SHAPING = [row.name for row in keywords.TABLE if row.shapes]


@dataclass(eq=False)
class Task:
    """A line of the job file, through all its tries."""

    line: Line
    request: dict[str, Any]
    failures: int = 0
    # Hosts to avoid. One in `failed_on` is used again if no other is left.
    failed_on: list[str] = field(default_factory=list)
    unstarted_on: list[str] = field(default_factory=list)

    @property
    def avoid(self) -> list[str]:
        return self.failed_on + self.unstarted_on

    @property
    def needs(self) -> Hashable:
        return tuple(str(self.request.get(name)) for name in _SHAPING)

    @property
    def shape(self) -> Hashable:
        return self.needs, frozenset(self.avoid)

    @property
    def place(self) -> tuple[int, int]:
        return self.request.get("priority", 0), self.line.number

    def __lt__(self, other: Task) -> bool:
        return self.place < other.place


class Backlog:
    """A task must not change between `add` and `left_the_queue`."""

    def __init__(self) -> None:
        self._by_shape: dict[Hashable, list[Task]] = {}
        self._heads: SortedList[Task] = SortedList()
        self._waiting: Counter[Hashable] = Counter()

    def __bool__(self) -> bool:
        return bool(self._heads)

    def add(self, task: Task) -> None:
        alike = self._by_shape.setdefault(task.shape, [])
        if alike:
            self._heads.remove(alike[0])
        heapq.heappush(alike, task)
        self._heads.add(alike[0])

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
        alike = self._by_shape[task.shape]
        self._heads.remove(heapq.heappop(alike))
        if alike:
            self._heads.add(alike[0])
        else:
            del self._by_shape[task.shape]
        self._waiting[task.shape] += 1
        return task

    def left_the_queue(self, task: Task) -> None:
        self._waiting -= Counter([task.shape])
