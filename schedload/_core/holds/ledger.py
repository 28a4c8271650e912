"""Every hold in force."""

from __future__ import annotations

from collections.abc import Iterator

from schedload._core.effects import Effects
from schedload._core.holds.hold import Hold
from schedload._core.holds.records import hold_record, store_key
from schedload._core.nested import remove_from
from schedload._core.timers import Timers


class Ledger:
    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self.by_user: dict[str, dict[str, Hold]] = {}
        # By the host's key, the holds that are charged to it.
        self._by_host: dict[str, dict[Hold, None]] = {}
        self.expiries: Timers[Hold] = Timers()

    def __iter__(self) -> Iterator[Hold]:
        for holds in self.by_user.values():
            yield from holds.values()

    def __len__(self) -> int:
        return sum(map(len, self.by_user.values()))

    def __contains__(self, hold: Hold) -> bool:
        return self.find(hold.user, hold.key) is hold

    def find(self, user: str, key: str | None) -> Hold | None:
        holds = self.by_user.get(user)
        return holds.get(key) if holds and key else None

    def add(self, hold: Hold) -> None:
        self.by_user.setdefault(hold.user, {})[hold.key] = hold
        self.amended(hold)

    def amended(self, hold: Hold) -> None:
        if hold.expires is not None:
            self.expiries.set(hold, hold.expires)
        # Other holds are not stored: an owner claims its own again, and the rest have no key.
        is_unowned = hold.request.key and not hold.request.session
        if hold.exclusive or is_unowned or hold.jobs or hold.stored:
            hold.stored = True
            self._effects.changes[store_key(hold)] = hold_record(hold, self._effects.wall_offset)
            self._effects.durable |= hold.exclusive

    def remove(self, hold: Hold) -> None:
        remove_from(self.by_user, hold.user, hold.key)
        self.expiries.cancel(hold)
        if hold.stored:
            self._effects.changes[store_key(hold)] = None

    def note_on_host(self, hold: Hold, key: str) -> None:
        self._by_host.setdefault(key, {})[hold] = None

    def forget_on_host(self, hold: Hold, key: str) -> None:
        remove_from(self._by_host, key, hold)

    def on_host(self, key: str) -> list[Hold]:
        return [hold for hold in self._by_host.get(key, ()) if hold in self]
