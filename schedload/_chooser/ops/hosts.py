"""The operations that change a host. Each returns once the change is durable and visible."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from schedload._chooser.ops.pick import pick
from schedload._chooser.reporter import Reporter
from schedload._chooser.session import Session, arguments
from schedload._core.bookings.words import in_words, notice
from schedload._core.hosts.state import HostState
from schedload._model import keywords
from schedload._model.errors import RefusedError
from schedload._model.fields import check_settable
from schedload._model.text import parse_name, parse_text
from schedload._model.units import DAY

if TYPE_CHECKING:
    from schedload._wire import Message

_ARGUMENTS: dict[str, keywords.Parser] = {
    "host": keywords.parse_host,
    "comment": parse_text,
    "fields": lambda value, _: check_settable(value),
    "pid": keywords.bounded(1, 2**31),
    "load": keywords.parse_load,
    "app": parse_name,
}
_DONE = {"op": "ok"}
# A hold with no owner must have a time.
_UNTRACKED_SECONDS = 3650 * DAY


def connected_reporter(session: Session, name: str) -> Reporter:
    listings = session.service.farm.listings
    key = listings.resolve(name)
    if key not in session.service.reporters:
        raise RefusedError(
            f"the reporter of {listings.names[key]} is not connected; start it first"
        )
    return session.service.reporters[key]


async def set_fields(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("change a host's fields")
    given = arguments(frame, _ARGUMENTS, "host", "fields")
    reporter = connected_reporter(session, given["host"])
    await reporter.ask({"op": frame["op"], "fields": given["fields"]})
    changes = ", ".join(
        f"unset {name}" if value is None else f"{name}={value}"
        for name, value in given["fields"].items()
    )
    session.audit(frame["op"], f"did {frame['op']} on {reporter.host.name}: {changes}")
    return _DONE


async def _mark_untracked(session: Session, host: HostState, key: str, given: Message) -> None:
    """Keep a fixed load and a comment in a hold, for a PID that nobody follows."""
    service, user, pid = session.service, session.caller.user, given["pid"]
    old = service.farm.find_hold(user, key)
    load = given.get("load", old.slots[0].load if old else 0)
    comment = given.get("comment", old.request.comment if old else "")
    if load or given.get("comment"):
        part = {"host": host.name, "hold_load": load, "allow_reserved": True}
        frame = {"hold_key": key, "hold_time": _UNTRACKED_SECONDS, "comment": comment}
        frame |= {"parts": [part], "fixed_pid": None if host.real else pid, "time_limit": 0}
        await pick(session, frame, trio.current_time())
    elif old:
        await service.run(service.farm.release(user, key, trio.current_time()))
        await service.commit()
    elif "load" in given and (others := service.farm.users_of_key(key)):
        raise RefusedError(
            f"that fixed load is {others[0]}'s; an administrator can end it with"
            f" `rschedule hold_release {key} --user {others[0]}`"
        )


async def annotate(session: Session, frame: Message, now: float) -> Message:
    op, caller = frame["op"], session.caller
    what = "load" if op == "fixed_load" else "comment"
    given = arguments(frame, _ARGUMENTS, "host", "pid", what)
    reporter = connected_reporter(session, given["host"])
    host, pid = reporter.host, given["pid"]
    mark, is_tracked = {"pid": pid, what: given[what]}, host.fields.get("pid_track") != 0
    key = f"fixed-{pid}-{host.name[:100]}"
    if session.service.farm.find_hold(caller.user, key) or not (is_tracked or host.real):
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
    return _DONE


async def health_reset(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("reset a track record")
    given, farm = arguments(frame, _ARGUMENTS, "host"), session.service.farm
    key = farm.listings.resolve(given["host"])
    apps = await session.service.run(farm.reset_records(key, given.get("app"), now))
    if "app" in given and not apps:
        raise RefusedError(f"{farm.listings.names[key]} has no record for app {given['app']}")
    await session.service.commit()
    session.audit(
        "health_reset",
        f"reset the records of {farm.listings.names[key]} for {', '.join(apps) or 'no app'}",
    )
    return _DONE


async def forget(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("forget a host")
    service, listings = session.service, session.service.farm.listings
    key = listings.resolve(arguments(frame, _ARGUMENTS, "host")["host"], exactly=True)
    name = listings.names[key]
    if key in service.reporters:
        raise RefusedError(f"{name} is up; stop its reporter first")
    if listings.left_at(key) is None:
        raise RefusedError(f"{name} was up when this chooser last ran; give it 30 s to return")
    dropped = [in_words(one) for one in service.farm.calendar.by_host.get(key, ())]
    await service.run(service.farm.forget(key, now))
    for booking in dropped:
        service.record("unbook", name, session.caller.user, booking)
    session.audit("forget", f"forgot {name}")
    service.record("forget", name, session.caller.user)
    await service.sync()
    notices = [
        notice("booking_cancelled", f"{name} had ", one, ", which is cancelled") for one in dropped
    ]
    return {"op": "ok", "notices": notices}
