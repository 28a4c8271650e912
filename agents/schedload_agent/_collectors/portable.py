"""The same measurements through psutil, for systems without Linux's /proc."""

from __future__ import annotations

import os
import time

import psutil

from schedload_agent._collectors.procfs import TICKS_PER_SECOND, Process, ProcessTable

_STATES = {
    psutil.STATUS_RUNNING: "run",
    psutil.STATUS_STOPPED: "stop",
    psutil.STATUS_ZOMBIE: "zombie",
}


class PortableProcessTable(ProcessTable):
    def pids(self) -> list[int]:
        return psutil.pids()

    def process(self, pid: int) -> Process | None:
        try:
            process = psutil.Process(pid)
            with process.oneshot():
                times, memory = process.cpu_times(), process.memory_info()
                return Process(
                    pid=pid,
                    born=round(process.create_time() * TICKS_PER_SECOND),
                    parent=process.ppid(),
                    name=os.fsencode(process.name()),
                    state=_STATES.get(process.status(), "sleep"),
                    nice=process.nice(),
                    threads=process.num_threads(),
                    cpu_seconds=times.user + times.system,
                    reaped_cpu_seconds=times.children_user + times.children_system,
                    size=memory.vms,
                    resident=memory.rss,
                    last_cpu=0,
                    forked=True,  # Unknown, and this errs towards counting too little memory.
                )
        except psutil.Error:
            return None

    def age(self, process: Process) -> float:
        return time.time() - process.born / TICKS_PER_SECOND

    def uid(self, pid: int) -> int | None:
        try:
            return psutil.Process(pid).uids().real
        except psutil.Error:
            return None

    def arguments(self, pid: int) -> list[bytes]:
        try:
            return list(map(os.fsencode, psutil.Process(pid).cmdline()))
        except psutil.Error:
            return []

    def private_memory(self, process: Process) -> int:
        return process.resident

    def most_inherited(self, child: Process) -> int | None:
        parent = self.process(child.parent)
        return parent.resident if parent else None

    def runnable_threads(self, process: Process) -> list[Process]:
        return []


class PortableScope:
    """The whole machine. Waiting threads cannot be counted, so load is CPU time used."""

    def __init__(self) -> None:
        self.cpus = os.cpu_count() or 1
        self.physical_cpus = psutil.cpu_count(logical=False) or self.cpus
        self.mem_total = psutil.virtual_memory().total
        self.topology = None

    def cpu_seconds(self) -> float:
        times = psutil.cpu_times()
        return times.user + times.nice + times.system

    def runnable(self, *, needed: bool) -> int | None:
        return None

    def memory(self) -> tuple[int, int]:
        return psutil.virtual_memory().available, psutil.swap_memory().used

    def pressure(self) -> dict[str, float]:
        return {}
