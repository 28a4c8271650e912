"""Telling "not now" from "never": the pipeline, asked about an empty farm."""

from __future__ import annotations

from schedload._core.placement.attempt import EMPTY
from schedload._core.placement.cover import Cover, Shortfall, cover
from schedload._core.placement.pipeline import PartRules
from schedload._core.placement.place import Placer
from schedload._core.request import Request
from schedload._core.work import Work
from schedload._expr.expression import compile_expression
from schedload._model.text import counted
from schedload._model.units import format_count


def _missing_from_rating(part: PartRules) -> str | None:
    query, table = part.compiled.query, part.attempt.table
    if query.rates_by_expression and table.present_count:
        rating = compile_expression(str(query.rating))
        if rating.needs_every_field:
            return next((name for name in rating.names if name not in table.known_fields), None)
    return None


def _reason(shortfall: Shortfall, parts: list[PartRules]) -> str:
    if shortfall.part is None:
        return "the hosts that would do can never take all of this request's slots together"
    if not shortfall.room:
        return "no host can ever take this request"
    part = parts[shortfall.part]
    slots = counted(part.part.slots, "different host" if part.part.distinct else "slot")
    where = "".join(" " + grouping.words for grouping in part.groupings)
    return f"this needs {slots}{where}, and the farm has only {format_count(shortfall.room)}"


def why_never(placer: Placer, request: Request, now: float) -> Work[str | None]:
    """The reason, if it is certain that waiting could never help."""
    attempt = placer.attempt(request, now, EMPTY)
    if refusal := placer.check_quotas(attempt):
        return refusal.reason
    parts = yield from placer.rules_for_all(attempt)
    hosts = []
    for part in parts:
        if name := _missing_from_rating(part):
            return f"the rating needs the field {name}, which no host has"
        considered = placer.index.considered(part.compiled.query.selection)
        hosts.append((yield from part.could_serve(considered)))

    table = attempt.table
    if table.present_count < len(table.hosts):
        # A host that is still in the table only for its holds does not count.
        lost = {host for host in table.hosts.values() if not host.present and host.lost_at <= now}
        if len(lost) == len(table.hosts):
            return None
        for index, its in enumerate(hosts if lost else ()):
            hosts[index] = [host for host in its if host not in lost]
            yield
    if not table.hosts:
        return None
    found = yield from cover(parts, hosts)
    if isinstance(found, Cover) or not found.is_certain:
        return None
    return _reason(found, parts)
