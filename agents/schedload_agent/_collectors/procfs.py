"""Processes, read straight from Linux's /proc, at a third of what psutil would cost."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

_CHUNK_BYTES = 4096
_PF_FORKNOEXEC = 0x40
_STATES = {
    b"R": "run",
    b"S": "sleep",
    b"I": "sleep",
    b"D": "disk",
    b"T": "stop",
    b"t": "stop",
    b"Z": "zombie",
    b"X": "zombie",
}


class Process(NamedTuple):
    pid: int
    # Clock ticks from boot to its start. With the PID it is unique, even if the clock is stepped.
    born: int
    parent: int
    name: bytes
    state: str
    nice: int
    threads: int
    cpu_seconds: float
    reaped_cpu_seconds: float
    size: int
    resident: int
    last_cpu: int
    # It has not called exec since it was forked, so it may share pages with its relatives.
    forked: bool

    @property
    def key(self) -> ProcessKey:
        return self.pid, self.born

    @property
    def ended(self) -> bool:
        # A process whose first thread has exited shows as a zombie while the others run on.
        return self.state == "zombie" and self.threads <= 1


ProcessKey = tuple[int, int]
ChildFinder = Callable[[Process], Iterable[int]]


def read_file(path: str) -> bytes:
    """A kernel file's contents, or empty bytes if it is gone or hidden."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        data = b""
        while chunk := os.read(descriptor, _CHUNK_BYTES):
            data += chunk
    except OSError:
        return b""
    finally:
        os.close(descriptor)
    return data


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def _parse_stat(pid: int, stat: bytes) -> Process | None:
    head, _, tail = stat.rpartition(b")")  # The name may hold spaces and brackets.
    words = tail.split(None, 37)
    if len(words) < 37:
        return None
    return Process(
        pid,
        int(words[19]),
        int(words[1]),
        head.partition(b"(")[2],
        _STATES.get(words[0], "sleep"),
        int(words[16]),
        int(words[17]),
        (int(words[11]) + int(words[12])) / TICKS_PER_SECOND,
        (int(words[13]) + int(words[14])) / TICKS_PER_SECOND,
        int(words[20]),
        int(words[21]) * PAGE_BYTES,
        int(words[36]),
        bool(int(words[6]) & _PF_FORKNOEXEC),
    )


class ProcessTable:
    """Any process may end at any moment, so each method has an answer for one that is gone."""

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        own = os.getpid()
        self._lists_children = os.path.exists(f"{proc}/{own}/task/{own}/children")

    def pids(self) -> list[int]:
        return _numbered(self._proc)

    def newest_pid(self) -> bytes:
        """It changes whenever a process or a thread starts. Empty if it is not known."""
        return read_file(f"{self._proc}/loadavg").rpartition(b" ")[2]

    def process(self, pid: int) -> Process | None:
        return _parse_stat(pid, read_file(f"{self._proc}/{pid}/stat"))

    def all_processes(self) -> list[Process]:
        return [process for pid in self.pids() if (process := self.process(pid))]

    def find(self, key: ProcessKey) -> Process | None:
        """The process with this key, or None if it has ended or its PID has been reused."""
        process = self.process(key[0])
        return process if process and process.key == key else None

    def age(self, process: Process) -> float:
        uptime = float(read_file(f"{self._proc}/uptime").split()[0])
        return uptime - process.born / TICKS_PER_SECOND

    def _status(self, pid: int) -> dict[bytes, bytes]:
        lines = read_file(f"{self._proc}/{pid}/status").split(b"\n")
        return {name: value for name, _, value in (line.partition(b":") for line in lines)}

    def uid(self, pid: int) -> int | None:
        """The real user id. None if `pid` has gone, or is the id of a thread."""
        status = self._status(pid)
        if int(status.get(b"Tgid", 0)) != pid:
            return None
        return int(status[b"Uid"].split()[0])

    def arguments(self, pid: int) -> list[bytes]:
        """This blocks while the process is stuck on a dead mount."""
        return read_file(f"{self._proc}/{pid}/cmdline").rstrip(b"\0").split(b"\0")

    def private_memory(self, process: Process) -> int:
        """Resident bytes less mapped files, which the kernel counts as available."""
        pages = read_file(f"{self._proc}/{process.pid}/statm").split()
        return (int(pages[1]) - int(pages[2])) * PAGE_BYTES if pages else 0

    def most_inherited(self, child: Process) -> int | None:
        """The most bytes that a forked child can have got from its parent, if that is known."""
        parent = self.process(child.parent)
        # A parent with another name may have adopted the child, or called exec since the fork.
        if not parent or parent.name != child.name:
            return None
        peak = self._status(parent.pid).get(b"VmHWM")
        return int(peak.split()[0]) * 1024 if peak else None

    def runnable_threads(self, process: Process) -> list[Process]:
        """The threads that are on a CPU or waiting for one."""
        threads: Iterable[Process | None] = [process]
        if process.threads > 1:
            folder = f"{self._proc}/{process.pid}/task"
            threads = (_parse_stat(t, read_file(f"{folder}/{t}/stat")) for t in _numbered(folder))
        return [thread for thread in threads if thread and thread.state == "run"]

    def child_finder(self) -> ChildFinder:
        """A function that lists children, valid for one walk.

        Unless the kernel has `children` files, making it scans every process.
        """
        if self._lists_children:
            return self._listed_children
        children: dict[int, list[int]] = {}
        for process in self.all_processes():
            children.setdefault(process.parent, []).append(process.pid)
        return lambda process: children.get(process.pid, ())

    def _listed_children(self, process: Process) -> list[int]:
        folder = f"{self._proc}/{process.pid}/task"
        threads = _numbered(folder) if process.threads > 1 else [process.pid]
        return [int(pid) for t in threads for pid in read_file(f"{folder}/{t}/children").split()]
