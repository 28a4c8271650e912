"""How full etcd is."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable

import trio

from schedload._chooser.storage.etcd import Endpoint, Etcd
from schedload._chooser.storage.etcd_errors import EtcdError
from schedload._model.messages import Room
from schedload._model.units import format_size

_POLL_SECONDS = 20
# After this long, `status` uses a member's last figures.
_PATIENCE_SECONDS = 0.5
# It warns above the first share, and again only after falling below the second.
_HIGH, _LOW = 0.8, 0.7


def _share(room: Room) -> float:
    return room["used"] / room["limit"] if room["limit"] else 0


def _metric(page: str, name: str) -> int:
    found = re.search(rf"^{name} (\d+(\.\d+)?(e\+\d\d)?)$", page, re.MULTILINE)
    return int(float(found[1])) if found else 0


class RoomGauge:
    def __init__(self, etcd: Etcd, note: Callable[[str, int], None]) -> None:
        self._etcd, self._note = etcd, note
        self._members: dict[Endpoint, Room] = {}
        self._has_warned = False

    async def watch(self) -> None:
        while True:
            await self._measure()
            await trio.sleep(_POLL_SECONDS)

    async def room(self) -> Room | None:
        with trio.move_on_after(_PATIENCE_SECONDS):
            await self._measure()
        return self.fullest()

    def fullest(self) -> Room | None:
        return max(self._members.values(), key=lambda one: (_share(one), one["used"]), default=None)

    async def _measure(self) -> None:
        async with trio.open_nursery() as nursery:
            for endpoint in self._etcd.endpoints:
                nursery.start_soon(self._measure_member, endpoint)
        if not (room := self.fullest()):
            return
        if _share(room) > _HIGH and not self._has_warned:
            self._note(
                f"etcd is {_share(room):.0%} full, of {format_size(room['limit'] or 0)};"
                " compact and defragment it before it refuses writes",
                logging.WARNING,
            )
        self._has_warned = _share(room) > (_LOW if self._has_warned else _HIGH)

    async def _measure_member(self, endpoint: Endpoint) -> None:
        """The metrics come first: `status` has no quota before 3.6, and may be only for root."""
        try:
            page = (await self._etcd.request(endpoint, "GET", "metrics")).text
            used = _metric(page, "etcd_mvcc_db_total_size_in_bytes")
            limit = _metric(page, "etcd_server_quota_backend_bytes")
            if not used:
                status = await self._etcd.call_at(endpoint, "maintenance/status", {})
                used, limit = int(status.get("dbSize", 0)), int(status.get("dbSizeQuota", 0))
        except EtcdError:
            self._members.pop(endpoint, None)
        else:
            self._members[endpoint] = {"used": used, "limit": limit if limit > 0 else None}
