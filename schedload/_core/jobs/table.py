"""The running jobs, from the start that the chooser confirms to the row in the history.

A copy of a job has ended when one of these says so:

- its host's reporter, if the copy is supervised;
- its submitter, which has heard it from the runner;
- for a copy that is not supervised, its submitter's release or death;
- `job_lost_after` in which neither its host's reporter nor its submitter can see it.

The last two are guesses. Such a job is kept for a while, in case the truth arrives.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from schedload._core.features.time_limits import why_too_long
from schedload._core.features.track_records.outcomes import Result
from schedload._core.holds.grants import Grants
from schedload._core.holds.hold import Hold, Slot
from schedload._core.holds.records import hold_record, read_hold
from schedload._core.hosts.state import HostState
from schedload._core.jobs.facts import held_facts
from schedload._core.jobs.gpu_use import GpuUse, mark_overuse
from schedload._core.jobs.job import Copy, TrackedJob
from schedload._core.jobs.submissions import Submissions
from schedload._core.nested import remove_from
from schedload._core.request import Request
from schedload._core.state import FarmState
from schedload._core.timers import Timers
from schedload._core.work import Work, collect, finish
from schedload._model.endings import EXITED, LOST, TIMEOUT, UNSTARTED, outcome_of
from schedload._model.errors import RefusedError, UsageError
from schedload._model.job_frames import MAX_JOBS, PROCESSES, read_copy
from schedload._model.messages import CopyEnding, JobStart

# After its job, a hold waits this long for its owner to release it with an outcome.
_OUTCOME_SECONDS = 1
_LONGEST_REVIEW_SECONDS = 30
# The reporter of a job that holds nothing exclusive is told of it only once it has run this long.
# That makes short jobs cheap. Until then, only its submitter follows it.
_UNTOLD_SECONDS = 0.1
# Enough for all the jobs of a host that falls silent, so that each gets its status when it returns.
_MOST_LOST = MAX_JOBS
# A job with more copies is not saved again as each one ends; the reporters remember those.
_MOST_COPIES_SAVED = 100
_AN_INSTANT = 1e-6


class Jobs:
    def __init__(self, farm: FarmState, grants: Grants) -> None:
        self._farm, self._grants = farm, grants
        self.submissions = Submissions(farm.effects, farm.owners)
        self.plans = self.submissions.plans
        farm.loans.hold_of = self._hold_of_running
        self.running: dict[str, TrackedJob] = {}
        self.by_batch: dict[str, dict[TrackedJob, None]] = {}
        # Jobs that have ended, or may have, without a known status. Oldest first.
        self._lost: dict[str, TrackedJob] = {}
        # By the host's key and then the name at its reporter, for running and lost jobs.
        self._by_host: dict[str, dict[str, tuple[TrackedJob, Copy]]] = {}
        self._reviews: Timers[TrackedJob] = Timers()
        # When each job whose reporter has not been told of it is due to be.
        self._untold: Timers[TrackedJob] = Timers()

    def find(self, job_id: str) -> TrackedJob | None:
        return self.running.get(job_id) or self._lost.get(job_id)

    def hold_of(self, job: TrackedJob) -> Hold | None:
        hold = self._farm.ledger.find(job.user, job.key)
        return hold if hold and job in hold.jobs else None

    def _hold_of_running(self, job_id: str) -> Hold | None:
        return self.hold_of(self.running[job_id]) if job_id in self.running else None

    def is_behind(self, job: TrackedJob) -> bool:
        """Whether it waits for an earlier job of its hold, which has the same runner."""
        hold = self.hold_of(job)
        return bool(hold and hold.request.job_id and hold.jobs[0] is not job)

    def named(self, name: str) -> list[TrackedJob]:
        """The running or lost job with this id, and those of the batch with it."""
        lost = (job for job in self._lost.values() if job.facts["batch"] == name)
        plan = self.plans.by_id.get(name)
        own = map(self.find, {name, plan.current_id} if plan else [name])
        return [*filter(None, own), *self.by_batch.get(name, ()), *lost]

    def user_of(self, name: str) -> str | None:
        if request := self.submissions.requests.get(name):
            return request.caller.user
        if plan := self.plans.by_id.get(name):
            return plan.submitter.user
        job = self.find(name) or next(iter(self.by_batch.get(name, ())), None)
        return job.user if job else None

    # Starting

    def admit(self, request: Request) -> None:
        """Note a request that is for a job or comes from one, or refuse it."""
        if (parent := self.running.get(request.parent or "")) and parent in self._untold:
            self._store_and_supervise(parent)  # It lends only what it is seen not to use.
        if not request.job_id:
            return
        self.submissions.check(request)
        if why := why_too_long(request.options.get("time_limit"), self._farm.policy):
            raise RefusedError(why)
        if limit := self._farm.policy.usual_timeout:
            request.options.setdefault("time_limit", limit)
        for name in filter(None, (request.job_id, request.options.get("batch"))):
            self._check_user(name, request)
            self.submissions.remember(name, request)
        batch, user = request.options.get("batch"), request.caller.user
        self.plans.note_try(request.job_id, batch, user, has_ended=False)
        if self.plans.is_promoted(request.job_id, batch):
            self.put_first(request)

    def put_first(self, request: Request) -> None:
        """Among its user's waiters. It gains nothing on other users that those had not."""
        for waiter in self._farm.queue.waiters_of(request.caller.user):
            request.priority = min(request.priority, waiter.request.priority)
            request.since = min(request.since, waiter.request.since - _AN_INSTANT)

    def _check_user(self, name: str, request: Request) -> None:
        if self.user_of(name) not in (None, request.caller.user):
            raise RefusedError(f"the id {name} is another user's")

    def read_copies(self, hold: Hold, start: JobStart) -> Work[list[Copy]]:
        copies: dict[int, Copy] = {}
        for copy in (yield from collect(map(read_copy, start["copies"]), 50)):
            if copy["rank"] >= len(hold.slots) or copy["rank"] in copies:
                raise UsageError("each copy of a job needs a slot of its own in the hold")
            host = hold.slots[copy["rank"]].host
            socket = host.job_socket
            is_supervised = socket.namespace == copy["namespace"] if socket else not host.joined
            copies[copy["rank"]] = Copy(host.name, host.fields.get("address"), copy, is_supervised)
        return list(copies.values())

    def start(self, hold: Hold, start: JobStart, copies: list[Copy], now: float) -> TrackedJob:
        """The caller has checked that the hold is in force."""
        request = hold.request
        if start["id"] in self.running:
            raise RefusedError(f"the id {start['id']} cannot be given to this job", cause="id_used")
        self._check_user(start["id"], request)
        self.submissions.check(request)
        if earlier := self._lost.get(start["id"]):  # Its submitter says that it never began.
            self._forget(earlier)
        self.submissions.requests.pop(start["id"], None)
        facts = held_facts(hold, [hold.slots[copy.start["rank"]] for copy in copies])
        facts["id"], facts["command"] = start["id"], start["command"]
        started = self._farm.wall(now - start.get("age", 0))
        is_detached = start.get("detached", False)
        job = TrackedJob(
            facts, started, hold.key, request.session or "", start["serial"], is_detached, copies
        )
        job.fails_fast = start.get("fail_fast", False)
        if "output" in start:
            job.output = {"host": request.caller.host, "path": start["output"]}
        self._tie(job, hold)
        for copy in () if request.job else copies:
            self._farm.outcomes.of_start(hold, copy.start["rank"], now, ok=True)
        # A batch's job is followed by its spool, so it is as cheap as one that is attached.
        is_alone = is_detached and not job.output
        self._farm.effects.durable |= is_alone
        self._enter(job, now)
        if request.job_id and len(copies) == 1 and not (is_alone or hold.exclusive):
            self._untold.set(job, now + _UNTOLD_SECONDS)
            self._save(job)
            if not hold.stored:
                self._farm.ledger.amended(hold)
        else:
            self._store_and_supervise(job)
        return job

    def _tie(self, job: TrackedJob, hold: Hold) -> None:
        hold.jobs += (job,)
        self._farm.counters.note_start(hold, job.started - self._farm.effects.wall_offset)

    def _store_and_supervise(self, job: TrackedJob) -> None:
        """Store the job, and have its reporters measure and follow it."""
        self._untold.cancel(job)
        hold = self.hold_of(job)
        for copy in job.running:
            if hold:
                self._grants.attach(hold, copy.start["rank"], copy.start["session"], None)
                self._farm.effects.watches.append((hold, hold.slots[copy.start["rank"]]))
            self._tell_reporter(job, copy)
        if hold:
            self._farm.ledger.amended(hold)
        self._save(job)

    def _enter(self, job: TrackedJob, now: float) -> None:
        self._lost.pop(job.id, None)
        self.running[job.id] = job
        if batch := job.facts["batch"]:
            self.by_batch.setdefault(batch, {})[job] = None
        self._index(job)
        self._reviews.set(job, self._next_review(now))

    def _next_review(self, now: float) -> float:
        return now + min(self._farm.policy.job_lost_after / 2, _LONGEST_REVIEW_SECONDS)

    def _index(self, job: TrackedJob) -> None:
        for copy in job.copies:
            self._by_host.setdefault(copy.host.lower(), {})[job.name_at_reporter(copy)] = job, copy

    def _save(self, job: TrackedJob) -> None:
        self._farm.effects.changes["job/" + job.id] = job.record()

    def restore(self, jobs: Iterable[TrackedJob], now: float, *, is_whole: bool) -> Work[None]:
        """Call this once the holds are back. `is_whole` says that no job's record was skipped."""
        for job in sorted(jobs, key=lambda job: job.started):
            if not job.running:
                self._lost[job.id] = job
                self._index(job)
                continue
            hold = self._farm.ledger.find(job.user, job.key)
            # A job's hold lacks a session only if its record is damaged.
            if hold and job.is_charged and hold.request.session in (job.session, None):
                self._tie(job, hold)
            self._enter(job, now)
        for hold in list(self._farm.ledger):
            self._grants.borrow_again(hold)
            if hold.jobs or not hold.is_released:
                self.note_submission(hold)
            elif is_whole:  # The store was cut off between the job's deletion and the hold's.
                yield from self._grants.end(hold, now)
            else:
                text = f"{hold.user}'s hold {hold.key} stays until it is released"
                self._farm.effects.note_damage(f"{text}, since its job may still run")

    def note_submission(self, hold: Hold) -> None:
        """Remember the job and batch of a hold that an earlier chooser granted."""
        request, is_unused = hold.request, not hold.jobs and hold.expires is None
        for name in (request.options.get("batch"), request.job_id if is_unused else None):
            if name and name not in self.submissions.requests:
                self.submissions.remember(name, request)

    # Reporters

    def _tell_reporter(self, job: TrackedJob, copy: Copy, **more: str) -> None:
        if copy.is_supervised and copy.ending is None:
            start: Mapping[str, Any] = copy.start
            about = {name: start[name] for name in PROCESSES}
            is_to_end = bool(job.cancelled_by or job.is_failing)
            about |= {"job": job.name_at_reporter(copy), "cancel": is_to_end, **more}
            if job.cancel_grace is not None:
                about["grace"] = job.cancel_grace
            self._farm.effects.requests.append((copy.host.lower(), {"op": "supervise", **about}))

    def host_returned(self, host: HostState, now: float) -> None:
        """Ask its reporter about each job that may still be there."""
        for job, copy in self._by_host.get(host.key, {}).values():
            if not _can_see(host, copy):
                continue
            if copy.is_unseen:
                copy.ending, copy.is_unseen, copy.is_written_off = None, False, False
                self._charge_again(job, now)
                self._enter(job, now)
                self._save(job)
            self._tell_reporter(job, copy)

    def _charge_again(self, job: TrackedJob, now: float) -> None:
        """Restore a lost job's hold. That may oversell a counter, whose units are in use anyway."""
        record, job.freed_hold = job.freed_hold, None
        if record is None:
            return
        hold = self._farm.ledger.find(job.user, job.key)
        if hold is None or hold.request.session != job.session:
            job.key = self._grants.new_key() if hold else job.key
            record |= {"key": job.key, "released": True, "disowned": True, "expires": None}
            find = partial(self._farm.membership.absent_entry, now=now)
            hold = read_hold(record, find, self._farm.policy, self._farm.effects.wall_offset, now)
            hold.granted_at = now  # Its time until it was freed has been counted as usage.
            finish(self._grants.reinstate(hold, now, if_free=False))
        hold.jobs += (job,)
        job.is_charged = True

    def note_use(self, host: HostState, now: float) -> None:
        on_gpus: dict[Slot, tuple[TrackedJob, Copy, GpuUse]] = {}
        for job, copy in self._by_host.get(host.key, {}).values():
            if copy.ending or not (slot := self._slot_of(job, copy)):
                continue
            copy.peak_mem = max(copy.peak_mem, host.jobs.get(slot.job or "", (0, 0))[1])
            if slot.gpus:
                use = copy.gpu_use = copy.gpu_use or GpuUse()
                use.note(host, slot, now)
                on_gpus[slot] = job, copy, use
                if len(job.copies) <= _MOST_COPIES_SAVED:
                    self._farm.effects.save_later("job/" + job.id, self._record_of, now)
        if len(host.gpu_shares) > 1:
            mark_overuse(host, {slot: (job.id, use) for slot, (job, _, use) in on_gpus.items()})
        for job, copy, use in on_gpus.values():
            if use.overuse:
                self._tell_reporter(job, copy, overuse=use.overuse)

    def _record_of(self, key: str) -> dict[str, Any] | None:
        job = self.find(key.removeprefix("job/"))
        return job.record() if job else None

    def _slot_of(self, job: TrackedJob, copy: Copy) -> Slot | None:
        """If its host's reporter measures this copy under the slot's name."""
        hold = self.hold_of(job)
        slot = hold and hold.slots[copy.start["rank"]]
        return slot if slot and slot.job and slot.pid == copy.start["session"] else None

    def use_of(self, job: TrackedJob, copy: Copy) -> tuple[float, int] | None:
        """A copy's load and memory in its host's last report."""
        slot = self._slot_of(job, copy)
        return slot.host.jobs.get(slot.job or "") if slot else None

    def reported(self, host: HostState, name: str, ending: CopyEnding, now: float) -> Work[None]:
        if found := self._by_host.get(host.key, {}).get(name):
            yield from self.end_copies(found[0], {found[1]: ending}, now)

    def cancel(self, job: TrackedJob, by: str, grace: float | None) -> bool:
        """Say whether this is news. A later cancel can only shorten the time until KILL."""
        if self.find(job.id) is not job:
            return False
        if job.cancelled_by:
            given = job.cancel_grace
            if given is None:
                given = max(copy.start.get("grace", 0) for copy in job.copies)
            if grace is None or grace >= given:
                return False
        job.cancelled_by, job.cancel_grace = job.cancelled_by or by, grace
        if job in self._untold:
            self._store_and_supervise(job)
            return True
        self._save(job)
        for copy in job.copies:
            self._tell_reporter(job, copy)
        return True

    def signal(self, job: TrackedJob, copy: Copy, name: str) -> None:
        """Have the copy's reporter pass a signal on, once."""
        self._tell_reporter(job, copy, signal=name)

    # Ending

    def end_copies(
        self, job: TrackedJob, endings: Mapping[Copy, CopyEnding], now: float
    ) -> Work[None]:
        """Note how copies ended. A known ending replaces `lost`, and is itself never replaced."""
        if hold := self.hold_of(job):
            yield from self._farm.hold_meter.copies_ended(hold, job, endings, now)
        is_news = False
        for copy, ending in endings.items():
            if copy.ending is None or (copy.is_unknown and ending["reason"] != LOST):
                copy.ending, is_news = ending, True
                copy.is_unseen &= ending["reason"] == LOST
        if not is_news or self.find(job.id) is not job:
            return
        if any(copy.ending is None for copy in job.copies):
            if len(job.copies) <= _MOST_COPIES_SAVED:
                self._save(job)
            if not job.is_failing and job.culprit:
                job.is_failing = True
                for copy in job.running:
                    self._tell_reporter(job, copy)
            return
        row = job.history_row(self._farm.wall(now))
        if row["reason"] != UNSTARTED:
            self._farm.effects.record_ending(row)
            self.plans.job_ended(row)
            if (hold := self.hold_of(job)) and self._farm.hold_meter.job_ended(hold, row, now):
                self._farm.outcomes.job_ended(hold, row, now)
        if job.cancelled_by and job.copies[0].ending == {"reason": UNSTARTED}:
            self.submissions.cancel(job.id, job.cancelled_by)  # Its submitter may ask again.
        hold, job.is_charged = self.hold_of(job), False
        if hold and any(copy.is_unseen for copy in job.copies):
            job.freed_hold = hold_record(hold, self._farm.effects.wall_offset)
        self._retire(job)
        if hold:
            yield from self._leave_hold(job, hold, row["reason"], now)

    def _retire(self, job: TrackedJob) -> None:
        self.running.pop(job.id, None)
        self._reviews.cancel(job)
        self._untold.cancel(job)
        remove_from(self.by_batch, job.facts["batch"], job)
        if not any(copy.is_unknown for copy in job.copies):
            self._forget(job)
            return
        self._lost[job.id] = job
        self._save(job)
        if len(self._lost) > _MOST_LOST:
            self._forget(next(iter(self._lost.values())))

    def _forget(self, job: TrackedJob) -> None:
        self._lost.pop(job.id, None)
        self._farm.effects.changes["job/" + job.id] = None
        for copy in job.copies:
            remove_from(self._by_host, copy.host.lower(), job.name_at_reporter(copy))

    def _leave_hold(self, job: TrackedJob, hold: Hold, reason: str, now: float) -> Work[None]:
        was_behind = self.is_behind(job)
        hold.jobs = tuple(one for one in hold.jobs if one is not job)
        if hold.jobs and hold.request.job_id and reason == EXITED:
            self._farm.outcomes.of_earlier_job(hold, _results(job), now)
        for copy in () if was_behind else job.copies:
            slot = hold.slots[copy.start["rank"]]
            if slot.job and slot.pid == copy.start["session"]:
                slot.host.detach(slot)
                self._farm.table.changed(slot.host)
                self._farm.effects.unwatch(slot.host, slot.job)
                slot.job, slot.pid, slot.born = None, 0, None
        has_outcome = reason in (EXITED, TIMEOUT)
        if hold.jobs or not (hold.is_released or hold.request.job_id):
            self._farm.ledger.amended(hold)
        elif has_outcome and not hold.is_released and not job.is_detached:
            hold.expires = now + _OUTCOME_SECONDS
            self._farm.ledger.amended(hold)
        else:
            yield from self._grants.end(hold, now, is_loss=True)
        if has_outcome and job.is_detached and hold.request.job and not hold.jobs:
            yield from self._farm.outcomes.of_job(
                job.user, hold.request.job, _results(job), replicas=False, now=now
            )

    def abandon(self, job: TrackedJob, now: float) -> Work[None]:
        """The submitter has gone or given the job up. Its unsupervised copies count as lost."""
        job.is_abandoned = True
        if job in self._untold:
            self._store_and_supervise(job)
        unseen: dict[Copy, CopyEnding] = {
            copy: {"reason": LOST} for copy in job.running if not copy.is_supervised
        }
        yield from self.end_copies(job, unseen, now)

    def let_go(
        self, hold: Hold, now: float, *, event: str = "release", is_loss: bool = False
    ) -> Work[None]:
        """End a hold whose owner has released it or gone, as soon as its jobs allow."""
        yield from self._grants.end(hold, now, event=event, is_loss=is_loss)
        if hold.jobs:
            self._grants.disown(hold)
            for job in hold.jobs:
                yield from self.abandon(job, now)

    def force(self, user: str, key: str, now: float) -> Work[None]:
        """Free a hold although its jobs may run on. It may have gone already, if they were lost."""
        for job in self._lost.values():
            if job.key == key and job.user == user:
                self._write_off(job, job.copies)
        if (hold := self._farm.ledger.find(user, key)) is None:
            return
        jobs, hold.jobs = hold.jobs, ()
        if jobs:
            self._farm.outcomes.forced(hold)
        for job in jobs:
            job.is_charged = False
            self._write_off(job, job.copies)
        yield from self._grants.end(hold, now, is_loss=True)
        for job in jobs:
            yield from self._review(job, 0, now)

    def host_forgotten(self, key: str) -> None:
        copies: dict[TrackedJob, list[Copy]] = {}
        for job, copy in self._by_host.get(key, {}).values():
            copies.setdefault(job, []).append(copy)
        for job, its in copies.items():
            self._write_off(job, its)

    def _write_off(self, job: TrackedJob, copies: list[Copy]) -> None:
        for copy in copies:
            copy.is_written_off = True
        self._save(job)

    def _review(self, job: TrackedJob, patience: float, now: float) -> Work[None]:
        """Give up the copies that nobody has been able to see for too long."""
        hold = self.hold_of(job)
        is_owned = hold and not hold.is_disowned and not job.is_abandoned
        is_followed = is_owned and self._farm.owners.is_alive(job.user, job.session, now)
        due = self._next_review(now)
        lost: dict[Copy, CopyEnding] = {}
        for copy in job.running:
            host = self._farm.table.find(copy.host.lower())
            if not copy.is_supervised:
                if not is_owned:
                    lost[copy] = {"reason": LOST}
            elif not (host and host.answering and (_can_see(host, copy) or self.use_of(job, copy))):
                lost_at = _last_seen(host) + patience
                if lost_at <= now and not is_followed:
                    lost[copy], copy.is_unseen = {"reason": LOST}, True
                else:
                    due = min(due, max(lost_at, now + 0.5))
        if job.id in self.running:
            self._reviews.set(job, due)
        yield from self.end_copies(job, lost, now)

    def tick(self, now: float) -> Work[None]:
        yield from self.plans.tick(now, is_standby=bool(self._farm.role.why_standby))
        for job in self._untold.due(now):
            if self.is_behind(job) and (hold := self.hold_of(job)) and not hold.is_released:
                self._untold.set(job, now + _UNTOLD_SECONDS)
            else:
                self._store_and_supervise(job)
            yield
        for count, job in enumerate(self._reviews.due(now), 1):
            yield from self._review(job, self._farm.policy.job_lost_after, now)
            if not count % 20:
                yield


def _can_see(host: HostState, copy: Copy) -> bool:
    """Whether its reporter can tell if a copy has ended. After a reboot, it has."""
    if host.job_socket is None:
        return False
    ours, theirs = copy.start["namespace"], host.job_socket.namespace
    return ours == theirs or ours.partition(".")[0] != theirs.partition(".")[0]


def _last_seen(host: HostState | None) -> float:
    if host is None:
        return -math.inf
    return host.joined_at if host.answering else max(host.heard_at, host.gone_at)


def _results(job: TrackedJob) -> dict[str, Result]:
    """The result on each host. A failure there outweighs a success."""
    endings = [(copy.host.lower(), copy.ending) for copy in job.copies if copy.ending]
    return {
        host: Result(outcome_of(ending), ending.get("elapsed"))
        for host, ending in sorted(endings, key=lambda pair: bool(pair[1].get("status")))
    }
