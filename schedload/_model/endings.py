"""How one copy of a job ended: as its wrapper says it, and as the chooser is told."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from schedload._model.messages import CopyEnding


# The status with which timeout(1) exits.
TIMED_OUT = 124

EXITED, TIMEOUT, CANCELLED, INTERRUPTED = "exited", "timeout", "cancelled", "interrupted"
# LOST: nobody saw the job end. UNSTARTED: its command was never run.
LOST, UNSTARTED = "lost", "unstarted"
# Where a job's copies differ, the earliest of these is the job's reason.
REASONS = (CANCELLED, INTERRUPTED, LOST, TIMEOUT, EXITED, UNSTARTED)

_REASON_BY_WORD = {
    b"itself": EXITED,
    b"timeout": TIMEOUT,
    b"cancelled": CANCELLED,
    b"stopped": INTERRUPTED,
}


class Ending:
    """A wrapper's report. `returncode` is as in subprocess: a death by signal is negative."""

    __slots__ = ("returncode", "elapsed", "reason", "cpu_time", "peak_mem", "log_end")

    def __init__(self, report: bytes) -> None:
        """A receipt has only the first three words. Raises ValueError."""
        returncode, elapsed, how, cpu_time, peak_mem, log_end = (report + b" 0 0 0").split()[:6]
        if how not in _REASON_BY_WORD:
            raise ValueError("not a job's ending")
        self.returncode = int(returncode)
        self.elapsed = float(elapsed)
        self.reason = _REASON_BY_WORD[how]
        self.cpu_time = float(cpu_time)
        self.peak_mem = int(peak_mem)
        self.log_end = int(log_end)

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
        return {
            "reason": self.reason,
            "status": self.status,
            "elapsed": self.elapsed,
            "cpu_time": self.cpu_time,
            "peak_mem": self.peak_mem,
            "log_end": self.log_end,
        }


def outcome_of(ending: CopyEnding) -> str:
    """The outcome that goes into the host's track record."""
    return "timeout" if ending["reason"] == TIMEOUT else "failed" if ending["status"] else "ok"
