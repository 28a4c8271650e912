"""Speed-scaled CPU time held, by user, account and host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, cast

from schedload._core.effects import Effects
from schedload._model.messages import UsageRow
from schedload._model.units import DAY

HALF_LIFE = 7 * DAY
MAX_ROWS = 100_000
# Credits wait to be added to the rows together, so that a release does not pay for it.
_MOST_PENDING = 50
_PENDING_SECONDS = 1


def _keys(user: str, account: str, host: str) -> tuple[str, ...]:
    return "usage/user/" + user, "usage/account/" + account, "usage/host/" + host


class Usage:
    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        # By store key: the total, the recent figure, and the time at which that held.
        self.rows: dict[str, list[float]] = {}
        self._pending: dict[tuple[str, str, str], float] = {}
        self._pending_since = 0.0

    def restore(self, stored: dict[str, dict[str, Any]]) -> None:
        for kind in ("usage/user", "usage/account", "usage/host"):
            self.rows.update((f"{kind}/{name}", row) for name, row in stored[kind].items())

    def credit(self, user: str, account: str, host: str, seconds: float, now: float) -> None:
        pending, names = self._pending, (user, account, host)
        if not 0 < len(pending) < _MOST_PENDING or now > self._pending_since + _PENDING_SECONDS:
            self.add_pending()
            self._pending_since = now
        pending[names] = pending.get(names, 0) + seconds

    def wall(self, now: float) -> float:
        return now + self._effects.wall_offset

    def save_at_once(self, user: str, account: str, host: str) -> None:
        """Have these totals go into the store with the next changes."""
        self.add_pending()
        for key in _keys(user, account, host):
            self._effects.changes[key] = self.rows.get(key)

    def add_pending(self) -> None:
        then = self._pending_since
        wall, read = self.wall(then), self.rows.get
        for (user, account, host), seconds in self._pending.items():
            for key in _keys(user, account, host):
                row = read(key)
                if row is None:
                    self._make_room()
                    row = self.rows[key] = [0, 0, wall]
                row[0] += seconds
                if wall - row[2] > 60:
                    row[1], row[2] = _decayed(row, wall), wall
                row[1] += seconds
                self._effects.save_later(key, read, then)
        self._pending.clear()

    def _make_room(self) -> None:
        if len(self.rows) >= MAX_ROWS:
            for key in sorted(self.rows, key=lambda key: self.rows[key][2])[: MAX_ROWS // 100]:
                del self.rows[key]
                self._effects.changes[key] = None

    def listing(self, now: float) -> Iterator[UsageRow]:
        self.add_pending()
        wall = self.wall(now)
        for key, row in list(self.rows.items()):
            _, kind, name = key.split("/", 2)
            yield {
                "kind": cast('Literal["user", "account", "host"]', kind),
                "name": name,
                "total": max(0.0, row[0]),
                "recent": max(0.0, _decayed(row, wall)),
            }


def _decayed(row: list[float], wall: float) -> float:
    return float(row[1] * 0.5 ** (max(0, wall - row[2]) / HALF_LIFE))
