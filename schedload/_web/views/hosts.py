"""The farm, and one host."""

from __future__ import annotations

from functools import partial
from typing import Any

from schedload._client.api import ChooserApi
from schedload._model.fields import unit_of
from schedload._model.units import DAY
from schedload._web.host_table import summarise
from schedload._web.look import Look
from schedload._web.views.jobs import first, latest_ended
from schedload._web.views.usage import spans

_MOST_ENDED = 10
_MOST_PROCESSES = 20
_PROCESSES_SECONDS = 5


async def farm(look: Look) -> dict[str, Any]:
    count = partial(look.api.listing, "holds", {}, limit=0)
    counts = await look.fetch("counts", count, rests=False)
    changes = (await look.hosts()).changes(look.query.get("cursor", ""))
    return changes | {"held": counts["held"], "waiting": counts["waiting"]}


async def host(look: Look) -> dict[str, Any]:
    fields, api = (await look.hosts()).find(look.query.get("name", "")), look.api
    name = fields["hostname"]
    since = look.query.get("since", "1d")
    jobs, bookings = await look.jobs(), await look.reservations()

    async def busiest(api: ChooserApi, user: str | None) -> list[Any]:
        return await api.processes({"host": name}, _MOST_PROCESSES)

    has_gpus = fields.get("gpus") and not fields.get("down")
    gpus = await look.fetch(("gpus", name), partial(api.gpus, host=name)) if has_gpus else []
    return {
        "fields": fields,
        "units": {name: unit_of(name, value) for name, value in fields.items()},
        "summary": summarise(fields)._asdict(),
        "running": first([job for job in jobs if name in job["hostnames"]]),
        "ended": first(await look.optional(latest_ended(look, DAY, _MOST_ENDED, host=name))),
        "reservations": [row for row in bookings if row["hostname"] == name],
        "gpus": gpus,
        "processes": await look.rows(("processes", name), busiest, "pid", _PROCESSES_SECONDS),
        "series": await look.optional(spans(look, since, None, "host", name, in_steps=True)),
    }
