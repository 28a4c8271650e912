"""One try at one of a batch's jobs."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from schedload._client import starting
from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.rounds import End
from schedload._jobs.batch.backlog import Task
from schedload._jobs.batch.job_log import StartEntry
from schedload._jobs.job import HoldLapsed, Job, StartError
from schedload._jobs.launch import result_of
from schedload._model.endings import UNSTARTED, Ending
from schedload._model.errors import Error, JobCancelled

if TYPE_CHECKING:
    from schedload._model.messages import CopyEnding, CopyStart, JobResult, Started


class Step(Enum):
    """How far an attempt has got. Any but the last may be skipped."""

    QUEUED = auto()
    # Its process is to be made before it has a hold; and that was in vain, which is its last step.
    AHEAD = auto()
    DROPPED = auto()
    GRANTED = auto()
    # Its host has answered, or could not be asked.
    PREPARED = auto()
    # The chooser has said whether it may start.
    CONFIRMED = auto()
    # Sent before the hold is released, so that --max-failures can stop the slot's next job.
    ENDED = auto()
    CLOSED = auto()


@dataclass(eq=False)
class Attempt:
    task: Task
    job: Job
    key: str = field(default_factory=lambda: "batch-" + os.urandom(6).hex())
    has_started: bool = False
    # Whether it is to leave the chooser's queue.
    is_called_off: bool = False
    # Each of these is known from some step on. Before its grant, `hold` is the one expected.
    hold: OwnedHold = field(init=False)
    host: str = ""
    copy: CopyStart | None = None
    # Set once the chooser may have a record of the job under its id.
    owned: OwnedJob | None = None
    # The reporter that is to follow it.
    reporter: tuple[str, int, str] | None = None
    ending: Ending | Error | None = None
    # The exception that ended the attempt early.
    problem: Exception | None = None
    # For a line of a job file.
    output: str = ""
    start_entry: StartEntry | None = None
    is_to_be_retried: bool = False

    @property
    def request(self) -> dict[str, Any]:
        own = {"hold_key": self.key, "avoid": self.task.avoid}
        return self.task.request | own | self.job.labels

    def take(self, hold: OwnedHold) -> None:
        self.hold, self.host = hold, hold.slots[0]["host"]

    def to_own(self) -> OwnedJob:
        assert self.copy
        # Closing the logins is what ends a batch's jobs.
        return OwnedJob(self.job.start([self.copy]), stop=lambda: None)

    def note_confirmation(self, started: Started) -> None:
        if started["state"] == "started":
            self.reporter = started["reporters"][0]
        else:
            self.problem = self.problem or HoldLapsed(f"the hold {self.hold.key} has ended")

    def end(self) -> End:
        ending, problem = self.ending, self.problem
        endings: dict[int, CopyEnding] = {}
        result: JobResult | None = None
        if isinstance(ending, Ending):
            endings[0] = ending.record()
        elif not self.has_started:
            endings[0] = {"reason": UNSTARTED}
        if ending and not (isinstance(ending, Ending) and ending.was_stopped):
            result = result_of(self.host, ending)
        elif isinstance(problem, StartError) and problem.is_hosts_fault:
            result = {"host": self.host, "outcome": "unstarted"}
        return End(self.hold, self.owned, endings, result)

    # The calls that a round would make together. They block.

    def wait(self, api: ChooserApi, on_queued: Callable[[], None]) -> None:
        def on_waiting(progress: object) -> None:
            if self.is_called_off:
                raise JobCancelled(f"job {self.job.id} was called off")
            on_queued()

        self.take(block(api.hold(self.request, on_waiting)))

    def confirm(self, api: ChooserApi) -> None:
        assert self.owned
        self.note_confirmation(block(starting.start_job(api, self.hold, self.owned)))

    def release(self, api: ChooserApi) -> None:
        hold, job, endings, result = self.end()
        if job:
            block(starting.end_job(api, hold, job, endings))
        block(api.release(hold, *(result["outcome"], result.get("elapsed")) if result else ()))


# Has a function called soon in the dispatcher's thread. Any thread may use it.
Post = Callable[[Callable[[], None]], None]
# Called in the dispatcher's thread only.
OnStep = Callable[[Attempt, Step], None]
