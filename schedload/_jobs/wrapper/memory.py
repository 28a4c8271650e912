"""A job's memory, as only its own user can see it. The reporter decides what follows."""

import os
from collections.abc import Callable

from schedload._jobs.wrapper.processes import Family, read_proc

_MOST_ADJUSTMENT = 1000
# How the kernel names shared memory.
_SHARED = (b"/dev/zero", b"/dev/shm/", b"/SYSV", b"/memfd:")


def own_kilobytes(smaps: bytes) -> int:
    """What would come free if the process ended, with its part of what it shares with others.

    Mapped files are left out, but not shared memory that has no name.
    """
    total = proportional = 0
    is_nameless = False
    for line in smaps.splitlines():
        if line.startswith(b"Pss:"):
            proportional = int(line.split()[1])
        elif line.startswith(b"Anonymous:"):
            total += proportional if is_nameless else min(proportional, int(line.split()[1]))
        elif not line[:1].isupper():  # A mapping begins.
            is_nameless = line.endswith(b" (deleted)") and line.split()[5].startswith(_SHARED)
    return total


def own_bytes(family: Family) -> int:
    total = largest_closed = 0
    for process in family.members:
        smaps = read_proc(f"{process.pid}/smaps")
        total += 1024 * own_kilobytes(smaps)
        pages = [] if smaps else read_proc(f"{process.pid}/statm").split()
        if pages:  # It is closed even to its user, so what it shares with others is not known.
            largest_closed = max(largest_closed, int(pages[1]) - int(pages[2]))
    return total + largest_closed * os.sysconf("SC_PAGE_SIZE")


def _kernel_kills() -> int:
    return int(read_proc("vmstat").partition(b"\noom_kill ")[2].partition(b"\n")[0] or 0)


class Allowance:
    """What the reporter says that a job may use."""

    def __init__(self) -> None:
        # In bytes, and in words such as "the 8G that it asked for".
        self.size, self.words = 0, b""
        self.is_exceeded = False
        self._adjustment = self._kills = 0

    def set(self, family: "Callable[[], Family]", adjustment: int, size: int, words: bytes) -> None:
        """`adjustment` is added to the score by which the kernel chooses what to kill."""
        self.size, self.words, self._kills = size, words, _kernel_kills()
        if adjustment != self._adjustment:
            self._adjustment = adjustment
            score = min(_MOST_ADJUSTMENT, int(read_proc("self/oom_score_adj") or 0) + adjustment)
            for process in family().members:
                try:
                    with open(f"/proc/{process.pid}/oom_score_adj", "wb", 0) as file:
                        file.write(b"%d" % score)
                except OSError:
                    pass  # It has ended, or is another user's.

    def explains_a_kill(self, peak: int) -> bool:
        """Whether the job was over it, and the kernel has since killed for want of memory."""
        return (self.is_exceeded or 0 < self.size < peak) and _kernel_kills() > self._kills
