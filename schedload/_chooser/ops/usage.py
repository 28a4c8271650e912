"""The report of use over a time, from this chooser's own samples."""

from __future__ import annotations

import math
from typing import Any

from schedload._chooser import metering
from schedload._chooser.session import Session
from schedload._chooser.storage.usage_query import COLUMNS, UsageQuery
from schedload._model.errors import UsageError
from schedload._model.usage import DEFAULT_KINDS
from schedload._wire import Message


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


async def usage_samples(session: Session, given: Message, now: float) -> Message:
    service, query = session.service, _query(session, given)
    async with session.kept_alive():
        await metering.bring_up_to_date(service)
        rows = await service.usage.read(query)

    def as_map(values: tuple[Any, ...]) -> Message:
        row = {key: value for key, value in zip(COLUMNS, values, strict=True) if value is not None}
        if row["kind"] == "host":
            row["name"] = service.farm.table.name_of(row["name"])
        return row

    await session.send_rows(map(as_map, rows))
    return {
        "op": "ok",
        "problem": service.usage.problem,
        "epoch": service.farm.epoch,
        "replicated": service.settings.etcd is not None,
    }
