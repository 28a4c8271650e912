"""Hosts arriving, reporting, falling silent and leaving."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from schedload._core.effects import Effects
from schedload._core.hosts.gpus import DeviceProcess
from schedload._core.hosts.last_seen import (
    HostRecord,
    as_host,
    has_facts_of,
    host_record,
    layers_of,
)
from schedload._core.hosts.state import HostState, JobSocket, Topology
from schedload._core.hosts.table import HostTable
from schedload._core.store_format import with_sound_layers
from schedload._core.timers import Timers
from schedload._core.work import Pace, Work
from schedload._model.errors import RefusedError, UsageError
from schedload._model.fields import LOAD_FIELDS, MAX_FIELDS, Fields, without_nil

# A host that has gone may be rebooting, so requests that only it can serve wait this long.
# For a drained host, this counts from the end of its drain.
GONE_SECONDS = 600
# How long a host that is down can still be drained or booked, and shows in listings.
REMEMBERED_SECONDS = 90 * 86400
MAX_REMEMBERED = 50_000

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
    gpu_processes: tuple[DeviceProcess, ...] | None = None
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
    return without_nil(layer | (changes or {}))


class Membership:
    def __init__(self, table: HostTable, effects: Effects) -> None:
        self._table = table
        self._effects = effects
        self._timers: Timers[HostState] = Timers()
        # When, by the wall clock, each absent host left; oldest first.
        self.left_at: dict[str, float] = {}
        # Hosts that were here when the last chooser stopped, and are not back yet.
        self.awaited: set[str] = set()
        # The record of each host that is absent or awaited.
        self._last_seen: dict[str, HostRecord] = {}
        # The keys of the restored records whose layers have not been checked yet.
        self._unchecked: set[str] = set()
        self._overlays: dict[str, Fields] = {}
        # The table's version when a host that is not in it last changed.
        self.absent_version = 0
        # It is given a host's key whenever `closure_fields` may have changed.
        self.on_new_fields: Callable[[str], None] = lambda key: None

    def restore_host(self, record: HostRecord) -> None:
        key = record["name"].lower()
        self._table.remember_name(record["name"])
        self._last_seen[key] = record
        if "layers" in record:
            self._unchecked.add(key)
        if record["left_at"] is None:
            self.awaited.add(key)
            self._table.set_awaiting(True)
        else:
            self.left_at[key] = record["left_at"]
        self.on_new_fields(key)

    def _check_record(self, key: str) -> None:
        """Call this before reading a record's layers."""
        if key in self._unchecked:
            self._unchecked.remove(key)
            record = self._last_seen[key]
            self._last_seen[key] = with_sound_layers(record, self._effects.note_damage)

    def finish_restoring(self, now: float) -> None:
        self.left_at = dict(sorted(self.left_at.items(), key=lambda pair: pair[1]))
        for key in self.left_at:
            self._expect_back(key, now)

    def closure_fields(self, key: str) -> Fields:
        """Fields that include a host's reservation and drain, whether or not it is up."""
        if host := self._table.hosts.get(key):
            return host.fields
        fields = self._last_seen[key].get("closures", {}) if key in self._last_seen else {}
        return _updated(fields, self._overlays.get(key))

    def last_known(self, key: str) -> HostState | None:
        """If the host is down, a copy with no measurements. None if it is forgotten."""
        if key not in self._last_seen:
            return self._table.hosts.get(key)
        self._check_record(key)
        return as_host(self._last_seen[key], self._overlays.get(key), self._table.classes)

    def absent_entry(self, name: str, now: float) -> HostState:
        """The host that a hold names, whether or not its reporter is here."""
        is_new = self._table.find(name.lower()) is None
        host = self._table.entry(name)
        if is_new:
            host.gone_at = now
            self._timers.set(host, now + GONE_SECONDS)
        return host

    def join(self, report: Report, *, interval: float, topology: Topology, now: float) -> HostState:
        layers = report.const, report.stored, report.dynamic
        const, stored, dynamic = (_updated({}, layer) for layer in layers)
        _check_layers(const, stored, dynamic)
        host = self._table.entry(const["hostname"])
        host.name = const["hostname"]
        if not host.joined:
            self._table.admit(host)
        self._check_record(host.key)
        record, was_awaited = self._last_seen.pop(host.key, {}), host.key in self.awaited
        if not was_awaited and not host.answering:
            self._effects.record_event("join", host.name)
        self.awaited.discard(host.key)
        self.left_at.pop(host.key, None)
        if not host.present:
            self._table.present_count += 1
        host.overlay = self._overlays.get(host.key)
        host.jobs, host.ended_jobs = report.jobs or {}, frozenset()
        host.gpu_processes, host.sensed_at = report.gpu_processes or (), {}
        host.interval, host.topology, host.job_socket = interval, topology, report.job_socket
        host.bindable_cpus = sum(len(core) for socket in topology for core in socket)
        host.present, host.slow = True, False
        host.heard_at = host.joined_at = now
        self._timers.set(host, host.slow_after)
        self._set_layers(host, const, stored, dynamic)
        if not (was_awaited and has_facts_of(record, host)):
            self._save(host)
        self._table.set_awaiting(bool(self.awaited))
        if report.sensed:
            _note_readings(host, report.sensed, now)
        self._effects.log_resources(host, "join")
        return host

    def _save(self, host: HostState) -> None:
        """Store the host now, since it may go down while no chooser runs."""
        self._effects.changes["host/" + host.key] = host_record(host)

    def _set_layers(self, host: HostState, const: Fields, stored: Fields, dynamic: Fields) -> None:
        self._table.count_fields(host, -1)
        host.const, host.stored, host.dynamic = const, stored, dynamic
        host.merge_layers()
        self._table.changed(host)
        self._table.count_fields(host, +1)
        self.on_new_fields(host.key)

    def report(self, host: HostState, report: Report, now: float) -> None:
        const, stored, dynamic, jobs, gpu_processes, sensed, _ = report
        host.heard_at = now
        if host.held_gpus:
            host.note_gpu_use(dynamic or {}, now)
        was_slow, host.slow = host.slow, False
        if was_slow:
            self._timers.set(host, host.slow_after)
            self._effects.note("answering", f"{host.name} is answering again")
            self._effects.record_event("join", host.name, "it is answering again")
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
        if report.const or report.stored:
            self._save(host)

    def leave(self, host: HostState, now: float) -> None:
        host.present = False
        host.gone_at, host.lost_at = now, now + GONE_SECONDS
        self._table.present_count -= 1
        self._table.changed(host)
        self._note_absence(host.key, host_record(host), now)

    def _note_absence(self, key: str, record: HostRecord, now: float) -> None:
        left_at = self.left_at[key] = now + self._effects.wall_offset
        self._effects.changes["host/" + key] = self._last_seen[key] = record | {"left_at": left_at}
        self._effects.record_event("leave", self._table.names[key])
        self._expect_back(key, now)

    def stop_awaiting(self, now: float) -> Work[None]:
        while self.awaited:
            key = self.awaited.pop()
            self._note_absence(key, self._last_seen[key], now)
            yield
        self._table.set_awaiting(False)

    def _expect_back(self, key: str, now: float) -> None:
        """Keep a host that is down in the table for as long as requests should wait for it."""
        fields, host = self.closure_fields(key), self._table.hosts.get(key)
        lost_at = min(host.lost_at, now + GONE_SECONDS) if host else now
        if fields.get("drained"):
            forgotten_at = self.left_at[key] + REMEMBERED_SECONDS
            end = min(fields.get("drained_until") or forgotten_at, forgotten_at)
            lost_at = max(lost_at, end - self._effects.wall_offset + GONE_SECONDS)
        if lost_at > now:
            self._check_record(key)
        if host is None and lost_at > now and "layers" in self._last_seen[key]:
            host = self.absent_entry(self._table.names[key], now)
            self._table.admit(host)
            host.overlay = self._overlays.get(key)
            self._set_layers(host, *layers_of(self._last_seen[key]))
        if host:
            host.lost_at = lost_at
            self._timers.set(host, lost_at)
        else:
            self._note_absent_change()

    def _note_absent_change(self) -> None:
        self._table.version += 1
        self.absent_version = self._table.version

    def set_overlay(self, key: str, overlay: Fields, now: float) -> None:
        """Use these fields in place of those that the host reports."""
        self._overlays[key] = overlay
        if not overlay:
            del self._overlays[key]
        if host := self._table.hosts.get(key):
            host.overlay = overlay or None
            self._set_layers(host, host.const, host.stored, host.dynamic)
        if key in self.left_at:
            self._expect_back(key, now)
        self.on_new_fields(key)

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
                self._effects.note("slow", f"{host.name} is slow: it has stopped reporting")
                self._effects.record_event("leave", host.name, "it has stopped reporting")
            if pace.is_due(200):
                yield

    def _drop(self, host: HostState, now: float) -> None:
        if host.slot_count:
            self._timers.set(host, now + GONE_SECONDS)
        else:
            self._table.remove(host)
            self._note_absent_change()

    def overdue(self, wall: float) -> Iterator[str]:
        """The hosts that have been down too long to be remembered. Forget each before the next."""
        while self.left_at:
            key, left_at = next(iter(self.left_at.items()))
            has_room = len(self.left_at) <= MAX_REMEMBERED
            if has_room and left_at + REMEMBERED_SECONDS > wall:
                return
            yield key

    def forget(self, key: str, now: float) -> None:
        """Forget a host that is down. Holds on it stay until they end."""
        if host := self._table.hosts.get(key):
            self._table.dismiss(host)
            self._timers.set(host, now + GONE_SECONDS)
        self._unchecked.discard(key)
        del self.left_at[key], self._last_seen[key]
        self._table.forget_name(key)
        self._effects.changes["host/" + key] = None
        self.on_new_fields(key)
        self._note_absent_change()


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
