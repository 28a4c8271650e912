"""Telling "not now" from "never"."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from schedload._core.features.shares import asked_for
from schedload._core.hosts.membership import GONE_SECONDS
from schedload._core.placement.fit import Horizon
from schedload._core.placement.match import selection_rules
from schedload._core.request import Part, Request, farm_use
from schedload._expr.expression import compile_expression
from schedload._model.errors import UsageError, suggestion
from schedload._model.text import counted

if TYPE_CHECKING:
    from schedload._core.farm import Farm


def check_counters(farm: Farm, request: Request) -> None:
    """Refuse a counter that neither the configuration nor any host has."""
    for part in request.parts:
        for name, _ in part.query.needs.host_use:
            fields = farm.table.field_names().known
            if name in farm.policy.host_counters or "counter_" + name in fields:
                continue
            known = {*farm.policy.counters, *farm.policy.host_counters}
            known |= {one.removeprefix("counter_") for one in fields if one.startswith("counter_")}
            listing = f"the counters are {', '.join(sorted(known))}" if known else "there are none"
            raise UsageError(f"unknown counter {name}; {listing}")


def unknown_names(farm: Farm, part: Part) -> list[str]:
    """A note for each class or field in a part that no host has."""
    selection, rating = part.query.selection, part.query.rating
    known = farm.table.field_names().known
    classes = {name.removeprefix("class_") for name in known if name.startswith("class_")}
    notes = [
        f"no host has a class {name}{suggestion(name, classes)}"
        for name in (field.removeprefix("class_") for field in selection.classes)
        if name not in classes
    ]
    for text in filter(None, (selection.match, rating if part.query.rates_by_expression else None)):
        notes += [
            f"no host has a field {name}{suggestion(name, known)}"
            for name in compile_expression(text).names
            if name not in known
        ]
    return notes


def why_impossible(farm: Farm, request: Request, now: float) -> str | None:
    """Why waiting could never help, if it could not."""
    for name, amount in farm_use(request.parts).items():
        total = farm.policy.counters.get(name, 0)
        if amount > total:
            return f"counter {name} has {total} in all, and this asks for {amount}"
    if reason := farm.shares.past_limit(request, asked_for(request.parts), alone=True):
        return reason
    for part in request.parts:
        if reason := _why_part_is_impossible(farm, request, part, now):
            return reason
    return None


def _why_part_is_impossible(farm: Farm, request: Request, part: Part, now: float) -> str | None:
    table = farm.table
    query = farm.placer.query_for(request, part)
    compiled = farm.views.compiled(query)
    rules = selection_rules(query.selection, farm.policy, by_clause=True)
    if query.rates_by_expression:
        rating = compile_expression(str(query.rating))
        if table.present_count and rating.needs_every_field:
            for name in set(rating.names) - table.field_names().known:
                return f"the rating needs the field {name}, which no host has"
    slots: dict[str, float] = defaultdict(float)
    known_hosts = 0
    for host in table.hosts.values():
        if not host.present and host.gone_at + GONE_SECONDS <= now:
            continue
        if not host.joined:
            return None
        known_hosts += 1
        if host.key not in part.avoid and all(
            rule.test(host) or rule.could_pass_later(host, table) for rule in rules
        ):
            platform = host.platform(request.platform) if request.group else ""
            most = compiled.slots_on(host, Horizon.EMPTY)
            slots[platform] += min(most, 1) if part.distinct else most
            if slots[platform] >= part.slots:
                return None
    if not known_hosts:
        return None
    most = max(slots.values(), default=0)
    if not most:
        return "no host can ever take this request"
    noun = "different host" if part.distinct else "slot"
    where = " of one platform" if request.group else ""
    return f"this needs {counted(part.slots, noun)}{where}, and the farm has only {most:g}"
