"""How many jobs like this one would be granted, one after another."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from schedload._core.hosts.state import HostState
from schedload._core.placement.cover import Rooms
from schedload._core.placement.pipeline import Offer, PartRules
from schedload._core.placement.place import Placer, spread
from schedload._core.placement.rule import Quota
from schedload._core.request import Request
from schedload._core.role import STANDBY, STANDBY_LIMIT
from schedload._core.work import Pace, Work
from schedload._model.errors import RefusedError, UsageError

HOSTS = "hosts"
# The most slots that are tried one by one. It takes several seconds.
_MAX_TRIED = 500_000


class Capacity(NamedTuple):
    jobs: int
    # `HOSTS`, or the name of a quota.
    limited_by: str
    part: PartRules
    rooms: Rooms


def _rooms_on(
    hosts: Iterable[HostState], room_on: Callable[[HostState], float], cost: int, pace: Pace
) -> Work[Rooms]:
    rooms: Rooms = {}
    for host in hosts:
        if room := room_on(host):
            rooms[host] = room
        if pace.is_due(cost):
            yield
    return rooms


def rooms_for(placer: Placer, part: PartRules) -> Work[Rooms]:
    """How many slots each host could take now."""
    hosts = placer.index.considered(part.compiled.query.selection)
    return _rooms_on(hosts, part.room, part.cost + 6, part.attempt.pace)


def _rooms_among(part: PartRules, smaller: Rooms) -> Work[Rooms]:
    """The same, given the hosts with room for a slot that differs only in being smaller."""
    room_on = part.room if part.live else part.compiled.slots_on
    return _rooms_on(smaller, room_on, part.cost, part.attempt.pace)


def capacities(placer: Placer, request: Request, now: float) -> Work[list[int]]:
    """For each part alone, until one fits nowhere. Each must be a larger size of the one before."""
    found: list[int] = []
    rooms = None
    for part in request.parts:
        alone = Request((part,), request.caller, request.account, request.options, now)
        jobs, _, _, rooms = yield from capacity(placer, alone, now, rooms)
        found.append(jobs)
        if not jobs:
            break
    return found


def capacity(
    placer: Placer, request: Request, now: float, smaller: Rooms | None = None
) -> Work[Capacity]:
    if len(request.parts) != 1:
        raise UsageError("capacity is for one kind of slot")
    if not request.parts[0].query.needs.load:
        raise UsageError("capacity needs a load above 0", keyword="hold_load")
    attempt = placer.attempt(request, now)
    quotas = placer.quotas(attempt)
    part = yield from placer.rules_for(attempt, request.parts[0])
    rooms = yield from rooms_for(placer, part) if smaller is None else _rooms_among(part, smaller)
    if gate := part.part.gate:
        quotas += yield from placer.gates.quotas(attempt, part.compiled.query, gate)
    tightest = min(quotas, key=lambda quota: quota.times)

    # Room cannot simply be added up if one job changes what the next may take in other ways.
    if (
        (part.part.distinct and part.part.slots > 1)
        or part.compiled.reads_holds
        or attempt.most_load < math.inf
        or (gate and gate.keep_idle_cpus)
        or any(grouping.spans_parts for grouping in part.groupings)
    ):
        jobs, limited_by = yield from _one_by_one(placer, part, quotas, tightest)
        return Capacity(jobs, limited_by, part, rooms)
    totals = yield from part.room_by_group(rooms, rooms.values())
    jobs = sum(int(total) // part.part.slots for total in totals)
    if tightest.times < jobs:
        return Capacity(int(tightest.times), tightest.name, part, rooms)
    is_deferred = any(rule.code == STANDBY for rule in part.blocked_by.values())
    return Capacity(jobs, STANDBY_LIMIT if is_deferred else HOSTS, part, rooms)


def _one_by_one(
    placer: Placer, part: PartRules, quotas: list[Quota], tightest: Quota
) -> Work[tuple[int, str]]:
    """Place jobs on drafts, as picks would, until one is refused."""
    watches = {quota.name: quota.watch() for quota in quotas[::-1] if quota.watch}
    by_group: dict[tuple[Hashable, Hashable], list[Offer]] = defaultdict(list)
    for offer in (yield from placer.offers(part, math.inf)):
        by_group[part.group_of(offer[-1])].append(offer)
        if part.attempt.pace.is_due(8):
            yield
    # Each group is a heap of offers, and so sorts by its best host.
    groups = [(offers, group[0]) for group, offers in by_group.items()]
    jobs, committed_to = 0, None
    while groups:
        if jobs >= tightest.times:
            return jobs, tightest.name
        if jobs * part.part.slots > _MAX_TRIED:
            raise RefusedError(f"capacity counts at most {_MAX_TRIED} slots of this kind")
        offers, shared = heapq.heappop(groups)
        slots = (yield from spread(part, offers)) if committed_to in (None, shared) else []
        if len(slots) < part.part.slots:
            yield from part.attempt.undo(slots)
            continue
        jobs, committed_to = jobs + 1, shared
        if offers:
            heapq.heappush(groups, (offers, shared))
        for name, allows in watches.items():
            for slot in slots:
                is_allowed = allows(slot.host)
                if part.attempt.pace.is_due(part.cost):
                    yield
            if groups and not is_allowed:
                return jobs, name
    return jobs, HOSTS
