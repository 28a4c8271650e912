"""Process trees that are measured separately: watched jobs and fixed loads."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from schedload_agent._collectors.procfs import ChildFinder, Process, ProcessKey, ProcessTable


class FixedLoad(NamedTuple):
    load: float
    req_host: str


class TreeUse(NamedTuple):
    """The totals of a tree's processes at one moment."""

    cpu_seconds: float
    runnable: int
    memory: int
    root_alive: bool


class Footprint(NamedTuple):
    """Bounds on a tree's memory. `resident` counts shared pages once for each process."""

    least: int = 0
    resident: int = 0
    # Of one process.
    largest: int = 0


class Census(NamedTuple):
    # By each runner's PID, the sum of its descendants' resident sizes.
    resident: dict[int, int]
    # The largest process that is no runner's.
    outside: int


def take_census(table: ProcessTable, runners: Collection[int]) -> Census:
    """It reads every process, so it knows jobs that no chooser has had watched."""
    children: dict[int, list[Process]] = defaultdict(list)
    for process in table.all_processes():
        if process.pid not in runners:
            children[process.parent].append(process)
    resident = {}
    for runner in runners:
        family = children.pop(runner, [])
        for process in family:  # The loop appends to this list.
            family += children.pop(process.pid, ())
        resident[runner] = sum(process.resident for process in family)
    outside = (process.resident for some in children.values() for process in some)
    return Census(resident, max(outside, default=0))


class Tree:
    """A root and its descendants, without those that are in a nested tree."""

    def __init__(self, root: ProcessKey, *, is_runner: bool) -> None:
        self.root = root
        # Whether the root only runs the job, so that its memory is not the job's.
        self.is_runner = is_runner
        self.jobs: list[str] = []
        self.fixed: FixedLoad | None = None
        # While its runner's jobs are too short to be watched: when that is taken to be over.
        self.short_until: float | None = None
        self.enclosing: Tree | None = None
        # Remembered, so that a process stays in the tree when its parent dies.
        self.members: set[ProcessKey] = {root}
        # For each forked member, the bytes that it may have shared when it was first seen.
        self.inherited: dict[ProcessKey, int] = {}
        # For each member, its resident and private bytes when the latter were last read.
        self.sizes: dict[ProcessKey, tuple[int, int]] = {}
        self.footprint = Footprint()

    def nearest_jobs(self) -> list[str]:
        """This tree's jobs, or else those of the nearest enclosing tree that has any."""
        tree = self
        while not tree.jobs and tree.enclosing:
            tree = tree.enclosing
        return tree.jobs


class Forest:
    """Every process is in one tree at most, so that the trees' loads can be added up."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self.trees: dict[ProcessKey, Tree] = {}
        # By PID, the host's memory that a process has taken through a GPU.
        self.device_memory: dict[int, int] = {}
        # The table's newest PID when children were last listed.
        self._listed_at = b""

    def add(self, root: Process, *, is_runner: bool = False) -> tuple[Tree, TreeUse]:
        tree = self.trees[root.key] = Tree(root.key, is_runner=is_runner)
        members = self._walk(tree, self._table.child_finder())
        for other in self.trees.values():
            if other is not tree and not other.members.isdisjoint(tree.members):
                other.members -= tree.members
                tree.enclosing = other
        return tree, self._use(tree, members)

    def remove(self, tree: Tree) -> None:
        del self.trees[tree.root]
        self._listed_at = b""  # Its processes may belong to an enclosing tree now.
        for other in self.trees.values():
            if other.enclosing is tree:
                other.enclosing = tree.enclosing

    def measure(self) -> dict[Tree, TreeUse]:
        if not self.trees:
            return {}
        before, self._listed_at = self._listed_at, self._table.newest_pid()
        has_news = not before or before != self._listed_at
        children_of = self._table.child_finder() if has_news else lambda _: ()
        return {
            tree: self._use(tree, self._walk(tree, children_of)) for tree in self.trees.values()
        }

    def _walk(self, tree: Tree, children_of: ChildFinder) -> list[Process]:
        """Bring a tree's members up to date, and return them."""
        table = self._table
        # Oldest first: a child that is reaped meanwhile is then missed once, not counted twice.
        known = sorted(tree.members, key=lambda key: key[1])
        members = [process for key in known if (process := table.find(key))]
        seen = {process.pid for process in members} | {os.getpid()}
        for parent in members:  # The loop appends to this list.
            for pid in children_of(parent):
                if pid in seen or not (child := table.process(pid)):
                    continue
                seen.add(pid)
                if child.key in self.trees:
                    self.trees[child.key].enclosing = tree
                else:
                    members.append(child)
        tree.members = {process.key for process in members}
        return members

    def _use(self, tree: Tree, members: list[Process]) -> TreeUse:
        counted = [process for process in members if process.pid != os.getpid()]
        sizes = [one.resident for one in counted if one.key != tree.root or not tree.is_runner]
        tree.footprint = Footprint(self._memory(tree, counted), sum(sizes), max(sizes, default=0))
        on_devices = sum(self.device_memory.get(one.pid, 0) for one in counted)
        return TreeUse(
            # A child that ends between samples is still counted, in its parent's reaped time.
            cpu_seconds=sum(one.cpu_seconds + one.reaped_cpu_seconds for one in counted),
            runnable=sum(len(self._table.runnable_threads(one)) for one in counted),
            memory=tree.footprint.least + on_devices,
            root_alive=any(one.key == tree.root and not one.ended for one in members),
        )

    def _memory(self, tree: Tree, members: list[Process]) -> int:
        """A lower bound, because the chooser takes this off the job's reservation.

        Only smaps says which pages are shared, and it is slow and closed to other users. So a
        forked process counts only for what it has beyond the most that it can have inherited.
        """
        total = largest = 0
        known, tree.inherited = tree.inherited, {}
        sizes, tree.sizes = tree.sizes, {}
        for process in members:
            if tree.is_runner and process.key == tree.root:
                continue
            resident, size = sizes.get(process.key, (None, 0))
            if resident != process.resident:
                size = self._table.private_memory(process)
            tree.sizes[process.key] = process.resident, size
            largest = max(largest, size)
            if process.forked:
                if (inherited := known.get(process.key)) is None:
                    inherited = min(size, self._table.most_inherited(process) or size)
                tree.inherited[process.key] = inherited
                size = max(0, size - inherited)
            total += size
        # `largest` includes inherited pages that the parent has freed. A nested tree does not
        # use it, because the enclosing tree may count the same pages.
        return total if tree.enclosing else max(total, largest)
