"""Is there room? One limit for each thing that a slot takes from a host."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from schedload._core.hosts.state import FREE_CPU_SLACK, HostState
from schedload._core.placement.match import Rule, Test
from schedload._core.policy import Policy
from schedload._core.request import Needs
from schedload._model.keywords import EVERY_CPU
from schedload._model.text import counted
from schedload._model.units import format_size

_ROUNDING = 1e-9


class Horizon(enum.Enum):
    NOW = enum.auto()
    HOLDS_ENDED = enum.auto()
    EMPTY = enum.auto()


class Limit(NamedTuple):
    condition: str
    # The same as `slots(host, NOW) >= 1`, but quick.
    test: Test
    slots: Callable[[HostState, Horizon], float]
    actual: Callable[[HostState], str]
    # The share of what is needed that the host has.
    share: Callable[[HostState], float]

    def as_rule(self) -> Rule:
        return Rule(
            self.condition,
            self.test,
            self.actual,
            lambda host, table: self.slots(host, Horizon.EMPTY) >= 1,
            lambda host: 1 - min(1, self.share(host)),
        )


def _times(spare: float, load: float) -> float:
    """How often `load` can be taken, if it can be whenever `spare` is not negative."""
    if spare < 0:
        return 0
    return int(spare / load) + 1 if load else math.inf


def _load(host: HostState, when: Horizon) -> float:
    if when is Horizon.NOW:
        return host.adj_load
    return host.other_load if when is Horizon.HOLDS_ENDED else 0


def _load_limit(needs: Needs) -> Limit:
    def slots(host: HostState, when: Horizon) -> float:
        if host.load_limit == math.inf or (when is Horizon.EMPTY and "load_limit" in host.dynamic):
            return math.inf
        spare, load = host.load_limit - _load(host, when), needs.load_on(host)
        return _times(spare - load + _ROUNDING, load) if spare > 0 else 0

    load = needs.load - _ROUNDING
    return Limit(
        "room under its load_limit",
        (lambda host: slots(host, Horizon.NOW))
        if needs.load == EVERY_CPU
        else (lambda host: host.under_limit and host.adj_load + load <= host.load_limit),
        slots,
        lambda host: f"adj_load = {host.adj_load:g}, load_limit = {host.load_limit:g}",
        lambda host: host.load_limit / (host.adj_load + needs.load_on(host) or 1),
    )


def _cpus(needs: Needs) -> Limit:
    wanted = needs.cpus or 1

    def slots(host: HostState, when: Horizon) -> float:
        spare = host.cpus - _load(host, when) + FREE_CPU_SLACK - wanted
        if not needs.cpus:
            return _times(spare, needs.load_on(host))
        # Measured load is given some slack. CPUs that were promised are not.
        unheld = host.cpus - (host.held_load if when is Horizon.NOW else 0) + _ROUNDING
        return _times(min(spare, unheld - wanted), wanted)

    def has_cpus(host: HostState) -> bool:
        return host.free_cpus >= wanted and host.held_load + wanted <= host.cpus + _ROUNDING

    return Limit(
        counted(wanted, "free CPU"),
        has_cpus if needs.cpus else attrgetter("free_cpus"),
        slots,
        lambda host: f"{min(host.free_cpus, int(host.cpus))} of {host.cpus:g} free",
        lambda host: (host.cpus - host.adj_load) / wanted,
    )


def _memory(mem: int) -> Limit:
    def total(host: HostState) -> float:
        unknown = math.inf if "mem_free" in host.fields else 0
        return float(host.fields.get("mem_total", unknown))

    def slots(host: HostState, when: Horizon) -> float:
        if when is Horizon.NOW:
            return host.free_mem // mem
        most = total(host)
        if when is Horizon.HOLDS_ENDED:
            most = min(most, host.free_mem + host.held_mem)
        return most if most == math.inf else most // mem

    def actual(host: HostState) -> str:
        if not total(host):
            return "it reports no memory"
        of_total = f" of {format_size(total(host))}" if total(host) < math.inf else ""
        return f"{format_size(host.free_mem)}{of_total} free"

    return Limit(
        f"{format_size(mem)} of free memory",
        lambda host: host.free_mem >= mem,
        slots,
        actual,
        lambda host: host.free_mem / mem,
    )


def _units(
    condition: str,
    wanted: int,
    *,
    total: Callable[[HostState], int],
    held: Callable[[HostState], int],
    free: Callable[[HostState], int] | None = None,
) -> Limit:
    unheld = free or (lambda host: max(0, total(host) - held(host)))

    def slots(host: HostState, when: Horizon) -> float:
        if when is Horizon.EMPTY:
            return total(host) // wanted
        return (unheld(host) + (0 if when is Horizon.NOW else held(host))) // wanted

    return Limit(
        condition,
        lambda host: unheld(host) >= wanted,
        slots,
        lambda host: f"{unheld(host)} of {total(host)} free",
        lambda host: unheld(host) / wanted - (not total(host)),
    )


def _gpus(gpus: int) -> Limit:
    return _units(
        counted(gpus, "free GPU"),
        gpus,
        total=lambda host: host.fields.get("gpus", 0),
        held=lambda host: len(host.held_gpus),
        free=lambda host: len(host.free_gpus()),
    )


def _bound_cpus(cpus: int) -> Limit:
    return _units(
        f"{counted(cpus, 'CPU')} to bind",
        cpus,
        total=HostState.bindable_cpus,
        held=lambda host: len(host.held_cpus),
    )


def counter_total(host: HostState, name: str, policy: Policy) -> int:
    total: int = host.fields.get("counter_" + name, policy.host_counters.get(name, 0))
    return total


def _counter(name: str, amount: int, policy: Policy) -> Limit:
    return _units(
        f"{amount} of counter {name}",
        amount,
        total=lambda host: counter_total(host, name, policy),
        held=lambda host: host.held_counters.get(name, 0),
    )


def limits(needs: Needs, policy: Policy) -> list[Limit]:
    found = [_load_limit(needs)]
    if needs.free_cpu:
        found.append(_cpus(needs))
    if needs.mem:
        found.append(_memory(needs.mem))
    if needs.gpus:
        found.append(_gpus(needs.gpus))
    if needs.bind:
        found.append(_bound_cpus(needs.cpus))
    return found + [_counter(name, amount, policy) for name, amount in needs.host_use]
