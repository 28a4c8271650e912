"""Errors and warnings in HTTP responses."""

from __future__ import annotations

import json

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response

from schedload._model.errors import Error, UsageError, error_frame
from schedload._model.sentences import parts_of
from schedload._views.poller import warnings

# The pages send this header. No other site can make a browser send it.
PAGE_HEADER = "schedload-page"

_MOST_WARNINGS = 10
_LONGEST_WARNING = 300

# An error's status goes by its code and cause, or else by its code alone.
_BY_CAUSE = {
    ("auth", "not_signed_in"): 401,
    **{("refused", f"unknown_{what}"): 404 for what in ("host", "job", "hold", "booking")},
    ("usage", "body_late"): 408,
    ("usage", "body_too_large"): 413,
    ("auth", "server_name"): 421,
    ("usage", "chooser_too_old"): 501,
}
_BY_CODE = {
    "usage": 400,
    "expression": 400,
    "auth": 403,
    "refused": 409,
    "no_host": 409,
    "no_match": 422,
    "unavailable": 503,
}


def with_warnings(request: HTTPConnection, response: Response) -> Response:
    if said := warnings.get([])[:_MOST_WARNINGS]:
        cut = [text[:_LONGEST_WARNING] if len(text) > _LONGEST_WARNING else text for text in said]
        # A page shows their times in its viewer's zone.
        shown = list(map(parts_of, cut)) if PAGE_HEADER in request.headers else cut
        response.headers["Schedload-Warnings"] = json.dumps(shown)
    return response


def error_response(request: HTTPConnection, error: Exception, status: int = 0) -> Response:
    """The error's `field`, if it has one, is the parameter or keyword that is at fault."""
    assert isinstance(error, Error)
    body = error_frame(error)
    del body["op"]
    status = status or _BY_CAUSE.get((body["code"], error.cause)) or _BY_CODE.get(body["code"], 502)
    if field := error.fields.get("field"):
        body["field"] = field
    if PAGE_HEADER in request.headers:
        # A browser logs any other status as a fault of the page, even for a mistyped form.
        return JSONResponse({"error": body | {"status": status}})
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return with_warnings(request, JSONResponse(body, status, headers))


def no_route_response(request: HTTPConnection, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail.lower()}; the pages are at /, and /api/v1/openapi.json lists the API"
    response = error_response(request, UsageError(message), error.status_code)
    response.headers.update(error.headers or {})
    return response
