"""Why a request gets the host that it does, or none."""

from __future__ import annotations

import heapq
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from schedload._core.farm import Farm
from schedload._core.features.track_records.records import Standing
from schedload._core.hosts.state import HostState
from schedload._core.index.compiled_query import CompiledQuery
from schedload._core.placement import match as rules
from schedload._core.placement.feasibility import unknown_names
from schedload._core.placement.match import Rule
from schedload._core.placement.place import gate_problem
from schedload._core.placement.rating import crowding, rating_terms
from schedload._core.queue.buckets import Waiter
from schedload._core.request import Part, Query, Request
from schedload._expr.expression import compile_expression
from schedload._model.text import counted, printable
from schedload._model.units import format_duration

Explanation = dict[str, Any]

_NEAREST = 3
_SLICE = 200


def _usable_rating(compiled: CompiledQuery) -> Rule:
    query = compiled.query

    def actual(host: HostState) -> str:
        if not query.rates_by_expression:
            return f"its rating is {host.rating:.2f}"
        rating = compile_expression(str(query.rating))
        values = ", ".join(rules.show_value(name, host.fields.get(name)) for name in rating.names)
        return f"{rating.fault(host) or 'the rating is not a finite number'}; {values}"

    # A host at its load limit has no rating, and that rule has said so already.
    return Rule(
        "a usable rating",
        lambda host: not host.under_limit or compiled.rate(host) is not None,
        actual,
    )


def _all_rules(farm: Farm, request: Request, part: Part, query: Query, now: float) -> list[Rule]:
    compiled, placer, app = farm.views.compiled(query), farm.placer, request.app
    found = rules.selection_rules(query.selection, farm.policy, by_clause=True) + rules.OPEN_RULES
    if part.avoid:
        found.append(
            Rule("not tried already", lambda host: host.key not in part.avoid, lambda _: "it was")
        )
    found += [limit.as_rule() for limit in compiled.limits]
    found.append(_usable_rating(compiled))
    if app:
        worst = (
            Standing.SUSPECT
            if placer.would_rather_wait(request, part, query, now)
            else Standing.BENCHED
        )
        found.append(
            Rule(
                "in good standing for this app",
                lambda host: placer.standing(request, host, now) <= worst,
                lambda host: farm.records.describe(app, host, now),
            )
        )
    if query.needs.free_cpu:
        found.append(
            Rule(
                "not set aside for a request that has waited long",
                lambda host: not placer.is_set_aside(request, host),
                lambda _: "it is",
            )
        )
    return found


def _sift(farm: Farm, checks: list[Rule]) -> Generator[None, None, Explanation]:
    """Put every host to the rules, pausing often so that picks go on."""
    hosts = [host for host in farm.table.hosts.values() if host.joined]
    removed = [0] * len(checks)
    misses: list[tuple[float, str, HostState]] = []
    for start in range(0, len(hosts), _SLICE):
        for host in hosts[start : start + _SLICE]:
            failed = [index for index, rule in enumerate(checks) if not rule.test(host)]
            if failed:
                removed[failed[0]] += 1
                misses.append(
                    (sum(1 + checks[index].gap(host) for index in failed), host.key, host)
                )
        misses = heapq.nsmallest(_NEAREST, misses)
        yield
    return {
        "hosts": len(hosts),
        "remaining": len(hosts) - sum(removed),
        "conditions": [
            {"condition": rule.condition, "removed": count}
            for rule, count in zip(checks, removed, strict=True)
            if count
        ],
        "nearest": [
            {
                "hostname": host.name,
                "fails": [
                    {"condition": rule.condition, "actual": rule.actual(host)}
                    for rule in checks
                    if not rule.test(host)
                ],
            }
            for _, _, host in misses
        ],
    }


def _rated(farm: Farm, request: Request, query: Query, host: HostState) -> dict[str, Any]:
    rated: dict[str, Any] = {
        "hostname": host.name,
        "rating": host.rating,
        "terms": rating_terms(host.fields),
    }
    if query.rates_by_expression:
        rating = compile_expression(str(query.rating))
        rated["rating"] = rating.evaluate(host)
        rated["terms"] = {name: host.fields.get(name) for name in rating.names}
    elif query.rating == "pack":
        rated["terms"] = {"free_cpus": host.free_cpus, "unheld_mem": host.free_mem}
    app = farm.records.apps.get(request.app or "")
    if app and app.ranking_time:
        rated["speed"] = app.speed(host)
        alone = (request.size or 1) * app.ranking_time / app.speed(host)
        rated["estimated_seconds"] = alone * crowding(host, query.needs.load_on(host))
    return rated


def _notes(farm: Farm, request: Request, part: Part, query: Query, now: float) -> Iterator[str]:
    if not farm.table.present_count:
        yield "no host is reporting to this chooser; start slreportd on each"
    if problem := farm.placer.farm_problem(request):
        yield problem
    if part.gate and (problem := gate_problem(part.gate, *farm.views.totals(query))):
        yield problem
    if part.slots > 1:
        room = sum(slots for _, slots in farm.placer.room_by_host(request, part, query, now))
        if room < part.slots:
            yield f"there is room for {room:g} of the {part.slots} slots"
    if name := request.app:
        apps = (farm.records.apps.get(one) for one in (name, "*"))
        suspects = sorted({key for app in apps if app for key in app.suspects})
        for host in islice(filter(None, map(farm.table.hosts.get, suspects)), _NEAREST):
            yield f"{host.name} ranks last: {farm.records.describe(name, host, now)}"


def waiter_notes(farm: Farm, waiter: Waiter) -> list[str]:
    """What its place in line, and its account's share, have to do with a waiter's wait."""
    request, shares, notes = waiter.request, farm.shares, []
    if hosts := farm.starvation.hosts_for(waiter):
        notes.append("set aside for this request: " + ", ".join(host.name for host in hosts[:10]))
    head = waiter.line.head() if waiter.line else None
    if head and shares.is_fair and head[0][0] == request.priority:
        first, mine = head[1].request, farm.queue.standing(waiter)
        if head[0][1] < mine[1]:
            notes.append(
                f"fair share: account {first.account} goes first, as it holds less for its weight"
                f" than {request.account}"
            )
        elif head[0][2] < mine[2]:
            notes.append(f"fair share: {first.caller.user} goes first, as that user holds less")
    return notes


def explain(farm: Farm, request: Request, now: float) -> Generator[None, None, Explanation]:
    """Work out what a pick would do, placing no hold. Others may run at each yield."""
    slots = farm.placer.place(request, now)
    farm.placer.undo(slots or [])
    part = request.parts[0]
    if slots is None:
        part = next((one for one in request.parts if not _fits(farm, request, one, now)), part)
    query = farm.placer.query_for(request, part)
    explanation: Explanation = {
        "hostname": slots[0].host.name if slots else None,
        "hostnames": [slot.host.name for slot in slots or ()],
        "notes": list(_notes(farm, request, part, query, now)),
        "winner": None,
        "runner_up": None,
    }
    if slots:
        winner = slots[0].host
        first_two = list(islice(farm.placer.candidates(request, part, query, now), 2))
        if winner not in first_two[:1] and farm.placer.favoured(
            request, part, query, first_two[0], now
        ):
            explanation["notes"].append(f"{winner.name} is the favoured host, and has a free CPU")
        explanation["winner"] = _rated(farm, request, query, winner)
        for host in first_two:
            if host is not winner and not explanation["runner_up"]:
                explanation["runner_up"] = _rated(farm, request, query, host)
    elif farm.table.present_count:
        explanation["notes"] += unknown_names(farm, part)
    explanation |= yield from _sift(farm, _all_rules(farm, request, part, query, now))
    if slots:
        explanation["nearest"] = []
    return explanation


def _fits(farm: Farm, request: Request, part: Part, now: float) -> bool:
    room = farm.placer.room_by_host(request, part, farm.placer.query_for(request, part), now)
    return sum(slots for _, slots in islice(room, part.slots)) >= part.slots


def _rating_line(label: str, rated: dict[str, Any]) -> str:
    terms = ", ".join(rules.show_value(name, value) for name, value in rated["terms"].items())
    line = f"{label}: {rated['hostname']}, rating {rated['rating']:.4g} ({terms})"
    if "estimated_seconds" in rated:
        seconds = rated["estimated_seconds"]
        time = f"{seconds:.2g}s" if seconds < 10 else format_duration(seconds)
        line += f"; speed {rated['speed']:.2f}, estimated run time {time}"
    return line


def as_text(explanation: Explanation) -> str:
    lines = []
    if explanation["hosts"]:
        hosts = counted(explanation["hosts"], "host")
        lines.append(f"{explanation['remaining']} of {hosts} met every condition")
    lines += [
        f"  {one['removed']} removed by: {one['condition']}" for one in explanation["conditions"]
    ]
    for miss in explanation["nearest"]:
        lines.append(
            f"nearest miss: {miss['hostname']}"
            if miss is explanation["nearest"][0]
            else f"then: {miss['hostname']}"
        )
        lines += [f"  needs {fail['condition']}, but {fail['actual']}" for fail in miss["fails"]]
    lines += [
        _rating_line(label, explanation[key])
        for label, key in (("winner", "winner"), ("runner-up", "runner_up"))
        if explanation[key]
    ]
    return "\n".join(printable(line) for line in lines + explanation["notes"])


def summary(explanation: Explanation) -> str:
    """What a waiter waits for, in one line."""
    if explanation["notes"]:
        return str(explanation["notes"][0])
    fails = (
        explanation["nearest"][0]["fails"]
        if explanation["nearest"] and not explanation["remaining"]
        else []
    )
    return " and ".join(fail["condition"] for fail in fails) or "its turn"
