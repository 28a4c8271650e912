"""One try at one of a batch's jobs."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._jobs.batch.backlog import Task
from schedload._jobs.batch.job_log import StartEntry
from schedload._jobs.job import Job
from schedload._model.endings import Ending
from schedload._model.errors import Error

if TYPE_CHECKING:
    from schedload._model.messages import CopyStart


class Step(Enum):
    """How far an attempt has got. Any but the last may be skipped."""

    QUEUED = auto()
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
    # Each of these is known from some step on.
    hold: OwnedHold = field(init=False)
    host: str = ""
    output: str = ""
    copy: CopyStart | None = None
    # Set once the chooser may have a record of the job under its id.
    owned: OwnedJob | None = None
    # The reporter that is to follow it.
    reporter: tuple[str, int, str] | None = None
    start_entry: StartEntry | None = None
    ending: Ending | Error | None = None
    # The exception that ended the attempt early.
    problem: Exception | None = None
    is_to_be_retried: bool = False

    @property
    def request(self) -> dict[str, Any]:
        own = {"hold_key": self.key, "avoid": self.task.avoid}
        return self.task.request | own | self.job.labels

    def take(self, hold: OwnedHold) -> None:
        self.hold, self.host = hold, hold.slots[0]["host"]


# Has a function called soon in the dispatcher's thread. Any thread may use it.
Post = Callable[[Callable[[], None]], None]
# Called in the dispatcher's thread only.
OnStep = Callable[[Attempt, Step], None]
