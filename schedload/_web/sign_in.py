"""Signing a browser in and out."""

from __future__ import annotations

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from schedload._model.errors import AuthError, UsageError
from schedload._model.text import bare_token, parse_name, parse_text
from schedload._web.access import SIGNED_IN_SECONDS, Caller, Identity, access_of
from schedload._web.inputs import read_body

_FORM = {"token": parse_text, "user": parse_name}


async def viewer(caller: Caller, max_age: float = 0) -> dict[str, Any]:
    """Who is looking, for the page."""
    welcome = await caller.welcome(max_age)
    if caller.is_guest:
        return {"user": None, "admin": False, "credentials": True, "signed_in": False}
    return {
        "user": welcome["user"],
        "admin": welcome["admin"],
        "credentials": bool(welcome["token"]),
        "signed_in": caller.identity != Identity(),
    }


async def _sign_in(request: Request) -> Response:
    """With a chooser that has no credentials, this only sets the name."""
    access, given = access_of(request), await read_body(request, _FORM)
    identity = Identity(bare_token(given.get("token", "")) or None, given.get("user"))
    async with access.caller(identity, is_read_only=False) as caller:
        try:
            welcome = await caller.welcome()
        except AuthError as error:
            problem = error.args[0] if identity.token else "paste your token"
            raise AuthError(problem, cause=error.cause, field="token") from None
    if welcome["token"] == "shared" and not identity.user:
        raise UsageError("this token is shared, so give your user name too", field="user")
    if welcome["token"] == "personal":
        identity = identity._replace(user=None)
    access.sign_out(request)
    response = JSONResponse({})
    response.set_cookie(
        access.cookie,
        access.sign_in(identity),
        SIGNED_IN_SECONDS,
        secure=access.settings.is_https,
        httponly=True,
        samesite="strict",
    )
    return response


async def _sign_out(request: Request) -> Response:
    access, response = access_of(request), JSONResponse({})
    access.sign_out(request)
    response.delete_cookie(access.cookie, secure=access.settings.is_https)
    return response


def routes() -> list[Route]:
    return [
        Route("/live/sign-in", _sign_in, methods=["POST"]),
        Route("/live/sign-out", _sign_out, methods=["POST"]),
    ]
