"""`batch_round`: many starts, ends and picks of one submitter, with one write to the store."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from schedload._chooser.ops import holds, jobs
from schedload._chooser.ops.pick import granted_slot
from schedload._chooser.session import Session, arguments, parse_maps
from schedload._core.holds.hold import Hold
from schedload._core.request import Request, check_request
from schedload._core.work import Work
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.keywords import MAX_IN_A_ROUND
from schedload._model.text import parse_name
from schedload._model.units import parse_switch

if TYPE_CHECKING:
    from schedload._model.messages import Started
    from schedload._wire import Message

_ARGUMENTS = {"session": parse_name, "unless_others_wait": parse_switch}


def _entries(frame: Message, name: str) -> list[Message]:
    entries = parse_maps(frame.get(name, []), name)
    if len(entries) > MAX_IN_A_ROUND:
        raise UsageError(f"a round has at most {MAX_IN_A_ROUND} {name}")
    return [entry | {"op": frame["op"], "session": frame["session"]} for entry in entries]


def _start(session: Session, entries: list[Message], now: float) -> Work[list[Started | None]]:
    """None stands for an error, which `start_job` would give in full."""
    answers: list[Started | None] = []
    for entry in entries:
        try:
            answers.append((yield from jobs.start(session, entry, now))[0])
        except Error:
            answers.append(None)
        yield
    return answers


def _end(session: Session, entries: list[Message], now: float) -> Work[None]:
    for entry in entries:
        if "id" in entry:
            yield from jobs.end(session, entry, now)
        yield from holds.release(session, entry, now)
        yield


def _pick(session: Session, requests: list[Request], now: float) -> Work[list[Hold]]:
    """Stop at the first that is not granted at once, and if anyone begins to wait."""
    farm, granted = session.service.farm, []
    with suppress(Error):
        for request in requests:
            is_taken = farm.find_hold(request.caller.user, request.key or "")
            if is_taken or farm.others_wait(request.session):
                break
            if not isinstance(hold := (yield from farm.pick(request, now)), Hold):
                break
            granted.append(hold)
            yield
    return granted


async def batch_round(session: Session, frame: Message, now: float) -> Message:
    service, farm = session.service, session.service.farm
    given = arguments(frame, _ARGUMENTS, "session")
    starts, ends, picks = (_entries(frame, name) for name in ("starts", "ends", "picks"))
    requests = [await session.read_request(entry, now) for entry in picks]
    for request in requests:
        check_request(request)
        if not request.key or sum(part.slots for part in request.parts) > 1:
            raise UsageError("each pick of a round needs a hold_key, and takes one slot")
    started, granted = await service.run(_start(session, starts, now)), []
    others_wait = farm.others_wait(given["session"])
    if not (others_wait and given.get("unless_others_wait")):
        await service.run(_end(session, ends, now))
        granted = await service.run(_pick(session, requests, now))
    try:
        service.flush()
        await service.store.settled()
    except RefusedError:  # Asked singly, those that need no store still succeed.
        for hold in granted:
            await service.run(farm.revoke(hold, service.now()))
        started, granted = [None] * len(started), []
    service.check_leading(service.now())
    if service.metrics:
        for _ in granted:
            service.metrics.answered("granted")
    grants = [
        {"key": hold.key, "slots": [granted_slot(hold.slots[0])], "exclusive": hold.exclusive}
        for hold in granted
    ]
    return {"op": "ok", "started": started, "grants": grants, "others_wait": others_wait}
