"""Columns and their units, and tables as plain text."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from schedload._model.sentences import LAST_DATE
from schedload._model.text import printable
from schedload._model.units import format_duration, format_size

Row = Mapping[str, Any]

_CHUNK = 250


def in_chunks(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """Going through a long table column by column is much quicker while its rows are in cache."""
    return (rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK))


def values_of(key: str, rows: Sequence[Any]) -> list[Any]:
    return list(map(dict.get, rows, repeat(key)))


def cell(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else printable(value)


def format_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(moment, LAST_DATE)))


class Unit(NamedTuple):
    """A value divided by `per` is in these `words`. `show` is given the value itself."""

    words: str
    show: Callable[[Any], str] = cell
    per: float = 1
    is_number: bool = True


TEXT = Unit("", is_number=False)
NUMBER = Unit("")
DECIMAL = Unit("", "{:.2f}".format)
PERCENT = Unit("%", "{:.1f}%".format)
BYTES = Unit("bytes", format_size)
SECONDS = Unit("seconds", format_duration)
FINE_SECONDS = Unit("seconds", lambda span: f"{span:.2f}s" if span < 10 else format_duration(span))
TIME = Unit("UTC", format_time, is_number=False)
# Rounded up, so that a booking can start at the time that is shown.
END = TIME._replace(show=lambda moment: format_time(math.ceil(min(moment, LAST_DATE))))


class Column(NamedTuple):
    heading: str
    # A key of the rows, or a function of a row.
    source: str | Callable[[Row], Any]
    unit: Unit = TEXT

    def value(self, row: Row) -> Any:
        return row.get(self.source) if isinstance(self.source, str) else self.source(row)

    def values(self, rows: Sequence[Row]) -> list[Any]:
        source = self.source
        return values_of(source, rows) if isinstance(source, str) else list(map(source, rows))

    def text(self, row: Row) -> str:
        value = self.value(row)
        return "" if value is None else self.unit.show(value)


def named(*keys: str, unit: Unit = TEXT) -> list[Column]:
    return [Column(key.upper(), key, unit) for key in keys]


class Table(NamedTuple):
    """An answer, ready to be shown."""

    rows: Sequence[Row]
    columns: Sequence[Column]
    # For CSV: the name of the rows' type in `messages`, or their first keys.
    keys: str | Sequence[str]
    # Lines above and below it. With `alone`, that is the whole text.
    above: Sequence[str] = ()
    below: Sequence[str] = ()
    alone: str | None = None
    # For stderr, if there are no rows.
    if_empty: str = ""
    # Whether a terminal's long lines are cut, and not wrapped.
    cuts: bool = True
    # These only give the units of other keys.
    unshown: Sequence[Column] = ()


def _cells(column: Column, rows: Sequence[Row]) -> list[str]:
    """An empty cell is a dash, so that columns can be told apart by white space."""
    values, show = column.values(rows), column.unit.show
    kinds = set(map(type, values))
    if kinds == {str} and show is cell and "".join(values).isprintable():
        return values if all(values) else [text or "-" for text in values]
    if not kinds.isdisjoint((list, dict)):
        values = [str(value) if value else None for value in values]
    # Many rows have the same value, so each is written once.
    texts = {value: (value is not None and show(value)) or "-" for value in set(values)}
    return list(map(texts.__getitem__, values))


class Layout:
    """Writes one table. Rows that are added after some were taken can only widen its columns."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._widths = [len(column.heading) for column in columns]
        self._lines = [tuple(column.heading for column in columns)]

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, rows: Sequence[Row]) -> None:
        for chunk in in_chunks(rows):
            cells = [_cells(column, chunk) for column in self._columns]
            self._widths = list(map(max, self._widths, (max(map(len, its)) for its in cells)))
            self._lines += zip(*cells, strict=True)

    def take(self) -> list[str]:
        form = "  ".join(
            f"%{'' if column.unit.is_number else '-'}{width}s"
            for column, width in zip(self._columns, self._widths, strict=True)
        )
        lines, self._lines = self._lines, []
        return [(form % line).rstrip() for line in lines]
