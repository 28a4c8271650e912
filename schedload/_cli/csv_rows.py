"""A listing's JSON rows as CSV, for a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence

from schedload._model import messages
from schedload._model.sentences import LAST_DATE
from schedload._model.text import csv_cell

# The name of a row's type in `messages`, or its keys.
Columns = str | Sequence[str]

_TIMES = {
    "time", "started", "ended", "from", "until", "down_since", "reserved_until", "drained_until",
}  # fmt: skip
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


def _cell(name: str, value: object) -> object:
    if not isinstance(value, (int, float)):
        return None if value is None else _inert(_flat(value))
    if name in _TIMES and value > 10**9:
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(value, LAST_DATE)))
    return value


def as_csv(rows: Iterable[Mapping[str, object]], columns: Columns) -> str:
    """`columns` come first, even with no rows. Any other key of a row gets a column after them."""
    first = getattr(messages, columns).__annotations__ if isinstance(columns, str) else columns
    rows, text = list(rows), io.StringIO()
    names = [*first, *sorted({name for row in rows for name in row}.difference(first))]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, names))
    writer.writerows([_cell(name, row.get(name)) for name in names] for row in rows)
    return text.getvalue()
