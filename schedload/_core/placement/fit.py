"""Is there room? One rule for each thing that a slot takes from a host. GPUs are in `devices`.

In each, `test` is a quick form of `slots >= 1`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from operator import attrgetter

from schedload._core.hosts.state import FREE_CPU_SLACK, HostState
from schedload._core.hosts.table import HostTable
from schedload._core.placement.rule import Rule, Test
from schedload._core.policy import Policy
from schedload._core.request import Query
from schedload._model.keywords import EVERY_CPU
from schedload._model.text import counted
from schedload._model.units import format_size

_ROUNDING = 1e-9


def _room_rule(
    condition: str,
    failure: str,
    awaited: str,
    test: Test,
    *,
    slots: Callable[[HostState], float],
    actual: Callable[[HostState], str],
    share: Callable[[HostState], float],
    could_pass_later: Callable[[HostState, HostTable], bool],
    cost: int = 1,
) -> Rule:
    """`share` is how much of what is needed the host has."""

    def gap(host: HostState) -> float:
        return 1 - min(1, share(host))

    return Rule(condition, failure, awaited, test, actual, could_pass_later, gap, slots, cost)


def fewer_than(count: int, noun: str) -> str:
    return f"has no {noun}" if count == 1 else f"has fewer than {counted(count, noun)}"


def one_or_more(count: int, noun: str) -> str:
    """Like `counted`, but with "a" or "an" for one."""
    if count != 1:
        return counted(count, noun)
    return f"{'an' if noun[0] in 'aeiouAEIOU' else 'a'} {noun}"


def _times(spare: float, load: float) -> float:
    """How many slots of `load` fit, if `spare` is the room that is left after the first."""
    if spare < 0:
        return 0
    return int(spare / load) + 1 if load else math.inf


def load_limit(query: Query, policy: Policy) -> Iterable[Rule]:
    needs = query.needs

    def slots(host: HostState) -> float:
        if host.load_limit == math.inf:
            return math.inf
        spare, load = host.load_limit - host.adj_load, needs.load_on(host)
        return _times(spare - load + _ROUNDING, load) if spare > 0 else 0

    load = needs.load - _ROUNDING
    yield _room_rule(
        "room under its load_limit",
        "has no room under load_limit",
        "room under a host's load_limit",
        slots
        if needs.load == EVERY_CPU
        else (lambda host: host.under_limit and host.adj_load + load <= host.load_limit),
        slots=slots,
        actual=lambda host: f"adj_load = {host.adj_load:g}, load_limit = {host.load_limit:g}",
        share=lambda host: host.load_limit / (host.adj_load + needs.load_on(host) or 1),
        could_pass_later=lambda host, table: (
            needs.load_on(host) <= host.load_limit + _ROUNDING or "load_limit" in host.dynamic
        ),
    )


def cpus(query: Query, policy: Policy) -> Iterable[Rule]:
    needs, wanted = query.needs, query.needs.cpus or 1

    def slots(host: HostState) -> float:
        spare = host.cpus - host.adj_load + FREE_CPU_SLACK - wanted
        if not needs.cpus:
            return _times(spare, needs.load_on(host))
        # Measured load is given some slack. CPUs that were promised are not.
        unheld = host.cpus - host.held_load + _ROUNDING
        return _times(min(spare, unheld - wanted), wanted)

    def has_cpus(host: HostState) -> bool:
        return host.free_cpus >= wanted and host.held_load + wanted <= host.cpus + _ROUNDING

    if needs.free_cpu:
        slack = _ROUNDING if needs.cpus else FREE_CPU_SLACK
        yield _room_rule(
            counted(wanted, "free CPU"),
            fewer_than(wanted, "free CPU"),
            one_or_more(wanted, "free CPU"),
            has_cpus if needs.cpus else attrgetter("free_cpus"),
            slots=slots,
            actual=lambda host: f"{min(host.free_cpus, int(host.cpus))} of {host.cpus:g} free",
            share=lambda host: (host.cpus - host.adj_load) / wanted,
            could_pass_later=lambda host, table: host.cpus + slack >= wanted,
        )


def _describe_memory(host: HostState) -> str:
    total = host.fields.get("mem_total")
    if total is None and "mem_free" in host.fields:
        return f"{format_size(host.free_mem)} free"
    if not total:
        return "it reports no memory"
    return f"{format_size(host.free_mem)} of {format_size(total)} free"


def memory(query: Query, policy: Policy) -> Iterable[Rule]:
    if mem := query.needs.mem:
        size = format_size(mem)
        yield _room_rule(
            f"{size} of free memory",
            f"has less than {size} of free memory",
            f"{size} of memory",
            lambda host: host.free_mem >= mem,
            slots=lambda host: host.free_mem // mem,
            actual=_describe_memory,
            share=lambda host: host.free_mem / mem,
            could_pass_later=lambda host, table: (
                host.fields.get("mem_total", mem if "mem_free" in host.fields else 0) >= mem
            ),
        )


def _units(
    condition: str,
    failure: str,
    wanted: int,
    *,
    total: Callable[[HostState], int],
    free: Callable[[HostState], int],
    field: str = "",
) -> Rule:
    """`total` may change if it comes from `field`."""
    return _room_rule(
        condition,
        failure,
        condition,
        lambda host: free(host) >= wanted,
        slots=lambda host: max(0, free(host)) // wanted,
        actual=lambda host: f"{max(0, free(host))} of {total(host)} free",
        # A host that has none at all is further off than one whose units are taken.
        share=lambda host: max(0, free(host)) / wanted - (0 if total(host) else 1),
        could_pass_later=lambda host, table: total(host) >= wanted or field in host.dynamic,
        cost=2,
    )


def bound_cpus(query: Query, policy: Policy) -> Iterable[Rule]:
    if query.needs.bind:
        yield _units(
            f"{counted(query.needs.cpus, 'CPU')} to bind",
            f"{fewer_than(query.needs.cpus, 'CPU')} left to bind",
            query.needs.cpus,
            total=attrgetter("bindable_cpus"),
            free=lambda host: host.bindable_cpus - len(host.held_cpus),
        )


def host_counter_names(table: HostTable, policy: Policy) -> set[str]:
    """The counters that each host has its own of."""
    fields = (name for name in table.known_fields if name.startswith("counter_"))
    names = {*policy.host_counters, *(name.removeprefix("counter_") for name in fields)}
    return names.difference(policy.counters)


def counter_total(host: HostState, name: str, policy: Policy) -> int:
    total: int = host.fields.get("counter_" + name, policy.host_counters.get(name, 0))
    return total


def _counter(name: str, amount: int, policy: Policy) -> Rule:
    return _units(
        f"{amount} of counter {name}",
        f"has {'none' if amount == 1 else f'less than {amount}'} of counter {name} free",
        amount,
        total=lambda host: counter_total(host, name, policy),
        free=lambda host: counter_total(host, name, policy) - host.held_counters.get(name, 0),
        field="counter_" + name,
    )


def host_counters(query: Query, policy: Policy) -> Iterable[Rule]:
    return [_counter(name, amount, policy) for name, amount in query.needs.host_use]
