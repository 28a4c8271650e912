"""Load, as busy threads, split between the process trees of trees.py and all other processes.

Each share is smoothed alone and the totals are their sum. So a job that starts or ends moves the
total by exactly its own load, and the share of all other processes does not change.
"""

from __future__ import annotations

import time
from collections import deque

from schedload._model.fields import Fields
from schedload._model.keywords import EVERY_CPU
from schedload._model.units import MB
from schedload_agent._collectors.procfs import Process, ProcessTable
from schedload_agent._collectors.rounding import steady, steady_load
from schedload_agent._collectors.scope import Scope
from schedload_agent._collectors.trees import Forest, Tree

# The median of three samples ignores one outlier, and shows a real change after two samples.
SAMPLES_KEPT = 3
# A CPU, or a whole container, that is in use this much of the time may have threads waiting.
SATURATED = 0.8
# Threads count as waiting only if runnable ones outnumber the CPUs in use by this much.
QUEUE_MARGIN = 0.75
# If threads use less CPU than this in total, their count is taken to be a sampling error.
LEAST_CPU_OF_A_QUEUE = 0.05
# Interrupts and rounded clock ticks leave this much of the trees' CPU time outside the trees.
UNATTRIBUTED_FRACTION = 0.005


class Share:
    """The recent use of one tree, or of all other processes."""

    def __init__(self, cpu_seconds: float = 0) -> None:
        self.cpu_seconds = cpu_seconds
        self.memory: float = 0
        self.load: float = 0
        self._cpus = deque([0.0] * SAMPLES_KEPT, SAMPLES_KEPT)
        self._threads = deque([0.0] * SAMPLES_KEPT, SAMPLES_KEPT)

    @property
    def cpus(self) -> float:
        return sorted(self._cpus)[SAMPLES_KEPT // 2]

    @property
    def threads(self) -> float:
        return sorted(self._threads)[SAMPLES_KEPT // 2]

    def record(self, cpus: float, threads: float) -> None:
        self._cpus.append(cpus)
        self._threads.append(threads)

    def reset_to(self, cpus: float, threads: float) -> None:
        """Replace all the kept samples, so that the medians change at once."""
        for _ in range(SAMPLES_KEPT):
            self.record(max(0, cpus), max(0, threads))

    def transfer(self, threads: float, receiver: Share) -> None:
        threads = min(threads, self.threads)
        cpus = self.cpus * threads / self.threads if threads else 0
        self.reset_to(self.cpus - cpus, self.threads - threads)
        receiver.reset_to(receiver.cpus + cpus, receiver.threads + threads)


class LoadMeter:
    def __init__(self, scope: Scope, table: ProcessTable, now: float) -> None:
        self.forest = Forest(table)
        self._others = Share()
        self._shares: dict[Tree, Share] = {}
        self._first_sample = True
        # After a tree is added or removed, the next sample counts some of its CPU time as others'.
        self._trees_changed = False
        self._pctcpu: float | None = None
        self.use_scope(scope, now)

    def use_scope(self, scope: Scope, now: float) -> None:
        self.scope = scope
        self._cpu_seconds = scope.cpu_seconds() - time.process_time()
        self._sampled_at = now

    def add(self, root: Process, *, already_running: bool, is_runner: bool = False) -> Tree:
        """Measure a tree separately. If `already_running`, move its load to it at once."""
        tree, use = self.forest.add(root, is_runner=is_runner)
        share = self._shares[tree] = Share(use.cpu_seconds)
        share.memory = steady(None, use.memory, MB)
        if already_running:
            self._enclosing_share(tree).transfer(use.runnable, share)
        self._trees_changed = True
        return tree

    def remove(self, tree: Tree, *, still_running: bool) -> None:
        share = self._shares.pop(tree)
        if still_running:
            share.transfer(share.threads, self._enclosing_share(tree))
        self.forest.remove(tree)
        self._trees_changed = True

    def _enclosing_share(self, tree: Tree) -> Share:
        return self._shares[tree.enclosing] if tree.enclosing else self._others

    def sample(self, now: float) -> list[Tree]:
        """Measure everything once. Returns the trees whose root has ended."""
        scope, seconds = self.scope, now - self._sampled_at
        cpu_seconds = scope.cpu_seconds() - time.process_time()
        used = min(max(0, cpu_seconds - self._cpu_seconds) / seconds, scope.cpus)
        self._cpu_seconds, self._sampled_at = cpu_seconds, now
        uses = self.forest.measure()
        ended = [tree for tree, use in uses.items() if not use.root_alive]
        split_unsure, self._trees_changed = self._trees_changed or bool(ended), False
        runnable = scope.runnable(needed=split_unsure or used >= SATURATED * scope.cpus)
        # When no threads wait, load equals CPU use, which is less noisy than counting threads.
        queue = (
            runnable is not None
            and runnable >= used + QUEUE_MARGIN
            and used >= SATURATED * min(1, scope.cpus)
        )
        trees_cpus = 0.0
        for tree, use in uses.items():
            share = self._shares[tree]
            cpus = min((use.cpu_seconds - share.cpu_seconds) / seconds, scope.cpus)
            if cpus < 0:  # A process left the tree, so its CPU time dropped out of the total.
                cpus, split_unsure = min(use.runnable, used), True
            share.cpu_seconds = use.cpu_seconds
            share.memory = steady(share.memory, use.memory, MB, fraction=0.01)
            share.record(cpus, max(cpus, use.runnable) if queue else cpus)
            trees_cpus += cpus
        cpus = max(0, used - trees_cpus * (1 + UNATTRIBUTED_FRACTION))
        threads = self._others.threads
        if runnable is not None:
            threads = max(0, runnable - sum(use.runnable for use in uses.values()))
        self._record_others(min(cpus, threads) if split_unsure else cpus, threads if queue else 0)
        return ended

    def _record_others(self, cpus: float, waiting_or_running: float) -> None:
        threads = max(cpus, waiting_or_running) if cpus >= LEAST_CPU_OF_A_QUEUE else cpus
        if self._first_sample:
            self._others.reset_to(cpus, threads)
            self._first_sample = False
        self._others.record(cpus, threads)

    def figures(
        self, *, host_cpus: float, by_cpu_time: bool
    ) -> tuple[Fields, dict[str, dict[str, float]]]:
        """The load fields, and the jobs whose loads they include."""
        shares = [self._others, *self._shares.values()]
        for share in shares:
            share.load = steady_load(share.load, share.cpus if by_cpu_time else share.threads)
        jobs = {job: {"load": 0.0, "mem": 0} for tree in self._shares for job in tree.jobs}
        report_load, fixed_load = self._others.load, 0.0
        for tree, share in self._shares.items():
            load = share.load
            if tree.fixed:
                load = host_cpus if tree.fixed.load == EVERY_CPU else tree.fixed.load
                fixed_load += load
            elif tree.short_until and not tree.nearest_jobs():
                continue  # The chooser counts these jobs by their holds.
            report_load += load
            # Only one job is charged for a tree, or the chooser would subtract its load twice.
            for job in tree.nearest_jobs()[:1]:
                jobs[job]["load"] = round(jobs[job]["load"] + load, 3)
                jobs[job]["mem"] += share.memory
        pctcpu = min(100, 100 * sum(share.cpus for share in shares) / self.scope.cpus)
        self._pctcpu = steady(self._pctcpu, pctcpu, 2)
        fields = {
            "total_load": round(sum(share.load for share in shares), 3),
            "report_load": round(report_load, 3),
            "fixed_load": round(fixed_load, 3),
            "total_pctcpu": self._pctcpu,
        }
        return fields, jobs
