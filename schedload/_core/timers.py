"""Things that fall due."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Timers(Generic[Item]):
    """A heap with one live entry an item. Entries that were replaced are skipped, then swept."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Item]] = []
        self._live: dict[Item, tuple[float, int, Item]] = {}
        self._tie_breaker = itertools.count()

    def __contains__(self, item: Item) -> bool:
        return item in self._live

    def set(self, item: Item, when: float) -> None:
        entry = self._live[item] = (when, next(self._tie_breaker), item)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = list(self._live.values())
            heapq.heapify(self._heap)

    def advance(self, item: Item, when: float) -> None:
        """Set an item's time, unless it is due sooner already."""
        if item not in self._live or when < self._live[item][0]:
            self.set(item, when)

    def is_due(self, now: float) -> bool:
        """It may also be true of an entry that has been cancelled."""
        return bool(self._heap) and self._heap[0][0] <= now

    def cancel(self, item: Item) -> None:
        self._live.pop(item, None)

    def due(self, now: float) -> Iterator[Item]:
        while self._heap and self._heap[0][0] <= now:
            entry = heapq.heappop(self._heap)
            if self._live.get(entry[2]) is entry:
                del self._live[entry[2]]
                yield entry[2]
