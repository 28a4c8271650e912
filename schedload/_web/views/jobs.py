"""Waiting, running and finished jobs, and one job."""

from __future__ import annotations

import math
from contextlib import closing
from typing import Any

from schedload._client.api import ChooserApi
from schedload._client.history import HistoryPages, Row
from schedload._client.times import parse_past
from schedload._model.search import has_phrases, labels_of, parse_search, words_in
from schedload._model.sentences import parts_of
from schedload._model.units import parse_number
from schedload._views.job_report import asked_for, facts, gpu_use, logs_command, show
from schedload._views.jobs import (
    copies_in_words,
    cpus_used,
    mem_used,
    memory_excess,
    progress_in_words,
)
from schedload._web.inputs import reading
from schedload._web.look import Look
from schedload._web.views.paging import ROWS_A_PAGE, paged

_MOST_HOLDS = 2000
_HISTORY_SECONDS = 4


def in_words(job: Row) -> Row:
    words = {"asked": asked_for(job), "cpus_used": cpus_used(job), "mem_used": mem_used(job)}
    words["gpu_use"] = gpu_use(job)
    said = (memory_excess(job) or job["message"]) if "ended" in job else ""
    words["remark"] = said or copies_in_words(job)
    words["batch_progress"] = progress_in_words(job["progress"]) if "progress" in job else ""
    return job | words


def _search(look: Look) -> str | None:
    text = look.query.get("q", "")
    return text if words_in(text) else None


def _wanted(look: Look, jobs: list[Row]) -> list[Row]:
    user, search = look.query.get("user"), _search(look)
    phrases = parse_search(search, "the search") if search else ()
    return [
        job
        for job in jobs
        if user in (None, "", job["user"])
        and (not phrases or has_phrases([labels_of(job), job["command"]], phrases))
    ]


async def latest_ended(look: Look, query: Row, most: int) -> dict[str, Any]:
    """Newest first. `older` is the `before` of the next page: the last row's end and id."""
    moment, _, last_id = look.query.get("before", "").partition(",")
    cut = parse_number(moment, "before") if moment else math.inf, last_id

    async def fetch(api: ChooserApi, whose: str | None = None) -> list[Row]:
        asked = query | {"newest": True, "limit": most + 1} | ({"user": whose} if whose else {})
        if moment:
            asked["before"] = min(asked.get("before") or math.inf, math.nextafter(cut[0], math.inf))
        rows: list[Row] = []
        with closing(HistoryPages(api, asked)) as pages:
            while len(rows) <= most and not pages.is_done:
                rows += [row for row in await pages.next() if (row["ended"], row["id"]) < cut]
        return sorted(rows, key=lambda row: (row["ended"], row["id"]), reverse=True)[: most + 1]

    key = "history", most, cut, *(query | {"since": look.query.get("since")}).items()
    if query.get("search"):  # A search may be for an argument, which the shared rows lack.
        rows = await look.optional(look.fetch_in_full(key, fetch, _HISTORY_SECONDS))
    else:
        rows = await look.optional(look.rows(key, fetch, "id", _HISTORY_SECONDS))
    older = f"{rows[most - 1]['ended']!r},{rows[most - 1]['id']}" if len(rows) > most else None
    return {"rows": list(map(in_words, rows[:most])), "count": len(rows[:most]), "older": older}


async def holds_with_no_job(look: Look, host: str | None = None) -> list[Row]:
    async def fetch(api: ChooserApi, user: str | None) -> list[Row]:
        listing = await api.listing("holds", {"host": host}, limit=_MOST_HOLDS, reasons=True)
        return [hold for hold in listing["rows"] if not hold.get("jobs")]

    return await look.rows(("holds", host), fetch, "key")


async def view(look: Look) -> dict[str, Any]:
    """`since` is a time ago or a moment, and `until` is a moment. Both are about a job's end."""
    get = look.query.get
    with reading("since"):
        since, until = parse_past(get("since", "2000-01-01"), get("until"), ("From", "To"))
    query = {"since": since, "before": until, "user": get("user") or None, "search": _search(look)}
    jobs, holds = _wanted(look, await look.jobs()), _wanted(look, await holds_with_no_job(look))

    def those(name: str, rows: list[Row], state: str, change: Any = dict) -> dict[str, Any]:
        return paged(look, name, [row for row in rows if row["state"] == state], change)

    return {
        "waiting": those("waiting", jobs, "waiting", in_words),
        "running": those("running", jobs, "running", in_words),
        "holds": those("holds", holds, "held"),
        "waiting_holds": those("waiting-holds", holds, "waiting"),
        "ended": await latest_ended(look, query | {"failed": bool(get("failed"))}, ROWS_A_PAGE),
    }


async def job(look: Look) -> dict[str, Any]:
    name = look.query.get("name", "")
    report = await look.fetch_in_full(("show", name), lambda api: show(api, name))
    return report | {
        "facts": [(label, parts_of(text)) for label, text in facts(report)],
        "command": logs_command(report),
        **{key: list(map(in_words, report[key])) for key in ("tries", "failures")},
    }
