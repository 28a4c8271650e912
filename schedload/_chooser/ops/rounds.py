"""`batch_round`: many starts, ends and picks of one submitter, with one write to the store."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from schedload._chooser.ops import holds, jobs
from schedload._chooser.ops.arguments import END_JOB, HOLD_RELEASE, REQUEST, START_JOB, parse_maps
from schedload._chooser.ops.pick import granted_slot
from schedload._chooser.session import Session
from schedload._core.farm import Farm
from schedload._core.holds.hold import Hold
from schedload._core.request import Request, check_request
from schedload._core.work import Work
from schedload._model.endings import UNSTARTED
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.keywords import MAX_IN_A_ROUND, MAX_SLOTS, parse_host
from schedload._model.messages import Started
from schedload._wire import Message

# By the key of their host: each runner that is still unused, with its index in the round's list.
Runners = dict[str, deque[tuple[int, Message]]]


class _Pick(NamedTuple):
    request: Request
    start: object
    # Whether it leaves the choice among the hosts with room to the chooser.
    is_indifferent: bool


def parse_entries(value: object, what: str) -> list[Message]:
    if len(entries := parse_maps(value, what)) > MAX_IN_A_ROUND:
        raise UsageError(f"a round has at most {MAX_IN_A_ROUND} {what}")
    return entries


def parse_runners(value: object, what: str) -> Runners:
    """A runner is checked only if a job is started on it."""
    if not isinstance(value, dict) or len(value) > MAX_SLOTS:
        raise UsageError(f"{what} must be a map of at most {MAX_SLOTS} hosts")
    return {
        parse_host(host, what).lower(): deque(enumerate(parse_maps(its, what)[:MAX_IN_A_ROUND]))
        for host, its in value.items()
    }


def _entries(given: Message, name: str) -> list[Message]:
    """The round's starts, ends or picks, each as the unchecked frame of a single call."""
    return [entry | {"session": given["session"]} for entry in given.get(name, ())]


async def _read_pick(session: Session, entry: Message, now: float) -> _Pick:
    request = await session.read_request(REQUEST.read(entry, "a pick"), now)
    check_request(request)
    if not request.key or sum(part.slots for part in request.parts) > 1:
        raise UsageError("each pick of a round needs a hold_key, and takes one slot")
    # The part's own `favor_host` may be only the submitter's machine, which is the default.
    query, (part,) = request.parts[0].query, entry.get("parts") or [{}]
    is_indifferent = not (query.rating or query.needs.device or part.get("favor_host"))
    return _Pick(request, entry.get("start"), is_indifferent)


def _start(session: Session, entry: Message, now: float) -> Work[Started | None]:
    """None if it fails. The client then calls `start_job` to learn why."""
    try:
        return (yield from jobs.start(session, START_JOB.read(entry, "a start"), now))[0]
    except Error:
        return None


def _end(session: Session, entries: list[Message], now: float) -> Work[None]:
    for entry in entries:
        if "id" in entry:
            yield from jobs.end(session, END_JOB.read(entry, "an end"), now)
        yield from holds.release(session, HOLD_RELEASE.read(entry, "an end"), now)


def _steer(farm: Farm, picks: list[_Pick], runners: Runners) -> None:
    """Have each pick favour a host that has an idle runner and a free CPU for it."""
    indifferent = [pick.request for pick in picks if pick.is_indifferent]
    for key, idle in runners.items():
        if (host := farm.table.hosts.get(key)) is None:
            continue
        room, unused, rest = float(host.free_cpus), len(idle), []
        for request in indifferent:
            (part,) = request.parts
            if unused and (load := part.query.needs.load_on(host)) <= room:
                request.parts = (part._replace(favor_host=key),)
                room, unused = room - load, unused - 1
            else:
                rest.append(request)
        indifferent = rest


def _grant(
    session: Session, pick: _Pick, hold: Hold, runners: Runners, now: float
) -> Work[Message]:
    """Describe a hold, and start its job if a runner is idle on its host."""
    service, slot = session.service, hold.slots[0]
    if service.metrics:
        service.metrics.answered("granted")
    grant = {"key": hold.key, "slots": [granted_slot(slot)], "exclusive": hold.exclusive}
    if isinstance(pick.start, dict) and (idle := runners.get(slot.host.key)):
        index, runner = idle[0]
        entry = {
            "key": hold.key,
            "session": pick.request.session,
            "serial": pick.request.serial,
            "epoch": service.farm.epoch,
            "job": pick.start | {"copies": [runner | {"rank": 0}]},
        }
        if (started := (yield from _start(session, entry, now))) and started["state"] == "started":
            idle.popleft()
            grant |= {"started": started, "runner": index}
    return grant


def _round(session: Session, given: Message, picks: list[_Pick], now: float) -> Work[Message]:
    farm, runners = session.service.farm, given.get("runners", {})
    started, grants = [], []
    for entry in _entries(given, "starts"):
        started.append((yield from _start(session, entry, now)))
        yield

    def make_room() -> Work[None]:
        yield from _end(session, _entries(given, "ends"), now)
        _steer(farm, picks, runners)

    granted = yield from farm.pick_after(make_room(), [pick.request for pick in picks], now)
    for pick, hold in zip(picks, granted, strict=True):
        grants.append(hold and (yield from _grant(session, pick, hold, runners, now)))
        yield
    return {"op": "ok", "started": started, "grants": grants}


def _take_back(session: Session, grant: Mapping[str, str], now: float) -> Work[None]:
    """The submitter will never hear of this grant, so its job will never run."""
    farm = session.service.farm
    if hold := farm.ledger.find(session.caller.user, grant["key"]):
        for job in hold.jobs:
            owner = job.user, job.session
            yield from farm.job_control.end(job.id, owner, {0: {"reason": UNSTARTED}}, now)
        yield from farm.revoke(hold, now)


async def batch_round(session: Session, given: Message, now: float) -> Message:
    service = session.service
    picks = [await _read_pick(session, entry, now) for entry in _entries(given, "picks")]
    if service.store.problem:  # Refuse before anything is done; single calls can go on.
        await service.store.settled()
    answer = await service.run(_round(session, given, picks, now), is_brief=True)
    try:
        await service.sync()
    except RefusedError:
        for grant in filter(None, answer["grants"]):
            await service.run(_take_back(session, grant, service.now()))
        raise
    service.check_leading(service.now())
    return answer
