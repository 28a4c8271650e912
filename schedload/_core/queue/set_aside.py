"""The hosts and counters that are set aside for a starved request, and who must keep off them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import chain

from schedload._core.changes import Changes
from schedload._core.features import counters
from schedload._core.features.turns import Turns
from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import EMPTY, NOW, Attempt
from schedload._core.placement.devices import chosen, could_suit
from schedload._core.placement.fit import one_or_more
from schedload._core.placement.rule import LAST_RESORT, NORMAL, Quota, Rule
from schedload._core.queue.buckets import Waiter
from schedload._core.request import Part, Request

# The hosts that are set aside for each part of a request, by the part's index.
ByPart = dict[int, list[HostState]]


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
        and not any(could_suit(host, device, theirs.device) for device in chosen(host, mine))
    )


class SetAside:
    def __init__(self, changes: Changes, turns: Turns) -> None:
        self._changes, self._turns = changes, turns
        self.hosts: dict[HostState, Waiter] = {}
        self.counters: dict[str, Waiter] = {}
        self.by_waiter: dict[Waiter, ByPart] = {}
        # For those whose users held as much as they wait for, at the last review: their levels.
        self._well_served: dict[Waiter, tuple[float, float]] = {}

    def hosts_for(self, waiter: Waiter) -> list[HostState]:
        return list(dict.fromkeys(chain.from_iterable(self.by_waiter.get(waiter, {}).values())))

    def set(self, waiter: Waiter, hosts: ByPart, names: list[str]) -> None:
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
        self._well_served.pop(waiter, None)
        levels = self._turns.levels(waiter.request)
        if not hosts and not names:
            del self.by_waiter[waiter]
        elif levels[1] >= self._turns.part_asked(waiter.request):
            self._well_served[waiter] = levels

    def clear(self, waiter: Waiter) -> bool:
        """Say whether anything was set aside."""
        if waiter not in self.by_waiter:
            return False
        self.set(waiter, {}, [])
        return True

    def _must_yield(self, attempt: Attempt, starved: Waiter | None) -> bool:
        """Whether what is set aside for `starved` is closed to a request."""
        request = attempt.request
        # An older request may pass, so two starved ones never wait for each other.
        if starved is None or request is starved.request or request.since < starved.request.since:
            return False
        # The starved one waits for this one's parent to end.
        if attempt.lender and self.hosts.get(attempt.lender.host) is starved:
            return False
        # Otherwise a long sweep would keep out every user who asks for less.
        is_other = request.caller.user != starved.request.caller.user
        if is_other and self._turns.levels(request) < self._well_served.get(starved, (0, 0)):
            return False
        # One that is no smaller did not get ahead by fitting in a gap.
        mine, theirs = request.parts, starved.request.parts
        return len(mine) != len(theirs) or not all(map(_is_no_smaller, mine, theirs))

    def counter_quotas(self, attempt: Attempt) -> Iterable[Quota]:
        if not self.counters or attempt.horizon is EMPTY:
            return ()
        return [
            Quota(
                "set_aside",
                f"counter {name}",
                one_or_more(amount, f"{name} licence"),
                0,
                partial("counter {} is set aside for a request that has waited long".format, name),
                (("counter", name),),
                is_personal=True,
            )
            for name, amount in counters.asked_for(attempt.request.parts).items()
            if self._must_yield(attempt, self.counters.get(name))
        ]

    def host_rule(self, attempt: Attempt, part: Part) -> Iterable[Rule]:
        """A request that needs no free CPU may still have such a host, if no other will do."""
        if not self.hosts or attempt.horizon is not NOW:
            return ()

        def is_open(host: HostState) -> bool:
            starved = self.hosts.get(host)
            if starved is None or not self._must_yield(attempt, starved):
                return True
            return _takes_other_gpus(attempt.request, starved.request, host)

        return [
            Rule(
                "not set aside for a request that has waited long",
                "is set aside for a request that has waited long",
                "a host that is not set aside for a request that has waited long",
                is_open if part.query.needs.free_cpu else lambda host: True,
                lambda host: "it is",
                cost=4,
                rank=lambda host: NORMAL if is_open(host) else LAST_RESORT,
                is_temporary=True,
                is_personal=True,
            )
        ]
