"""Errors and warnings in HTTP responses."""

from __future__ import annotations

import json
from contextvars import ContextVar

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response

from schedload._model.errors import ChooserTooOld, Error, error_frame
from schedload._model.sentences import parts_of

# The pages send this header. No other site can make a browser send it.
PAGE_HEADER = "schedload-page"

_MOST_WARNINGS = 10
_LONGEST_WARNING = 300

# The warnings of the current request. Requests share their connections to the chooser.
warnings: ContextVar[list[str]] = ContextVar("warnings")

_STATUSES = {
    "usage": 400,
    "expression": 400,
    "auth": 403,
    "refused": 409,
    "no_host": 409,
    "no_match": 422,
    "unavailable": 503,
}
_NOT_FOUND = ("unknown_host", "unknown_job", "unknown_hold", "unknown_booking")


class HttpError(Error):
    """An error with a status of its own. `field` is the parameter or keyword that is at fault."""

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self._code, self.field = status, code, field


def in_field(error: Error, field: str | None) -> HttpError:
    named = HttpError(status_of(error), error_frame(error)["code"], error.args[0], field)
    named.cause, named.fields = error.cause, error.fields
    return named


def status_of(error: Error) -> int:
    frame = error_frame(error)
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, ChooserTooOld):
        return 501
    if frame["code"] == "refused" and error.cause in _NOT_FOUND:
        return 404
    return _STATUSES.get(frame["code"], 502)


def with_warnings(request: HTTPConnection, response: Response) -> Response:
    if said := warnings.get([])[:_MOST_WARNINGS]:
        shown: list[object] = [text[:_LONGEST_WARNING] for text in said]
        if PAGE_HEADER in request.headers:  # A page shows their times in its viewer's zone.
            shown = [
                parts_of(text) if len(text) <= _LONGEST_WARNING else [text[:_LONGEST_WARNING]]
                for text in said
            ]
        response.headers["Schedload-Warnings"] = json.dumps(shown)
    return response


def error_response(request: HTTPConnection, error: Exception) -> Response:
    assert isinstance(error, Error)
    body, status = error_frame(error), status_of(error)
    del body["op"]
    if isinstance(error, HttpError) and error.field:
        body["field"] = error.field
    if PAGE_HEADER in request.headers:
        # A browser logs any other status as a fault of the page, even for a mistyped form.
        return JSONResponse({"error": body | {"status": status}})
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return with_warnings(request, JSONResponse(body, status, headers))


def no_route_response(request: HTTPConnection, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail.lower()}; the pages are at /, and /api/v1/openapi.json lists the API"
    response = error_response(request, HttpError(error.status_code, "usage", message))
    response.headers.update(error.headers or {})
    return response
