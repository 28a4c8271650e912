"""The operations that change a host. Each returns once the change is durable and visible."""

from __future__ import annotations

import trio

from schedload._chooser.ops.pick import pick
from schedload._chooser.session import Session
from schedload._core.bookings.desk import HostEvent
from schedload._core.bookings.words import in_words, notice
from schedload._core.hosts.state import HostState
from schedload._model.errors import RefusedError
from schedload._model.units import DAY
from schedload._wire import Message

# A hold with no owner must have a hold time, so one that should last for ever gets this.
_UNTRACKED_SECONDS = 3650 * DAY


async def set_fields(op: str, session: Session, given: Message, now: float) -> None:
    reporter = session.service.reporter_of(given["host"])
    await reporter.ask({"op": op, "fields": given["fields"]})
    changes = ", ".join(
        f"unset {name}" if value is None else f"{name}={value}"
        for name, value in given["fields"].items()
    )
    session.audit(op, f"did {op} on {reporter.host.name}: {changes}")


async def _mark_untracked(session: Session, host: HostState, key: str, given: Message) -> None:
    """Keep a fixed load and a comment in a hold, for a PID that its reporter does not follow."""
    service, user, pid = session.service, session.caller.user, given["pid"]
    old = service.farm.ledger.find(user, key)
    load = given.get("load", old.slots[0].load if old else 0)
    comment = given.get("comment", old.request.comment if old else "")
    if load or given.get("comment"):
        part = {"host": host.name, "hold_load": load, "allow_reserved": True}
        options = {"hold_key": key, "hold_time": _UNTRACKED_SECONDS, "comment": comment}
        options |= {"parts": [part], "time_limit": 0} | ({} if host.real else {"fixed_pid": pid})
        await pick(session, options, trio.current_time())
    elif old:
        await service.run(service.farm.release(user, key, trio.current_time()))
        await service.commit()
    elif "load" in given and (others := service.farm.users_of_key(key)):
        raise RefusedError(
            f"that fixed load is {others[0]}'s; an administrator can end it with"
            f" `rschedule hold_release {key} --user {others[0]}`"
        )


async def annotate(
    op: str, what: str, session: Session, given: Message, now: float
) -> Message | None:
    """Give a process a fixed load or a comment. `what` is the argument that has it."""
    caller, reporter = session.caller, session.service.reporter_of(given["host"])
    host, pid = reporter.host, given["pid"]
    mark, is_tracked = {"pid": pid, what: given[what]}, host.fields.get("pid_track") != 0
    key = f"fixed-{pid}-{host.name[:100]}"
    if session.service.farm.ledger.find(caller.user, key) or not (is_tracked or host.real):
        await _mark_untracked(session, host, key, mark)
    elif op == "fixed_load" and not host.real:
        return {"op": "ok", "fake": host.name}  # The caller follows its own process.
    else:
        owner = None if caller.admin else caller.user
        try:
            await reporter.ask({"op": op, **mark, "req_host": caller.host, "owner": owner})
        except RefusedError as error:
            if is_tracked or error.cause != "no_process":
                raise
            await _mark_untracked(session, host, key, mark)
    session.audit(op, f"set the {what} of process {pid} on {host.name}: {given[what]}")
    return None


async def health_reset(session: Session, given: Message, now: float) -> None:
    service, key = session.service, given["host"]
    name = service.farm.table.name_of(key)
    apps = await service.run(service.farm.reset_records(key, given.get("app"), now))
    if "app" in given and not apps:
        raise RefusedError(f"{name} has no record for app {given['app']}")
    await service.commit()
    session.audit("health_reset", f"reset the records of {name} for {', '.join(apps) or 'no app'}")


async def forget(session: Session, given: Message, now: float) -> Message:
    service, farm, key = session.service, session.service.farm, given["host"]
    name = farm.table.name_of(key)
    if key in service.reporters:
        raise RefusedError(f"{name} is up; stop its reporter first")
    if farm.membership.left_at.get(key) is None:
        raise RefusedError(f"{name} was up when this chooser last ran; give it 30 s to return")
    dropped = [in_words(one) for one in farm.calendar.by_host.get(key, ())]
    await service.run(farm.forget(key, now))
    for booking in dropped:
        service.record("unbook", name, session.caller.user, booking)
    session.record(HostEvent("forget", name, "", f"forgot {name}"))
    await service.sync()
    notices = [
        notice("booking_cancelled", f"{name} had ", one, ", which is cancelled") for one in dropped
    ]
    return {"op": "ok", "notices": notices}
