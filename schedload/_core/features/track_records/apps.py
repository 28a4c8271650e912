"""One app's record on each host: who is to blame for a failure, and how fast each host is."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from schedload._core.features.track_records.average import Average
from schedload._core.features.track_records.chance import (
    BENCH_ODDS,
    BLAME_ODDS,
    Tally,
    is_higher_rate,
    is_long_run,
)
from schedload._core.hosts.state import DEFAULT_CLOCK, HostState
from schedload._core.request import is_own_name

# An allowance at this ceiling restricts nothing. Six failures bring it down to one.
CEILING = 64
# A host that has failed this many jobs in a row gets only probes while another host will do.
# It takes more where the other hosts often fail too.
FAILURES_TO_BENCH = 3
# A host's own timings replace its clock once there are more than this many.
SPEED_SAMPLES = 10
SPEED_RANGE = 10
# Whether an app does well is judged by its last result on this many hosts.
_RECENT_HOSTS = 16
# After this many successes, all of an app's recent results count for half.
_RECENT_SUCCESSES = 1000
# After a restart, the stored rate of failure counts as if it came from this many successes.
_RESTORED_SUCCESSES = 32
# Jobs that are close in a list often fail together. Those this far apart are taken to be unrelated.
UNRELATED_JOBS = 16
# The record of whether a host can start a job at all, which bears on every app.
ANY_APP = "*"


@dataclass(slots=True, eq=False)
class TrackRecord:
    allowance: int = CEILING
    streak: int = 0
    # Failures in a row, and how many of them await evidence that the app itself works.
    failures: int = 0
    unblamed: int = 0
    total_ok: int = 0
    total_failed: int = 0
    total_wrong: int = 0
    # The day of its last job, counted from 1970, and how many it started on that day.
    day: int = 0
    today: int = 0
    run_time: Average = field(default_factory=Average)
    turnaround: Average = field(default_factory=Average)
    running: int = 0
    last_job: int = 0
    last_tried: float = 0
    # What it has added to its app's tally.
    recent: Tally = field(default_factory=Tally)
    # Its recent results again, with failures that may be related counted as one.
    unrelated: Tally = field(default_factory=Tally)
    # The app's count of jobs at its last failure that counted as unrelated, and at the first of
    # those in a row.
    counted_at: int = -UNRELATED_JOBS
    failing_since: int = 0
    is_failing_long: bool = False

    @property
    def is_in_one_burst(self) -> bool:
        """Whether it used to work, and has since failed only jobs that may be related."""
        return bool(self.failures and self.recent.ok) and not self.is_failing_long

    def saved(self) -> dict[str, Any]:
        return {
            "allowance": self.allowance,
            "streak": self.streak,
            "failures": self.failures,
            "unblamed": self.unblamed,
            "total_ok": self.total_ok,
            "total_failed": self.total_failed,
            "total_wrong": self.total_wrong,
            "day": self.day,
            "today": self.today,
            "run_time": self.run_time.record(),
            "turnaround": self.turnaround.record(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.allowance, self.streak = saved["allowance"], saved["streak"]
        self.failures, self.unblamed = saved["failures"], saved["unblamed"]
        self.total_ok, self.total_failed = saved["total_ok"], saved["total_failed"]
        self.total_wrong = saved["total_wrong"]
        self.day, self.today = saved["day"], saved["today"]
        self.run_time = Average.from_record(saved["run_time"])
        self.turnaround = Average.from_record(saved["turnaround"])


class App:
    def __init__(self, name: str) -> None:
        self.name = name
        # A user's `make` or `sh` often fails through no fault of the host.
        self.is_own = is_own_name(name)
        # Failures count here only once their host has succeeded again, so a broken host adds none.
        self._recent = Tally()
        self.records: dict[str, TrackRecord] = {}
        self.jobs = 0
        self.last_probe = 0
        self.busy: set[str] = set()
        # Hosts whose last job failed.
        self.suspects: set[str] = set()
        # Hosts whose allowance is below the ceiling.
        self.limited: set[str] = set()
        # Hosts that have been announced as failing, and whether as benched.
        self.announced: dict[str, bool] = {}
        # How many cuts of an allowance were too slight to announce.
        self.slight_cuts = 0
        # Whether it fails on most hosts, which clears them of blame.
        self.failing = False
        self._latest: OrderedDict[str, bool] = OrderedDict()
        # Allowances as they were before the failures since the app's last success.
        self._refunds: dict[str, int] = {}

        self.sizes = Average()
        # Seconds for a job of size 1 on a host with the default clock.
        self.base_time = Average()
        # Rankings use a copy that moves in steps, so that each job does not outdate them all.
        self.ranking_time = 0.0
        self.version = 0

    def saved(self) -> dict[str, Any]:
        return {
            "latest": list(self._latest.items()),
            "failing": self.failing,
            "usual_failures": self._recent.failed / (self._recent.ok or 1),
            "sizes": self.sizes.record(),
            "base_time": self.base_time.record(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._latest = OrderedDict(saved["latest"])
        self.failing = saved["failing"]
        usual = saved.get("usual_failures", 0.0)
        self._recent = Tally(_RESTORED_SUCCESSES, _RESTORED_SUCCESSES * usual)
        self.sizes = Average.from_record(saved["sizes"])
        self.base_time = Average.from_record(saved["base_time"])
        self.ranking_time = self.base_time.mean

    def forget(self, host: str) -> None:
        del self.records[host]
        self.suspects.discard(host)
        self.limited.discard(host)
        self.announced.pop(host, None)
        self._latest.pop(host, None)
        self._refunds.pop(host, None)

    def is_benched(self, record: TrackRecord) -> bool:
        if record.failures and record.allowance == 1:
            return True
        return self._keeps_failing(record) and not self.failing

    def _keeps_failing(self, record: TrackRecord) -> bool:
        if record.failures < FAILURES_TO_BENCH:
            return False
        return self.name == ANY_APP or is_long_run(
            record.failures, self._others(record), BENCH_ODDS
        )

    def _others(self, record: TrackRecord) -> Tally:
        return Tally(self._recent.ok - record.recent.ok, self._recent.failed - record.recent.failed)

    def stands_out(self, record: TrackRecord) -> bool:
        """Whether it fails more than the other hosts do, by more than chance would explain."""
        if self.name == ANY_APP:  # A failure to start is never the job's fault.
            return bool(record.failures)
        if max(record.failures, record.unrelated.failed) < FAILURES_TO_BENCH or self.failing:
            return False
        others = self._others(record)
        others.failed += len(self.suspects) - bool(record.failures)
        is_run = record.failures >= FAILURES_TO_BENCH and not record.is_in_one_burst
        if is_run and is_long_run(record.failures, others, BLAME_ODDS):
            return True
        return is_higher_rate(record.unrelated, others, BLAME_ODDS)

    def is_in_doubt(self, record: TrackRecord) -> bool:
        """Whether to cut its allowance. That is soon undone, so it needs less proof than blame."""
        return record.allowance < CEILING or self._keeps_failing(record) or self.stands_out(record)

    def _tally_success(self, record: TrackRecord) -> None:
        # Failures while the host or the app was broken say nothing of what is usual.
        failures = 0 if self.failing or self.stands_out(record) else record.failures
        for tally in (self._recent, record.recent):
            tally.ok += 1
            tally.failed += failures
        record.unrelated.ok += 1
        if self._recent.ok >= _RECENT_SUCCESSES:
            self._recent.halve()
            for one in self.records.values():
                one.recent.halve()
                one.unrelated.halve()

    def _note_result(self, host: str, *, ok: bool) -> int:
        """Note a result, and return on how many hosts the last one was a failure."""
        self._latest[host] = ok
        self._latest.move_to_end(host)
        if len(self._latest) > _RECENT_HOSTS:
            self._latest.popitem(last=False)
        good = sum(self._latest.values())
        bad = len(self._latest) - good
        # A host whose job is still running counts as a good one.
        self.failing = bad > good and bad > good + len(
            self.busy.difference(self.suspects, self._latest)
        )
        if self.failing:
            # Count only hosts that keep failing, so that chance failures do not excuse a bad host.
            recent = self.suspects.intersection(self._latest)
            worst = {one for one in recent if self._keeps_failing(self.records[one])}
            working = self.busy.union(one for one, ok in self._latest.items() if ok) - worst
            self.failing = len(worst) > len(working)
        return bad

    def _is_to_blame(self, host: str) -> bool:
        """Whether the host is in doubt, and a named app does well on the others."""
        if self.is_own or not self.is_in_doubt(self.records[host]):
            return False
        others = [ok for other, ok in self._latest.items() if other != host]
        return 2 * sum(others) > len(others)

    def cut_allowance(self, host: str, times: int = 1) -> None:
        record = self.records[host]
        record.allowance = max(1, record.allowance >> times)
        record.unblamed = max(0, record.unblamed - times)

    def note_failure(self, host: str) -> None:
        record = self.records[host]
        if not record.failures:
            record.failing_since = self.jobs
        record.is_failing_long = record.last_job - record.failing_since >= UNRELATED_JOBS
        if record.last_job - record.counted_at >= UNRELATED_JOBS:
            record.unrelated.failed += 1
            record.counted_at = record.last_job
        record.streak = 0
        record.failures += 1
        record.unblamed += 1
        record.total_failed += 1
        self.suspects.add(host)

    def failed(self, host: str) -> set[str]:
        """Weigh a failure, and return the hosts whose records changed."""
        self.note_failure(host)
        bad_hosts = self._note_result(host, ok=False)
        if self.failing and bad_hosts > 1:
            changed = {host, *self._refunds}
            for other, allowance in self._refunds.items():
                self.records[other].allowance = allowance
            self._refunds.clear()
            for other in self.suspects:
                self.records[other].unblamed = 0
            return changed
        if self._is_to_blame(host):
            self._refunds.setdefault(host, self.records[host].allowance)
            self.cut_allowance(host, self.records[host].unblamed)
        return {host}

    def succeeded(self, host: str) -> set[str]:
        """Weigh a success, and return the hosts whose records changed."""
        record = self.records[host]
        changed = {host}
        self._tally_success(record)
        if self.failing and record.failures:
            # It failed here as everywhere, and now it works: the app was mended, not the host.
            changed |= {one for one in self.suspects if self.records[one].allowance == CEILING}
        for cleared in changed:
            self.records[cleared].failures = self.records[cleared].unblamed = 0
            self._latest.pop(cleared, None)
        self.suspects -= changed
        record.allowance = min(CEILING, 2 * record.allowance)
        record.streak += 1
        record.total_ok += 1
        self._refunds.clear()
        self._note_result(host, ok=True)
        for other in self.suspects:
            unblamed = self.records[other].unblamed
            if unblamed and self._is_to_blame(other):
                self.cut_allowance(other, unblamed)
                changed.add(other)
        return changed

    def timed(self, host: HostState, elapsed: float, size: float, weight: float) -> None:
        unit_time = elapsed / size
        self.records[host.key].run_time.add(unit_time, weight)
        self.sizes.add(size, weight)
        self.base_time.add(unit_time * host.clock / DEFAULT_CLOCK, weight)
        if abs(self.base_time.mean - self.ranking_time) > 0.1 * self.ranking_time:
            self.ranking_time = self.base_time.mean
            self.version += 1

    def speed(self, host: HostState) -> float:
        """1 is a host with the default clock. It is measured once the host has run enough."""
        record = self.records.get(host.key)
        if record is None or record.run_time.count <= SPEED_SAMPLES or not self.ranking_time:
            return host.clock / DEFAULT_CLOCK
        measured = self.ranking_time / (record.run_time.mean or 1e-9)
        return min(SPEED_RANGE, max(1 / SPEED_RANGE, measured))

    def samples(self, host: HostState) -> int:
        record = self.records.get(host.key)
        return record.run_time.count + record.running if record else 0
