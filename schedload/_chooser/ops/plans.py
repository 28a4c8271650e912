"""`plans`: a submitter says what it has undertaken, and hears what has become of other jobs."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice

from schedload._chooser.ops.arguments import REQUEST
from schedload._chooser.ops.jobs import ended_state, state_of
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.jobs.facts import asked_facts
from schedload._core.jobs.plans import Submitter
from schedload._core.policy import DEFAULT_ACCOUNT
from schedload._core.request import Request
from schedload._model import keywords
from schedload._model.errors import Error, RefusedError
from schedload._model.job_frames import read_plan, read_plan_ending
from schedload._model.messages import JobState, PlanEnding, PlanUpdate
from schedload._wire import Message

_MOST_CANCELS_SENT = 1000


async def _update(session: Session, submitter: Submitter, update: PlanUpdate) -> None:
    service, name = session.service, update["id"]
    control, now = service.farm.job_control, service.now()
    if name not in control.plans.by_id:
        try:
            request = await session.read_request(REQUEST.read(update["request"], "a plan"), now)
        except Error:  # It will meet the same when it asks for room.
            options = keywords.read_keywords(update["request"], keywords.WIRE_HOLD)
            request = Request((), session.caller, DEFAULT_ACCOUNT, options, now)
        facts = asked_facts(request, now) | {"id": name}
    if plan := control.plans.by_id.get(name):
        if plan.submitter is submitter:
            control.plans.update(plan, update, now)
    elif {control.user_of(name), control.user_of(facts["batch"] or "")} <= {None, submitter.user}:
        control.plans.add(submitter, facts, update, now)


async def _end(service: Service, submitter: Submitter, ended: PlanEnding) -> None:
    control = service.farm.job_control
    for name in {ended.get("last", ended["id"])} if "reason" in ended else ():
        if control.user_of(name.partition(".")[0]) is None:
            with suppress(RefusedError):  # A damaged history must not cost it its status.
                row, user = await service.history.find(name)
                if (row["user"] if row else user) not in (None, submitter.user):
                    return
    earlier = None
    if "last" in ended and "status" in ended:
        with suppress(RefusedError):
            earlier = (await service.history.find(ended["last"]))[0]
    control.end_plan(ended, submitter, service.now(), earlier)


async def _outcome(service: Service, name: str) -> JobState | None:
    """None while it may yet succeed."""
    control, batch = service.farm.job_control, name.partition(".")[0]
    if control.may_run(name):
        return None
    state = await state_of(service, name, of_last_try=True)
    if state["state"] in ("waiting", "running") or "away" in state:
        return None
    is_final = state.get("status") == 0 or state.get("cancelled_by") or batch == name
    plan = control.plans.by_id.get(batch)
    return state if is_final or not (plan and plan.is_waiting) else None


async def _try_ending(service: Service, name: str) -> JobState | None:
    """None while that very try may run."""
    if service.farm.job_control.try_may_run(name):
        return None
    try:
        return ended_state((await service.history.find(name))[0])
    except RefusedError:
        return ended_state(None)


async def plans(session: Session, given: Message, now: float) -> Message:
    service, caller, get = session.service, session.caller, given.get
    control = service.farm.job_control
    submitter, is_back = control.plans.hear(
        caller.user, given["submitter"], given["session"], get("spool"), caller.host, now
    )
    answer: Message = {"op": "ok", "afresh": is_back, "awaited": {}, "tries": {}}
    known = len(submitter.plans)
    async with session.kept_alive():
        for update in map(read_plan, get("plans", ())):
            with suppress(RefusedError):  # It runs all the same, and is listed once it is in line.
                await _update(session, submitter, update)
            await service.pause()
        for ended in map(read_plan_ending, get("ended", ())):
            with suppress(RefusedError):
                await _end(service, submitter, ended)
            await service.pause()
        if get("whole") and not is_back:
            await service.run(control.end_missing(submitter, service.now()))
        if get("spool") and (get("ended") or len(submitter.plans) > known):
            with suppress(RefusedError):  # The store is mended when it can be.
                await service.sync()
        service.flush()
        for key, find in () if service.farm.is_settling else _QUESTIONS.items():
            for count, name in enumerate(get(key, ()), 1):
                with suppress(RefusedError):
                    if state := await find(service, name):
                        answer[key][name] = state | {"logs": []}
                if not count % 50:
                    await service.pause()
    answer["cancelled"] = dict(islice(submitter.cancelled.items(), _MOST_CANCELS_SENT))
    return answer | {"promoted": submitter.promoted}


_QUESTIONS = {"awaited": _outcome, "tries": _try_ending}
