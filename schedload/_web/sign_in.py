"""Signing a browser in and out."""

from __future__ import annotations

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from schedload._client.awaiting import drive
from schedload._model.errors import AuthError, UsageError
from schedload._model.messages import Welcome
from schedload._model.text import bare_token, parse_name, parse_text
from schedload._model.tokens import kind_of
from schedload._web.access import SIGNED_IN_SECONDS, Caller, Identity, access_of
from schedload._web.inputs import read_body
from schedload._web.visitors import login_command, visitor_uid

_FORM = {"token": parse_text, "user": parse_name}
_LINK = "#link="


def viewer(request: Request, caller: Caller, welcome: Welcome) -> dict[str, Any]:
    """Who is looking, for the page. `user` is None for one who may only look."""
    is_proved, identity = welcome["proved"], caller.identity
    needs_advice = not (is_proved or caller.is_guest)
    return {
        "user": welcome["user"] if is_proved else None,
        "admin": welcome["admin"],
        "credentials": bool(welcome["token"]),
        "signed_in": not caller.is_guest and bool(identity.token or identity.user),
        "advice": access_of(request).how_to_prove(request, welcome) if needs_advice else None,
    }


async def _redeem(request: Request, link: Identity) -> str:
    """Spend a link, and give the browser's own token."""
    access = access_of(request)
    try:
        async with access.caller(request, link, is_read_only=False) as caller:
            token, _ = await drive(caller.api.redeem_link())
    except AuthError:
        raise AuthError(
            "this link has expired, has been used, is incomplete or is for another farm;"
            f" for a new one, run `{login_command(request, access.settings)}`",
            cause="not_signed_in",
        ) from None
    return token


async def _check(request: Request, given: dict[str, Any]) -> tuple[Identity, Welcome]:
    """The token may be a whole link, as it was opened or pasted."""
    access, token = access_of(request), bare_token(given.get("token", ""))
    identity = Identity(token or None, given.get("user"), visitor_uid(request, access.settings))
    if _LINK in token or kind_of(token) == "link":
        link = identity._replace(token=token.rpartition(_LINK)[2] or None)
        identity = identity._replace(token=await _redeem(request, link))
    async with access.caller(request, identity, is_read_only=False) as caller:
        return identity, await caller.welcome()


async def _sign_in(request: Request) -> Response:
    """With a chooser that has no credentials, this only sets an administrator's name."""
    access, given = access_of(request), await read_body(request, _FORM)
    try:
        identity, welcome = await _check(request, given)
    except AuthError as error:
        error.fields["field"] = "token"
        raise
    if welcome["token"] == "shared":
        if welcome["proved"] and not identity.user:
            raise UsageError("this token is shared, so give your user name too", field="user")
    elif welcome["token"]:
        identity = identity._replace(user=None)
    elif identity.user not in (None, welcome["user"]):
        raise AuthError("only an administrator may give another name", field="user")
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
