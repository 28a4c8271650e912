"""The API's operations that take a body or change something. Each is of the protocol layer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from schedload._cli.call import Call
from schedload._cli.commands.picks import hold_defaults, picked, release_key
from schedload._client.changes import RESERVE_SELECTION, Changes, notes_in, rows_in
from schedload._client.local_times import local_sentence
from schedload._client.times import parse_period
from schedload._jobs.cancel import cancel
from schedload._model.errors import AuthError, Error, UsageError
from schedload._model.messages import Release
from schedload._web.inputs import reading
from schedload._wire import Message

# The machine that rweb runs on is not the caller's.
_NO_FAVOUR: dict[str, Any] = {"favor_host": None}


async def best(call: Call) -> dict[str, Any]:
    return picked(await call.api.pick(_NO_FAVOUR | call.values))


async def explain(call: Call) -> Message:
    return await call.api.explain(**_NO_FAVOUR | call.values)


async def hold(call: Call) -> dict[str, Any]:
    return picked(await call.api.pick(hold_defaults() | call.values))


async def release_hold(call: Call) -> Release:
    key, answer = call.argument, await release_key(call)
    if others := " and ".join(answer.get("others", ())):
        raise AuthError(f"the key {key} belongs to {others}; an administrator can name the user")
    return {"released": answer["released"], "jobs": answer.get("jobs", [])}


async def _with_times(changes: Changes, body: dict[str, Any]) -> dict[str, Any]:
    """The library's keywords for a body. Each time is read alone, so that an error can name it."""
    given = dict(body)
    now = await changes.now() if body.keys() & {"from", "until"} else None
    with reading("from"):
        start, _ = parse_period(given.pop("from", None), None, ("from", "until"), now=now)
    with reading("until"):
        _, until = parse_period(start, given.get("until"), ("from", "until"), now=now)
    return given | {"start": start, "until": until}


@contextmanager
def _reporting(call: Call) -> Iterator[Changes]:
    """Some hosts may be booked though others fail. The error then has the ids, to end those by."""
    made: list[Message] = []

    def on_done(answers: list[Message]) -> None:
        made.extend(rows_in(answers))
        for note in notes_in(answers):
            call.api.warn(note)

    try:
        yield Changes(call.api, on_done)
    except Error as error:
        if made:
            others = ", ".join(f"{row['hostname']} ({row['id']})" for row in made)
            error.args = (local_sentence(error.args[0], f"\nthese succeeded, and stand: {others}"),)
        raise


async def reserve(call: Call) -> list[Message]:
    if not call.given("host", "count", *RESERVE_SELECTION):
        raise UsageError("name a host, or give classes, match, pool or count", field="host")
    with _reporting(call) as changes:
        return await changes.reserve(**await _with_times(changes, call.values))


async def drain(call: Call) -> list[Message]:
    if "host" not in call.values:
        raise UsageError("name a host", field="host")
    with _reporting(call) as changes:
        return await changes.drain(**await _with_times(changes, call.values))


async def release_booking(call: Call) -> None:
    await Changes(call.api).release(id=call.argument)


async def cancel_job(call: Call) -> None:
    """With no ssh: a login would be as the user who runs rweb, and not as the caller."""
    await cancel(call.api, [call.argument], None)
