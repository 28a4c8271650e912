"""The routes below /api/v1/. The OpenAPI description comes from the same tables."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from typing import Any, NamedTuple

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from schedload._cli.call import Call
from schedload._cli.commands import COMMANDS, jobs, listings, picks, processes, reports, usage
from schedload._cli.csv_rows import Columns, as_csv
from schedload._cli.options import FORCE, OUTCOME, USER, Option, parse_host_list
from schedload._cli.parse import check_together
from schedload._client.awaiting import drive
from schedload._client.changes import RESERVE_SELECTION
from schedload._model import keywords
from schedload._model.errors import AuthError, Error, UsageError
from schedload._model.text import parse_name
from schedload._model.units import parse_duration, parse_switch
from schedload._web import operations
from schedload._web.access import USER_HEADER, Caller, access_of
from schedload._web.inputs import read_body, read_query
from schedload._web.replies import PAGE_HEADER, warnings, with_warnings

PREFIX = "/api/v1/"

Run = Callable[[Call], Coroutine[Any, Any, Any]]


class Endpoint(NamedTuple):
    method: str
    path: str
    summary: str
    run: Run
    # The type of its answer, as an annotation in `messages` or `openapi` would have it.
    answer: str
    query: Mapping[str, Option] = {}
    body: Mapping[str, keywords.Parser] | None = None
    changes: bool = False
    status: int = 200
    # For `csv`, the rows of an answer and their columns.
    table: Callable[[Call, Any], tuple[list[Any], Columns]] | None = None


def _method(name: str) -> Run:
    """One of the library's calls, whose result is what the command prints."""
    return lambda call: getattr(call.api, name)(**call.selection(), **call.given("user"))


async def _classes(call: Call) -> object:
    return await call.api.host_classes(call.selection())


async def _shares(call: Call) -> object:
    return (await call.api.ask("shares"))["accounts"]


def _rows(columns: Columns, key: str | None = None) -> Callable[[Call, Any], tuple[Any, Columns]]:
    return lambda call, answer: (answer[key] if key else answer, columns)


def _names(call: Call, names: list[str]) -> tuple[list[Any], Columns]:
    return [{"hostname": name} for name in names], ["hostname"]


# Options of the commands that make no sense over HTTP.
_NOT_OVER_HTTP = ("similar", "format", "kill", "reset")


def _listing(name: str, run: Run, answer: str, table: Callable[..., Any]) -> Endpoint:
    command = COMMANDS[name]
    query = {flag: one for flag, one in command.options.items() if flag not in _NOT_OVER_HTTP}
    summary = f"As `rschedule {name} --json`: {command.summary}"
    return Endpoint("GET", name, summary, run, answer, query, table=table)


def _time(value: object, what: str) -> object:
    return value  # The start and the end are read together, later.


_REQUEST = {name: row.parse for name, row in keywords.PUBLIC.items()} | {"host": parse_host_list}
_RENEWAL = {"hold_time": parse_duration, "user": parse_name}
_DRAIN = {name: _REQUEST[name] for name in ("host", "comment", "wait")}
_DRAIN |= {"from": _time, "until": _time, "duration": parse_duration}
_RESERVE = _DRAIN | {name: _REQUEST[name] for name in (*RESERVE_SELECTION, "count")}
_RESERVE["if_free"] = parse_switch

# fmt: off
ENDPOINTS = (
    _listing("hosts", listings.host_rows, "list[Fields]",
             lambda call, rows: (rows, listings.host_columns(call))),
    _listing("hostnames", _method("hostnames"), "list[str]", _names),
    _listing("idle_host_names", _method("idle_host_names"), "list[str]", _names),
    _listing("jobs", listings.free_slots, "int",
             lambda call, free: ([{"jobs": free}], ["jobs"])),
    _listing("capacity", reports.capacity_report, "int | Capacity | list[dict[str, int]]",
             lambda call, found: reports.capacity_rows(found)),
    _listing("classes", _classes, "list[ClassesRow]", _rows("ClassesRow")),
    _listing("top", processes.top_rows, "list[ProcessRow]", _rows("ProcessRow")),
    _listing("loads", processes.process_rows, "list[ProcessRow]", _rows("ProcessRow")),
    _listing("holds", _method("holds"), "list[HoldRow]", _rows("HoldRow")),
    _listing("reservations", _method("reservations"), "list[ReservationRow]",
             _rows("ReservationRow")),
    _listing("gpus", _method("gpus"), "list[GpuRow]", _rows("GpuRow")),
    _listing("counters", _method("counters"), "list[CounterRow]", _rows("CounterRow")),
    _listing("ps", _method("ps"), "list[JobRow]", _rows("JobRow")),
    _listing("history", jobs.history_rows, "list[EndedJob | HistoryEvent]",
             lambda call, rows: (rows, jobs.history_columns(call))),
    _listing("status", reports.status_report, "StatusReport",
             _rows("ReporterRow", "hosts")),
    _listing("shares", _shares, "list[AccountRow]", _rows("AccountRow")),
    _listing("health", reports.health_report, "HealthReport",
             _rows("HealthRow", "records")),
    _listing("usage", usage.usage_rows, "list[UsageRow | UsageSpan]",
             lambda call, rows: (rows, usage.usage_columns(call))),

    Endpoint("POST", "explain", "Say what `best` would do, and why",
             operations.explain, "Explanation", body=_REQUEST),
    Endpoint("POST", "best", "Pick the best host, and count a job there for a few seconds",
             operations.best, "Picked", body=_REQUEST, changes=True),
    Endpoint("POST", "holds", "Pick a host, and hold room there under a key",
             operations.hold, "Picked", body=_REQUEST, changes=True, status=201),
    Endpoint("PATCH", "holds/{key:path}", "Renew a hold",
             picks.hold_renew, "Done", body=_RENEWAL, changes=True),
    Endpoint("DELETE", "holds/{key:path}", "Release a hold",
             operations.release_hold, "Release", OUTCOME | USER | FORCE, changes=True),
    Endpoint("POST", "reservations", "Reserve hosts, now or later",
             operations.reserve, "list[ReservationRow]", body=_RESERVE, changes=True,
             status=201),
    Endpoint("POST", "drains", "Close hosts to new work, now or later",
             operations.drain, "list[ReservationRow]", body=_DRAIN, changes=True,
             status=201),
    Endpoint("DELETE", "reservations/{id:path}", "End a reservation or a drain, started or not",
             operations.release_booking, "Done", changes=True),
    Endpoint("POST", "jobs/{id}/cancel", "End a job or a batch, and answer once it has ended",
             operations.cancel_job, "Done", body={}, changes=True),
)
# fmt: on


async def _unless_they_leave(request: Request, work: Awaitable[Any]) -> Any:
    """A caller who hangs up leaves the queue, and gives back what was granted meanwhile."""
    answer: Any = Error("the caller has hung up")
    async with anyio.create_task_group() as group:

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        group.start_soon(watch)
        try:
            answer = await work
        except Error as error:  # The task group would wrap it in an ExceptionGroup.
            answer = error
        group.cancel_scope.cancel()
    if isinstance(answer, Error):
        raise answer
    return answer


async def _check_name(caller: Caller) -> None:
    """The chooser ignores a stated name when it knows better."""
    if stated := caller.identity.user:
        welcome = await caller.welcome()
        if welcome["proved"] and welcome["user"] != stated:
            raise AuthError(f"you are {welcome['user']}, and {USER_HEADER} says {stated}")


def _as_response(endpoint: Endpoint, call: Call, answer: Any) -> Response:
    if not (endpoint.table and call.values.get("csv")):
        return JSONResponse({} if answer is None else answer, endpoint.status)
    headers = {"Content-Disposition": f'attachment; filename="{endpoint.path}.csv"'}
    # Without the byte order mark, Excel does not read it as UTF-8.
    text = "\ufeff" + as_csv(*endpoint.table(call, answer))
    return Response(text.encode(errors="replace"), 200, headers, "text/csv")


async def _read_values(endpoint: Endpoint, request: Request) -> dict[str, Any]:
    if endpoint.body is None:
        values = read_query(request.query_params.multi_items(), endpoint.query)
        check_together([endpoint.path], values)
        return values
    if names := list(request.query_params):
        raise UsageError(f"give {names[0][:100]} in the body, as JSON", field=names[0])
    return await read_body(request, endpoint.body)


async def _answer(by_method: dict[str, Endpoint], request: Request) -> Response:
    endpoint, access = by_method[request.method.replace("HEAD", "GET")], access_of(request)
    identity = access.identify(request)
    warnings.set([])
    values = await _read_values(endpoint, request)
    argument = next((parse_name(its, name) for name, its in request.path_params.items()), None)
    async with access.caller(request, identity, is_read_only=not endpoint.changes) as caller:
        if endpoint.changes:
            await _check_name(caller)
        call = Call(lambda: caller.api, values, argument)
        work = drive(endpoint.run(call))
        answer = await (_unless_they_leave(request, work) if values.get("wait") else work)
    if endpoint.changes and PAGE_HEADER in request.headers:
        request.app.state.feeds.expire()  # Whoever made the change should see it at once.
    return with_warnings(request, _as_response(endpoint, call, answer))


def by_path() -> dict[str, dict[str, Endpoint]]:
    paths: dict[str, dict[str, Endpoint]] = {}
    for endpoint in ENDPOINTS:
        paths.setdefault(PREFIX + endpoint.path, {})[endpoint.method] = endpoint
    return paths


def routes() -> list[Route]:
    return [
        Route(path, partial(_answer, its), methods=list(its)) for path, its in by_path().items()
    ]
