"""The job engine: it takes each task through its tries, by doing what their states call for."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import ref

from schedload._client.api import ChooserApi
from schedload._client.loop import Call, Loop
from schedload._client.owned_hold import OwnedJob
from schedload._jobs.attempt import Attempt, Place, Task
from schedload._jobs.backlog import Backlog
from schedload._jobs.holds import Holds
from schedload._jobs.job import StartError
from schedload._jobs.login import Logins
from schedload._jobs.states import State
from schedload._jobs.verdicts import Verdict, verdict_on
from schedload._jobs.wrapper import frames
from schedload._model.errors import AuthError, Error, JobCancelled, NoHostError, UnavailableError
from schedload._model.units import FOREVER

if TYPE_CHECKING:
    from schedload._jobs.sync.fetcher import Fetcher
    from schedload._model.messages import JobStart

# A job costs two files, at times a connection, and on a host of its own three pipes.
DESCRIPTORS_A_JOB = 8
# Beyond its grace, a job that is stopped is waited for this long. Its host may be silent.
_STOPPING_SECONDS = 10
# The same, for one that has been killed.
KILLING_SECONDS = 3
_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 0.5, 5
_MOST_REMEMBERED = 10_000


class Dispatcher:
    """Its `thread` calls `run`, and all else. Other threads use `loop.post`. Close it.

    At most `at_once` tasks that have a `number` wait in the chooser's queue or run.
    """

    def __init__(self, api: ChooserApi, at_once: int, loop: Loop | None = None) -> None:
        """With a `loop`, its owner turns and closes that, and calls `keep_up` in place of `run`."""
        self._api, self.loop, self.backlog = api, loop or Loop(), Backlog()
        self._owns_loop = loop is None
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
        self._said: set[object] = set()
        self._fetcher: Fetcher | None = None
        self._with_lost_holds: set[Attempt] = set()
        self.thread = threading.current_thread()
        self.is_closed = threading.Event()
        self.loop.later(1, self._tick)

    def keep_up(self) -> float:
        """Return the time by which the loop's next turn should end."""
        self.logins.flush()
        return self.holds.keep_up()

    def run(self, goes_on: Callable[[], object]) -> None:
        while goes_on():
            self.loop.turn(self.keep_up())

    def close(self) -> None:
        """Jobs that still run are ended by their runners, unless they are detached."""
        self.logins.close()
        if self._fetcher:
            self._fetcher.close()
        if self._owns_loop:
            self.loop.close()
        self.is_closed.set()

    # Tasks

    def add(self, task: Task, *then: Callable[[], object]) -> None:
        """`then` is called once it is done."""
        self.tasks[task] = [*then]
        if task.deadline is not None and task.deadline < FOREVER:
            # The timer must not keep a finished job's output in memory.
            self.loop.later(task.deadline - monotonic(), partial(self._hurry, ref(task)))
        self._queue(task)

    def _hurry(self, reference: ref[Task]) -> None:
        """If a task's `wait` has ended in the backlog, it asks at once, as a kind of its own."""
        task = reference()
        attempt = self._attempts.get(task) if task else None
        if not task or task not in self.tasks or task.tries or (attempt and attempt.is_opened):
            return
        self.loop.later(1, partial(self._hurry, reference))
        if task in self.backlog and self.holds.is_full:
            problem = "its wait ended while too many of this client's jobs waited or ran"
            self.give_up(task, NoHostError(problem))
        elif task in self.backlog:
            self.backlog.remove(task)
            task.is_overdue = True
            self.backlog.add(task)

    @property
    def trying(self) -> Mapping[Task, Attempt]:
        """The tasks that are asking for room, starting or running."""
        return self._attempts

    def promote(self, task: Task, turn: int) -> None:
        if is_behind := task in self.backlog:
            self.backlog.remove(task)
        task.turn = turn
        if is_behind:
            self.backlog.add(task)

    def _queue(self, task: Task) -> None:
        if task not in self.tasks:
            pass  # It was called off during a pause.
        elif task.recalled:
            attempt, recalled, task.recalled = self._new_attempt(task), task.recalled, None
            self.holds.count(attempt)
            attempt.recall(recalled)
        elif task.earlier:
            from schedload._jobs.cancel import await_gone

            earlier = task.earlier | {"grace": task.job.timing.grace}
            work = await_gone(self._api, task.job.context.ssh, earlier, task)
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
            task.warn(f"{task.label}cannot tell whether its earlier try has ended: {error}")
        if error:
            self.give_up(task, error)
        elif task.is_still_needed():
            self._queue(task)
        elif task in self.tasks:
            self._finish(task)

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
        if self._fetcher and task in self._fetcher.tasks:
            self._fetcher.end_pause(task)
        elif task in self._held_back:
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

    def fetch_only(self, task: Task, then: Callable[[], object]) -> None:
        """For a task that an earlier process has run, and perhaps not fetched."""
        self.tasks[task] = [then]
        self._finish(task)

    def _finish(self, task: Task, last: Attempt | None = None) -> None:
        task.last = last
        if not task.ran:
            return self._forget(task)
        from schedload._jobs.sync.fetcher import Fetcher

        self._fetcher = self._fetcher or Fetcher(self.loop, self._api.here, self._is_new)
        self._fetcher.add(task, partial(self._forget, task))

    def _forget(self, task: Task) -> None:
        watchers = self.tasks.pop(task)
        if task.last:
            task.done(task.last)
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
            "detached": job.is_detached,
            "copies": [copy.start for copy in attempt.copies if copy.start],
        }
        if (limit := job.timing.time_limit) is not None:
            start["time_limit"] = limit
        if job.fails_fast:
            start["fail_fast"] = True
        if output := attempt.task.confirming(attempt):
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
        except (OSError, Error) as error:
            return attempt.fail(error)
        attempt.is_opened = True
        if attempt.job.context.may_clash:
            for warning in attempt.job.overridden(attempt.hold, attempt.copies[0].rank):
                self._warn_once(attempt.task, warning)
        self.logins.go(attempt, streams)

    def release(self, attempt: Attempt) -> None:
        self.logins.let_go(attempt)
        if attempt.is_opened and not attempt.is_unsure:
            attempt.task.ended(attempt)
        self.holds.release(attempt)

    def stop_copies(self, attempt: Attempt) -> None:
        if not attempt.is_stopping:
            attempt.is_stopping = True
            self.logins.send(attempt, frames.STOP)

    def find(self, attempt: Attempt) -> None:
        attempt.task.find(attempt)

    def conclude(self, attempt: Attempt) -> None:
        task, problem = attempt.task, attempt.problem
        if attempt.is_unsure:
            task.ended(attempt)
        if attempt.has_begun:
            task.note_ran(
                Place(attempt.id, one.rank, one.host, one.address) for one in attempt.copies
            )
        del self._attempts[task]
        self.logins.forget(attempt)
        self.holds.forget(attempt)
        if task.number is not None:
            task.was_in_line = self._was_in_line = self._was_in_line or task.was_in_line
        timeout, has_company = self._api.choosers.timeout, bool(self._attempts)
        verdict = verdict_on(attempt, monotonic(), timeout, has_company=has_company)
        for copy in () if task.given_hold else attempt.copies:
            if isinstance(copy.problem, StartError):
                self._warn_once(task, copy.problem)
        if verdict is Verdict.AFTER_A_PAUSE and task.is_patient and _is_not_mended_soon(problem):
            self._warn_once(task, f"{problem}; it will be tried again")
        if verdict is Verdict.DONE:
            self._finish(task, attempt)
        elif verdict is Verdict.AGAIN:
            self._queue(task)
        elif verdict is Verdict.LATER:
            self.logins.forget_refusals()
            self.holds.paused_until = monotonic() + _PAUSE_SECONDS
            self.loop.later(_LONG_PAUSE_SECONDS, partial(self._queue, task))
        elif task.number is None:
            self.loop.later(_PAUSE_SECONDS, partial(self._queue, task))
        else:
            self.holds.paused_until = monotonic() + _PAUSE_SECONDS
            self._queue(task)
        if isinstance(problem, UnavailableError) and not task.is_called_off:
            self._note_no_chooser(task, problem, verdict)

    def _note_no_chooser(self, failed: Task, problem: UnavailableError, verdict: Verdict) -> None:
        if verdict is not Verdict.DONE:
            self._warn_once(failed, f"{problem}; waiting for one")
        elif self.tasks and not (self._was_in_line or failed.job.is_detached):
            # Each of the rest would spend as long finding the same.
            for task in [one for one in self.backlog if "wait" not in one.request]:
                self.give_up(task, UnavailableError(*problem.args))

    # Warnings

    def _tick(self) -> None:
        if self.is_closed.is_set():
            return
        self.loop.later(1, self._tick)
        self.logins.tick()
        running = (one for one in self._attempts.values() if one.state is State.RUNNING)
        lost = {one for one in running if one.hold.is_lost and not one.task.given_hold}
        for attempt in lost - self._with_lost_holds:
            Call(self.loop, self._api.ending_of(attempt.id), partial(_warn_of_lost_hold, attempt))
        self._with_lost_holds = lost

    def _is_new(self, task: Task, message: object) -> bool:
        """The next thousand jobs of its plan may well give the same."""
        if is_new := (said := (task.origin, str(message))) not in self._said:
            if len(self._said) >= _MOST_REMEMBERED:
                self._said.clear()
            self._said.add(said)
        return is_new

    def _warn_once(self, task: Task, message: object, prefix: str = "") -> None:
        if self._is_new(task, message):
            task.warn(f"{prefix}{message}")

    def _warn_of(self, attempt: Attempt, text: str) -> None:
        self._warn_once(attempt.task, text, attempt.task.label)


def _is_not_mended_soon(problem: Exception | None) -> bool:
    return isinstance(problem, AuthError) or getattr(problem, "cause", "") == "no_store"


def _warn_of_lost_hold(attempt: Attempt, state: Any, error: Exception | None) -> None:
    # The hold also ends with the job, whose last output may still be on its way.
    if not error and state.get("status") is None:
        attempt.task.warn(f"the hold {attempt.hold.key} has ended; the job goes on")
