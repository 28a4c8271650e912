"""A batch's decisions, all made in one thread: what asks for room, what starts, what is retried."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic

from schedload._client.api import ChooserApi
from schedload._jobs.batch.attempt import Attempt, Step
from schedload._jobs.batch.backlog import Backlog, Task
from schedload._jobs.batch.job_file import Line
from schedload._jobs.batch.job_log import JobLog
from schedload._jobs.job import HoldLapsed, Job, StartError
from schedload._jobs.launch import MAX_FAILED_STARTS, warn
from schedload._jobs.signals import Forwarding
from schedload._jobs.ssh_transport import IdleConnections
from schedload._model.endings import CANCELLED, Ending
from schedload._model.errors import (
    BatchCancelled,
    Error,
    JobCancelled,
    NoMatchError,
    RefusedError,
    UnavailableError,
)
from schedload._model.units import FOREVER

_PAUSE_SECONDS = 1


@dataclass
class Tally:
    total: int
    ok: int = 0
    failed: int = 0
    running: int = 0
    # Whether the chooser has heard of the batch.
    is_in_line: bool = False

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
        job_for: Callable[[Line], Job],
        limits: Limits,
        tasks: list[Task],
    ) -> None:
        self._api = api
        self._log = log
        self._job_for = job_for
        self._limits = limits
        self._backlog = Backlog()
        self._idle = IdleConnections()
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._waiting: set[Attempt] = set()
        self._holding: set[Attempt] = set()
        # Requests go one at a time, so that the chooser sees them in order.
        self._asking: Attempt | None = None
        self._paused_until = 0.0
        self._new_failures = 0
        self._is_stopping = False
        self._said: set[str] = set()
        self._signals = Forwarding(lambda number: self._events.put(partial(self._signal, number)))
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
            self.tally.failed += 1
        else:
            self._backlog.add(task)

    def run(self, show: Callable[[Tally], None]) -> int | None:
        """Returns the signal that stopped the batch, if one did."""
        try:
            with self._signals:
                while self._holding or (not self._is_stopping and (self._backlog or self._waiting)):
                    self._ask_for_room()
                    self._idle.close_stale()
                    show(self.tally)
                    with suppress(Empty):
                        self._events.get(timeout=_PAUSE_SECONDS)()
        finally:
            for attempt in self._holding:
                if attempt.copies:
                    attempt.copies.processes[0].hang_up()
            self._idle.close()
        return self._signals.ended_by

    def _ask_for_room(self) -> None:
        if self._asking or self._is_stopping or monotonic() < self._paused_until:
            return
        if len(self._waiting) + len(self._holding) >= self._limits.at_once:
            return
        if task := self._backlog.take():
            job, output = self._job_for(task.line), self._log.new_output(task.line)
            job.id = f"{task.request['batch']}.{task.line.number}"
            job.id += f".{task.starts + 1}" if task.starts else ""
            job.receipt = str(self._log.receipt(output).absolute())
            self._asking = Attempt(task, job, self._log.folder / output, self._notify)
            self._waiting.add(self._asking)
            self._asking.begin(self._api, self._idle)

    def _notify(self, attempt: Attempt, step: Step) -> None:
        self._events.put(partial(self._on_step, attempt, step))

    def _on_step(self, attempt: Attempt, step: Step) -> None:
        if attempt is self._asking:
            self._asking = None
        if step is not Step.QUEUED and attempt in self._waiting:
            self._waiting.remove(attempt)
            self._backlog.left_the_queue(attempt.task)
        self.tally.is_in_line |= step is not Step.CLOSED
        if step is Step.GRANTED:
            self._holding.add(attempt)
            self._paused_until = 0
        elif step is Step.READY:
            self._start(attempt)
        elif step is Step.ENDED:
            self._record(attempt)
        elif step is Step.CLOSED:
            self._holding.discard(attempt)
            self.tally.running -= bool(attempt.start_entry)
            self._follow_up(attempt)

    def _start(self, attempt: Attempt) -> None:
        go = not self._is_stopping and not self._signals.ended_by
        if go:
            line, output = attempt.task.line, attempt.output.name
            attempt.start_entry = self._log.started(line, attempt.host, output, attempt.job.id)
            self.tally.running += 1
        attempt.answer(go=go)

    def _record(self, attempt: Attempt) -> None:
        task, ending, start = attempt.task, attempt.ending, attempt.start_entry
        assert start
        if isinstance(ending, Ending):
            outcome = "interrupted" if ending.was_stopped else ending.outcome
            self._log.ended(start, outcome, ending)
            if ending.reason == CANCELLED:
                warn(f"line {task.line.number}: job {attempt.job.id} was cancelled")
            how = "timed out" if ending.timed_out else f"failed with status {ending.status}"
            why = f"{how} on {attempt.host}; see {attempt.output}.err"
        elif self._signals.ended_by:  # The signal reached ssh too. --resume reads the receipt.
            return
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
                warn(f"line {task.line.number} will be tried again: {why}")
            else:
                self._give_up(task, why)

    def _give_up(self, task: Task, why: str) -> None:
        warn(f"line {task.line.number}: {why}")
        self.tally.failed += 1
        self._new_failures += 1
        if self._new_failures >= self._limits.max_failures and not self._is_stopping:
            warn("that is --max-failures, so no more jobs will start")
            self._stop()

    def _follow_up(self, attempt: Attempt) -> None:
        problem, task = attempt.problem, attempt.task
        task.starts += attempt.has_used_id
        if self._is_stopping and not attempt.start_entry:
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
            warn(f"line {task.line.number}: {problem}")
        elif isinstance(problem, StartError):
            self._warn_once(problem)
            task.unstarted_on.append(attempt.host)
            if len(task.unstarted_on) < MAX_FAILED_STARTS:
                self._backlog.add(task)
            else:
                self._give_up(task, f"it could not start on {', '.join(task.unstarted_on)}")
        elif isinstance(problem, NoMatchError) and task.failed_on:
            del task.failed_on[0]  # No untried host is left, so allow the oldest failure again.
            self._backlog.add(task)
        elif isinstance(problem, NoMatchError):
            tried = ", ".join(task.unstarted_on)
            self._give_up(task, f"it could not start on {tried}" if tried else problem.args[0])
        elif not attempt.start_entry and self._is_transient(problem, task):
            self._paused_until = monotonic() + _PAUSE_SECONDS
            self._backlog.add(task)
        else:
            self.error = self.error or problem
            self._stop()

    def _is_transient(self, problem: Exception, task: Task) -> bool:
        if isinstance(problem, UnavailableError) and task.request["wait"] == FOREVER:
            self._warn_once(f"{problem}; the batch waits for one")
            return True
        # A bounded queue has room again once one of our own has left it.
        return isinstance(problem, RefusedError) and bool(self._waiting or self._holding)

    def _warn_once(self, message: object) -> None:
        if str(message) not in self._said:
            self._said.add(str(message))
            warn(message)

    def _signal(self, number: int) -> None:
        for attempt in self._holding:
            if attempt.copies and attempt.start_entry:
                attempt.copies.signal(number)
        if self._signals.ended_by and not self._is_stopping:
            self._stop()

    def _stop(self) -> None:
        """Start nothing more. A waiter that this misses is granted, and then told not to go."""
        self._is_stopping = True
        with suppress(Error):
            for attempt in self._waiting:
                self._api.release_key(attempt.key, retry=False)
