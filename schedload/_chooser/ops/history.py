"""The operations that read this chooser's own history."""

from __future__ import annotations

import math

from schedload._chooser.privacy import sees_all, shown_page
from schedload._chooser.session import Session
from schedload._chooser.storage.history_file import PAGE_ROWS, HistoryQuery
from schedload._wire import Message

_AS_GIVEN = (
    "before", "user", "app", "batch", "failed", "search", "ids", "family", "name", "newest",
)  # fmt: skip


async def history(session: Session, given: Message, now: float) -> Message:
    """One page. Its row is text: a JSON array of jobs, or of events."""
    service, name, get = session.service, given.get("host"), given.get
    query = HistoryQuery(
        get("events", False),
        get("since", 0),
        get("until", math.inf),
        hosts=(name.lower(), *service.farm.table.keys_for(name)) if name else (),
        reader=None if sees_all(session.sees_commands_of) else session.caller.user,
        limit=min(get("limit", PAGE_ROWS), PAGE_ROWS),
        **{key: given[key] for key in _AS_GIVEN if key in given},
    )
    async with session.kept_alive():
        page, rest = await service.history.page(query)
    await session.link.send({"op": "rows", "rows": [shown_page(page, session.sees_commands_of)]})
    more = rest and ({"before": rest.before} if rest.newest else {"since": rest.since})
    return {"op": "ok", "problem": service.history.problem, "more": more}


async def app_figures(session: Session, given: Message, now: float) -> Message:
    service, get = session.service, given.get
    async with session.kept_alive():
        found = await service.history.figures(get("since", 0), get("until", math.inf), get("name"))
    await session.send_rows({"kind": "app", "name": name, **its} for name, its in found.items())
    return {"op": "ok", "epoch": service.farm.epoch}
