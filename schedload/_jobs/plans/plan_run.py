"""Carrying a plan out: waiting for what it depends on, running it, and saying how it ended."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from schedload._client import requests
from schedload._client.loop import Call
from schedload._jobs import following
from schedload._jobs.attempt import Task
from schedload._jobs.dispatch import Dispatcher
from schedload._jobs.plans.plan import Plan
from schedload._jobs.plans.updates import Updates
from schedload._model.endings import CANCELLED, LOST, UNSTARTED, Ending
from schedload._model.errors import RUN_FAILED, Error, JobCancelled, RefusedError
from schedload._model.job_ids import try_number
from schedload._model.text import MAX_TEXT, some_of

if TYPE_CHECKING:
    from schedload._jobs.attempt import Attempt
    from schedload._model.messages import JobState, PlanEnding, PlanUpdate

# A job whose attached command is stopped or dead is asked about this often, a second or two apart.
_MOST_AWAYS = 300
_NAMED = 3
# The chooser has this long to have a cancelled plan's jobs ended by their reporters.
_STOP_SECONDS = 10


def awaited_in_words(dependencies: dict[str, bool]) -> str:
    how = "succeed" if any(dependencies.values()) else "end"
    return f"{some_of(list(dependencies), _NAMED)} to {how}"


def request_frame(request: dict[str, Any], command: str, waited: float) -> dict[str, Any]:
    """For the chooser to list what it asks for."""
    part, options = requests.split(request | {"command": command, "waited": max(0, waited)})
    return {"parts": [requests.put_hosts(part)], **options}


def _is_final(state: JobState) -> bool:
    return state["state"] in ("ended", "unknown") and not state.get("unasked")


def _why_not(state: JobState) -> str:
    """Of a dependency that has not succeeded."""
    if state["state"] != "ended":
        return "is not known" if state["state"] == "unknown" else "has lost its rschedule"
    if state["reason"] == CANCELLED or state["cancelled_by"]:
        return "was cancelled"
    return f"failed with status {state['status']}" if state["status"] else "did not finish"


class Watcher(Protocol):
    def met(self, name: str) -> None: ...
    def over(self, run: PlanRun) -> None: ...


class PlanRun:
    """Call `start`. A subclass runs the jobs, and then calls `_finish`."""

    def __init__(self, plan: Plan, dispatcher: Dispatcher, updates: Updates) -> None:
        self.plan, self.dispatcher, self.updates = plan, dispatcher, updates
        self.unmet = plan.dependencies
        self._aways = 0
        self.has_begun = self._is_cancelled = False
        # Known once it is over: what the chooser is told, the exit status, and what went wrong.
        self.ending: PlanEnding | None = None
        self.status = RUN_FAILED
        self.error: Exception | None = None
        self.watcher: Watcher | None = None

    @property
    def id(self) -> str:
        return self.plan.id

    @property
    def waited(self) -> float:
        return time.time() - self.plan.submitted

    def start(self) -> None:
        self.updates.add(self)
        for name in self.unmet:
            self._await(name)
        if not self.unmet:
            self._begin()

    def _await(self, name: str) -> None:
        if not self.ending:
            self.updates.await_end(name, self._hear)

    def _hear(self, name: str, state: JobState) -> None:
        def heard_of_all(found: JobState, error: Exception | None) -> None:
            unsure: JobState = {"state": "waiting", "logs": []}
            self._hear(name, unsure if error else {"unasked": [], **found})

        if self.ending:
            return
        self._aways += state["state"] == "away"
        is_in_doubt = state["state"] == "unknown" or state.get("reason") == LOST
        if is_in_doubt and "unasked" not in state:  # Another chooser may know more.
            Call(self.updates.loop, following.state_of(self.updates.api, name), heard_of_all)
        elif _is_final(state) or (state["state"] == "away" and self._aways > _MOST_AWAYS):
            self._settle(name, state)
        else:
            self.updates.loop.later(1, partial(self._await, name))

    def _settle(self, name: str, state: JobState) -> None:
        if self.unmet[name] and state.get("status") != 0:
            why = f"it was to start after {name}, which {_why_not(state)}"
            self.error = JobCancelled(f"{self.id} was cancelled: {why}")
            return self._finish({"id": self.id, "reason": CANCELLED, "message": why}, RUN_FAILED)
        del self.unmet[name]
        if self.watcher:
            self.watcher.met(name)
        self.updates.changed(self)
        if not self.unmet:
            self._begin()

    def update(self) -> PlanUpdate:
        plan = self.plan
        return {
            "id": self.id,
            "reason": f"waiting for {awaited_in_words(self.unmet)}"
            if self.unmet
            else "waiting behind its user's other jobs",
            "request": request_frame(plan.shared_request(), plan.command, self.waited),
        }

    def cancelled(self, by: str) -> None:
        if not self._is_cancelled:
            self._is_cancelled = True
            self.stop(JobCancelled(f"{self.id} was cancelled by {by}"), CANCELLED)
            self.updates.loop.later(_STOP_SECONDS, self._stop_jobs)

    def _stop_jobs(self) -> None:
        """A standby may have taken the cancel before it knew of them."""
        for task in filter(self.has_task, list(self.dispatcher.trying)):
            self.dispatcher.stop(task)

    def has_task(self, task: Task) -> bool:
        return task.job.id.partition(".")[0] == self.id

    def stop(self, error: Exception, reason: str = UNSTARTED) -> None:
        """Start nothing more. `reason` is for the history, if nothing has started."""
        if self.has_begun and not self.ending:
            self._call_off(error)
        elif not self.ending:
            self.error = error
            self._finish({"id": self.id, "reason": reason, "message": str(error)}, RUN_FAILED)

    def _finish(self, ending: PlanEnding, status: int) -> None:
        for name in self.unmet:
            self.updates.stop_awaiting(name, self._hear)
        if "message" in ending:
            ending["message"] = ending["message"][:MAX_TEXT]
        self.ending, self.status = ending, status
        if self.watcher:
            self.watcher.over(self)

    # What a subclass has

    def _begin(self) -> None:
        raise NotImplementedError

    def _call_off(self, error: Exception) -> None:
        raise NotImplementedError

    def promoted(self, name: str, turn: int) -> None:
        raise NotImplementedError


def outcome(ending: PlanEnding, status: int) -> JobState:
    """A plan's end, as those that depend on it hear of it."""
    is_known = "status" in ending or "reason" not in ending
    return {
        "state": "ended",
        "logs": [],
        "status": status if is_known else None,
        "reason": ending.get("reason", ""),
        "cancelled_by": None,
        "unasked": [],
    }


class JobRun(PlanRun):
    def __init__(self, plan: Plan, task: Task, dispatcher: Dispatcher, updates: Updates) -> None:
        super().__init__(plan, dispatcher, updates)
        self.task = task
        task.retries, task.retry_on = (
            plan.options.get("retries", 0),
            plan.options.get("retry_on", ()),
        )

    def update(self) -> PlanUpdate:
        attempt = self.dispatcher.trying.get(self.task) or self.task.last
        current = try_number(attempt.id if attempt else self.task.next_id, None)
        return super().update() | {"current": current, "may_retry": bool(self.task.retries)}

    def _begin(self) -> None:
        self.has_begun = True
        if "wait" in self.task.request and self.task.number is not None:
            self.task.deadline = time.monotonic() + self.task.request["wait"]
        self.dispatcher.add(self.task, self._done)

    def _call_off(self, error: Exception) -> None:
        self.error = error
        self.dispatcher.call_off(self.task)

    def promoted(self, name: str, turn: int) -> None:
        self.dispatcher.promote(self.task, turn)

    def _done(self) -> None:
        attempt = self.task.last
        assert attempt
        ending: PlanEnding = {"id": self.id, "last": attempt.id}
        result = attempt.decisive.ending if attempt.has_begun else None
        if isinstance(result, Ending):
            if attempt.is_unsure:  # It may have been found on its host, unknown to the chooser.
                ending |= {"reason": result.reason, "status": result.status}
            return self._finish(
                ending, result.status or (RUN_FAILED if self.task.fetch_error else 0)
            )
        self.error = error = _error_of(attempt) if not self.error else self.error
        ending["reason"] = (
            LOST if result else CANCELLED if isinstance(error, JobCancelled) else UNSTARTED
        )
        causes = filter(None, (error, error.__cause__))
        ending["message"] = "; ".join(
            str(one.args[0] if isinstance(one, Error) else one) for one in causes
        )
        self._finish(ending, RUN_FAILED)


def _error_of(attempt: Attempt) -> Exception:
    if attempt.has_begun or attempt.problem:
        return attempt.error
    return RefusedError(f"job {attempt.id} was interrupted before it started")
