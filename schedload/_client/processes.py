"""Listing processes. They arrive packed. Unpacking a few hosts at a time is quickest."""

from __future__ import annotations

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


def _unpacked(host: Row) -> list[Row]:
    """Busiest first."""
    packed, hostname, address = host["processes"], host["hostname"], host["address"]
    rows: list[Row] = msgpack.unpackb(packed) if isinstance(packed, bytes) else packed
    rows.sort(key=itemgetter("pid"))
    rows.sort(key=_ORDERS["cpu"], reverse=True)
    for row in rows:
        row["hostname"], row["address"] = hostname, address
    return rows


class ProcessPages:
    """By host. With a `sort` among the values there is one page, in that order."""

    def __init__(self, api: ChooserApi, values: Row, *, only_busy: bool = False) -> None:
        self._api, self._order = api, check_order(values)
        self._selection = {name: value for name, value in values.items() if name != "sort"}
        self._only_busy = only_busy and self._order != "mem"
        # Those that have yet to be unpacked, last first.
        self._hosts: list[Row] | None = None
        self.is_done = False

    def close(self) -> None:
        self._hosts = []

    async def next(self, *, is_whole: bool = False) -> list[Row]:
        if self._hosts is None:
            details = {"by_host": True, "large": self._order == "mem"}
            self._hosts = (await self._api.rows("processes", self._selection, **details))[::-1]
        rows: list[Row] = []
        while self._hosts and (is_whole or self._order or len(rows) < _ROWS_A_PAGE):
            its = _unpacked(self._hosts.pop())
            while self._only_busy and its and its[-1]["pctcpu"] < _BUSY_PCTCPU:
                its.pop()
            rows += its
        self.is_done = not self._hosts
        return sorted(rows, key=_ORDERS[self._order], reverse=True) if self._order else rows


async def loads(api: ChooserApi, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
    """Processes that are busy, or have a comment or a fixed load, by host."""
    return await ProcessPages(api, dict(selection)).next(is_whole=True)


async def top(
    api: ChooserApi, *, sort: str | None = None, **selection: Unpack[SelectionKeywords]
) -> list[dict[str, Any]]:
    """Busy processes, by host or by `cpu`. Sorting by `mem` adds the largest idle ones."""
    return await ProcessPages(api, {**selection, "sort": sort}, only_busy=True).next(is_whole=True)
