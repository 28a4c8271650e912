"""Putting the application together, and serving it with Hypercorn."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
from importlib.resources import files
from pathlib import Path

import anyio
import hypercorn.asyncio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from schedload._config.settings import Connection
from schedload._model.addresses import format_address
from schedload._model.errors import Error, UsageError
from schedload._system import daemon, tls
from schedload._version import __version__
from schedload._views.poller import Poller
from schedload._web import api, live, openapi, sign_in
from schedload._web.access import Access
from schedload._web.guard import Guard
from schedload._web.host_table import HostTable
from schedload._web.replies import error_response, no_route_response
from schedload._web.settings import Settings
from schedload._web.stopping import Stoppable
from schedload._web.waiting import Line

log = logging.getLogger(__name__)

_STATIC = Path(str(files("schedload._web") / "static"))
_PAGES = (
    "/", "/hosts/{name}", "/gpus", "/jobs", "/jobs/{name}", "/where", "/reservations", "/usage",
    "/lists", "/lists/{name}",
)  # fmt: skip


async def _page(request: Request) -> Response:
    """The same for every page and every viewer. Its script asks for the rest."""
    return FileResponse(_STATIC / "index.html")


def _no_route(request: Request, error: Exception) -> Response:
    """A browser gets the page, whose script drops a last slash, or says that there is none."""
    path = request.url.path
    if request.method != "GET" or path.startswith(("/api/", "/live/", "/static/")):
        return no_route_response(request, error)
    is_known = any(route.path_regex.match(path.rstrip("/")) for route in _PAGE_ROUTES)
    return FileResponse(_STATIC / "index.html", 200 if is_known else 404)


_PAGE_ROUTES = [Route(path, _page) for path in _PAGES]


async def _description(request: Request) -> Response:
    return JSONResponse(openapi.describe())


def _application(settings: Settings, own: Connection) -> Starlette:
    app = Starlette(
        routes=[
            *_PAGE_ROUTES,
            Mount("/static", StaticFiles(directory=_STATIC)),
            Route(api.PREFIX + "openapi.json", _description),
            *api.routes(),
            *live.routes(),
            *sign_in.routes(),
        ],
        middleware=[Middleware(Guard, settings), Middleware(GZipMiddleware, compresslevel=1)],
        exception_handlers={Error: error_response, HTTPException: _no_route},
    )
    app.router.redirect_slashes = False  # Behind a proxy, the redirect would be to plain HTTP.
    app.state.access, app.state.line = Access(settings, own), Line()
    app.state.poller, app.state.hosts = Poller(), HostTable()
    return app


def _listen(settings: Settings) -> socket.socket:
    address = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        return socket.create_server(address, family=family)
    except OSError as error:
        # Not a UsageError: the port may come free, so systemd should try again.
        raise Error(f"cannot listen on {format_address(address)}: {error.strerror}") from None


def serve(settings: Settings, own: Connection) -> None:
    """Until SIGTERM or SIGINT."""
    config = hypercorn.Config()
    if settings.tls_cert and settings.tls_key:
        # This only checks the files: its errors are clearer than Hypercorn's.
        tls.server_context(settings.tls_cert, settings.tls_key)
        config.certfile, config.keyfile = settings.tls_cert, settings.tls_key
    if settings.public and own.tls_ca and not own.token:
        raise UsageError(own.with_origin("public needs a token for rweb to look with"))
    daemon.raise_descriptor_limit()
    app = Stoppable(_application(settings, own))
    config.bind = [f"fd://{_listen(settings).detach()}"]
    config.errorlog = logging.getLogger("hypercorn.error")
    config.include_server_header, config.graceful_timeout, config.backlog = False, 5, 1024
    # At this limit Hypercorn ends an HTTP/2 connection, with requests that it has yet to answer.
    config.keep_alive_max_requests = 2**62
    signal.signal(signal.SIGHUP, signal.SIG_IGN)

    async def until_told() -> None:
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            await anext(signals)
        app.stop()

    async def run() -> None:
        where = format_address((settings.host, settings.port))
        scheme = "https" if settings.tls_cert else "http"
        log.info("rweb %s is at %s://%s/", __version__, scheme, where)
        daemon.notify_systemd("READY=1")
        watchdog = asyncio.create_task(daemon.feed_watchdog(asyncio.sleep))
        await hypercorn.asyncio.serve(app, config, shutdown_trigger=until_told)  # type: ignore[arg-type]
        watchdog.cancel()

    asyncio.run(run())
