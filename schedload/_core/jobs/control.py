"""Starting, listing, finding and cancelling jobs and batches by their ids."""

from __future__ import annotations

from collections.abc import Mapping

from schedload._core.features.time_limits import why_too_long
from schedload._core.holds.grants import Grants, key_taken
from schedload._core.holds.hold import Hold
from schedload._core.holds.owners import Owner
from schedload._core.jobs.facts import asked_facts, held_facts, row_without_a_run
from schedload._core.jobs.job import Copy, TrackedJob
from schedload._core.jobs.plans import Plan, Submitter
from schedload._core.jobs.table import Jobs
from schedload._core.policy import DEFAULT_ACCOUNT
from schedload._core.queue.buckets import Waiter
from schedload._core.queue.service import QueueService
from schedload._core.request import Caller, Request
from schedload._core.state import FarmState
from schedload._core.work import Pace, Work, collect
from schedload._model.endings import CANCELLED, LOST
from schedload._model.errors import RefusedError
from schedload._model.job_ids import first_try
from schedload._model.messages import (
    Copies,
    CopyEnding,
    GpuFigures,
    HistoryRow,
    JobFacts,
    JobRow,
    JobStart,
    JobState,
    KeptOn,
    Log,
    LogPlace,
    PlanEnding,
    PlanNotes,
    Runner,
    Started,
)


def _waiting_row(facts: JobFacts, reason: str, place: int | None) -> JobRow:
    return {
        **facts,
        **GpuFigures(),
        **Copies(),
        **PlanNotes(),
        "state": "waiting",
        "reason": reason,
        "place": place,
        "elapsed": None,
        "used_cpus": None,
        "used_mem": None,
    }


def waiter_row(waiter: Waiter, reason: str, place: int, now: float) -> JobRow:
    return _waiting_row(asked_facts(waiter.request, now), reason, place)


def starting_row(hold: Hold) -> JobRow:
    return _waiting_row(held_facts(hold, hold.slots), "its host is getting ready", None)


def _batch_logs(submitter: Submitter, log: Log | None) -> list[LogPlace]:
    address = None if submitter.spool == submitter.host else submitter.spool
    if not log:
        return []
    return [{"host": submitter.host, "address": address, "end": None, **log, **KeptOn()}]


def _with_away(state: JobState, plan: Plan | None) -> JobState:
    return state | {"away": plan.away} if plan and plan.away else state


def _state_of_plan(plan: Plan, logs: list[LogPlace], *, runs: bool = False) -> JobState:
    if runs:
        return _with_away({"state": "running", "logs": logs}, plan)
    return _with_away(
        {"state": "waiting" if plan.submitter.is_there else "away", "logs": logs}, plan
    )


class JobControl:
    def __init__(self, farm: FarmState, jobs: Jobs, grants: Grants, service: QueueService) -> None:
        self._farm, self._jobs, self._submissions = farm, jobs, jobs.submissions
        self._grants, self._service, self.plans = grants, service, jobs.plans

    # These only read.

    def running(self) -> list[TrackedJob]:
        return [job for job in self._jobs.running.values() if not self._jobs.is_behind(job)]

    def unended(self, name: str) -> list[TrackedJob]:
        """The jobs of this id, a job's or a batch's, that are running or may still be."""
        return [job for job in self._jobs.named(name) if job.unended]

    def may_run(self, name: str) -> bool:
        """Whether a job of this id runs, or its end is only a guess."""
        return any(copy.may_run for job in self._jobs.named(name) for copy in job.copies)

    def try_may_run(self, job_id: str) -> bool:
        job = self._jobs.find(job_id)
        return bool(job and any(copy.may_run for copy in job.copies))

    def starting(self) -> Work[list[Hold]]:
        """The holds that have been granted to a job, which has yet to start."""
        requests = list(self._submissions.requests.items())
        holds = (self._hold_of(one) if one.job_id == name else None for name, one in requests)
        return list(filter(None, (yield from collect(holds, 5))))

    def _hold_of(self, request: Request) -> Hold | None:
        hold = self._farm.ledger.find(request.caller.user, request.key)
        return hold if hold and hold.request.job_id == request.job_id and not hold.jobs else None

    def _waiter_of(self, request: Request) -> Waiter | None:
        waiter = self._farm.queue.find(request.caller.user, request.key)
        return waiter if waiter and waiter.request.job_id == request.job_id else None

    def running_row(self, job: TrackedJob, now: float) -> JobRow:
        uses = [use for copy in job.running if (use := self._jobs.use_of(job, copy))]
        return {
            **job.facts,
            "state": "running",
            "reason": None,
            "place": None,
            "elapsed": max(0, self._farm.wall(now) - job.started),
            "used_cpus": sum(load for load, _ in uses) if uses else None,
            "used_mem": sum(mem for _, mem in uses) if uses else None,
            **job.gpu_figures,
            **job.copy_states,
            **PlanNotes(),
        }

    def plan_row(self, plan: Plan, now: float) -> JobRow:
        waited = max(0, self._farm.wall(now) - plan.submitted)
        is_lost = self._jobs.find(plan.current_id)
        reason = "it was lost; waiting to learn how it ended" if is_lost else plan.reason
        return _waiting_row({**plan.facts, "id": plan.current_id, "waited": waited}, reason, None)

    def user_of(self, name: str) -> str | None:
        return self._jobs.user_of(name) or next((job.user for job in self.unended(name)), None)

    def state_of(self, name: str, now: float) -> JobState | None:
        """None if it has ended or is unknown."""
        plan, runs = self.plans.by_id.get(name), name in self._jobs.by_batch
        if job := self._jobs.running.get(plan.current_id if plan else name):
            state: JobState = {"state": "running", "logs": job.logs}
            for copy in job.unended[:1]:
                state["runner"] = Runner(
                    **copy.start, id=job.id, user=job.user, host=copy.host, address=copy.address
                )
            return _with_away(state, plan)
        if plan:
            is_finishing = (plan.progress or plan.fetches) and plan.submitter.is_there
            if plan.cancelled_by and not runs and not is_finishing:
                return None
            return _state_of_plan(plan, _batch_logs(plan.submitter, plan.log), runs=runs)
        if (request := self._submissions.requests.get(name)) is None:
            return {"state": "running", "logs": []} if runs else None
        is_alive = self._farm.owners.is_alive(request.caller.user, request.session, now)
        is_there = is_alive or self._waiter_of(request)
        return {"state": "running" if runs else "waiting" if is_there else "away", "logs": []}

    def state_out_of_line(self, name: str) -> JobState | None:
        """Of a batch's job that neither `state_of` nor the history knows."""
        plan = self.plans.batch_of(name)
        return _state_of_plan(plan, []) if plan and not plan.cancelled_by else None

    # Changes

    def start(
        self, user: str, key: str, origin: tuple[str, int], epoch: str, start: JobStart, now: float
    ) -> Work[Started]:
        """Let a job start under the hold of that key and origin, which `epoch` last confirmed."""
        hold, jobs = self._farm.ledger.find(user, key), self._jobs
        if error := self._submissions.refusal(start["id"]):
            raise error
        if why := why_too_long(start.get("time_limit"), self._farm.policy):
            raise RefusedError(why)
        if hold and hold.request.origin != origin:
            raise key_taken(key)
        if hold is None:
            return {"state": "lapsed" if epoch == self._farm.epoch else "later"}
        copies = yield from jobs.read_copies(hold, start)
        hosts = [hold.slots[copy.start["rank"]].host for copy in copies]
        if hold not in self._farm.ledger or hold.is_released:
            return {"state": "lapsed"}
        if self._farm.role.why_standby and hold.needs_primary:
            # The primary would not know of the job, and could give its units to another.
            why = self._farm.role.only_primary(f"starts a job under the hold {key}")
            return {"state": "later", "why": why}
        if not all(host.joined for host in hosts):
            return {"state": "later"}  # Only its reporter's hello says whether it supervises.
        unsupervised = [one.host for one in copies if not one.is_supervised]
        if start.get("detached") and unsupervised:
            return {"state": "unsupervised", "hosts": unsupervised}
        job = next((job for job in hold.jobs if job.id == start["id"]), None)
        if job is None:  # Otherwise the client is asking again, having missed the answer.
            job = jobs.start(hold, start, copies, now)
            self._service.serve(now)
        reporters = [
            (*socket[:2], job.name_at_runner(copy)) if socket and copy.is_supervised else None
            for socket, copy in zip((host.job_socket for host in hosts), copies, strict=True)
        ]
        started: Started = {"state": "started", "reporters": reporters}
        if "time_limit" not in start and (limit := self._farm.policy.usual_timeout):
            started["time_limit"] = limit
        return started

    def end(
        self, job_id: str, owner: tuple[str, str], endings: Mapping[int, CopyEnding], now: float
    ) -> Work[None]:
        """The submitter has stopped following a job. `endings` has those that it knows, by rank."""
        job = self._jobs.find(job_id)
        if job and (job.user, job.session) == owner:
            known = {one: end for one in job.copies if (end := endings.get(one.start["rank"]))}
            yield from self._jobs.end_copies(job, known, now)
            yield from self._jobs.abandon(job, now)
        self._service.serve(now)

    def recall_batch(self, name: str, user: str, now: float) -> None:
        """Note an unfinished batch that only the history knows, so that it can be cancelled."""
        if self._jobs.user_of(name) is None:
            request = Request((), Caller(user), DEFAULT_ACCOUNT, {"batch": name}, now)
            self._submissions.remember(name, request)

    def recall_line(self, name: str, now: float) -> None:
        """Note a batch's job that has yet to ask for room, so that it can be cancelled."""
        if (plan := self.plans.batch_of(name)) and self.user_of(name) is None:
            options = {"batch": plan.id, "job_id": name, "spool": plan.submitter.spool}
            request = Request((), Caller(plan.submitter.user), DEFAULT_ACCOUNT, options, now)
            self._submissions.remember(name, request)

    def cancel_ahead(self, name: str, caller: Caller) -> None:
        """It is not known here, but its spool may come here without having heard of the cancel."""
        self._submissions.cancel(name if caller.admin else f"{name}/{caller.user}", caller.user)

    def signal(self, job: TrackedJob, copy: Copy, name: str) -> None:
        self._jobs.signal(job, copy, name)

    def cancel(
        self, name: str, by: str, running: list[TrackedJob], now: float, grace: float | None = None
    ) -> Work[bool]:
        """Let nothing more start under this id, and have the reporters of `running` end them.

        Say whether any of that is new.
        """
        is_new = False
        for job in running:
            is_new |= self._jobs.cancel(job, by, grace)
            yield
        plan = self.plans.by_id.get(name)
        if plan and not plan.cancelled_by:
            self.plans.cancel(plan, by)
            is_new = True
            if plan.progress or not (running or plan.current_id in self._submissions.requests):
                self._end_unstarted(plan, CANCELLED, now)
        is_new |= yield from self._cancel_unstarted(plan.current_id if plan else name, by, now)
        self._service.serve(now)
        return is_new

    def _cancel_unstarted(self, name: str, by: str, now: float) -> Work[bool]:
        submissions, user = self._submissions, self.user_of(name)
        request = submissions.requests.get(name)
        is_batch = name in self._jobs.by_batch or (request and request.job_id != name)
        if name in submissions.cancelled or not (request or is_batch or name in self.plans.by_id):
            return False
        submissions.cancel(name, by)
        pace = Pace()
        for one in list(submissions.requests.values()) if is_batch else filter(None, [request]):
            is_meant = one.caller.user == user and name in (one.job_id, one.options.get("batch"))
            if is_meant and submissions.requests.get(one.job_id or "") is one:
                yield from self._call_off(one, by, now)
            if pace.is_due(300 if is_meant else 3):
                yield
        return True

    def _call_off(self, request: Request, by: str, now: float) -> Work[None]:
        del self._submissions.requests[request.job_id or ""]
        row = row_without_a_run(asked_facts(request, now), CANCELLED, self._farm.wall(now))
        self._farm.effects.record_ending({**row, "cancelled_by": by})
        error = self._submissions.refusal(request.job_id, request.options.get("batch"))
        if error and (waiter := self._waiter_of(request)):
            self._service.answer(waiter, error, now)
        if hold := self._hold_of(request):
            yield from self._grants.end(hold, now, is_loss=True)

    def pass_over(self, owner: Owner, now: float) -> Work[None]:
        """Give others the room that a silent submitter has not used. It asks again if it wakes."""
        user, session = owner.identity
        error = RefusedError("its submitter was silent", cause="stalled")
        for waiter in self._farm.queue.waiters_of(user):
            if waiter.request.session == session and waiter.request.job_id:
                self._service.answer(waiter, error, now)
        for hold in list(owner.holds.values()):
            if hold.request.job_id and not hold.jobs:
                yield from self._grants.end(hold, now, event="lapse", is_loss=True)
        self._service.serve(now)

    def promote(self, name: str, user: str, now: float) -> None:
        """Put a job, or those of a batch, ahead of their user's others."""
        plan = self.plans.by_id.get(name) or self.plans.batch_of(name)
        waiters = [
            waiter
            for waiter in self._farm.queue.waiters_of(user)
            if (job_id := waiter.request.job_id)
            and name in (batch := waiter.request.options.get("batch"), first_try(job_id, batch))
        ]
        if name in self._jobs.running or not (waiters or (plan and not plan.cancelled_by)):
            raise RefusedError(f"{name} is not waiting, so it cannot be promoted")
        if plan:
            self.plans.promote(plan.submitter, name)
        for waiter in sorted(waiters, key=lambda waiter: waiter.age, reverse=True):
            self._service.move(waiter, self._jobs.put_first, now)
        self._service.serve(now)

    # Plans

    def _end_unstarted(self, plan: Plan, reason: str, now: float, why: str | None = None) -> None:
        """The row has no status, so its submitter can still correct it."""
        if self._jobs.find(plan.current_id):
            return  # It runs or was lost, and has a row of its own.
        wall = self._farm.wall(now)
        waited = max(0, wall - plan.submitted)
        row = row_without_a_run(
            {**plan.facts, "id": plan.current_id, "waited": waited}, reason, wall
        )
        row["cancelled_by"], row["message"] = plan.cancelled_by, why
        row["logs"] = _batch_logs(plan.submitter, plan.log)
        self._farm.effects.record_ending(row)

    def end_missing(self, submitter: Submitter, now: float) -> Work[None]:
        """The spool has named all its plans since it returned. End those that it no longer has."""
        for plan in [one for one in submitter.plans.values() if one.visit != submitter.visit]:
            if self.plans.by_id.get(plan.id) is plan:
                is_line = plan.facts["batch"] not in (None, plan.id)
                if not (plan.cancelled_by or is_line):
                    why = f"the spool on {submitter.spool} no longer has it"
                    self._end_unstarted(plan, LOST, now, why)
                self.plans.drop(plan)
                yield

    def end_plan(
        self, ended: PlanEnding, submitter: Submitter, now: float, earlier: HistoryRow | None = None
    ) -> None:
        """`earlier` is what the history has of its last try, whose end its spool has found out."""
        name, wall = ended["id"], self._farm.wall(now)
        last, batch = ended.get("last", name), ended.get("batch")
        for one in filter(None, {name, last, batch}):
            if self.user_of(one) not in (None, submitter.user):
                raise RefusedError(f"the id {one} is in use")
        plan = self.plans.by_id.get(name)
        by = (plan and plan.cancelled_by) or self._submissions.cancelled.get(name)
        if plan:
            self.plans.drop(plan)
        if "reason" not in ended and batch:
            return  # A line that waited for others can now ask for room.
        for one in last, name:  # A spool may lose its own note of a cancel in a power cut.
            self._submissions.finish(one, keeps_cancel=bool(submitter.spool))
        if "reason" not in ended or last in self._jobs.running or (by and "status" not in ended):
            return  # Its own end, or its cancel, makes its row.
        if earlier and earlier["started"] is not None and earlier["user"] == submitter.user:
            if earlier["status"] is None:
                self._farm.effects.record_ending(
                    earlier
                    | {"status": ended["status"], "reason": ended["reason"], "message": None}
                )
            return
        if plan:
            facts: JobFacts = {**plan.facts, "waited": max(0, wall - plan.submitted)}
        else:
            options = {"batch": batch, "command": ended.get("command"), "spool": submitter.spool}
            caller = Caller(submitter.user)
            facts = asked_facts(Request((), caller, DEFAULT_ACCOUNT, options, now), now)
        row = row_without_a_run({**facts, "id": last}, ended["reason"], wall)
        row["cancelled_by"], row["message"] = by or None, ended.get("message")
        row["status"], row["logs"] = ended.get("status"), _batch_logs(submitter, ended.get("log"))
        self._farm.effects.record_ending(row)
