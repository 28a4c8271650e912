"""Is this host one that the caller means, and is it open? A small rule for each condition."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.placement.attempt import Attempt
from schedload._core.placement.rule import Rule, always, never
from schedload._core.policy import Policy
from schedload._core.request import Part, Query
from schedload._expr.expression import Expression, compile_expression
from schedload._model.fields import as_size, stands_in

# A host of the wrong kind is further from what was meant than one that fails a few conditions.
_WRONG_KIND = 100.0
NOT_RESERVED = "not_reserved"


def _wrong_kind(host: HostState) -> float:
    return _WRONG_KIND


def show_value(name: str, value: object) -> str:
    if value is None:
        return f"{name} is missing"
    if size := as_size(name, value):
        return f"{name} = {size}"
    return f"{name} = {value:.6g}" if isinstance(value, float) else f"{name} = {value!r}"


def host_classes(host: HostState) -> list[str]:
    return sorted(
        name.removeprefix("class_")
        for name, value in host.fields.items()
        if value and name.startswith("class_")
    )


def _one_of(keys: tuple[str, ...]) -> str:
    return f"the host {keys[0]}" if len(keys) == 1 else f"one of the {len(keys)} hosts named"


def listed(query: Query, policy: Policy) -> Iterable[Rule]:
    keys, is_named = query.selection.among, query.selection.named
    if keys is not None:
        allowed = frozenset(keys)
        words = _one_of(keys) if is_named else "accepted by the caller's function"
        if query.selection.is_kept:
            words = "the host that it had last, as it is sticky"
        yield Rule(
            words,
            f"is not {words}",
            words if is_named else f"a host that is {words}",
            lambda host: host.key in allowed,
            lambda host: "it is not",
            never if is_named else always,
            lambda host: 10 * _WRONG_KIND,
        )


def in_class(query: Query, policy: Policy) -> Iterable[Rule]:
    if classes := query.selection.classes:
        first, others, wanted = classes[0], classes[1:], frozenset(classes)

        def has_true_field(host: HostState) -> bool:
            names = host.farm_classes.stand_ins(classes)
            return any(stands_in(host.fields, name) for name in names)

        def test(host: HostState) -> Any:
            get = host.fields.get
            return (
                get(first)
                or (others and any(map(get, others)))
                or (not host.farm_classes >= wanted and has_true_field(host))
            )

        def actual(host: HostState) -> str:
            names = filter(host.fields.__contains__, host.farm_classes.stand_ins(classes))
            values = "".join(f"; {show_value(name, host.fields[name])}" for name in names)
            return f"its classes are {', '.join(host_classes(host)) or 'none'}{values}"

        def could_join(host: HostState, table: HostTable) -> bool:
            names = *classes, *table.classes.stand_ins(classes)
            return any(table.may_change(host, name) for name in names)

        words = "in class " + " or ".join(name.removeprefix("class_") for name in classes)
        yield Rule(
            words,
            f"is not {words}",
            f"a host {words}",
            test,
            actual,
            could_join,
            _wrong_kind,
            cost=1 + len(classes) // 3,
        )
    elif not (query.selection.named or query.selection.reserved_by):
        yield Rule(
            "open to requests that name no class",
            "is kept for requests by class or name",
            "a host that is open to requests that name no class",
            attrgetter("general"),
            lambda host: "by_request = 1",
            lambda host, table: "by_request" in host.dynamic,
            _wrong_kind,
        )


def in_pool(query: Query, policy: Policy) -> Iterable[Rule]:
    if name := query.selection.pool:
        pools = frozenset(policy.pools_in_order(name))
        yield Rule(
            f"in pool {name}",
            f"is not in pool {name}",
            f"a host in pool {name}",
            lambda host: host.fields.get("pool") in pools,
            lambda host: show_value("pool", host.fields.get("pool")),
            lambda host, table: "pool" in host.dynamic,
            _wrong_kind,
        )


def real(query: Query, policy: Policy) -> Iterable[Rule]:
    if query.selection.real:
        yield Rule(
            "a real machine",
            "is fake",
            "a real machine",
            attrgetter("real"),
            lambda _: "fake = 1",
            never,
            _wrong_kind,
        )


def _could_become_true(clause: Expression, host: HostState, table: HostTable) -> bool:
    """Ask this only of a clause that is false."""
    changing = [name for name in clause.names if table.may_change(host, name)]
    if not changing:
        return False
    if len(clause.alternatives) > 1:
        return any(_could_become_true(part, host, table) for part in clause.alternatives)
    if len(clause.clauses) > 1:
        return all(
            part.evaluate(host) or _could_become_true(part, host, table) for part in clause.clauses
        )
    known = table.known_fields
    is_on_no_host = any(name not in known and name not in changing for name in clause.names)
    return not (is_on_no_host and clause.needs_every_field)


def _is_true(clause: Expression) -> Rule:
    def actual(host: HostState) -> str:
        values = ", ".join(show_value(name, host.fields.get(name)) for name in clause.names)
        fault = clause.fault(host)
        return f"{fault}; {values}".rstrip("; ") if fault else values or "it is false"

    return Rule(
        clause.text,
        f"does not match {clause.text}",
        f"a host that matches {clause.text}",
        clause.evaluate,
        actual,
        lambda host, table: _could_become_true(clause, host, table),
        clause.gap,
        cost=clause.cost,
        clauses=lambda: map(_is_true, clause.clauses),
    )


def matching(query: Query, policy: Policy) -> Iterable[Rule]:
    if query.selection.match:
        yield _is_true(compile_expression(query.selection.match))


def _reservation(host: HostState) -> str:
    return "it is not reserved" if host.unreserved else f"reserved: {host.fields['reserved']}"


def reservation(query: Query, policy: Policy) -> Iterable[Rule]:
    if user := query.selection.reserved_by:
        yield Rule(
            f"reserved by {user}",
            f"is not reserved by {user}",
            f"a host that {user} has reserved",
            lambda host: not host.unreserved and host.fields.get("reserved_by") == user,
            _reservation,
            gap=_wrong_kind,
        )
    elif not query.selection.allow_reserved:
        yield Rule(
            "not reserved",
            "is reserved",
            "a host that is not reserved",
            attrgetter("unreserved"),
            _reservation,
            code=NOT_RESERVED,
        )


def reporting(query: Query, policy: Policy) -> Iterable[Rule]:
    yield Rule(
        "reporting",
        "is not reporting",
        "a host that is reporting",
        attrgetter("answering"),
        lambda host: "it is slow" if host.present else "its reporter is gone",
    )


UNDRAINED = Rule(
    "not drained",
    "is drained",
    "a host that is not drained",
    attrgetter("undrained"),
    lambda host: f"drained: {host.fields['drained']}",
)


def undrained(query: Query, policy: Policy) -> Iterable[Rule]:
    if not query.selection.allow_drained:
        yield UNDRAINED


def not_avoided(attempt: Attempt, part: Part) -> Iterable[Rule]:
    if not part.avoid:
        return ()
    avoid = frozenset(part.avoid)
    return [
        Rule(
            "not tried already",
            "was tried already",
            "a host that it has not tried",
            lambda host: host.key not in avoid,
            lambda _: "it was",
            never,
        )
    ]
