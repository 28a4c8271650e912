"""Answering with a listing. A long one goes out a page at a time."""

from __future__ import annotations

import logging
import re
from contextlib import AsyncExitStack, closing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from schedload._client.awaiting import drive
from schedload._model.errors import Error
from schedload._model.options import Option
from schedload._views.listing import Listing, Printout, Values
from schedload._views.options import CSV
from schedload._views.poller import warnings
from schedload._web.access import access_of
from schedload._web.inputs import read_query
from schedload._web.replies import with_warnings
from schedload._web.waiting import unless_they_leave

log = logging.getLogger(__name__)

_LONGEST_FILE_NAME = 100


def query_of(listing: Listing) -> dict[str, Option]:
    return {**listing.options, **CSV}


def _file_name(listing: Listing, values: Values) -> str:
    """Such as usage-by-user.csv."""
    chosen = (f"{name}-{its}" for name, its in values.items() if name not in ("since", "until"))
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join([listing.name, *chosen]).replace("-True", ""))
    return name[:_LONGEST_FILE_NAME].strip("-") + ".csv"


class _InPages(Response):
    """It starts with its `body`. If a later page fails, the connection ends with no last chunk."""

    def go_on_with(self, printout: Printout, cleanups: AsyncExitStack) -> None:
        self._printout, self._cleanups = printout, cleanups
        del self.headers["content-length"]

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        data = self.body
        while not self._printout.is_done:
            await send({"type": "http.response.body", "body": data, "more_body": True})
            data = (await drive(self._printout.next())).encode(errors="replace")
        await send({"type": "http.response.body", "body": data})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._cleanups:
            try:
                await unless_they_leave(Request(scope, receive), self._send_all(send))
            except Error as error:
                log.warning("%s was cut short: %s", scope["path"], error)


async def answer_listing(listing: Listing, request: Request, *, for_page: bool = False) -> Response:
    """A page's link is to CSV whose headings have units."""
    access = access_of(request)
    identity = access.identify(request)
    warnings.set([])
    values = read_query(request.query_params.multi_items(), query_of(listing)) | request.path_params
    is_csv = values.pop("csv", False) or for_page
    form: Any = "csv with units" if for_page else "csv" if is_csv else "json"
    async with AsyncExitStack() as cleanups:
        caller = await cleanups.enter_async_context(
            access.caller(request, identity, is_read_only=True)
        )
        printout = cleanups.enter_context(closing(Printout(listing, caller.api, values, form)))
        # Without the byte order mark, Excel does not read CSV as UTF-8.
        data = ("\ufeff" * is_csv + await drive(printout.next())).encode(errors="replace")
        kind = Response if printout.is_done else _InPages
        response = kind(data, media_type="text/csv" if is_csv else "application/json")
        if is_csv:
            name = _file_name(listing, values)
            response.headers["Content-Disposition"] = f'attachment; filename="{name}"'
        if isinstance(response, _InPages):
            response.go_on_with(printout, cleanups.pop_all())
    return with_warnings(request, response)
