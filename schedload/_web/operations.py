"""The API's operations that take a body or change something. Each is of the protocol layer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from schedload._cli.call import Call
from schedload._cli.commands.picks import picked, release_key
from schedload._client import changes
from schedload._client.local_times import local_sentence
from schedload._client.times import parse_period
from schedload._jobs.cancel import cancel
from schedload._model.errors import AuthError, Error
from schedload._model.messages import Release
from schedload._web.inputs import reading
from schedload._web.replies import HttpError
from schedload._wire import Message

# The machine that rweb runs on is not the caller's.
_NO_FAVOUR: dict[str, Any] = {"favor_host": None}
_CHOOSING = ("host", "classes", "match", "pool")


async def best(call: Call) -> dict[str, Any]:
    return picked(await call.api.pick(_NO_FAVOUR | call.values))


async def explain(call: Call) -> Message:
    return await call.api.explain(**_NO_FAVOUR | call.values)


async def hold(call: Call) -> dict[str, Any]:
    return picked(
        await call.api.pick({**_NO_FAVOUR, "hold_key": os.urandom(5).hex(), **call.values})
    )


async def renew(call: Call) -> dict[str, Any]:
    get = call.values.get
    await call.api.ask(
        "hold_renew", key=call.argument, hold_time=get("hold_time"), user=get("user")
    )
    return {}


async def release_hold(call: Call) -> Release:
    key, answer = call.argument, await release_key(call)
    if others := " and ".join(answer.get("others", ())):
        raise AuthError(f"the key {key} belongs to {others}; an administrator can name the user")
    return {"released": answer["released"], "jobs": answer.get("jobs", [])}


def _period(call: Call) -> dict[str, Any]:
    get = call.values.get
    with reading("from"):
        start, _ = parse_period(get("from"), None, ("from", "until"))
    with reading("until"):
        _, until = parse_period(start, get("until"), ("from", "until"))
    period = {"start": start, "until": until, "duration": get("duration")}
    return period | {"comment": get("comment"), "wait": get("wait")}


@contextmanager
def _reporting(call: Call) -> Iterator[changes.OnDone]:
    """Some hosts may be booked though others fail. The error then has the ids, to end those by."""
    made: list[Message] = []

    def on_done(answers: list[dict[str, Any]]) -> None:
        made.extend(changes.rows_in(answers))
        for note in changes.notes_in(answers):
            call.api.warn(note)

    try:
        yield on_done
    except Error as error:
        if made:
            others = ", ".join(f"{row['hostname']} ({row['id']})" for row in made)
            error.args = (local_sentence(error.args[0], f"\nthese succeeded, and stand: {others}"),)
        raise


async def reserve(call: Call) -> list[Message]:
    get = call.values.get
    selection = {name: call.values[name] for name in _CHOOSING if name in call.values}
    if not selection and "count" not in call.values:
        raise HttpError(400, "usage", "name a host, or give classes, match, pool or count", "host")
    with _reporting(call) as on_done:
        return await changes.reserve_hosts(
            call.api,
            selection,
            **_period(call),
            if_free=get("if_free", False),
            count=get("count"),
            on_done=on_done,
        )


async def drain(call: Call) -> list[Message]:
    if "host" not in call.values:
        raise HttpError(400, "usage", "name a host", "host")
    with _reporting(call) as on_done:
        return await changes.drain_hosts(
            call.api, call.values["host"], **_period(call), on_done=on_done
        )


async def release_booking(call: Call) -> dict[str, Any]:
    await changes.cancel_booking(call.api, call.argument)
    return {}


async def cancel_job(call: Call) -> dict[str, Any]:
    """With no ssh: a login would be as the user who runs rweb, and not as the caller."""
    await cancel(call.api, [call.argument], None)
    return {}
