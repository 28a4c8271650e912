"""One job of a batch: its output files, and its entries in the job log."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from schedload._jobs.attempt import Attempt, Task
from schedload._jobs.batch.job_file import Line
from schedload._jobs.batch.job_log import JobLog, StartEntry
from schedload._jobs.batch.tally import Tally
from schedload._jobs.job import Job
from schedload._jobs.plans.plan import Plan
from schedload._jobs.streams import Streams, writer
from schedload._model.endings import CANCELLED, INTERRUPTED, MEMORY, Ending
from schedload._model.errors import (
    BatchCancelled,
    Error,
    JobCancelled,
    NoMatchError,
    RefusedError,
    reason_of,
)


class Batch(Protocol):
    """What a job needs of its batch. `BatchRun` says what each does."""

    plan: Plan
    log: JobLog
    tally: Tally
    warn: Callable[[object], None]
    is_in_line: bool
    is_stopping: bool
    has_started_any: bool

    def stop(self, error: Exception) -> None: ...
    def guarded(self, write: Callable[..., None], *arguments: object) -> bool: ...
    def note_running(self, change: int) -> None: ...
    def note_unfetched(self) -> None: ...
    def note_success(self, task: LineTask) -> None: ...
    def note_failure(self, task: LineTask) -> None: ...
    def give_up(self, task: LineTask, why: str | None) -> None: ...
    def give_up_starting(self, task: LineTask) -> None: ...


class LineTask(Task):
    # Set as the batch admits it.
    batch: Batch
    # Of the try that runs.
    _start: StartEntry
    _files: Sequence[io.FileIO] = ()
    _streams: Streams | None = None
    is_ok = has_failed = False

    def __init__(self, line: Line, job: Job, request: dict[str, Any]) -> None:
        super().__init__(job, request)
        self.line, self.number, self.kind = line, line.number, job.timing.time_limit
        self.label = f"{line}: " if job.array_index is None else f"index {line.number}: "

    def warn(self, message: object) -> None:
        self.batch.warn(message)

    def waits(self, progress: object) -> None:
        self.batch.is_in_line |= self.was_in_line

    def has_work_left(self) -> bool:
        """When its batch begins. If not, it is counted."""
        if start := self.batch.log.unseen_try(self.line):
            self.earlier = _earlier_try(start)
        return bool(self.earlier) or self.is_still_needed()

    def is_still_needed(self) -> bool:
        """By what the log says of its earlier tries. If not, it is counted."""
        batch, log = self.batch, self.batch.log
        if start := log.unseen_try(self.line):
            batch.guarded(log.settle, start)
        ends = log.earlier_ends(self.line)
        self.note_ran(log.places(self.line))
        self.tries = max(self.tries, len(ends))
        if any(end.outcome == "ok" for end in ends):
            batch.note_success(self)
        elif self.starts or batch.plan.options.get("is_rerun"):
            return True  # If it has lost a try in this run, it has a retry left.
        else:
            failed = [end for end in ends if end.outcome in ("failed", "timeout")]
            self.failed_on, self.failures = [end.host for end in failed], len(failed)
            is_real = failed and self.retry_on and failed[-1].status not in self.retry_on
            if self.failures <= self.retries and not is_real:
                return True
            batch.note_failure(self)
        batch.tally.skipped += 1
        return False

    def confirming(self, attempt: Attempt) -> bytes:
        log = self.batch.log
        return os.fsencode(log.absolute_path(log.next_output(self.line)) + ".out")

    def _note_start(self, attempt: Attempt, output: str) -> None:
        (copy,) = attempt.copies
        runner = {**(copy.start or {}), "address": copy.address}
        self._start = self.batch.log.started(self.line, copy.host, output, attempt.id, runner)
        self.batch.note_running(1)

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        output, *self._files = self.batch.log.open_outputs(self.line)
        self._note_start(attempt, output)
        attempt.receipt = self.batch.log.receipt(output)
        self._streams = Streams(None, *map(writer, self._files))
        return [self._streams]

    def _close_output(self) -> Exception | None:
        """Return why it is not whole, if it is not."""
        error = self._streams.error if self._streams else None
        for file in self._files:
            try:
                file.close()
            except OSError as at_close:  # As NFS reports a full disk.
                error = error or at_close
        self._files, self._streams = (), None
        return error

    def ended(self, attempt: Attempt) -> None:
        self._note_end(attempt, self._close_output())

    def _note_end(self, attempt: Attempt, error: Exception | None) -> None:
        batch, ending = self.batch, attempt.copies[0].ending
        batch.note_running(-1)
        path = batch.log.output_path(self._start["output"])
        known = ending if isinstance(ending, Ending) else None
        outcome = known.outcome if known and not (known.was_stopped or error) else INTERRUPTED
        if error:
            batch.stop(RefusedError(f"cannot write {path}.out or .err: {reason_of(error)}"))
        if not batch.guarded(batch.log.ended, self._start, outcome, known) or not ending or error:
            return
        if outcome == "ok":
            batch.note_success(self)
        elif known and known.reason == CANCELLED:
            self.warn(f"{self.label}job {attempt.id} was cancelled")
        elif attempt.is_to_be_retried:
            self.warn(f"{self.label[:-2]} will be tried again: {_why(attempt, path)}")
        elif outcome != INTERRUPTED and self.failures > self.retries:
            batch.give_up(self, _why(attempt, path))
        elif not self.is_called_off:
            self.warn(self.label + _why(attempt, path))

    def fetched(self, notes: list[str]) -> None:
        super().fetched(notes)
        if self.fetch_error:
            self.batch.note_unfetched()

    def done(self, attempt: Attempt) -> None:
        batch, problem = self.batch, attempt.problem
        if attempt.has_begun or self.is_called_off or not problem:
            return
        if isinstance(problem, BatchCancelled):
            batch.stop(problem)
        elif isinstance(problem, JobCancelled):
            self.warn(f"{self.label}{problem}")
        elif isinstance(problem, Error) and problem.cause == "unstarted":
            batch.give_up_starting(self)
        elif isinstance(problem, NoMatchError):
            batch.give_up(self, problem.args[0])
        else:
            batch.stop(problem)

    def never_starts(self) -> None:
        """It was cancelled while it waited for other lines."""


def _why(attempt: Attempt, path: str) -> str:
    (copy,) = attempt.copies
    if not isinstance(copy.ending, Ending):
        return str(copy.ending)
    how = "timed out" if copy.ending.timed_out else f"failed with status {copy.ending.status}"
    if copy.ending.reason == MEMORY:
        how = "was ended for its memory"
    see = copy.ending.message if copy.ending.is_unsaved else f"see {path}.err"
    return f"{'was interrupted' if copy.ending.was_stopped else how} on {copy.host}; {see}"


def _earlier_try(start: StartEntry) -> dict[str, Any] | None:
    """A log of the first release has no ids."""
    earlier = {"id": start.get("id"), "host": start["host"], **start.get("runner", {})}
    if "pid" in earlier:
        earlier |= {"session": earlier["pid"], "session_born": earlier["born"]}
    return earlier if earlier["id"] else None
