"""Binding a host's name to its reporter's own secret, and learning where that reporter vouches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import trio

from schedload._chooser.auth.tokens import Token
from schedload._chooser.service import Service
from schedload._chooser.storage.etcd_errors import EtcdError
from schedload._core.credentials import Record
from schedload._core.store_format import read_store
from schedload._model import keywords
from schedload._model.errors import AuthError, UsageError
from schedload._model.text import parse_name
from schedload._model.tokens import digest_of
from schedload._model.units import parse_count
from schedload._wire import Message

# The record of a login machine's reporter has a name that starts with this, as no host's does.
NO_HOST = "@"
_KEY_BYTES = 32
_READ_SECONDS = 2


def _public_key(value: object, what: str) -> bytes:
    if not isinstance(value, bytes) or len(value) != _KEY_BYTES:
        raise UsageError(f"{what} must be the {_KEY_BYTES} bytes of an Ed25519 public key")
    return value


_VOUCHER: dict[str, keywords.Parser] = {
    "machine": parse_name,
    "socket": parse_name,
    "uid": parse_count,
    "key": _public_key,
}


def read_record(hello: Message, token: Token | None) -> Record | None:
    """What to keep of a reporter. None if it has no secret."""
    if (secret := hello.pop("secret", None)) is None:
        return None
    if not isinstance(secret, str):
        raise UsageError("secret must be text")
    record: Record = {"sha256": digest_of(secret), "token": token and token.sha256}
    if token and "voucher" in hello:
        record["voucher"] = keywords.read_map(hello["voucher"], "voucher", _VOUCHER, *_VOUCHER)
    return record


class Claim(NamedTuple):
    """A connected reporter's claim to a name."""

    name: str
    record: Record | None
    # Its token was made for this one host, which is as good as the secret.
    is_proved: bool
    drop: Callable[[], None]


class Bindings:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._claims: dict[str, Claim] = {}
        self._reading = trio.Lock()
        self._read_at = -math.inf
        service.on_taking_charge.append(self._bind_all)

    async def read_leaders(self, max_age: float) -> None:
        """A chooser that does not lead has no store, so it reads the credentials from etcd."""
        service = self._service
        if service.read_shared is None or service.is_leading(service.now()):
            return
        async with self._reading:
            if service.now() - self._read_at < max_age:
                return
            try:
                with trio.fail_after(_READ_SECONDS):
                    saved = await service.read_shared("reporter")
                    saved |= await service.read_shared("login")
            except (EtcdError, trio.TooSlowError):  # The log has the cause already.
                return
            finally:
                self._read_at = service.now()
            if not service.is_leading(service.now()):
                service.farm.credentials.restore(read_store(saved, lambda _: None))

    def allows(self, claim: Claim) -> bool:
        service = self._service
        bound = service.farm.credentials.reporters.get(claim.name)
        if bound is None or claim.is_proved or (service.settings.insecure and not service.tokens):
            return True
        return bool(claim.record and claim.record["sha256"] == bound["sha256"])

    def bind(self, claim: Claim) -> None:
        """For a claim that `allows` has passed. Call `release` when its reporter leaves."""
        self._claims[claim.name] = claim
        if claim.record and self._service.is_leading(self._service.now()):
            self._service.farm.credentials.set_reporter(claim.name, claim.record)

    def release(self, claim: Claim) -> None:
        if self._claims.get(claim.name) is claim:
            del self._claims[claim.name]

    def _bind_all(self) -> None:
        """Judge the reporters that joined before this chooser led."""
        for claim in self._claims.values():
            if self.allows(claim):
                self.bind(claim)
            else:
                claim.drop()


def bound_error(hostname: str) -> AuthError:
    return AuthError(
        f"the name {hostname} is bound to another reporter's secret; if the host was reinstalled,"
        f" an administrator runs `rschedule forget --host {hostname}`",
        cause="name_bound",
        host=hostname,
    )
