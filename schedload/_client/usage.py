"""Reading the samples of use, of which each chooser has its own part."""

from __future__ import annotations

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, product
from typing import TYPE_CHECKING, Any, cast

from schedload._client.api import ChooserApi
from schedload._client.history import Row, gather
from schedload._client.times import Moment, parse_past
from schedload._model.errors import UsageError
from schedload._model.text import parse_any_name
from schedload._model.units import format_duration, parse_duration
from schedload._model.usage import AMOUNTS, KINDS, MAX_STEPS, RESOURCES, parse_kind

if TYPE_CHECKING:
    from schedload._model.messages import UsageSamples, UsageSpan

# A kind, a name, and the number of a step.
_Key = tuple[str, str, int]

# Every standby measures these for hosts, licences and the farm, so they must not be added up.
_SEEN_BY_ALL = ("covered", *(f"{name}_{how}" for name in RESOURCES for how in ("used", "total")))
# The figures of an app's jobs: each one's key in the history, and its name in a span.
_FIGURES = {"peak_mem": "mem", "elapsed": "elapsed"}


def _key(row: Row) -> _Key:
    return row["kind"], row["name"].lower() if row["kind"] == "host" else row["name"], row["step"]


def _drop_repeats(parts: Iterable[UsageSamples]) -> None:
    """Of figures that several standbys measured, keep those that cover the most time."""
    best: dict[_Key, Row] = {}
    for row in (row for part in parts if not part["replicated"] for row in part["rows"]):
        if "covered" in row:
            key = _key(row)
            if (other := best.setdefault(key, row)) is not row:
                lesser, best[key] = sorted((row, other), key=lambda one: one["covered"])
                for name in _SEEN_BY_ALL:
                    lesser.pop(name, None)


def _empty_span(row: Row, start: float, end: float) -> Row:
    return {
        "kind": row["kind"],
        "name": row["name"],
        "from": start,
        "until": end,
        **{name: 0.0 if name.endswith("_held") else None for name in AMOUNTS},
        "licences": {},
        "grants": 0,
        "wait_total": 0.0,
        "wait_max": 0.0,
    }


def add_up(parts: list[UsageSamples], edges: list[float]) -> list[UsageSpan]:
    """One span for each name and step, from the choosers' answers. Steps lie between `edges`."""
    _drop_repeats(parts)
    spans: dict[_Key, Row] = {}
    for row in (row for part in parts for row in part["rows"]):
        key, step = _key(row), row["step"]
        span = spans.get(key) or spans.setdefault(key, _empty_span(row, *edges[step : step + 2]))
        for name in row.keys() & AMOUNTS:
            # A job's correction at its end is spread evenly, and may exceed a quiet step's use.
            span[name] = (span[name] or 0) + max(0.0, row[name])
        if counter := row["counter"]:
            span["licences"][counter] = span["licences"].get(counter, 0) + row["licence_held"]
        span["grants"] += round(row.get("grants", 0))
        span["wait_total"] += row.get("wait_total", 0)
        span["wait_max"] = max(span["wait_max"], row.get("wait_max", 0))

    def order(span: Row) -> tuple[Any, ...]:
        return span["from"], KINDS.index(span["kind"]), -span["cpu_held"], span["name"]

    return cast("list[UsageSpan]", sorted(spans.values(), key=order))


def _edges(start: float, end: float, step: float | None) -> list[float]:
    if step is None:
        return [start, end]
    if step < 1:
        raise UsageError("step must be at least 1 s")
    # Two times that were each given as "ago" are read a moment apart.
    steps = max(1, math.ceil((end - start - 0.1) / step))
    if steps > MAX_STEPS:
        least = format_duration(math.ceil((end - start) / MAX_STEPS / 60) * 60)
        raise UsageError(
            f"that is {steps:,} steps, and the limit is {MAX_STEPS:,}; try a step of {least}"
        )
    return [start + number * step for number in range(steps)] + [end]


async def read_usage(
    api: ChooserApi,
    since: Moment | None = None,
    until: Moment | None = None,
    *,
    by: str | None = None,
    name: str | None = None,
    step: float | str | None = None,
) -> list[UsageSpan]:
    """The spans, by time, kind and most CPU held, with a warning if any use may be missing."""
    start, end = parse_past(since, until)
    seconds = None if step is None else parse_duration(step, "step")
    edges = _edges(start, max(start, time.time()) if end is None else end, seconds)
    is_named = name is not None and (by, name) != ("farm", "")
    query = {
        "since": start,
        "until": end,
        "by": None if by is None else parse_kind(by, "by"),
        "name": parse_any_name(name, "name") if is_named else None,
        "step": seconds,
        "steps": None if step is None else len(edges) - 1,
    }
    answers = await gather(api, "usage", "usage_samples", query)
    # Two addresses may lead to one chooser.
    parts = list({answer["epoch"]: answer for answer in answers}.values())
    for problem in filter(None, (one["problem"] for one in parts)):
        api.warn(f"the latest use may be missing: {problem}")
    spans = add_up(parts, edges)
    if by == "app" and step is None:
        query = {key: query[key] for key in ("since", "until", "name")}
        _add_figures(spans, await gather(api, "history", "app_figures", query))
    return spans


def _add_figures(spans: list[Any], answers: list[Row]) -> None:
    """Each answer has, by app and figure, values with their counts of jobs."""
    values: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
    for answer in {one["epoch"]: one for one in answers}.values():
        for row, key in product(answer["rows"], _FIGURES):
            values[row["name"], key] += row.get(key, ())
    for span, (key, name) in product(spans, _FIGURES.items()):
        found = sorted(values[span["name"], key])
        counts = list(accumulate(count for _, count in found))
        span[f"typical_{name}"] = found[bisect_left(counts, counts[-1] / 2)][0] if found else None
        span[f"largest_{name}"] = found[-1][0] if found else None


def check_period(values: Row) -> None:
    parse_past(values.get("since"), values.get("until"))


async def usage(
    api: ChooserApi,
    *,
    since: Moment | None = None,
    until: Moment | None = None,
    by: str | None = None,
    name: str | None = None,
    step: float | str | None = None,
) -> list[dict[str, Any]]:
    """CPU time so far; or with any keyword, all that was held, used and waited for in a period."""
    if (since, until, by, name, step) != (None,) * 5:
        return cast("list[Row]", await read_usage(api, since, until, by=by, name=name, step=step))
    rows = (await api.ask("usage"))["rows"]
    return sorted(rows, key=lambda row: (KINDS.index(row["kind"]), -row["total"], row["name"]))
