"""Which refused waiters a change could help.

A bucket, or a parked lane, sleeps on the refusal that its first waiter last got. That says what
to wake it for: a topic, a host that passes its watch, or the passing of time.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from sortedcontainers import SortedKeyList

from schedload._core.changes import Changes, Topic
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.index.compiled_query import CompiledQuery
from schedload._core.nested import remove_from
from schedload._core.placement.rule import Refusal, Test
from schedload._core.queue.buckets import Bucket, Lane
from schedload._core.request import Needs, Query, Selection
from schedload._core.timers import Timers
from schedload._core.work import STEP, Budget, Pace, Work

Sleeper = Bucket | Lane
# The hosts for which a sleeper was woken. None is for any other cause.
Openings = list[HostState] | None

_RETRY_SECONDS = 1
# Each change of a host adds this to the budget for watching: about the cost of reading a report.
# If the watches need more, changed hosts wait their turn, except those on which a hold has ended.
_UNITS_A_CHANGE = 200
_WAKING_COST = 20
# Watches that cost more than this have a list of their own, so that they delay only each other.
_COSTLY = 80


class _BySize:
    """Sleepers that need one slot, and differ at most in its memory."""

    def __init__(self, compiled: CompiledQuery) -> None:
        self.compiled = compiled
        self.sleepers: SortedKeyList[tuple[int, Sleeper], Any] = SortedKeyList(
            key=lambda pair: (pair[0], id(pair[1]))
        )
        self.least = 0


class _Watchlist:
    def __init__(self, wake: Callable[[Sleeper, HostState], None]) -> None:
        self._wake = wake
        # By what the slot needs, memory aside; then by which hosts are meant.
        self._indexed: dict[Needs, dict[Selection, _BySize]] = {}
        # The rest are shown every host.
        self._others: dict[Sleeper, tuple[Test, int]] = {}
        self.unseen: OrderedDict[HostState, None] = OrderedDict()
        self.budget = Budget()

    def __bool__(self) -> bool:
        return bool(self._indexed or self._others)

    def add(
        self, sleeper: Sleeper, refusal: Refusal, compile: Callable[[Query], CompiledQuery]
    ) -> None:
        if (query := refusal.query) is None:
            assert refusal.watch
            self._others[sleeper] = refusal.watch, refusal.watch_cost
            return
        needs = query.needs._replace(mem=0)
        compiled = compile(Query(query.selection, needs))
        by_selection = self._indexed.setdefault(needs, {})
        group = by_selection.get(query.selection)
        if group is None:
            group = by_selection[query.selection] = _BySize(compiled)
        group.compiled = compiled  # The policy may have changed.
        group.sleepers.add((query.needs.mem, sleeper))
        group.least = group.sleepers[0][0]

    def remove(self, sleeper: Sleeper, refusal: Refusal) -> None:
        if (query := refusal.query) is None:
            del self._others[sleeper]
            return
        needs = query.needs._replace(mem=0)
        group = self._indexed[needs][query.selection]
        group.sleepers.remove((query.needs.mem, sleeper))
        if group.sleepers:
            group.least = group.sleepers[0][0]
        else:
            remove_from(self._indexed, needs, query.selection)

    def show(self, host: HostState, pace: Pace) -> Work[int]:
        """Wake those whom a host could help, and return what that cost."""
        spent = 0
        for by_selection in list(self._indexed.values()):
            spent += 3
            first = next(iter(by_selection.values()), None)
            if first is None or not first.compiled.has_room(host):
                continue
            for group in list(by_selection.values()):
                cost = 1
                if group.least <= host.free_mem:
                    cost = group.compiled.cost // 2
                    if group.compiled.matches(host):
                        for _, sleeper in group.sleepers.irange_key(None, (host.free_mem + 1,)):
                            self._wake(sleeper, host)
                            cost += _WAKING_COST
                spent += cost
                if pace.is_due(cost):
                    yield
        for sleeper, (watch, cost) in list(self._others.items()):
            if watch(host):
                self._wake(sleeper, host)
            spent += cost
            if pace.is_due(cost):
                yield
        return spent


class Wakeups:
    def __init__(
        self, table: HostTable, changes: Changes, compile: Callable[[Query], CompiledQuery]
    ) -> None:
        self._table = table
        self._changes = changes
        self._compile = compile
        self._refusals: dict[Sleeper, Refusal] = {}
        self._by_topic: dict[Topic, dict[Sleeper, None]] = {}
        self._watchlists = _Watchlist(self.wake), _Watchlist(self.wake)
        self._retries: Timers[Sleeper] = Timers()
        self._retry_budget = Budget()
        self._seen_version = 0
        self.woken: dict[Sleeper, Openings] = {}

    def refusal_of(self, sleeper: Sleeper) -> Refusal | None:
        return self._refusals.get(sleeper)

    def _watchlist(self, refusal: Refusal) -> _Watchlist:
        cheap, costly = self._watchlists
        return costly if refusal.watch_cost > _COSTLY else cheap

    def sleep(self, sleeper: Sleeper, refusal: Refusal, now: float) -> None:
        self.forget(sleeper)
        if refusal.watch:
            if not any(self._watchlists):
                self._seen_version = refusal.version
            watchlist = self._watchlist(refusal)
            watchlist.add(sleeper, refusal, self._compile)
            if refusal.version < self._seen_version:  # It has missed these changes.
                watchlist.unseen.update(dict.fromkeys(self._table.changed_since(refusal.version)))
        self._refusals[sleeper] = refusal
        for topic in refusal.topics:
            self._by_topic.setdefault(topic, {})[sleeper] = None
        if refusal.is_temporary:
            self._retries.set(sleeper, now + _RETRY_SECONDS)

    def forget(self, sleeper: Sleeper) -> None:
        self._retries.cancel(sleeper)
        if refusal := self._refusals.pop(sleeper, None):
            if refusal.watch:
                self._watchlist(refusal).remove(sleeper, refusal)
            for topic in refusal.topics:
                remove_from(self._by_topic, topic, sleeper)

    def wake(self, sleeper: Sleeper, host: HostState | None = None) -> None:
        """Mark a sleeper for another try. It keeps its refusal until it gets another."""
        if host is None:
            self.woken[sleeper] = None
        elif (openings := self.woken.setdefault(sleeper, [])) is not None:
            openings.append(host)

    def wake_at(self, sleeper: Sleeper, when: float) -> None:
        self._retries.set(sleeper, when)

    def is_worth_trying(self, sleeper: Sleeper, openings: Openings) -> bool:
        """Whether what woke it is still there. Openings that are not are dropped."""
        refusal = self._refusals.get(sleeper)
        if openings is None or refusal is None:
            return True
        while openings and not (refusal.watch and refusal.watch(openings[-1])):
            openings.pop()
        return bool(openings)

    def charge_for_failure(self, refusal: Refusal, steps: int) -> None:
        """Charge a failed try to the budget for watching, so that useless wake-ups slow down."""
        self._watchlist(refusal).budget.spend(steps * STEP)

    @property
    def has_changes(self) -> bool:
        changes, (cheap, costly) = self._changes, self._watchlists
        return bool(
            self._seen_version != self._table.version
            or changes.freed
            or changes.topics
            or changes.keys
            or (cheap.unseen and cheap.budget)
            or (costly.unseen and costly.budget)
        )

    def read_changes(self) -> Work[None]:
        """Add to `woken` those whom the changes so far could help."""
        changes, table, pace = self._changes, self._table, Pace()
        for topic in changes.topics:
            self.woken.update(self._by_topic.get(topic, ()))
        changes.topics.clear()
        freed, changes.freed = changes.freed, {}
        watchlists = list(filter(None, self._watchlists))
        changed = table.changed_since(self._seen_version) if watchlists else []
        count, self._seen_version = table.version - self._seen_version, table.version
        for watchlist in self._watchlists:
            if not watchlist:
                watchlist.unseen.clear()
                continue
            watchlist.budget.earn(count * _UNITS_A_CHANGE)
            for host in changed:
                watchlist.unseen[host] = None
        for watchlist in watchlists:
            for host in freed:
                watchlist.unseen.pop(host, None)
                yield from watchlist.show(host, pace)
                if pace.is_due(10):
                    yield
            while watchlist.unseen and watchlist.budget:
                host = watchlist.unseen.popitem(last=False)[0]
                watchlist.budget.spend((yield from watchlist.show(host, pace)))
                if pace.is_due(10):
                    yield

    def tick(self, now: float) -> None:
        for budget in (self._retry_budget, *(one.budget for one in self._watchlists)):
            budget.fill(now)
        due = self._retries.due(now)
        while self._retry_budget and (sleeper := next(due, None)):
            self._retry_budget.spend(STEP)
            self.wake(sleeper)
