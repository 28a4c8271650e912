"""The stages that every question about placement goes through. `_core/rules.py` fills them.

    quotas        may the request have this much at all?    counters, limits
       |
    refiners      what do features add to each part's query?
       |
    gates         do the matching hosts together allow it?  max_jobs, keep_idle_cpus
       |
    host rules    which hosts could take a slot, and in what order?  Cached by the index.
       |
    part rules    which of those are open to this request at this moment?  Live rules,
       |          groupings and preferences.
    cover         is there room for every slot at once?
       |
    spread        take the best hosts, one slot at a time

A pick runs them all. `explain` and `capacity` run them on drafts. "Impossible" and the starvation
guard stop at `cover`, and ask it about a later horizon.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from schedload._core.hosts.state import HostState
from schedload._core.index.compiled_query import CompiledQuery, HostRules
from schedload._core.placement.attempt import EMPTY, NOW, Attempt
from schedload._core.placement.rule import NORMAL, Grouping, Preference, Quota, Rule, always
from schedload._core.request import Part, Query
from schedload._core.work import Work, chunks

# A host that can take a slot, in a form that sorts best first: its rank, its pool's tier, whether
# it is not the favoured host, its rating and its name.
Offer = tuple[int, tuple[bool, int], bool, Any, str, HostState]


class Pipeline(NamedTuple):
    quotas: Sequence[Callable[[Attempt], Iterable[Quota]]]
    refiners: Sequence[Callable[[Attempt, Query], Query]]
    host_rules: HostRules
    part_rules: Sequence[Callable[[Attempt, Part], Iterable[Rule | Grouping | Preference]]]


class PartRules:
    """All the rules that apply to one part in one attempt."""

    def __init__(
        self, pipeline: Pipeline, attempt: Attempt, part: Part, compiled: CompiledQuery
    ) -> None:
        self.attempt = attempt
        self.part = part
        self.compiled = compiled
        self.cost = compiled.cost + 8
        self.live: list[Rule] = []
        self.groupings: list[Grouping] = []
        self.preferences: list[Preference] = []
        for make in pipeline.part_rules:
            for one in make(attempt, part):
                if isinstance(one, Rule):
                    self.live.append(one)
                    self.cost += one.cost
                elif isinstance(one, Grouping):
                    self.groupings.append(one)
                else:
                    self.preferences.append(one)
        self.favoured: HostState | None = None
        if part.favor_host and len(keys := attempt.table.keys_for(part.favor_host)) == 1:
            self.favoured = attempt.table.hosts.get(keys[0])
        # The live rules that have kept the request off a host with room, by their `id`.
        self.blocked_by: dict[int, Rule] = {}

    def by_clause(self) -> Work[list[Rule]]:
        """The rules on which hosts are meant, with a match split into its clauses."""
        rules = []
        for rule in self.compiled.matching_rules:
            for clause in rule.clauses() if rule.clauses else [rule]:
                rules.append(clause)
                if rule.clauses:  # Compiling a clause takes about a step.
                    yield
        return rules

    def could_serve(self, hosts: list[HostState]) -> Work[list[HostState]]:
        """The hosts that no rule closes for good. At the horizon EMPTY, `room` is only for these.

        It makes no drafts, so it costs much less than `room`.
        """
        table = self.attempt.table
        for rule in (yield from self.by_clause()) + self.compiled.room_rules + self.live:
            test, could_pass_later, kept = rule.test, rule.could_pass_later, []
            if could_pass_later is always:
                continue
            for some in chunks(hosts, cost := 6 + rule.cost):
                kept += [host for host in some if test(host) or could_pass_later(host, table)]
                if self.attempt.pace.is_due(cost * (len(some) + 1)):
                    yield
            hosts = kept
        return hosts

    def _rank(self, host: HostState) -> int | None:
        """None if a live rule closes the host."""
        rank = NORMAL
        for rule in self.live:
            if not rule.test(host):
                self.blocked_by[id(rule)] = rule
                return None
            if rule.rank:
                rank = max(rank, rule.rank(host))
        return rank

    def offer(self, host: HostState) -> Offer | None:
        """The host's place in the order, or None if it cannot take a slot now."""
        compiled, state = self.compiled, self.attempt.state_of(host)
        if not compiled.passes(state) or (value := compiled.rating.rate(state)) is None:
            return None
        rank = self._rank(host) if self.live else NORMAL
        if rank is None:
            return None
        is_favoured = host is self.favoured and rank == NORMAL and state.free_cpus
        return rank, compiled.tier(state), not is_favoured, value, host.key, host

    def fits(self, host: HostState, state: HostState, taken: int) -> bool:
        """Whether a host that had `room` can take one more, in a draft that has `taken` on it."""
        for rule in self.live:
            if rule.slots and rule.slots(host) <= taken:
                self.blocked_by[id(rule)] = rule
                return False
        if self.attempt.horizon is not EMPTY and self.compiled.reads_holds:
            return self.compiled.entry(state) is not None
        return self.compiled.has_room(state)

    def room(self, host: HostState) -> float:
        """The most slots that a host could take at the attempt's horizon, ignoring `distinct`.

        It is exact unless an expression reads what is held.
        """
        if self.attempt.horizon is not NOW:
            room = self._room_later(host)
        else:
            room = self.compiled.slots_on(self.attempt.state_of(host)) if self.offer(host) else 0
        for rule in self.live:
            if room and rule.slots and (allowed := rule.slots(host)) < room:
                self.blocked_by[id(rule)], room = rule, allowed
        return room

    def _room_later(self, host: HostState) -> float:
        attempt, compiled = self.attempt, self.compiled
        for rule in self.live:
            if not (rule.test(host) or rule.could_pass_later(host, attempt.table)):
                return 0
        if attempt.horizon is EMPTY:
            return compiled.slots_on(attempt.state_of(host))
        if not compiled.reads_holds and not compiled.matches(host):
            return 0
        state = attempt.state_of(host)
        return compiled.slots_on(state) if compiled.entry(state) else 0

    def room_in_one_job(self, host: HostState) -> float:
        return min(self.room(host), 1 if self.part.distinct else self.part.slots)

    def room_by_group(
        self, hosts: Iterable[HostState], rooms: Iterable[float]
    ) -> Work[list[float]]:
        """The sum of these hosts' rooms, for each group that slots may not leave."""
        if not self.groupings:
            return [sum(rooms)]
        totals: dict[Hashable, float] = defaultdict(float)
        for host, room in zip(hosts, rooms, strict=True):
            totals[self.group_of(host)] += room
            if self.attempt.pace.is_due(8):
                yield
        return list(totals.values())

    def group_of(self, host: HostState) -> tuple[Hashable, Hashable]:
        """What the host must have in common with those of every part, and with those of this."""
        if not self.groupings:
            return (), ()
        return (
            tuple([one.key(host) for one in self.groupings if one.spans_parts]),
            tuple([one.key(host) for one in self.groupings if not one.spans_parts]),
        )
