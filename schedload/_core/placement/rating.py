"""How good a host is. Lower is better.

Each function here gives the rating of a query, or None if the query asks for another.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from schedload._core.hosts.gpus import FIELDS, FREE, SHARED
from schedload._core.hosts.state import HostState
from schedload._core.placement.devices import chosen
from schedload._core.placement.match import show_value
from schedload._core.policy import Policy
from schedload._core.request import PACK, Query
from schedload._expr.expression import compile_expression


def _default_terms(host: HostState) -> tuple[Any, dict[str, Any]]:
    return host.rating, {
        "adj_load": host.adj_load,
        "cpus": host.cpus,
        "total_pctcpu": host.fields["total_pctcpu"],
        "max_clock": host.clock,
        "rating_mult": host.fields.get("rating_mult") or 1,
        "rating_adder": host.fields.get("rating_adder") or 0,
    }


class Rating(NamedTuple):
    # Gives something to sort by, or None for a host that cannot be used.
    rate: Callable[[HostState], Any]
    # For explanations: the number to show and what it comes from; why a host has no rating.
    terms: Callable[[HostState], tuple[Any, dict[str, Any]]] = _default_terms
    fault: Callable[[HostState], str] = lambda host: f"its rating is {host.rating:.2f}"
    # If given, a host that rates below this is too small for the slot.
    floor: Any = None
    cost: int = 2


DEFAULT = Rating(lambda host: host.rating if host.rating > 0 else None)


def by_position(query: Query, policy: Policy) -> Rating | None:
    """The order that the caller worked out."""
    if not query.ranked:
        return None
    positions = {name: position for position, name in enumerate(query.selection.among or ())}
    return Rating(lambda host: positions.get(host.key))


def by_tightest_fit(query: Query, policy: Policy) -> Rating | None:
    """Leave the smallest remainder, and an untouched host whole for as long as possible."""
    if query.rating != PACK:
        return None
    mem, quantum = query.needs.mem, policy.memory_quantum or 1

    def rate(host: HostState) -> tuple[bool, float, bool] | None:
        if host.rating <= 0:
            return None
        if host.free_cpus < 1:
            return True, host.rating, False
        room = host.free_mem // quantum if mem else host.free_cpus
        return False, room, not host.slot_count and host.free_cpus >= host.cpus

    return Rating(
        rate,
        lambda host: (host.rating, {"free_cpus": host.free_cpus, "unheld_mem": host.free_mem}),
        floor=(False, mem // quantum if mem else query.needs.cpus),
    )


def by_expression(query: Query, policy: Policy) -> Rating | None:
    if not query.rates_by_expression:
        return None
    expression = compile_expression(str(query.rating))
    rate = expression.rate

    def terms(host: HostState) -> tuple[Any, dict[str, Any]]:
        return rate(host), {name: host.fields.get(name) for name in expression.names}

    def fault(host: HostState) -> str:
        values = ", ".join(show_value(name, host.fields.get(name)) for name in expression.names)
        return f"{expression.fault(host) or 'the rating is not a finite number'}; {values}"

    return Rating(
        lambda host: None if (value := rate(host)) == math.inf else value,
        terms,
        fault,
        cost=1 + expression.cost,
    )


def by_smallest_device(query: Query, policy: Policy) -> Rating | None:
    """Open the fewest devices, and the smallest; fill the fullest; then take the default rating."""
    needs = query.needs
    if not needs.device or query.rating:
        return None

    def rate(host: HostState) -> tuple[int, int, int, float] | None:
        if host.rating <= 0:
            return None
        devices = chosen(host, needs)
        opened = [one.mem_total for one in devices if one.state == FREE]
        left = sum(one.mem_free for one in devices if one.state == SHARED)
        return len(opened), sum(opened), left, host.rating

    def terms(host: HostState) -> tuple[Any, dict[str, Any]]:
        rating, terms = _default_terms(host)
        return rating, {FIELDS[one.number].model: one.model for one in chosen(host, needs)} | terms

    return Rating(rate, terms, cost=15)
