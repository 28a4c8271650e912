"""Who a client is: by its token, by a ticket or a login that goes with that, or by the kernel."""

from __future__ import annotations

import os
from typing import Literal, NamedTuple

import trio
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from schedload._chooser.auth import logins
from schedload._chooser.auth.bindings import NO_HOST
from schedload._chooser.auth.tokens import Token, Tokens
from schedload._chooser.service import Service
from schedload._core.credentials import Record
from schedload._core.request import Caller
from schedload._model import keywords
from schedload._model.errors import AuthError, ProtocolError
from schedload._model.text import MAX_NAME, parse_name
from schedload._model.units import parse_count, parse_switch
from schedload._system import peers
from schedload._system.link import Link
from schedload._system.tickets import signed_text
from schedload._system.tls import ServerContext
from schedload._wire import Message

_HELLO: dict[str, keywords.Parser] = {
    "user": parse_name,
    "host": keywords.parse_host,
    "pid": parse_count,
    "machine": parse_name,
    "relay": parse_switch,
    "visitor_uid": parse_count,
    "guest": parse_switch,
}
_MOST_SOCKETS = 4
_LOG_IN = "run `rschedule login HOST`, where HOST is one of the farm's machines"

Proof = Literal["token", "ticket", "login", "kernel", "trust"]


class Identity(NamedTuple):
    # If nothing proves the name, its user is `NAME?`, who owns nothing of NAME's.
    caller: Caller
    # The name without that mark.
    name: str
    proof: Proof | None
    token: Token | None = None
    # The hash of the login that it connected with.
    login: str | None = None
    # It is rweb, calling for a visitor.
    is_relay: bool = False
    # Its machine has a reporter, which did not answer.
    is_reporter_away: bool = False

    def refusal(self) -> AuthError:
        """For a request that needs proof."""
        if self.is_reporter_away:
            return AuthError(
                "this machine's reporter must vouch for you, and it does not answer;"
                f" have slreportd started here, or {_LOG_IN}",
                cause="reporter_away",
            )
        if self.token is None:
            message = "the chooser cannot tell which account on its machine this is"
            return AuthError(f"{message}, so you may only look", cause="not_proved")
        return AuthError(
            "the shared token does not prove who you are, so it may only look and make a plain"
            f" pick; {_LOG_IN}",
            cause="not_proved",
        )


def _identity(given: Message, name: str, proof: Proof | None, *, admin: bool = False) -> Identity:
    if given.get("guest"):
        name, proof, admin = "nobody", None, False
    user = name if proof else name[: MAX_NAME - 1] + "?"
    caller = Caller(user, given.get("host", ""), given.get("pid", 0), admin)
    return Identity(caller, name, proof, is_relay=given.get("relay", False))


async def by_kernel(service: Service, hello: Message, uid: int | None) -> Identity:
    """For a chooser with no credentials. `uid` is the caller's, if the kernel knows it."""
    given = keywords.read_keywords(hello, _HELLO)
    stated, visitor = given.get("user", "nobody"), given.get("visitor_uid")
    if given.get("relay"):  # An account is believed about a visitor that it could act as anyway.
        uid = visitor if peers.is_own_or_root(uid) or uid == visitor else None
    if service.settings.insecure or peers.is_own_or_root(uid):
        return _identity(given, stated, "kernel", admin=True)
    if uid is None:
        return _identity(given, stated, None)
    account = await trio.to_thread.run_sync(peers.account_name, uid, abandon_on_cancel=True)
    return _identity(given, account, "kernel")


def _vouchers(service: Service, tokens: Tokens, machine: str | None) -> dict[str, Record]:
    """By name, those that may vouch on a machine: the connected ones, and then the latest."""
    records = service.farm.credentials.reporters
    names = reversed(service.farm.credentials.on_machine.get(machine or "", {}))
    valid = [name for name in names if tokens.find(records[name]["token"])]
    valid.sort(key=lambda name: name not in service.reporters and not name.startswith(NO_HOST))
    return {name: records[name]["voucher"] for name in valid[:_MOST_SOCKETS]}


def _is_frozen(service: Service, name: str) -> bool:
    """Its socket is open, so each command would wait for it."""
    return name in service.reporters and service.reporters[name].host.slow


def _own_certificate(link: Link) -> bytes:
    context = link.stream.context if isinstance(link.stream, trio.SSLStream) else None
    return context.certificate if isinstance(context, ServerContext) else b""


async def _vouched_name(link: Link, vouchers: list[Record], seconds: float) -> str | None:
    """Challenge the client. None if it has reached no reporter."""
    challenge, keys = os.urandom(32), {one["socket"]: one["key"] for one in vouchers}
    sockets = [(one["socket"], one["uid"]) for one in vouchers]
    with trio.move_on_after(seconds) as waiting:
        await link.send({"op": "challenge", "challenge": challenge, "sockets": sockets})
        ticket = await link.receive()
    if waiting.cancelled_caught or ticket["op"] != "ticket":
        raise ProtocolError(f"a ticket must answer the challenge, within {seconds:g} s")
    if "signature" not in ticket:
        return None
    try:
        text = signed_text(ticket["user"], challenge, _own_certificate(link))
        Ed25519PublicKey.from_public_bytes(keys[ticket["socket"]]).verify(ticket["signature"], text)
    except (InvalidSignature, KeyError, TypeError, ValueError):
        raise AuthError(
            "the ticket from this machine's reporter is old, altered or from another farm;"
            f" check that client.yaml and reporter.yaml are this farm's, or {_LOG_IN}",
            cause="ticket_refused",
        ) from None
    return parse_name(ticket["user"], "your account's name")


async def _by_shared_token(
    service: Service, tokens: Tokens, link: Link, given: Message
) -> Identity:
    vouchers, stated = _vouchers(service, tokens, given.get("machine")), given.get("user", "nobody")
    awake = [one for name, one in vouchers.items() if not _is_frozen(service, name)]
    seconds = service.settings.handshake_timeout
    vouched = await _vouched_name(link, awake, seconds) if awake else None
    if service.settings.trust_stated_names and vouched != stated:
        return _identity(given, stated, "trust")
    if vouched:
        return _identity(given, vouched, "ticket")
    return _identity(given, stated, None)._replace(is_reporter_away=bool(vouchers))


async def by_token(service: Service, tokens: Tokens, link: Link, hello: Message) -> Identity:
    """Raise an AuthError unless the hello has a token or a login that is good for a client."""
    given, secret = keywords.read_keywords(hello, _HELLO), hello.pop("token", None)
    digest, login = logins.find(service.farm, secret)
    if login:
        token = logins.token_behind(tokens, digest, login)
        logins.check_unexpired(service.farm, login, hello.get("resume"), service.now())
        admin = token.role == "admin" and login.get("admin", False)
        identity = _identity(given, login["user"], "login", admin=admin)
        return identity._replace(token=token, login=digest)
    token = tokens.check(secret, "client")
    if token.shared:
        identity = await _by_shared_token(service, tokens, link, given)
        if identity.proof or ("user" in given and not given.get("guest")):
            token = tokens.used_by(token, identity.name)
    else:
        identity = _identity(given, token.name, "token", admin=token.role == "admin")
    return identity._replace(token=token)
