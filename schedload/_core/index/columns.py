"""The fields that requests have lately used, each as one list over all hosts.

Hosts lie scattered over the chooser's memory, so a scan that visits each spends most of its time
waiting for it. A scan of lists does not.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.index.follower import Follower
from schedload._core.request import Selection
from schedload._core.work import Work, chunks
from schedload._expr.expression import compile_expression

# Each is brought up to date for every host that changes.
_MAX_COLUMNS = 24
# An expression that names more fields than this reads them from the hosts.
_MAX_NAMES = 6


def _any_of(*values: object) -> bool:
    return any(values)


class Columns(Follower):
    """A host that has left the table keeps its row until the next `clear`. No rule passes it."""

    def __init__(self, table: HostTable) -> None:
        super().__init__(table, _MAX_COLUMNS // 2)
        self.clear()

    def clear(self) -> None:
        self._hosts: list[HostState] = []
        self._rows: dict[HostState, int] = {}
        self._columns: OrderedDict[str, list[Any]] = OrderedDict()

    def update(self, host: HostState) -> None:
        row = self._rows.setdefault(host, len(self._hosts))
        if row == len(self._hosts):
            self._hosts.append(host)
        for name, column in self._columns.items():
            column[row : row + 1] = (host.fields.get(name),)

    def _column(self, name: str) -> list[Any]:
        column = self._columns.pop(name, None) or [host.fields.get(name) for host in self._hosts]
        self._columns[name] = column
        if len(self._columns) > _MAX_COLUMNS:
            self._columns.popitem(last=False)
        return column

    def select(
        self, selection: Selection, rating: str | None = None
    ) -> Work[tuple[list[HostState], list[float]]]:
        """Hosts that include all of a selection's, and each one's value of a rating, if given."""
        if len(self._hosts) > 2 * len(self._table.hosts):
            self.start_afresh()
        yield from self.catch_up()
        # These lists stay in step with each other, even if the columns are cleared meanwhile.
        hosts, rows = self._hosts, range(len(self._hosts))
        filters: list[tuple[Callable[..., Any], list[list[Any]], int]] = []
        classes = [*selection.classes, *self._table.classes.stand_ins(selection.classes)]
        if 0 < len(classes) <= _MAX_NAMES:
            filters.append((_any_of, list(map(self._column, classes)), 1))
        match = compile_expression(selection.match) if selection.match else None
        if match and 0 < len(match.names) <= _MAX_NAMES:
            filters.append(
                (match.evaluate_values, list(map(self._column, match.names)), match.cost)
            )
        rater = None
        if expression := rating and compile_expression(rating):
            if 0 < len(expression.names) <= _MAX_NAMES:
                columns = list(map(self._column, expression.names))
                rater = expression.rate_values, columns, expression.cost
            else:
                rater = expression.rate, [hosts], expression.cost

        chosen: Sequence[int] = rows
        for one in filters:
            chosen = list(compress(chosen, (yield from _evaluate(*one, chosen))))
        values = (yield from _evaluate(*rater, chosen)) if rater else []
        return list(_values(hosts, chosen)), values


def _values(column: list[Any], rows: Sequence[int]) -> Iterable[Any]:
    if isinstance(rows, range):
        return column[rows.start : rows.stop]
    return map(column.__getitem__, rows)


def _evaluate(
    function: Callable[..., Any], columns: list[list[Any]], cost: int, rows: Sequence[int]
) -> Work[list[Any]]:
    results: list[Any] = []
    for some in chunks(rows, (cost + 1) // 2):
        results += map(function, *(_values(column, some) for column in columns))
        yield
    return results
