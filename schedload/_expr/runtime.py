"""The operations that compiled expressions call. A missing field, None, passes through them."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from schedload._model.errors import UsageError
from schedload._model.units import MAX_NUMBER, as_number, parse_size

# What a host's own values can cause. It fails that host alone.
EVALUATION_ERRORS = (TypeError, ArithmeticError, ValueError)

_PRERELEASES = ("dev", "alpha", "beta", "pre", "rc")
# The kinds of piece that may follow a version's dotted numbers, in order.
_PRERELEASE, _END, _WORD, _NUMBER = range(4)


@lru_cache(maxsize=4096)
def size_in(value: object) -> int | None:
    """The bytes that text with a unit, such as `8G`, stands for."""
    if isinstance(value, str) and re.search("[kmgtp]i?b?$", value.lower()):
        with suppress(UsageError):
            return parse_size(value, "a size")
    return None


def as_amount(value: Any) -> Any:
    """Like `as_number`, but it reads a size too."""
    return as_number(value) if (size := size_in(value)) is None else size


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if left is None or right is None:
            return None
        if isinstance(left, str) or isinstance(right, str):
            left, right = +as_number(left), +as_number(right)  # The sign refuses other text.
        result = operation(left, right)
        # Integers would grow without bound, and their cost with them.
        return result if -MAX_NUMBER <= result <= MAX_NUMBER else float(result)

    return apply


def _of_number(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else function(as_number(value))


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*values: Any) -> Any:
        if None in values:
            return None
        try:
            if not isinstance(chosen := choose(values), str):
                return chosen
        except TypeError:
            pass  # Text has met a number.
        numbers = list(map(as_number, values))
        return choose(values if str in map(type, numbers) else numbers)

    return apply


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """Text counts as a number only against something that is not text."""
    return lambda left, right: (
        compare(left, right)
        if isinstance(left, str) == isinstance(right, str)
        else compare(as_number(left), as_number(right))
    )


_equal = _comparison(operator.eq)


def _by_size(compare: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    """One side is written as a size. Against other text it stays text."""
    amounts = as_amount(left), as_amount(right)
    return compare(left, right) if str in map(type, amounts) else compare(*amounts)


def _among(value: Any, *items: Any) -> bool:
    return value in items or (value is not None and any(_equal(value, item) for item in items))


@lru_cache(maxsize=4096, typed=True)
def version(value: object) -> tuple[object, ...] | None:
    """A key that orders versions, or None for a value with no digit."""
    found = re.search(r"([0-9]+(?:\.[0-9]+)*)(.*)", str(value)[:100].lower())
    if not found:
        return None
    release = [int(number) for number in found[1].split(".")]
    while release and not release[-1]:
        release.pop()
    rest: list[tuple[int, object]] = []
    for piece in re.findall("[0-9]+|[a-z]+", found[2]):
        if piece in _PRERELEASES:
            rest.append((_PRERELEASE, _PRERELEASES.index(piece)))
        else:
            rest.append((_NUMBER, int(piece)) if piece.isdigit() else (_WORD, piece))
    return tuple(release), *rest, (_END, 0)


def _contains(part: Any, text: Any) -> bool:
    return part is not None and text is not None and part in text


def _glob(text: Any, pattern: Any) -> bool:
    if text is None or pattern is None:
        return False
    if not (isinstance(text, str) and isinstance(pattern, str)):
        raise TypeError("glob is for text")
    return fnmatchcase(text, pattern)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": _arithmetic(operator.add),
    "Sub": _arithmetic(operator.sub),
    "Mult": _arithmetic(operator.mul),
    "Div": _arithmetic(operator.truediv),
    "FloorDiv": _arithmetic(operator.floordiv),
    "Mod": _arithmetic(operator.mod),
    "USub": _of_number(operator.neg),
    "UAdd": _of_number(operator.pos),
    "Lt": _comparison(operator.lt),
    "LtE": _comparison(operator.le),
    "Gt": _comparison(operator.gt),
    "GtE": _comparison(operator.ge),
    "by_size": _by_size,
    "among": _among,
    "contains": _contains,
    "min": _extreme(min),
    "max": _extreme(max),
    "abs": _of_number(abs),
    "log": _of_number(math.log),
    "glob": _glob,
    "version": version,
}
