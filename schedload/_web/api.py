"""The routes below /api/v1/. The OpenAPI description comes from the same tables."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from schedload._client.api import ChooserApi
from schedload._client.awaiting import drive
from schedload._client.changes import RESERVE_SELECTION
from schedload._model import keywords
from schedload._model.errors import AuthError, UsageError
from schedload._model.options import Option
from schedload._model.text import parse_name, parse_text
from schedload._model.units import parse_duration, parse_switch, parse_timeout
from schedload._views.listing import Listing, Values
from schedload._views.options import HOLD_RELEASE, parse_host_list
from schedload._views.poller import warnings
from schedload._views.table import LISTINGS
from schedload._web import operations
from schedload._web.access import USER_HEADER, Caller, access_of
from schedload._web.inputs import read_body, read_query
from schedload._web.listings import answer_listing, query_of
from schedload._web.replies import PAGE_HEADER, with_warnings
from schedload._web.waiting import unless_they_leave

PREFIX = "/api/v1/"

# It is given the values of the query or the body, and of the path.
Run = Callable[[ChooserApi, Values], Coroutine[Any, Any, Any]]


class Endpoint(NamedTuple):
    method: str
    path: str
    summary: str
    run: Run | Listing
    # The type of its answer, as an annotation in `messages` or `openapi` would have it.
    answer: str
    query: Mapping[str, Option] = {}
    body: Mapping[str, keywords.Parser] | None = None
    changes: bool = False
    status: int = 200
    # Whether its `wait` is in the chooser's queue.
    queues: bool = False


def _listing(one: Listing) -> Endpoint:
    summary = f"As `rschedule {one.name} --json`: {one.summary}"
    path, answer = one.name + "/{id}" * one.takes_id, one.answer or f"list[{one.row or 'Fields'}]"
    return Endpoint("GET", path, summary, one, answer, query_of(one))


def _time(value: object, what: str) -> object:
    return value  # The start and the end are read together, later.


_REQUEST = {name: row.parse for name, row in keywords.PUBLIC.items()} | {"host": parse_host_list}
_RENEWAL = {"hold_time": parse_duration, "user": parse_name}
_PERIOD = {"comment": parse_text, "from": _time, "until": _time, "duration": parse_timeout}
_DRAIN = {**_PERIOD, "host": _REQUEST["host"], "wait": _REQUEST["wait"]}
_RESERVE = _DRAIN | {name: _REQUEST[name] for name in (*RESERVE_SELECTION, "count")}
_RESERVE["if_free"] = parse_switch

# fmt: off
ENDPOINTS = (
    *map(_listing, LISTINGS.values()),
    Endpoint("POST", "explain", "Say what `best` would do, and why",
             operations.explain, "Explanation", body=_REQUEST),
    Endpoint("POST", "best", "Pick the best host, and count a job there for a few seconds",
             operations.best, "Picked", body=_REQUEST, changes=True, queues=True),
    Endpoint("POST", "holds", "Pick a host, and hold room there under a key",
             operations.hold, "Picked", body=_REQUEST, changes=True, status=201, queues=True),
    Endpoint("PATCH", "holds/{key:path}", "Renew a hold",
             operations.renew_hold, "Done", body=_RENEWAL, changes=True),
    Endpoint("DELETE", "holds/{key:path}", "Release a hold",
             operations.release_hold, "Release", HOLD_RELEASE, changes=True),
    Endpoint("POST", "reservations", "Reserve hosts, now or later",
             operations.reserve, "list[ReservationRow]", body=_RESERVE, changes=True,
             status=201, queues=True),
    Endpoint("PATCH", "reservations/{id:path}", "Change a reservation or a drain, or leave it",
             operations.change_booking, "list[ReservationRow]", body=_PERIOD, changes=True),
    Endpoint("POST", "drains", "Close hosts to new work, now or later",
             operations.drain, "list[ReservationRow]", body=_DRAIN, changes=True,
             status=201),
    Endpoint("DELETE", "reservations/{id:path}", "End a reservation or a drain, started or not",
             operations.release_booking, "Done", changes=True),
    Endpoint("POST", "jobs/{id}/cancel", "End a job or a batch, and answer once it has ended",
             operations.cancel_job, "Cancelled", body={}, changes=True),
    Endpoint("POST", "jobs/{id}/promote", "Put a waiting job or batch ahead of its user's others",
             operations.promote_job, "Done", body={}, changes=True),
)
# fmt: on


async def _check_name(caller: Caller) -> None:
    """The chooser ignores a stated name when it knows better."""
    if stated := caller.identity.user:
        welcome = await caller.welcome()
        if welcome["proved"] and welcome["user"] != stated:
            raise AuthError(f"you are {welcome['user']}, and {USER_HEADER} says {stated}")


async def _read_values(endpoint: Endpoint, request: Request) -> dict[str, Any]:
    if endpoint.body is None:
        return read_query(request.query_params.multi_items(), endpoint.query)
    if names := list(request.query_params):
        raise UsageError(f"give {names[0][:100]} in the body, as JSON", field=names[0])
    return await read_body(request, endpoint.body)


async def _run(endpoint: Endpoint, request: Request, api: ChooserApi, values: Values) -> Any:
    run = endpoint.run
    assert not isinstance(run, Listing)

    def ask(wait: float, waited: float) -> Any:
        return drive(run(api, values | {"wait": wait, "waited": waited}))

    if not values.get("wait"):
        return await drive(run(api, values))
    if endpoint.queues:
        return await unless_they_leave(request, request.app.state.line.wait(ask, values["wait"]))
    return await unless_they_leave(request, drive(run(api, values)))


async def _answer(by_method: dict[str, Endpoint], request: Request) -> Response:
    endpoint, access = by_method[request.method.replace("HEAD", "GET")], access_of(request)
    if isinstance(endpoint.run, Listing):
        return await answer_listing(endpoint.run, request)
    identity = access.identify(request)
    warnings.set([])
    values = await _read_values(endpoint, request)
    values |= {name: parse_name(text, name) for name, text in request.path_params.items()}
    async with access.caller(request, identity, is_read_only=not endpoint.changes) as caller:
        if endpoint.changes:
            await _check_name(caller)
        answer = await _run(endpoint, request, caller.api, values)
    if endpoint.changes and PAGE_HEADER in request.headers:
        request.app.state.poller.expire()  # Whoever made the change should see it at once.
    return with_warnings(request, JSONResponse({} if answer is None else answer, endpoint.status))


def by_path() -> dict[str, dict[str, Endpoint]]:
    paths: dict[str, dict[str, Endpoint]] = {}
    for endpoint in ENDPOINTS:
        paths.setdefault(PREFIX + endpoint.path, {})[endpoint.method] = endpoint
    return paths


def routes() -> list[Route]:
    return [
        Route(path, partial(_answer, its), methods=list(its)) for path, its in by_path().items()
    ]
