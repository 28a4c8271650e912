"""A listing's JSON rows as CSV, for a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args, get_type_hints

from schedload._model import messages
from schedload._model.fields import unit_of
from schedload._model.sentences import utc
from schedload._model.text import csv_cell
from schedload._model.units import EARLIEST_DATE

# The name of a row's type in `messages`, or its keys.
Columns = str | Sequence[str]

# In many locales a spreadsheet begins a new cell at a semicolon.
_BEFORE_FORMULA = re.compile(r';(?=[\s"]*[-=+@])')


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
    cell = csv_cell(value)
    return _BEFORE_FORMULA.sub(";'", cell) if isinstance(cell, str) else cell


def _is_time(hint: object) -> bool:
    return hint == messages.Time or any(map(_is_time, get_args(hint)))


def _cell(name: str, value: object, times: set[str] | None) -> object:
    """`times` is None for rows with no type, whose keys may be a host's fields."""
    if not isinstance(value, (int, float)):
        return None if value is None else _inert(_flat(value))
    is_time = unit_of(name, value) == "time" if times is None else name in times
    return utc(value) if is_time and value > EARLIEST_DATE else value


def as_csv(rows: Iterable[Mapping[str, object]], columns: Columns) -> str:
    """`columns` come first, even with no rows. Any other key of a row gets a column after them."""
    first, times = columns, None
    if isinstance(columns, str):
        hints = get_type_hints(getattr(messages, columns), include_extras=True)
        hints.pop("parts", None)  # Only the chooser's frames have it. Here it is in the text.
        first, times = list(hints), {name for name in hints if _is_time(hints[name])}
    rows, text = list(rows), io.StringIO()
    names = [*first, *sorted({name for row in rows for name in row}.difference(first))]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, names))
    writer.writerows([_cell(name, row.get(name), times) for name in names] for row in rows)
    return text.getvalue()
