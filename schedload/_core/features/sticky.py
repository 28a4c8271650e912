"""`sticky`: a user who asks for the same thing again gets the same host, while that is usable."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from schedload._core.changes import Changes
from schedload._core.effects import Effects
from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import NOW, Attempt
from schedload._core.request import Needs, Query, Request

MAX_REMEMBERED = 20_000


def _key(request: Request) -> str:
    """A hash of what the user asked for. It is a key in the store, so its text must not change."""
    query = request.parts[0].query
    selection, needs, gpu = query.selection, query.needs, query.needs.device
    hosts = (selection.classes, selection.match, selection.pool, selection.reserved_by)
    # Otherwise `among` is what the caller's functions accepted, which may differ each time.
    named = selection.among if selection.named else None
    device = gpu and f"DeviceNeeds(mem={gpu.mem}, model={gpu.model!r}, shared={gpu.shared})"
    room = f"{needs.cpus}, {needs.mem}, {needs.gpus}, {device}, {needs.host_use}, {needs.farm_use}"
    text = f"({request.caller.user!r}, {hosts}, {named}, ({room}), {query.rating!r})"
    return "sticky/" + sha256(text.encode()).hexdigest()[:32]


class Sticky:
    # Whether a query offers this host to the attempt. The pipeline is built before its placer.
    is_offered: Callable[[Attempt, Query, HostState], bool]

    def __init__(self, effects: Effects, changes: Changes) -> None:
        self._effects, self._changes = effects, changes
        # Each has a `host`, and an `until` by the wall clock. The least recently used is first.
        self._last: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def restore(self, records: dict[str, Any]) -> None:
        self._last.update(("sticky/" + name, record) for name, record in records.items())

    def remember(self, request: Request, host: HostState, now: float) -> None:
        key, wall = _key(request), now + self._effects.wall_offset
        self._last[key] = {"host": host.key, "until": wall + request.options["sticky"]}
        self._last.move_to_end(key)
        self._effects.changes[key] = self._last[key]
        self._changes.announce(("sticky", key))
        for _ in range(2):  # Drop up to two for each one added, so that all the expired ones go.
            oldest, record = next(iter(self._last.items()))
            if len(self._last) > MAX_REMEMBERED or record["until"] < wall:
                del self._last[oldest]
                self._effects.changes[oldest] = None

    def keep_to_host(self, attempt: Attempt, query: Query) -> Query:
        request = attempt.request
        if not request.options.get("sticky") or attempt.horizon is not NOW:
            return query
        record = self._last.get(key := _key(request))
        attempt.topics += (("sticky", key),)
        if not record or record["until"] <= attempt.now + self._effects.wall_offset:
            return query
        host, among = attempt.table.hosts.get(record["host"]), query.selection.among
        if host is None or (among is not None and host.key not in among):
            return query
        kept = query._replace(selection=query.selection._replace(among=(host.key,), is_kept=True))
        if not (request.session or request.key):
            # Its user's own work may be what fills the host, so a plain `best` needs no room there.
            kept = kept._replace(needs=Needs(load=min(abs(query.needs.load), 1)))
        return kept if self.is_offered(attempt, kept, host) else query
