"""Making the ledger agree with what an owner says that it holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from schedload._core.holds.grants import Grants
from schedload._core.holds.hold import Hold
from schedload._core.holds.owners import Owner
from schedload._core.holds.records import add_slots
from schedload._core.jobs.table import Jobs
from schedload._core.policy import DEFAULT_ACCOUNT
from schedload._core.queue.service import QueueService
from schedload._core.request import Caller, Request
from schedload._core.state import FarmState
from schedload._core.store_format import parse_born
from schedload._core.work import Pace, Work
from schedload._model import keywords
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.fields import MAX_BOUND_CPUS, MAX_CPUS, MAX_GPUS, parse_hostname
from schedload._model.job_frames import read_start
from schedload._model.messages import JobStart
from schedload._model.units import parse_count, parse_duration, parse_number, parse_size


def _distinct_numbers(most: int) -> keywords.Parser:
    def parse(value: object, what: str) -> list[int]:
        if not isinstance(value, list):
            raise UsageError(f"{what} must be a list")
        if len(value) > most:
            raise UsageError(f"{what} may have {most} entries")
        numbers = [parse_count(number, what, maximum=MAX_CPUS) for number in value]
        if len(set(numbers)) < len(numbers):
            raise UsageError(f"{what} names one twice")
        return numbers

    return parse


_SLOT: dict[str, keywords.Parser] = {
    "host": parse_hostname,
    "load": lambda value, what: parse_number(value, what, minimum=0),
    "mem": parse_size,
    "gpus": _distinct_numbers(MAX_GPUS),
    "gpu_mem": parse_size,
    "cpu_set": _distinct_numbers(MAX_BOUND_CPUS),
    "use": keywords.parse_use,
    "pid": parse_count,
    "born": parse_born,
}


def _read_slots(claimed: object) -> Iterator[dict[str, Any]]:
    """Each slot is checked as it is taken, since checking all at once would take too long."""
    if not isinstance(claimed, list) or not 1 <= len(claimed) <= keywords.MAX_SLOTS:
        raise UsageError(f"a hold has 1 to {keywords.MAX_SLOTS} slots")
    return (keywords.read_map(slot, "a slot", _SLOT, "host") for slot in claimed)


def _starts(claim: dict[str, Any]) -> Iterator[JobStart]:
    starts = claim.get("jobs")
    return map(read_start, starts if isinstance(starts, list) else ())


class Claims(NamedTuple):
    caller: Caller
    session: str
    holds: list[dict[str, Any]]
    # The keys that the owner is still asking for.
    pending: list[str]
    # The number of its latest request. A later one may have overtaken this message.
    serial: int
    # The ids of all its jobs. None in a message that lists only some of its holds.
    running: list[str] | None = None


class Reconciler:
    def __init__(self, farm: FarmState, grants: Grants, jobs: Jobs, service: QueueService) -> None:
        self._farm, self._grants, self._jobs, self._service = farm, grants, jobs, service

    def reconcile(
        self, owner: Owner, claims: Claims, store_id: str, now: float
    ) -> Work[tuple[list[str], list[Hold]]]:
        """Return the keys that are lost, and the holds that were taken in."""
        keys = [claim.get("hold_key") for claim in claims.holds]
        if not all(isinstance(key, str) for key in keys):
            raise UsageError("a hold needs a hold_key")
        yield from self._end_unlisted(owner, claims, {*keys, *claims.pending}, now)
        adopted: list[Hold] = []
        lost, pace = [], Pace()
        for claim in claims.holds:
            with suppress(UsageError, RefusedError):
                if claim["hold_key"] not in owner.holds:
                    taken_in = yield from self._adopt(claims, claim, store_id, now)
                    adopted += filter(None, [taken_in])
                if claim.get("epoch") != self._farm.epoch and claim["hold_key"] in owner.holds:
                    yield from self._adopt_jobs(owner.holds[claim["hold_key"]], claim, now)
            hold = owner.holds.get(claim["hold_key"])
            if hold is None or hold.is_released:
                lost.append(claim["hold_key"])
            if pace.is_due(250):
                yield
        self._service.serve(now)
        return lost, adopted

    def owner_left(self, user: str, session: str, now: float) -> Work[None]:
        """The owner is going to another chooser. It is not dead, so it gets the usual patience."""
        owner = self._farm.owners.heard(user, session, now, self._farm.policy.owner_silence)
        owner.heartbeat_channel = None
        for hold in list(owner.holds.values()) if self._farm.role.why_standby else ():
            if not hold.has_ended:
                yield from self._farm.hold_meter.end(hold, now)
            hold.has_moved = True

    def _end_unlisted(
        self, owner: Owner, claims: Claims, listed: set[Any], now: float
    ) -> Work[None]:
        running, pace = set(claims.running or ()), Pace()
        for hold in list(owner.holds.values()):
            if hold.key not in listed and hold.request.serial <= claims.serial:
                yield from self._jobs.let_go(hold, now)
                pace.spent += 100
            for job in hold.jobs if claims.running is not None else ():
                if job.id not in running and job.serial <= claims.serial:
                    yield from self._jobs.abandon(job, now)
            if pace.is_due(1):
                yield

    def _adopt_jobs(self, hold: Hold, claim: dict[str, Any], now: float) -> Work[None]:
        """Take in the jobs that another chooser let start, unless the store has them."""
        for start in _starts(claim):
            copies = yield from self._jobs.read_copies(hold, start)
            if hold in self._farm.ledger and not self._jobs.find(start["id"]):
                self._jobs.start(hold, start, copies, now)
        if claim.get("released"):
            yield from self._grants.end(hold, now)

    def _adopt(
        self, claims: Claims, claim: dict[str, Any], store_id: str, now: float
    ) -> Work[Hold | None]:
        # The hold has lapsed if this chooser granted it, or if this store would have kept it.
        if claim.get("epoch") == self._farm.epoch or (
            (claim.get("exclusive") or claim.get("released")) and claim.get("store") == store_id
        ):
            return None
        options = keywords.read_keywords(claim, keywords.WIRE_HOLD) | {"session": claims.session}
        caller, key, policy = claims.caller, options["hold_key"], self._farm.policy
        if len(self._farm.ledger.by_user.get(caller.user, ())) >= policy.max_holds_per_user:
            return None
        try:
            account = policy.account_for(caller.user, options.get("account"))
        except Error:
            account = DEFAULT_ACCOUNT
        age = parse_duration(claim.get("age", 0), "age")
        request = Request((), caller, account, options, now - age)
        hold = Hold(key, request, [], now - age)
        if request.hold_time is not None:
            renewed = parse_duration(claim.get("renewed", 0), "renewed")
            hold.expires = now - renewed + request.hold_time
        find = partial(self._farm.membership.absent_entry, now=now)
        yield from add_slots(hold, _read_slots(claim.get("slots")), find, policy)
        hold.exclusive = hold.exclusive or bool(claim.get("exclusive"))
        # A job that is running uses its units, whoever else is counted as having them.
        is_running = any(not self._jobs.find(start["id"]) for start in _starts(claim))
        # A store that comes from a backup may have holds that ended before this one was granted.
        is_newer = self._service.is_paused and hold.granted_at > self._grants.latest_stored
        old = self._farm.ledger.find(caller.user, key)
        if is_newer and old and old.granted_at < hold.granted_at:
            yield from self._grants.end(old, now, is_loss=True)
        if self._farm.ledger.find(caller.user, key):
            if not (is_running and hold.exclusive):
                return None
            hold.key, hold.is_disowned = self._grants.new_key(), True
        # What a standby counts as held may have been released at the primary since.
        may_clash = is_running or is_newer or hold.is_fixed_load or self._farm.role.why_standby
        if_free = hold.exclusive and not may_clash
        is_in = yield from self._grants.reinstate(hold, now, if_free=if_free)
        if not is_in:
            return None
        if claim.get("store") != store_id:
            self._farm.hold_meter.take_over(hold)
        if not claim.get("jobs"):
            self._jobs.note_submission(hold)
        if hold.is_disowned:  # Its owner does not know the new key, so it ends with its jobs.
            with suppress(UsageError, RefusedError):
                yield from self._adopt_jobs(hold, claim, now)
            yield from self._grants.end(hold, now)
        return hold
