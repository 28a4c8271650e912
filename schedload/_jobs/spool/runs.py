"""A plan in the spool, from its entry's events to its hook."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from schedload._jobs.attempt import Place
from schedload._jobs.batch.batch_run import BatchRun
from schedload._jobs.batch.job_log import MESSAGES, JobLog, marker_of
from schedload._jobs.dispatch import Dispatcher
from schedload._jobs.job import warn
from schedload._jobs.plans.hook import run_hook
from schedload._jobs.plans.plan import Plan
from schedload._jobs.plans.plan_run import JobRun, PlanRun, outcome
from schedload._jobs.plans.updates import Updates
from schedload._jobs.spool.entry import Journal
from schedload._jobs.spool.folder import Folder
from schedload._jobs.spool.tasks import SpooledJob, SpooledLine
from schedload._jobs.wrapper.job_io import log_sum
from schedload._model.endings import CANCELLED
from schedload._model.errors import (
    Error,
    JobCancelled,
    RefusedError,
    error_frame,
    reason_of,
    recast,
)
from schedload._model.text import printable_lines

if TYPE_CHECKING:
    from schedload._model.messages import EndedLog, Log, PlanEnding, PlanUpdate

# For this long its submitter is waiting, and can be told that it cannot start.
_ANSWER_SECONDS = 20
_PUT_OFF_SECONDS = 3


class _PutOff(PlanRun):
    """It lets a plan that cannot be taken up now be listed, and be cancelled."""

    def __init__(self, plan: Plan, dispatcher: Dispatcher, updates: Updates, reason: str) -> None:
        super().__init__(plan, dispatcher, updates)
        self.unmet, self._reason = {}, reason

    def update(self) -> PlanUpdate:
        return super().update() | {"reason": self._reason}

    def promoted(self, name: str, turn: int) -> None:
        pass


class _DetachedJob(JobRun):
    task: SpooledJob

    def update(self) -> PlanUpdate:
        update = super().update() | {"fetches": self.task.job.has_results_to_fetch}
        return update | {"reason": self.task.trouble} if self.task.trouble else update


class _DetachedBatch(BatchRun):
    """Its messages go to a file in its directory."""

    def open_messages(self) -> None:
        self._path, self.warn = self.log.absolute_path(MESSAGES), self._write_message
        self._unwritten: OSError | None = None
        with open(self._path, "ab") as file:
            status = os.fstat(file.fileno())
        path, offset = os.fsencode(self._path), self.plan.options.get("log_offset", 0)
        self._place: Log = {"path": path, "inode": str(status.st_ino), "offset": offset}

    def _write_message(self, message: object) -> None:
        try:
            with open(self._path, "a", errors="surrogateescape") as file:
                file.write(f"rschedule: {printable_lines(str(message))}\n")
        except OSError as error:
            self._unwritten = error

    def update(self) -> PlanUpdate:
        return super().update() | {"log": self._place}

    def _finish(self, ending: PlanEnding, status: int) -> None:
        for line in self.summary(f"`rschedule rerun {self.id}`") if self.has_begun else ():
            self.warn(line)
        if self.error:
            self.warn(self.error)
        if self._unwritten and not self.error:
            ending["message"] = f"cannot write {self._path}: {reason_of(self._unwritten)}"
        ending["log"] = self._place
        with suppress(OSError):  # By these, `logs` tells the file from a later one of its name.
            end = os.path.getsize(self._path)
            if (checksum := log_sum(self._place["path"], self._place["offset"], end)) >= 0:
                ended: EndedLog = {**self._place, "end": end, "sum": checksum}
                ending["log"] = ended
        with suppress(OSError):
            self.log.close()
        super()._finish(ending, status)


class Entry:
    """`gone` is called once it has left the spool's `waiting` folder."""

    __slots__ = (
        "plan", "_journal", "_folder", "_updates", "_gone", "run", "_tasks", "is_answered",
    )  # fmt: skip

    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        folder: Folder,
        updates: Updates,
        gone: Callable[[Entry], object],
    ) -> None:
        self.plan, self._journal, self._folder = plan, journal, folder
        self._updates, self._gone = updates, gone
        self.run: PlanRun | None = None
        self._tasks: list[Any] = []
        # Whether its submitter has been told that it is in hand.
        self.is_answered = time.time() > plan.submitted + _ANSWER_SECONDS

    @property
    def name(self) -> str:
        return os.path.basename(self._journal.path)

    def start(self, events: list[dict[str, Any]], dispatcher: Dispatcher) -> None:
        kinds = {event["event"]: event for event in events}
        self.is_answered |= "placed" in kinds
        if "refused" in kinds:
            return self._updates.end({"id": self.plan.id}, self._leave)
        if over := kinds.get("over"):
            return self._tell_chooser(over["ending"], over["status"])
        try:
            run = self.run = self._make_run(dispatcher)
        except (Error, OSError) as error:
            return self._put_off(error, events, dispatcher)
        last = {event["line"]: event for event in events if event["event"] in ("start", "end")}
        origin = self.plan.submitted, self.plan.id
        for task in self._tasks:
            task.origin, task.is_patient = origin, self.is_answered
            task.keep_in(
                self._journal, self._updates, last.get(task.number if self.plan.is_batch else None)
            )
        for event in events:
            if event["event"] == "met":
                run.unmet.pop(event["id"], None)
            elif event["event"] == "start" and not self.plan.is_batch:
                self._tasks[0].note_ran(
                    Place(event["id"], one["start"]["rank"], one["host"], one["address"])
                    for one in event["copies"]
                )
        run.watcher = self
        run.start()

    def _put_off(
        self, error: Exception, events: list[dict[str, Any]], dispatcher: Dispatcher
    ) -> None:
        """Its directory may be on a file system that has yet to be mounted."""

        def try_again() -> None:
            if self.run:
                self.start(events, dispatcher)

        if not self.is_answered:
            return self._refuse(error)
        self.run = _PutOff(self.plan, dispatcher, self._updates, str(error))
        self.run.watcher = self
        self._updates.add(self.run)
        self._updates.loop.later(_PUT_OFF_SECONDS, try_again)

    def _make_run(self, dispatcher: Dispatcher) -> PlanRun:
        plan = self.plan
        if not plan.is_batch:
            self._tasks = [SpooledJob(*plan.job())]
            return _DetachedJob(plan, self._tasks[0], dispatcher, self._updates)
        self._tasks = [SpooledLine(*one) for one in plan.line_jobs()]
        with closing(JobLog(Path(plan.options["output_dir"]), resume=True)) as log:
            run = _DetachedBatch(plan, self._tasks, log, dispatcher, self._updates)
        run.open_messages()
        return run

    def keep_answering(self) -> None:
        """Tell its submitter once it has started, is in line, or must wait for other jobs."""
        run = self.run
        is_late = time.time() > self.plan.submitted + _ANSWER_SECONDS
        if not is_late:
            if not run or self.plan.id in self._updates.unknown:
                return
            has_news = run.is_in_line if isinstance(run, BatchRun) else self._tasks[0].has_news
            if not has_news and any(map(run.has_task, run.dispatcher.trying)):
                return
        self._answer()

    def _answer(self) -> None:
        if not self.is_answered:
            self.is_answered = True
            self._journal.add({"event": "placed"})
            for task in self._tasks:
                task.is_patient = True

    # What its run calls

    def met(self, name: str) -> None:
        self._journal.add({"event": "met", "id": name})

    def over(self, run: PlanRun) -> None:
        assert run.ending
        has_started = any(task.tries for task in self._tasks) if run.error else True
        self._end(run.ending, run.status, None if has_started else run.error)

    def _end(self, ending: PlanEnding, status: int, unstarted: Exception | None) -> None:
        if unstarted and not (self.is_answered or isinstance(unstarted, JobCancelled)):
            return self._refuse(unstarted)
        over = {"event": "over", "status": status, "ending": ending}
        with suppress(OSError):  # The chooser has the other endings, should this be lost.
            if self._journal.add(over) and status and ending.get("reason") not in (None, CANCELLED):
                self._journal.sync(self._journal.size)
        self._tell_chooser(ending, status)

    def _refuse(self, error: Exception) -> None:
        """No id has been printed, so it leaves no trace."""
        self.is_answered = True
        known = error if isinstance(error, Error) else RefusedError(str(error))
        if error.__cause__:
            known = recast(known, type(known), f"{error.__cause__}\n{known.args[0]}")
        self._journal.add({"event": "refused", "error": error_frame(known)})
        self._updates.end({"id": self.plan.id}, self._leave)

    def _tell_chooser(self, ending: PlanEnding, status: int) -> None:
        def heard() -> None:
            self._answer()
            if "on_end" in self.plan.options:
                self._updates.loop.in_thread(lambda: self._run_hook(status), self._hooked)
            else:
                self._leave()

        self.run = None
        self._updates.end(ending, heard)
        self._updates.tell(self.plan.id, outcome(ending, status))

    def _run_hook(self, status: int) -> None:
        """Its output goes beside the plan's own, or else into the spool's log."""
        plan, name = self.plan, self.plan.id + ".hook"
        for log in plan.log, self._folder.log:
            with suppress(RefusedError, OSError):
                receipt = self._folder.find_ended(name) or self._folder.ended_path(name)
                return run_hook(plan, status, log, os.fsencode(receipt))
        run_hook(plan, status)  # The disk is full, so nothing can note that it has run.

    def _hooked(self, _: object, error: Exception | None) -> None:
        if error:
            warn(f"{self.plan.id}: {error}")
        self._leave()

    def _leave(self) -> None:
        if self.plan.is_batch:
            with suppress(OSError):
                os.unlink(marker_of(self.plan.options["output_dir"], self.plan.id))
        self._folder.retire(self.name)
        self._gone(self)
