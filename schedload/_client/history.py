"""Reading the history in pages. Each chooser has its own part of it."""

from __future__ import annotations

import json
import math
from contextlib import ExitStack, closing
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any

from schedload._client.api import ChooserApi, each_chooser
from schedload._client.requests import is_list
from schedload._client.times import parse_past
from schedload._model.endings import signal_of
from schedload._model.errors import Error, UsageError
from schedload._model.sentences import Sentence
from schedload._model.units import parse_count

Row = dict[str, Any]

# Each standby records a host's arrival. Like events this close together count as one.
_SAME_EVENT_SECONDS = 5
_ONLY_FOR_JOBS = ("app", "batch", "failed", "search")
# With one of these and no `since`, the whole history is meant, and not a day.
_OF_ANY_AGE = ("batch", "search", "limit")


def _note_missing(api: ChooserApi, what: str, errors: list[Error]) -> None:
    for missed in errors:
        api.warn(f"a chooser's part of the {what} is missing: {missed}")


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
    _note_missing(api, what, errors)
    return answers


def read_query(values: Row) -> Row:
    """The chooser's query for the keywords of `history`."""
    query = {name: value for name, value in values.items() if value not in (None, False)}
    if is_list(str(query.get("host"))):
        raise UsageError("history takes one host, not a list")
    for name in _ONLY_FOR_JOBS if query.get("events") else ():
        if name in query:
            raise UsageError(f"--{name} means nothing with --events")
    if values.get("limit") is not None:
        query["limit"] = parse_count(values["limit"], "limit", minimum=1)
    since, until = parse_past(values.get("since"), values.get("until"))
    is_of_any_age = values.get("since") is None and not query.keys().isdisjoint(_OF_ANY_AGE)
    return query | {"since": 0 if is_of_any_age else since, "until": until}


class _Part:
    """One chooser's rows. Times are negated if the pages go back in time."""

    def __init__(self, api: ChooserApi, query: Row) -> None:
        self.api, self.query = api, query
        self.rows: list[Row] = []
        # Every row before this time has been read.
        self.reached = -math.inf


class HistoryPages:
    """Close it. With `newest` in the query it starts with the latest rows, and else the oldest.

    With a `limit` and without `newest`, it gives one page: that many of the latest, oldest first.
    """

    def __init__(self, api: ChooserApi, query: Row) -> None:
        self._api, self._stack, self.is_done = api, ExitStack(), False
        self._last = None if query.get("newest") else query.get("limit")
        query = query | {"newest": True} if self._last else query
        self._sign = -1 if query.get("newest") else 1
        self._time = itemgetter("time" if query.get("events") else "ended")
        apis = self._stack.enter_context(each_chooser(api)) or [api]
        self._parts = [_Part(one, query) for one in apis]
        self._errors: list[Error] = []
        # By its kind and host: when an event was last kept, and whose it was.
        self._events: dict[tuple[str, str], tuple[float, _Part]] = {}

    def close(self) -> None:
        self._stack.close()

    async def _ask(self, part: _Part, query: Row) -> tuple[list[Row], Row | None]:
        """A chooser that fails is asked no more."""
        try:
            answer = await part.api.ask("history", **query)
        except Error as error:
            self._parts.remove(part)
            self._errors.append(error)
            if not self._parts:
                raise self._errors[0] from None
            return [], None
        if answer["problem"]:
            self._api.warn(f"the latest rows may be missing: {answer['problem']}")
        return json.loads(answer["rows"][0]), answer["more"]

    async def _only_its_own(self, part: _Part, jobs: list[Row]) -> list[Row]:
        """Of choosers that have one job, the first with a status gives it."""
        is_earlier = True
        for other in list(self._parts):
            is_earlier &= other is not part
            if other is not part and jobs:
                found, _ = await self._ask(other, {"ids": [job["id"] for job in jobs]})
                ranks = {job["id"]: (job["status"] is not None, is_earlier) for job in found}
                jobs = [
                    job
                    for job in jobs
                    if ranks.get(job["id"], ()) <= (job["status"] is not None, False)
                ]
        return jobs

    async def _read(self, part: _Part) -> None:
        rows, more = await self._ask(part, part.query)
        part.rows += rows if part.query.get("events") else await self._only_its_own(part, rows)
        part.query = part.query | (more or {})
        part.reached = self._sign * next(iter(more.values())) if more else math.inf

    def _is_new_event(self, row: Row, part: _Part) -> bool:
        when, whose = self._events.get((row["event"], row["hostname"]), (0, part))
        if whose is part or row["user"] or abs(row["time"] - when) > _SAME_EVENT_SECONDS:
            self._events[row["event"], row["hostname"]] = row["time"], part
            row["text"] = Sentence(row.pop("parts", [row["text"]]))
            return True
        return False

    def _take(self, reached: float) -> list[Row]:
        """The rows up to the time that every chooser has reached."""
        ready = []
        for part in self._parts:
            rows, part.rows = part.rows, []
            for row in rows:
                if self._sign * self._time(row) <= reached:
                    ready.append((row, part))
                else:
                    part.rows.append(row)
        ready.sort(key=lambda pair: self._time(pair[0]))
        return [
            row if "event" in row else _as_given(row, keeps_logs="family" in part.query)
            for row, part in ready[:: self._sign]
            if "event" not in row or self._is_new_event(row, part)
        ]

    async def _page(self) -> list[Row]:
        rows: list[Row] = []
        while not (rows or self.is_done):
            await self._read(min(self._parts, key=lambda part: part.reached))
            reached = min(part.reached for part in self._parts)
            rows, self.is_done = self._take(reached), reached == math.inf
        _note_missing(self._api, "history", self._errors)
        self._errors.clear()
        return rows

    async def next(self) -> list[Row]:
        """Only the last page can be empty."""
        rows = await self._page()
        if not self._last:
            return rows
        while len(rows) < self._last and not self.is_done:
            rows += await self._page()
        self.is_done = True
        return rows[: self._last][::-1]


def _as_given(row: Row, *, keeps_logs: bool) -> Row:
    logs = row["logs"] if keeps_logs else row.pop("logs")
    row["log"], row["signal"] = logs[0]["path"] if logs else None, signal_of(row["status"])
    return row


async def read_history(api: ChooserApi, query: Row) -> list[Row]:
    """Every row, with a warning if any may be missing. An event's text is a `Sentence`."""
    rows: list[Row] = []
    with closing(HistoryPages(api, query)) as pages:
        while not pages.is_done:
            rows += await pages.next()
    return rows


async def history(
    api: ChooserApi,
    *,
    since: float | str | datetime | timedelta | None = None,
    until: float | str | datetime | timedelta | None = None,
    user: str | None = None,
    host: str | None = None,
    app: str | None = None,
    batch: str | None = None,
    failed: bool = False,
    search: str | None = None,
    limit: int | None = None,
    events: bool = False,
) -> list[dict[str, Any]]:
    """The jobs that have ended, or with `events` what happened to hosts, oldest first.

    By default it covers the last day. If a part cannot be read, it gives a RuntimeWarning.
    """
    values = {name: value for name, value in locals().items() if name != "api"}
    rows = await read_history(api, read_query(values))
    return [row | {"text": str(row["text"])} for row in rows] if events else rows
