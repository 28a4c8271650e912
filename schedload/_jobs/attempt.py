"""One try at a job, which follows the table in `states.py`. It does no I/O and reads no clock.

The place in line and whom to blame are decided here, and in `verdicts.py` whether to try again.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.starting import End
from schedload._jobs.job import ConnectionLostError, HoldLapsed, Job, StartError, warn
from schedload._jobs.states import TRANSITIONS, Event, State
from schedload._model.endings import (
    CANCELLED,
    INTERRUPTED,
    MEMORY,
    UNSTARTED,
    Ending,
    first_failure,
)
from schedload._model.job_ids import try_id
from schedload._model.units import FOREVER

if TYPE_CHECKING:
    from schedload._jobs.streams import Streams
    from schedload._model.messages import CopyEnding, CopyStart, JobResult, Started, Waiting


class Actions(Protocol):
    """Each begins some work, whose result comes back through a method of the attempt."""

    def prepare(self, attempt: Attempt) -> None: ...
    def confirm(self, attempt: Attempt) -> None: ...
    def go(self, attempt: Attempt) -> None: ...
    def release(self, attempt: Attempt) -> None: ...
    def find(self, attempt: Attempt) -> None: ...
    def stop_copies(self, attempt: Attempt) -> None: ...
    def conclude(self, attempt: Attempt) -> None: ...


class Place(NamedTuple):
    """Where one copy of a try has run."""

    id: str
    rank: int
    host: str
    address: str | None


class Task:
    """A job through all its tries. Each front has a subclass, which says what becomes of it."""

    # Its place in a batch, or among submitted jobs. With None, it asks for room at once.
    number: int | None = None
    # What decides whether it fits, beside its request's amounts.
    kind: Hashable = None
    # Whether its `wait` has ended before its turn came.
    is_overdue = False
    # When the plan that it belongs to was submitted, and its id. Earlier ones go first.
    origin: tuple[float, str] = 0, ""
    # Whether it can be picked for in a round, which takes only plain requests for one slot.
    suits_rounds = True
    # Below 0 once it is promoted.
    turn = 0
    retries = 0
    # If there are any, a job that ends by itself is tried again only after these statuses.
    retry_on: Collection[int] = ()
    # Whether it waits out a failed login or a refused token, since nobody is there to see it fail.
    is_patient = False
    # A try that an earlier process began: its id and its copies' hosts and runners.
    recalled: dict[str, Any] | None = None
    # Its last try, once it is done.
    last: Attempt | None = None
    # A hold of the caller's, and the slot to run in.
    given_hold: tuple[OwnedHold, int] | None = None
    # What its warnings start with.
    label = ""
    # With `--sync`: where its tries have run, oldest first; and why its results are not all here.
    ran: Sequence[Place] = ()
    fetch_error: Exception | None = None

    def __init__(self, job: Job, request: dict[str, Any]) -> None:
        self.job, self.request = job, request
        # When it first asked for room, and when its `wait` ends.
        self.asked_at: float | None = None
        self.deadline: float | None = None
        # Whether a chooser has ever had it in line.
        self.was_in_line = False
        # Whether no further try may start.
        self.is_called_off = False
        # How many ids it has used up, how many tries have begun, and how many of those failed.
        self.starts = self.tries = self.failures = 0
        # Hosts to avoid. One in `failed_on` is used again if no other is left.
        self.failed_on: list[str] = []
        self.unstarted_on: dict[str, StartError] = {}
        self.failed_starts = 0
        # A try that may still run: its id, its host, and its processes if they are known.
        self.earlier: dict[str, Any] | None = None

    @property
    def next_id(self) -> str:
        return try_id(self.job.id, self.starts + 1)

    @property
    def avoid(self) -> list[str]:
        return [*self.request.get("avoid", ()), *self.failed_on, *self.unstarted_on]

    def waits(self, progress: Waiting | None) -> None:
        """The chooser has said what it waits for. None means that it has left the queue."""

    def warn(self, message: object) -> None:
        warn(message)

    def confirming(self, attempt: Attempt) -> bytes | None:
        """Its runners are known. Return the file for its stdout, if the chooser is to know it."""
        return None

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        """It is about to start. Return each copy's streams, or raise OSError or Error."""
        raise NotImplementedError

    def started(self, attempt: Attempt) -> None:
        """A copy's command has started. This is called only for a job that `is_awaited`."""

    def find(self, attempt: Attempt) -> None:
        """A detached try is out of sight. Set its copies' results, and then call its `found`."""
        raise NotImplementedError

    def ended(self, attempt: Attempt) -> None:
        """It was opened, and no longer runs. Its hold has been released, or soon is."""

    def note_ran(self, places: Iterable[Place]) -> None:
        if self.job.has_results_to_fetch:
            self.ran = [*dict.fromkeys([*self.ran, *places])]

    def fetched(self, notes: list[str]) -> None:
        """A fetch of its results has ended, before `done`."""
        for note in notes:
            self.warn(self.label + note)

    def done(self, attempt: Attempt) -> None:
        """That was its last try: it ran, or has a `problem`, or was called off."""

    def reported(self, results: list[JobResult]) -> list[JobResult]:
        """Those of a try's results that go into the track records now."""
        return results

    def is_still_needed(self) -> bool:
        """The `earlier` try has gone. Say whether another is to be made."""
        return True


class Copy:
    """The part of a try that runs in one slot."""

    __slots__ = ("rank", "host", "address", "start", "pid", "problem", "ending", "goes_on")

    def __init__(self, rank: int, host: str, address: str | None) -> None:
        self.rank, self.host, self.address = rank, host, address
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
        self.receipt = self.id if self.job.is_detached else None
        # For a detached batch's job: a file that marks its folder, and how its files' paths begin.
        self.outputs: tuple[bytes, bytes] | None = None
        self.is_opened = self.is_to_be_retried = self.is_stopping = False
        # Whether it is detached and out of sight, or was.
        self.is_unsure = False
        # Whether the hold is not its own to release: it is the caller's, or it is shared with
        # other jobs and the turn is another's.
        self.keeps_hold = bool(task.given_hold)
        self.own_problem: Exception | None = None

    def _move(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state, event]
        getattr(self._actions, self.state.value)(self)

    @property
    def problem(self) -> Exception | None:
        return self.own_problem or next(
            (copy.problem for copy in self.copies if copy.problem), None
        )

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
        if self.job.fails_fast and (culprit := self.culprit):
            return culprit
        failed = (one for one in self.copies if getattr(one.ending, "status", None) != 0)
        return next(failed, self.copies[0])

    @property
    def culprit(self) -> Copy | None:
        """The first copy to fail by itself, to be lost, or not to start."""
        copies = self.copies
        ended = [one.ending.record() if isinstance(one.ending, Ending) else None for one in copies]
        if (at := first_failure(ended)) is not None:
            return copies[at]
        # A detached copy outlives its link.
        lost = () if self.job.is_detached else (ConnectionLostError,)
        return next((one for one in copies if one.problem or isinstance(one.ending, lost)), None)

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
        self.copies = [
            Copy(rank, hold.slots[rank]["host"], hold.slots[rank].get("address")) for rank in ranks
        ]

    def granted(self, hold: OwnedHold) -> None:
        self._take(hold)
        self._move(Event.GRANTED)

    def follow(self, leader: Attempt) -> None:
        self._take(leader.hold)
        self.copies[0].start, self.keeps_hold = leader.copies[0].start, True
        self._move(Event.FOLLOWS)

    def recall(self, recalled: dict[str, Any]) -> None:
        self.id, self.receipt, self.is_opened, self.is_unsure = recalled["id"], None, True, True
        for one in recalled["copies"]:
            self.copies.append(copy := Copy(one["start"]["rank"], one["host"], one["address"]))
            copy.start = one["start"]
        self._move(Event.UNHEARD)

    def found(self) -> None:
        self._count_the_try()
        self._move(Event.FOUND)

    def fail(self, problem: Exception) -> None:
        """It will not begin."""
        self.own_problem = problem
        self._move(Event.FAILED)

    def confirmed(self, started: Started) -> None:
        for copy in self.copies:
            if copy.host in started.get("hosts", ()):
                why = f"the reporter of {copy.host} cannot see its jobs, which --detach needs"
                copy.problem = StartError(why, is_hosts_fault=False)
        if started["state"] != "started" and not self.problem:
            has_ended = f"the hold {self.hold.key} has ended; take another"
            self.own_problem = HoldLapsed(started.get("why", has_ended))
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
            lost = (isinstance(one.ending, ConnectionLostError) for one in copies)
            self.is_unsure = self.job.is_detached and any(lost)
            if not self.is_unsure:
                self._count_the_try()
            self._move(Event.ENDED)
        elif self.state is State.RUNNING and self.job.fails_fast and self.culprit:
            self._actions.stop_copies(self)

    def released(self, *, is_heard: bool) -> None:
        """Its id is used up if it began, or if the chooser may think so."""
        may_be_known = self.owned and not is_heard
        if self.has_begun or (
            may_be_known and (self.task.number is not None or self.job.is_detached)
        ):
            self.task.starts += 1
        self._move(Event.UNHEARD if self.is_unsure else Event.RELEASED)

    # Decisions

    def _count_the_try(self) -> None:
        """A job that was cancelled is not tried again. One that was cut off in another way is."""
        task, copy = self.task, self.decisive
        ending = copy.ending
        task.tries += self.has_begun
        if isinstance(ending, Ending):
            if task.retry_on and ending.status not in task.retry_on and not ending.was_stopped:
                task.retries = 0
            is_failure = bool(ending.status) and ending.reason != CANCELLED
            is_failure &= not (ending.reason == INTERRUPTED and task.is_called_off)
        else:
            is_failure = self.has_begun
        if is_failure:
            task.failures += 1
            task.failed_on.append(copy.host)
            self.is_to_be_retried = task.failures <= task.retries and not task.is_called_off

    def results(self) -> list[JobResult]:
        """What it says of each host. A signal, a cancel, a leak or a shell's status does not."""
        endings = [copy.ending for copy in self.copies if isinstance(copy.ending, Ending)]
        is_cut_short = self.is_unsure or any(
            one.was_stopped or one.reason == MEMORY for one in endings
        )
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
