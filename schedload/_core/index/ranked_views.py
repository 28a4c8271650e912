"""Hosts in order of preference, without rating the whole farm for each request.

A view is a sorted list of the hosts that pass a query. It catches up from the hosts that changed
since it was last used. A request filters the first few hosts of the narrowest view that holds
all of its own. If that keeps falling short, it gets a narrower view.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from operator import attrgetter, eq, itemgetter

from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.index.columns import Columns
from schedload._core.index.compiled_query import CompiledQuery, Entry, HostRules, passing
from schedload._core.index.follower import Follower
from schedload._core.policy import Policy
from schedload._core.request import WHOLE_FARM, Needs, Query, Selection, Unbooked
from schedload._core.work import STEP, Pace, Stream, Work, chunks

# A view of 10,000 hosts takes about 1 MB, and as long to build as several scans.
MAX_VIEWS = 32
SCANS_BEFORE_VIEW = 8
# A view is replaced only after this many requests have passed without using it.
_IDLE_READS = 500
_MAX_COMPILED = 1024
_HEAD = 40
# A query that costs more than this for each host is tried on fewer.
_CHEAP = 2 * STEP // _HEAD

_EVERY_HOST = Query(WHOLE_FARM, Needs(load=0))
_host_of = itemgetter(2)


class _View(Follower):
    def __init__(self, compiled: CompiledQuery, table: HostTable) -> None:
        super().__init__(table, compiled.cost + 10)
        self._compiled = compiled
        self.last_read = 0
        self.clear()

    def clear(self) -> None:
        self.sorted: list[Entry] = []
        self._entries: dict[HostState, Entry] = {}

    def update(self, host: HostState) -> None:
        old, new = self._entries.get(host), self._compiled.entry(host)
        if old == new:
            return
        if old is not None:
            del self.sorted[bisect_left(self.sorted, old)]
        if new is None:
            del self._entries[host]
        else:
            insort(self.sorted, new)
            self._entries[host] = new


def _first_large_enough(entries: list[Entry], compiled: CompiledQuery) -> int:
    floor, start = compiled.rating.floor, 0
    while start < len(entries):
        key = entries[start][0]
        least = (*key[:2], floor) if compiled.tiers else floor
        if key >= least:
            break
        start = bisect_left(entries, least, start, key=itemgetter(0))
    return start


def _filtered(compiled: CompiledQuery, hosts: Sequence[HostState]) -> Stream[HostState]:
    for some in chunks(hosts, compiled.cost):
        yield from passing(compiled.tests, some)
        yield None


def _best_first(entries: list[Entry]) -> Iterator[HostState]:
    """Sort only as far as the caller reads."""
    heapq.heapify(entries)
    while entries:
        yield heapq.heappop(entries)[2]


def _sorted(compiled: CompiledQuery, hosts: Sequence[HostState]) -> Stream[HostState]:
    entries: list[Entry] = []
    for some in chunks(hosts, compiled.cost):
        entries += filter(None, map(compiled.rated, passing(compiled.tests, some)))
        yield None
    yield from _best_first(entries)


class Index:
    def __init__(self, table: HostTable, policy: Policy, host_rules: HostRules) -> None:
        self._table = table
        self._host_rules = host_rules
        self._reads = 0
        self.set_policy(policy)
        # These two do not depend on the policy.
        self._every_host = _View(self.compiled(_EVERY_HOST), table)
        self._columns = Columns(table)

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        self._compiled: OrderedDict[Query, CompiledQuery] = OrderedDict()
        self._views: dict[Query, _View] = {}
        self._scans: dict[Query, int] = {}

    def compiled(self, query: Query) -> CompiledQuery:
        compiled = self._compiled.get(query)
        if compiled is None:
            compiled = CompiledQuery(query, self._policy, self._host_rules)
            if len(query.selection.among or ()) <= 1:  # A query with a list is seldom repeated.
                self._compiled[query] = compiled
                if len(self._compiled) > _MAX_COMPILED:
                    self._compiled.popitem(last=False)
        return compiled

    def considered(self, selection: Selection) -> list[HostState]:
        """The hosts that a selection lists, or else all, in no order."""
        hosts = self._table.hosts
        if selection.among is None:
            return list(hosts.values())
        return list(filter(None, map(hosts.get, selection.among)))

    def in_order(self, compiled: CompiledQuery) -> Stream[HostState]:
        """The hosts that could take a slot, best first.

        A host may change after it has been put in order, so test it again before using it. For
        that reason the first of a view, which is usually the one taken, is not tested here.
        """
        if compiled.query.selection.among is not None:
            yield from _sorted(compiled, self.considered(compiled.query.selection))
            return
        self._reads += 1
        # The view of every host leaves out drained ones.
        has_all = compiled.in_default_order and not compiled.query.selection.allow_drained
        narrower, view = None, self._every_host if has_all else None
        for query in compiled.wider_queries:
            if kept := self._views.get(query):
                view = kept
                break
            narrower = query
        head: list[Entry] = []
        if view:
            view.last_read = self._reads
            yield from view.catch_up()
            start = _first_large_enough(view.sorted, compiled) if compiled.rating.floor else 0
            end = start + (_HEAD if compiled.cost < _CHEAP else 2 * STEP // compiled.cost)
            head, is_all = view.sorted[start:end], end >= len(view.sorted)
            for entry in head:
                if entry is head[0] or compiled.passes(entry[2]):
                    yield entry[2]
            if is_all:
                return
        if narrower:
            self._note_scan(narrower)
        if view is None or view is self._every_host:
            rest = self._scan(compiled)
        else:
            rest = _filtered(compiled, list(map(_host_of, view.sorted)))
        seen = set(map(_host_of, head))
        yield from (host for host in rest if host not in seen)

    def _note_scan(self, query: Query) -> None:
        if len(self._scans) > _MAX_COMPILED:
            self._scans.clear()
        self._scans[query] = self._scans.get(query, 0) + 1
        if self._scans[query] <= SCANS_BEFORE_VIEW:
            return
        if len(self._views) >= MAX_VIEWS:
            idlest = min(self._views, key=lambda one: self._views[one].last_read)
            if self._reads - self._views[idlest].last_read < _IDLE_READS:
                return
            del self._views[idlest]
        del self._scans[query]
        view = self._views[query] = _View(self.compiled(query), self._table)
        view.last_read = self._reads

    def _few_hosts(self, unbooked: Unbooked) -> Work[list[HostState] | None]:
        """When most of the farm is booked, as for maintenance, only the rest need be scanned."""
        query = Query(WHOLE_FARM._replace(unbooked=unbooked), Needs(load=0), rating="0")
        if not (view := self._views.get(query)):
            self._note_scan(query)
            return None
        view.last_read = self._reads
        yield from view.catch_up()
        is_few = 4 * len(view.sorted) < len(self._table.hosts)
        return list(map(_host_of, view.sorted)) if is_few else None

    def _scan(self, compiled: CompiledQuery) -> Stream[HostState]:
        query = compiled.query
        unbooked = not query.selection.allow_drained and query.selection.unbooked
        if unbooked and (few := (yield from self._few_hosts(unbooked))) is not None:
            yield from _sorted(compiled, few)
            return
        if not query.rates_by_expression or compiled.tiers:
            hosts, _ = yield from self._columns.select(query.selection)
            yield from _sorted(compiled, hosts)
            return
        # Rate first, so that only the best hosts need be put to the other rules.
        hosts, values = yield from self._columns.select(query.selection, query.rating)
        lowest = min(values, default=math.inf)
        if lowest == math.inf:
            return
        tied = compress(hosts, map(eq, values, repeat(lowest)))
        yield from _filtered(compiled, sorted(tied, key=attrgetter("key")))
        rest: Iterable[Entry] = (
            (value, host.key, host)
            for value, host in zip(values, hosts, strict=True)
            if lowest < value < math.inf and host.present
        )
        pace = Pace()
        for host in _best_first(list(rest)):
            if compiled.passes(host):
                yield host
            if pace.is_due(compiled.cost + 6):
                yield None

    def catch_up(self) -> Work[None]:
        """Do a little now, so that no request has to do it all. It may be stopped between steps."""
        yield from self._every_host.catch_up()
        yield from self._columns.catch_up()
