"""The operations on jobs: starting and ending them, and listing, finding and cancelling by id."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import msgpack
import trio

from schedload._chooser.ops.pick import with_reasons
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.jobs.control import starting_row, waiter_row
from schedload._core.jobs.job import Copy, TrackedJob
from schedload._core.request import WHOLE_FARM
from schedload._core.work import Work, collect
from schedload._model.errors import AuthError, RefusedError
from schedload._model.job_frames import read_ending
from schedload._model.job_ids import first_try
from schedload._model.messages import CancelRow, HistoryRow, JobRow, JobState, Started
from schedload._model.units import parse_count
from schedload._wire import Message

# Less than the 3 s after which a client turns to a standby.
_LONGEST_POLL_SECONDS = 1
# A job's record may grow to over three times its start, and etcd takes 1.5 MiB at once.
_MOST_ETCD_BYTES = 350_000


def start(session: Session, given: Message, now: float) -> Work[tuple[Started, bool]]:
    """Return the answer, and whether the store must have the job before it is sent."""
    farm, user = session.service.farm, session.caller.user
    key, origin, job = given["key"], (given["session"], given["serial"]), given["job"]
    if session.service.settings.etcd and len(msgpack.packb(job)) > _MOST_ETCD_BYTES:
        raise RefusedError("with etcd, a job can have about 3,000 copies, or fewer with logs")
    started = yield from farm.job_control.start(user, key, origin, given["epoch"], job, now)
    hold = farm.ledger.find(user, key)
    # Any other job can do without the store: its submitter claims it after a restart.
    return started, bool(hold and (hold.exclusive or job.get("detached")))


async def start_job(session: Session, given: Message, now: float) -> Message:
    service = session.service
    started, needs_store = await service.run(start(session, given, now))
    if started["state"] == "started":
        service.flush()
        try:
            await service.store.settled()
        except RefusedError:
            if needs_store:
                raise
        service.check_leading(service.now())
    return {"op": "ok", **started}


async def start_failed(session: Session, given: Message, now: float) -> None:
    farm = session.service.farm
    hold = farm.ledger.find(session.caller.user, given["key"])
    if hold and given["rank"] < len(hold.slots):
        farm.start_failed(hold, given["rank"], now)
        session.service.flush()


def end(session: Session, given: Message, now: float) -> Work[None]:
    read = ((parse_count(one.get("rank"), "rank"), read_ending(one)) for one in given["endings"])
    endings = dict((yield from collect(read, 30)))
    owner = session.caller.user, given["session"]
    yield from session.service.farm.job_control.end(given["id"], owner, endings, now)


async def end_job(session: Session, given: Message, now: float) -> None:
    await session.service.run(end(session, given, now))
    session.service.flush()


async def ps(session: Session, given: Message, now: float) -> None:
    """Running jobs, then those that are starting, then the waiters in their order, then plans."""
    farm, user, name = session.service.farm, given.get("user"), given.get("family")

    def is_wanted(its_user: str, job_id: str | None) -> object:
        is_named = job_id and (name is None or f"{job_id}.".startswith(f"{name}."))
        return is_named and user in (None, its_user)

    control, selection = farm.job_control, await session.read_selection(given)
    running, starting = control.running(), await session.run_read_only(control.starting())
    if selection == WHOLE_FARM:
        waiters = await session.run_read_only(farm.queue.in_order())
    else:
        listings, waiters = farm.listings, []
        # A job on a host that is down is listed too.
        is_selected = farm.is_selected(selection)
        hosts = (host.key if is_selected(host) else "" for host in listings.considered(selection))
        keys = set(await session.run_read_only(collect(hosts, 10)))
        starting = [hold for hold in starting if any(one.host.key in keys for one in hold.slots)]
        running = [job for job in running if any(one.host.lower() in keys for one in job.copies)]
    # The ids of the plans that have a row for one of their jobs.
    listed: set[str | None] = set()

    def with_notes(row: JobRow) -> JobRow:
        listed.update((first_try(row["id"], row["batch"]), row["batch"]))
        plan = control.plans.by_id.get(row["batch"] or first_try(row["id"], None))
        return {**row, **plan.notes} if plan and plan.submitter.user == row["user"] else row

    await session.send_rows(
        {**with_notes(control.running_row(job, now)), **({"logs": job.logs} if name else {})}
        if is_wanted(job.user, job.id)
        else None
        for job in running
    )
    await session.send_rows(
        with_notes(starting_row(hold)) if is_wanted(hold.user, hold.request.job_id) else None
        for hold in starting
    )
    waiting = await with_reasons(
        session, waiters, lambda request: is_wanted(request.caller.user, request.job_id)
    )
    await session.send_rows(with_notes(waiter_row(*one, now)) for one in waiting)
    await session.send_rows(
        with_notes(control.plan_row(plan, now))
        if is_wanted(plan.submitter.user, plan.id) and plan.is_waiting and plan.id not in listed
        else None
        for plan in (list(control.plans.by_id.values()) if selection == WHOLE_FARM else ())
    )


def ended_state(row: HistoryRow | None) -> JobState:
    if not row:
        return {"state": "unknown", "logs": []}
    state: JobState = {
        "state": "ended",
        "logs": row["logs"],
        "status": row["status"],
        "reason": row["reason"],
        "cancelled_by": row["cancelled_by"],
        "message": row["message"],
        "elapsed": row["elapsed"],
        "hostnames": row["hostnames"][:1],
    }
    return state | {"spool": row["spool"]} if "spool" in row else state


async def state_of(service: Service, name: str, *, of_last_try: bool) -> JobState:
    def live() -> JobState | None:
        return service.farm.job_control.state_of(name, trio.current_time())

    def is_certain(state: JobState) -> bool:
        return state["state"] != "away" or "away" in state

    # Submitters have yet to say that they are waiting.
    with trio.move_on_after(_LONGEST_POLL_SECONDS * 2):
        while service.farm.is_settling and not live():
            await trio.sleep(0.05)
    if (state := live()) and is_certain(state):
        return state
    try:
        row, batch_user = await service.history.find(name, of_last_try=of_last_try)
    except RefusedError:
        if state:
            return state
        raise
    if batch_user and not row:
        service.farm.job_control.recall_batch(name, batch_user, trio.current_time())
    if (state := live()) and (is_certain(state) or not row):
        return state
    return (not row and service.farm.job_control.state_out_of_line(name)) or ended_state(row)


async def find_job(session: Session, given: Message, now: float) -> Message:
    """With `seconds`, wait up to that long for it to end."""
    service, seconds = session.service, min(given.get("seconds", 0), _LONGEST_POLL_SECONDS)
    if seconds and service.farm.job_control.state_of(given["id"], now):
        await service.history.await_ending(given["id"], seconds)
    state = await state_of(service, given["id"], of_last_try="." not in given["id"])
    if service.farm.job_control.may_run(given["id"]):
        state["may_run"] = True
    return {"op": "ok", **state}


def _cancel_row(service: Service, job: TrackedJob, copy: Copy, *, is_supervised: bool) -> CancelRow:
    reporter = service.reporters.get(copy.host.lower())
    row: CancelRow = {
        **copy.start,
        "id": job.id,
        "host": copy.host,
        "address": copy.address,
        "obstacle": None,
    }
    if not is_supervised:
        row["obstacle"] = "unsupervised"
    elif not (reporter and reporter.host.answering and reporter.host.job_socket):
        row["obstacle"] = "silent_host"
    return row


def _signal(service: Service, jobs: list[TrackedJob], name: str) -> Iterator[CancelRow]:
    """Send the signal to each copy that it can reach, as that copy's row is taken."""
    for job in jobs:
        for copy in job.unended:
            row = _cancel_row(service, job, copy, is_supervised=copy.takes_signals)
            if copy.ending:  # Its reporter is back, but cannot see it.
                row["obstacle"] = row["obstacle"] or "unsupervised"
            if not row["obstacle"]:
                service.farm.job_control.signal(job, copy, name)
                service.flush()
            yield row


def _check_whose(session: Session, name: str, user: str, action: str) -> None:
    if user != session.caller.user and not session.caller.admin:
        raise AuthError(
            f"{name} is {user}'s; only they or an administrator may {action} it", cause="not_admin"
        )


async def promote(session: Session, given: Message, now: float) -> None:
    service, name = session.service, given["id"]
    control = service.farm.job_control
    user = control.user_of(name) or control.user_of(name.partition(".")[0])
    if user:
        _check_whose(session, name, user, "promote")
    control.promote(name, user or "", now)
    await service.commit()


async def cancel(session: Session, given: Message, now: float) -> None:
    """List the copies that still run, after waiting up to `seconds` for one of them to end.

    With a `signal`, only send that.
    """
    service, seconds = session.service, min(given.get("seconds", 0), _LONGEST_POLL_SECONDS)
    name, caller = given["id"], session.caller
    control = service.farm.job_control
    if control.plans.batch_of(name) and "signal" not in given and not control.user_of(name):
        with suppress(RefusedError):
            if not (await service.history.find(name, of_last_try=True))[0]:
                control.recall_line(name, now)
    if (user := control.user_of(name)) is None:
        if given.get("ahead"):
            control.cancel_ahead(name, caller)
            await service.commit()
        return
    _check_whose(session, name, user, "cancel")
    jobs = [job for job in control.unended(name) if job.user == user]
    if "signal" in given:
        if jobs:
            session.audit("signal", f"sent {given['signal']} to {name} of {user}")
        await session.send_rows(_signal(service, jobs, given["signal"]))
        return
    if await service.run(control.cancel(name, caller.user, jobs, now, given.get("grace"))):
        session.audit("cancel", f"cancelled {name} of {user}")
    with suppress(RefusedError):  # It is cancelled, and the store is mended when it can be.
        await service.commit()
    if seconds and (running := control.unended(name)):
        await service.history.await_ending(running[0].id, seconds)
    await session.send_rows(
        _cancel_row(service, job, copy, is_supervised=copy.is_supervised)
        for job in control.unended(name)
        for copy in job.unended
        if job.user == user
    )
