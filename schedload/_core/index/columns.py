"""The fields that requests have lately used, each as one list over all hosts.

Hosts lie scattered over the chooser's memory, so a scan that visits each spends most of its time
waiting for it. A scan of lists does not.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

from schedload._core.hosts.table import HostTable
from schedload._core.request import Selection
from schedload._expr.expression import compile_expression

# Each is brought up to date for every host that changes.
MAX_COLUMNS = 24


class Columns:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._version = self._table.version
        self.hosts = list(self._table.hosts.values())
        self._rows = {host: row for row, host in enumerate(self.hosts)}
        self._columns: OrderedDict[str, list[Any]] = OrderedDict()

    def catch_up(self) -> None:
        table = self._table
        for host in table.changed_since(self._version):
            row = self._rows.setdefault(host, len(self.hosts))
            if row == len(self.hosts):
                self.hosts.append(host)
            for name, column in self._columns.items():
                column[row : row + 1] = (host.fields.get(name),)
        if len(self.hosts) != len(table.hosts) or self._version < table.oldest_version:
            self._start_afresh()
        self._version = table.version

    def _values(self, name: str, rows: Sequence[int]) -> Iterable[Any]:
        column = self._columns.pop(name, None) or [host.fields.get(name) for host in self.hosts]
        self._columns[name] = column
        if len(self._columns) > MAX_COLUMNS:
            self._columns.popitem(last=False)
        return column if len(rows) == len(column) else map(column.__getitem__, rows)

    def evaluate(self, text: str, rows: Sequence[int], *, as_rating: bool = False) -> Iterator[Any]:
        expression = compile_expression(text)
        function = expression.rate_values if as_rating else expression.evaluate_values
        columns = [self._values(name, rows) for name in expression.names]
        return map(function, *columns) if columns else (function() for _ in rows)

    def rows_for(self, selection: Selection) -> Sequence[int]:
        """The places in `hosts` of those that pass a selection's classes and match."""
        self.catch_up()
        rows: Sequence[int] = range(len(self.hosts))
        if selection.classes:
            members = zip(*(self._values(name, rows) for name in selection.classes), strict=True)
            rows = list(compress(rows, map(any, members)))
        if selection.match:
            rows = list(compress(rows, self.evaluate(selection.match, rows)))
        return rows
