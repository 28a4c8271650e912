"""`rschedule batch`'s jobs: the lines of a file, with their log, retries and tally."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from schedload._jobs.attempt import Attempt, Task
from schedload._jobs.backlog import Needs, needs_of
from schedload._jobs.batch.job_file import Line
from schedload._jobs.batch.job_log import JobLog, StartEntry
from schedload._jobs.dispatch import Dispatcher
from schedload._jobs.job import Job, warn
from schedload._jobs.signals import Forwarding
from schedload._jobs.streams import Streams, writer
from schedload._model.endings import CANCELLED, INTERRUPTED, MEMORY, Ending
from schedload._model.errors import (
    BatchCancelled,
    Error,
    JobCancelled,
    NoMatchError,
    RefusedError,
    UsageError,
)

# Words that mean the same to bash as to execve, of which the first is a path.
_NEEDS_NO_SHELL = re.compile(rb"[\w.+-]*/[\w./+-]*(?: +[\w./+=:,@%-]+)*")


def argv_and_line(command: bytes, shell: Sequence[bytes]) -> tuple[list[bytes], bytes]:
    """Those of a `Job`. With no `shell`, the line is for bash."""
    if shell:
        return [*shell, b"-c", command], b""
    return command.split() if _NEEDS_NO_SHELL.fullmatch(command) else [], command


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
    def unfinished(self) -> int:
        return self.total - self.ok - self.failed


class LineTask(Task):
    # Set as the batch admits it.
    batch: FileBatch
    # Of the try that runs.
    _start: StartEntry
    _files: Sequence[io.FileIO]
    _streams: Streams

    def __init__(self, line: Line, job: Job, request: dict[str, Any], retries: int) -> None:
        super().__init__(job, request)
        self.line, self.retries = line, retries
        self.number, self.kind, self.label = line.number, job.timing.time_limit, f"{line}: "

    def waits(self, progress: object) -> None:
        self.batch.is_in_line |= self.was_in_line

    def is_still_needed(self) -> bool:
        """By what the log says of its earlier tries. If not, it is counted."""
        batch, log = self.batch, self.batch.log
        if start := log.unseen_try(self.line):
            batch.guarded(log.settle, start)
        ends = log.earlier_ends(self.line)
        if any(end.outcome == "ok" for end in ends):
            batch.tally.ok += 1
        elif self.starts:  # It has lost a try in this run, and has a retry left.
            return True
        else:
            self.failed_on = [end.host for end in ends if end.outcome in ("failed", "timeout")]
            self.failures = len(self.failed_on)
            if self.failures <= self.retries:
                return True
            batch.note_failure(self)
        batch.tally.skipped += 1
        return False

    def output(self) -> bytes:
        return self.batch.log.next_stdout(self.line)

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        log, (copy,) = self.batch.log, attempt.copies
        output, *self._files = log.open_outputs(self.line)
        runner = {**(copy.start or {}), "address": attempt.hold.slots[0].get("address")}
        self._start = log.started(self.line, copy.host, output, attempt.id, runner)
        attempt.receipt = log.receipt(output)
        self.batch.tally.running += 1
        self.batch.is_in_line = self.batch.has_started_any = True
        self._streams = Streams(None, *map(writer, self._files))
        return [self._streams]

    def ended(self, attempt: Attempt) -> None:
        batch, ending = self.batch, attempt.copies[0].ending
        batch.tally.running -= 1
        path, error = batch.log.output_path(self._start["output"]), self._streams.error
        for file in self._files:
            try:
                file.close()
            except OSError as at_close:  # As NFS reports a full disk.
                error = error or at_close
        del self._files, self._streams
        known = ending if isinstance(ending, Ending) else None
        outcome = known.outcome if known and not (known.was_stopped or error) else INTERRUPTED
        if error:
            batch.stop(RefusedError(f"cannot write {path}.out or .err: {error}"))
        if not batch.guarded(batch.log.ended, self._start, outcome, known) or not ending or error:
            return
        if outcome == "ok":
            batch.tally.ok += 1
        elif known and known.reason == CANCELLED:
            warn(f"{self.label}job {attempt.id} was cancelled")
        elif attempt.is_to_be_retried:
            warn(f"{self.line} will be tried again: {_why(attempt, path)}")
        elif outcome != INTERRUPTED and self.failures > self.retries:
            batch.give_up(self, _why(attempt, path))
        elif not self.is_called_off:
            warn(self.label + _why(attempt, path))

    def done(self, attempt: Attempt) -> None:
        batch, problem = self.batch, attempt.problem
        if attempt.has_begun or self.is_called_off or not problem:
            return
        if isinstance(problem, BatchCancelled):
            warn(problem)
            batch.stop()
        elif isinstance(problem, JobCancelled):
            warn(f"{self.label}{problem}")
        elif isinstance(problem, Error) and problem.cause == "unstarted":
            batch.give_up_starting(self)
        elif isinstance(problem, NoMatchError):
            batch.give_up(self, problem.args[0])
        else:
            batch.stop(problem)


def _why(attempt: Attempt, path: str) -> str:
    (copy,) = attempt.copies
    if not isinstance(copy.ending, Ending):
        return str(copy.ending)
    how = "timed out" if copy.ending.timed_out else f"failed with status {copy.ending.status}"
    if copy.ending.reason == MEMORY:
        how = "was ended for its memory"
    return f"{'was interrupted' if copy.ending.was_stopped else how} on {copy.host}; see {path}.err"


class FileBatch:
    def __init__(
        self, dispatcher: Dispatcher, log: JobLog, tasks: Sequence[LineTask], max_failures: float
    ) -> None:
        self._dispatcher, self.log, self._failures_left = dispatcher, log, max_failures
        self.tally = Tally(len(tasks))
        # Whether a chooser has heard of any of the jobs, and whether any has started.
        self.is_in_line = self.has_started_any = False
        # What stopped the batch early.
        self.error: Exception | None = None
        self._is_stopping = False
        # The kinds of job that the user's own key or directory has not yet kept from every host.
        self._needs_that_may_start: set[Needs] = set()
        for task in tasks:
            task.batch = self
            if start := log.unseen_try(task.line):
                task.earlier = _earlier_try(start)
            if (task.earlier or task.is_still_needed()) and not self._is_stopping:
                dispatcher.add(task)
                self._needs_that_may_start.add(needs_of(task.request))

    def run(self, show: Callable[[Tally], None]) -> int | None:
        """Returns the signal that stopped the batch, if one did."""

        def goes_on() -> bool:
            show(self.tally)
            return bool(self._dispatcher.tasks)

        with Forwarding(self._dispatcher) as signals:
            self._dispatcher.run(goes_on)
        return signals.ended_by

    def stop(self, error: Exception | None = None) -> None:
        """Start no more jobs."""
        self.error = self.error or error
        if not self._is_stopping:
            self._is_stopping = True
            self._dispatcher.call_off_all()

    def guarded(self, write: Callable[..., None], *arguments: object) -> bool:
        """Say whether the log was written. If it cannot be, the batch stops."""
        try:
            write(*arguments)
        except OSError as error:
            self.stop(error)
            return False
        return True

    def note_failure(self, task: LineTask) -> None:
        line, ends = task.line, self.log.earlier_ends(task.line)
        last = next((end for end in reversed(ends) if end.outcome != INTERRUPTED), None)
        self.tally.failures.append(
            {
                "line": line.number,
                "name": line.name,
                "command": line.command,
                "host": last.host if last else None,
                "output": self.log.output_path(last.output) if last else None,
                "status": last.status if last else None,
            }
        )

    def give_up(self, task: LineTask, why: str) -> None:
        warn(task.label + why)
        self.note_failure(task)
        self._failures_left -= 1
        if self._failures_left <= 0 and not self._is_stopping:
            warn("that is --max-failures, so no more jobs will start")
            self.stop()

    def give_up_starting(self, task: LineTask) -> None:
        """If the cause is the user's own key or directory, every other job would meet it too."""
        tried, errors = ", ".join(task.unstarted_on), task.unstarted_on.values()
        if not any(error.is_hosts_fault for error in errors):
            self._needs_that_may_start.discard(needs_of(task.request))
        if self.has_started_any or self._needs_that_may_start:
            self.give_up(task, f"it could not start on {tried}")
            return
        is_usage = all(error.cause == "no_directory" for error in errors)
        self.stop((UsageError if is_usage else RefusedError)(f"no job could start on {tried}"))


def _earlier_try(start: StartEntry) -> dict[str, Any] | None:
    """A log of the first release has no ids."""
    earlier = {"id": start.get("id"), "host": start["host"], **start.get("runner", {})}
    if "pid" in earlier:
        earlier |= {"session": earlier["pid"], "session_born": earlier["born"]}
    return earlier if earlier["id"] else None
