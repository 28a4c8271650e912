"""Use over time."""

from __future__ import annotations

import time
from functools import partial
from operator import itemgetter
from typing import Any

from schedload._client.times import parse_time
from schedload._client.usage import read_usage
from schedload._model.errors import UsageError
from schedload._model.messages import UsageSpan
from schedload._model.units import DAY, HOUR, MINUTE
from schedload._web.inputs import reading
from schedload._web.look import Look
from schedload._web.views.paging import paged

_STEPS = (5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 7 * DAY, 364 * DAY)
_MOST_STEPS = 200
_USAGE_SECONDS = 10


def _period(since: str, until: str | None) -> tuple[float, float, float]:
    """Its start and end, and the step for its charts."""
    now = time.time()
    with reading("until"):
        end = min(now, parse_time(until, "the end", now, None)) if until else now
    with reading("since"):
        if (start := parse_time(since, "the start", now, None)) >= end:
            raise UsageError(
                "the start is in the future" if start > now else "the start is after the end"
            )
    steps = (step for step in _STEPS if end - start <= _MOST_STEPS * step)
    return start, end, next(steps, _STEPS[-1])


async def spans(
    look: Look, since: str, until: str | None, by: str, name: str | None = None, *, in_steps: bool
) -> list[UsageSpan]:
    start, end, step = _period(since, until)
    if in_steps:
        # Steps that begin where the stored periods do are exact, and do not shift at each poll.
        start = start // step * step
    read = partial(
        read_usage, look.api, start, end, by=by, name=name, step=step if in_steps else None
    )
    return await look.fetch(("usage", since, until, by, name, in_steps), read, _USAGE_SECONDS)


def _sorted(rows: list[Any], order: str) -> list[Any]:
    """By a key, or its reverse after a `-`. Rows with no such figure come last either way."""
    key = order.removeprefix("-")
    rows = [
        row | {"wait_mean": row["wait_total"] / row["grants"] if row["grants"] else None}
        for row in rows
    ]
    known = [row for row in rows if isinstance(row.get(key), int | float | str)]
    known.sort(key=itemgetter(key), reverse=key != order)
    return known + [row for row in rows if not isinstance(row.get(key), int | float | str)]


async def _measured(look: Look, total: Any, licences: list[UsageSpan]) -> dict[str, float | None]:
    """How much of what was available had its use measured; None if that is not known."""
    hosts = (await look.hosts()).hosts.values() if total["gpu_total"] else ()
    has_unmeasured = any(
        host.get("gpus") and not host.get("down") and "gpu0_util" not in host for host in hosts
    )
    seats = sum(one["licence_total"] or 0 for one in licences if one["licence_used"] is not None)
    return {
        "cpu_measured": total["cpu_total"],
        "gpu_measured": None if has_unmeasured else total["gpu_total"],
        "licence_measured": seats if total["kind"] == "farm" else total["licence_total"],
    }


async def view(look: Look) -> dict[str, Any]:
    get = look.query.get
    since, until, by, name = get("since", "7d"), get("until"), get("by", "user"), get("name")
    start, end, step = _period(since, until)
    if until and parse_time(until, "To", end, None) > end + DAY + HOUR:
        look.warnings["The last day is in the future, so this ends now."] = None
    whose = (by, name) if name else ("farm", None)
    read = partial(spans, look, since, until)
    licences = [] if name else await read("licence", in_steps=False)
    order = get("sort", "-licence_held" if by == "licence" else "-cpu_held")
    rows = await read(by, in_steps=False)
    return {
        "from": start,
        "until": end,
        "step": step,
        "total": [
            {**one, **await _measured(look, one, licences)}
            for one in await read(*whose, in_steps=False)
        ],
        "series": await read(*whose, in_steps=True),
        "licences": await read("licence", in_steps=True) if licences else [],
        "table": paged(look, "names", _sorted(rows, order)),
        "order": order,
        # The keys that are above 0 in any row.
        "keys": sorted({key for row in rows for key, value in row.items() if value}),
    }
