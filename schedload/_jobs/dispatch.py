"""The job engine: it takes each task through its tries, by doing what their states call for."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from schedload._client.api import ChooserApi
from schedload._client.loop import Call, Loop
from schedload._client.owned_hold import OwnedJob
from schedload._jobs.attempt import Attempt, State, Task, Verdict
from schedload._jobs.backlog import Backlog
from schedload._jobs.holds import Holds
from schedload._jobs.job import StartError, warn
from schedload._jobs.login import Logins
from schedload._jobs.wrapper import frames
from schedload._model.errors import JobCancelled, UnavailableError

if TYPE_CHECKING:
    from schedload._model.messages import JobStart

# A job costs two files, at times a connection, and on a host of its own three pipes.
DESCRIPTORS_A_JOB = 8
# Beyond its grace, a job that is stopped is waited for this long. Its host may be silent.
_STOPPING_SECONDS = 10
# The same, for one that has been killed.
KILLING_SECONDS = 3
_PAUSE_SECONDS = 0.5
_MOST_REMEMBERED = 10_000


class Dispatcher:
    """Its `thread` calls `run`, and all else. Other threads use `loop.post`. Close it.

    At most `at_once` tasks that have a `number` wait in the chooser's queue or run.
    """

    def __init__(self, api: ChooserApi, at_once: int) -> None:
        self._api, self.loop, self.backlog = api, Loop(), Backlog()
        self._attempts: dict[Task, Attempt] = {}
        self.logins = Logins(self.loop, api.here, self._warn_of, at_once)
        self.holds = Holds(
            api, self.loop, self.logins, self.backlog, self._new_attempt, self._new_job, at_once
        )
        # Every task that is not done, with what is to be called when it is.
        self.tasks: dict[Task, list[Callable[[], object]]] = {}
        # The tasks that wait for an earlier try to go.
        self._held_back: dict[Task, Call] = {}
        # Whether a chooser has had a task of the backlog in line.
        self._was_in_line = False
        self._said: set[str] = set()
        self._with_lost_holds: set[Attempt] = set()
        self.thread = threading.current_thread()
        self.is_closed = threading.Event()
        self.loop.later(1, self._tick)

    def run(self, goes_on: Callable[[], object]) -> None:
        while goes_on():
            self.logins.flush()
            self.loop.turn(self.holds.keep_up())

    def close(self) -> None:
        """Jobs that still run are ended by their runners, unless they are detached."""
        self.logins.close()
        self.loop.close()
        self.is_closed.set()

    # Tasks

    def add(self, task: Task) -> None:
        self.tasks[task] = []
        self._queue(task)

    def _queue(self, task: Task) -> None:
        if task not in self.tasks:
            pass  # It was called off during a pause.
        elif task.earlier:
            from schedload._jobs.cancel import await_gone

            earlier = task.earlier | {"grace": task.job.timing.grace}
            work = await_gone(self._api, task.job.context.ssh, earlier, task.label)
            self._held_back[task] = Call(self.loop, work, partial(self._earlier_has_gone, task))
        elif task.given_hold:
            self._new_attempt(task).granted(task.given_hold[0])
        elif task.number is None:
            self.holds.ask(self._new_attempt(task))
        else:
            self.backlog.add(task)

    def _earlier_has_gone(self, task: Task, _: object, error: Exception | None) -> None:
        del self._held_back[task]
        task.earlier = None
        if error and not task.is_called_off:
            warn(f"{task.label}cannot tell whether its earlier try has ended: {error}")
        if error:
            self.give_up(task, error)
        elif task.is_still_needed():
            self._queue(task)
        elif task in self.tasks:
            self._forget(task)

    def give_up(self, task: Task, problem: Exception) -> None:
        """End a task that has no attempt now."""
        if task in self.backlog:
            self.backlog.remove(task)
        task.is_called_off = True
        self._new_attempt(task).fail(problem)

    def call_off(self, task: Task) -> None:
        """Start nothing more of it. A try that runs goes on."""
        if task.is_called_off or task not in self.tasks:
            return
        task.is_called_off, attempt = True, self._attempts.get(task)
        called_off = JobCancelled(f"job {task.job.id} was called off")
        if task in self._held_back:
            self._held_back[task].throw(called_off)
        elif not attempt:
            self.give_up(task, called_off)
        elif attempt.state is State.WAITING:
            self.holds.withdraw(attempt)
        elif attempt.state is State.PREPARING:
            attempt.fail(called_off)

    def call_off_all(self) -> None:
        for task in list(self.tasks):
            self.call_off(task)

    def send(self, task: Task | None, kind: int, body: bytes = b"") -> None:
        """To its job if that runs; with None, to every job that does."""
        for attempt in [self._attempts.get(task)] if task else self._attempts.values():
            if attempt and attempt.state is State.RUNNING:
                self.logins.send(attempt, kind, body)

    def signal(self, task: Task | None, number: int) -> None:
        self.send(task, frames.SIGNAL, signal.Signals(number).name.encode())

    def stop(self, task: Task, then: Callable[[], object] = lambda: None) -> None:
        """Call it off and end its job. `then` is called once it holds nothing."""
        if task in self.tasks:
            self.tasks[task].append(then)
            self.call_off(task)
            self.send(task, frames.STOP)
        else:
            then()

    def stop_and_wait(self, task: Task) -> None:
        """For any thread. In the dispatcher's own it cannot wait."""
        is_done = threading.Event()
        self.loop.post(partial(self.stop, task, is_done.set))
        self.await_end(task, is_done, task.job.timing.grace)

    def await_end(self, task: Task | None, has_ended: threading.Event, grace: float) -> None:
        """Of a job that has been stopped, or of all. A Ctrl-C meanwhile ends them at once."""
        if self.is_closed.is_set() or self.thread is threading.current_thread():
            return
        try:
            has_ended.wait(grace + _STOPPING_SECONDS)
        except KeyboardInterrupt:
            self.loop.post(partial(self.signal, task, signal.SIGKILL))
            has_ended.wait(KILLING_SECONDS)
            raise

    def _forget(self, task: Task, last: Attempt | None = None) -> None:
        watchers = self.tasks.pop(task)
        if last:
            task.done(last)
        for then in watchers:
            then()
        if not self.tasks:  # The user may mend what was wrong before the next job.
            self._was_in_line = False
            self._said.clear()
            self.logins.forget_refusals()

    # What an attempt's states call for

    def _new_attempt(self, task: Task) -> Attempt:
        self._attempts[task] = Attempt(task, self)
        return self._attempts[task]

    def _new_job(self, attempt: Attempt) -> OwnedJob:
        job = attempt.job
        start: JobStart = {
            "id": attempt.id,
            "command": job.command,
            "serial": 0,
            "detached": job.log is not None,
            "copies": [copy.start for copy in attempt.copies if copy.start],
        }
        if (limit := job.timing.time_limit) is not None:
            start["time_limit"] = limit
        if output := attempt.task.output():
            start["output"] = output
        return OwnedJob(start, partial(self.stop_and_wait, attempt.task))

    def _is_unwanted(self, attempt: Attempt) -> bool:
        is_unwanted = bool(attempt.problem) or attempt.task.is_called_off
        if is_unwanted:
            attempt.fail(attempt.problem or JobCancelled("called off"))
        return is_unwanted

    def prepare(self, attempt: Attempt) -> None:
        if not self._is_unwanted(attempt):
            self.logins.prepare(attempt)

    def confirm(self, attempt: Attempt) -> None:
        self.holds.confirm(attempt)

    def go(self, attempt: Attempt) -> None:
        if self._is_unwanted(attempt):
            return
        try:
            streams = attempt.task.open(attempt)
        except OSError as error:
            return attempt.fail(error)
        attempt.is_opened = True
        if attempt.job.context.may_clash:
            for warning in attempt.job.overridden(attempt.hold, attempt.copies[0].rank):
                self._warn_once(warning)
        self.logins.go(attempt, streams)

    def release(self, attempt: Attempt) -> None:
        self.logins.let_go(attempt)
        if attempt.is_opened:
            attempt.task.ended(attempt)
        self.holds.release(attempt)

    def conclude(self, attempt: Attempt) -> None:
        task, problem = attempt.task, attempt.problem
        del self._attempts[task]
        self.logins.forget(attempt)
        self.holds.forget(attempt)
        if task.number is not None:
            task.was_in_line = self._was_in_line = self._was_in_line or task.was_in_line
        timeout, has_company = self._api.choosers.timeout, bool(self._attempts)
        verdict = attempt.verdict(monotonic(), timeout, has_company=has_company)
        for copy in () if task.given_hold else attempt.copies:
            if isinstance(copy.problem, StartError):
                self._warn_once(copy.problem)
        if verdict is Verdict.DONE:
            self._forget(task, attempt)
        elif verdict is Verdict.AGAIN:
            self._queue(task)
        elif task.number is None:
            self.loop.later(_PAUSE_SECONDS, partial(self._queue, task))
        else:
            self.holds.paused_until = monotonic() + _PAUSE_SECONDS
            self._queue(task)
        if isinstance(problem, UnavailableError) and not task.is_called_off:
            self._note_no_chooser(problem, verdict)

    def _note_no_chooser(self, problem: UnavailableError, verdict: Verdict) -> None:
        if verdict is not Verdict.DONE:
            self._warn_once(f"{problem}; waiting for one")
        elif self.tasks and not self._was_in_line:
            # Each of the rest would spend as long finding the same.
            for task in [one for one in self.backlog if "wait" not in one.request]:
                self.give_up(task, UnavailableError(*problem.args))

    # Warnings

    def _tick(self) -> None:
        self.loop.later(1, self._tick)
        self.logins.tick()
        running = (one for one in self._attempts.values() if one.state is State.RUNNING)
        lost = {one for one in running if one.hold.is_lost and not one.task.given_hold}
        for attempt in lost - self._with_lost_holds:
            Call(self.loop, self._api.ending_of(attempt.id), partial(_warn_of_lost_hold, attempt))
        self._with_lost_holds = lost

    def _warn_once(self, message: object, prefix: str = "") -> None:
        """The next thousand jobs may well give the same."""
        if str(message) not in self._said:
            if len(self._said) >= _MOST_REMEMBERED:
                self._said.clear()
            self._said.add(str(message))
            warn(f"{prefix}{message}")

    def _warn_of(self, attempt: Attempt, text: str) -> None:
        self._warn_once(text, attempt.task.label)


def _warn_of_lost_hold(attempt: Attempt, state: Any, error: Exception | None) -> None:
    # The hold also ends with the job, whose last output may still be on its way.
    if not error and state.get("status") is None:
        warn(f"the hold {attempt.hold.key} has ended; the job goes on")
