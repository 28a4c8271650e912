"""`rschedule batch`'s jobs: the lines of a file, with their log, retries and tally."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TypedDict

from schedload._client.api import ChooserApi
from schedload._jobs.batch.attempt import Attempt
from schedload._jobs.batch.backlog import Needs, Task
from schedload._jobs.batch.dispatch import Dispatcher
from schedload._jobs.batch.job_file import Line
from schedload._jobs.batch.job_log import JobLog
from schedload._jobs.batch.logins import Opened
from schedload._jobs.job import Job
from schedload._jobs.launch import warn
from schedload._jobs.signals import Forwarding
from schedload._jobs.streams import Streams, writer
from schedload._model.endings import CANCELLED, Ending
from schedload._model.errors import (
    BatchCancelled,
    JobCancelled,
    NoMatchError,
    RefusedError,
    UsageError,
)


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
    failures: list[Failure] = field(default_factory=list)
    running: int = 0

    @property
    def failed(self) -> int:
        return len(self.failures)

    @property
    def unfinished(self) -> int:
        return self.total - self.ok - self.failed


@dataclass
class Limits:
    retries: int
    max_failures: float
    at_once: int


class FileBatch(Dispatcher):
    def __init__(
        self,
        api: ChooserApi,
        log: JobLog,
        job_for: Callable[[Line, str], Job],
        limits: Limits,
        lines: dict[Task, Line],
    ) -> None:
        """`job_for` is given a line and the id for this try at it."""
        super().__init__(api, limits.at_once)
        self._log = log
        self._job_for = job_for
        self._limits = limits
        self._lines = lines
        self._new_failures = 0
        self._has_started_any = False
        # One is dropped when the user's own key or directory keeps it from every host.
        self._needs_that_may_start: set[Needs] = set()
        self._signals = Forwarding(lambda number: self._events.put(partial(self._signal, number)))
        self.tally = Tally(len(lines))
        # What stopped the batch early.
        self.error: Exception | None = None
        for task in lines:
            self._admit(task)

    def _admit(self, task: Task) -> None:
        ends = self._log.earlier_ends(self._lines[task])
        task.failed_on = [end.host for end in ends if end.outcome in ("failed", "timeout")]
        task.failures = len(task.failed_on)
        if any(end.outcome == "ok" for end in ends):
            self.tally.ok += 1
        elif task.failures > self._limits.retries:
            self._note_failure(task)
        else:
            self._backlog.add(task)
            self._needs_that_may_start.add(task.needs)

    def run(self, show: Callable[[Tally], None]) -> int | None:
        """Returns the signal that stopped the batch, if one did."""
        holds = self._holds
        with closing(self._logins), self._signals:
            while holds.is_busy:
                seconds = holds.keep_up()
                self._log.flush()  # No job starts before the log says so.
                self._logins.flush()
                show(self.tally)
                self._take_events(seconds)
        return self._signals.ended_by

    def _new_attempt(self, task: Task) -> Attempt:
        job_id = f"{task.request['batch']}.{task.number}"
        job_id += f".{task.starts + 1}" if task.starts else ""
        return Attempt(task, self._job_for(self._lines[task], job_id))

    def _is_wanted(self, task: Task) -> bool:
        return not (self._holds.is_stopping or self._signals.ended_by)

    def _name(self, attempt: Attempt) -> str:
        return str(self._lines[attempt.task])

    def _prepare(self, attempt: Attempt) -> None:
        attempt.output = self._log.new_output(self._lines[attempt.task])
        attempt.job.receipt = self._log.receipt(attempt.output)
        super()._prepare(attempt)

    def _open(self, attempt: Attempt) -> Opened:
        stdout, stderr = self._log.open_outputs(attempt.output)
        line, job = self._lines[attempt.task], attempt.job
        attempt.start_entry = self._log.started(line, attempt.host, attempt.output, job.id)
        self.tally.running += 1
        self._has_started_any = True

        def close() -> None:
            os.close(stdout)
            os.close(stderr)

        return Opened(Streams(None, writer(stdout), writer(stderr)), close)

    def _record(self, attempt: Attempt) -> None:
        task, ending, start = attempt.task, attempt.ending, attempt.start_entry
        assert start
        self.tally.running -= 1
        if isinstance(ending, Ending):
            outcome = "interrupted" if ending.was_stopped else ending.outcome
            self._log.ended(start, outcome, ending)
            if ending.reason == CANCELLED:
                warn(f"{self._lines[task]}: job {attempt.job.id} was cancelled")
            how = "timed out" if ending.timed_out else f"failed with status {ending.status}"
            why = f"{how} on {attempt.host}; see {self._log.output_path(attempt.output)}.err"
        elif self._signals.ended_by or not ending:
            return  # The signal reached ssh too, or the disk is full. --resume reads the receipt.
        else:
            outcome, why = "failed", str(ending)
            self._log.ended(start, outcome)
        if outcome == "ok":
            self.tally.ok += 1
        elif outcome != "interrupted":
            task.failures += 1
            task.failed_on.append(attempt.host)
            attempt.is_to_be_retried = task.failures <= self._limits.retries
            if attempt.is_to_be_retried:
                warn(f"{self._lines[task]} will be tried again: {why}")
            else:
                self._give_up(task, why)

    def _note_failure(self, task: Task) -> None:
        line, ends = self._lines[task], self._log.earlier_ends(self._lines[task])
        last = next((end for end in reversed(ends) if end.outcome != "interrupted"), None)
        self.tally.failures.append(
            {
                "line": line.number,
                "name": line.name,
                "command": line.command,
                "host": last.host if last else None,
                "output": self._log.output_path(last.output) if last else None,
                "status": last.status if last else None,
            }
        )

    def _give_up(self, task: Task, why: str) -> None:
        warn(f"{self._lines[task]}: {why}")
        self._note_failure(task)
        self._new_failures += 1
        if self._new_failures >= self._limits.max_failures and not self._holds.is_stopping:
            warn("that is --max-failures, so no more jobs will start")
            self._stop()

    def _conclude(self, attempt: Attempt) -> None:
        problem, task = attempt.problem, attempt.task
        if not (attempt.has_started or self._is_wanted(task)):
            return
        if problem is None:
            if attempt.is_to_be_retried:
                self._backlog.add(task)
        elif isinstance(problem, BatchCancelled):
            warn(problem)
            self._stop()
        elif isinstance(problem, JobCancelled):
            warn(f"{self._lines[task]}: {problem}")
        elif isinstance(problem, NoMatchError):
            self._give_up(task, problem.args[0])
        else:
            self.error = self.error or problem
            self._stop()

    def _give_up_starting(self, task: Task) -> None:
        """If the cause is the user's own key or directory, every other job would meet it too."""
        tried, errors = ", ".join(task.unstarted_on), task.start_errors
        if not any(error.is_hosts_fault for error in errors):
            self._needs_that_may_start.discard(task.needs)
        if self._has_started_any or self._needs_that_may_start:
            self._give_up(task, f"it could not start on {tried}")
            return
        is_usage = all(error.cause == "no_directory" for error in errors)
        self.error = (UsageError if is_usage else RefusedError)(f"no job could start on {tried}")
        self._stop()

    def _signal(self, number: int) -> None:
        self._logins.signal(number)
        if self._signals.ended_by and not self._holds.is_stopping:
            self._stop()

    def _stop(self) -> None:
        self._holds.stop()
        for attempt in self._holds.holding:
            self._close_if_unprepared(attempt)
