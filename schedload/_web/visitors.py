"""What a request's connection says: which account is calling, and by what address."""

from __future__ import annotations

import shlex

from starlette.requests import HTTPConnection

from schedload._model.addresses import is_loopback
from schedload._system.peers import uid_of_peer
from schedload._web.guard import name_in
from schedload._web.settings import Settings

# A proxy that rweb was not told of usually adds one of these.
_PROXY_HEADERS = (
    "forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip",
)  # fmt: skip


def visitor_uid(request: HTTPConnection, settings: Settings) -> int | None:
    """None unless the visitor is on this machine. A proxy's account is not the visitor's.

    The kernel is asked at each request, since another account may later get the same port.
    """
    peer, own = request.scope.get("client"), request.scope.get("server")
    if settings.behind_proxy or any(name in request.headers for name in _PROXY_HEADERS):
        return None
    return uid_of_peer(peer, own) if peer and own and is_loopback(peer[0]) else None


def login_command(request: HTTPConnection, settings: Settings) -> str:
    """The command that prints a link to this site, at the address that the visitor uses."""
    host = request.headers["host"]
    if settings.behind_proxy and name_in(host) not in settings.server_names:
        host = settings.server_names[0]
    scheme = "https" if settings.is_https else "http"
    return shlex.join(["rschedule", "login", "--web", f"{scheme}://{host}"])
