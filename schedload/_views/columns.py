"""Columns and their units, and tables as plain text."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from schedload._model.sentences import LAST_DATE
from schedload._model.text import printable
from schedload._model.units import format_duration, format_size

Row = Mapping[str, Any]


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


class Layout:
    """Writes one table, perhaps in several pages. A later page can only widen its columns."""

    def __init__(self) -> None:
        self._widths: list[int] = []

    def lines(self, columns: Sequence[Column], rows: Sequence[Row]) -> list[str]:
        """An empty cell is a dash, so that columns can be told apart by white space."""
        is_first, padded = not self._widths, []
        self._widths = self._widths or [0] * len(columns)
        for at, column in enumerate(columns):
            cells = [column.heading] * is_first + [column.text(row) or "-" for row in rows]
            width = self._widths[at] = max([self._widths[at], *map(len, cells)])
            pad = str.rjust if column.unit.is_number else str.ljust
            padded.append([pad(text, width) for text in cells])
        return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]
