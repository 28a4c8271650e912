"""How good a host is. Lower is better."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from schedload._expr.expression import compile_expression

if TYPE_CHECKING:
    from schedload._core.hosts.state import HostState
    from schedload._core.request import Needs

DEFAULT_CLOCK = 2000
PACK, FASTEST = "pack", "fastest"

# Gives something to sort by, or None for a host that cannot be used.
Rate = Callable[["HostState"], Any]


def default_rating(
    *, cpus: float, clock: float, pctcpu: float, adj_load: float, mult: float, adder: float
) -> float:
    busy = 0.8 + 0.2 * (pctcpu + 1) / 100
    cost = 1e9 * busy * (adj_load + 1) * mult / (cpus * 0.4 * clock)
    return math.log(cost) + adder if 0 < cost < math.inf else 0


def rating_terms(fields: Mapping[str, Any]) -> dict[str, float]:
    """The inputs of the default rating, as an explanation shows them."""
    return {
        "adj_load": fields["adj_load"],
        "cpus": fields["cpus"],
        "total_pctcpu": fields["total_pctcpu"],
        "max_clock": fields.get("max_clock") or DEFAULT_CLOCK,
        "rating_mult": fields.get("rating_mult") or 1,
        "rating_adder": fields.get("rating_adder") or 0,
    }


def by_default(host: HostState) -> float | None:
    return host.rating if host.rating > 0 else None


def by_expression(text: str) -> Rate:
    rate = compile_expression(text).rate
    return lambda host: None if (value := rate(host)) == math.inf else value


def by_tightest_fit(needs: Needs, quantum: int) -> Rate:
    """Leave the smallest remainder, and an untouched host whole for as long as possible."""

    def rate(host: HostState) -> tuple[bool, float, bool] | None:
        if host.rating <= 0:
            return None
        if host.free_cpus < 1:
            return True, host.rating, False
        room = host.free_mem // (quantum or 1) if needs.mem else host.free_cpus
        return False, room, not host.slots and host.free_cpus >= host.cpus

    return rate


def by_position(names: tuple[str, ...]) -> Rate:
    """The order that the caller worked out."""
    positions = {name: position for position, name in enumerate(names)}
    return lambda host: positions.get(host.key)


def crowding(host: HostState, load: float) -> float:
    """How many times longer a job would take here than on the same host when idle."""
    return max(1.0, (host.adj_load + load) / host.cpus)


def by_run_time(unit_time: Callable[[HostState], float], needs: Needs, *, small: bool) -> Rate:
    """Finish soonest. A small job leaves the second half of a fast host to the large ones."""

    def rate(host: HostState) -> tuple[int, float, float] | None:
        if host.rating <= 0:
            return None
        load = needs.load_on(host)
        time = unit_time(host) * crowding(host, load)
        if not small or host.adj_load + load <= host.cpus / 2:
            return 0, time, host.rating
        return (1, -time, host.rating) if host.free_cpus >= 1 else (2, time, host.rating)

    return rate
