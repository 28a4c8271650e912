"""Track records: what jobs' outcomes say about each host, and what follows for the next job."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from schedload._core.effects import Effects
from schedload._core.features.track_records.apps import (
    ANY_APP,
    CEILING,
    UNRELATED_JOBS,
    App,
    TrackRecord,
)
from schedload._core.hosts.state import DEFAULT_CLOCK, HostState
from schedload._core.policy import Policy
from schedload._core.request import UNNAMED_APP, is_default_name
from schedload._model.units import DAY

# About 25 MB. The records that were used longest ago make way.
MAX_RECORDS = 50_000
# A host whose last job failed gets one more after this many of the app's jobs.
PROBE_JOBS = 49
# Where jobs are long, that could take days; so a waiter may try a benched host after this long.
REST_SECONDS = 600
# With many bad hosts, probes must not become most of the work.
_JOBS_BETWEEN_PROBES = 4
# An allowance this low is announced. It takes three more failures than successes.
_LOW_ALLOWANCE = CEILING // 8
_WORK = {ANY_APP: "starting jobs", UNNAMED_APP: "jobs with no app"}


def _news_of(app: App, host: str, *, is_cut: bool) -> str | None:
    """What to announce of a changed record. Slight cuts are common, so they are only counted."""
    record = app.records[host]
    what = _WORK.get(app.name, f"app {app.name}")
    was_benched = app.announced.get(host)
    if was_benched is not None and record.allowance == CEILING and not record.failures:
        del app.announced[host]
        return f"{host} is back in full use for {what}"
    if not (app.stands_out(record) or record.total_wrong):
        return None
    is_benched = app.is_benched(record)
    is_newly_limited = record.allowance <= _LOW_ALLOWANCE and was_benched is None
    if is_newly_limited or (is_benched and not was_benched):
        app.announced[host] = is_benched
        state = "it gets only probes" if is_benched else f"its allowance is now {record.allowance}"
        return f"{host} fails at {what}: {state}"
    if is_cut and was_benched is None:
        app.slight_cuts += 1
        if app.slight_cuts == 1:
            return f"{host} failed at {what}: its allowance is now {record.allowance}"
        if math.log10(app.slight_cuts).is_integer():
            return f"failures have cut allowances for {what} {app.slight_cuts} times"
    return None


class Records:
    def __init__(self, policy: Policy, effects: Effects) -> None:
        self.policy = policy
        self._effects = effects
        self.apps: dict[str, App] = {}
        self._count = 0
        # The records with no job running, least recently used first. Only these are evicted.
        self._idle: OrderedDict[tuple[str, str], None] = OrderedDict()

    def app(self, name: str) -> App:
        if name not in self.apps:
            self.apps[name] = App(name)
        return self.apps[name]

    def record(self, name: str, host: str) -> TrackRecord:
        if name not in self.apps or host not in self.apps[name].records:
            while self._count >= MAX_RECORDS and self._idle:
                self.reset(*next(iter(self._idle)))
            self.app(name).records[host] = TrackRecord()
            self._count += 1
        record = self.apps[name].records[host]
        if not record.running:
            self._idle[name, host] = None
            self._idle.move_to_end((name, host))
        return record

    def restore(self, apps: dict[str, Any], records: dict[str, Any]) -> None:
        for name, saved in apps.items():
            self.app(name).restore(saved)
        for key, saved in records.items():
            host, _, name = key.partition("/")
            record, app = self.record(name, host), self.apps[name]
            record.restore(saved)
            if record.failures:
                app.suspects.add(host)
            if record.allowance < CEILING:
                app.limited.add(host)
            if record.allowance <= _LOW_ALLOWANCE:  # So that its recovery is announced.
                app.announced[host] = False

    def _read(self, key: str) -> dict[str, Any] | None:
        _, host, name = key.split("/", 2)
        app = self.apps.get(name)
        return app.records[host].saved() if app and host in app.records else None

    def _save(self, app: App, hosts: Iterable[str]) -> None:
        self._effects.changes["app/" + app.name] = app.saved()
        for host in hosts:
            self._effects.changes[f"record/{host}/{app.name}"] = app.records[host].saved()

    def reset(self, name: str, host: str) -> None:
        app = self.apps[name]
        running = app.records[host].running
        app.forget(host)
        app.version += 1
        self._effects.changes[f"record/{host}/{name}"] = None
        if running:
            app.records[host] = TrackRecord(running=running)
            return
        self._count -= 1
        del self._idle[name, host]
        if not app.records:
            del self.apps[name]
            self._effects.changes["app/" + name] = None

    def _names(self, name: str) -> list[str]:
        return [name, ANY_APP] if ANY_APP in self.apps and name != ANY_APP else [name]

    def _today(self, now: float) -> int:
        return int((now + self._effects.wall_offset) // DAY)

    def started(self, name: str, host: str, now: float, *, is_new: bool) -> None:
        for each in self._names(name):
            record, app = self.record(each, host), self.apps[each]
            app.jobs += 1
            record.last_job, record.last_tried = app.jobs, now
            if record.failures:
                app.last_probe = app.jobs
        record = self.record(name, host)
        record.running += 1
        self._idle.pop((name, host), None)
        self.apps[name].busy.add(host)
        if is_new:
            today = self._today(now)
            record.day, record.today = today, 1 + (record.today if record.day == today else 0)
            self._effects.save_later(f"record/{host}/{name}", self._read, now)

    def ended(self, name: str, host: str) -> None:
        record = self.record(name, host)
        record.running -= 1
        if not record.running:
            self.apps[name].busy.discard(host)
            self._idle[name, host] = None

    def _weigh(self, name: str, host: str, judge: Callable[[App], Iterable[str]]) -> None:
        """Apply a result, then save and announce whatever it changed."""
        self.record(name, host)
        app = self.apps[name]
        before = {one: app.records[one].allowance for one in (host, *app.suspects)}
        changed = list(judge(app))
        self._save(app, changed)
        # A success elsewhere may be what makes a host stand out.
        for one in dict.fromkeys([*changed, *app.suspects.difference(app.announced)]):
            allowance = app.records[one].allowance
            (app.limited.add if allowance < CEILING else app.limited.discard)(one)
            if news := _news_of(app, one, is_cut=allowance < before.get(one, CEILING)):
                self._effects.note("track_record", news)

    def succeeded(self, name: str, host: str) -> None:
        self._weigh(name, host, lambda app: app.succeeded(host))

    def failed(self, name: str, host: str) -> None:
        self._weigh(name, host, lambda app: app.failed(host))

    def failed_to_start(self, host: str, now: float) -> None:
        record = self.record(ANY_APP, host)
        record.last_tried = max(record.last_tried, now)
        self.failed(ANY_APP, host)

    def failed_starts(self, host: HostState, now: float) -> int:
        """How many jobs in a row could not start there, or 0 once the host has rested."""
        record = self.apps[ANY_APP].records.get(host.key) if ANY_APP in self.apps else None
        return record.failures if record and now - record.last_tried < REST_SECONDS else 0

    def blame(self, name: str, host: str, *, is_noted: bool, is_wrong: bool = False) -> None:
        """Blame a host for a job that another host got right."""

        def judge(app: App) -> list[str]:
            if not is_noted:
                app.note_failure(host)
            if app.records[host].unblamed and (is_wrong or app.is_in_doubt(app.records[host])):
                app.cut_allowance(host)
            if is_wrong:
                app.records[host].total_wrong += 1
            return [host]

        self._weigh(name, host, judge)

    def restricts(self, name: str) -> bool:
        """Whether any host could be closed to an app, or rank lower for it."""
        if self.policy.daily_quota is not None:
            return True
        return any(map(self.has_doubts, self._names(name)))

    def has_doubts(self, name: str) -> bool:
        app = self.apps.get(name)
        return bool(app and (app.suspects or app.limited))

    def has_failed(self, name: str, host: HostState) -> bool:
        """Whether its last job of the app failed, or did not start."""
        return any(record.failures for _, record in self._records_of(name, host))

    def is_benched(self, name: str, host: HostState) -> bool:
        return any(app.is_benched(record) for app, record in self._records_of(name, host))

    def _records_of(self, name: str, host: HostState) -> Iterator[tuple[App, TrackRecord]]:
        for each in self._names(name):
            if (app := self.apps.get(each)) and (record := app.records.get(host.key)):
                yield app, record

    def free_allowance(
        self, name: str, host: HostState, now: float, *, once_idle: bool = False
    ) -> float:
        """How many more jobs of an app the host may take, now or once its jobs have ended."""
        record = self.apps[name].records.get(host.key) if name in self.apps else None
        free = math.inf
        if record and record.allowance < CEILING:
            free = record.allowance - (0 if once_idle else record.running)
        if self.policy.daily_quota is not None and not is_default_name(name):
            used = record.today if record and record.day == self._today(now) else 0
            free = min(free, self.policy.daily_quota - used)
        return free

    def due_for_probe(self, name: str) -> list[str]:
        due = []
        for each in self._names(name):
            app = self.apps.get(each)
            if app and app.suspects and app.jobs - app.last_probe >= _JOBS_BETWEEN_PROBES:
                for host in app.suspects:
                    record = app.records[host]
                    wait = UNRELATED_JOBS if record.is_in_one_burst else PROBE_JOBS
                    if app.jobs - record.last_job >= wait:
                        due.append((record.last_job, host))
        return [host for _, host in sorted(due)]

    def is_rested(self, name: str, host: HostState, now: float) -> bool:
        records = self._records_of(name, host)
        return all(now - one.last_tried >= REST_SECONDS for _, one in records if one.failures)

    def speed(self, name: str | None, host: HostState) -> float:
        app = self.apps.get(name) if name else None
        return app.speed(host) if app else host.clock / DEFAULT_CLOCK

    def describe(self, name: str, host: HostState, now: float) -> str:
        """Why a host is closed to an app, or ranks lower for it."""
        if self.free_allowance(name, host, now) <= 0:
            record = self.apps[name].records.get(host.key) if name in self.apps else None
            if record and record.running >= record.allowance < CEILING:
                return f"it holds its allowance of {record.allowance}"
            return f"it has had its daily quota of {self.policy.daily_quota}"
        return "; ".join(
            f"{'could not start' if app.name == ANY_APP else 'failed'} its last"
            f" {record.failures} of these jobs"
            for app, record in self._records_of(name, host)
            if record.failures
        )
