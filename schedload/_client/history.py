"""Reading the history, of which each chooser has its own part."""

from __future__ import annotations

import json
import re
import time
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any

from schedload._client.api import ChooserApi, each_chooser
from schedload._client.requests import is_list
from schedload._model.errors import Error, UsageError
from schedload._model.sentences import Sentence
from schedload._model.units import DAY, EARLIEST_DATE, brief, parse_duration

Row = dict[str, Any]
Moment = float | str | datetime

# Each standby records a host's arrival. Like events this close together count as one.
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
    """One row for each job. If two choosers have it, prefer the row with a status."""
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
            row["text"] = Sentence(row.pop("parts", [row["text"]]))
            kept.append(row)
    return kept


def parse_past(since: Moment | None, until: Moment | None) -> tuple[float, float | None]:
    """The start and end of a period in the past. Without `since` it lasts a day."""
    # Read `since` first, so that `--since 1h --until 1h` does not end before it starts.
    start = None if since is None else parse_moment(since, "since")
    end = None if until is None else parse_moment(until, "until")
    if start is None:
        start = min(end or time.time(), time.time()) - DAY
    if end is not None and start > end:
        raise UsageError("since is later than until")
    return start, end


async def gather(api: ChooserApi, what: str, op: str, query: Row) -> list[Any]:
    """Each chooser's answer. It warns of each that is missing, and fails if all are."""
    answers, errors = [], []
    with each_chooser(api) as choosers:
        for chooser in choosers or [api]:
            try:
                answers.append(await chooser.ask(op, **query))
            except Error as error:
                errors.append(error)
    if not answers:
        raise errors[0]
    for missed in errors:
        api.warn(f"a chooser's part of the {what} is missing: {missed}")
    return answers


async def read_history(
    api: ChooserApi, since: Moment | None, until: Moment | None, **filters: object
) -> list[Row]:
    """Oldest first, with a warning if any may be missing. An event's text is a `Sentence`."""
    if is_list(str(filters.get("host"))):
        raise UsageError("history takes one host, not a list")
    start, end = parse_past(since, until)
    answers = await gather(api, "history", "history", {"since": start, "until": end, **filters})
    parts = [[row for page in one["rows"] for row in json.loads(page)] for one in answers]
    for problem in filter(None, (one["problem"] for one in answers)):
        api.warn(f"the latest rows may be missing: {problem}")
    return (_events_once if filters.get("events") else _jobs_once)(parts)


async def history(
    api: ChooserApi,
    *,
    since: float | str | datetime | None = None,
    until: float | str | datetime | None = None,
    user: str | None = None,
    host: str | None = None,
    app: str | None = None,
    events: bool = False,
) -> list[dict[str, Any]]:
    """The jobs that have ended, or with `events` what happened to hosts, oldest first.

    By default it covers the last day. If a part cannot be read, it gives a RuntimeWarning.
    """
    rows = await read_history(api, since, until, user=user, host=host, app=app, events=events)
    return [row | {"text": str(row["text"])} for row in rows] if events else rows
