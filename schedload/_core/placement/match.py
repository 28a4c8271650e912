"""Is this host meant? One small named rule for each condition, put in order in one place.

Picks, listings and explanations all use these very rules.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.policy import Policy
from schedload._core.request import Selection
from schedload._expr.expression import Expression, compile_expression
from schedload._model.units import format_size

Test = Callable[[HostState], Any]
Hope = Callable[[HostState, HostTable], Any]


def _always(host: HostState, table: HostTable) -> bool:
    return True


def _never(host: HostState, table: HostTable) -> bool:
    return False


# A host of the wrong kind is further from what was meant than one that fails a few conditions.
_WRONG_KIND = 100.0


def _wrong_kind(host: HostState) -> float:
    return _WRONG_KIND


class Rule(NamedTuple):
    # What a host must be or have.
    condition: str
    test: Test
    # The rest are asked only of a host that fails: what it has instead, whether it could pass
    # later, and how far off it is, where an ordinary miss is at most 1.
    actual: Callable[[HostState], str]
    could_pass_later: Hope = _always
    gap: Callable[[HostState], float] = lambda host: 1


def show_value(name: str, value: object) -> str:
    if value is None:
        return f"{name} is missing"
    is_bytes = "mem" in name or name.endswith(("_free", "_size", "_bytes", "_rss", "_used"))
    if is_bytes and isinstance(value, int) and value >= 1024**2:
        return f"{name} = {format_size(value)}"
    return f"{name} = {value:.6g}" if isinstance(value, float) else f"{name} = {value!r}"


ANSWERING = Rule(
    "reporting",
    attrgetter("answering"),
    lambda host: "it is slow" if host.present else "its reporter is gone",
)
UNDRAINED = Rule(
    "not drained", attrgetter("undrained"), lambda host: f"drained: {host.fields['drained']}"
)
UNRESERVED = Rule(
    "not reserved", attrgetter("unreserved"), lambda host: f"reserved: {host.fields['reserved']}"
)
GENERAL = Rule(
    "open to requests that name no class",
    attrgetter("general"),
    lambda host: "by_request = 1",
    lambda host, table: "by_request" in host.dynamic,
    _wrong_kind,
)
REAL = Rule("a real machine", attrgetter("real"), lambda host: "fake = 1", _never, _wrong_kind)


def host_classes(host: HostState) -> list[str]:
    return sorted(
        name.removeprefix("class_")
        for name, value in host.fields.items()
        if value and name.startswith("class_")
    )


def _in_class(classes: tuple[str, ...]) -> Rule:
    first, others = classes[0], classes[1:]

    def test(host: HostState) -> Any:
        get = host.fields.get
        return get(first) or (others and any(map(get, others)))

    return Rule(
        "in class " + " or ".join(name.removeprefix("class_") for name in classes),
        test,
        lambda host: "its classes are " + (", ".join(host_classes(host)) or "none"),
        lambda host, table: any(_may_change(host, name, table) for name in classes),
        _wrong_kind,
    )


def _may_change(host: HostState, name: str, table: HostTable) -> bool:
    if name.startswith(("reserved", "drained")):
        return True
    is_fact = name not in host.dynamic and (name in host.const or name in host.stored)
    return not is_fact and name in table.field_names().moving


def _could_become_true(clause: Expression, host: HostState, table: HostTable) -> bool:
    for parts in (clause.clauses, clause.alternatives):
        if len(parts) > 1:
            combine = all if parts is clause.clauses else any
            return combine(
                part.evaluate(host) or _could_become_true(part, host, table) for part in parts
            )
    changing = [name for name in clause.names if _may_change(host, name, table)]
    known = table.field_names().known
    is_on_no_host = any(name not in known and name not in changing for name in clause.names)
    return bool(changing) and not (is_on_no_host and clause.needs_every_field)


def _matching(clause: Expression) -> Rule:
    def actual(host: HostState) -> str:
        values = ", ".join(show_value(name, host.fields.get(name)) for name in clause.names)
        fault = clause.fault(host)
        return f"{fault}; {values}".rstrip("; ") if fault else values or "it is false"

    return Rule(
        clause.text,
        clause.evaluate,
        actual,
        lambda host, table: _could_become_true(clause, host, table),
        clause.gap,
    )


def _in_pool(name: str, pools: frozenset[str]) -> Rule:
    return Rule(
        f"in pool {name}",
        lambda host: host.fields.get("pool") in pools,
        lambda host: show_value("pool", host.fields.get("pool")),
        lambda host, table: "pool" in host.dynamic,
        _wrong_kind,
    )


def _among(keys: tuple[str, ...], *, named: bool) -> Rule:
    allowed = frozenset(keys)
    return Rule(
        f"the host {keys[0]}" if named else "accepted by the caller's function",
        lambda host: host.key in allowed,
        lambda host: "it is not",
        _never if named else _always,
        lambda host: 10 * _WRONG_KIND,
    )


def _on_platform(level: str, platform: str) -> Rule:
    return Rule(
        f"on the group's platform, {platform}",
        lambda host: host.platform(level) == platform,
        lambda host: f"it is {host.platform(level)}",
        _never,
    )


def selection_rules(selection: Selection, policy: Policy, *, by_clause: bool = False) -> list[Rule]:
    """What the caller asked of a host. `by_clause` gives a rule for each clause of the match."""
    rules = []
    if selection.among is not None:
        rules.append(_among(selection.among, named=selection.named))
    if selection.classes:
        rules.append(_in_class(selection.classes))
    elif not selection.named:
        rules.append(GENERAL)
    if selection.pool:
        rules.append(_in_pool(selection.pool, frozenset(policy.pools_in_order(selection.pool))))
    if selection.real:
        rules.append(REAL)
    if selection.platform:
        rules.append(_on_platform(*selection.platform))
    if selection.match:
        match = compile_expression(selection.match)
        rules += map(_matching, match.clauses if by_clause else [match])
    if not selection.allow_reserved:
        rules.append(UNRESERVED)
    return rules


OPEN_RULES = [ANSWERING, UNDRAINED]
