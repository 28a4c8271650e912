"""`same=FIELD`: all the slots of a part are on hosts that share one value of a field."""

from __future__ import annotations

from collections.abc import Iterable

from schedload._core.placement.attempt import EMPTY, Attempt
from schedload._core.placement.rule import Grouping, Rule
from schedload._core.request import Part
from schedload._model.errors import UsageError
from schedload._model.fields import DERIVED_FIELDS


def rules(attempt: Attempt, part: Part) -> Iterable[Rule | Grouping]:
    name = part.keyword("same")
    if name is None:
        return ()
    if name in DERIVED_FIELDS:
        raise UsageError(
            f"same cannot use {name}, which changes as each slot is placed", keyword="same"
        )
    has_field = Rule(
        f"a value of {name}",
        f"has no field {name}",
        f"a host with a value of {name}",
        test=lambda host: name in host.fields,
        actual=lambda host: f"{name} is missing",
        could_pass_later=lambda host, table: table.may_change(host, name),
        code="same",
        field=name,
    )
    if attempt.horizon is EMPTY and attempt.table.is_moving(name):
        return [has_field]  # Hosts that differ now may agree later.
    return [has_field, Grouping(lambda host: host.fields.get(name), f"with the same {name}")]
