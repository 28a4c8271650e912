"""Changing one host or many, and reserving and draining them."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from schedload._client import requests, steps
from schedload._client.api import ChooserApi
from schedload._client.times import parse_period, with_local_times
from schedload._model.addresses import format_address
from schedload._model.errors import Error, RefusedError, UsageError, error_from_frame
from schedload._model.fields import without_nil
from schedload._model.text import some_of
from schedload._model.units import format_duration, parse_switch, parse_wait
from schedload._system.ids import new_id

if TYPE_CHECKING:
    from schedload._client.keyword_types import Hosts
    from schedload._client.rpc import OnWaiting
    from schedload._model.messages import ReservationRow
    from schedload._wire import Message

    # It is given the answers of the hosts that were changed, even if others then raise an error.
    OnDone = Callable[[list[Message]], None]

_POLL_SECONDS = 0.25
_MOST_NAMED = 10


def _failure(failed: list[Message], count: int) -> Error:
    """A line for each host that failed, or for all that failed alike."""
    by_message: dict[str, list[str]] = defaultdict(list)
    for row in failed:
        by_message[row["message"]].append(row["hostname"])
    lines = [f"{', '.join(hosts)}: {message}" for message, hosts in by_message.items()]
    code = failed[0]["code"] if len({row["code"] for row in failed}) == 1 else "refused"
    message = "\n".join([f"{len(failed)} of {count} hosts failed", *lines])
    return error_from_frame({"code": code, "message": with_local_times(message)})


async def _send(
    api: ChooserApi, request: Message, on_done: OnDone | None, on_waiting: OnWaiting | None = None
) -> list[Message]:
    """Each host's answer, with its `hostname` if the request gave one."""
    try:
        answer = await api.change(request, on_waiting)
    except Error as error:
        error.args = (with_local_times(error.args[0]),)
        raise
    answers: list[Message] = answer["rows"] or [answer | {"hostname": request["host"]}]
    done = [one for one in answers if one["op"] == "ok"]
    for one in done:
        if "warning" in one:
            api.warn(with_local_times(one["warning"]))
    failed = [one for one in answers if one["op"] != "ok"]
    if done and failed and request.get("if_free"):  # As a lock, it takes all or none.
        await cancel_booking(api, request["id"])
        done = []
    if done and request.get("from") and not answer["welcome"]["replicated"]:
        _warn_of_standbys(api)
    if on_done:
        on_done(done)
    if failed:
        raise _failure(failed, len(answers))
    return done


def _warn_of_standbys(api: ChooserApi) -> None:
    if len(api.choosers.connection.addresses) > 1 and (address := api.choosers.current):
        api.warn(
            f"only the chooser at {format_address(address)} knows of this booking until it starts,"
            " since the choosers do not share a store"
        )


async def change_hosts(
    api: ChooserApi, op: str, host: Hosts | None, on_done: OnDone | None = None, **arguments: object
) -> list[Message]:
    """None is this machine."""
    return await _send(
        api, {"op": op, "host": api.here if host is None else host, **arguments}, on_done
    )


async def cancel_booking(api: ChooserApi, name: str) -> None:
    await _send(api, {"op": "cancel_booking", "id": name}, None)


def _period(comment: str | None, duration: object, start: object, until: object) -> Message:
    if duration is not None and until is not None:
        raise UsageError("give only one of until and duration")
    name = None if start is None else new_id()
    start, until = parse_period(start, until)
    return {"comment": comment, "duration": duration, "from": start, "until": until, "id": name}


def _rows(answers: list[Message]) -> list[ReservationRow]:
    return [one["reservation"] for one in answers if "reservation" in one]


async def reserve(
    api: ChooserApi,
    selection: Mapping[str, Any],
    *,
    comment: str | None,
    duration: object,
    start: object,
    until: object,
    if_free: bool,
    count: int | None,
    wait: object,
    on_done: OnDone | None = None,
    on_waiting: OnWaiting | None = None,
) -> list[ReservationRow]:
    """Reserve every host that is named. With more of a selection, or a `count`, choose them."""
    request = _period(comment, duration, start, until)
    part = without_nil(requests.split(selection)[0])
    seconds = parse_wait(wait or 0, "wait")
    if count is None and part.keys() <= {"host"}:
        host = part.setdefault("host", api.here)
        if not seconds:
            if parse_switch(if_free, "if_free"):
                request |= {"if_free": True, "id": new_id()}
            return _rows(await change_hosts(api, "reserve", host, on_done, **request))
        request["each"] = True
    if callable(part.get("match")):
        raise UsageError("reserve cannot use a function as its match; write an expression")
    request |= {"op": "reserve_best", "id": new_id(), "count": count, "wait": seconds}
    return _rows(await _send(api, request | part, on_done, on_waiting))


async def drain(
    api: ChooserApi,
    host: Hosts | None,
    *,
    comment: str | None,
    duration: object,
    start: object,
    until: object,
    wait: object,
    on_done: OnDone | None = None,
    on_running: Callable[[str], None] | None = None,
) -> list[ReservationRow]:
    request, seconds = _period(comment, duration, start, until), parse_wait(wait or 0, "wait")
    if waits := wait is not None and wait is not False:
        # A chooser that is too old to wait on must refuse before anything is drained.
        await api.reservations({"host": api.here if host is None else host})
    rows = _rows(await change_hosts(api, "drain", host, on_done, **request))
    if waits:
        await _await_idle(api, rows, seconds, on_running)
    return rows


async def _await_idle(
    api: ChooserApi,
    drains: list[ReservationRow],
    seconds: float,
    on_running: Callable[[str], None] | None,
) -> None:
    """Return once each host is drained and nothing is held on it."""
    give_up_at = time.monotonic() + seconds
    left = {row["hostname"]: row for row in drains}
    while True:
        rows = [
            row for row in await api.reservations({"host": list(left)}) if row["kind"] == "drain"
        ]
        ids, now = {row["id"] for row in rows}, time.time()
        present = {row["hostname"]: row for row in rows if row["from"] <= now}
        for name, booked in list(left.items()):
            if booked["from"] > now and booked["id"] in ids:
                continue  # It has yet to start.
            if name not in present:
                raise RefusedError(f"the drain of {name} has ended before its jobs")
            if not any(one["key"] for one in present[name]["running"]):
                del left[name]
        if not left:
            return
        busy = some_of(list(left), _MOST_NAMED)
        if time.monotonic() >= give_up_at:
            raise RefusedError(
                f"after {format_duration(seconds)}, still waiting for {busy}; the drain stays, and"
                " `rschedule reservations` shows what runs there"
            )
        if on_running:
            on_running(f"waiting for {busy}")
        await steps.sleep(
            max(0, min(_POLL_SECONDS + len(left) / 1000, give_up_at - time.monotonic()))
        )
