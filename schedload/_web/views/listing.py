"""Any listing, by its columns."""

from __future__ import annotations

from typing import Any

from schedload._model.errors import RefusedError
from schedload._model.units import shortened
from schedload._views.columns import TIME, Column, Row
from schedload._views.table import LISTINGS
from schedload._web.look import Look
from schedload._web.views.paging import paged

_MOST_ROWS = 1000


def _is_time(column: Column) -> bool:
    return column.unit.words == TIME.words


async def view(look: Look) -> dict[str, Any]:
    """A time stays a number, for the page to show in its viewer's zone."""
    offered = {name: one.summary for name, one in LISTINGS.items() if not one.takes_id}
    if not (name := look.query.get("name")):
        return {"listings": offered}
    if name not in offered:
        raise RefusedError(f"there is no listing {shortened(name)}")
    listing = LISTINGS[name]
    values = {"limit": _MOST_ROWS} if "limit" in listing.options else {}
    answer = await look.fetch_in_full(
        ("listing", name), lambda api: listing.get(api, **values, **listing.for_columns)
    )
    table = listing.table(answer, values)

    def cells(row: Row) -> list[object]:
        return [one.value(row) if _is_time(one) else one.text(row) for one in table.columns]

    rows = [row for row in table.rows if look.matches(one.text(row) for one in table.columns)]
    return {
        "listings": offered,
        "columns": [
            {"title": one.heading, "is_number": one.unit.is_number, "is_time": _is_time(one)}
            for one in table.columns
        ],
        "list": paged(look, "rows", rows, cells),
        "notes": list(filter(None, [*table.above, *table.below])),
    }
