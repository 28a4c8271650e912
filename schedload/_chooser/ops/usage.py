"""The report of use over a time, from this chooser's own samples."""

from __future__ import annotations

import math
from typing import Any

import trio

from schedload._chooser.session import Session
from schedload._chooser.storage.usage_query import COLUMNS, UsageQuery
from schedload._model.errors import Error, UsageError, first_in
from schedload._model.usage import DEFAULT_KINDS
from schedload._wire import Message

_POLL_SECONDS = 0.5


def _query(session: Session, given: Message) -> UsageQuery:
    if ("step" in given) != ("steps" in given):
        raise UsageError("step and steps go together")
    name = given.get("name")
    kinds = [given["by"]] if "by" in given else DEFAULT_KINDS
    names = dict.fromkeys(kinds, (name,) if name else tuple[str, ...]())
    if name and "host" in names:
        names["host"] = tuple({name.lower(), *session.service.farm.table.keys_for(name)})
    since, until = given.get("since", 0), given.get("until", math.inf)
    return UsageQuery(names, float(since), until, given.get("step", 1), given.get("steps", 1))


async def _read(session: Session, query: UsageQuery) -> list[tuple[Any, ...]]:
    """Keep the client waiting meanwhile, and stop if it goes."""
    service, done = session.service, trio.Event()
    found: list[tuple[Any, ...]] | Error = []

    async def read() -> None:
        nonlocal found
        await service.sample_use(for_report=True)
        try:
            found = await service.usage.read(query)
        except Error as error:  # Raising it here could cut a keep-alive frame short.
            found = error
        done.set()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read)
            while not done.is_set():
                with trio.move_on_after(_POLL_SECONDS):
                    await done.wait()
                await session.keep_alive()
    except ExceptionGroup as group:
        raise first_in(group) from None
    if isinstance(found, Error):
        raise found
    return found


async def usage_samples(session: Session, given: Message, now: float) -> Message:
    service = session.service
    rows, hostnames = await _read(session, _query(session, given)), service.farm.table.names

    def as_map(values: tuple[Any, ...]) -> Message:
        row = {key: value for key, value in zip(COLUMNS, values, strict=True) if value is not None}
        if row["kind"] == "host":
            row["name"] = hostnames.get(row["name"], row["name"])
        return row

    await session.send_rows(map(as_map, rows))
    return {
        "op": "ok",
        "problem": service.usage.problem,
        "epoch": service.farm.epoch,
        "replicated": service.settings.etcd is not None,
    }
