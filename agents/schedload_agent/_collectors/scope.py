"""The part of the machine that jobs can use, and how much of that part is in use."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from schedload_agent._collectors.cgroups import Cgroups, Group
from schedload_agent._collectors.portable import PortableScope
from schedload_agent._collectors.procfs import TICKS_PER_SECOND, ProcessTable, read_file

Topology = list[list[list[int]]]


def _cpu_ticks(root: Path) -> dict[int, bytes]:
    lines = read_file(f"{root}/proc/stat").partition(b"\nintr")[0].split(b"\n")
    rows = (line.partition(b" ") for line in lines if line[:3] == b"cpu" and line[3:4].isdigit())
    return {int(name[3:]): ticks for name, _, ticks in rows}


def _busy_ticks(ticks: bytes) -> int:
    # Guest time is already in `user`. Steal counts as busy, since a thread was ready to run.
    user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, ticks.split()[:8])
    return user + nice + system + irq + softirq + steal


def _meminfo(root: Path, *names: bytes) -> list[int]:
    words = read_file(f"{root}/proc/meminfo").split()
    return [int(words[words.index(name + b":") + 1]) * 1024 for name in names]


def _zfs_cache(root: Path) -> int:
    """The bytes that ZFS would give up for a job. MemAvailable leaves them out."""
    stats = read_file(f"{root}/proc/spl/kstat/zfs/arcstats")
    sizes = dict(re.findall(rb"^(size|c_min) +\d+ +(\d+)", stats, re.MULTILINE))
    return max(0, int(sizes.get(b"size", 0)) - int(sizes.get(b"c_min", 0)))


def read_topology(root: Path, cpus: Collection[int]) -> Topology:
    """Sockets of cores of CPU numbers. A CPU that the kernel does not describe is its own core."""
    sockets: dict[bytes, dict[bytes | int, list[int]]] = {}
    for cpu in sorted(cpus):
        folder = f"{root}/sys/devices/system/cpu/cpu{cpu}/topology"
        cores = sockets.setdefault(read_file(f"{folder}/physical_package_id"), {})
        # core_id is not used, because it repeats between the dies of one socket.
        cores.setdefault(read_file(f"{folder}/thread_siblings_list") or cpu, []).append(cpu)
    return [list(cores.values()) for cores in sockets.values()]


def _job_affinity(cgroups: Cgroups) -> set[int]:
    """The CPUs that a job would start with. Our own unit's CPUAffinity= does not apply to them."""
    own_unit = os.getppid() == 1 or os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    affinity = os.sched_getaffinity(1 if own_unit and cgroups.in_service else 0)
    if not (allowed := cgroups.cpuset()):
        return affinity
    # A process that changes group keeps an affinity that was set, but not one from its old cpuset.
    if affinity == cgroups.cpuset("init.scope"):
        return allowed
    return affinity & allowed or allowed


class LinuxScope:
    """The machine, cut down to the tightest limits of its container, user.slice and affinity."""

    def __init__(self, table: ProcessTable, root: Path = Path("/")) -> None:
        self._table = table
        self._root = root
        cgroups = Cgroups(root)
        online = _cpu_ticks(root).keys()
        affinity = _job_affinity(cgroups)
        # LXCFS renumbers a container's CPUs in /proc/stat, and then lists only those.
        self._counted_cpus = affinity if affinity < online else None
        self.cpus: float = min(len(affinity), len(online))
        self._cpu_group: Group | None = None
        accounts = {group.name: group for group in cgroups.limiting_groups("cpuacct")}
        for group in cgroups.limiting_groups("cpu"):
            if (limit := group.cpu_limit()) and limit < self.cpus:
                self.cpus = int(limit) if limit.is_integer() else round(limit, 3)
                self._cpu_group = accounts.get(group.name)
        self.topology = topology = read_topology(root, affinity)
        self.physical_cpus = min(self.cpus, sum(map(len, topology)))

        (machine_memory,) = _meminfo(root, b"MemTotal")
        limits = ((group.memory_limit(), group) for group in cgroups.limiting_groups("memory"))
        self._memory_limits = [(n, group) for n, group in limits if n and n < machine_memory]
        self.mem_total = min((limit for limit, _ in self._memory_limits), default=machine_memory)
        # LXCFS mounts a container's own figures there, while ZFS's are still the machine's.
        self._machine_meminfo = b" /proc/meminfo " not in read_file(f"{root}/proc/self/mountinfo")

    def cpu_seconds(self) -> float:
        """CPU time used so far."""
        if self._cpu_group:
            return self._cpu_group.cpu_seconds()
        if self._counted_cpus:
            rows = _cpu_ticks(self._root).items()
            ticks = sum(_busy_ticks(row) for cpu, row in rows if cpu in self._counted_cpus)
        else:
            ticks = _busy_ticks(read_file(f"{self._root}/proc/stat")[3:256])
        return ticks / TICKS_PER_SECOND

    def runnable(self, *, needed: bool) -> int | None:
        """Threads on a CPU or waiting for one, not counting the reporter's.

        None if counting them takes a scan and is not `needed`.
        """
        if not self._cpu_group and not self._counted_cpus:
            # The kernel's own count, which includes hidden processes and the thread that asks.
            running = read_file(f"{self._root}/proc/loadavg").split()[3].partition(b"/")[0]
            return max(0, int(running) - 1)
        if not needed:
            return None
        pids = self._cpu_group.pids() if self._cpu_group else set(self._table.pids())
        processes = filter(None, map(self._table.process, pids - {os.getpid()}))
        return sum(
            self._counted_cpus is None or thread.last_cpu in self._counted_cpus
            for process in processes
            for thread in self._table.runnable_threads(process)
        )

    def memory(self) -> tuple[int, int]:
        """Bytes that a new job could use, and bytes in swap."""
        free, swap, swap_free = _meminfo(self._root, b"MemAvailable", b"SwapTotal", b"SwapFree")
        swap_used = swap - swap_free
        if self._machine_meminfo:
            free += _zfs_cache(self._root)
        for limit, group in self._memory_limits:
            used, swapped = group.memory_use()
            free = min(free, max(0, limit - used))
            if limit == self.mem_total:
                swap_used = swapped
        return free, swap_used

    def pressure(self) -> dict[str, float]:
        """Pressure stall fields: the percentage of the last 10 s in which tasks waited."""
        groups = [self._cpu_group, *(group for _, group in self._memory_limits)]
        group = next((group for group in groups if group and group.unified), None)
        pattern = f"{group.folder}/%s.pressure" if group else f"{self._root}/proc/pressure/%s"
        fields = {}
        for resource in ("cpu", "memory", "io"):
            for line in read_file(pattern.replace("%s", resource)).decode().splitlines():
                kind, avg10 = line.split()[:2]
                fields[f"pressure_{resource}_{kind}"] = float(avg10.removeprefix("avg10="))
        return fields


Scope = LinuxScope | PortableScope
