"""Mistakes in an expression that only the farm's fields can show, such as `rack != b2`.

A missing field is None, so a test that names one by mistake is often true of every host.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from functools import lru_cache

from schedload._core.hosts.table import HostTable
from schedload._core.policy import Policy
from schedload._core.request import Query
from schedload._core.work import Work, chunks
from schedload._expr.check import CONSTANTS
from schedload._expr.expression import Comparison, Expression, compile_expression
from schedload._model.errors import ExpressionError

_USUAL_SLIPS = {name.lower(): name for name in ("True", "False", "None", *CONSTANTS)}
_USUAL_SLIPS["host"] = "hostname"
_LEAST_LIKENESS = 0.75
# Only this many unknown names, and this many comparisons, are looked into.
_MOST_CHECKED = 20


def _differs_little(typed: str, known: str) -> bool:
    """It is stricter than `suggestion`, since a field may well be missing from every host.

    Words that both names have do not count, so `class_gpu` is no slip for `class_cpu`. Nor is
    `gpu1_busy` for `gpu0_busy`, or `gpus` for `cpus`.
    """
    ours, theirs = typed.lower().split("_"), known.lower().split("_")
    if "".join(ours) == "".join(theirs):
        return True
    mine = "".join(word for word in ours if word not in theirs)
    other = "".join(word for word in theirs if word not in ours)
    if not (mine and other) or re.findall("[0-9]", mine) != re.findall("[0-9]", other):
        return False
    if len(other) <= 4 and mine[0] != other[0]:
        return False
    if sorted(mine) == sorted(other):
        return True
    is_as_long = abs(len(mine) - len(other)) <= 1
    return is_as_long and difflib.SequenceMatcher(a=mine, b=other).ratio() >= _LEAST_LIKENESS


@lru_cache(maxsize=64)
def _meant(name: str, known: tuple[str, ...]) -> str | None:
    near = (one for one in known if abs(len(one) - len(name)) <= 2 and _differs_little(name, one))
    return _USUAL_SLIPS.get(name.lower()) or min(near, default=None)


def _find_text(table: HostTable, field: str, is_wanted: Callable[[str], bool]) -> Work[str | None]:
    for some in chunks(list(table.hosts.values()), 4):
        for host in some:
            if isinstance(value := host.fields.get(field), str) and is_wanted(value):
                return value
        yield
    return None


def _unquoted(comparison: Comparison, table: HostTable) -> Work[str | None]:
    """The text that the other side spells, if a host has that in the field."""
    field, word = comparison.field, comparison.other.text
    if comparison.is_part:
        return word if (yield from _find_text(table, field, lambda value: word in value)) else None
    # A host's short name stands for its long one.
    pattern = re.compile(re.escape(word) + r"(\.|$)", re.IGNORECASE)
    return (yield from _find_text(table, field, lambda value: bool(pattern.match(value))))


def hint_for(name: str, expression: Expression, table: HostTable) -> Work[str]:
    """What to write instead of a name that no host has, if it is surely a mistake."""
    if name in expression.optional_names or name in table.classes:
        return ""
    its = [one for one in expression.comparisons if name in one.other.names]
    for one in its[:_MOST_CHECKED]:
        if one.field in table.known_fields and (text := (yield from _unquoted(one, table))):
            return f'; to compare {one.field} with text, put it in quotes: "{text}"'
    meant = _meant(name, tuple(table.known_fields))
    yield
    return f"; did you mean {meant}?" if meant else ""


def _slip_in(expression: Expression, table: HostTable) -> Work[str | None]:
    unknown = [name for name in expression.names if name not in table.known_fields]
    for name in unknown[:_MOST_CHECKED]:
        if hint := (yield from hint_for(name, expression, table)):
            return f"no host has a field {name}{hint}"
    for field, text in expression.ordered_as_text[:_MOST_CHECKED]:
        if field in table.known_fields and not (yield from _find_text(table, field, bool)):
            return f"{field} is a number, and {text} is neither a number nor a size such as 8G"
    return None


def find_slip(query: Query, table: HostTable, policy: Policy) -> Work[ExpressionError | None]:
    """A pool's own rating is left alone, since the caller cannot mend it."""
    pool = policy.pools.get(query.selection.pool or "")
    texts = [("match", text) for text in query.matches]
    if query.rates_by_expression and not (pool and pool.rating == query.rating):
        texts.append(("rating", str(query.rating)))
    for keyword, text in texts:
        if slip := (yield from _slip_in(compile_expression(text), table)):
            return ExpressionError(slip, keyword=keyword)
    return None
