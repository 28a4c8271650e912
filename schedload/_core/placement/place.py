"""Running the pipeline: a request gets all its slots, or a refusal."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.index.compiled_query import CompiledQuery
from schedload._core.index.ranked_views import Index
from schedload._core.placement.attempt import CHARGE_COST, HOLDS_ENDED, NOW, Attempt, Horizon
from schedload._core.placement.cover import Cover, Shortfall, cover
from schedload._core.placement.gates import Gates
from schedload._core.placement.pipeline import Offer, PartRules, Pipeline
from schedload._core.placement.rule import (
    BOOKED_SOON,
    NORMAL,
    PREFERRED,
    Grouping,
    Kind,
    Quota,
    Refusal,
)
from schedload._core.policy import Policy
from schedload._core.request import Part, Query, Request
from schedload._core.work import STEP, Work
from schedload._model.units import format_count

ROOM = "room"


def refusal_by(quota: Quota, attempt: Attempt, part: int | None = None, cost: int = 1) -> Refusal:
    reason = quota.reason()
    return Refusal(
        Kind.CALLER_BLOCKED if quota.is_personal else Kind.BLOCKED,
        quota.code,
        reason,
        part,
        attempt.topics + quota.topics,
        quota.watch and quota.watch(),
        cost,
        version=attempt.version,
        awaited=f"{quota.awaited}: {quota.state or reason}",
    )


def _on_hosts(groupings: list[Grouping], *, is_distinct: bool = False) -> str:
    hosts = " on different hosts" if is_distinct else " on hosts" if groupings else ""
    return " ".join([hosts, *(one.words for one in groupings)])


def _refusal_for(shortfall: Shortfall, parts: Sequence[PartRules]) -> Refusal:
    attempt, query, awaited = parts[0].attempt, None, ""
    if shortfall.part is None:
        reason = "the hosts that would do have no room for all of its slots together"
        awaited = "room for all of its slots together"
        awaited += _on_hosts([one for one in parts[0].groupings if one.spans_parts])
        awaited += ", under a limit on CPUs" if attempt.most_load < math.inf else ""
    else:
        parts = [parts[shortfall.part]]
        slots = parts[0].part.slots
        reason = f"there is room for {format_count(shortfall.room)} of the {slots} slots"
        reason += _on_hosts(parts[0].groupings, is_distinct=parts[0].part.distinct)
        if slots == 1 and not attempt.given_back:
            query = parts[0].compiled.query
    blockers = [rule for part in parts for rule in part.blocked_by.values() if rule.is_temporary]
    if attempt.most_load < math.inf:
        blockers += [rule for part in parts for rule in part.live if rule.is_personal]
    for part in parts:
        # The watch serves everyone who asks for the same, so it uses only the live rules that
        # this refusal rests on.
        part.live = list(part.blocked_by.values())
    kind = Kind.BLOCKED if blockers else Kind.NO_ROOM
    return Refusal(
        Kind.CALLER_BLOCKED if any(rule.is_personal for rule in blockers) else kind,
        blockers[0].code if blockers else ROOM,
        reason,
        shortfall.part,
        attempt.topics + tuple(topic for rule in blockers for topic in rule.topics),
        shortfall.watch or (lambda host: any(part.room(host) for part in parts)),
        sum(part.cost for part in parts),
        query,
        is_temporary=bool(blockers),
        version=attempt.version,
        awaited=awaited,
    )


def spread(part: PartRules, offers: list[Offer]) -> Work[list[Slot]]:
    """Give each slot of a part to the host that is then best, as far as the hosts allow.

    `offers` is a heap, and is left ready for another job.
    """
    attempt, needs, wanted = part.attempt, part.part.query.needs, part.part.slots
    slots: list[Slot] = []
    used: list[Offer] = []
    while offers and len(slots) < wanted:
        offer = heapq.heappop(offers)
        host = offer[-1]
        fresh = part.offer(host)
        if fresh and (offer[0] == PREFERRED or fresh <= offer or not offers):
            slots.append(attempt.take(host, needs))
            fresh = part.offer(host)
            if fresh and part.part.distinct:
                used.append(fresh)
                fresh = None
        if fresh:
            heapq.heappush(offers, fresh)
        if attempt.pace.is_due(2 * part.cost + CHARGE_COST + (200 if needs.bind else 0)):
            yield
    for offer in used:
        heapq.heappush(offers, offer)
    return slots


class Placer:
    def __init__(self, table: HostTable, policy: Policy, pipeline: Pipeline) -> None:
        self._table = table
        self._pipeline = pipeline
        self.index = Index(table, policy, pipeline.host_rules)
        self.lender_for: Callable[[Request], Slot | None] = lambda request: None
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self.index.set_policy(policy)
        self.gates = Gates(self.index)

    def attempt(
        self,
        request: Request,
        now: float,
        horizon: Horizon = NOW,
        replacing: Hold | None = None,
        is_real: bool = False,
    ) -> Attempt:
        attempt = Attempt(request, self._table, self.policy, now, horizon, replacing, is_real)
        if request.parent and horizon is NOW:
            attempt.lender = self.lender_for(request)
        return attempt

    def quotas(self, attempt: Attempt) -> list[Quota]:
        return [quota for rule in self._pipeline.quotas for quota in rule(attempt)]

    def check_quotas(self, attempt: Attempt) -> Refusal | None:
        for rule in self._pipeline.quotas:
            for quota in rule(attempt):
                if quota.times < 1:
                    return refusal_by(quota, attempt)
        return None

    def check_gates(self, parts: Sequence[PartRules]) -> Work[Refusal | None]:
        for index, part in enumerate(parts):
            if gate := part.part.gate:
                attempt, query = part.attempt, part.compiled.query
                for quota in (yield from self.gates.quotas(attempt, query, gate)):
                    if quota.times < 1:
                        return refusal_by(quota, attempt, index, part.cost)
        return None

    def _refined(self, attempt: Attempt, part: Part) -> Query:
        query = part.query
        for refine in self._pipeline.refiners:
            query = refine(attempt, query)
        return query

    def _unwaived_rules_for(self, attempt: Attempt, part: Part) -> PartRules:
        return self._rules_with(attempt, part, self._refined(attempt, part))

    def _rules_with(self, attempt: Attempt, part: Part, query: Query) -> PartRules:
        if query.needs is not part.query.needs:
            part = part._replace(query=query)
        return PartRules(self._pipeline, attempt, part, self.index.compiled(query))

    def is_offered(self, attempt: Attempt, query: Query, host: HostState) -> bool:
        """Whether the host could take the request's one slot, if the request had this query."""
        return bool(self._rules_with(attempt, attempt.request.parts[0], query).offer(host))

    def rules_for(self, attempt: Attempt, part: Part) -> Work[PartRules]:
        rules = self._unwaived_rules_for(attempt, part)
        yield from self._waive(rules)
        return rules

    def _waive(self, rules: PartRules) -> Work[None]:
        for place, rule in enumerate(rules.live):
            if rule.is_waivable and not (yield from self._can_wait(rules.attempt, rules.part)):
                rules.live[place] = rule._replace(test=lambda host: True)

    def rules_for_all(self, attempt: Attempt) -> Work[list[PartRules]]:
        parts: list[PartRules] = []
        for part in attempt.request.parts:
            if parts:  # Compiling a query may have filled this step.
                yield
            parts.append(rules := self._unwaived_rules_for(attempt, part))
            if rules.live:
                yield from self._waive(rules)
        return parts

    def _can_wait(self, attempt: Attempt, part: Part) -> Work[bool]:
        """Whether hosts that pass every rule could take a part, once their holds have ended."""
        if not attempt.request.wait:
            return False
        attempt = self.attempt(attempt.request, attempt.now, HOLDS_ENDED)
        later = self._unwaived_rules_for(attempt, part)
        hosts = self.index.considered(later.compiled.query.selection)
        return isinstance((yield from cover([later], [hosts])), Cover)

    def _searches(self, part: PartRules) -> list[tuple[CompiledQuery, int]]:
        """The queries to search in turn, each with the best rank that it can still find."""
        for rule in part.live:
            if rule.normal_hosts:
                narrower = self.index.compiled(rule.normal_hosts(part.compiled.query))
                return [(narrower, NORMAL), (part.compiled, BOOKED_SOON)]
        return [(part.compiled, NORMAL)]

    def offers(self, part: PartRules, wanted: float) -> Work[list[Offer]]:
        """The best `wanted` hosts for a part, and perhaps more, best first."""
        attempt = part.attempt
        # Hosts that the index may rank too low, or leave out.
        also: Iterable[HostState] = (part.favoured,) if part.favoured else ()
        if part.preferences or attempt.given_back:
            also = chain(also, attempt.given_back, *(one.also for one in part.preferences))
            wanted = max([wanted, *(one.among_first for one in part.preferences)])
        found: dict[HostState, Offer | None] = {}
        for host in also:
            found[host] = part.offer(host)
            if attempt.pace.is_due(part.cost):
                yield
        for compiled, best_rank in self._searches(part) if part.live else [(part.compiled, NORMAL)]:
            for listed in self.index.in_order(compiled) if wanted > 0 else ():
                if listed is not None and listed not in found:
                    offer = found[listed] = part.offer(listed)
                    if offer and offer[0] <= best_rank and (wanted := wanted - 1) <= 0:
                        break
                if listed is None or attempt.pace.is_due(part.cost):
                    yield
        offers = sorted(filter(None, found.values()))
        for preference in part.preferences:
            if chosen := preference.choose([(offer[-1], offer[0]) for offer in offers]):
                offer = found[chosen]
                assert offer
                offers.remove(offer)
                return [(PREFERRED, *offer[1:]), *offers]
        return offers

    def place(self, attempt: Attempt) -> Work[list[Slot] | Refusal]:
        """Take every slot of the attempt's request, in the order of its parts, or take none."""
        if refusal := self.check_quotas(attempt):
            return refusal
        parts = yield from self.rules_for_all(attempt)
        first, has_more = parts[0], len(parts) > 1
        if (first.part.gate or has_more) and (refusal := (yield from self.check_gates(parts))):
            return refusal
        if first.part.slots == 1 and not has_more and not first.groupings:
            offers = yield from self.offers(first, 1)
            # If nothing changed between the steps, the best offer still stands. With a lender,
            # the limits depend on the host.
            if offers and attempt.version == self._table.version and not attempt.lender:
                return [attempt.take(offers[0][-1], first.part.query.needs)]
            found = yield from self._place_one(first, offers)
        else:
            found = yield from self._place_several(parts)
        if isinstance(found, Shortfall):
            return _refusal_for(found, parts)
        # Between the steps, others may have taken a counter, given the group its platform, or
        # given a sticky request its host.
        refusal, before = self.check_quotas(attempt), first.compiled.query.selection
        after = self._refined(attempt, attempt.request.parts[0]).selection
        has_strayed = after.is_kept and after.among != (found[0].host.key,)
        if refusal or has_strayed or after.platform != before.platform:
            yield from attempt.undo(found)
            return refusal or (yield from self.place(attempt))
        return found

    def _place_one(self, part: PartRules, offers: list[Offer]) -> Work[list[Slot] | Shortfall]:
        """A single slot needs no cover: it takes the first offer that still stands."""
        while offers:
            for offer in offers:
                if part.offer(offer[-1]):
                    return [part.attempt.take(offer[-1], part.part.query.needs)]
            offers = yield from self.offers(part, 1)
        return Shortfall(0)

    def _place_several(self, parts: list[PartRules]) -> Work[list[Slot] | Shortfall]:
        attempt, total = parts[0].attempt, sum(part.part.slots for part in parts)
        # A host for each slot is enough, and a few more make up for those that fill meanwhile.
        wanted: float = total + total // 4
        while True:
            version, offers, hosts = self._table.version, [], []
            for part in parts:
                needs_all = attempt.most_load < math.inf or (part.groupings and total > 1)
                offers.append((yield from self.offers(part, math.inf if needs_all else wanted)))
                hosts.append([offer[-1] for offer in offers[-1]])
            is_whole = all(len(its) < wanted for its in offers)
            found = yield from cover(parts, hosts)
            slots = []
            if isinstance(found, Cover):
                slots = yield from self._take_cover(parts, offers, found)
            while offers:  # Freeing them all at once would be a long step.
                if len(offers.pop()) + len(hosts.pop()) > STEP:
                    yield
            if slots:
                return slots
            if isinstance(found, Cover):
                found = Shortfall(is_certain=False)
            if is_whole or version == self._table.version or wanted == math.inf:
                return found
            # Hosts filled up between the steps, and there are others that were not looked at.
            wanted = math.inf

    def _take_cover(
        self, parts: list[PartRules], offers: list[list[Offer]], found: Cover
    ) -> Work[list[Slot]]:
        """Spread each part by rating. If that crowds another out, follow the cover's own plan."""
        attempt = parts[0].attempt
        by_part: list[list[Slot]] = [[] for _ in parts]
        for index in found.order:
            part, heap = parts[index], offers[index]
            if part.groupings:
                heap = yield from _in_group_of(next(iter(found.rooms[index])), part, heap)
            by_part[index] = yield from spread(part, heap)
            if len(by_part[index]) < part.part.slots:
                break
        slots = list(chain.from_iterable(by_part))
        if len(slots) == len(found.takes) and attempt.load_taken <= attempt.most_load:
            return slots
        yield from attempt.undo(slots)

        by_part = [[] for _ in parts]
        for index, host in found.takes:
            if not parts[index].offer(host):
                yield from attempt.undo(list(chain.from_iterable(by_part)))
                return []
            by_part[index].append(attempt.take(host, parts[index].part.query.needs))
            if attempt.pace.is_due(parts[index].cost + CHARGE_COST):
                yield
        return list(chain.from_iterable(by_part))


def _in_group_of(member: HostState, part: PartRules, offers: list[Offer]) -> Work[list[Offer]]:
    group, found = part.group_of(member), []
    for offer in offers:
        if part.group_of(offer[-1]) == group:
            found.append(offer)
        if part.attempt.pace.is_due(8):
            yield
    return found
