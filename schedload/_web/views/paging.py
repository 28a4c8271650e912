"""Cutting a list down to what a page shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from schedload._web.look import Look

ROWS_A_PAGE = 100


def paged(
    look: Look, name: str, rows: Sequence[Any], change: Callable[[Any], Any] = lambda row: row
) -> dict[str, Any]:
    """The parameter `page` applies to the one list that `all` names. Others give their first."""
    typed = look.query.get("page", "") if look.query.get("all") == name else ""
    pages = max(1, math.ceil(len(rows) / ROWS_A_PAGE))
    page = min(pages, max(1, int(typed[:9]))) if typed.isdecimal() else 1
    shown = rows[(page - 1) * ROWS_A_PAGE : page * ROWS_A_PAGE]
    return {"rows": list(map(change, shown)), "count": len(rows), "page": page, "pages": pages}
