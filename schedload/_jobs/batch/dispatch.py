"""A batch's decisions, all made in one thread: what asks for room, what starts, what is retried."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypedDict

from schedload._client.api import ChooserApi
from schedload._jobs.batch.attempt import Attempt, Step
from schedload._jobs.batch.backlog import Backlog, Needs, Task
from schedload._jobs.batch.holds import Holds
from schedload._jobs.batch.job_file import Line
from schedload._jobs.batch.job_log import JobLog
from schedload._jobs.batch.logins import Logins
from schedload._jobs.job import Context, HoldLapsed, Job, StartError
from schedload._jobs.launch import MAX_FAILED_STARTS, warn
from schedload._jobs.preparing import overridden
from schedload._jobs.signals import Forwarding
from schedload._model.endings import CANCELLED, Ending
from schedload._model.errors import (
    BatchCancelled,
    JobCancelled,
    NoMatchError,
    RefusedError,
    UnavailableError,
    UsageError,
)
from schedload._model.units import FOREVER

_PAUSE_SECONDS = 1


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
    # Whether the chooser has heard of the batch.
    is_in_line: bool = False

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


class Dispatcher:
    def __init__(
        self,
        api: ChooserApi,
        log: JobLog,
        context: Context,
        job_for: Callable[[Line, str], Job],
        limits: Limits,
        tasks: list[Task],
    ) -> None:
        """`job_for` is given a line and the id for this try at it."""
        self._log = log
        self._job_for = job_for
        self._limits = limits
        self._backlog = Backlog()
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        post = self._events.put
        self._holds = Holds(
            api, self._backlog, self._new_attempt, limits.at_once, post, self._on_step
        )
        self._logins = Logins(api, context, post, self._on_step, self._warn_of)
        self._new_failures = 0
        self._has_started_any = False
        # One is dropped when the user's own key or directory keeps it from every host.
        self._needs_that_may_start: set[Needs] = set()
        self._said: set[str] = set()
        self._signals = Forwarding(lambda number: post(partial(self._signal, number)))
        self.tally = Tally(len(tasks))
        # What stopped the batch early.
        self.error: Exception | None = None
        for task in tasks:
            self._admit(task)

    def _admit(self, task: Task) -> None:
        ends = self._log.earlier_ends(task.line)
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
                with suppress(Empty):
                    self._events.get(timeout=seconds)()
                for _ in range(self._events.qsize()):
                    self._events.get()()
        return self._signals.ended_by

    def _new_attempt(self, task: Task) -> Attempt:
        job_id = f"{task.request['batch']}.{task.line.number}"
        job_id += f".{task.starts + 1}" if task.starts else ""
        return Attempt(task, self._job_for(task.line, job_id))

    def _on_step(self, attempt: Attempt, step: Step) -> None:
        self.tally.is_in_line |= step is not Step.CLOSED
        if step is Step.CLOSED:
            self._follow_up(attempt)
        elif step is Step.AHEAD:
            self._prepare(attempt)
        elif step is Step.DROPPED:
            self._logins.forget(attempt)
        elif step is Step.ENDED:
            self.tally.running -= 1
            self._record(attempt)
            self._close(attempt)
        elif attempt not in self._holds.holding:
            pass
        elif attempt.problem or self._holds.is_stopping or self._signals.ended_by:
            self._close(attempt)
        elif step is Step.CONFIRMED:
            self._start(attempt)
        elif attempt.copy:
            self._holds.confirm(attempt)
        elif attempt not in self._logins:
            self._prepare(attempt)

    def _prepare(self, attempt: Attempt) -> None:
        attempt.output = self._log.new_output(attempt.task.line)
        attempt.job.receipt = self._log.receipt(attempt.output)
        self._logins.prepare(attempt)

    def _close(self, attempt: Attempt) -> None:
        self._logins.forget(attempt)
        self._holds.release(attempt)

    def _start(self, attempt: Attempt) -> None:
        try:
            files = self._log.open_outputs(attempt.output)
        except OSError as error:
            attempt.problem = error
            self._close(attempt)
            return
        line, job = attempt.task.line, attempt.job
        attempt.start_entry = self._log.started(line, attempt.host, attempt.output, job.id)
        self._logins.go(attempt, *files)
        self.tally.running += 1
        self._has_started_any = True
        for warning in overridden(job, attempt.hold, 0) if job.context.env else ():
            self._warn_once(warning)

    def _record(self, attempt: Attempt) -> None:
        task, ending, start = attempt.task, attempt.ending, attempt.start_entry
        assert start
        if isinstance(ending, Ending):
            outcome = "interrupted" if ending.was_stopped else ending.outcome
            self._log.ended(start, outcome, ending)
            if ending.reason == CANCELLED:
                warn(f"{task.line}: job {attempt.job.id} was cancelled")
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
                warn(f"{task.line} will be tried again: {why}")
            else:
                self._give_up(task, why)

    def _note_failure(self, task: Task) -> None:
        line, ends = task.line, self._log.earlier_ends(task.line)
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
        warn(f"{task.line}: {why}")
        self._note_failure(task)
        self._new_failures += 1
        if self._new_failures >= self._limits.max_failures and not self._holds.is_stopping:
            warn("that is --max-failures, so no more jobs will start")
            self._stop()

    def _follow_up(self, attempt: Attempt) -> None:
        problem, task = attempt.problem, attempt.task
        task.starts += bool(attempt.owned)
        if self._holds.is_stopping and not attempt.start_entry:
            return
        if problem is None:
            if attempt.is_to_be_retried:
                self._backlog.add(task)
        elif isinstance(problem, HoldLapsed):
            self._backlog.add(task)
        elif isinstance(problem, BatchCancelled):
            warn(problem)
            self._stop()
        elif isinstance(problem, JobCancelled):
            warn(f"{task.line}: {problem}")
        elif isinstance(problem, StartError):
            self._warn_once(problem)
            task.unstarted_on.append(attempt.host)
            task.start_errors.append(problem)
            if len(task.unstarted_on) < MAX_FAILED_STARTS:
                self._backlog.add(task)
            else:
                self._give_up_starting(task)
        elif isinstance(problem, NoMatchError) and task.failed_on:
            del task.failed_on[0]  # No untried host is left, so allow the oldest failure again.
            self._backlog.add(task)
        elif isinstance(problem, NoMatchError) and task.unstarted_on:
            self._give_up_starting(task)
        elif isinstance(problem, NoMatchError):
            self._give_up(task, problem.args[0])
        elif not attempt.start_entry and self._is_transient(problem, task):
            self._holds.paused_until = monotonic() + _PAUSE_SECONDS
            self._backlog.add(task)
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
        is_usage = all(" cannot enter " in str(error) for error in errors)
        self.error = (UsageError if is_usage else RefusedError)(f"no job could start on {tried}")
        self._stop()

    def _is_transient(self, problem: Exception, task: Task) -> bool:
        if isinstance(problem, UnavailableError) and task.request["wait"] == FOREVER:
            self._warn_once(f"{problem}; the batch waits for one")
            return True
        # A bounded queue has room again once one of our own has left it.
        return isinstance(problem, RefusedError) and bool(
            self._holds.waiting or self._holds.holding
        )

    def _warn_once(self, message: object) -> None:
        if str(message) not in self._said:
            self._said.add(str(message))
            warn(message)

    def _warn_of(self, attempt: Attempt, text: str) -> None:
        if text not in self._said:  # The next thousand jobs may well give the same.
            self._said.add(text)
            warn(f"{attempt.task.line}: {text}")

    def _signal(self, number: int) -> None:
        self._logins.signal(number)
        if self._signals.ended_by and not self._holds.is_stopping:
            self._stop()

    def _stop(self) -> None:
        self._holds.stop()
        for attempt in self._holds.holding:
            if attempt in self._logins and not attempt.copy:
                self._close(attempt)
