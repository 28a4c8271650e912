"""Setting hosts and counters aside for a request that smaller ones keep passing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from schedload._core.hosts.state import HostState
from schedload._core.index.compiled_query import CompiledQuery, passing
from schedload._core.placement.fit import Horizon
from schedload._core.queue.buckets import Bucket, Waiter
from schedload._core.request import Part, Request, farm_use
from schedload._core.timers import Timers

if TYPE_CHECKING:
    from schedload._core.farm import Farm

# Finding a host scans the farm, so a line is looked at this often, and only a few at a time.
_REVIEW_SECONDS = 2
_REVIEWS_A_TICK = 4


def _is_no_smaller(one: Part, other: Part) -> bool:
    mine, theirs = one.query.needs, other.query.needs
    use = dict(mine.host_use + mine.farm_use)
    return (
        mine.free_cpu
        and one.slots >= other.slots
        and max(mine.cpus, 1) >= max(theirs.cpus, 1)
        and (mine.load == theirs.load or 0 <= theirs.load <= mine.load)
        and mine.mem >= theirs.mem
        and mine.gpus >= theirs.gpus
        and all(use.get(name, 0) >= amount for name, amount in theirs.host_use + theirs.farm_use)
    )


def must_yield(request: Request, starved: Waiter) -> bool:
    """Whether what is set aside for `starved` is closed to a request.

    An older request may pass, so two starved ones never wait for each other. So may one that
    is no smaller: it did not get ahead by fitting in a gap, and the usual order decides.
    """
    theirs = starved.request
    if request is theirs or request.since < theirs.since:
        return False
    return len(request.parts) != len(theirs.parts) or not all(
        map(_is_no_smaller, request.parts, theirs.parts)
    )


class StarvationGuard:
    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self.hosts: dict[HostState, Waiter] = {}
        self.counters: dict[str, Waiter] = {}
        self._hosts_by_part: dict[Waiter, dict[int, list[HostState]]] = {}
        self._reviews: Timers[Bucket] = Timers()

    def hosts_for(self, waiter: Waiter) -> list[HostState]:
        return [host for hosts in self._hosts_by_part.get(waiter, {}).values() for host in hosts]

    def queued(self, waiter: Waiter, line: Bucket) -> None:
        if line.by_age[0] is waiter:
            self._reviews.set(line, waiter.request.since + self._farm.policy.starvation_age)

    def left(self, waiter: Waiter, line: Bucket, now: float) -> bool:
        """Free what was set aside for a waiter that has left its line; say if there was any."""
        if not line.by_age:
            self._reviews.cancel(line)
        elif waiter in self._hosts_by_part:
            self._reviews.set(line, now)
        return self._clear(waiter)

    def _clear(self, waiter: Waiter) -> bool:
        if waiter not in self._hosts_by_part:
            return False
        for host in self.hosts_for(waiter):
            self.hosts.pop(host, None)
        self.counters = {name: one for name, one in self.counters.items() if one is not waiter}
        del self._hosts_by_part[waiter]
        return True

    def tick(self, now: float) -> None:
        for _, line in zip(range(_REVIEWS_A_TICK), self._reviews.due(now), strict=False):
            starves_at = line.by_age[0].request.since + self._farm.policy.starvation_age
            self._reviews.set(line, max(starves_at, now + _REVIEW_SECONDS))
            if starves_at <= now:
                self._review(line, now)

    def _review(self, line: Bucket, now: float) -> None:
        waiter = next((one for one in self._hosts_by_part if one.line is line), None)
        waiter = waiter or self._most_deserving(line, now)
        if waiter is None:
            return
        kept = self._hosts_by_part.get(waiter, {})
        self._clear(waiter)
        chosen = self._choose(waiter, kept)
        if chosen is None:
            return
        used, totals = self._farm.ledger.farm_use, self._farm.policy.counters
        short = [
            name
            for name, amount in farm_use(line.parts).items()
            if name not in self.counters
            and (kept or used.get(name, 0) + amount > totals.get(name, 0))
        ]
        if chosen or short:
            self._hosts_by_part[waiter] = chosen
            self.hosts.update(dict.fromkeys(self.hosts_for(waiter), waiter))
            self.counters.update(dict.fromkeys(short, waiter))

    def _most_deserving(self, line: Bucket, now: float) -> Waiter | None:
        """The line's oldest waiter that is within its limits and not ahead of its share."""
        shares, queue = self._farm.shares, self._farm.queue
        heads = [head[0][1] for other in queue.lines.values() if (head := other.head())]
        lowest_level = min(heads, default=0) if shares.is_fair else 0
        for waiter in sorted((lane.waiters[0] for lane in line.lanes()), key=lambda one: one.age):
            request = waiter.request
            if (
                request.since + self._farm.policy.starvation_age <= now
                and not shares.past_limit(request, line.amounts)
                and shares.account_level(request.account) <= lowest_level
            ):
                return waiter
        return None

    def _choose(
        self, waiter: Waiter, kept: dict[int, list[HostState]]
    ) -> dict[int, list[HostState]] | None:
        """Hosts for each part that lacks room, or None if ending holds would not make any."""
        chosen: dict[int, list[HostState]] = {}
        for index, part in enumerate(waiter.request.parts):
            compiled = self._farm.views.compiled(self._farm.placer.query_for(waiter.request, part))
            if _enough(compiled, part, kept.get(index, []), Horizon.HOLDS_ENDED):
                chosen[index] = kept[index]
                continue
            hosts = list(passing(compiled.matching_tests, self._farm.table.hosts.values()))
            if _enough(compiled, part, hosts, Horizon.NOW):
                continue
            hosts = [host for host in hosts if host not in self.hosts]
            hosts.sort(key=lambda host: (-host.free_cpus, host.held_load, host.key))
            chosen[index] = _enough(compiled, part, hosts, Horizon.HOLDS_ENDED)
            if not chosen[index]:
                return None
        return chosen


def _enough(
    compiled: CompiledQuery, part: Part, hosts: list[HostState], when: Horizon
) -> list[HostState]:
    """The first of `hosts` that together take every slot of a part, or none."""
    needed: float = part.slots
    found = []
    for host in hosts:
        if (
            host.key not in part.avoid
            and compiled.matches(host)
            and (slots := compiled.slots_on(host, when))
        ):
            found.append(host)
            needed -= 1 if part.distinct else slots
            if needed <= 0:
                return found
    return []
