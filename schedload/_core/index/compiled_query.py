"""A query made ready to run: the cacheable rules that apply to it, and its rating."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from schedload._core.hosts.state import HostState
from schedload._core.placement.rating import DEFAULT, Rating
from schedload._core.placement.rule import Rule, Test
from schedload._core.policy import Policy
from schedload._core.request import Needs, Query
from schedload._expr.expression import compile_expression
from schedload._model.fields import DERIVED_FIELDS

# Sorts by rating, then name. The host is never compared.
Entry = tuple[Any, str, HostState]
HostRule = Callable[[Query, Policy], Iterable[Rule]]


class HostRules(NamedTuple):
    """The rules that depend on nothing but a host and a query, so that their result can be kept."""

    # Which hosts are meant. A listing uses only these.
    selection: Sequence[HostRule]
    availability: Sequence[HostRule]
    room: Sequence[HostRule]
    # The first that gives a rating is used.
    ratings: Sequence[Callable[[Query, Policy], Rating | None]]


def passing(tests: Iterable[Test], hosts: Iterable[HostState]) -> Iterator[HostState]:
    """The hosts that pass every test, lazily. Stacked filters keep the loop out of Python."""
    for test in tests:
        hosts = filter(test, hosts)
    return iter(hosts)


def _passing_all(rules: list[Rule]) -> Callable[[HostState], bool]:
    tests = [rule.test for rule in rules]

    def passes(host: HostState) -> bool:
        for test in tests:  # noqa: SIM110 - all() of a generator takes three times as long.
            if not test(host):
                return False
        return True

    return passes


def _power_below(number: int) -> int:
    return 1 << number.bit_length() >> 1


class CompiledQuery:
    def __init__(self, query: Query, policy: Policy, host_rules: HostRules) -> None:
        self.query = query
        selection, availability, self.room_rules = (
            [rule for make in stage for rule in make(query, policy)]
            for stage in (host_rules.selection, host_rules.availability, host_rules.room)
        )
        self.matching_rules = selection + availability
        rules = self.matching_rules + self.room_rules
        self.tests = [rule.test for rule in rules]
        self.is_selected = _passing_all(selection)
        self.matches = _passing_all(self.matching_rules)
        self.has_room = _passing_all(self.room_rules)
        self.passes = _passing_all(rules)
        self._slot_counts = [rule.slots for rule in self.room_rules if rule.slots]

        self.rating = next(
            filter(None, (make(query, policy) for make in host_rules.ratings)), DEFAULT
        )
        pools = policy.pools_in_order(query.selection.pool) if query.selection.pool else []
        # The place of each pool in the order of spill-over, if there is more than one.
        self.tiers = {name: tier for tier, name in enumerate(pools)} if len(pools) > 1 else None
        self.in_default_order = self.rating is DEFAULT and not self.tiers
        self.cost = sum(rule.cost for rule in rules) + self.rating.cost

    def tier(self, host: HostState) -> tuple[bool, int]:
        """A full pool spills over before it is overloaded."""
        return (not host.free_cpus, self.tiers[host.fields["pool"]]) if self.tiers else (False, 0)

    def entry(self, host: HostState) -> Entry | None:
        """The host's place in the order, or None if it cannot take a slot."""
        return self.rated(host) if self.passes(host) else None

    def rated(self, host: HostState) -> Entry | None:
        value = self.rating.rate(host)
        if value is None:
            return None
        return (*self.tier(host), value) if self.tiers else value, host.key, host

    def slots_on(self, host: HostState) -> float:
        """How many slots a host has room for, one after another."""
        return min([count(host) for count in self._slot_counts])

    @cached_property
    def reads_holds(self) -> bool:
        """Whether an expression could give another answer once a slot is on the host."""
        query = self.query
        texts = *query.matches, query.rating if query.rates_by_expression else None
        return any(
            DERIVED_FIELDS.intersection(compile_expression(text).names) for text in texts if text
        )

    @cached_property
    def wider_queries(self) -> tuple[Query, ...]:
        """Queries that find all of this one's hosts, in the same order, and that many sizes of
        request share: with each size rounded down to a power of two, and with each at its least.
        """
        return tuple(dict.fromkeys(map(self._resized, (_power_below, lambda size: min(size, 1)))))

    def _resized(self, resize: Callable[[int], int]) -> Query:
        query, needs = self.query, self.query.needs
        cpus = resize(needs.cpus)
        smaller = Needs(
            load=needs.load if query.speed else cpus,
            cpus=cpus,
            mem=resize(needs.mem),
            # With `device`, the order of hosts depends on which GPUs would be taken.
            gpus=needs.gpus if needs.device else resize(needs.gpus),
            device=needs.device,
            host_use=tuple((name, resize(amount)) for name, amount in needs.host_use),
            bind=needs.bind,
            free_cpu=needs.free_cpu,
        )
        return query._replace(needs=smaller)
