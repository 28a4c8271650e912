"""Talking to etcd's JSON gateway."""

from __future__ import annotations

import ssl
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from schedload._chooser.config import EtcdSettings
from schedload._chooser.storage.etcd_errors import (
    AUTH_IS_OFF,
    NO_TOKEN,
    EtcdError,
    answer_of,
    unanswered,
)
from schedload._model.errors import UsageError

Json = dict[str, Any]


class Endpoint(NamedTuple):
    # The URL without its user and password, for messages. If it is not valid, `endpoint N`.
    url: str
    # For a proxy in front of etcd.
    basic_auth: httpx.BasicAuth | None = None
    is_valid: bool = True


def _endpoint(number: int, text: str) -> Endpoint:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        # One of / ? # in a password ends the host early, and the rest would be shown.
        if url.host and (url.port or 0) < 2**16 and "@" not in url.path and not {*"?#"} & {*text}:
            auth = httpx.BasicAuth(url.username, url.password) if url.userinfo else None
            return Endpoint(str(url.copy_with(userinfo=b"")), auth)
    return Endpoint(f"endpoint {number}", is_valid=False)


def encoded(value: str | bytes) -> str:
    return b64encode(value.encode() if isinstance(value, str) else value).decode()


def text_of(pair: Json) -> str:
    """The value in one of etcd's pairs. An empty pair has an empty one."""
    return b64decode(pair.get("value", "")).decode(errors="replace")


def _tls(settings: EtcdSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca)
        if settings.cert:
            context.load_cert_chain(settings.cert, settings.key, password="")
    except OSError as error:
        raise UsageError(f"cannot use etcd's ca, cert or key: {error.strerror}") from None
    return context


def _read_password(filename: str) -> str:
    try:
        password = Path(filename).read_text(encoding="utf-8-sig").strip("\n")
    except OSError as error:
        raise UsageError(f"cannot read etcd's password_file {filename}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"etcd's password_file {filename} is not UTF-8") from None
    if not password.strip():
        raise UsageError(f"etcd's password_file {filename} is empty")
    return password


class Etcd:
    """The caller closes `http`."""

    def __init__(self, settings: EtcdSettings) -> None:
        self.prefix = settings.prefix.rstrip("/") + "/"
        self.lease = settings.lease
        self.endpoints = [_endpoint(*one) for one in enumerate(settings.endpoints, 1)]
        self._user, self._password_file = settings.user, settings.password_file
        if self._password_file:
            _read_password(self._password_file)  # So that a bad one stops the start.
        # None until it has logged in; empty if etcd's authentication is off.
        self._token: str | None = None
        self.http = httpx.AsyncClient(
            verify=_tls(settings), timeout=settings.lease / 4, trust_env=False
        )

    def key(self, name: str) -> str:
        return encoded(self.prefix + name)

    def put(self, name: str, value: str | bytes, **more: str) -> Json:
        """An operation for a transaction."""
        return {"request_put": {"key": self.key(name), "value": encoded(value), **more}}

    def delete(self, name: str) -> Json:
        """An operation for a transaction."""
        return {"request_delete_range": {"key": self.key(name)}}

    def folder(self, name: str) -> Json:
        """The range of the keys that start with this name and a slash."""
        return {"key": self.key(name + "/"), "range_end": self.key(name + "0")}

    async def get(self, name: str) -> Json:
        """The key's pair, which is empty if there is no such key."""
        pair: Json = (await self.call("kv/range", {"key": self.key(name)})).get("kvs", [{}])[0]
        return pair

    async def has_records(self) -> bool:
        first = self.folder("records") | {"limit": 1, "keys_only": True}
        return "kvs" in await self.call("kv/range", first)

    async def call(self, method: str, body: Json) -> Json:
        """Try each endpoint once, starting with the last that worked."""
        errors = []
        for endpoint in list(self.endpoints):
            try:
                return await self.call_at(endpoint, method, body)
            except EtcdError as error:
                if error.kind:  # The other members would say the same.
                    raise
                errors.append(error)
            # Some versions of etcd hang up on a token that has expired.
            self._token = None
            self.endpoints.sort(key=endpoint.__eq__)  # Move it to the end.
        is_lasting = all(error.is_lasting for error in errors)
        raise EtcdError("; ".join(sorted(map(str, errors))), is_lasting=is_lasting)

    async def call_at(self, endpoint: Endpoint, method: str, body: Json) -> Json:
        if self._token is not None or not self._user:
            try:
                return await self._post(endpoint, method, body, self._token)
            except EtcdError as error:
                if error.kind != NO_TOKEN or not self._user:
                    raise
        self._token = token = await self._log_in(endpoint)
        return await self._post(endpoint, method, body, token)

    async def _log_in(self, endpoint: Endpoint) -> str:
        """The file is read each time, so a new password needs no restart."""
        try:
            login = {"name": self._user, "password": _read_password(self._password_file or "")}
            return str((await self._post(endpoint, "auth/authenticate", login)).get("token", ""))
        except UsageError as error:
            raise EtcdError(str(error), "password", is_lasting=True) from None
        except EtcdError as error:
            if error.kind != AUTH_IS_OFF:
                raise
            return ""

    async def _post(
        self, endpoint: Endpoint, method: str, body: Json, token: str | None = None
    ) -> Json:
        headers = {"Authorization": token} if token else {}
        response = await self.request(endpoint, "POST", f"v3/{method}", json=body, headers=headers)
        return answer_of(endpoint.url, response)

    async def request(
        self, endpoint: Endpoint, verb: str, path: str, **more: Any
    ) -> httpx.Response:
        if not endpoint.is_valid:
            raise EtcdError(
                f"{endpoint.url} is not a valid URL; check its port, and percent-encode a password",
                is_lasting=True,
            )
        try:
            url = f"{endpoint.url}/{path}"
            return await self.http.request(verb, url, auth=endpoint.basic_auth, **more)
        except (httpx.HTTPError, ssl.SSLError, UnicodeError) as error:
            raise unanswered(endpoint.url, error) from None
