"""A query made ready to run: its rules in order, and its rating."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from schedload._core.hosts.state import HostState
from schedload._core.placement import fit as room
from schedload._core.placement import match as rules
from schedload._core.placement import rating
from schedload._core.policy import Policy
from schedload._core.request import Query

# Sorts as (rating, name); the host rides along and is never compared.
Entry = tuple[Any, str, HostState]


def passing(tests: Iterable[rules.Test], hosts: Iterable[HostState]) -> Iterator[HostState]:
    """The hosts that pass every test, lazily. Stacked filters keep the loop out of Python."""
    for test in tests:
        hosts = filter(test, hosts)
    return iter(hosts)


def _passes(tests: list[rules.Test], host: HostState) -> bool:
    for test in tests:  # noqa: SIM110 - all() of a generator takes three times as long.
        if not test(host):
            return False
    return True


class CompiledQuery:
    def __init__(
        self, query: Query, policy: Policy, unit_time: Callable[[HostState], float] | None = None
    ) -> None:
        self.query = query
        self.policy = policy
        selection = query.selection
        self.selection_tests = [rule.test for rule in rules.selection_rules(selection, policy)]
        self.matching_tests = self.selection_tests + [rule.test for rule in rules.OPEN_RULES]
        self.limits = room.limits(query.needs, policy)
        self.room_tests = [limit.test for limit in self.limits]
        self.tests = self.matching_tests + self.room_tests

        pools = policy.pools_in_order(selection.pool) if selection.pool else []
        # The place of each pool in the order of spill-over, if there is more than one.
        self.tiers = {name: tier for tier, name in enumerate(pools)} if len(pools) > 1 else None
        self.rate = self._rater(unit_time)
        self.in_default_order = self.rate is rating.by_default and not self.tiers

    def _rater(self, unit_time: Callable[[HostState], float] | None) -> rating.Rate:
        query = self.query
        if query.ranked:
            return rating.by_position(query.selection.among or ())
        if query.rating == rating.PACK:
            return rating.by_tightest_fit(query.needs, self.policy.memory_quantum)
        if query.speed and unit_time:
            return rating.by_run_time(unit_time, query.needs, small=query.speed[2])
        if query.rates_by_expression:
            return rating.by_expression(str(query.rating))
        return rating.by_default

    def tier(self, host: HostState) -> int:
        return self.tiers[host.fields["pool"]] if self.tiers else 0

    def is_selected(self, host: HostState) -> bool:
        return _passes(self.selection_tests, host)

    def matches(self, host: HostState) -> bool:
        return _passes(self.matching_tests, host)

    def has_room(self, host: HostState) -> bool:
        return _passes(self.room_tests, host)

    def entry(self, host: HostState) -> Entry | None:
        """The host's place in the order, or None if it cannot take a slot."""
        return self.rated(host) if _passes(self.tests, host) else None

    def rated(self, host: HostState) -> Entry | None:
        value = self.rate(host)
        if value is None:
            return None
        if self.tiers:
            # A full pool spills over before it is overloaded.
            value = (not host.free_cpus, self.tier(host), value)
        return value, host.key, host

    def entries(self, hosts: Iterable[HostState]) -> list[Entry]:
        return list(filter(None, map(self.rated, passing(self.tests, hosts))))

    def slots_on(self, host: HostState, when: room.Horizon = room.Horizon.NOW) -> float:
        """How many slots a matching host could take, one after another."""
        return min(limit.slots(host, when) for limit in self.limits)
