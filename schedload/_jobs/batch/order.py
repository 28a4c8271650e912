"""The lines of a batch that wait for other lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Order(Generic[Item]):
    def __init__(self) -> None:
        # For each that waits: the names, and whether each must succeed.
        self.unmet: dict[Item, dict[str, bool]] = {}
        self._dependants: dict[str, list[Item]] = defaultdict(list)

    def hold_back(self, item: Item, dependencies: dict[str, bool]) -> None:
        self.unmet[item] = dependencies
        for name in dependencies:
            self._dependants[name].append(item)

    def dependants_of(self, name: str | None) -> Iterable[Item]:
        return self._dependants.get(name or "", ())

    def ended(self, name: str | None, *, is_ok: bool) -> Iterator[tuple[Item, bool]]:
        """Those that wait no more, each with whether it may start."""
        for item in self._dependants.pop(name or "", ()):
            if (unmet := self.unmet.get(item)) is not None:
                may_start = not unmet.pop(name or "") or is_ok
                if not (unmet and may_start):
                    del self.unmet[item]
                    yield item, may_start
