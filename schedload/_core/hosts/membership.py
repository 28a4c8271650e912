"""Hosts arriving, reporting, falling silent and leaving."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from schedload._core.effects import Effects
from schedload._core.hosts.gpus import Process
from schedload._core.hosts.state import HostState, JobSocket, Topology
from schedload._core.hosts.table import HostTable
from schedload._core.timers import Timers
from schedload._core.work import Pace, Work
from schedload._model.errors import RefusedError, UsageError
from schedload._model.fields import DRAIN_FIELDS, LOAD_FIELDS, MAX_FIELDS

if TYPE_CHECKING:
    from schedload._model.fields import Fields

# A host that has gone may be rebooting, so requests that only it can serve wait this long.
GONE_SECONDS = 600
# How long the name of a host that is down can still be drained, and shows in `status`.
REMEMBERED_SECONDS = 90 * 86400
MAX_REMEMBERED = 50_000

UNDRAINED = {**dict.fromkeys(DRAIN_FIELDS), "drained": 0}

# Fields that `HostState.merge_layers` copies; a report without them can skip that step.
_FACTS = frozenset(
    {"hostname", "cpus", "max_clock", "load_limit", "drained", "reserved", "by_request", "fake"}
)


class Report(NamedTuple):
    """Checked fields from a reporter: all of them in a hello, then the changes."""

    const: Fields | None = None
    stored: Fields | None = None
    dynamic: Fields | None = None
    jobs: dict[str, tuple[float, int]] | None = None
    gpu_processes: tuple[Process, ...] | None = None
    # The fields that sensors have read again, and how many seconds ago.
    sensed: dict[str, float] | None = None
    # Only in a hello.
    job_socket: JobSocket | None = None


def last_report(host: HostState) -> Report:
    """All that is known of a host, as a hello at `host.heard_at` would give it."""
    ages = {name: host.heard_at - time for name, time in host.sensed_at.items()}
    layers = host.const, host.stored, host.dynamic
    return Report(*layers, host.jobs, host.gpu_processes, ages, host.job_socket)


def _updated(layer: Fields, changes: Fields | None) -> Fields:
    merged = layer | (changes or {})
    return {name: value for name, value in merged.items() if value is not None}


class Membership:
    def __init__(self, table: HostTable, effects: Effects) -> None:
        self._table = table
        self._effects = effects
        self._timers: Timers[HostState] = Timers()
        # When, by the wall clock, each absent host left; oldest first.
        self.left_at: dict[str, float] = {}
        # Hosts that were here when the last chooser stopped, and are not back yet.
        self.awaited: set[str] = set()
        # Drains, and undrains, that a reporter has not stored yet.
        self.drains: dict[str, Fields] = {}

    def restore_host(self, record: Fields) -> None:
        self._table.remember_name(record["name"])
        if record["left_at"] is None:
            self.awaited.add(record["name"].lower())
            self._table.set_awaiting(True)
        else:
            self.left_at[record["name"].lower()] = record["left_at"]

    def absent_entry(self, name: str, now: float) -> HostState:
        """The host that a hold names, whether or not its reporter is here."""
        is_new = self._table.find(name.lower()) is None
        host = self._table.entry(name)
        if is_new:
            host.gone_at = now
            self._timers.set(host, now + GONE_SECONDS)
        return host

    def join(self, report: Report, *, interval: float, topology: Topology, now: float) -> HostState:
        const, stored, dynamic = (_updated({}, layer) for layer in report[:3])
        _check_layers(const, stored, dynamic)
        host = self._table.entry(const["hostname"])
        host.name = const["hostname"]
        if not host.joined:
            self._table.admit(host)
        if host.key not in self.awaited and not host.present:
            self._effects.changes["host/" + host.key] = {"name": const["hostname"], "left_at": None}
        if host.key not in self.awaited and not host.answering:
            self._effects.host_events.append(("join", host.name, ""))
        self.awaited.discard(host.key)
        self.left_at.pop(host.key, None)
        self._table.present_count += not host.present
        host.overlay = self.drains.get(host.key)
        host.jobs, host.ended_jobs = report.jobs or {}, frozenset()
        host.gpu_processes, host.sensed_at = report.gpu_processes or (), {}
        host.interval, host.topology, host.job_socket = interval, topology, report.job_socket
        host.bindable_cpus = sum(len(core) for socket in topology for core in socket)
        host.present, host.slow = True, False
        host.heard_at = host.joined_at = now
        self._timers.set(host, host.slow_after)
        self._set_layers(host, const, stored, dynamic)
        self._table.set_awaiting(bool(self.awaited))
        if report.sensed:
            _note_readings(host, report.sensed, now)
        self._effects.log_resources(host, "join")
        return host

    def _set_layers(self, host: HostState, const: Fields, stored: Fields, dynamic: Fields) -> None:
        self._table.count_fields(host, -1)
        host.const, host.stored, host.dynamic = const, stored, dynamic
        host.merge_layers()
        self._table.changed(host)
        self._table.count_fields(host, +1)

    def report(self, host: HostState, report: Report, now: float) -> None:
        const, stored, dynamic, jobs, gpu_processes, sensed, _ = report
        host.heard_at = now
        if host.held_gpus:
            host.note_gpu_use(dynamic or {}, now)
        was_slow, host.slow = host.slow, False
        if was_slow:
            self._timers.set(host, host.slow_after)
            self._effects.notes.append(f"{host.name} is answering again")
            self._effects.host_events.append(("join", host.name, "it is answering again"))
        if jobs is not None:
            host.jobs = jobs
            host.ended_jobs = host.ended_jobs.intersection(jobs)
        if gpu_processes is not None:
            host.gpu_processes = gpu_processes
        if const or stored or (dynamic and not _only_new_values(host, dynamic)):
            self._change_layers(host, report)
        elif dynamic or was_slow or jobs is not None or gpu_processes is not None:
            host.take_values(dynamic or {})
            self._table.changed(host)
        if sensed:
            _note_readings(host, sensed, now)

    def _change_layers(self, host: HostState, report: Report) -> None:
        const = _updated(host.const, report.const) | {"hostname": host.name}
        layers = const, _updated(host.stored, report.stored), _updated(host.dynamic, report.dynamic)
        _check_layers(*layers)
        self._set_layers(host, *layers)

    def leave(self, host: HostState, now: float) -> None:
        host.present = False
        host.gone_at = now
        self._table.present_count -= 1
        self._table.changed(host)
        self._timers.set(host, now + GONE_SECONDS)
        self._note_absence(host.key, now)

    def _note_absence(self, key: str, now: float) -> None:
        left_at = self.left_at[key] = now + self._effects.wall_offset
        self._effects.changes["host/" + key] = {"name": self._table.names[key], "left_at": left_at}
        self._effects.host_events.append(("leave", self._table.names[key], ""))

    def stop_awaiting(self, now: float) -> Work[None]:
        while self.awaited:
            self._note_absence(self.awaited.pop(), now)
            yield
        self._table.set_awaiting(False)

    def set_drain(self, key: str, fields: Fields | None) -> None:
        """Keep a drain or undrain for a host; None once its reporter has stored it."""
        if fields is None:
            self.drains.pop(key, None)
        else:
            self.drains[key] = fields
        self._effects.changes["drain/" + key] = fields
        self._effects.durable = True
        if host := self._table.hosts.get(key):
            host.overlay = fields
            self._set_layers(host, host.const, host.stored, host.dynamic)

    def discount_stall(self, stall: float, now: float) -> None:
        for host in self._table.hosts.values():
            host.heard_at = min(now, host.heard_at + stall)

    def tick(self, now: float) -> Work[None]:
        pace = Pace()
        for host in self._timers.due(now):
            if not host.present:
                self._drop(host, now)
            elif host.slow_after > now:
                self._timers.set(host, host.slow_after)
            else:
                host.slow = True
                self._table.changed(host)
                self._effects.notes.append(f"{host.name} is slow: it has stopped reporting")
                self._effects.host_events.append(("leave", host.name, "it has stopped reporting"))
            if pace.is_due(200):
                yield
        wall = now + self._effects.wall_offset
        for key, fields in list(self.drains.items()):
            is_over = 0 < (fields.get("drained_until") or 0) <= wall
            if is_over and self.drains.get(key) is fields:
                self.set_drain(key, UNDRAINED)
                name = self._table.names.get(key, key)
                self._effects.host_events.append(("undrain", name, "its time was up"))
            if pace.is_due(200 if is_over else 1):
                yield
        self._forget_oldest(wall)

    def _drop(self, host: HostState, now: float) -> None:
        if host.slot_count:
            self._timers.set(host, now + GONE_SECONDS)
        else:
            self._table.remove(host)

    def _forget_oldest(self, wall: float) -> None:
        while self.left_at:
            key, left_at = next(iter(self.left_at.items()))
            has_room = len(self.left_at) <= MAX_REMEMBERED
            if key in self._table.hosts or (has_room and left_at + REMEMBERED_SECONDS > wall):
                return
            del self.left_at[key]
            self._table.forget_name(key)
            self._effects.changes["host/" + key] = None
            if key in self.drains:
                self.set_drain(key, None)


def _note_readings(host: HostState, ages: dict[str, float], now: float) -> None:
    times = host.sensed_at | {name: now - age for name, age in ages.items()}
    host.sensed_at = {name: time for name, time in times.items() if name in host.dynamic}


def _only_new_values(host: HostState, dynamic: Fields) -> bool:
    """The usual report: no field appears, vanishes or is one that a host keeps a copy of."""
    return (
        dynamic.keys() <= host.dynamic.keys()
        and None not in dynamic.values()
        and _FACTS.isdisjoint(dynamic)
        and not host.overlay
    )


def _check_layers(const: Fields, stored: Fields, dynamic: Fields) -> None:
    for name in ("hostname", "cpus"):
        if name not in const:
            raise UsageError(f"a host needs the const field {name}")
    if len(const.keys() | stored.keys() | dynamic.keys() | set(LOAD_FIELDS)) > MAX_FIELDS:
        raise RefusedError(f"a host may have {MAX_FIELDS} fields")
