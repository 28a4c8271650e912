"""A listing's JSON rows as CSV, for a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, get_args, get_type_hints

from schedload._model.fields import unit_of
from schedload._model.sentences import utc
from schedload._model.text import csv_cell
from schedload._model.units import EARLIEST_DATE
from schedload._views.columns import Row, Table, Unit, in_chunks, values_of

# In many locales a spreadsheet begins a new cell at a semicolon.
_BEFORE_FORMULA = re.compile(r';(?=[\s"]*[-=+@])')
_NEEDS_NO_CARE = {int, float, bool, NoneType}


def _flat(value: object) -> object:
    """Names are separated by spaces, and a map is `name=1 other=2`. Any other list is JSON."""
    if isinstance(value, Mapping):
        return " ".join(f"{name}={its}" for name, its in value.items())
    if not isinstance(value, list | tuple):
        return value
    if all(isinstance(one, str) and " " not in one for one in value):
        return " ".join(value)
    return json.dumps(value, ensure_ascii=False)


def _inert(value: object) -> object:
    cell = csv_cell(_flat(value))
    return _BEFORE_FORMULA.sub(";'", cell) if isinstance(cell, str) else cell


def _as_date(value: Any) -> object:
    return utc(value) if type(value) in (int, float) and value > EARLIEST_DATE else value


def _keys_and_times(keys: str | Sequence[str]) -> tuple[list[str], Callable[[str], bool]]:
    """Rows with no type may be a host's fields."""
    if not isinstance(keys, str):
        return list(keys), lambda key: unit_of(key, 0) == "time"
    from schedload._model import messages

    def is_time(hint: object) -> bool:
        return hint == messages.Time or any(map(is_time, get_args(hint)))

    hints = get_type_hints(getattr(messages, keys), include_extras=True)
    hints.pop("parts", None)  # Only the chooser's frames have it. Here it is in the text.
    return list(hints), lambda key: is_time(hints.get(key))


class CsvWriter:
    """Writes one table, perhaps in pages. Its own keys come first, and then any other of a row.

    `with_units` is for people: a heading names its column's unit, and the figures are in that.
    """

    def __init__(self, first: Table, *, with_units: bool = False) -> None:
        keys, is_time = _keys_and_times(first.keys)
        self._keys = [*keys, *sorted(set[str]().union(*first.rows).difference(keys))]
        columns = [*first.columns, *first.unshown] if with_units else []
        self._units: dict[Any, Unit] = {one.source: one.unit for one in columns if one.unit.words}
        self._times = set(filter(is_time, self._keys))
        self._headings: list[list[object]] = [list(map(self._heading, self._keys))]

    def _heading(self, key: str) -> object:
        return f"{key} ({self._units[key].words})" if key in self._units else _inert(key)

    def _cells(self, key: str, rows: Sequence[Row]) -> tuple[list[Any], bool]:
        """One column, and whether none of its cells needs quotes."""
        values = values_of(key, rows)
        if key in self._times:
            values = list(map(_as_date, values))
        elif key in self._units and (per := self._units[key].per) != 1:
            values = [one and round(one / per, 6) for one in values]
        kinds = set(map(type, values))
        if NoneType in kinds:
            values = ["" if value is None else value for value in values]
        if kinds <= _NEEDS_NO_CARE:
            return values, True
        if kinds <= {str, NoneType}:  # One search tells whether any of them needs a change.
            joined = ";" + ";".join(values)
            if joined.isprintable() and not _BEFORE_FORMULA.search(joined):
                return values, "," not in joined and '"' not in joined
        return list(map(_inert, values)), False

    def text(self, rows: Sequence[Row]) -> str:
        text, headings, self._headings = io.StringIO(), self._headings, []
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows(headings)
        form = ",".join(["%s"] * len(self._keys)) + "\n"
        for chunk in in_chunks(rows):
            columns, are_plain = zip(*(self._cells(key, chunk) for key in self._keys), strict=True)
            lines = zip(*columns, strict=True)
            # With nothing to quote, this takes half the writer's time. A lone cell may be empty.
            if all(are_plain) and (len(columns) > 1 or all(columns[0])):
                text.write("".join([form % line for line in lines]))
            else:
                writer.writerows(lines)
        return text.getvalue()
