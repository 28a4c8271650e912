"""Why a request gets the host that it does, or none. It places nothing."""

from __future__ import annotations

import heapq
from typing import NamedTuple

from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._core.placement.pipeline import PartRules
from schedload._core.placement.place import ROOM, Placer
from schedload._core.placement.rule import Refusal, Rule
from schedload._core.request import Request
from schedload._core.work import Work
from schedload._model.messages import Explanation, FailedCondition, NearMiss

_NEAREST = 3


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


def _conditions(part: PartRules) -> Work[list[Rule]]:
    rating = part.compiled.rating
    # A host at its load limit has no rating. It passes here, since it has failed the limit's rule.
    usable_rating = Rule(
        "a usable rating",
        lambda host: not host.under_limit or rating.rate(host) is not None,
        rating.fault,
    )
    return [*(yield from part.by_clause()), *part.compiled.room_rules, usable_rating, *part.live]


def sift(part: PartRules, explanation: Explanation) -> Work[dict[str, list[Rule]]]:
    """Test every host against a part's rules. Add how many each removes, and the nearest misses.

    Return the rules that each of those misses fails, by the host's key.
    """
    attempt, selection = part.attempt, part.compiled.query.selection
    hosts = list(attempt.table.hosts.values())
    total = len(hosts)
    if selection.named:  # The first rule removes the other hosts, so they are not tested.
        named = set(selection.among or ())
        hosts = [host for host in hosts if host.key in named]
    rules = yield from _conditions(part)
    removed = [total - len(hosts)] + [0] * (len(rules) - 1)
    misses: list[tuple[float, str, HostState]] = []
    for host in hosts:
        state = attempt.state_of(host)
        failed = [index for index, rule in enumerate(rules) if not rule.test(state)]
        if failed:
            removed[failed[0]] += 1
            # Each failed rule adds at least 1, so most hosts need no closer look.
            if len(misses) < _NEAREST or len(failed) <= misses[-1][0]:
                distance: float = 0
                for index in failed:
                    distance += 1 + rules[index].gap(state)
                    if attempt.pace.is_due(8 + 2 * rules[index].cost):
                        yield
                misses = heapq.nsmallest(_NEAREST, [*misses, (distance, host.key, state)])
        if attempt.pace.is_due(part.cost + len(rules)):
            yield
    nearest: list[NearMiss] = []
    failed_by: dict[str, list[Rule]] = {}
    for _, _, state in misses:
        fails: list[FailedCondition] = []
        for rule in rules:
            if not rule.test(state):
                fails.append({"condition": rule.condition, "actual": rule.actual(state)})
                failed_by.setdefault(state.key, []).append(rule)
                yield
        nearest.append({"hostname": state.name, "fails": fails})
    explanation["hosts"], explanation["remaining"] = total, total - sum(removed)
    explanation["nearest"] = nearest
    explanation["conditions"] = [
        {"condition": rule.condition, "removed": count}
        for rule, count in zip(rules, removed, strict=True)
        if count
    ]
    return failed_by
