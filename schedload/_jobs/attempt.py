"""One try at a job, as a table of states. It does no I/O and reads no clock.

Whether to try again, the place in line, and whom to blame are all decided here.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.requests import enclosing_job
from schedload._client.starting import End
from schedload._jobs.job import ConnectionLostError, HoldLapsed, Job, RunnerLeft, StartError
from schedload._model.command_lines import program_of_process
from schedload._model.endings import CANCELLED, INTERRUPTED, MEMORY, UNSTARTED, Ending
from schedload._model.errors import NoMatchError, RefusedError, UnavailableError
from schedload._model.units import FOREVER

if TYPE_CHECKING:
    from schedload._jobs.streams import Streams
    from schedload._model.messages import CopyEnding, CopyStart, JobResult, Started, Waiting

# If a job fails to start this often, the cause is probably not the hosts.
MAX_FAILED_STARTS = 10
_PROGRAM_LENGTH = 60


class State(Enum):
    """Each value names the method of `Actions` that is called on entering the state."""

    WAITING = ""
    PREPARING = "prepare"
    CONFIRMING = "confirm"
    RUNNING = "go"
    RELEASING = "release"
    OVER = "conclude"


class Event(Enum):
    GRANTED = auto()
    # It is to run after another job, under that one's hold and on its runner.
    FOLLOWS = auto()
    READY = auto()
    CONFIRMED = auto()
    FAILED = auto()
    ENDED = auto()
    RELEASED = auto()


TRANSITIONS = {
    (State.WAITING, Event.GRANTED): State.PREPARING,
    (State.WAITING, Event.FOLLOWS): State.CONFIRMING,
    (State.WAITING, Event.FAILED): State.OVER,
    (State.PREPARING, Event.READY): State.CONFIRMING,
    (State.PREPARING, Event.FAILED): State.RELEASING,
    (State.CONFIRMING, Event.CONFIRMED): State.RUNNING,
    (State.CONFIRMING, Event.FAILED): State.RELEASING,
    (State.RUNNING, Event.FAILED): State.RELEASING,
    (State.RUNNING, Event.ENDED): State.RELEASING,
    (State.RELEASING, Event.RELEASED): State.OVER,
}


class Verdict(Enum):
    DONE = auto()
    AGAIN = auto()
    AFTER_A_PAUSE = auto()


class Actions(Protocol):
    """Each begins some work, whose result comes back through a method of the attempt."""

    def prepare(self, attempt: Attempt) -> None: ...
    def confirm(self, attempt: Attempt) -> None: ...
    def go(self, attempt: Attempt) -> None: ...
    def release(self, attempt: Attempt) -> None: ...
    def conclude(self, attempt: Attempt) -> None: ...


def job_request(given: dict[str, Any], program: str) -> dict[str, Any]:
    """The keywords for every try at a job. Work that is detached must have a `parent` of None."""
    # Everybody can read the name, and by mistake `program` may be a whole command.
    if (first := program_of_process(program)) != program and not os.path.isfile(program):
        program = first
    defaults = {"allow_none": True, "program": os.path.basename(program)[:_PROGRAM_LENGTH] or None}
    return defaults | enclosing_job() | given | {"real": True, "job": os.urandom(8).hex()}


class Task:
    """A job through all its tries. Each front has a subclass, which says what becomes of it."""

    # Its place in a batch, or among submitted jobs. With None, it asks for room at once.
    number: int | None = None
    # What decides whether it fits, beside its request's amounts.
    kind: Hashable = None
    # Whether its `wait` has ended before its turn came.
    is_overdue = False
    retries = 0
    # A hold of the caller's, and the slot to run in.
    given_hold: tuple[OwnedHold, int] | None = None
    # What its warnings start with.
    label = ""

    def __init__(self, job: Job, request: dict[str, Any]) -> None:
        self.job, self.request = job, request
        # When it first asked for room, and when its `wait` ends.
        self.asked_at: float | None = None
        self.deadline: float | None = None
        # Whether a chooser has ever had it in line.
        self.was_in_line = False
        # Whether no further try may start.
        self.is_called_off = False
        # How many ids it has used up.
        self.starts = self.failures = 0
        # Hosts to avoid. One in `failed_on` is used again if no other is left.
        self.failed_on: list[str] = []
        self.unstarted_on: dict[str, StartError] = {}
        self.failed_starts = 0
        # A try that may still run: its id, its host, and its processes if they are known.
        self.earlier: dict[str, Any] | None = None

    @property
    def next_id(self) -> str:
        return f"{self.job.id}.{self.starts + 1}" if self.starts else self.job.id

    @property
    def avoid(self) -> list[str]:
        return [*self.request.get("avoid", ()), *self.failed_on, *self.unstarted_on]

    def waits(self, progress: Waiting | None) -> None:
        """The chooser has said what it waits for. None means that it has left the queue."""

    def output(self) -> bytes | None:
        """The file for the next try's stdout, if the chooser is to know it."""
        return None

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        """It is about to start. Return each copy's streams, or raise OSError."""
        raise NotImplementedError

    def started(self, attempt: Attempt) -> None:
        """A copy's command has started. This is called only for a job that `is_awaited`."""

    def ended(self, attempt: Attempt) -> None:
        """It was opened, and no longer runs. Its hold is about to be released."""

    def done(self, attempt: Attempt) -> None:
        """That was its last try: it ran, or has a `problem`, or was called off."""
        raise NotImplementedError

    def reported(self, results: list[JobResult]) -> list[JobResult]:
        """Those of a try's results that go into the track records now."""
        return results

    def is_still_needed(self) -> bool:
        """The `earlier` try has gone. Say whether another is to be made."""
        return True


class Copy:
    """The part of a try that runs in one slot."""

    __slots__ = ("rank", "host", "start", "pid", "problem", "ending", "goes_on")

    def __init__(self, rank: int, host: str) -> None:
        self.rank, self.host = rank, host
        # Its runner, once that is ready; and its command's PID.
        self.start: CopyStart | None = None
        self.pid = 0
        # Why it never began; or how it ended.
        self.problem: Exception | None = None
        self.ending: Ending | ConnectionLostError | None = None
        # Whether it is still running, and needs its submitter no more.
        self.goes_on = False


class Attempt:
    def __init__(self, task: Task, actions: Actions) -> None:
        self.task, self.job, self._actions = task, task.job, actions
        self.id = task.next_id
        self.state = State.WAITING
        self.hold: OwnedHold
        self.copies: list[Copy] = []
        # Set once the chooser may have a record of the job under this id.
        self.owned: OwnedJob | None = None
        # For each copy, the reporter that is to follow it.
        self.reporters: list[tuple[str, int, str] | None] = []
        # A file to which the runner writes the ending, in case the submitter has died.
        self.receipt: str | None = None
        self.is_opened = self.is_to_be_retried = False
        # Whether the hold is not its own to release: it is the caller's, or it is shared with
        # other jobs and the turn is another's.
        self.keeps_hold = bool(task.given_hold)
        self._problem: Exception | None = None

    def _move(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state, event]
        getattr(self._actions, self.state.value)(self)

    @property
    def problem(self) -> Exception | None:
        return self._problem or next((copy.problem for copy in self.copies if copy.problem), None)

    @property
    def error(self) -> Exception:
        """Why a job has no status: it never began, or its link was lost."""
        lost = (one.ending for one in self.copies if isinstance(one.ending, ConnectionLostError))
        error = next(lost, self.problem)
        assert error
        return error

    @property
    def has_begun(self) -> bool:
        return any(copy.ending or copy.goes_on for copy in self.copies)

    @property
    def seconds_to_succeed(self) -> float:
        """Its run time, or FOREVER if it did not succeed."""
        ending = self.copies[0].ending
        return ending.elapsed if isinstance(ending, Ending) and not ending.status else FOREVER

    @property
    def decisive(self) -> Copy:
        """The copy whose status is the job's: the first that did not succeed."""
        failed = (one for one in self.copies if getattr(one.ending, "status", None) != 0)
        return next(failed, self.copies[0])

    def request(self, now: float, *, joins_the_queue: bool) -> dict[str, Any]:
        """A job that is asked for again keeps its place in line, and what is left of its wait."""
        task, wait = self.task, self.task.request.get("wait", FOREVER)
        own = {"job_id": self.id, "command": self.job.command, "avoid": task.avoid}
        request: dict[str, Any] = task.request | own | {"time_limit": self.job.timing.time_limit}
        request["wait"] = wait if task.deadline is None else max(0, task.deadline - now)
        if task.asked_at is not None:
            request["waited"] = now - task.asked_at
        elif joins_the_queue:
            task.asked_at, task.deadline = now, now + request["wait"]
        return request

    # Events

    def _take(self, hold: OwnedHold) -> None:
        given = self.task.given_hold
        self.hold, self.task.was_in_line = hold, True
        ranks = [given[1]] if given else range(len(hold.slots))
        self.copies = [Copy(rank, hold.slots[rank]["host"]) for rank in ranks]

    def granted(self, hold: OwnedHold) -> None:
        self._take(hold)
        self._move(Event.GRANTED)

    def follow(self, leader: Attempt) -> None:
        self._take(leader.hold)
        self.copies[0].start, self.keeps_hold = leader.copies[0].start, True
        self._move(Event.FOLLOWS)

    def fail(self, problem: Exception) -> None:
        """It will not begin."""
        self._problem = problem
        self._move(Event.FAILED)

    def confirmed(self, started: Started) -> None:
        for copy in self.copies:
            if copy.host in started.get("hosts", ()):
                why = f"the reporter of {copy.host} cannot see its jobs, which --detach needs"
                copy.problem = StartError(why, is_hosts_fault=False)
        if started["state"] != "started" and not self.problem:
            has_ended = f"the hold {self.hold.key} has ended; take another"
            self._problem = HoldLapsed(started.get("why", has_ended))
        self.reporters = started.get("reporters", [])
        if limit := started.get("time_limit"):
            self.job = self.job._replace(timing=self.job.timing._replace(timeout=limit))
        self._move(Event.FAILED if self.problem else Event.CONFIRMED)

    def copy_changed(self) -> None:
        """Call this after setting a copy's `start`, `problem`, `ending` or `goes_on`."""
        copies = self.copies
        if self.state is State.PREPARING and all(one.start or one.problem for one in copies):
            self._move(Event.FAILED if self.problem else Event.READY)
        elif self.state is State.RUNNING and all(
            one.problem or one.ending or one.goes_on for one in copies
        ):
            self._count_a_failure()
            self._move(Event.ENDED)

    def released(self, *, is_heard: bool) -> None:
        """Its id is used up if it began, or if the chooser may think so."""
        if self.task.number is not None and (self.has_begun or (self.owned and not is_heard)):
            self.task.starts += 1
        self._move(Event.RELEASED)

    # Decisions

    def _count_a_failure(self) -> None:
        """A job that was cancelled is not tried again. One that was cut off in another way is."""
        task, copy = self.task, self.decisive
        ending = copy.ending
        if isinstance(ending, Ending):
            is_failure = bool(ending.status) and ending.reason != CANCELLED
            is_failure &= not (ending.reason == INTERRUPTED and task.is_called_off)
        else:
            is_failure = ending is not None
        if is_failure:
            task.failures += 1
            task.failed_on.append(copy.host)
            self.is_to_be_retried = task.failures <= task.retries and not task.is_called_off

    def results(self) -> list[JobResult]:
        """What it says of each host. A signal, a cancel, a leak or a shell's status does not."""
        endings = [copy.ending for copy in self.copies if isinstance(copy.ending, Ending)]
        is_cut_short = any(one.was_stopped or one.reason == MEMORY for one in endings)
        is_judged = not (self.job.is_interactive or is_cut_short)
        results: list[JobResult] = []
        for copy in self.copies:
            host, ending = copy.host, copy.ending
            if isinstance(copy.problem, StartError) and copy.problem.is_hosts_fault:
                results.append({"host": host, "outcome": "unstarted"})
            elif not is_judged:
                pass
            elif isinstance(ending, Ending):
                results.append({"host": host, "outcome": ending.outcome, "elapsed": ending.elapsed})
            elif ending and ending.is_hosts_fault and not self.task.is_called_off:
                results.append({"host": host, "outcome": "failed"})
        return results

    def end(self) -> End:
        """What the chooser is told. Of a copy that may still run, it is told nothing."""
        endings: dict[int, CopyEnding] = {}
        for copy in self.copies:
            if not (copy.ending or copy.goes_on):
                endings[copy.rank] = {"reason": UNSTARTED}
            elif isinstance(copy.ending, Ending) and not copy.goes_on:
                endings[copy.rank] = copy.ending.record()
        return End(
            self.hold, self.owned, endings, self.task.reported(self.results()), self.keeps_hold
        )

    def verdict(self, now: float, timeout: float, *, has_company: bool) -> Verdict:
        """What follows, once it is over. `timeout` is the client's, for a chooser that is away.

        `has_company` says whether other jobs of the submitter wait or run.
        """
        task, problem = self.task, self.problem
        if task.is_called_off or (self.has_begun and not self.is_to_be_retried):
            return Verdict.DONE
        if self.has_begun:
            self._note_if_it_may_run()
            task.asked_at = task.deadline = None
            return Verdict.AGAIN
        if isinstance(problem, RunnerLeft):
            return Verdict.AGAIN
        if task.given_hold:
            return Verdict.DONE
        if isinstance(problem, HoldLapsed):
            return Verdict.AGAIN
        if isinstance(problem, StartError):
            return self._try_elsewhere()
        if isinstance(problem, NoMatchError):
            return self._use_up_hosts()
        if isinstance(problem, UnavailableError):
            is_patient = "wait" in task.request or task.was_in_line
            until = task.deadline if is_patient else (task.asked_at or now) + timeout
            return Verdict.AFTER_A_PAUSE if until is None or now < until else Verdict.DONE
        # A bounded queue has room again once one of our own has left it, and a store may be mended.
        is_refused = isinstance(problem, RefusedError) and problem.cause in ("limit", "no_store")
        is_in_time = task.number is not None and now < (task.deadline or FOREVER)
        return Verdict.AFTER_A_PAUSE if is_refused and has_company and is_in_time else Verdict.DONE

    def _note_if_it_may_run(self) -> None:
        copy = self.decisive
        if isinstance(copy.ending, ConnectionLostError) and not copy.ending.has_gone:
            address = self.hold.slots[copy.rank].get("address")
            place = {"id": self.id, "host": copy.host, "address": address}
            self.task.earlier = place | dict(copy.start or {})

    def _try_elsewhere(self) -> Verdict:
        task = self.task
        task.failed_starts += 1
        for copy in self.copies:
            if isinstance(copy.problem, StartError):
                task.unstarted_on[copy.host] = copy.problem
        if task.failed_starts < MAX_FAILED_STARTS:
            return Verdict.AGAIN
        why = f"gave up after {task.failed_starts} tries; the job has not started"
        return self._give_up(RefusedError(why, cause="unstarted"))

    def _use_up_hosts(self) -> Verdict:
        """No host is left that it has not tried."""
        task = self.task
        if task.failed_on:
            del task.failed_on[0]
            return Verdict.AGAIN
        if not task.unstarted_on:
            return Verdict.DONE
        why = f"the job could not start on {', '.join(task.unstarted_on)}, and no other will do"
        return self._give_up(NoMatchError(why, cause="unstarted"))

    def _give_up(self, error: Exception) -> Verdict:
        error.__cause__ = next(reversed(self.task.unstarted_on.values()))
        self._problem = error
        return Verdict.DONE
