"""Keeping a result up to date from the hosts that have changed."""

from __future__ import annotations

from abc import ABC, abstractmethod

from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.work import STEP, Work


class Follower(ABC):
    """Something worked out from each host, and kept up to date from the table's log."""

    def __init__(self, table: HostTable, cost: int) -> None:
        self._table = table
        self._cost = cost
        self.start_afresh()

    def start_afresh(self) -> None:
        self._version = -1
        self._stale: list[HostState] = []

    def catch_up(self) -> Work[None]:
        """Take in every change so far. It may be stopped between steps."""
        table, spent, wanted = self._table, 0, self._table.version
        while self._stale or self._version < wanted:
            if self._stale:
                self.update(self._stale.pop())
                if (spent := spent + self._cost) >= STEP:
                    spent = 0
                    yield
            elif self._version < table.oldest_version:
                self.clear()
                self._stale, self._version = list(table.hosts.values()), table.version
            else:
                self._stale, self._version = table.changed_since(self._version), table.version

    @abstractmethod
    def clear(self) -> None:
        """Forget every host."""

    @abstractmethod
    def update(self, host: HostState) -> None:
        """Take in a host that is new or has changed."""
