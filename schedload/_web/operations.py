"""The API's operations that take a body or change something. Each is of the protocol layer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from schedload._client.api import ChooserApi
from schedload._client.changes import RESERVE_SELECTION, Changes, notes_in, rows_in
from schedload._client.local_times import local_sentence
from schedload._client.requests import hold_defaults, picked
from schedload._client.times import parse_period
from schedload._jobs import following
from schedload._jobs.cancel import cancel
from schedload._model.errors import AuthError, Error, UsageError
from schedload._model.messages import Release
from schedload._views.listing import Values
from schedload._web.inputs import reading
from schedload._wire import Message

# The machine that rweb runs on is not the caller's.
_NO_FAVOUR: dict[str, Any] = {"favor_host": None}
_BRIEFLY = 0.001


async def best(api: ChooserApi, values: Values) -> dict[str, Any]:
    # One that waits needs a free CPU, even for a try outside the queue.
    return picked(
        await api.pick(_NO_FAVOUR | values | ({"allow_none": True} if "waited" in values else {}))
    )


async def explain(api: ChooserApi, values: Values) -> Message:
    return await api.explain(**_NO_FAVOUR | values)


async def hold(api: ChooserApi, values: Values) -> dict[str, Any]:
    return await best(api, hold_defaults() | values)


async def renew_hold(api: ChooserApi, values: Values) -> None:
    await api.ask("hold_renew", **values)


async def release_hold(api: ChooserApi, values: Values) -> Release:
    if values.get("force") and "outcome" in values:
        raise UsageError("give only one of force and outcome")
    key, answer = values["key"], await api.release_key(**values)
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
def _reporting(api: ChooserApi) -> Iterator[Changes]:
    """Some hosts may be booked though others fail. The error then has the ids, to end those by."""
    made: list[Message] = []

    def on_done(answers: list[Message]) -> None:
        made.extend(rows_in(answers))
        for note in notes_in(answers):
            api.warn(note)

    try:
        yield Changes(api, on_done)
    except Error as error:
        if made:
            others = ", ".join(f"{row['hostname']} ({row['id']})" for row in made)
            error.args = (local_sentence(error.args[0], f"\nthese succeeded, and stand: {others}"),)
        raise


async def reserve(api: ChooserApi, values: Values) -> list[Message]:
    if values.keys().isdisjoint(("host", "count", *RESERVE_SELECTION)):
        raise UsageError("name a host, or give classes, match, pool or count", field="host")
    if values.pop("waited", None) is not None and not values["wait"]:
        values["wait"] = _BRIEFLY  # Without a wait, a named host would be taken from its user.
    with _reporting(api) as changes:
        return await changes.reserve(**await _with_times(changes, values))


async def drain(api: ChooserApi, values: Values) -> list[Message]:
    if "host" not in values:
        raise UsageError("name a host", field="host")
    with _reporting(api) as changes:
        return await changes.drain(**await _with_times(changes, values))


async def change_booking(api: ChooserApi, values: Values) -> list[Message]:
    with _reporting(api) as changes:
        return await changes.change(
            values["id"], *map(values.get, ("comment", "duration", "from", "until"))
        )


async def release_booking(api: ChooserApi, values: Values) -> None:
    await Changes(api).release(id=values["id"])


async def cancel_job(api: ChooserApi, values: Values) -> dict[str, bool]:
    """With no ssh: a login would be as the user who runs rweb, and not as the caller."""
    before = await following.state_of(api, values["id"])
    await cancel(api, [values["id"]], None)
    after = await following.state_of(api, values["id"])
    ended_by_itself = after["state"] == "ended" and not after["cancelled_by"]
    return {"cancelled": before["state"] != "ended" and not ended_by_itself}


async def promote_job(api: ChooserApi, values: Values) -> None:
    await api.promote(values["id"])
