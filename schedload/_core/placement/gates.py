"""`max_jobs` and `keep_idle_cpus`: conditions on all the matching hosts together."""

from __future__ import annotations

import copy
import math
from collections import OrderedDict

from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.index.compiled_query import CompiledQuery
from schedload._core.index.follower import Follower
from schedload._core.index.ranked_views import MAX_VIEWS, Index
from schedload._core.placement.attempt import Attempt
from schedload._core.placement.rule import Quota, Test
from schedload._core.request import Gate, Needs, Query
from schedload._core.work import Work
from schedload._model.units import format_count


class _Totals(Follower):
    """The CPUs of the matching hosts, and the free CPUs of the usable ones."""

    def __init__(self, compiled: CompiledQuery, table: HostTable) -> None:
        super().__init__(table, 2 * compiled.cost + 4)
        self._compiled = compiled
        self.clear()

    def clear(self) -> None:
        self._counted: dict[str, tuple[float, int]] = {}
        self.cpus: float = 0
        self.free = 0

    def update(self, host: HostState) -> None:
        cpus, free = self._counted.pop(host.key, (0, 0))
        self.cpus -= cpus
        self.free -= free
        compiled = self._compiled
        if compiled.matches(host):
            is_usable = host.free_cpus and compiled.has_room(host) and compiled.rated(host)
            cpus, free = self._counted[host.key] = host.cpus, host.free_cpus if is_usable else 0
            self.cpus += cpus
            self.free += free

    def copy(self) -> _Totals:
        other = copy.copy(self)
        other._counted = self._counted.copy()
        return other

    def cpus_for(self, limit: float) -> float:
        """A negative limit is a share of the CPUs."""
        return int(-limit * round(self.cpus, 6) + 1e-9) if limit < 0 else limit

    def jobs_left(self, gate: Gate) -> int:
        return max(0, int(self.cpus_for(gate.max_jobs) - gate.jobs_running))

    def keeps_idle(self, gate: Gate) -> bool:
        return self.free >= self.cpus_for(gate.keep_idle_cpus)


class Gates:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._totals: OrderedDict[Query, _Totals] = OrderedDict()

    def _totals_for(self, attempt: Attempt, query: Query) -> Work[_Totals]:
        query = query._replace(needs=Needs(load=query.needs.load))
        totals = self._totals.pop(query, None) or _Totals(
            self._index.compiled(query), attempt.table
        )
        self._totals[query] = totals
        if len(self._totals) > MAX_VIEWS:
            self._totals.popitem(last=False)
        yield from totals.catch_up()
        if attempt.given_back:
            totals = totals.copy()
            for host in attempt.given_back:
                totals.update(attempt.state_of(host))
                if attempt.pace.is_due(10):
                    yield
        return totals

    def quotas(self, attempt: Attempt, query: Query, gate: Gate) -> Work[list[Quota]]:
        """They are judged once, before any slot is taken. Use each before the next `yield`."""
        totals = yield from self._totals_for(attempt, query)

        def watch() -> Test:
            own = totals.copy()

            def allows(host: HostState) -> bool:
                own.update(attempt.state_of(host))
                return bool(own.jobs_left(gate)) and own.keeps_idle(gate)

            return allows

        max_jobs, keep_idle = map(totals.cpus_for, (gate.max_jobs, gate.keep_idle_cpus))
        quotas = [
            Quota(
                "max_jobs",
                "max_jobs",
                "room under max_jobs",
                totals.jobs_left(gate),
                lambda: (
                    f"jobs_running is {format_count(gate.jobs_running)}"
                    f" and max_jobs allows {format_count(max_jobs)}"
                ),
                watch=watch,
            )
        ]
        if gate.keep_idle_cpus:
            free = totals.free
            quotas.append(
                Quota(
                    "keep_idle_cpus",
                    "keep_idle_cpus",
                    "more idle CPUs",
                    math.inf if totals.keeps_idle(gate) else 0,
                    lambda: (
                        f"{free:,} CPUs are free and keep_idle_cpus keeps {format_count(keep_idle)}"
                    ),
                    watch=watch,
                )
            )
        return quotas
