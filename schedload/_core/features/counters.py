"""Farm-wide counters, such as the seats of a licence."""

from __future__ import annotations

from collections.abc import Iterable

from schedload._core.changes import Changes
from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.table import HostTable
from schedload._core.placement.attempt import EMPTY, Attempt
from schedload._core.placement.rule import Quota
from schedload._core.policy import Policy
from schedload._core.request import Part, Request
from schedload._model.errors import UsageError


def asked_for(parts: Iterable[Part]) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for part in parts:
        for name, amount in part.query.needs.farm_use:
            amounts[name] = amounts.get(name, 0) + amount * part.slots
    return amounts


def taken_by(slots: Iterable[Slot]) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for slot in slots:
        for name, amount in slot.farm_use:
            amounts[name] = amounts.get(name, 0) + amount
    return amounts


def check_names(request: Request, table: HostTable, policy: Policy) -> None:
    """Refuse a counter that neither the configuration nor any host has."""
    fields = table.known_fields
    for part in request.parts:
        for name, _ in part.query.needs.host_use:
            if name in policy.host_counters or "counter_" + name in fields:
                continue
            known = {*policy.counters, *policy.host_counters}
            known |= {one.removeprefix("counter_") for one in fields if one.startswith("counter_")}
            listing = f"the counters are {', '.join(sorted(known))}" if known else "there are none"
            raise UsageError(f"unknown counter {name}; {listing}")


class Counters:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self.used: dict[str, int] = {}

    def count(self, hold: Hold, sign: int) -> None:
        for name, amount in taken_by(hold.slots).items() if hold.exclusive else ():
            self.used[name] = self.used.get(name, 0) + sign * amount
            if sign < 0:
                self._changes.announce(("counter", name))

    def free(self, name: str, policy: Policy) -> int:
        """Below 0 if the total has been lowered under what is held."""
        return policy.counters.get(name, 0) - self.used.get(name, 0)

    def quotas(self, attempt: Attempt) -> Iterable[Quota]:
        asked = asked_for(attempt.request.parts)
        if not asked:
            return ()
        given_back = taken_by(attempt.replacing.slots) if attempt.replacing else {}
        return [self._quota(attempt, name, asked[name], given_back.get(name, 0)) for name in asked]

    def _quota(self, attempt: Attempt, name: str, amount: int, given_back: int) -> Quota:
        total = attempt.policy.counters.get(name, 0)
        if attempt.horizon is EMPTY:
            free, state = total, f"{total} in all"
        else:
            free = max(0, self.free(name, attempt.policy) + given_back)
            state = f"{free} of {total} free"
        return Quota(
            f"counter {name}",
            free // amount,
            lambda: f"counter {name} has {state}, and this asks for {amount}",
            (("counter", name),),
        )
