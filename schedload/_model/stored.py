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
from typing import Any

from schedload._model.endings import LOST, REASONS, UNSTARTED
from schedload._model.errors import UsageError
from schedload._model.units import brief

Shape = Any
# Takes a message about a damaged record, and shows or logs it.
Complain = Callable[[str], object]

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


def _require(is_right: object, noun: str, value: object, path: str) -> None:
    if not is_right:
        raise UsageError(f"{path or 'it'} must be {noun}, not {brief(value)}")


def _below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _check_map(shapes: dict[str, Shape], value: Any, path: str, faults: list[str]) -> Any:
    _require(isinstance(value, dict), "a map", value, path)
    if not value.keys() <= shapes.keys():
        faults += [f"the key {_below(path, key)} is unknown" for key in value if key not in shapes]
    checked = {}
    for key, shape in shapes.items():
        try:
            if key in value:
                checked[key] = check(shape, value[key], faults, _below(path, key))
            elif not isinstance(shape, IfPresent):
                raise UsageError(f"the key {_below(path, key)} is missing")
        except UsageError as error:
            if not isinstance(shape, IfPresent | OrElse):
                raise
            faults.append(str(error))
            if isinstance(shape, OrElse):
                checked[key] = shape.default
    return checked


def check(shape: Shape, value: Any, faults: list[str], path: str = "") -> Any:
    """Return the usable part of `value`, and add the rest to `faults`.

    Raises UsageError if nothing of it can be used.
    """
    kind = type(value)
    if shape is float:
        if kind is int or (kind is float and math.isfinite(value)):
            return value
    elif kind is shape or shape is object:
        return value
    if isinstance(value, Undecodable):
        raise UsageError("it cannot be decoded")
    match shape:
        case IfPresent() | OrElse():
            return check(shape.shape, value, faults, path)
        case OrNone():
            return None if value is None else check(shape.shape, value, faults, path)
        case dict():
            return _check_map(shape, value, path, faults)
        case type():
            _require(False, _NOUNS[shape], value, path)
        case list():
            _require(isinstance(value, list), "a list", value, path)
            return [check(shape[0], item, faults, path) for item in value]
        case tuple():
            is_right = isinstance(value, list) and len(value) == len(shape)
            _require(is_right, f"a list of {len(shape)}", value, path)
            return [check(its, item, faults, path) for its, item in zip(shape, value, strict=True)]
        case MapOf():
            _require(isinstance(value, dict), "a map", value, path)
            shapes = {key: shape.shape for key in value if isinstance(key, str)}
            return _check_map(shapes, value, path, faults)
        case OneOf():
            case = _check_map({shape.key: str}, value, path, [])[shape.key]
            noun = f"one of {', '.join(shape.shapes)}"
            _require(case in shape.shapes, noun, case, _below(path, shape.key))
            return check(shape.shapes[case], value, faults, path)
    return shape(value, path)


def parse_scalar(value: object, path: str) -> object:
    """The shape of text or a number."""
    return value if isinstance(value, str) else check(float, value, [], path)


def _check_and_complain(shape: Shape, value: object, what: str, complain: Complain) -> Any:
    faults: list[str] = []
    record = check(shape, value, faults)
    if faults:
        complain(f"{what} is used in part: {'; '.join(faults)}")
    return record


def read_record(shape: Shape, value: object, what: str, complain: Complain) -> Any:
    """Return the usable part of a record, or None. `complain` hears of every fault."""
    try:
        return _check_and_complain(shape, value, what, complain)
    except UsageError as error:
        complain(f"{what} is skipped: {error}")
        return None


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
    if (found := check({"version": int}, contents, [])["version"]) != version:
        raise UsageError(f"its format is {found}, not {version}")
    return _check_and_complain({"version": int} | shape, contents, what, complain)


def read_json_lines(
    lines: list[bytes], header: dict[str, Any], shape: Shape, what: str, complain: Complain
) -> Iterator[tuple[bytes, Any]]:
    """Yield each line after the header, with its record or None.

    Raises UsageError if the first line is not `header`.
    """
    if lines:
        shape_of_header, where = {"format": str, "version": int}, f"line 1 of {what}"
        if _check_and_complain(shape_of_header, from_json(lines[0]), where, complain) != header:
            raise UsageError("it is in a format that needs a newer schedload")
    for number, line in enumerate(lines[1:], 2):
        yield line, read_record(shape, from_json(line), f"line {number} of {what}", complain)


_FIGURES = {
    **dict.fromkeys(("elapsed", "cpu_time"), IfPresent(float)),
    **dict.fromkeys(("peak_mem", "log_end"), IfPresent(int)),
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
