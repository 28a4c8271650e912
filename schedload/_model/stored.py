"""Checking a record that was read from disk against its shape. docs/formats.md has the rules.

A shape is one of these:

- `str`, `bytes`, `bool`, `int`, or `float`, which stands for any finite number;
- `object`, for a value that the caller checks;
- `{"key": shape}`, a map with these keys;
- `[shape]`, a list of any length; `(shape, shape)`, a list of just that length;
- one of the classes below;
- a parser, which takes a value and its name, and returns the value or raises UsageError.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from schedload._model.endings import LOST, REASONS, UNSTARTED
from schedload._model.errors import UsageError
from schedload._model.keywords import Choice
from schedload._model.text import some_of
from schedload._model.units import brief

Shape = Any
# Takes a message about a damaged record, and shows or logs it.
Complain = Callable[[str], object]
# Returns the usable part of a value, and adds what is wrong with the rest to the list.
# It raises UsageError if nothing of the value can be used.
Checker = Callable[[Any, list[str]], Any]

_LONGEST_KEY = 100
_NOUNS = {
    float: "a number",
    str: "text",
    bytes: "bytes",
    bool: "true or false",
    int: "a whole number",
}


@dataclass
class OrNone:
    shape: Shape


@dataclass
class NotEmpty:
    shape: Shape


@dataclass
class MapOf:
    """A map from any names to values of one shape."""

    shape: Shape


@dataclass
class OneOf:
    """A map whose shape depends on the text under one of its keys."""

    key: str
    shapes: dict[str, Shape]


@dataclass
class IfPresent:
    """For a key that a sound record may lack. A bad value is named and left out."""

    shape: Shape


@dataclass
class OrElse:
    """For a key that the record can do without. A missing or bad value is named and replaced."""

    shape: Shape
    default: object


class Undecodable:
    """Stands for a value whose bytes could not be decoded."""


def _wrong(noun: str, value: object, path: str) -> UsageError:
    if isinstance(value, Undecodable):
        return UsageError("it cannot be decoded")
    return UsageError(f"{path or 'it'} must be {noun}, not {brief(value)}")


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _scalar(kind: type, path: str) -> Checker:
    def check_type(value: Any, faults: list[str]) -> Any:
        if type(value) is kind or kind is object:
            return value
        raise _wrong(_NOUNS[kind], value, path)

    def check_number(value: Any, faults: list[str]) -> Any:
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            return value
        raise _wrong(_NOUNS[float], value, path)

    return check_number if kind is float else check_type


def _list(shape: list[Shape] | tuple[Shape, ...], path: str) -> Checker:
    checkers, is_fixed = [checker(one, path) for one in shape], isinstance(shape, tuple)

    def check_list(value: Any, faults: list[str]) -> Any:
        if not isinstance(value, list) or (is_fixed and len(value) != len(shape)):
            raise _wrong(f"a list of {len(shape)}" if is_fixed else "a list", value, path)
        return [its(item, faults) for its, item in zip(cycle(checkers), value)]

    return check_list


def _map(shapes: dict[str, Shape], path: str) -> Checker:
    keys = [
        (key, shape, checker(shape, _below(path, key)), isinstance(shape, IfPresent))
        for key, shape in shapes.items()
    ]

    def check_map(value: Any, faults: list[str]) -> Any:
        if not isinstance(value, dict):
            raise _wrong("a map", value, path)
        if not value.keys() <= shapes.keys():
            unknown = [_below(path, key)[:_LONGEST_KEY] for key in value if key not in shapes]
            listed = some_of(unknown, 3)
            faults.append(
                f"the keys {listed} are unknown" if unknown[1:] else f"the key {listed} is unknown"
            )
        checked = {}
        for key, shape, check_value, may_be_missing in keys:
            try:
                if key in value:
                    checked[key] = check_value(value[key], faults)
                elif not may_be_missing:
                    raise UsageError(f"the key {_below(path, key)} is missing")
            except UsageError as error:
                if not isinstance(shape, IfPresent | OrElse):
                    raise
                faults.append(str(error))
                if isinstance(shape, OrElse):
                    checked[key] = shape.default
        return checked

    return check_map


def _not_empty(inner: Checker, path: str) -> Checker:
    def check_not_empty(value: Any, faults: list[str]) -> Any:
        if checked := inner(value, faults):
            return checked
        raise UsageError(f"{path} must not be empty")

    return check_not_empty


def _map_of(shape: Shape, path: str) -> Checker:
    def check_map_of(value: Any, faults: list[str]) -> Any:
        names = [key for key in value if isinstance(key, str)] if isinstance(value, dict) else []
        return _map(dict.fromkeys(names, shape), path)(value, faults)

    return check_map_of


def _one_of(shape: OneOf, path: str) -> Checker:
    check_key = _map({shape.key: Choice(tuple(shape.shapes))}, path)
    cases = {case: checker(its, path) for case, its in shape.shapes.items()}
    return lambda value, faults: cases[check_key(value, [])[shape.key]](value, faults)


def checker(shape: Shape, path: str = "") -> Checker:
    """Make this once to check many records. `path` names the value in messages."""
    match shape:
        case type():
            return _scalar(shape, path)
        case IfPresent() | OrElse():
            return checker(shape.shape, path)
        case dict():
            return _map(shape, path)
        case list() | tuple():
            return _list(shape, path)
        case OrNone():
            inner = checker(shape.shape, path)
            return lambda value, faults: None if value is None else inner(value, faults)
        case NotEmpty():
            return _not_empty(checker(shape.shape, path), path)
        case MapOf():
            return _map_of(shape.shape, path)
        case OneOf():
            return _one_of(shape, path)
    return lambda value, faults: shape(value, path)


def parse_scalar(value: object, path: str) -> object:
    """The shape of text or a number."""
    return value if isinstance(value, str) else checker(float, path)(value, [])


def _check_and_complain(check: Checker, value: object, what: str, complain: Complain) -> Any:
    faults: list[str] = []
    record = check(value, faults)
    if faults:
        complain(f"{what} is used in part: {'; '.join(faults)}")
    return record


def read_record(check: Checker, value: object, what: str, complain: Complain) -> Any:
    """Return the usable part of a record, or None. `complain` hears of every fault."""
    try:
        return _check_and_complain(check, value, what, complain)
    except UsageError as error:
        complain(f"{what} is skipped: {error}")
        return None


def version_of(record: object) -> int:
    """Raises UsageError if the record has none."""
    return int(checker({"version": int})(record, [])["version"])


def from_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return Undecodable()


def read_json_file(data: bytes, version: int, shape: Shape, what: str, complain: Complain) -> Any:
    """Read a JSON object with a `version`. Raises UsageError if it cannot be used at all."""
    try:
        contents = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not JSON: {error}") from None
    if (found := version_of(contents)) != version:
        raise UsageError(f"its format is {found}, not {version}")
    return _check_and_complain(checker({"version": int} | shape), contents, what, complain)


def read_json_lines(
    lines: list[bytes], header: dict[str, Any], shape: Shape, what: str, complain: Complain
) -> Iterator[tuple[bytes, Any]]:
    """Yield each line after the header, with its record or None.

    Raises UsageError if the first line is not `header`.
    """
    if lines:
        check_header, where = checker({"format": str, "version": int}), f"line 1 of {what}"
        if _check_and_complain(check_header, from_json(lines[0]), where, complain) != header:
            raise UsageError("it is in a format that needs a newer schedload")
    check = checker(shape)
    for number, line in enumerate(lines[1:], 2):
        yield line, read_record(check, from_json(line), f"line {number} of {what}", complain)


_FIGURES = {
    **dict.fromkeys(("elapsed", "cpu_time"), IfPresent(float)),
    **dict.fromkeys(("peak_mem", "log_end", "log_sum"), IfPresent(int)),
    "message": IfPresent(str),
}
# How one copy of a job ended. Both the chooser and the reporter store this.
ENDING = OneOf(
    "reason",
    {
        reason: {"reason": str, "status": IfPresent(int) if reason in (LOST, UNSTARTED) else int}
        | _FIGURES
        for reason in REASONS
    },
)
