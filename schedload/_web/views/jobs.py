"""Waiting, running and finished jobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from schedload._client.api import ChooserApi
from schedload._client.history import Row, read_history
from schedload._model.units import MINUTE, parse_duration
from schedload._web.inputs import reading
from schedload._web.look import Look

MOST_ROWS = 200
_MOST_HOLDS = 2000
_HISTORY_SECONDS = 4


def first(rows: Sequence[object]) -> dict[str, Any]:
    return {"rows": rows[:MOST_ROWS], "count": len(rows)}


def _is_wanted(look: Look, job: Mapping[str, Any]) -> bool:
    texts = [*map(job.get, ("id", "key", "user", "command", "comment", "app")), *job["hostnames"]]
    return look.query.get("user") in (None, "", job["user"]) and look.matches(texts)


async def latest_ended(look: Look, seconds: float, most: int, host: str | None = None) -> list[Row]:
    """Newest first. A busy farm's day has too many to read, so this looks back in stages."""
    user, only_failed = look.query.get("user") or None, bool(look.query.get("failed"))

    async def fetch(api: ChooserApi, whose: str | None = None) -> list[Row]:
        span = min(seconds, 5 * MINUTE)
        while True:
            rows = await read_history(api, span, None, user=whose or user, host=host)
            rows = [row for row in rows if not (only_failed and row["status"] == 0)]
            rows = [row for row in rows if _is_wanted(look, row)]
            if len(rows) >= most or span >= seconds:
                return rows[::-1][:most]
            span = min(seconds, 8 * span)

    key = "history", seconds, most, host, user, only_failed, look.query.get("q")
    if look.query.get("q"):  # A search may be for an argument, which the shared rows lack.
        return await look.fetch_in_full(key, fetch, _HISTORY_SECONDS)
    return await look.rows(key, fetch, "id", _HISTORY_SECONDS)


async def _holds_with_no_job(api: ChooserApi, user: str | None) -> list[Row]:
    listing = await api.listing("holds", {}, limit=_MOST_HOLDS, reasons=True)
    return [hold for hold in listing["rows"] if not hold.get("jobs")]


async def view(look: Look) -> dict[str, Any]:
    with reading("since"):
        seconds = parse_duration(look.query.get("since", "1d"), "since")
    jobs = [job for job in await look.jobs() if _is_wanted(look, job)]
    holds = [
        one for one in await look.rows("holds", _holds_with_no_job, "key") if _is_wanted(look, one)
    ]
    ended = await look.optional(latest_ended(look, seconds, MOST_ROWS + 1))
    return {
        "waiting": first([job for job in jobs if job["state"] == "waiting"]),
        "running": first([job for job in jobs if job["state"] == "running"]),
        "holds": first([one for one in holds if one["state"] == "held"]),
        "waiting_holds": first([one for one in holds if one["state"] == "waiting"]),
        "ended": first(ended),
    }
