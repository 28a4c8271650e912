"""Every hold in force, and what they add up to."""

from __future__ import annotations

from collections.abc import Iterator

from schedload._core.effects import Effects
from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.table import HostTable
from schedload._core.placement.fit import counter_total
from schedload._core.policy import Policy
from schedload._core.timers import Timers


def _store_key(hold: Hold) -> str:
    # The length keeps user a/b with key c apart from user a with key b/c.
    return f"hold/{len(hold.user)}/{hold.user}/{hold.key}"


class Ledger:
    def __init__(self, table: HostTable, effects: Effects) -> None:
        self._table = table
        self._effects = effects
        self.by_user: dict[str, dict[str, Hold]] = {}
        self.farm_use: dict[str, int] = {}
        self.expiries: Timers[Hold] = Timers()

    def __iter__(self) -> Iterator[Hold]:
        for holds in self.by_user.values():
            yield from holds.values()

    def __len__(self) -> int:
        return sum(map(len, self.by_user.values()))

    def find(self, user: str, key: str | None) -> Hold | None:
        holds = self.by_user.get(user)
        return holds.get(key) if holds and key else None

    def charge(self, slot: Slot) -> None:
        slot.host.charge(slot)
        for name, amount in slot.farm_use:
            self.farm_use[name] = self.farm_use.get(name, 0) + amount
        self._table.changed(slot.host)

    def discharge(self, slot: Slot) -> None:
        slot.host.discharge(slot)
        for name, amount in slot.farm_use:
            self.farm_use[name] -= amount
        self._table.changed(slot.host)

    def is_free(self, slot: Slot, policy: Policy) -> bool:
        """Whether the exclusive things that a slot from another chooser names are unclaimed."""
        host = slot.host
        if host.held_gpus.intersection(slot.gpus) or host.held_cpus.intersection(slot.cpu_set):
            return False
        if any(self.farm_use.get(name, 0) + n > policy.counters[name] for name, n in slot.farm_use):
            return False
        return not host.joined or (
            host.held_load + slot.load <= host.load_limit + 1e-6
            and all(
                host.held_counters.get(name, 0) + n <= counter_total(host, name, policy)
                for name, n in slot.host_use
            )
        )

    def add(self, hold: Hold) -> None:
        """Enter a hold whose slots have been charged."""
        self.by_user.setdefault(hold.user, {})[hold.key] = hold
        self.amended(hold)
        for slot in hold.slots:
            slot.hold = hold
            self._effects.log_resources(slot.host, "allocate", hold.key, hold.user)

    def amended(self, hold: Hold) -> None:
        if hold.expires is not None:
            self.expiries.set(hold, hold.expires)
        # An owner brings its other holds back itself, and nobody can name one with no key.
        if hold.exclusive or (hold.request.key and not hold.request.session):
            hold.stored = True
            self._effects.changes[_store_key(hold)] = hold.record(self._effects.wall_offset)
            self._effects.durable |= hold.exclusive

    def remove(self, hold: Hold, event: str) -> None:
        """Strike out a hold whose slots have been discharged."""
        holds = self.by_user[hold.user]
        del holds[hold.key]
        if not holds:
            del self.by_user[hold.user]
        self.expiries.cancel(hold)
        if hold.stored:
            self._effects.changes[_store_key(hold)] = None
        for slot in hold.slots:
            slot.hold = None
            if slot.job:
                self._effects.unwatched.append((slot.host, slot.job))
            self._effects.log_resources(slot.host, event, hold.key, hold.user)
