"""Choosing the hosts and counters to set aside for a request that smaller ones keep passing."""

from __future__ import annotations

from operator import itemgetter

from schedload._core.features import counters
from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import HOLDS_ENDED
from schedload._core.placement.cover import Cover, cover
from schedload._core.placement.pipeline import PartRules
from schedload._core.queue.buckets import Bucket, Waiter
from schedload._core.queue.set_aside import ByPart
from schedload._core.state import FarmState
from schedload._core.work import Work, collect

_REVIEW_SECONDS = 2


class StarvationGuard:
    def __init__(self, farm: FarmState) -> None:
        self._farm = farm

    def review(self, bucket: Bucket, now: float) -> Work[float]:
        """Set aside, for one of a bucket's waiters, what it lacks. Return when to look again."""
        set_aside, policy, heads = self._farm.set_aside, self._farm.policy, bucket.heads()
        starves_at = heads[0].request.since + policy.starvation_age
        if starves_at > now:
            return starves_at
        waiter = next(
            (one for one in set_aside.by_waiter if one.lane and one.lane.bucket is bucket), None
        )
        waiter = waiter or (yield from self._most_deserving(heads, now))
        if waiter:
            kept = set_aside.by_waiter.get(waiter, {})
            hosts = yield from self._choose(waiter, kept, now)
            short = [
                name
                for name, amount in counters.asked_for(waiter.request.parts).items()
                if set_aside.counters.get(name, waiter) is waiter
                and (kept or amount > self._farm.counters.free(name, now))
            ]
            if hosts is None or not waiter.lane:
                set_aside.clear(waiter)
            else:
                set_aside.set(waiter, hosts, short)
        return now + _REVIEW_SECONDS

    def _is_within_limits(self, waiter: Waiter, now: float) -> bool:
        quotas = self._farm.placer.quotas(self._farm.trial(waiter.request, now))
        return all(quota.times >= 1 for quota in quotas if quota.is_personal)

    def _most_deserving(self, heads: list[Waiter], now: float) -> Work[Waiter | None]:
        """The oldest starved waiter that is within its limits and not ahead of its share."""
        level, lowest = self._farm.turns.account_level, 0.0
        if self._farm.policy.accounts:
            rivals = [next(iter(lanes)).waiters[0] for lanes in self._farm.queue.by_member.values()]
            for rival in sorted(rivals, key=lambda one: level(one.request.account)):
                lowest = level(rival.request.account)
                if self._is_within_limits(rival, now):
                    break
                yield
        for waiter in heads:
            request = waiter.request
            if request.since + self._farm.policy.starvation_age > now:
                break
            if level(request.account) <= lowest and self._is_within_limits(waiter, now):
                return waiter
            yield
        return None

    def _choose(self, waiter: Waiter, kept: ByPart, now: float) -> Work[ByPart | None]:
        """Hosts for the parts that lack room, or None if ending holds would not serve it."""
        farm, request = self._farm, waiter.request
        if farm.role.defers(request):
            return None
        asked = counters.asked_for(request.parts).items()
        if any(amount > farm.counters.free_once_released(name, now) for name, amount in asked):
            return None
        parts = yield from farm.placer.rules_for_all(farm.trial(request, now))
        if not self._is_within_limits(waiter, now) or (yield from farm.placer.check_gates(parts)):
            return None
        later = yield from farm.placer.rules_for_all(farm.trial(request, now, HOLDS_ENDED))
        if len(kept) == len(later) and (yield from _covers(later, list(kept.values()))):
            return kept
        mine = farm.set_aside.hosts_for(waiter)
        others = [host for host in farm.table.hosts.values() if host not in farm.set_aside.hosts]
        if not kept and (yield from _covers(parts, [others] * len(parts))):
            return {}

        # The hosts that are nearest to having room go first.
        keys = yield from collect(((-one.free_cpus, one.held_load, one.key) for one in others), 3)
        others = [host for _, host in sorted(zip(keys, others, strict=True), key=itemgetter(0))]
        yield
        choices = [list(dict.fromkeys(kept.get(i, []) + mine + others)) for i in range(len(later))]
        found = yield from cover(later, choices)
        if not isinstance(found, Cover):
            return None
        by_part: dict[int, dict[HostState, None]] = {index: {} for index in range(len(parts))}
        for index, host in found.takes:
            by_part[index][host] = None
        wanted = {host for _, host in found.takes}
        spare = [host for host in others if host not in wanted]
        for index, part in enumerate(parts if len(parts) > 1 else ()):
            if index not in kept and (yield from _covers([part], [spare])):
                del by_part[index]
        return {index: list(hosts) for index, hosts in by_part.items()}


def _covers(parts: list[PartRules], hosts: list[list[HostState]]) -> Work[bool]:
    return isinstance((yield from cover(parts, hosts)), Cover)
