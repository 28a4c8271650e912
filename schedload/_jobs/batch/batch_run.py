"""Running a batch: which of its jobs are left, their order, and when it stops."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from schedload._jobs.backlog import Needs, needs_of
from schedload._jobs.batch.job_log import JobLog
from schedload._jobs.batch.line_task import LineTask
from schedload._jobs.batch.order import Order
from schedload._jobs.batch.tally import Tally
from schedload._jobs.dispatch import Dispatcher
from schedload._jobs.job import USE_SYNC, warn
from schedload._jobs.plans.plan import Plan
from schedload._jobs.plans.plan_run import PlanRun, awaited_in_words, request_frame
from schedload._jobs.plans.updates import Updates
from schedload._model.endings import CANCELLED, EXITED, INTERRUPTED
from schedload._model.errors import JobCancelled, RefusedError, UsageError
from schedload._model.units import FOREVER
from schedload._system.program import status_of

if TYPE_CHECKING:
    from schedload._model.messages import PlanEnding, PlanUpdate

# Of the lines that wait for others, this many are listed by themselves.
_MOST_LISTED = 1000


class _HeldLine:
    def __init__(self, batch: BatchRun, task: LineTask) -> None:
        self._batch, self._task, self.id = batch, task, task.job.id

    def update(self) -> PlanUpdate:
        task = self._task
        reason = "waiting for " + awaited_in_words(
            self._batch.order.unmet.get(task) or task.line.dependencies
        )
        frame = request_frame(task.request, task.job.command, self._batch.waited)
        return {"id": self.id, "reason": reason, "request": frame}

    def cancelled(self, by: str) -> None:
        self._batch.cancel_held(self._task, by)

    def promoted(self, name: str, turn: int) -> None:
        """Its batch hears of that."""


class BatchRun(PlanRun):
    def __init__(
        self,
        plan: Plan,
        tasks: Sequence[LineTask],
        log: JobLog,
        dispatcher: Dispatcher,
        updates: Updates,
    ) -> None:
        super().__init__(plan, dispatcher, updates)
        self.log, self._tasks = log, tasks
        self._failures_left: float = plan.options.get("max_failures", FOREVER)
        self.tally = Tally(len(tasks))
        self._numbers = [end((one.line.number for one in tasks), default=0) for end in (min, max)]
        self.warn: Callable[[object], None] = warn
        # Whether a chooser has had any of the jobs in line, and whether any has started.
        self.is_in_line = self.has_started_any = False
        self.is_stopping = False
        self.order: Order[LineTask] = Order()
        self._held: dict[LineTask, _HeldLine] = {}
        # The jobs that are not over; and those that are, whose dependants have yet to hear.
        self._left: dict[LineTask, None] = {}
        self._over: deque[LineTask] = deque()
        # The kinds of job that the user's own key or directory has not yet kept from every host.
        self._needs_that_may_start: set[Needs] = set()
        retries, retry_on = plan.options.get("retries", 0), plan.options.get("retry_on", ())
        for task in tasks:
            task.batch, task.retries, task.retry_on = self, retries, retry_on

    def update(self) -> PlanUpdate:
        update, tally = super().update(), self.tally
        update["request"]["batch_size"] = self._tasks[0].request["batch_size"] if self._tasks else 0
        update["numbers"] = self._numbers
        left = len(self._left) if self.has_begun else tally.total
        update["progress"] = {
            "jobs": tally.total,
            "ok": tally.ok,
            "failed": tally.failed,
            "running": tally.running,
            "waiting": max(0, left - tally.running),
        }
        return update

    def summary(self, to_go_on: str) -> Iterator[str]:
        return self.tally.summary(self.log, "index" if self.plan.words else "line", to_go_on)

    def _begin(self) -> None:
        self.has_begun = True
        self._left = dict.fromkeys(self._tasks)
        for task in self._tasks if self.plan.context.sync else ():
            task.note_ran(self.log.places(task.line))
        needed = {task: None for task in self._tasks if task.has_work_left()}
        self._count_those_left()
        for task in needed:
            if task.line.dependencies and not (task.recalled or task.starts):
                self.order.hold_back(task, task.line.dependencies)
        for task in needed:
            if task not in self.order.unmet:
                self._add(task)
        over = [task for task in self._tasks if task not in needed]
        for task in over:
            if task.ran:
                self.dispatcher.fetch_only(task, partial(self._done, task))
        self._done(*(task for task in over if not task.ran))
        for task in list(self.order.unmet)[:_MOST_LISTED]:
            self._held[task] = _HeldLine(self, task)
            self.updates.add(self._held[task])

    def _count_those_left(self) -> None:
        """The size of a resumed batch leaves out the jobs that had succeeded."""
        if self.tally.skipped:
            size = self.tally.total - self.tally.skipped + self.tally.failed
            for task in self._tasks:
                task.request["batch_size"] = size

    def _add(self, task: LineTask) -> None:
        if self.is_stopping and not task.recalled:
            return self._done(task)
        if not self.has_started_any:
            self._needs_that_may_start.add(needs_of(task.request))
        self.dispatcher.add(task, partial(self._done, task))
        task.is_called_off |= self.is_stopping

    def _done(self, *tasks: LineTask) -> None:
        """A chain of dependants may be long, so this loops and does not recurse."""
        is_looping = bool(self._over)
        self._over += tasks
        if is_looping:
            return
        while self._over:
            task = self._over[0]
            del self._left[task]
            for one in self.order.dependants_of(task.line.name):
                if one in self._held:
                    self.updates.changed(self._held[one])
            for one, may_start in self.order.ended(task.line.name, is_ok=task.is_ok):
                if may_start or self.is_stopping:
                    self._unlist(one, {"id": one.job.id, "batch": self.id})
                    self._add(one)
                else:
                    self._cancel(
                        one, f"it was to start after {task.line.name}, which did not succeed"
                    )
            self._over.popleft()
        self.updates.changed(self)
        if not self._left and not self.ending:
            self._conclude()

    def _unlist(self, task: LineTask, ending: PlanEnding) -> None:
        if self._held.pop(task, None) or "reason" in ending:
            self.updates.end(ending)

    def _cancel(self, task: LineTask, why: str) -> None:
        self.warn(f"{task.label}it is cancelled, since {why}")
        task.never_starts()
        ending: PlanEnding = {"id": task.job.id, "batch": self.id, "command": task.job.command}
        self._unlist(task, ending | {"reason": CANCELLED, "message": why})
        self._done(task)

    def cancel_held(self, task: LineTask, by: str) -> None:
        if self.order.unmet.pop(task, None):
            self._cancel(task, f"{by} asked for that")

    def _conclude(self) -> None:
        status = status_of(self.error) if self.error else int(self.tally.ok < self.tally.total)
        ending: PlanEnding = {"id": self.id, "reason": EXITED, "status": status}
        self._finish(ending | ({"message": str(self.error)} if self.error else {}), status)

    def promoted(self, name: str, turn: int) -> None:
        for task in self._tasks:
            if name in (self.id, task.job.id):
                self.dispatcher.promote(task, turn)

    def _call_off(self, error: Exception | None) -> None:
        if isinstance(error, JobCancelled):
            if not self.is_stopping:
                self.warn(error)
        elif getattr(error, "cause", "") != INTERRUPTED:
            self.error = self.error or error
        if not self.is_stopping:
            self.is_stopping = True
            for task in list(self._left):
                self.dispatcher.call_off(task)

    # What its tasks call

    def guarded(self, write: Callable[..., None], *arguments: object) -> bool:
        """Say whether the log was written. If it cannot be, the batch stops."""
        try:
            write(*arguments)
        except OSError as error:
            self.stop(error)
            return False
        return True

    def note_running(self, change: int) -> None:
        self.tally.running += change
        self.is_in_line = self.has_started_any = True
        self.updates.changed(self)

    def note_unfetched(self) -> None:
        self.error = self.error or RefusedError("some results were not fetched")

    def note_success(self, task: LineTask) -> None:
        task.is_ok = True
        self.tally.ok += 1

    def note_failure(self, task: LineTask) -> None:
        line, ends = task.line, self.log.earlier_ends(task.line)
        last = next((end for end in reversed(ends) if end.outcome != INTERRUPTED), None)
        task.has_failed = True
        self.tally.failures.append(
            {
                "line": line.number,
                "name": line.name,
                "command": line.command,
                "host": last.host if last else None,
                "output": self.log.output_path(last.output) if last else None,
                "status": last.status if last else None,
            }
        )

    def give_up(self, task: LineTask, why: str | None) -> None:
        """With no `why`, that has been said already."""
        if why:
            self.warn(task.label + why)
        self.note_failure(task)
        self._failures_left -= 1
        if self._failures_left <= 0 and not self.is_stopping:
            self.warn("that is --max-failures, so no more jobs will start")
            self._call_off(None)

    def give_up_starting(self, task: LineTask) -> None:
        """If the cause is the user's own key or directory, every other job would meet it too."""
        tried, errors = ", ".join(task.unstarted_on), task.unstarted_on.values()
        if not any(error.is_hosts_fault for error in errors):
            self._needs_that_may_start.discard(needs_of(task.request))
        if self.has_started_any or self._needs_that_may_start:
            self.give_up(task, f"it could not start on {tried}")
            return
        is_usage = all(error.cause == "no_directory" for error in errors)
        why = f": {next(iter(errors))}" if self.plan.spool else ""
        why += f". {USE_SYNC}" if is_usage else ""
        self.stop((UsageError if is_usage else RefusedError)(f"no job could start on {tried}{why}"))
