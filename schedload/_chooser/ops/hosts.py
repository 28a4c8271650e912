"""The operations that change a host. Each returns once the change is durable and visible."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import trio

from schedload._chooser.ops.pick import pick
from schedload._chooser.reporter import Reporter
from schedload._chooser.session import Session, arguments
from schedload._core.hosts.membership import UNDRAINED
from schedload._core.hosts.state import HostState
from schedload._model import keywords
from schedload._model.errors import AuthError, RefusedError
from schedload._model.fields import DRAIN_FIELDS, RESERVATION_FIELDS, check_settable
from schedload._model.text import MAX_TEXT, parse_name, parse_text
from schedload._model.units import DAY, parse_duration, parse_positive

if TYPE_CHECKING:
    from schedload._model.fields import Fields
    from schedload._wire import Message

_ARGUMENTS: dict[str, keywords.Parser] = {
    "host": keywords.parse_host,
    "comment": parse_text,
    "duration": lambda value, what: parse_positive(parse_duration(value, what), what),
    "fields": lambda value, _: check_settable(value),
    "pid": keywords.bounded(1, 2**31),
    "load": keywords.parse_load,
    "app": parse_name,
}
_DONE = {"op": "ok"}
# The drain is in force already; this is only the wait for the reporter to store it too.
_HAND_OVER_SECONDS = 2
# A hold with no owner must have a time.
_UNTRACKED_SECONDS = 3650 * DAY


def _reporter(session: Session, name: str) -> Reporter:
    listings = session.service.farm.listings
    key = listings.resolve(name)
    if key not in session.service.reporters:
        raise RefusedError(
            f"the reporter of {listings.names[key]} is not connected; start it first"
        )
    return session.service.reporters[key]


def _closure(session: Session, names: tuple[str, ...], given: Message) -> Fields:
    """The fields of a reservation or a drain: why, who, when and until when."""
    user, now, comment = session.caller.user, time.time(), given.get("comment", "")
    text = f"{user} at {time.strftime('%d-%b %H:%M')}"
    if comment.startswith("-"):
        text = comment[1:].strip() or text
    elif comment:
        text += " " + comment
    until = round(now + given["duration"], 3) if "duration" in given else None
    return dict(zip(names, (text[:MAX_TEXT], user, int(now), until), strict=True))


async def _set_reservation(reporter: Reporter, fields: Fields) -> None:
    # The reporter checks that nobody has got in between, perhaps through another chooser.
    expect = {"reserved_by": reporter.host.stored.get("reserved_by")}
    await reporter.ask({"op": "set_stored", "fields": fields, "expect": expect})


async def reserve(session: Session, frame: Message, now: float) -> Message:
    given = arguments(frame, _ARGUMENTS, "host")
    reporter = _reporter(session, given["host"])
    host = reporter.host
    if not host.fields.get("reservable"):
        raise RefusedError(f"{host.name} is not reservable; give its reporter reservable=1")
    if not host.unreserved and host.fields.get("reserved_by") != session.caller.user:
        raise RefusedError(f"{host.name} is already reserved: {host.fields['reserved']}")
    fields = _closure(session, RESERVATION_FIELDS, given)
    await _set_reservation(reporter, fields)
    session.audit(f"reserved {host.name}: {fields['reserved']}")
    session.service.record("reserve", host.name, session.caller.user, fields["reserved"])
    return _DONE


async def release(session: Session, frame: Message, now: float) -> Message:
    reporter = _reporter(session, arguments(frame, _ARGUMENTS, "host")["host"])
    host = reporter.host
    if host.unreserved:
        return {"op": "ok", "released": False}
    holder = host.fields.get("reserved_by")
    if holder != session.caller.user and not session.caller.admin:
        raise AuthError(f"{host.name} is reserved by {holder}; ask them or an administrator")
    await _set_reservation(reporter, {**dict.fromkeys(RESERVATION_FIELDS), "reserved": 0})
    session.audit(f"released {host.name}, which {holder} had reserved")
    session.service.record("release", host.name, session.caller.user, f"{holder} had reserved it")
    return {"op": "ok", "released": True}


async def _set_drain(session: Session, name: str, fields: Fields, event: str) -> Message:
    service = session.service
    key = service.farm.listings.resolve(name)
    service.farm.set_drain(key, fields, trio.current_time())
    unstored = None
    try:
        await service.commit()
    except RefusedError as error:
        unstored = error  # Its host may still store it.
    name = service.farm.listings.names[key]
    session.audit(f"{event}ed {name}: {fields['drained'] or 'it is open'}")
    service.record(event, name, session.caller.user, fields["drained"] or "")
    reporter = service.reporters.get(key)
    if reporter and reporter.can_administer:
        with trio.move_on_after(_HAND_OVER_SECONDS):
            await service.hand_over_drain(reporter)
    if unstored and service.farm.listings.pending_drain(key):
        raise RefusedError(f"the {event} is in force, but a restart would lose it: {unstored}")
    return _DONE


async def drain(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("drain a host")
    given = arguments(frame, _ARGUMENTS, "host")
    return await _set_drain(session, given["host"], _closure(session, DRAIN_FIELDS, given), "drain")


async def undrain(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("undrain a host")
    name = arguments(frame, _ARGUMENTS, "host")["host"]
    return await _set_drain(session, name, dict(UNDRAINED), "undrain")


async def set_fields(session: Session, frame: Message, now: float) -> Message:
    session.need_admin("change a host's fields")
    given = arguments(frame, _ARGUMENTS, "host", "fields")
    reporter = _reporter(session, given["host"])
    await reporter.ask({"op": frame["op"], "fields": given["fields"]})
    changes = ", ".join(
        f"unset {name}" if value is None else f"{name}={value}"
        for name, value in given["fields"].items()
    )
    session.audit(f"did {frame['op']} on {reporter.host.name}: {changes}")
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
        frame |= {"parts": [part], "fixed_pid": None if host.real else pid}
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
    reporter = _reporter(session, given["host"])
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
            if is_tracked or not str(error).startswith("there is no process"):
                raise
            await _mark_untracked(session, host, key, mark)
    session.audit(f"set the {what} of process {pid} on {host.name}: {given[what]}")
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
        f"reset the records of {farm.listings.names[key]} for {', '.join(apps) or 'no app'}"
    )
    return _DONE
