"""What follows from a hold's beginning and end: track records, usage and groups."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from schedload._core.features.platform_groups import Groups
from schedload._core.features.track_records.records import ANY_APP, Records
from schedload._core.features.usage import Usage
from schedload._core.holds.hold import Hold
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.request import UNNAMED_APP, Request
from schedload._model.units import DAY

# Outcomes that only `run` and `batch` give: the job never began; its answer was outvoted.
UNSTARTED, WRONG = "unstarted", "wrong"

# A run time past this is a broken clock, not a job.
_LONGEST_RUN = 365 * DAY
_REMEMBERED = 10_000
_ATTEMPTS_A_JOB = 100


class Result(NamedTuple):
    outcome: str
    elapsed: float | None = None


@dataclass(slots=True)
class _Attempt:
    """One host's part in a hold that has ended."""

    host: HostState
    request: Request
    held: float
    turnaround: float
    credit: float
    outcome: str | None = None


class Outcomes:
    def __init__(self, table: HostTable, records: Records, usage: Usage, groups: Groups) -> None:
        self._table = table
        self._records = records
        self._usage = usage
        self._groups = groups
        # Attempts by user and job, and by user and the key of a hold that awaits its outcome.
        self._by_job: OrderedDict[tuple[str, str], list[_Attempt]] = OrderedDict()
        self._by_key: OrderedDict[tuple[str, str], list[_Attempt]] = OrderedDict()

    def started(self, hold: Hold, now: float, *, is_new: bool) -> None:
        request = hold.request
        if request.app:
            for slot in hold.slots:
                self._records.started(request.app, slot.host.key, now, is_new=is_new)
        if request.group:
            self._groups.started(hold)

    def ended(self, hold: Hold, now: float) -> None:
        request = hold.request
        held = max(0.0, now - hold.granted_at)
        attempts: dict[HostState, _Attempt] = {}
        for slot in hold.slots:
            host = slot.host
            if request.app:
                self._records.ended(request.app, host.key)
            if not host.general:  # A licence has no CPUs to use and no jobs to fail.
                continue
            credit = 0.0
            if request.key:  # A hold with no key only spaces out picks.
                credit = slot.load * held * self._records.speed(request.app, host)
                self._usage.credit(hold.user, request.account, host.name, credit, now)
            if request.app or request.group:
                attempts.setdefault(host, _Attempt(host, request, held, now - request.since, 0))
                attempts[host].credit += credit
        if request.group:
            self._groups.ended(hold, now)
            self._groups.judge(request, ok=None)
        if attempts:
            _remember(self._by_key, (hold.user, hold.key), list(attempts.values()))
        if attempts and request.job:
            earlier = self._by_job.get((hold.user, request.job), [])[-_ATTEMPTS_A_JOB:]
            _remember(self._by_job, (hold.user, request.job), earlier + list(attempts.values()))

    def of_hold(self, user: str, key: str, result: Result) -> None:
        """Weigh the outcome of a hold that has ended. Only the first one counts."""
        for attempt in self._by_key.get((user, key), ()):
            self._weigh(attempt, result)

    def remembers(self, user: str, key: str) -> bool:
        return (user, key) in self._by_key

    def of_job(
        self, user: str, job: str, results: dict[str, Result], *, replicas: bool, now: float
    ) -> None:
        """Weigh each host's outcome for a job. Replicas that agree are credited alike."""
        latest = {attempt.host.key: attempt for attempt in self._by_job.get((user, job), ())}
        judged = [
            (attempt, results[key])
            for key, attempt in latest.items()
            if key in results and attempt.outcome is None
        ]
        if replicas:
            self._share_credit(judged, now)
        # Failures go first, so that a success beside them is evidence against their hosts.
        for attempt, result in sorted(judged, key=lambda pair: pair[1].outcome == "ok"):
            self._weigh(attempt, result, same_job_is_evidence=replicas)

    def _share_credit(self, judged: list[tuple[_Attempt, Result]], now: float) -> None:
        agreeing = [one for one, result in judged if result.outcome in ("ok", "failed")]
        for attempt, result in judged:
            if attempt in agreeing:
                due = sum(one.credit for one in agreeing) / len(agreeing)
            else:
                due = 0 if result.outcome == WRONG else attempt.credit
            user, account = attempt.request.caller.user, attempt.request.account
            self._usage.credit(user, account, attempt.host.name, due - attempt.credit, now)

    def _weigh(
        self, attempt: _Attempt, result: Result, *, same_job_is_evidence: bool = True
    ) -> None:
        if attempt.outcome is not None:
            return
        attempt.outcome = outcome = result.outcome
        request, host, records = attempt.request, attempt.host.key, self._records
        if request.group:
            self._groups.judge(request, ok=outcome == "ok")
        if not request.app:
            return
        if outcome == UNSTARTED:
            records.failed(ANY_APP, host)
            return
        if ANY_APP in records.apps:
            records.succeeded(ANY_APP, host)
        if outcome == "ok":
            self._time(attempt, request.app, result.elapsed)
            if same_job_is_evidence and request.job:
                self._convict(self._by_job.get((request.caller.user, request.job), ()), attempt)
            records.succeeded(request.app, host)
        elif outcome == WRONG:
            records.convict(request.app, host, is_noted=False, is_wrong=True)
        elif request.app != UNNAMED_APP:
            records.failed(request.app, host)

    def _convict(self, attempts: Iterable[_Attempt], success: _Attempt) -> None:
        for attempt in attempts:
            app = attempt.request.app
            if (
                app
                and attempt.outcome in ("failed", "timeout")
                and attempt.host is not success.host
            ):
                attempt.outcome = "convicted"
                self._records.convict(app, attempt.host.key, is_noted=app != UNNAMED_APP)

    def _time(self, attempt: _Attempt, name: str, elapsed: float | None) -> None:
        elapsed = attempt.held if elapsed is None else elapsed
        if name == UNNAMED_APP or not 0 <= elapsed <= _LONGEST_RUN:
            return
        host, weight = attempt.host, self._records.policy.average_weight
        self._records.record(name, host.key).turnaround.add(attempt.turnaround, weight)
        self._records.apps[name].timed(host, elapsed, attempt.request.size or 1, weight)
        if self._table.hosts.get(host.key) is host:
            self._table.changed(host)


def _remember(
    memory: OrderedDict[tuple[str, str], list[_Attempt]],
    key: tuple[str, str],
    value: list[_Attempt],
) -> None:
    memory[key] = value
    memory.move_to_end(key)
    if len(memory) > _REMEMBERED:
        memory.popitem(last=False)
