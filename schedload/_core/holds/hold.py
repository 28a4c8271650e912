"""Holds and their slots, and the form in which they are stored and carried between choosers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from schedload._core.hosts.state import HostState
from schedload._core.policy import Policy
from schedload._core.request import Counters, Request
from schedload._model import keywords
from schedload._model.errors import UsageError
from schedload._model.fields import MAX_CPUS, parse_hostname
from schedload._model.text import parse_name
from schedload._model.units import parse_count, parse_duration, parse_number, parse_size

UNKEYED_SECONDS = 10
KEYED_SECONDS = 70

Record = dict[str, Any]


class Slot:
    """What one job takes on one host."""

    __slots__ = (
        "host", "load", "mem", "gpus", "cpu_set", "host_use", "farm_use", "job", "pid", "born",
        "hold",
    )  # fmt: skip

    def __init__(
        self, host: HostState, load: float, mem: int, host_use: Counters, farm_use: Counters
    ) -> None:
        self.host = host
        self.load = load
        self.mem = mem
        self.host_use = host_use
        self.farm_use = farm_use
        self.gpus: tuple[int, ...] = ()
        self.cpu_set: tuple[int, ...] = ()
        # Once a process is attached: its name at the reporter, its PID, and when it began.
        self.job: str | None = None
        self.pid = 0
        self.born: object = None
        self.hold: Hold | None = None

    @property
    def exclusive(self) -> bool:
        return bool(
            self.gpus
            or self.cpu_set
            or self.host_use
            or self.farm_use
            or "load_limit" in self.host.fields
        )

    def record(self) -> Record:
        record: Record = {"host": self.host.name, "load": self.load}
        if self.mem:
            record["mem"] = self.mem
        if self.gpus:
            record["gpus"] = self.gpus
        if self.cpu_set:
            record["cpu_set"] = self.cpu_set
        if self.host_use or self.farm_use:
            record["use"] = dict(self.host_use + self.farm_use)
        if self.pid:
            record["pid"], record["born"] = self.pid, self.born
        return record


class Hold:
    __slots__ = ("key", "request", "slots", "granted_at", "expires", "exclusive", "stored")

    def __init__(self, key: str, request: Request, slots: list[Slot], granted_at: float) -> None:
        self.key = key
        self.request = request
        self.slots = slots
        self.granted_at = granted_at
        self.expires: float | None = None
        self.exclusive = False
        for slot in slots:
            self.exclusive = self.exclusive or slot.exclusive
        self.stored = False

    @property
    def user(self) -> str:
        return self.request.caller.user

    @property
    def hostnames(self) -> list[str]:
        return [slot.host.name for slot in self.slots]

    def job_name(self, rank: int) -> str:
        """The same at every chooser, so that the reporter's figures follow the hold."""
        return f"{self.request.session}.{self.request.serial}.{rank}"

    def attach(self, rank: int, pid: int, born: object) -> None:
        slot = self.slots[rank]
        slot.job, slot.pid, slot.born = self.job_name(rank), pid, born

    def record(self, wall_offset: float) -> Record:
        request = self.request
        options = {
            "hold_key": request.key,
            "hold_time": request.hold_time,
            "priority": request.priority,
            "comment": request.comment,
            "account": request.account,
            "app": request.app,
            "size": request.size,
            "group": request.group,
            "job": request.job,
            "session": request.session,
            "serial": request.serial,
            "fixed_pid": request.fixed_pid,
        }
        return {
            "key": self.key,
            "caller": request.caller[:3],
            "options": {name: value for name, value in options.items() if value},
            "slots": [slot.record() for slot in self.slots],
            "exclusive": self.exclusive,
            "granted_at": self.granted_at + wall_offset,
            "expires": None if self.expires is None else self.expires + wall_offset,
        }


def _numbers(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        raise UsageError(f"{what} must be a list")
    return tuple(parse_count(number, what, maximum=MAX_CPUS) for number in value)


def parse_born(value: object, what: str) -> object:
    """Whatever the reporter gave, if it is small."""
    if len(repr(value)) > 200:
        raise UsageError(f"{what} is too long")
    return value


# What the library adds to the options of a hold, on the wire only.
WIRE_HOLD: dict[str, keywords.Parser] = {
    **keywords.HOLD,
    "job": parse_name,
    "session": parse_name,
    "serial": parse_count,
    "waited": parse_duration,
    "fixed_pid": parse_count,
}
_SLOT: dict[str, keywords.Parser] = {
    "host": parse_hostname,
    "load": lambda value, what: parse_number(value, what, minimum=0),
    "mem": parse_size,
    "gpus": _numbers,
    "cpu_set": _numbers,
    "use": keywords.parse_use,
    "pid": parse_count,
    "born": parse_born,
}


def read_slots(
    hold: Hold, records: object, find: Callable[[str], HostState], policy: Policy
) -> None:
    """Give a hold the slots of a record, which may come from a client."""
    if not isinstance(records, list) or not 1 <= len(records) <= keywords.MAX_SLOTS:
        raise UsageError(f"a hold has 1 to {keywords.MAX_SLOTS} slots")
    for rank, record in enumerate(records):
        given = keywords.read_keywords(record, _SLOT)
        if "host" not in given:
            raise UsageError("a slot needs a host")
        use = given.get("use", ())
        slot = Slot(
            find(given["host"]),
            min(given.get("load", 1), MAX_CPUS),
            given.get("mem", 0),
            tuple(pair for pair in use if pair[0] not in policy.counters),
            tuple(pair for pair in use if pair[0] in policy.counters),
        )
        slot.gpus, slot.cpu_set = given.get("gpus", ()), given.get("cpu_set", ())
        hold.slots.append(slot)
        hold.exclusive = hold.exclusive or slot.exclusive
        if given.get("pid"):
            hold.attach(rank, given["pid"], given.get("born"))
