"""The routes below /live/, which give each page what it shows. They are private to the pages."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from schedload._model.errors import AuthError
from schedload._views.table import LISTINGS
from schedload._web.access import access_of
from schedload._web.listings import answer_listing
from schedload._web.look import TOKEN_SECONDS, Look
from schedload._web.sign_in import viewer
from schedload._web.views import gpus, hosts, jobs, listing, reservations, usage, where

View = Callable[[Look], Awaitable[dict[str, Any]]]

_VIEWS: dict[str, View] = {
    "farm": hosts.farm,
    "host": hosts.host,
    "gpus": gpus.view,
    "jobs": jobs.view,
    "job": jobs.job,
    "listing": listing.view,
    "where": where.view,
    "reservations": reservations.view,
    "usage": usage.view,
}


async def _answer(view: View, request: Request) -> Response:
    access = access_of(request)
    try:
        async with access.caller(request, access.identify(request), is_read_only=True) as caller:
            welcome = await caller.welcome(TOKEN_SECONDS)
            who, look = viewer(request, caller, welcome), Look(request, caller, welcome)
            data = await view(look)
    except AuthError as error:
        if error.cause == "not_signed_in":  # If rweb is public, they can go on looking as a guest.
            access.sign_out(request)
        raise
    answer = {"viewer": who, "age": look.age, "warnings": list(look.warnings), "data": data}
    # A path's bytes may not be UTF-8, and JSONResponse would fail on those.
    return Response(json.dumps(answer, separators=(",", ":")), media_type="application/json")


def routes() -> list[Route]:
    return [
        *(Route(f"/live/{name}", partial(_answer, view)) for name, view in _VIEWS.items()),
        *(
            Route(f"/live/csv/{name}", partial(answer_listing, one, for_page=True))
            for name, one in LISTINGS.items()
            if not one.takes_id
        ),
    ]
