"""Use over time."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from schedload._client.history import parse_moment
from schedload._client.usage import read_usage
from schedload._model.errors import UsageError
from schedload._model.messages import UsageSpan
from schedload._model.units import DAY, HOUR, MINUTE
from schedload._web.inputs import reading
from schedload._web.look import Look
from schedload._web.views.jobs import first

_STEPS = (5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 7 * DAY, 364 * DAY)
_MOST_STEPS = 200
_USAGE_SECONDS = 10


def _period(since: str, until: str | None) -> tuple[float, float, float]:
    """Its start and end, and the step for its charts."""
    with reading("until"):
        end = min(time.time(), parse_moment(until, "until")) if until else time.time()
    with reading("since"):
        if (start := parse_moment(since, "since")) >= end:
            raise UsageError("the start must be before the end, and in the past")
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


async def view(look: Look) -> dict[str, Any]:
    get = look.query.get
    since, until, by, name = get("since", "7d"), get("until"), get("by", "user"), get("name")
    start, end, step = _period(since, until)
    whose = (by, name) if name else ("farm", None)
    read = partial(spans, look, since, until)
    return {
        "from": start,
        "until": end,
        "step": step,
        "total": await read(*whose, in_steps=False),
        "series": await read(*whose, in_steps=True),
        "licences": [] if name else await read("licence", in_steps=True),
        "table": first(await read(by, in_steps=False)),
    }
