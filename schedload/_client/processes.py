"""Listing processes. They arrive packed. Unpacking a few hosts at a time is quickest."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Unpack

import msgpack

from schedload._client.api import ChooserApi
from schedload._model.errors import UsageError

if TYPE_CHECKING:
    from schedload._client.keyword_types import SelectionKeywords

Row = dict[str, Any]

_BUSY_PCTCPU = 3
_ROWS_A_PAGE = 250
_ORDERS = {"cpu": itemgetter("pctcpu"), "mem": itemgetter("mem")}


def check_order(values: Row) -> str | None:
    order: str | None = values.get("sort") and values["sort"].removeprefix("-")
    if order not in (None, *_ORDERS):
        raise UsageError(f"top sorts by mem or cpu, not {values['sort']}")
    return order


def _unpacked(host: Row, least_pctcpu: float) -> list[Row]:
    """Busiest first."""
    packed, hostname, address = host["processes"], host["hostname"], host["address"]
    rows: list[Row] = msgpack.unpackb(packed) if isinstance(packed, bytes) else packed
    rows.sort(key=itemgetter("pid"))
    rows.sort(key=_ORDERS["cpu"], reverse=True)
    while rows and rows[-1]["pctcpu"] < least_pctcpu:
        rows.pop()
    for row in rows:
        row["hostname"], row["address"] = hostname, address
    return rows


class ProcessPages:
    """By host, or in the order of the `sort` among the values."""

    def __init__(self, api: ChooserApi, values: Row, *, only_busy: bool = False) -> None:
        self._api, self._order = api, check_order(values)
        self._selection = {name: value for name, value in values.items() if name != "sort"}
        self._least_pctcpu = _BUSY_PCTCPU if only_busy and self._order != "mem" else 0
        self._rows: Iterator[Row] | None = None
        self.is_done = False

    def close(self) -> None:
        self._rows = iter(())

    async def next(self, most: int | None = _ROWS_A_PAGE) -> list[Row]:
        if self._rows is None:
            details = {"by_host": True, "large": self._order == "mem"}
            hosts = await self._api.rows("processes", self._selection, **details)
            self._rows = chain.from_iterable(_unpacked(one, self._least_pctcpu) for one in hosts)
            if self._order:
                self._rows = iter(sorted(self._rows, key=_ORDERS[self._order], reverse=True))
        rows = list(islice(self._rows, most))
        self.is_done = len(rows) != most
        return rows


async def loads(api: ChooserApi, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
    """Processes that are busy, or have a comment or a fixed load, by host."""
    return await ProcessPages(api, dict(selection)).next(None)


async def top(
    api: ChooserApi, *, sort: str | None = None, **selection: Unpack[SelectionKeywords]
) -> list[dict[str, Any]]:
    """Busy processes, by host or by `cpu`. Sorting by `mem` adds the largest idle ones."""
    return await ProcessPages(api, {**selection, "sort": sort}, only_busy=True).next(None)
