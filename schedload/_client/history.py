"""Reading the history, of which each chooser has its own part."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any, TypeVar

from schedload._client.api import ChooserApi, EachChooser
from schedload._client.requests import is_list
from schedload._model.errors import Error, UsageError
from schedload._model.units import DAY, EARLIEST_DATE, brief, parse_duration

T = TypeVar("T")

Row = dict[str, Any]
Moment = float | str | datetime

# Standbys each note a host's coming and going, this close together.
_SAME_EVENT_SECONDS = 5
# These would all be read as durations.
_AMBIGUOUS = {
    "20[0-9]{2}[01][0-9][0-3][0-9]": "a date or seconds; write it with dashes, or an s",
    "(20[0-9]{2}|0[1-9]|1[0-2])-[0-3]?[0-9]": (
        "a date or days and hours; write it like 2026-12-24 or 12d20h"
    ),
    "([01][0-9]|2[0-3])(:[0-9]{2}){2}": (
        "a time of day or a duration; write it like 18:30 or 18h30m"
    ),
}


def _named_moment(text: str) -> datetime:
    now = datetime.now()
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    names = {"now": now, "today": midnight, "yesterday": midnight - timedelta(1)}
    if text.lower() in names:
        return names[text.lower()]
    if clock := re.fullmatch(r"([0-9]{1,2}):([0-9]{2})", text):
        moment = midnight.replace(hour=int(clock[1]), minute=int(clock[2]))
        return moment if moment <= now else moment - timedelta(1)
    return datetime.fromisoformat(text)


def parse_moment(value: object, what: str) -> float:
    """Seconds since 1970."""
    for pattern, doubt in _AMBIGUOUS.items():
        if re.fullmatch(pattern, str(value).strip()):
            raise UsageError(f"{what} {value} could be {doubt}")
    try:
        if isinstance(value, datetime):
            return value.timestamp()
        try:
            seconds = parse_duration(value, what)
        except UsageError:
            return _named_moment(str(value).strip()).timestamp()
    except (ValueError, OverflowError):
        raise UsageError(
            f"{what} must be a time such as 2h (ago), 18:00, yesterday or '2026-12-24 18:00',"
            f" not {brief(value)}"
        ) from None
    # A bare number is seconds ago, unless it is too large for that.
    if seconds >= EARLIEST_DATE and not str(value).strip()[-1].isalpha():
        return seconds
    return time.time() - seconds


def _jobs_once(parts: list[list[Row]]) -> list[Row]:
    """Where two choosers have a job, a row with a status is the better."""
    by_id: dict[str, Row] = {}
    for row in (row for rows in parts for row in rows):
        logs = row.pop("logs")
        row["log"] = logs[0]["path"] if logs else None
        if row["id"] not in by_id or by_id[row["id"]]["status"] is None:
            by_id[row["id"]] = row
    return sorted(by_id.values(), key=itemgetter("ended"))


def _events_once(parts: list[list[Row]]) -> list[Row]:
    events = sorted(
        ((row, number) for number, rows in enumerate(parts) for row in rows),
        key=lambda pair: pair[0]["time"],
    )
    kept, latest = [], dict[tuple[str, str], tuple[float, int]]()
    for row, number in events:
        when, by = latest.get((row["event"], row["hostname"]), (0, number))
        if by == number or row["user"] or row["time"] > when + _SAME_EVENT_SECONDS:
            latest[row["event"], row["hostname"]] = row["time"], number
            kept.append(row)
    return kept


def parse_past(since: Moment | None, until: Moment | None) -> tuple[float, float | None]:
    """Without `since`, it is a day long."""
    # In this order, so that the same time ago for both is not a period that runs backwards.
    start = None if since is None else parse_moment(since, "since")
    end = None if until is None else parse_moment(until, "until")
    if start is None:
        start = min(end or time.time(), time.time()) - DAY
    if end is not None and start > end:
        raise UsageError("since is later than until")
    return start, end


async def ask_each(
    api: ChooserApi, what: str, ask: Callable[[ChooserApi], Awaitable[T]]
) -> tuple[list[T], list[str]]:
    """The choosers' answers, and which are missing. It fails only if none answers."""
    answers, errors = [], []
    with EachChooser(api) as choosers:
        for chooser in choosers or [api]:
            try:
                answers.append(await ask(chooser))
            except Error as error:
                errors.append(error)
    if not answers:
        raise errors[0]
    return answers, [f"a chooser's part of the {what} is missing: {error}" for error in errors]


async def read_history(
    api: ChooserApi, since: Moment | None, until: Moment | None, **filters: object
) -> tuple[list[Row], list[str]]:
    """The rows, oldest first, and why any may be missing."""
    if is_list(str(filters.get("host"))):
        raise UsageError("history takes one host, not a list")
    start, end = parse_past(since, until)
    answers, problems = await ask_each(
        api, "history", lambda chooser: chooser.history(since=start, until=end, **filters)
    )
    parts = [[row for page in pages for row in json.loads(page)] for pages, _ in answers]
    problems += [f"the latest rows may be missing: {problem}" for _, problem in answers if problem]
    return (_events_once if filters.get("events") else _jobs_once)(parts), problems
