"""What every request must pass: its Host, its origin and its size."""

from __future__ import annotations

import socket
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from schedload._model.addresses import is_loopback
from schedload._model.errors import AuthError, Error, UsageError
from schedload._model.units import KB, brief, format_size
from schedload._web.replies import error_response
from schedload._web.settings import Settings

MAX_BODY = 64 * KB
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def too_large() -> UsageError:
    message = f"a request's body may be at most {format_size(MAX_BODY)}"
    return UsageError(message, cause="body_too_large")


def name_in(authority: str) -> str | None:
    try:
        return None if "@" in authority else urlsplit(f"//{authority}").hostname
    except ValueError:
        return None


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._names = {"localhost", "127.0.0.1", "::1", settings.host.lower()}
        self._names.update(settings.server_names)
        if not is_loopback(settings.host):
            self._names.update((socket.gethostname().lower(), socket.getfqdn().lower()))

    def _check_host(self, request: HTTPConnection) -> None:
        """Another site can point a name of its own at this address, and so be the same origin."""
        host = request.headers.get("host", "")
        if name_in(host) not in {*self._names, request.scope["server"][0]}:
            problem = f"this server is not {brief(host)}; --server-name gives it another name"
            raise AuthError(problem, cause="server_name")

    def _is_own_origin(self, request: HTTPConnection, origin: str) -> bool:
        host, settings = request.headers["host"].lower(), self._settings
        if not settings.behind_proxy:
            return origin == f"{request.scope['scheme']}://{host}"
        # A proxy may pass on the browser's Host or send its own, and may have any port. A browser
        # marks a request from another port of the same name as same-site, which is refused.
        name = name_in(origin.removeprefix("https://")) if origin.startswith("https://") else None
        return origin == f"https://{host}" or name in settings.server_names

    def _check_origin(self, request: HTTPConnection) -> None:
        get = request.headers.get
        origin, is_foreign = get("origin"), get("sec-fetch-site") in ("cross-site", "same-site")
        # A link from elsewhere may open a page, which itself holds nothing of the farm.
        is_link = get("sec-fetch-dest") == "document" and request.scope["method"] == "GET"
        is_page = not request.scope["path"].startswith(("/api/", "/live/"))
        if (is_foreign and not (is_link and is_page)) or (
            origin is not None and not self._is_own_origin(request, origin.lower())
        ):
            hint = "" if self._settings.is_https else "; behind a proxy, rweb needs --behind-proxy"
            raise AuthError(f"requests from another origin are refused{hint}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        request, app = HTTPConnection(scope), self._app
        length = int(request.headers.get("content-length", 0))
        has_unread_body = bool(length) or "transfer-encoding" in request.headers

        async def receive_and_note() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
                # Hypercorn may close such a connection unannounced, and lose the next request.
                if has_unread_body and scope["http_version"] == "1.1":
                    headers["Connection"] = "close"
            await send(message)

        try:
            self._check_host(request)
            self._check_origin(request)
            if length > MAX_BODY:
                raise too_large()
        except Error as error:
            app = error_response(request, error)
        await app(scope, receive_and_note, send_with_headers)
