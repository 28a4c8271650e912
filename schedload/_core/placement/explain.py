"""Why a request gets the host that it does, or none, and what it waits for. It places nothing."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from itertools import compress
from operator import not_
from typing import NamedTuple

from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import DRAFT_COST, EMPTY, Attempt
from schedload._core.placement.pipeline import PartRules
from schedload._core.placement.place import ROOM, Placer
from schedload._core.placement.rule import Refusal, Rule
from schedload._core.request import Request
from schedload._core.work import Pace, T, Work, chunks
from schedload._model.messages import Explanation, FailedCondition

_NEAREST = 3
_PLURALS = {"is": "are", "was": "were", "has": "have", "does": "do"}

# The hosts that come nearest to passing, in order, each with the rules that it fails.
Misses = dict[HostState, list[Rule]]


class Verdict(NamedTuple):
    slots: list[Slot]
    # The part that was refused, or else the first, with nothing taken.
    part: PartRules
    # Everything in its way that is not a condition on one host.
    obstacles: list[str]


def try_out(placer: Placer, request: Request, replacing: Hold | None, now: float) -> Work[Verdict]:
    """Do what a pick would, on drafts."""
    found = yield from placer.place(placer.attempt(request, now, replacing=replacing))
    attempt = placer.attempt(request, now, replacing=replacing)
    quotas = placer.quotas(attempt)
    if not isinstance(found, Refusal):
        return Verdict(found, (yield from placer.rules_for(attempt, request.parts[0])), [])
    part = yield from placer.rules_for(attempt, request.parts[found.part or 0])
    obstacles = [quota.reason() for quota in quotas if quota.times < 1]
    if found.query is None and (found.code != ROOM or found.part is None or part.part.slots > 1):
        obstacles.append(found.reason)
    return Verdict([], part, list(dict.fromkeys(obstacles)))


def _as_seen(rule: Rule, attempt: Attempt) -> Rule:
    """The rule, applied to each host without the hold that the attempt would replace."""

    def seen(ask: Callable[[HostState], T]) -> Callable[[HostState], T]:
        return lambda host: ask(attempt.state_of(host))

    return rule._replace(
        test=seen(rule.test),
        actual=seen(rule.actual),
        gap=seen(rule.gap),
        slots=rule.slots and seen(rule.slots),
    )


def _conditions(part: PartRules) -> Work[list[Rule]]:
    rating = part.compiled.rating
    # A host at its load limit has no rating. It passes here, since it has failed the limit's rule.
    usable_rating = Rule(
        "a usable rating",
        "has no usable rating",
        "a host with a usable rating",
        lambda host: not host.under_limit or rating.rate(host) is not None,
        rating.fault,
        cost=rating.cost,
    )
    rules = [*(yield from part.by_clause()), *part.compiled.room_rules, usable_rating]
    if part.attempt.given_back:
        rules = [_as_seen(rule, part.attempt) for rule in rules]
    return rules + part.live


def _ask_each(
    ask: Callable[[HostState], T], hosts: list[HostState], cost: int, pace: Pace
) -> Work[list[T]]:
    answers: list[T] = []
    for some in chunks(hosts, cost):
        answers += map(ask, some)
        if pace.is_due(cost * (len(some) + 1)):
            yield
    return answers


def _nearest(rules: list[Rule], removed: list[list[HostState]], pace: Pace) -> Work[Misses]:
    """A host's distance is the sum, over the rules that it fails, of 1 and the rule's gap.

    The rule that removed it gives a lower bound, so most hosts are put to no other.
    """
    # The distance so far, the host's key, the index of the next rule to ask, and the host.
    heap: list[tuple[float, str, int, HostState]] = []
    for index, (rule, hosts) in enumerate(zip(rules, removed, strict=True), 1):
        gaps = yield from _ask_each(rule.gap, hosts, 8 + rule.cost, pace)
        heap += [(1 + gap, one.key, index, one) for gap, one in zip(gaps, hosts, strict=True)]
    yield
    heapq.heapify(heap)
    misses: Misses = {}
    while heap and len(misses) < _NEAREST:
        distance, key, index, host = heapq.heappop(heap)
        is_complete, failed = index == len(rules), []
        for rule in rules if is_complete else rules[index:]:
            if not rule.test(host):
                failed.append(rule)
                distance += 1 + rule.gap(host)
                pace.spent += 8 + rule.cost
            if pace.is_due(1 + rule.cost):
                yield
        if is_complete:
            misses[host] = failed
        else:
            heapq.heappush(heap, (distance, key, len(rules), host))
    return misses


def _in_words(count: int, failure: str) -> str:
    verb, rest = failure.split(" ", 1)
    return f"{count:,} {verb if count == 1 else _PLURALS.get(verb, verb)} {rest}"


def sift(part: PartRules, explanation: Explanation) -> Work[Misses]:
    """Add how many hosts each of a part's rules removes and, for a refusal, the nearest misses."""
    selection, pace = part.compiled.query.selection, part.attempt.pace
    hosts = list(part.attempt.table.hosts.values())
    total = len(hosts)
    if selection.named:  # The first rule removes the other hosts, so they are not tested.
        named = set(selection.among or ())
        hosts = [host for host in hosts if host.key in named]
    unnamed, rules, removed = total - len(hosts), (yield from _conditions(part)), []
    for rule in rules:
        passes = yield from _ask_each(rule.test, hosts, 1 + rule.cost, pace)
        removed.append(list(compress(hosts, map(not_, passes))))
        hosts = list(compress(hosts, passes))
    counts = list(map(len, removed))
    counts[0] += unnamed
    explanation["hosts"], explanation["remaining"] = total, len(hosts)
    explanation["conditions"] = [
        {"condition": rule.condition, "removed": count, "text": _in_words(count, rule.failure)}
        for rule, count in zip(rules, counts, strict=True)
        if count
    ]
    misses = {} if explanation["hostname"] else (yield from _nearest(rules, removed, pace))
    for host, failed in misses.items():
        fails: list[FailedCondition] = []
        for rule in failed:
            if not rule.test(host):  # The host may have changed between the steps.
                fails.append({"condition": rule.condition, "actual": rule.actual(host)})
                yield
        explanation["nearest"].append({"hostname": host.name, "fails": fails})
    return misses


def _most_in_a_group(part: PartRules, hosts: list[HostState], rooms: list[float]) -> Work[float]:
    return max((yield from part.room_by_group(hosts, rooms)), default=0)


def _in_the_way(
    part: PartRules, on_empty_farm: PartRules, hosts: list[HostState]
) -> Work[list[Rule]]:
    """Start from the room of an empty farm, and find the rule that leaves too little of it.

    If that rule is about room, the others of that kind which all its hosts fail are given too.
    """
    pace, slots = part.attempt.pace, part.part.slots
    # Hosts that could never serve are left out, so that a job for the one host with a GPU waits
    # for whatever closes that host, and not for the GPUs that the others lack.
    hosts = (yield from on_empty_farm.could_serve(hosts)) or hosts
    rooms: list[float] = [1] * len(hosts)
    if slots > 1:
        rooms = yield from _ask_each(
            on_empty_farm.room_in_one_job, hosts, part.cost + DRAFT_COST, pace
        )
        if (yield from _most_in_a_group(part, hosts, rooms)) < slots:
            return []
    rules = yield from _conditions(part)
    for index, rule in enumerate(rules):
        passes = yield from _ask_each(rule.test, hosts, 1 + rule.cost, pace)
        before, hosts, rooms = hosts, list(compress(hosts, passes)), list(compress(rooms, passes))
        if rule.slots and slots > 1:
            rooms = list(
                map(min, rooms, (yield from _ask_each(rule.slots, hosts, 4 + rule.cost, pace)))
            )
        if (yield from _most_in_a_group(part, hosts, rooms)) < slots:
            found = [rule]
            for other in rules[index + 1 : len(rules) - len(part.live)] if rule.slots else ():
                if other.slots and not any(
                    (yield from _ask_each(other.test, before, 1 + other.cost, pace))
                ):
                    found.append(other)
            return found
    return []


def awaited(placer: Placer, attempt: Attempt) -> Work[str]:
    """What a request lacks now, in words that can follow "waiting for". The attempt is a trial."""
    request, now, replacing = attempt.request, attempt.now, attempt.replacing
    found = yield from placer.place(attempt)
    if not isinstance(found, Refusal):
        return "its turn"
    if found.awaited:
        return found.awaited
    if not attempt.table.hosts:
        return "a host to join the farm"
    asked = request.parts[found.part or 0]
    part = yield from placer.rules_for(placer.attempt(request, now, replacing=replacing), asked)
    on_empty_farm = yield from placer.rules_for(placer.attempt(request, now, EMPTY), asked)
    hosts = placer.index.considered(part.compiled.query.selection) or list(
        attempt.table.hosts.values()
    )
    rules = yield from _in_the_way(part, on_empty_farm, hosts)
    words = " and ".join(rule.awaited for rule in rules) or "more room"
    if len(request.parts) > 1:
        words += f", for part {(found.part or 0) + 1} of {len(request.parts)}"
    return f"{words}: {found.reason}" if asked.slots > 1 else words
