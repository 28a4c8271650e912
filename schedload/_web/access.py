"""Who a request is from, and a client that calls the chooser as them.

Only the chooser judges a token. A request with none goes to it with none, so a chooser that has no
credentials needs no sign-in. rweb's own token is only for looking, and only with `public`.
"""

from __future__ import annotations

import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from starlette.requests import Request

from schedload._client.api import ChooserApi
from schedload._client.awaiting import drive
from schedload._config.settings import Connection
from schedload._model.errors import AuthError
from schedload._model.messages import Welcome
from schedload._model.text import bare_token, parse_name
from schedload._model.units import DAY
from schedload._web.replies import PAGE_HEADER, warnings
from schedload._web.settings import Settings

USER_HEADER = "Schedload-User"
SIGNED_IN_SECONDS = 14 * DAY
_MOST_SIGNED_IN = 10_000
_MOST_IDLE_CLIENTS = 500
_IDLE_SECONDS = 60
# Long enough for a restart or an election.
_TIMEOUT_SECONDS = 5
_NOBODY = "nobody"
_SIGN_IN = "sign in, or send the header `Authorization: Bearer TOKEN`"


class Identity(NamedTuple):
    token: str | None = None
    # The name that they state.
    user: str | None = None


@dataclass
class Caller:
    api: ChooserApi
    identity: Identity
    # A guest has not signed in, and reads with rweb's own token.
    is_guest: bool
    requests: int = 0
    used_at: float = field(default_factory=monotonic)
    _welcome: tuple[float, Welcome] | None = None

    async def welcome(self, max_age: float = 0) -> Welcome:
        """Whom the chooser takes the caller for. It raises if the token is refused."""
        if not self._welcome or monotonic() - self._welcome[0] >= max_age:
            try:
                self._welcome = monotonic(), (await drive(self.api.ask("ping")))["welcome"]
            except AuthError as error:
                self._welcome = None
                message = _SIGN_IN if error.cause == "token_missing" else str(error)
                raise AuthError(message, cause="not_signed_in") from None
        return self._welcome[1]


class Access:
    def __init__(self, settings: Settings, own: Connection) -> None:
        self.settings, self._own = settings, own
        # A browser shares cookies among all the ports of a host, so the name has the port.
        self.cookie = f"{'__Host-' if settings.is_https else ''}schedload-{settings.port}"
        self._signed_in: OrderedDict[str, tuple[Identity, float]] = OrderedDict()
        self._callers: OrderedDict[tuple[Identity, bool], Caller] = OrderedDict()

    def sign_in(self, identity: Identity) -> str:
        """The value for the cookie. The token itself stays here."""
        key = secrets.token_urlsafe(32)
        self._signed_in[key] = identity, monotonic() + SIGNED_IN_SECONDS
        if len(self._signed_in) > _MOST_SIGNED_IN:
            self._signed_in.popitem(last=False)
        return key

    def sign_out(self, request: Request) -> None:
        self._signed_in.pop(request.cookies.get(self.cookie, ""), None)

    def identify(self, request: Request) -> Identity:
        get = request.headers.get
        user = get(USER_HEADER, "").encode("latin-1").decode(errors="replace") or None
        user = user and parse_name(user, USER_HEADER)
        if (authorization := get("authorization")) is not None:
            scheme, _, token = authorization.partition(" ")
            if scheme.lower() == "bearer":
                return Identity(bare_token(token) or None, user)
        identity, until = self._signed_in.get(request.cookies.get(self.cookie, ""), (None, 0))
        may_use_cookie = request.method in ("GET", "HEAD") or PAGE_HEADER in request.headers
        if identity and may_use_cookie and monotonic() < until:
            return identity
        return Identity(None, user)

    def _new_caller(self, identity: Identity, is_guest: bool) -> Caller:
        own, (token, user) = self._own, identity
        if is_guest:
            token, user = own.token, None
        # With a shared token and no name, the caller must not pass for the user who runs rweb.
        user = user or (_NOBODY if token else None)
        connection = Connection(own.addresses, token, own.tls_ca, user)
        api = ChooserApi(connection, _TIMEOUT_SECONDS)
        api.warn = lambda text: warnings.get([]).append(text)
        return Caller(api, identity, is_guest)

    def _close_idle(self) -> None:
        while self._callers:
            key, oldest = next(iter(self._callers.items()))
            if len(self._callers) <= _MOST_IDLE_CLIENTS and (
                oldest.used_at > monotonic() - _IDLE_SECONDS
            ):
                return
            del self._callers[key]
            if not oldest.requests:
                oldest.api.choosers.close()

    @asynccontextmanager
    async def caller(self, identity: Identity, *, is_read_only: bool) -> AsyncIterator[Caller]:
        is_guest = bool(is_read_only and self.settings.public and self._own.token)
        key = identity, is_guest and identity.token is None
        caller = self._callers.pop(key, None) or self._new_caller(*key)
        self._callers[key] = caller
        caller.requests, caller.used_at = caller.requests + 1, monotonic()
        try:
            self._close_idle()
            yield caller
        except AuthError as error:
            if error.cause != "not_signed_in":
                await caller.welcome()  # This raises 401 for a bad token. Otherwise it is 403.
            raise
        finally:
            caller.requests -= 1
            if not caller.requests and self._callers.get(key) is not caller:
                caller.api.choosers.close()


def access_of(request: Request) -> Access:
    access: Access = request.app.state.access
    return access
