"""What follows from a hold's beginning and end: track records, usage and groups."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from schedload._core.features.platform_groups import Groups
from schedload._core.features.track_records.apps import ANY_APP
from schedload._core.features.track_records.records import Records
from schedload._core.features.usage import Usage
from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.request import UNNAMED_APP, Request, is_default_name
from schedload._core.work import Pace, Work
from schedload._model.messages import HistoryRow
from schedload._model.units import DAY

# Outcomes that only `run` and `batch` give: the job never began; its answer was outvoted.
UNSTARTED, WRONG = "unstarted", "wrong"

# A run time past this is a broken clock, not a job.
_LONGEST_RUN = 365 * DAY
_REMEMBERED = 10_000
_RUNS_A_JOB = 100


class Result(NamedTuple):
    outcome: str
    elapsed: float | None = None


@dataclass(slots=True)
class _Run:
    """One host's part in a hold that has ended."""

    host: HostState
    request: Request
    held: float
    turnaround: float
    credit: float
    ended_at: float
    # Whether its last start failed, which is on record already.
    is_unstarted: bool
    outcome: str | None = None


_Runs = OrderedDict[tuple[str, str], list[_Run]]


class Outcomes:
    def __init__(self, table: HostTable, records: Records, usage: Usage, groups: Groups) -> None:
        self._table = table
        self._records = records
        self._usage = usage
        self._groups = groups
        # Runs by user and job, and by user and the key of a hold that awaits its outcome.
        self._by_job: _Runs = OrderedDict()
        self._by_key: _Runs = OrderedDict()
        # For holds that have not ended, the hosts on which the last start failed.
        self._unstarted: dict[Hold, set[HostState]] = {}
        # The time up to which the totals have each hold under which a job has ended.
        self._credited_until: dict[Hold, float] = {}
        # When each job's hold from an earlier run was entered. That run credited its ended jobs.
        self._resumed_at: dict[Hold, float] = {}

    def started(self, hold: Hold, now: float, *, is_new: bool) -> Work[None]:
        request = hold.request
        if request.job_id and not is_new:
            self._resumed_at[hold] = now
        if request.group:  # Do this first, before another hold can choose another platform.
            self._groups.started(hold)
        if request.app:
            pace = Pace()
            for slot in hold.slots:
                self._records.started(request.app, slot.host.key, now, is_new=is_new)
                if pace.is_due(40):
                    yield

    def of_start(self, hold: Hold, rank: int, now: float, *, ok: bool) -> None:
        """Weigh a try at starting a job under a hold that outlasts it."""
        host = hold.slots[rank].host
        if not host.general or (ok and ANY_APP not in self._records.apps):
            return
        self._changed(host)
        if ok:
            self._records.succeeded(ANY_APP, host.key)
            self._unstarted.get(hold, set()).discard(host)
        else:
            self._records.failed_to_start(host.key, now)
            if not hold.has_ended:
                self._unstarted.setdefault(hold, set()).add(host)

    def _changed(self, host: HostState) -> None:
        """Mark a host as changed, since its speed, rank or allowance may have."""
        if self._table.hosts.get(host.key) is host:
            self._table.changed(host)

    def _rate(self, hold: Hold, slot: Slot) -> float:
        """The credit for a second of a slot. A hold with no key only spaces out picks."""
        host = slot.host
        if hold.request.key and host.general and host.key in self._table.names:
            return (slot.load - slot.borrowed) * self._records.speed(hold.request.app, host)
        return 0

    def _credit(self, hold: Hold, slot: Slot, seconds: float, now: float, *, is_job: bool) -> None:
        if rate := self._rate(hold, slot):
            names = hold.user, hold.request.account, slot.host.name
            self._usage.credit(*names, rate * max(0, seconds), now)
            if is_job:
                self._usage.save_at_once(*names)

    def job_ended(self, hold: Hold, row: HistoryRow, now: float) -> None:
        """Credit a job's own hold so far, so that the store gets that together with the row."""
        if not hold.request.job_id:  # It is credited at its end.
            self._credited_until[hold] = hold.granted_at
            return
        began = self._resumed_at.get(hold, hold.granted_at)
        seconds = now - self._credited_until.get(hold, began)
        if hold in self._resumed_at:
            before = self._usage.wall(began) - (row["started"] or 0)
            seconds += max(0, min(before, row["elapsed"] or 0))
        self._credited_until[hold] = now
        for slot in hold.slots:
            self._credit(hold, slot, seconds, now, is_job=True)

    def forced(self, hold: Hold) -> None:
        """A hold is about to be freed while its job runs, so no row will credit its time."""
        self._resumed_at.pop(hold, None)

    def ended(self, hold: Hold, now: float) -> Work[None]:
        request = hold.request
        held = max(0.0, now - hold.granted_at)
        had_jobs = hold in self._credited_until and not request.job_id
        began = self._resumed_at.pop(hold, hold.granted_at)
        uncredited = now - self._credited_until.pop(hold, began)
        runs: dict[HostState, _Run] = {}
        unstarted = self._unstarted.pop(hold, ())
        for count, slot in enumerate(hold.slots, 1):
            if not count % 20:
                yield
            host = slot.host
            if request.app:
                self._records.ended(request.app, host.key)
            if not host.general:  # A licence has no CPUs to use and no jobs to fail.
                continue
            if request.key:
                self._credit(hold, slot, uncredited, now, is_job=had_jobs)
            if request.app or request.group:
                run = _Run(host, request, held, now - request.since, 0, now, host in unstarted)
                runs.setdefault(host, run).credit += held * self._rate(hold, slot)
        if request.group:
            self._groups.ended(hold, now)
            self._groups.judge(request, ok=None)
        if runs:
            _remember(self._by_key, (hold.user, hold.key), list(runs.values()))
        if runs and request.job:
            earlier = self._by_job.get((hold.user, request.job), [])[-_RUNS_A_JOB:]
            _remember(self._by_job, (hold.user, request.job), earlier + list(runs.values()))

    def of_hold(self, user: str, key: str, result: Result) -> Work[None]:
        """Weigh the outcome of a hold that has ended. Only the first one counts."""
        for count, run in enumerate(self._by_key.get((user, key), ())):
            if count:
                yield
            self._weigh(run, result)

    def of_earlier_job(self, hold: Hold, results: dict[str, Result], now: float) -> None:
        """Count the success of a job that another follows under its hold."""
        app = hold.request.app
        for host, result in results.items():
            if app and result.outcome == "ok":
                self._records.succeeded(app, host)
                self._records.started(app, host, now, is_new=True)
                self._records.ended(app, host)

    def remembers(self, user: str, key: str) -> bool:
        return (user, key) in self._by_key

    def of_job(
        self, user: str, job: str, results: dict[str, Result], *, replicas: bool, now: float
    ) -> Work[None]:
        """Weigh each host's outcome for a job. Replicas that agree are credited alike."""
        latest = {run.host.key: run for run in self._by_job.get((user, job), ())}
        judged = [
            (run, results[key])
            for key, run in latest.items()
            if key in results and run.outcome is None
        ]
        if replicas:
            yield from self._share_credit(judged, now)
        # Failures go first, so that a success beside them is evidence against their hosts.
        for run, result in sorted(judged, key=lambda pair: pair[1].outcome == "ok"):
            self._weigh(run, result, same_job_is_evidence=replicas)
            yield

    def _share_credit(self, judged: list[tuple[_Run, Result]], now: float) -> Work[None]:
        agreeing = [one.credit for one, result in judged if result.outcome in ("ok", "failed")]
        mean = sum(agreeing) / (len(agreeing) or 1)
        for run, result in judged:
            yield
            if result.outcome in ("ok", "failed"):
                due = mean
            else:
                due = 0 if result.outcome == WRONG else run.credit
            user, account = run.request.caller.user, run.request.account
            self._usage.credit(user, account, run.host.name, due - run.credit, now)

    def _weigh(self, run: _Run, result: Result, *, same_job_is_evidence: bool = True) -> None:
        if run.outcome is not None:
            return
        run.outcome = outcome = result.outcome
        request, host, records = run.request, run.host.key, self._records
        if request.group:
            self._groups.judge(request, ok=outcome == "ok")
        if not request.app or run.is_unstarted:
            return
        self._changed(run.host)
        if outcome == UNSTARTED:
            records.failed_to_start(host, run.ended_at)
            return
        if ANY_APP in records.apps:
            records.succeeded(ANY_APP, host)
        if outcome == "ok":
            self._time(run, request.app, result.elapsed)
            if same_job_is_evidence and request.job:
                self._blame_earlier(self._by_job.get((request.caller.user, request.job), ()), run)
            records.succeeded(request.app, host)
        elif outcome == WRONG:
            records.blame(request.app, host, is_noted=False, is_wrong=True)
        elif request.app != UNNAMED_APP:
            records.failed(request.app, host)

    def _blame_earlier(self, runs: Iterable[_Run], success: _Run) -> None:
        for run in runs:
            app = run.request.app
            if app and run.outcome in ("failed", "timeout") and run.host is not success.host:
                run.outcome = "blamed"
                self._records.blame(app, run.host.key, is_noted=app != UNNAMED_APP)

    def _time(self, run: _Run, name: str, elapsed: float | None) -> None:
        elapsed = run.held if elapsed is None else elapsed
        if is_default_name(name) or not 0 <= elapsed <= _LONGEST_RUN:
            return
        host, weight = run.host, self._records.policy.average_weight
        self._records.record(name, host.key).turnaround.add(run.turnaround, weight)
        self._records.apps[name].timed(host, elapsed, run.request.size or 1, weight)


def _remember(memory: _Runs, key: tuple[str, str], value: list[_Run]) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > _REMEMBERED:
        memory.popitem(last=False)
