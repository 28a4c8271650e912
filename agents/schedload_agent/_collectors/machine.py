"""Measuring a real machine on a schedule, and keeping the marks on its processes.

A mark is a watched job, a fixed load or a comment.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Collection
from typing import Any

import trio

from schedload._model.errors import RefusedError
from schedload._model.units import MAX_NUMBER, MB
from schedload_agent._collectors import activity
from schedload_agent._collectors.exits import allow_descriptors, wait_for_exit
from schedload_agent._collectors.facts import machine_facts
from schedload_agent._collectors.fault_log import FaultLog
from schedload_agent._collectors.load import LoadMeter
from schedload_agent._collectors.portable import PortableProcessTable, PortableScope
from schedload_agent._collectors.process_list import SHORTEST_SPAN_SECONDS, ProcessLister
from schedload_agent._collectors.procfs import Process, ProcessKey, ProcessTable
from schedload_agent._collectors.rounding import steady
from schedload_agent._collectors.scope import LinuxScope, Scope
from schedload_agent._collectors.trees import Census, FixedLoad, Footprint, Tree, take_census
from schedload_agent._collectors.worker_thread import WorkerThread
from schedload_agent._state import HostState, Rank, Source

# A change shows after two samples, and every second sample is reported. That takes up to 1.5 s.
SAMPLE_SECONDS = 0.5
SAMPLES_PER_REPORT = 2
FIRST_SAMPLE_SECONDS = 0.25
# Samples of many processes are spaced out to take this part of a CPU, but only up to so many
# seconds apart, unless they would then take more than the second part.
USUAL_SAMPLING_CPU, USUAL_LONGEST_PAUSE, MOST_SAMPLING_CPU = 0.01, 2, 0.05
SCAN_SECONDS = 3
# The limit for each kind of mark: several for each CPU of the largest machines.
MAX_MARKS = 1024
MEMORY_STEP = 16 * MB
# A pidfd for each tree, a pidfd and a socket for each job that is followed, and room to spare.
_DESCRIPTORS = 32768

_FACTS = Source("const", Rank.MEASURED, "machine")
_LOAD, _ACTIVITY, _TABLE = (
    Source("dynamic", Rank.MEASURED, name) for name in ("load", "activity", "process table")
)
# A runner reports its short jobs four times a second.
_SHORT_JOBS_SECONDS = 1


def pause_after(cost: float) -> float:
    """The least time from a sample that took so many seconds of CPU to the next."""
    return max(min(cost / USUAL_SAMPLING_CPU, USUAL_LONGEST_PAUSE), cost / MOST_SAMPLING_CPU)


class Machine:
    """Call `configure` first, and mark processes only once `run` has started."""

    def __init__(self, state: HostState) -> None:
        self._state = state
        self.table = ProcessTable() if sys.platform == "linux" else PortableProcessTable()
        self._lister = ProcessLister(self.table)
        self._scanner, self._scan_faults = WorkerThread(), FaultLog("the process table")
        self._rows: dict[ProcessKey, dict[str, Any]] = {}
        self._large_rows: list[dict[str, Any]] = []
        self._jobs: dict[str, Tree] = {}
        self._comments: dict[ProcessKey, str] = {}
        self._exit_waits: dict[Tree, trio.CancelScope] = {}

    def configure(self, interval: float, process_interval: float) -> None:
        """Also reads the machine's facts again, since a container's limits can be changed."""
        self._interval = interval
        self._process_interval = process_interval
        self._scope: Scope = LinuxScope(self.table) if sys.platform == "linux" else PortableScope()
        self._state.topology = self._scope.topology
        self._state.publish(_FACTS, machine_facts(self._scope))

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Measure until cancelled. It has started once the first real figures are published."""
        allow_descriptors(_DESCRIPTORS)
        now = trio.current_time()
        self._meter = LoadMeter(self._scope, self.table, now)
        self._rates = [
            activity.disk_rates(now),
            activity.Rates(activity.NETWORK_FIELDS, activity.network_counters, now),
        ]
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._keep_scanning)
            await trio.sleep(FIRST_SAMPLE_SECONDS)
            self._sample()
            self._publish_load()
            self._publish_activity()
            task_status.started()
            await self._keep_sampling()

    async def _keep_sampling(self) -> None:
        due = activity_at = trio.current_time()
        cost = 0.0
        while True:
            for _ in range(1 if pause_after(cost) > 2 * SAMPLE_SECONDS else SAMPLES_PER_REPORT):
                # After a stall, skip the missed samples: very short ones would be mostly noise.
                earliest = trio.current_time() + max(SAMPLE_SECONDS / 2, pause_after(cost))
                due = max(due + SAMPLE_SECONDS, earliest)
                await trio.sleep_until(due)
                began = time.thread_time()
                self._sample()
                cost = time.thread_time() - began
            self._publish_load()
            # Activity is not urgent, so publish it once an `interval`, when a frame is due anyway.
            if due - activity_at > self._interval - SAMPLE_SECONDS:
                activity_at = due
                self._publish_activity()

    def _sample(self) -> None:
        if self._meter.scope is not self._scope:
            self._meter.use_scope(self._scope, trio.current_time())
            return
        now = trio.current_time()
        for tree in self._meter.sample(now):
            self._end(tree)
        for tree in list(self._meter.forest.trees.values()):
            if tree.short_until and tree.short_until < now:
                tree.short_until = None
                self._drop_if_unmarked(tree, still_running=False)

    def _publish_load(self) -> None:
        state = self._state
        fields, jobs = self._meter.figures(
            host_cpus=state.field("cpus"), by_cpu_time=bool(state.field("load_pctcpu"))
        )
        old = state.fields_of(_LOAD)
        free, swap_used = self._scope.memory()
        free_in_steps = steady(old.get("mem_free"), free, MEMORY_STEP, fraction=0.002)
        fields["mem_free"] = min(free_in_steps, self._scope.mem_total)
        fields["swap_used"] = steady(old.get("swap_used"), swap_used, MB, fraction=0.01)
        state.publish(_LOAD, fields)
        state.publish_listings(jobs=jobs)

    def _publish_activity(self) -> None:
        old = self._state.fields_of(_ACTIVITY)
        fields = {"load_avg": steady(old.get("load_avg"), os.getloadavg()[0], 0.1, fraction=0.05)}
        for name, percent in self._scope.pressure().items():
            fields[name] = steady(old.get(name), percent, 1, fraction=0.1)
        for rates in self._rates:
            fields |= rates.sample(trio.current_time())
        self._state.publish(_ACTIVITY, fields)

    async def _keep_scanning(self) -> None:
        await self._scan()
        # The first scan knows only lifetime averages, so the second comes soon.
        await trio.sleep(min(self._process_interval, 2 * SHORTEST_SPAN_SECONDS))
        while True:
            await self._scan()
            await trio.sleep(self._process_interval)

    async def _scan(self) -> None:
        self._comments = {key: text for key, text in self._comments.items() if self.table.find(key)}
        fixed, comments = self._fixed_loads(), dict(self._comments)
        try:
            listing = await self._scanner.call(
                lambda: self._lister.scan(fixed, comments), SCAN_SECONDS
            )
        except TimeoutError as error:
            self._scan_faults.note(str(error))
            self._large_rows = []
            self._publish_rows({})
            self._state.publish(_TABLE, {})
            return
        self._scan_faults.note("")
        self._large_rows = listing.large
        ended_meanwhile = fixed.keys() - self._fixed_loads().keys()
        self._publish_rows({k: row for k, row in listing.rows.items() if k not in ended_meanwhile})
        old = self._state.fields_of(_TABLE)
        totals = {"total_rss": listing.total_rss, "total_size": min(listing.total_size, MAX_NUMBER)}
        self._state.publish(
            _TABLE,
            {name: steady(old.get(name), n, MB, fraction=0.01) for name, n in totals.items()},
        )

    def _publish_rows(self, rows: dict[ProcessKey, dict[str, Any]]) -> None:
        self._rows = rows
        self._state.publish_listings(processes=[*rows.values()], large_processes=self._large_rows)

    def _fixed_loads(self) -> dict[ProcessKey, FixedLoad]:
        return {key: tree.fixed for key, tree in self._meter.forest.trees.items() if tree.fixed}

    @property
    def mem_total(self) -> int:
        return self._scope.mem_total

    def mem_available(self) -> int:
        return self._scope.memory()[0]

    def mem_of_one_cpu(self) -> float:
        """By the fields, which a site may have set."""
        field = self._state.field
        return float(field("mem_total") or self.mem_total) / max(1, field("cpus"))

    def footprints(self) -> dict[int, Footprint]:
        """At the last sample, by each root's PID."""
        return {pid: tree.footprint for (pid, _), tree in self._meter.forest.trees.items()}

    def has_other_work(self, runners: Collection[int]) -> bool:
        """Whether a hold or a fixed load names a process that is no job's."""
        trees = self._meter.forest.trees.values()
        return any(not tree.is_runner and tree.root[0] not in runners for tree in trees)

    async def census(self, runners: Collection[int]) -> Census:
        return await trio.to_thread.run_sync(
            take_census, self.table, runners, abandon_on_cancel=True
        )

    def count_as_memory(self, by_pid: dict[int, int]) -> None:
        """What processes have on a GPU that uses the host's memory. /proc does not show it."""
        self._meter.forest.device_memory = by_pid

    def jobs_of(self, process: ProcessKey) -> list[str]:
        """The nearest watched jobs whose tree had this process at the last sample."""
        if not self._jobs:
            return []
        trees = self._meter.forest.trees.values()
        return next((list(tree.nearest_jobs()) for tree in trees if process in tree.members), [])

    def watch(self, job: str, root: Process, *, is_runner: bool = False) -> None:
        if job in self._jobs and self._jobs[job].root == root.key:
            return
        self.unwatch(job)
        if is_runner and (earlier := self._meter.forest.trees.get(root.key)):
            # A runner has one job at a time, so these have ended. Their figures go with them.
            for ended in list(earlier.jobs):
                self.unwatch(ended)
        _check_mark_limit(len(self._jobs), "watched jobs")
        tree = self._jobs[job] = self._tree_at(root, already_running=False, is_runner=is_runner)
        tree.jobs.append(job)
        self._publish_load()

    def unwatch(self, job: str) -> None:
        if tree := self._jobs.pop(job, None):
            tree.jobs.remove(job)
            # The job has usually just ended, so its load is not added to that of other processes.
            self._drop_if_unmarked(tree, still_running=False)

    def note_short_job(self, runner: int) -> None:
        """Its load would otherwise count twice: as that of its hold, and as another process's."""
        if (root := self.table.process(runner)) and len(self._meter.forest.trees) < MAX_MARKS:
            tree = self._tree_at(root, already_running=False, is_runner=True)
            tree.short_until = trio.current_time() + _SHORT_JOBS_SECONDS

    async def fix_load(self, root: Process, fixed: FixedLoad | None) -> None:
        if fixed:
            _check_mark_limit(len(self._fixed_loads().keys() - {root.key}), "fixed loads")
            self._tree_at(root, already_running=True).fixed = fixed
            self._publish_load()
        elif tree := self._meter.forest.trees.get(root.key):
            tree.fixed = None
            self._drop_if_unmarked(tree, still_running=True)
        await self._scan()

    async def comment(self, root: Process, comment: str) -> None:
        """An empty comment removes the one that was there."""
        self._comments.pop(root.key, None)
        if comment:
            _check_mark_limit(len(self._comments), "commented processes")
            self._comments[root.key] = comment
        await self._scan()

    def _tree_at(self, root: Process, *, already_running: bool, is_runner: bool = False) -> Tree:
        tree = self._meter.forest.trees.get(root.key)
        if tree is None:
            tree = self._meter.add(root, already_running=already_running, is_runner=is_runner)
            self._exit_waits[tree] = trio.CancelScope()
            self._nursery.start_soon(self._end_with_root, tree, self._exit_waits[tree])
        return tree

    async def _end_with_root(self, tree: Tree, waiting: trio.CancelScope) -> None:
        with waiting:
            await wait_for_exit(self.table, tree.root)
        if tree in self._exit_waits:
            self._end(tree)

    def _end(self, tree: Tree) -> None:
        for job in tree.jobs:
            del self._jobs[job]
        tree.jobs, tree.fixed, tree.short_until = [], None, None
        self._drop_if_unmarked(tree, still_running=False)
        if tree.root in self._rows:
            self._publish_rows({key: row for key, row in self._rows.items() if key != tree.root})

    def _drop_if_unmarked(self, tree: Tree, *, still_running: bool) -> None:
        if not (tree.jobs or tree.fixed or tree.short_until):
            self._exit_waits.pop(tree).cancel()
            self._meter.remove(tree, still_running=still_running)
        self._publish_load()


def _check_mark_limit(count: int, what: str) -> None:
    if count >= MAX_MARKS:
        raise RefusedError(f"this host already has {MAX_MARKS} {what}, which is the limit")
