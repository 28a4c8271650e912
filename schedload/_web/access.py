"""Who a request is from, and a client that calls the chooser as them.

Only the chooser judges a caller. rweb relays their token, the name that they state, and their
account if they are on this machine. Its own token is only for looking, and only with `public`.
"""

from __future__ import annotations

import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

import anyio.to_thread
from starlette.requests import Request

from schedload._client.api import ChooserApi
from schedload._client.awaiting import drive
from schedload._config.settings import Connection
from schedload._model.errors import AuthError
from schedload._model.messages import Welcome
from schedload._model.text import bare_token, parse_name
from schedload._model.units import DAY
from schedload._system.peers import account_name
from schedload._views.poller import warnings
from schedload._web.replies import PAGE_HEADER
from schedload._web.settings import Settings
from schedload._web.visitors import login_command, visitor_uid

USER_HEADER = "Schedload-User"
SIGNED_IN_SECONDS = 14 * DAY
_MOST_SIGNED_IN = 10_000
_MOST_IDLE_CLIENTS = 500
_IDLE_SECONDS = 60
# Long enough for a restart or an election.
_TIMEOUT_SECONDS = 5
# By the cause of the chooser's refusal.
_TOKEN_PROBLEMS = {
    "token_missing": "you are not signed in",
    "token_unknown": "the token is unknown or revoked",
    "login_expired": "your login has expired",
    "login_revoked": "your login has been revoked",
    "login_unknown": "your login is altered, long expired or from another farm",
}
_UNKNOWN_ACCOUNT = (
    "the chooser cannot tell who you are, so you may only look. With no credentials, rweb must run"
    " as the chooser's account or as yours, and you must reach it over loopback, with no proxy"
)


class Identity(NamedTuple):
    token: str | None
    # The name that they state.
    user: str | None
    # Their account, if they are on this machine.
    uid: int | None


@dataclass
class Caller:
    api: ChooserApi
    # It has the same token and none of its rights, so anyone may be shown its answers.
    guest_api: ChooserApi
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
            except AuthError:
                self._welcome = None
                raise
        return self._welcome[1]

    def close(self) -> None:
        self.api.choosers.close()
        self.guest_api.choosers.close()


class Access:
    def __init__(self, settings: Settings, own: Connection) -> None:
        self.settings, self._own = settings, own
        # A browser shares cookies among all the ports of a host, so the name has the port.
        self.cookie = f"{'__Host-' if settings.is_https else ''}schedload-{settings.port}"
        # By the cookie and the account. Another account's server on this host is sent the cookie.
        self._signed_in: OrderedDict[tuple[str, int | None], tuple[Identity, float]] = OrderedDict()
        self._callers: OrderedDict[tuple[Identity, bool], Caller] = OrderedDict()

    def sign_in(self, identity: Identity) -> str:
        """The value for the cookie. The token itself stays here."""
        value = secrets.token_urlsafe(32)
        self._signed_in[value, identity.uid] = identity, monotonic() + SIGNED_IN_SECONDS
        if len(self._signed_in) > _MOST_SIGNED_IN:
            self._signed_in.popitem(last=False)
        return value

    def sign_out(self, request: Request) -> None:
        self._signed_in.pop(self._session_key(request), None)

    def _session_key(self, request: Request) -> tuple[str, int | None]:
        return request.cookies.get(self.cookie, ""), visitor_uid(request, self.settings)

    def identify(self, request: Request) -> Identity:
        get, (cookie, uid) = request.headers.get, self._session_key(request)
        user = get(USER_HEADER, "").encode("latin-1").decode(errors="replace") or None
        user = user and parse_name(user, USER_HEADER)
        if (authorization := get("authorization")) is not None:
            scheme, _, token = authorization.partition(" ")
            if scheme.lower() == "bearer":
                return Identity(bare_token(token) or None, user, uid)
        identity, until = self._signed_in.get((cookie, uid), (None, 0))
        may_use_cookie = request.method in ("GET", "HEAD") or PAGE_HEADER in request.headers
        if identity and may_use_cookie and monotonic() < until:
            return identity
        return Identity(None, user, uid)

    def how_to_prove(self, request: Request, welcome: Welcome) -> str:
        """For a caller who may only look."""
        if not welcome["token"]:
            return _UNKNOWN_ACCOUNT
        return f"the shared token may only look; {self._how_to_sign_in(request)}"

    def _how_to_sign_in(self, request: Request) -> str:
        advice = f"to sign in, run `{login_command(request, self.settings)}` and open its link"
        for_scripts = ", or send a personal token in the header `Authorization: Bearer TOKEN`"
        return advice if PAGE_HEADER in request.headers else advice + for_scripts

    def _new_api(self, identity: Identity, *, is_guest: bool = False) -> ChooserApi:
        own, (token, user, uid) = self._own, identity
        connection = Connection(
            own.addresses,
            token,
            own.tls_ca,
            user,
            is_relay=True,
            visitor_uid=uid,
            is_guest=is_guest,
        )
        api = ChooserApi(connection, _TIMEOUT_SECONDS)
        api.warn = lambda text: warnings.get([]).append(text)
        return api

    async def _new_caller(self, identity: Identity, is_guest: bool) -> Caller:
        if is_guest:
            api = self._new_api(Identity(self._own.token, None, None), is_guest=True)
            return Caller(api, api, identity, is_guest)
        stated = identity
        if not (identity.token or identity.user or identity.uid is None):
            # An administrator has the name that they state, and by default their account's.
            stated = stated._replace(
                user=await anyio.to_thread.run_sync(account_name, identity.uid)
            )
        return Caller(
            self._new_api(stated), self._new_api(stated, is_guest=True), identity, is_guest
        )

    def _close_idle(self) -> None:
        while self._callers:
            key, oldest = next(iter(self._callers.items()))
            if len(self._callers) <= _MOST_IDLE_CLIENTS and (
                oldest.used_at > monotonic() - _IDLE_SECONDS
            ):
                return
            del self._callers[key]
            if not oldest.requests:
                oldest.close()

    async def _explained(self, error: AuthError, caller: Caller, request: Request) -> AuthError:
        """The chooser's advice is for a terminal. A bad token is 401, and all else is 403."""
        try:
            welcome = await caller.welcome()
        except AuthError as refusal:
            problem = _TOKEN_PROBLEMS.get(refusal.cause)
            message = f"{problem}; {self._how_to_sign_in(request)}" if problem else str(refusal)
            return AuthError(message, cause="not_signed_in")
        if error.cause == "not_proved":
            return AuthError(self.how_to_prove(request, welcome), cause=error.cause)
        return error

    @asynccontextmanager
    async def caller(
        self, request: Request, identity: Identity, *, is_read_only: bool
    ) -> AsyncIterator[Caller]:
        is_guest = bool(is_read_only and self.settings.public and self._own.token)
        key = identity, is_guest and identity.token is None
        # Another request may add the same caller during the wait. A new one has nothing open.
        caller = self._callers.get(key) or self._callers.setdefault(
            key, await self._new_caller(*key)
        )
        self._callers.move_to_end(key)
        caller.requests, caller.used_at = caller.requests + 1, monotonic()
        try:
            self._close_idle()
            yield caller
        except AuthError as error:
            raise await self._explained(error, caller, request) from None
        finally:
            caller.requests -= 1
            if not caller.requests and self._callers.get(key) is not caller:
                caller.close()


def access_of(request: Request) -> Access:
    access: Access = request.app.state.access
    return access
