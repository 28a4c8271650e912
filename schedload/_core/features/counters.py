"""Farm-wide counters, such as the seats of a licence."""

from __future__ import annotations

from collections.abc import Iterable

from schedload._core.changes import Changes
from schedload._core.features.counter_readings import Reading
from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.placement.attempt import EMPTY, Attempt
from schedload._core.placement.fit import one_or_more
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
            raise UsageError(f"unknown counter {name}; {listing}", keyword="use")


class Counters:
    def __init__(self, table: HostTable, policy: Policy, changes: Changes) -> None:
        self._table = table
        self._changes = changes
        self.held: dict[str, int] = {}
        # By counter and hold: the time of its grant or of its latest job's start, and its units.
        self._holders: dict[str, dict[Hold, tuple[float, int]]] = {}
        # For each counter that follows a sensor.
        self.readings: dict[str, Reading] = {}
        self.set_policy(policy, 0)

    def set_policy(self, policy: Policy, now: float) -> None:
        self._totals, before = policy.counters, self.readings
        self.readings = {}
        self._by_field: dict[str, list[str]] = {}
        for name, sensor in policy.counter_sensors.items():
            reading = before.get(name)
            if reading is None or reading.sensor != sensor:
                reading = Reading(sensor)
                reading.unseen = self._holders.get(name, {}).copy()
            self.readings[name] = reading
            self._by_field.setdefault(sensor.free_field, []).append(name)
        for host in self._table.hosts.values() if self.readings else ():
            if host.answering:
                self.note_report(host, now, is_back=True)

    def count(self, hold: Hold, sign: int, now: float) -> None:
        for name, amount in taken_by(hold.slots).items() if hold.exclusive else ():
            self.held[name] = self.held.get(name, 0) + sign * amount
            if sign > 0:
                self._expect_checkout(name, hold, hold.granted_at, amount)
                continue
            del self._holders[name][hold]
            if name in self.readings:
                self.readings[name].forget(hold, now, amount)
            self._changes.announce(("counter", name))

    def _expect_checkout(self, name: str, hold: Hold, since: float, amount: int) -> None:
        self._holders.setdefault(name, {})[hold] = since, amount
        if name in self.readings:
            self.readings[name].unseen[hold] = since, amount

    def note_start(self, hold: Hold, started: float) -> None:
        """A job has started under a hold. It checks its licences out now, not at the grant."""
        for name, holders in self._holders.items() if hold.exclusive else ():
            if hold in holders:
                since, amount = holders[hold]
                self._expect_checkout(name, hold, max(since, started), amount)

    def note_report(self, host: HostState, now: float, *, is_back: bool) -> None:
        """`is_back` says that the host, or one of its fields, may have been missing until now."""
        for field in self._by_field.keys() & host.fields.keys():
            for name in self._by_field[field]:
                before = self.free(name, now)
                self.readings[name].take(host, now, self._holders.get(name, {}))
                if self.free(name, now) > before or is_back:
                    self._changes.announce(("counter", name))

    def unheld(self, name: str) -> int:
        """Below 0 if the total has been lowered under what is held."""
        return self._totals.get(name, 0) - self.held.get(name, 0)

    def outside(self, name: str) -> int:
        """The seats that no hold has, but that the last reading does not leave free."""
        reading = self.readings.get(name)
        if reading is None or not reading.has_value:
            return 0
        return max(0, self.unheld(name) - max(0, reading.seats()))

    def in_use(self, name: str, now: float) -> int | None:
        """The seats that are checked out, by anyone. None without a reading to rely on."""
        if name not in self.readings or self.problem(name, now):
            return None
        return max(0, self._totals[name] - self.readings[name].value)

    def problem(self, name: str, now: float) -> str | None:
        return self.readings[name].problem(now) if name in self.readings else None

    def problem_message(self, name: str, now: float) -> str | None:
        problem = self.problem(name, now)
        return problem and f"counter {name} grants nothing new, as {problem}"

    def free(self, name: str, now: float) -> int:
        if self.problem(name, now):
            return min(0, self.unheld(name))
        return self.unheld(name) - self.outside(name)

    def free_once_released(self, name: str, now: float) -> int:
        return 0 if self.problem(name, now) else self.free(name, now) + self.held.get(name, 0)

    def quotas(self, attempt: Attempt) -> Iterable[Quota]:
        asked = asked_for(attempt.request.parts)
        if not asked:
            return ()
        given_back = taken_by(attempt.replacing.slots) if attempt.replacing else {}
        return [self._quota(attempt, name, asked[name], given_back.get(name, 0)) for name in asked]

    def _quota(self, attempt: Attempt, name: str, amount: int, given_back: int) -> Quota:
        total, problem = self._totals.get(name, 0), None
        if attempt.horizon is EMPTY:
            free, state = total, f"{total} in all"
        else:
            free = max(0, self.free(name, attempt.now) + given_back)
            state, problem = f"{free} of {total} free", self.problem_message(name, attempt.now)
            if outside := self.outside(name):
                state += f", with {outside} taken outside schedload"
        return Quota(
            "counter",
            f"counter {name}",
            one_or_more(amount, f"{name} licence"),
            free // amount,
            lambda: problem or f"counter {name} has {state}, and this asks for {amount}",
            (("counter", name),),
            state=problem or state,
        )
