"""What a listing is, and writing one as text, JSON or CSV."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, NamedTuple, Protocol

from schedload._client.api import ChooserApi
from schedload._model.options import Option
from schedload._model.text import printable
from schedload._views.columns import Column, Layout, Table

# By keyword.
Values = dict[str, Any]
Fetch = Callable[..., Coroutine[Any, Any, Any]]

# Text is held back until this many rows have set the widths of its columns.
_ALIGNED_ROWS = 5000
_ABOUT_MINE = (
    '--mine means the hosts that you have reserved; for your own jobs: rschedule ps --user "$USER"'
)


class Pages(Protocol):
    is_done: bool

    async def next(self) -> Any: ...
    def close(self) -> None: ...


class Listing(NamedTuple):
    name: str
    summary: str
    # Of the command: what follows its name.
    example: str
    options: Mapping[str, Option]
    columns: Sequence[Column] = ()
    # The name of a row's type in `messages`. Without it, a row has its columns' keys.
    row: str = ""
    # Given a ChooserApi and the values, it gives the JSON. By default that is the rows of the
    # chooser's operation of this name.
    fetch: Fetch | None = None
    # The type of the JSON, if it is not a list of rows.
    answer: str = ""
    # Given the plain table of the answer, and the values, it gives the table to show.
    arrange: Callable[[Table, Any, Values], Table] | None = None
    # It raises if the values do not go together.
    check: Callable[[Values], object] = lambda values: None
    # The library's call, if that is not `fetch`.
    call: Fetch | None = None
    # For an answer that may be too long to hold.
    pages: Callable[[ChooserApi, Values], Pages] | None = None
    # Whether it is about one job, whose id is the value `id`.
    takes_id: bool = False
    # More values for `fetch`, which make it quicker when only the columns are shown.
    for_columns: Mapping[str, Any] = {}

    async def get(self, api: ChooserApi, /, **values: Any) -> Any:
        self.check(values)
        if self.fetch:
            return await self.fetch(api, **values)
        return await api.rows_of(self.name, self.keywords, values)

    @property
    def keywords(self) -> list[str]:
        return [option.keyword or name for name, option in self.options.items()]

    def table(self, answer: Any, values: Values) -> Table:
        keys = self.row or [one.source for one in self.columns if isinstance(one.source, str)]
        plain = Table(answer, self.columns, keys, if_empty=_ABOUT_MINE * bool(values.get("mine")))
        return self.arrange(plain, answer, values) if self.arrange else plain


class Printout:
    """A listing in one form, a piece at a time. Close it.

    `width` is a terminal's, and 0 if that is not known. A listing sees it as the value `terminal`.
    """

    def __init__(
        self,
        listing: Listing,
        api: ChooserApi,
        values: Values,
        form: Literal["text", "json", "csv", "csv with units"],
        width: int | None = None,
    ) -> None:
        self._listing, self._api = listing, api
        self._values = {**values, **listing.for_columns} if form == "text" else values
        self._form, self._width = form, width
        self._pages = listing.pages(api, values) if listing.pages else None
        self._is_first = True
        self.is_done = False
        # For stderr, once it is done.
        self.note = ""

    def close(self) -> None:
        if self._pages:
            self._pages.close()

    async def next(self) -> str:
        listing, values = self._listing, self._values
        answer = await (self._pages.next() if self._pages else listing.get(self._api, **values))
        self.is_done = not self._pages or self._pages.is_done
        if self._form == "json":
            text = self._as_json(answer)
        else:
            is_terminal = self._form == "text" and self._width is not None
            table = listing.table(answer, values | {"terminal": is_terminal})
            self.note = table.if_empty if self._is_first and not table.rows else ""
            text = self._as_text(table) if self._form == "text" else self._as_csv(table)
        self._is_first = False
        return text

    async def whole(self) -> str:
        with closing(self):
            pieces = [await self.next()]
            while not self.is_done:
                pieces.append(await self.next())
        return "".join(pieces)

    def _as_json(self, answer: Any) -> str:
        import json

        text = json.dumps(answer, check_circular=False)
        if not self._is_first:  # It goes on with the array that the first page began.
            text = (", " if answer else "") + text[1:]
        return text + "\n" if self.is_done else text[:-1]

    def _as_csv(self, table: Table) -> str:
        from schedload._views.csv_rows import CsvWriter

        if self._is_first:
            self._csv = CsvWriter(table, with_units=self._form != "csv")
        return self._csv.text(table.rows)

    def _as_text(self, table: Table) -> str:
        if table.alone is not None:
            return table.alone + "\n"
        if self._is_first:
            self._layout = Layout(table.columns)
        self._layout.add(table.rows)
        if not self.is_done and len(self._layout) < _ALIGNED_ROWS:
            return ""
        lines, limit = self._layout.take(), self._width if table.cuts else None
        lines = [line[:limit] for line in lines] if limit else lines
        lines = [*map(printable, table.above), *lines, *map(printable, table.below)]
        return "\n".join([*lines, ""])
