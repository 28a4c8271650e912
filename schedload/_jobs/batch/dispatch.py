"""The decisions about many jobs, all made in one thread: what starts, and what is tried elsewhere.

`FileBatch` and `Submitted` say what the jobs are, and what becomes of their results.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

from schedload._client.api import ChooserApi
from schedload._jobs.batch.attempt import Attempt, Step
from schedload._jobs.batch.backlog import Backlog, Task
from schedload._jobs.batch.holds import Holds
from schedload._jobs.batch.logins import Logins, Opened
from schedload._jobs.job import HoldLapsed, StartError
from schedload._jobs.launch import MAX_FAILED_STARTS, warn
from schedload._jobs.preparing import overridden
from schedload._model.errors import JobCancelled, NoMatchError, RefusedError, UnavailableError
from schedload._model.units import FOREVER

_PAUSE_SECONDS = 1
_MOST_REMEMBERED = 10_000


class Dispatcher(ABC):
    def __init__(self, api: ChooserApi, at_once: int) -> None:
        self._backlog = Backlog()
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        post = self._events.put
        self._holds = Holds(api, self._backlog, self._new_attempt, at_once, post, self._on_step)
        self._logins = Logins(api, post, self._on_step, self._warn_of)
        self._said: set[str] = set()
        # Whether a chooser has heard of any of the jobs.
        self.is_in_line = False

    @abstractmethod
    def _new_attempt(self, task: Task) -> Attempt: ...

    @abstractmethod
    def _is_wanted(self, task: Task) -> bool:
        """Whether it should still be started."""

    @abstractmethod
    def _open(self, attempt: Attempt) -> Opened:
        """It is about to start. May raise OSError."""

    @abstractmethod
    def _record(self, attempt: Attempt) -> None:
        """It has ended, and its hold is about to be released."""

    @abstractmethod
    def _conclude(self, attempt: Attempt) -> None:
        """It holds nothing now, and is not to be tried elsewhere: it ran, or has a `problem`."""

    @abstractmethod
    def _give_up_starting(self, task: Task) -> None:
        """Its `start_errors` are too many, or no host is left."""

    @abstractmethod
    def _name(self, attempt: Attempt) -> str: ...

    def _take_events(self, seconds: float) -> None:
        with suppress(Empty):
            self._events.get(timeout=seconds)()
        for _ in range(self._events.qsize()):
            self._events.get()()

    def _on_step(self, attempt: Attempt, step: Step) -> None:
        self.is_in_line |= step is not Step.CLOSED
        if step is Step.CLOSED:
            self._follow_up(attempt)
        elif step is Step.AHEAD:
            self._prepare(attempt)
        elif step is Step.DROPPED:
            self._logins.forget(attempt)
        elif step is Step.ENDED:
            self._record(attempt)
            self._close(attempt)
        elif attempt not in self._holds.holding:
            pass
        elif attempt.problem or not self._is_wanted(attempt.task):
            self._close(attempt)
        elif step is Step.CONFIRMED:
            self._start(attempt)
        elif attempt.copy:
            self._holds.confirm(attempt)
        elif attempt not in self._logins:
            self._prepare(attempt)

    def _prepare(self, attempt: Attempt) -> None:
        self._logins.prepare(attempt)

    def _close(self, attempt: Attempt) -> None:
        self._logins.forget(attempt)
        self._holds.release(attempt)

    def _close_if_unprepared(self, attempt: Attempt) -> None:
        """It is no longer wanted, and its host may take long to answer."""
        if attempt in self._logins and not attempt.copy:
            self._close(attempt)

    def _start(self, attempt: Attempt) -> None:
        try:
            opened = self._open(attempt)
        except OSError as error:
            attempt.problem = error
            self._close(attempt)
            return
        attempt.has_started = True
        self._logins.go(attempt, opened)
        for warning in overridden(attempt.job, attempt.hold, 0) if attempt.job.context.env else ():
            self._warn_once(warning)

    def _follow_up(self, attempt: Attempt) -> None:
        problem, task = attempt.problem, attempt.task
        task.starts += bool(attempt.owned)
        if attempt.has_started or not self._is_wanted(task):
            self._conclude(attempt)
        elif isinstance(problem, HoldLapsed):
            self._backlog.add(task)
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
        elif self._is_transient(problem, task):
            self._holds.paused_until = monotonic() + _PAUSE_SECONDS
            self._backlog.add(task)
        else:
            self._conclude(attempt)

    def _is_transient(self, problem: Exception | None, task: Task) -> bool:
        if isinstance(problem, UnavailableError) and task.request["wait"] == FOREVER:
            self._warn_once(f"{problem}; the batch waits for one")
            return True
        # A bounded queue has room again once one of our own has left it.
        return (
            isinstance(problem, RefusedError)
            and not isinstance(problem, JobCancelled)
            and bool(self._holds.waiting or self._holds.holding)
        )

    def _warn_once(self, message: object, prefix: str = "") -> None:
        """The next thousand jobs may well give the same."""
        if str(message) not in self._said:
            if len(self._said) >= _MOST_REMEMBERED:
                self._said.clear()
            self._said.add(str(message))
            warn(f"{prefix}{message}")

    def _warn_of(self, attempt: Attempt, text: str) -> None:
        self._warn_once(text, f"{self._name(attempt)}: ")
