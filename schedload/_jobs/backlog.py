"""Which of many jobs should join the chooser's queue next.

Each waiter costs a connection, so only some wait at a time: the first in order, and beyond those
the first that asks for each different thing. That one can then pass larger jobs that do not fit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import lru_cache
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

from sortedcontainers import SortedList

from schedload._jobs.attempt import Task
from schedload._model import keywords

IN_ORDER = 32
MOST_WAITING = 128
# These differ among jobs that are otherwise alike.
_OWN = ("comment", "job", "job_name", "size")
_SHAPING = [row for row in keywords.TABLE if row.shapes]
# The other keywords may decide whether a job fits. `needs_of` reads those that shape it.
_NO_BEARING = {
    *_OWN,
    "program",
    "wait",
    "priority",
    "batch",
    "batch_size",
    *(row.name for row in _SHAPING),
}


class Needs(NamedTuple):
    """The keywords in which lines can differ, and which decide whether a job fits."""

    # What the amounts are of, and the keywords that are not amounts.
    kind: tuple[Hashable, ...]
    amounts: tuple[float, ...]


def needs_of(request: dict[str, Any]) -> Needs:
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


def _likeness(value: object) -> object:
    """A lambda in a loop is a new function each time, but mostly the same one."""
    if not isinstance(value, FunctionType):
        return value
    return id(value.__code__), value.__defaults__, list(map(id, value.__closure__ or ()))


def kind_of(task: Task) -> Hashable:
    """For a task whose request may differ from the others' in any keyword."""
    request = task.request
    kind = [(name, _likeness(request[name])) for name in sorted(request.keys() - _NO_BEARING)]
    return repr(kind), task.job.timing.time_limit


class _Entry(NamedTuple):
    turn: int
    priority: int
    origin: tuple[float, str]
    number: int
    # Tasks of one shape fit on the same hosts.
    shape: Hashable
    task: Task


def entry_of(task: Task) -> _Entry:
    """Raises UsageError."""
    priority = keywords.PUBLIC["priority"].parse(task.request.get("priority", 0), "priority")
    shape = needs_of(task.request), frozenset(task.avoid), task.kind, task.is_overdue, task.turn
    return _Entry(task.turn, priority, task.origin, task.number or 0, _shared(shape), task)


@lru_cache(maxsize=64)
def _shared(shape: Hashable) -> Hashable:
    """Thousands of tasks mostly have one shape."""
    return shape


def may_follow(leader: Task, task: Task) -> bool:
    """Whether the leader's hold and runner would do for this task too."""

    def kind(one: Task) -> tuple[object, ...]:
        job = one.job
        asked = {name: value for name, value in one.request.items() if name not in _OWN}
        return asked, one.avoid, job.context.ssh, job.context.login, job.timing

    # Only when it is prepared for a job does a runner say where its log begins, or ask for a tree.
    needs_preparing = any(one.job.log or one.job.context.sync for one in (leader, task))
    return not needs_preparing and kind(leader) == kind(task)


class Backlog:
    def __init__(self) -> None:
        self._entries: dict[Task, _Entry] = {}
        self._by_shape: dict[Hashable, SortedList[_Entry]] = {}
        self._heads: SortedList[_Entry] = SortedList()
        # The shapes of those that were taken and still wait, and how many have each.
        self._taken: dict[Task, Hashable] = {}
        self._waiting: Counter[Hashable] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, task: Task) -> bool:
        return task in self._entries

    def __iter__(self) -> Iterator[Task]:
        return iter(self._entries)

    @property
    def waiting(self) -> int:
        return len(self._taken)

    @property
    def is_uniform(self) -> bool:
        """Whether all that are here or waiting ask for the same."""
        return len(self._by_shape) <= 1 and self._waiting.keys() <= self._by_shape.keys()

    def first(self, count: int) -> list[Task]:
        """Of a backlog that is uniform."""
        return [entry.task for alike in self._by_shape.values() for entry in islice(alike, count)]

    def add(self, task: Task) -> None:
        entry = self._entries[task] = entry_of(task)
        if alike := self._by_shape.get(entry.shape):
            self._heads.remove(alike[0])
        else:
            alike = self._by_shape[entry.shape] = SortedList()
        alike.add(entry)
        self._heads.add(alike[0])

    def remove(self, task: Task) -> None:
        entry = self._entries.pop(task)
        alike = self._by_shape[entry.shape]
        self._heads.remove(alike[0])
        alike.remove(entry)
        if alike:
            self._heads.add(alike[0])
        else:
            del self._by_shape[entry.shape]

    def take(self, in_order: int) -> Task | None:
        """The next to ask for room, if one should now. It counts as waiting from here on.

        Once `in_order` are waiting, only one that asks for something different should.
        """
        waiting = self.waiting
        for *_, shape, task in self._heads if waiting < MOST_WAITING else ():
            if waiting < in_order or shape not in self._waiting:
                self.remove(task)
                self._taken[task] = shape
                self._waiting[shape] += 1
                return task
        return None

    def left_the_queue(self, task: Task) -> None:
        if task in self._taken:
            self._waiting -= Counter([self._taken.pop(task)])
