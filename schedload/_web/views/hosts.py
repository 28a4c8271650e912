"""The farm, and one host."""

from __future__ import annotations

from functools import partial
from typing import Any

from schedload._client.api import ChooserApi
from schedload._model.fields import unit_of
from schedload._model.keywords import parse_host
from schedload._model.messages import MEM_ROOM
from schedload._web.host_table import summarise
from schedload._web.look import Look
from schedload._web.views.gpus import shown_gpu
from schedload._web.views.jobs import holds_with_no_job, in_words, latest_ended
from schedload._web.views.paging import paged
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
    table = await look.hosts()
    fields = table.hosts[table.resolve(parse_host(look.query.get("name", ""), "the host"))]
    name, since = fields["hostname"], look.query.get("since", "1d")

    async def busiest(api: ChooserApi, user: str | None) -> list[Any]:
        return await api.processes({"host": name}, _MOST_PROCESSES)

    has_gpus = fields.get("gpus") and not fields.get("down")
    running = [job for job in await look.jobs() if name in job["hostnames"]]
    return {
        "fields": {name: value for name, value in fields.items() if name != MEM_ROOM},
        "units": {name: unit_of(name, value) for name, value in fields.items()},
        "summary": summarise(fields)._asdict(),
        "running": paged(look, "running", running, in_words),
        "holds": paged(look, "holds", await holds_with_no_job(look, name)),
        "ended": await latest_ended(look, {"host": name}, _MOST_ENDED),
        "reservations": [
            one for one in await look.listing("reservations") if one["hostname"] == name
        ],
        "gpus": list(map(shown_gpu, await look.listing("gpus", host=name))) if has_gpus else [],
        "processes": await look.rows(("processes", name), busiest, "pid", _PROCESSES_SECONDS),
        "series": await look.optional(spans(look, since, None, "host", name, in_steps=True)),
    }
