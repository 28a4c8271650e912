"""Hosts in order of preference, without rating the whole farm for each request.

A query that keeps coming back gets a sorted view, which catches up from the hosts that changed
since it was last used. Any other is answered by filtering the one view of all hosts in default
order, or by a scan if it has a rating of its own.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import compress, repeat
from operator import attrgetter, eq, itemgetter

from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.index.columns import Columns
from schedload._core.index.compiled_query import CompiledQuery, Entry, passing
from schedload._core.policy import Policy
from schedload._core.request import Needs, Query, Selection

# A view of 10,000 hosts takes about 1 MB, and as long to build as several scans.
MAX_VIEWS = 32
USES_BEFORE_VIEW = 8
MAX_COMPILED = 1024
_TOP = 200

_EVERY_HOST = Query(Selection(allow_reserved=True, named=True), Needs(load=0))
_host_of = itemgetter(2)


class _Ranked:
    """The hosts that pass a compiled, sorted."""

    def __init__(self, compiled: CompiledQuery, table: HostTable) -> None:
        self._compiled = compiled
        self._table = table
        self._rebuild()

    def _rebuild(self) -> None:
        self._version = self._table.version
        self._sorted = sorted(self._compiled.entries(self._table.hosts.values()))
        self._entries = {entry[2]: entry for entry in self._sorted}

    def catch_up(self) -> list[Entry]:
        table = self._table
        if self._version != table.version:
            changed = table.changed_since(self._version)
            if self._version < table.oldest_version or len(changed) > 64 + len(table.hosts) // 2:
                self._rebuild()
            else:
                self._version = table.version
                for host in changed:
                    self._update(host)
        return self._sorted

    def _update(self, host: HostState) -> None:
        old, new = self._entries.get(host), self._compiled.entry(host)
        if old == new:
            return
        if old is not None:
            del self._sorted[bisect_left(self._sorted, old)]
        if new is None:
            del self._entries[host]
        else:
            insort(self._sorted, new)
            self._entries[host] = new


class _Totals:
    """The CPUs of the matching hosts, and the free CPUs of the usable ones."""

    def __init__(self, compiled: CompiledQuery, table: HostTable) -> None:
        self._compiled = compiled
        self._table = table
        self._version = -1
        self._shares: dict[HostState, tuple[float, int]] = {}
        self._cpus: float = 0
        self._free = 0

    def catch_up(self) -> tuple[float, int]:
        table, compiled = self._table, self._compiled
        if self._version < table.oldest_version:
            self._shares, self._cpus, self._free = {}, 0, 0
            changed = list(table.hosts.values())
        else:
            changed = table.changed_since(self._version)
        self._version = table.version
        for host in changed:
            cpus, free = self._shares.pop(host, (0, 0))
            self._cpus -= cpus
            self._free -= free
            if compiled.matches(host):
                cpus, free = self._shares[host] = (
                    host.cpus,
                    host.free_cpus * bool(compiled.entry(host)),
                )
                self._cpus += cpus
                self._free += free
        return round(self._cpus, 6), self._free


def _in_order(entries: list[Entry]) -> Iterator[HostState]:
    """Sort only as far as the caller reads."""
    heapq.heapify(entries)
    while entries:
        yield heapq.heappop(entries)[2]


class Views:
    def __init__(
        self,
        table: HostTable,
        policy: Policy,
        unit_time_for: Callable[[str], Callable[[HostState], float]],
    ) -> None:
        self._table = table
        self._policy = policy
        self._unit_time_for = unit_time_for
        self._compiled_queries: OrderedDict[Query, CompiledQuery] = OrderedDict()
        self._uses: dict[Query, int] = {}
        self._ranked: OrderedDict[Query, _Ranked] = OrderedDict()
        self._totals: OrderedDict[Query, _Totals] = OrderedDict()
        self._every_host = _Ranked(CompiledQuery(_EVERY_HOST, policy), table)
        self._columns = Columns(table)

    def compiled(self, query: Query) -> CompiledQuery:
        compiled = self._compiled_queries.get(query)
        if compiled is None:
            unit_time = self._unit_time_for(query.speed[0]) if query.speed else None
            compiled = CompiledQuery(query, self._policy, unit_time)
            if len(query.selection.among or ()) <= 1:  # A caller's long list is used once.
                self._compiled_queries[query] = compiled
                if len(self._compiled_queries) > MAX_COMPILED:
                    self._uses.pop(self._compiled_queries.popitem(last=False)[0], None)
        return compiled

    def in_order(self, query: Query) -> Iterator[HostState]:
        """The hosts that can take a slot, best first. Change no host while reading this."""
        view = self._ranked.get(query)
        if view is not None:
            self._ranked.move_to_end(query)
            return map(_host_of, view.catch_up())
        compiled, hosts = self.compiled(query), self._table.hosts
        if query.selection.among is not None:
            return _in_order(compiled.entries(filter(None, map(hosts.get, query.selection.among))))
        uses = self._uses[query] = self._uses.get(query, 0) + 1
        if uses > USES_BEFORE_VIEW:
            del self._uses[query]
            self._ranked[query] = _Ranked(compiled, self._table)
            if len(self._ranked) > MAX_VIEWS:
                self._ranked.popitem(last=False)
            return self.in_order(query)
        if compiled.in_default_order:
            return self._from_the_top(compiled)
        if query.rates_by_expression and not compiled.tiers:
            return self._by_expression(compiled)
        return _in_order(self._scan(compiled))

    def _scan(self, compiled: CompiledQuery) -> list[Entry]:
        rows = self._columns.rows_for(compiled.query.selection)
        return compiled.entries(map(self._columns.hosts.__getitem__, rows))

    def _from_the_top(self, compiled: CompiledQuery) -> Iterator[HostState]:
        """Try the farm's best few. If none of them will do, few do, and a scan is quicker."""
        best = self._every_host.catch_up()[:_TOP]
        yield from passing(compiled.tests, map(_host_of, best))
        if len(best) == _TOP:
            yield from _in_order([entry for entry in self._scan(compiled) if entry > best[-1]])

    def _by_expression(self, compiled: CompiledQuery) -> Iterator[HostState]:
        """Rate the selected hosts first, so that only the best need be put to the other rules."""
        rows, hosts = self._columns.rows_for(compiled.query.selection), self._columns.hosts
        values = list(self._columns.evaluate(str(compiled.query.rating), rows, as_rating=True))
        lowest = min(values, default=math.inf)
        tied = map(hosts.__getitem__, compress(rows, map(eq, values, repeat(lowest))))
        yield from filter(compiled.entry, sorted(tied, key=attrgetter("key")))
        rest = [
            (value, hosts[row].key, hosts[row])
            for value, row in zip(values, rows, strict=True)
            if value > lowest
        ]
        yield from filter(compiled.entry, _in_order(rest))

    def totals(self, query: Query) -> tuple[float, int]:
        """The CPUs of the hosts that match, and the free CPUs of those that are usable."""
        query = query._replace(needs=Needs(load=query.needs.load))
        totals = self._totals.pop(query, None) or _Totals(self.compiled(query), self._table)
        self._totals[query] = totals
        if len(self._totals) > MAX_VIEWS:
            self._totals.popitem(last=False)
        return totals.catch_up()

    def catch_up(self) -> None:
        """Do a little now, so that no request has to do it all."""
        self._every_host.catch_up()
        self._columns.catch_up()
