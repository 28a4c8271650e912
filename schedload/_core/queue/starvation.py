"""Setting hosts and counters aside for a request that smaller ones keep passing."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import chain
from operator import itemgetter

from schedload._core.changes import Changes
from schedload._core.features import counters
from schedload._core.features.counters import Counters
from schedload._core.features.shares import Shares
from schedload._core.holds.ledger import Ledger
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.placement.attempt import EMPTY, HOLDS_ENDED, NOW, Attempt, Horizon
from schedload._core.placement.cover import Cover, cover
from schedload._core.placement.devices import chosen, could_suit
from schedload._core.placement.pipeline import PartRules
from schedload._core.placement.place import Placer
from schedload._core.placement.rule import LAST_RESORT, NORMAL, Quota, Rule
from schedload._core.queue.buckets import Bucket, Queue, Waiter
from schedload._core.request import Part, Request
from schedload._core.work import Work, collect

_REVIEW_SECONDS = 2

# The hosts that are set aside for each part of a request, by the part's index.
_ByPart = dict[int, list[HostState]]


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
        and (not theirs.gpus or mine.has_gpus_like(theirs))
        and all(use.get(name, 0) >= amount for name, amount in theirs.host_use + theirs.farm_use)
    )


def _must_yield(request: Request, starved: Waiter | None) -> bool:
    """Whether what is set aside for `starved` is closed to a request.

    An older request may pass, so two starved ones never wait for each other. So may one that
    is no smaller: it did not get ahead by fitting in a gap, and the usual order decides.
    """
    if starved is None or request is starved.request or request.since < starved.request.since:
        return False
    theirs = starved.request.parts
    return len(request.parts) != len(theirs) or not all(map(_is_no_smaller, request.parts, theirs))


def _takes_other_gpus(request: Request, starved: Request, host: HostState) -> bool:
    """Whether one slot takes only GPUs that `starved` cannot use, and leaves it enough else."""
    if any(len(one.parts) > 1 or one.parts[0].slots > 1 for one in (request, starved)):
        return False
    mine, theirs = request.parts[0].query.needs, starved.parts[0].query.needs
    if not (mine.gpus and theirs.device) or mine.bind or mine.host_use:
        return False
    load = mine.load_on(host) + theirs.load_on(host)
    return (
        load <= min(host.free_cpus, host.load_limit - host.adj_load)
        and mine.mem + theirs.mem <= host.free_mem
        and not any(could_suit(device, theirs.device) for device in chosen(host, mine))
    )


class SetAside:
    """What is set aside, and the rules that keep other requests from it."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self.hosts: dict[HostState, Waiter] = {}
        self.counters: dict[str, Waiter] = {}
        self.by_waiter: dict[Waiter, _ByPart] = {}

    def hosts_for(self, waiter: Waiter) -> list[HostState]:
        return list(dict.fromkeys(chain.from_iterable(self.by_waiter.get(waiter, {}).values())))

    def set(self, waiter: Waiter, hosts: _ByPart, names: list[str]) -> None:
        """Replace what is set aside for a waiter."""
        before = self.hosts_for(waiter)
        self.by_waiter[waiter] = hosts
        after = dict.fromkeys(self.hosts_for(waiter), waiter)
        for host in before:
            if host not in after:
                del self.hosts[host]
                self._changes.free(host)
        self.hosts |= after
        for name, one in list(self.counters.items()):
            if one is waiter and name not in names:
                del self.counters[name]
                self._changes.announce(("counter", name))
        self.counters |= dict.fromkeys(names, waiter)
        if not hosts and not names:
            del self.by_waiter[waiter]

    def clear(self, waiter: Waiter) -> bool:
        """Say whether anything was set aside."""
        if waiter not in self.by_waiter:
            return False
        self.set(waiter, {}, [])
        return True

    def counter_quotas(self, attempt: Attempt) -> Iterable[Quota]:
        if not self.counters or attempt.horizon is EMPTY:
            return ()
        return [
            Quota(
                "set_aside",
                f"counter {name}",
                0,
                partial("counter {} is set aside for a request that has waited long".format, name),
                (("counter", name),),
                is_personal=True,
            )
            for name in counters.asked_for(attempt.request.parts)
            if _must_yield(attempt.request, self.counters.get(name))
        ]

    def host_rule(self, attempt: Attempt, part: Part) -> Iterable[Rule]:
        """A request that needs no free CPU may still have such a host, if no other will do."""
        if not self.hosts or attempt.horizon is not NOW:
            return ()

        def is_open(host: HostState) -> bool:
            starved = self.hosts.get(host)
            if starved is None or not _must_yield(attempt.request, starved):
                return True
            return _takes_other_gpus(attempt.request, starved.request, host)

        return [
            Rule(
                "not set aside for a request that has waited long",
                is_open if part.query.needs.free_cpu else bool,
                lambda host: "it is",
                cost=4,
                rank=lambda host: NORMAL if is_open(host) else LAST_RESORT,
                is_temporary=True,
                is_personal=True,
            )
        ]


class StarvationGuard:
    def __init__(
        self,
        set_aside: SetAside,
        queue: Queue,
        placer: Placer,
        table: HostTable,
        ledger: Ledger,
        shares: Shares,
        farm_counters: Counters,
    ) -> None:
        self._set_aside, self._queue, self._placer = set_aside, queue, placer
        self._table, self._ledger = table, ledger
        self._shares, self._counters = shares, farm_counters

    def review(self, bucket: Bucket, now: float) -> Work[float]:
        """Set aside, for one of a bucket's waiters, what it lacks. Return when to look again."""
        set_aside, policy, heads = self._set_aside, self._placer.policy, bucket.heads()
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
                and (kept or amount > self._counters.free(name, now))
            ]
            if hosts is None or not waiter.lane:
                set_aside.clear(waiter)
            else:
                set_aside.set(waiter, hosts, short)
        return now + _REVIEW_SECONDS

    def _attempt(self, waiter: Waiter, now: float, horizon: Horizon = NOW) -> Attempt:
        request = waiter.request
        replacing = self._ledger.find(request.caller.user, request.key)
        return self._placer.attempt(request, now, horizon, replacing)

    def _is_within_limits(self, waiter: Waiter, now: float) -> bool:
        quotas = self._placer.quotas(self._attempt(waiter, now))
        return all(quota.times >= 1 for quota in quotas if quota.is_personal)

    def _most_deserving(self, heads: list[Waiter], now: float) -> Work[Waiter | None]:
        """The oldest starved waiter that is within its limits and not ahead of its share."""
        level, lowest = self._shares.account_level, 0.0
        if self._shares.is_fair:
            rivals = [next(iter(lanes)).waiters[0] for lanes in self._queue.by_member.values()]
            for rival in sorted(rivals, key=lambda one: level(one.request.account)):
                lowest = level(rival.request.account)
                if self._is_within_limits(rival, now):
                    break
                yield
        for waiter in heads:
            request = waiter.request
            if request.since + self._placer.policy.starvation_age > now:
                break
            if level(request.account) <= lowest and self._is_within_limits(waiter, now):
                return waiter
            yield
        return None

    def _choose(self, waiter: Waiter, kept: _ByPart, now: float) -> Work[_ByPart | None]:
        """Hosts for the parts that lack room, or None if ending holds would not serve it."""
        asked = counters.asked_for(waiter.request.parts).items()
        if any(amount > self._counters.free_once_released(name, now) for name, amount in asked):
            return None
        parts = yield from self._placer.rules_for_all(self._attempt(waiter, now))
        if not self._is_within_limits(waiter, now) or (yield from self._placer.check_gates(parts)):
            return None
        later = yield from self._placer.rules_for_all(self._attempt(waiter, now, HOLDS_ENDED))
        if len(kept) == len(later) and (yield from _covers(later, list(kept.values()))):
            return kept
        mine = self._set_aside.hosts_for(waiter)
        others = [host for host in self._table.hosts.values() if host not in self._set_aside.hosts]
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
