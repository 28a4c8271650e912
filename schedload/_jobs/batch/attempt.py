"""One try at one of a batch's jobs. It does all that blocks, in a thread, and decides nothing."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from queue import SimpleQueue

from schedload._client.api import ChooserApi
from schedload._jobs.batch.backlog import Task
from schedload._jobs.batch.job_log import StartEntry
from schedload._jobs.copies import Copies
from schedload._jobs.job import Job
from schedload._jobs.launch import result_of, warn
from schedload._jobs.ssh_transport import IdleConnections
from schedload._jobs.streams import Streams, writer
from schedload._model.endings import Ending
from schedload._model.errors import Error


class Step(Enum):
    """How far an attempt has got. Any but the last may be skipped."""

    QUEUED = auto()
    GRANTED = auto()
    # It now waits for `answer`.
    READY = auto()
    # Sent before the hold is released, so that --max-failures can stop the slot's next job.
    ENDED = auto()
    CLOSED = auto()


class Attempt:
    def __init__(
        self, task: Task, job: Job, output: Path, notify: Callable[[Attempt, Step], None]
    ) -> None:
        self.task = task
        self.output = output
        self.key = "batch-" + os.urandom(6).hex()
        self.copies: Copies | None = None
        # The exception that ended the attempt early.
        self.problem: Exception | None = None
        self.ending: Ending | Error | None = None
        self.start_entry: StartEntry | None = None
        self.is_to_be_retried = False
        self.job = job
        # Whether the chooser may have a record of the job under this id.
        self.has_used_id = False
        self._notify = notify
        self._answer: SimpleQueue[bool] = SimpleQueue()

    @property
    def host(self) -> str:
        assert self.copies
        return self.copies.processes[0].host

    def begin(self, api: ChooserApi, idle: IdleConnections) -> None:
        threading.Thread(target=self._run, args=(api, idle), daemon=True).start()

    def answer(self, *, go: bool) -> None:
        if go and self.copies:
            self.copies.go()
        self._answer.put(go)

    def _run(self, api: ChooserApi, idle: IdleConnections) -> None:
        request = self.task.request | {"hold_key": self.key, "avoid": self.task.avoid}
        request |= self.job.labels
        try:
            hold = api.hold(request, lambda progress: self._notify(self, Step.QUEUED))
            with Copies(api, self.job, hold, idle) as self.copies:
                self._notify(self, Step.GRANTED)
                self._run_job(self.copies)
        except Exception as error:
            self.problem = error
        finally:
            self._notify(self, Step.CLOSED)

    def _run_job(self, copies: Copies) -> None:
        for problem in copies.prepare().values():
            if problem.is_hosts_fault:
                copies.release({"host": self.host, "outcome": "unstarted"})
            raise problem
        self.has_used_id = True
        copies.confirm()
        paths = Path(f"{self.output}.out"), Path(f"{self.output}.err")
        with open(paths[0], "wb") as stdout, open(paths[1], "wb") as stderr:
            self._notify(self, Step.READY)
            if not self._answer.get():
                for path in paths:
                    path.unlink()
                return
            sinks = writer(stdout.fileno()), writer(stderr.fileno())
            (ending,) = copies.relay([Streams(None, *sinks, warn=self._warn)])
        self.ending = ending
        self._notify(self, Step.ENDED)
        if not (isinstance(ending, Ending) and ending.was_stopped):
            copies.release(result_of(self.host, ending))

    def _warn(self, text: str) -> None:
        warn(f"line {self.task.line.number}: {text}")
