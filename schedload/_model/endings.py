"""How one copy of a job ended: as its runner says it, and as the chooser is told."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from schedload._model.errors import RUN_FAILED

if TYPE_CHECKING:
    from schedload._model.messages import CopyEnding


# The status with which timeout(1) exits.
TIMED_OUT = 124

EXITED, TIMEOUT, CANCELLED, INTERRUPTED = "exited", "timeout", "cancelled", "interrupted"
# It was over its memory, or its share of a GPU, when a neighbour needed that.
MEMORY = "memory"
# LOST: nobody saw the job end. UNSTARTED: its command was never run.
LOST, UNSTARTED = "lost", "unstarted"
# Where a job's copies differ, the earliest of these is the job's reason.
REASONS = (CANCELLED, INTERRUPTED, MEMORY, LOST, TIMEOUT, EXITED, UNSTARTED)

_REASON_BY_WORD = {
    b"itself": EXITED,
    # It ended by itself, but its log could not be written.
    b"unsaved": EXITED,
    b"timeout": TIMEOUT,
    b"cancelled": CANCELLED,
    b"stopped": INTERRUPTED,
    b"memory": MEMORY,
}
_SIGNALS = (
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU",
    "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
)  # fmt: skip
_SIGTERM = 15
# The status of a job that was stopped, and yet ended with 0.
STOPPED = 128 + _SIGTERM


class Ending:
    """A runner's report. `returncode` is as in subprocess: a death by signal is negative."""

    __slots__ = (
        "returncode", "elapsed", "reason", "cpu_time", "peak_mem", "log_end", "log_sum", "sizes",
        "message", "is_unsaved",
    )  # fmt: skip

    def __init__(self, report: bytes) -> None:
        """Only the first three words are needed. Raises ValueError."""
        returncode, elapsed, how, *more = report.split(None, 9)
        if how not in _REASON_BY_WORD:
            raise ValueError("not a job's ending")
        cpu_time, peak_mem, log_end, log_sum = [*more, *[b"0", b"0", b"0", b"-1"][len(more) :]][:4]
        self.returncode = int(returncode)
        self.elapsed = float(elapsed)
        self.reason = _REASON_BY_WORD[how]
        self.cpu_time = float(cpu_time)
        self.peak_mem = int(peak_mem)
        self.log_end, self.log_sum = int(log_end), int(log_sum)
        # The bytes of stdout and of stderr, if they are known.
        self.sizes = list(map(int, more[4:6]))
        self.message = b"".join(more[6:]).decode(errors="replace").strip()
        self.is_unsaved = how == b"unsaved"
        if self.is_unsaved:
            why = f": {self.message}" if self.message else ""
            self.message = f"its log could not be written in full{why}"
        if not self.returncode and (self.was_stopped or self.message):
            self.returncode = RUN_FAILED if self.is_unsaved else -_SIGTERM

    @classmethod
    def of(cls, status: int, reason: str, elapsed: float, message: str) -> Ending:
        """From what a chooser or a spool has kept."""
        ending = cls(b"%d %f itself" % (status, elapsed))
        ending.reason, ending.message = reason, message
        return ending

    @property
    def timed_out(self) -> bool:
        return self.reason == TIMEOUT

    @property
    def was_stopped(self) -> bool:
        """Whether it ended only after someone had asked it to."""
        return self.reason in (CANCELLED, INTERRUPTED)

    @property
    def status(self) -> int:
        if self.timed_out:
            return TIMED_OUT
        return 128 - self.returncode if self.returncode < 0 else self.returncode

    @property
    def outcome(self) -> str:
        return outcome_of(self.record())

    def record(self) -> CopyEnding:
        record: CopyEnding = {
            "reason": self.reason,
            "status": self.status,
            "elapsed": self.elapsed,
            "cpu_time": self.cpu_time,
            "peak_mem": self.peak_mem,
            "log_end": self.log_end,
        }
        if self.log_sum >= 0:
            record["log_sum"] = self.log_sum
        if self.message:
            record["message"] = self.message
        return record


def signal_of(status: int | None) -> str | None:
    """The name of the signal that a status stands for, as in a shell, by Linux's numbers."""
    number = (status or 0) - 128
    return f"SIG{_SIGNALS[number - 1]}" if 0 < number <= len(_SIGNALS) else None


def outcome_of(ending: CopyEnding) -> str:
    """The outcome that goes into the host's track record."""
    return "timeout" if ending["reason"] == TIMEOUT else "failed" if ending["status"] else "ok"


def first_failure(endings: Sequence[CopyEnding | None]) -> int | None:
    """The index of the copy that failed first, of those that nobody had asked to end."""
    failed = [
        (one.get("elapsed", 0), at)
        for at, one in enumerate(endings)
        if one and one.get("status") != 0 and one["reason"] not in (CANCELLED, INTERRUPTED)
    ]
    return min(failed)[1] if failed else None
