"""Choosing which CPUs a bound slot gets."""

from __future__ import annotations

from schedload._core.hosts.state import Topology

_Core = tuple[int, ...]


def _take(cores: list[_Core], taken: frozenset[int], wanted: int) -> list[int]:
    """Whole cores first; the rest from cores that are already shared, before splitting another."""
    whole = [core for core in cores if taken.isdisjoint(core)]
    chosen: list[int] = []
    while whole and len(chosen) + len(whole[0]) <= wanted:
        chosen += whole.pop(0)
    shared = [cpu for core in cores if not taken.isdisjoint(core) for cpu in core]
    loose = [cpu for cpu in shared if cpu not in taken] + [cpu for core in whole for cpu in core]
    return chosen + loose[: wanted - len(chosen)]


def choose_cpus(topology: Topology, taken: frozenset[int], wanted: int) -> tuple[int, ...]:
    """Pick `wanted` CPUs that are not taken. The caller has checked that there are enough."""

    def in_whole_cores(socket: tuple[_Core, ...]) -> int:
        return sum(len(core) for core in socket if taken.isdisjoint(core))

    def free(socket: tuple[_Core, ...]) -> int:
        return sum(cpu not in taken for core in socket for cpu in core)

    for room in (in_whole_cores, free):
        # The fullest socket that will do, which keeps an empty one for a larger request.
        fitting = [socket for socket in topology if room(socket) >= wanted]
        if fitting:
            return tuple(sorted(_take(list(min(fitting, key=free)), taken, wanted)))
    cores = [core for socket in sorted(topology, key=free, reverse=True) for core in socket]
    return tuple(sorted(_take(cores, taken, wanted)))
