"""Plans: the jobs and batches that submitters have undertaken, whether or not they are in line.

The chooser only lists a plan, and notes that it is cancelled or promoted. Its submitter carries it
out. The plans of a spool are stored, and stay while that spool is away.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from schedload._core.effects import Effects
from schedload._core.timers import Timers
from schedload._model.endings import CANCELLED, LOST
from schedload._model.errors import RefusedError
from schedload._model.job_frames import MAX_PLANS
from schedload._model.job_ids import first_try, try_id, try_number
from schedload._model.messages import (
    Away,
    HistoryRow,
    JobFacts,
    Log,
    PlanNotes,
    PlanUpdate,
    Progress,
)

# A submitter calls each second.
_AWAY_SECONDS = 4
# An attached command that is silent may only be stopped, so its plans are kept this long.
_STOPPED_SECONDS = 600
_MOST_PROMOTED = 100


@dataclass(slots=True, eq=False)
class Submitter:
    user: str
    name: str
    # The machine of a spool, as ssh reaches it. None for a command that stays attached.
    spool: str | None
    host: str
    # By the wall clock.
    heard_at: float
    # Whether it has called lately, or this chooser has only just started.
    is_there: bool = False
    # Names its process.
    session: str = ""
    # Counts its returns. After each, it names all its plans again.
    visit: int = 0
    plans: dict[str, Plan] = field(default_factory=dict)
    # The ids of those that it has yet to end.
    cancelled: dict[str, str] = field(default_factory=dict)
    # The latest is last.
    promoted: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        return f"spool/{self.name}/{self.user}"


@dataclass(slots=True, eq=False)
class Plan:
    submitter: Submitter
    facts: JobFacts
    # By the wall clock.
    submitted: float
    reason: str = ""
    # The number of the try that waits or runs, and whether another may follow a failure.
    current: int = 1
    may_retry: bool = False
    progress: Progress | None = None
    log: Log | None = None
    numbers: list[int] | None = None
    # Whether it lasts until its submitter has fetched its last try's results.
    fetches: bool = False
    # The visit in which it was last named.
    visit: int = 0

    @property
    def id(self) -> str:
        return self.facts["id"]

    @property
    def current_id(self) -> str:
        return try_id(self.id, self.current)

    @property
    def cancelled_by(self) -> str | None:
        cancelled = self.submitter.cancelled
        return cancelled.get(self.id) or cancelled.get(self.facts["batch"] or "")

    @property
    def is_waiting(self) -> bool:
        return bool(self.submitter.is_there or self.submitter.spool) and not self.cancelled_by

    @property
    def away(self) -> Away | None:
        one = self.submitter
        return (
            {"host": one.spool, "since": one.heard_at} if one.spool and not one.is_there else None
        )

    @property
    def notes(self) -> PlanNotes:
        notes: PlanNotes = {"progress": self.progress} if self.progress else {}
        if self.progress and "name" in self.facts:
            notes["batch_name"] = self.facts["name"]
        if away := self.away:
            notes["away"] = away
        return notes

    def record(self) -> dict[str, Any]:
        return {
            "spool": self.submitter.name,
            "facts": self.facts,
            "submitted": self.submitted,
            "reason": self.reason,
            "current": self.current,
            "may_retry": self.may_retry,
            "cancelled_by": self.submitter.cancelled.get(self.id),
            **({"progress": self.progress} if self.progress else {}),
            **({"log": self.log} if self.log else {}),
            **({"numbers": self.numbers} if self.numbers else {}),
            **({"fetches": True} if self.fetches else {}),
        }


class Plans:
    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self.by_id: dict[str, Plan] = {}
        self._submitters: dict[str, Submitter] = {}
        self._counts: Counter[str] = Counter()
        self._silences: Timers[Submitter] = Timers()

    def batch_of(self, job_id: str) -> Plan | None:
        """The plan that seems to have this job, which need not be in line yet."""
        batch, _, number = job_id.partition(".")
        plan = self.by_id.get(batch)
        if not (plan and plan.numbers and number.isdecimal()):
            return None
        return plan if plan.numbers[0] <= int(number) <= plan.numbers[1] else None

    def is_promoted(self, job_id: str, batch: str | None) -> bool:
        """Whether this try's job is, or its batch."""
        plan = self.by_id.get(job_id.partition(".")[0])
        promoted = plan.submitter.promoted if plan else ()
        return bool(promoted) and (batch in promoted or first_try(job_id, batch) in promoted)

    def restore(self, stored: Mapping[str, Mapping[str, Any]], now: float) -> None:
        for record in sorted(stored["plan"].values(), key=lambda record: record["submitted"]):
            name, user, host = (
                record["spool"],
                record["facts"]["user"],
                record["facts"].get("spool"),
            )
            if not (submitter := self._submitters.get(f"spool/{name}/{user}")):
                if_damaged = {
                    "spool": host or "?",
                    "host": host or "?",
                    "heard_at": record["submitted"],
                }
                about = stored["spool"].get(f"{name}/{user}", if_damaged)
                submitter = Submitter(user, name, is_there=True, **about)
                self._submitters[submitter.key] = submitter
                self._silences.set(submitter, now + _AWAY_SECONDS)
            keys = (
                "facts",
                "submitted",
                "reason",
                "current",
                "may_retry",
                "progress",
                "log",
                "numbers",
            )
            plan = self._enter(Plan(submitter, *map(record.get, keys)))
            plan.fetches = record.get("fetches", False)
            if record["cancelled_by"]:
                submitter.cancelled[plan.id] = record["cancelled_by"]

    # Submitters

    def hear(
        self, user: str, name: str, session: str, spool: str | None, host: str, now: float
    ) -> tuple[Submitter, bool]:
        """Also say whether it is new here, or has been away."""
        wall = now + self._effects.wall_offset
        new = Submitter(user, name, spool, host, wall)
        submitter = self._submitters.setdefault(new.key, new)
        is_back = not submitter.is_there or submitter.session != session
        submitter.visit += is_back
        submitter.heard_at, submitter.session, submitter.is_there = wall, session, True
        submitter.spool = spool
        self._silences.set(submitter, now + _AWAY_SECONDS)
        if spool and submitter.plans:
            self._effects.save_later(submitter.key, self._record_of, now)
        return submitter, is_back

    def discount_stall(self, now: float) -> None:
        for submitter in self._submitters.values():
            if submitter.is_there:
                self._silences.set(submitter, now + _AWAY_SECONDS)

    def tick(self, now: float, *, is_standby: bool) -> Iterator[None]:
        """A standby keeps no plans of a spool that has left, since that has gone to the primary."""
        for submitter in self._silences.due(now):
            was_there, submitter.is_there = submitter.is_there, False
            if was_there and submitter.plans and not submitter.spool:
                self._silences.set(submitter, now + _STOPPED_SECONDS)
            elif is_standby or not submitter.spool:
                for plan in list(submitter.plans.values()):
                    if not submitter.is_there and submitter.plans.get(plan.id) is plan:
                        self.drop(plan)
                        yield
            if not submitter.plans and not submitter.is_there:
                del self._submitters[submitter.key]
                self._save(submitter, submitter.key)

    def _record_of(self, key: str) -> dict[str, Any] | None:
        if plan := key.startswith("plan/") and self.by_id.get(key.removeprefix("plan/")):
            return plan.record()
        if not ((one := self._submitters.get(key)) and one.plans):
            return None
        names = "spool", "host", "heard_at", "promoted"
        return {name: getattr(one, name) for name in names}

    def _save(self, submitter: Submitter, key: str) -> None:
        if submitter.spool:
            self._effects.changes[key] = self._record_of(key)

    def promote(self, submitter: Submitter, name: str) -> None:
        others = [one for one in submitter.promoted if one != name]
        submitter.promoted = [*others, name][-_MOST_PROMOTED:]
        self._save(submitter, submitter.key)

    # Plans

    def _enter(self, plan: Plan) -> Plan:
        self.by_id[plan.id] = plan.submitter.plans[plan.id] = plan
        self._counts[plan.submitter.user] += 1
        return plan

    def add(self, submitter: Submitter, facts: JobFacts, update: PlanUpdate, now: float) -> None:
        if self._counts[submitter.user] >= MAX_PLANS:
            raise RefusedError(f"{submitter.user} has {MAX_PLANS:,} plans, the limit")
        submitted = now + self._effects.wall_offset - facts["waited"]
        self.update(plan := self._enter(Plan(submitter, facts, submitted)), update, now)
        self._save(submitter, "plan/" + plan.id)
        if len(submitter.plans) == 1:
            self._save(submitter, submitter.key)

    def update(self, plan: Plan, update: PlanUpdate, now: float) -> None:
        is_new, plan.visit = not plan.reason, plan.submitter.visit
        plan.current = max(plan.current, update.get("current", 1))
        before = plan.reason, plan.may_retry, plan.progress, plan.log
        plan.reason, plan.may_retry = update["reason"], update.get("may_retry", False)
        plan.progress, plan.log = update.get("progress"), update.get("log")
        plan.numbers, plan.fetches = update.get("numbers"), update.get("fetches", False)
        has_changed = before != (plan.reason, plan.may_retry, plan.progress, plan.log)
        if has_changed and plan.submitter.spool and not is_new:
            self._effects.save_later("plan/" + plan.id, self._record_of, now)

    def cancel(self, plan: Plan, by: str) -> None:
        plan.submitter.cancelled[plan.id] = by
        self._save(plan.submitter, "plan/" + plan.id)

    def drop(self, plan: Plan) -> None:
        submitter = plan.submitter
        del self.by_id[plan.id], submitter.plans[plan.id]
        submitter.cancelled.pop(plan.id, None)
        self._counts[submitter.user] -= 1
        self._save(submitter, "plan/" + plan.id)
        if not submitter.plans:
            self._save(submitter, submitter.key)

    def note_try(self, job_id: str, batch: str | None, user: str, *, has_ended: bool) -> None:
        plan = self.by_id.get(first_try(job_id, batch))
        if plan and plan.submitter.user == user:
            plan.current = max(plan.current, try_number(job_id, batch) + has_ended)

    def job_ended(self, row: HistoryRow) -> None:
        """A job that needs no other try has ended, even if its spool is away."""
        plan = self.by_id.get(first_try(row["id"], row["batch"])) if self.by_id else None
        if not plan or plan.submitter.user != row["user"] or plan.progress:
            return
        is_last = row["status"] == 0 or (row["status"] and not plan.may_retry)
        has_next = row["reason"] != LOST and not (is_last and plan.fetches)
        self.note_try(row["id"], row["batch"], row["user"], has_ended=has_next)
        # Its submitter must still hear of a cancel.
        if is_last and row["reason"] != CANCELLED and not plan.fetches:
            self.drop(plan)
        else:
            self._save(plan.submitter, "plan/" + plan.id)
