"""What a column is, and which columns fit a width."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rich.text import Text

from schedload._rtop.cells import plain
from schedload._rtop.tracker import Row
from schedload._views.table import LISTINGS

GAP = 2


class Column(NamedTuple):
    heading: str
    draw: Callable[[Row, int], Text]
    sort_key: Callable[[Row], Any]
    width: int
    # It widens up to this when there is room to spare. The last column takes all that is left.
    widest: int = 0
    right: bool = False
    # Numbers are sorted largest first.
    descending: bool = False
    # In a narrow terminal the columns with the highest number go first; 0 always stays.
    optional: int = 0
    # A column of text is as wide as its longest value, and absent if no row has one.
    text: Callable[[Row], str] | None = None


def text_column(
    heading: str, source: str | Callable[[Row], str], width: int, *, optional: int = 0
) -> Column:
    text = source if callable(source) else lambda row: row.get(source) or ""
    return Column(
        heading,
        lambda row, _: plain(text(row)),
        lambda row: text(row).lower(),
        width,
        optional=optional,
        text=text,
    )


def number_column(
    heading: str, key: str, width: int, show: Callable[[Any], str] = str, *, optional: int = 0
) -> Column:
    return Column(
        heading,
        lambda row, _: Text("" if row.get(key) is None else show(row[key])),
        lambda row: row.get(key) or 0,
        max(width, len(heading) + 1),
        right=True,
        descending=True,
        optional=optional,
    )


def listed(name: str, widths: Mapping[str, int], *optional: str) -> list[Column]:
    """The columns of a listing that have these headings. `optional` ones go last to first."""
    columns = {column.heading: column for column in LISTINGS[name].columns}

    def converted(heading: str, width: int) -> Column:
        one, rank = columns[heading], optional.index(heading) + 1 if heading in optional else 0
        if not one.unit.is_number:
            return text_column(heading, one.text, width, optional=rank)
        return number_column(heading, "", width, optional=rank)._replace(
            draw=lambda row, _: plain(one.text(row)),
            sort_key=lambda row: value if type(value := one.value(row)) in (int, float) else 0,
        )

    return [converted(heading, width) for heading, width in widths.items()]


def measured(columns: Sequence[Column], rows: Sequence[Row]) -> list[Column]:
    """Fit the text columns to the rows."""
    fitted = []
    for column in columns[:-1]:
        if column.text:
            longest = max(map(len, map(column.text, rows)), default=0)
            if not longest and column.optional:
                continue
            needed = max(len(column.heading) + 1, longest)
            column = column._replace(width=min(column.width, needed), widest=min(needed, 40))
        fitted.append(column)
    return [*fitted, columns[-1]]


def laid_out(columns: Sequence[Column], width: int) -> list[Column]:
    """The columns that fit, each with its final width."""
    shown = list(columns)

    def spare() -> int:
        return width - sum(column.width + GAP for column in shown) + GAP

    while spare() < 0 and (least_needed := max(shown, key=lambda one: one.optional)).optional:
        shown.remove(least_needed)
    # Half of the room goes to the last column, which holds comments and commands.
    wanted = [max(0, column.widest - column.width) for column in shown]
    share = min(1, max(0, spare()) / 2 / (sum(wanted) or 1))
    shown = [
        column._replace(width=column.width + int(more * share))
        for column, more in zip(shown, wanted, strict=True)
    ]
    return [*shown[:-1], shown[-1]._replace(width=max(1, shown[-1].width + spare()))]
