"""`batch_round`: many starts, ends and picks of one submitter, with one write to the store."""

from __future__ import annotations

from schedload._chooser.ops import holds, jobs
from schedload._chooser.ops.arguments import END_JOB, HOLD_RELEASE, REQUEST, START_JOB, parse_maps
from schedload._chooser.ops.pick import granted, granted_slot
from schedload._chooser.session import Session
from schedload._core.holds.hold import Hold
from schedload._core.request import Request, check_request
from schedload._core.work import Work
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.keywords import MAX_IN_A_ROUND
from schedload._model.messages import Started
from schedload._wire import Message


def parse_entries(value: object, what: str) -> list[Message]:
    if len(entries := parse_maps(value, what)) > MAX_IN_A_ROUND:
        raise UsageError(f"a round has at most {MAX_IN_A_ROUND} {what}")
    return entries


def _entries(given: Message, name: str) -> list[Message]:
    """The round's starts, ends or picks, each as the unchecked frame of a single call."""
    return [entry | {"session": given["session"]} for entry in given.get(name, ())]


async def _read_pick(session: Session, entry: Message, now: float) -> Request:
    request = await session.read_request(REQUEST.read(entry, "a pick"), now)
    check_request(request)
    if not request.key or sum(part.slots for part in request.parts) > 1:
        raise UsageError("each pick of a round needs a hold_key, and takes one slot")
    return request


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
        if "key" in entry:
            yield from holds.release(session, HOLD_RELEASE.read(entry, "an end"), now)


def _grant(session: Session, hold: Hold) -> Message:
    if session.service.metrics:
        session.service.metrics.answered("granted")
    return granted(hold, [granted_slot(hold.slots[0])])


def _round(session: Session, given: Message, picks: list[Request], now: float) -> Work[Message]:
    started = []
    for entry in _entries(given, "starts"):
        started.append((yield from _start(session, entry, now)))
        yield
    make_room = _end(session, _entries(given, "ends"), now)
    found = yield from session.service.farm.pick_after(make_room, picks, now)
    grants = [hold and _grant(session, hold) for hold in found]
    return {"op": "ok", "started": started, "grants": grants}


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
            if hold := service.farm.ledger.find(session.caller.user, grant["key"]):
                await service.run(service.farm.revoke(hold, service.now()))
        raise
    service.check_leading(service.now())
    return answer
