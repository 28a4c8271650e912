"""A /proc and /sys on disk, for a machine whose every thread is under a test's control."""

import os
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

from schedload_agent._collectors import load, process_list
from schedload_agent._collectors.procfs import PAGE_BYTES, TICKS_PER_SECOND, ProcessTable
from schedload_agent._collectors.scope import LinuxScope

GB = 1024**3
# Above any real PID, so that none is mistaken for the process that runs the tests.
FIRST_PID = 5_000_000


@dataclass
class FakeProcess:
    pid: int
    parent: int
    born: int
    busy: int = 0  # Threads that want a CPU.
    duty: float = 1
    name: bytes = b"sim"
    memory: int = 0
    peak_memory: int = 0
    forked: bool = False  # And has run no program since.
    cpu: int = 0
    hidden: bool = False
    zombie: bool = False
    seconds: float = 0
    reaped_seconds: float = 0


class FakeLinux:
    def __init__(self, root, monkeypatch):
        self.root = root
        self.now = 1000.0
        self.cpus = 2
        self.affinity = None
        self.own_busy = 0
        self.processes = {}
        self._next_pid = FIRST_PID
        self._busy_seconds = {}
        self._own_seconds = 0
        clock = SimpleNamespace(process_time=lambda: self._own_seconds, monotonic=lambda: self.now)
        monkeypatch.setattr(load, "time", clock)
        monkeypatch.setattr(process_list, "time", clock)
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda _: self.affinity or set(range(self.cpus)), raising=False
        )
        self.write(
            "proc/meminfo",
            f"MemTotal: {256 * 1024**2} kB\nMemFree: 1024 kB\nMemAvailable: {200 * 1024**2} kB\n"
            "SwapTotal: 4096 kB\nSwapFree: 1024 kB\n",
        )
        self.write(f"proc/{os.getpid()}/task/{os.getpid()}/children", "")
        self.table = ProcessTable(f"{root}/proc")

    def write(self, name, contents):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else str(contents).encode())

    def scope(self):
        self.refresh()
        return LinuxScope(self.table, self.root)

    def start(self, parent=None, *, pid=None, **traits):
        self._next_pid += 1000
        pid = pid or self._next_pid
        born = round(self.now * TICKS_PER_SECOND)
        self.processes[pid] = FakeProcess(pid, parent.pid if parent else 1, born, **traits)
        self.refresh()
        return self.processes[pid]

    def end(self, process):
        del self.processes[process.pid]
        if parent := self.processes.get(process.parent):
            parent.reaped_seconds += process.seconds + process.reaped_seconds
        shutil.rmtree(self.root / f"proc/{process.pid}", ignore_errors=True)
        self.refresh()

    def read(self, process):
        return self.table.process(process.pid)

    def run(self, seconds):
        """Share the CPUs evenly between the threads that want them."""
        wanted = sum(one.busy * one.duty for one in self.processes.values()) + self.own_busy
        each = seconds * min(1, self.cpus / wanted) if wanted else 0
        for process in self.processes.values():
            used = each * process.busy * process.duty
            process.seconds += used
            self._busy_seconds[process.cpu] = self._busy_seconds.get(process.cpu, 0) + used
        self._own_seconds += each * self.own_busy
        self._busy_seconds[0] = self._busy_seconds.get(0, 0) + each * self.own_busy
        self.now += seconds
        self.refresh()

    def refresh(self):
        ticks = [int(self._busy_seconds.get(cpu, 0) * TICKS_PER_SECOND) for cpu in range(self.cpus)]
        rows = [("cpu ", sum(ticks)), *((f"cpu{cpu}", n) for cpu, n in enumerate(ticks))]
        lines = "".join(f"{name} {n} 0 0 9999 77 0 0 0 0 0\n" for name, n in rows)
        self.write("proc/stat", lines + "intr 1 2 3\n")
        running = 1 + sum(process.busy for process in self.processes.values())
        self.write("proc/loadavg", f"0.00 0.00 0.00 {running}/500 {self._next_pid}\n")
        self.write("proc/uptime", f"{self.now} 0\n")
        for process in self.processes.values():
            if not process.hidden:
                self._write_process(process)

    def _write_process(self, process):
        pid, pages = process.pid, process.memory // PAGE_BYTES
        threads = max(1, process.busy)
        words = ["0"] * 50
        words[0] = "Z" if process.zombie else "R" if process.busy else "S"
        words[1], words[17], words[19] = process.parent, threads, process.born
        words[6] = 0x400040 if process.forked else 0x400000
        words[11] = int(process.seconds * TICKS_PER_SECOND)
        words[13] = int(process.reaped_seconds * TICKS_PER_SECOND)
        words[20], words[21], words[36] = 2 * process.memory, pages + 100, process.cpu
        stat = b"%d (%s) %s\n" % (pid, process.name, " ".join(map(str, words)).encode())
        self.write(f"proc/{pid}/stat", stat)
        self.write(f"proc/{pid}/statm", f"0 {pages + 100} 100 0 0 0 0\n")
        process.peak_memory = max(process.peak_memory, process.memory)
        peak = f"VmHWM:\t {process.peak_memory // 1024} kB\n"
        self.write(f"proc/{pid}/status", f"Tgid:\t{pid}\nUid:\t0\t0\t0\t0\n{peak}")
        self.write(f"proc/{pid}/cmdline", process.name + b"\0-v\0")
        children = " ".join(str(one.pid) for one in self.processes.values() if one.parent == pid)
        for thread in range(pid, pid + threads):
            self.write(f"proc/{pid}/task/{thread}/stat", stat)
            # The last thread has the children, as when a worker thread starts them.
            last = thread == pid + threads - 1
            self.write(f"proc/{pid}/task/{thread}/children", children if last else "")
