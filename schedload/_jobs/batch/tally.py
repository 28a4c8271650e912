"""How a batch's jobs have done, and that in words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypedDict

from schedload._jobs.batch.job_log import JobLog
from schedload._model.text import counted, counts_in_words

_FAILURES_LISTED = 50


class Failure(TypedDict):
    """A job that has failed for good. The last three are None if it never started."""

    line: int
    name: str | None
    command: str
    host: str | None
    # Its files are this, with .out and .err.
    output: str | None
    status: int | None


@dataclass
class Tally:
    total: int
    ok: int = 0
    # How many of those that are ok or have failed did so in an earlier run.
    skipped: int = 0
    failures: list[Failure] = field(default_factory=list)
    running: int = 0

    @property
    def failed(self) -> int:
        return len(self.failures)

    @property
    def counts(self) -> dict[str, int]:
        unfinished = self.total - self.ok - self.failed
        return {"ok": self.ok, "failed": self.failed, "unfinished": unfinished}

    @property
    def in_order(self) -> list[Failure]:
        return sorted(self.failures, key=lambda failure: failure["line"])

    def summary(self, log: JobLog, noun: str, to_go_on: str) -> Iterator[str]:
        """`noun` is what a job's number is, and `to_go_on` is what would run the rest."""
        for failure in self.in_order[:_FAILURES_LISTED]:
            what = f"{noun} {failure['line']} ({failure['name'] or failure['command'][:60]})"
            how = "no status" if failure["status"] is None else f"status {failure['status']}"
            where = f"{how} on {failure['host']}, {failure['output']}.out and .err"
            yield f"failed: {what}: {where if failure['host'] else 'it never started'}"
        if self.failed > _FAILURES_LISTED:
            yield f"and {self.failed - _FAILURES_LISTED} more; {log.path} has them all"
        if self.skipped:
            yield (
                f"skipped {counted(self.skipped, 'job')} that an earlier run finished;"
                " --restart runs every job afresh"
            )
        parts = counts_in_words(self.counts)
        rest = f"; {to_go_on} runs the rest" if self.counts["unfinished"] else ""
        yield f"{counted(self.total, 'job')}: {parts or 'none'}; outputs in {log.folder}{rest}"
