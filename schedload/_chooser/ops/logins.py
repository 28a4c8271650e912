"""Making and listing logins. The client makes each secret, and sends only its hash."""

from __future__ import annotations

import re

from schedload._chooser.auth import logins
from schedload._chooser.session import Session
from schedload._core.credentials import Record
from schedload._model.errors import AuthError, RefusedError, UsageError
from schedload._model.tokens import login_name
from schedload._model.units import DAY
from schedload._wire import Message

_LINK_SECONDS = 600
_BROWSER_SECONDS = 14 * DAY
_RESUME_BYTES = 16


def parse_digest(value: object, what: str) -> str:
    if not isinstance(value, str) or not re.fullmatch("[0-9a-f]{64}", value):
        raise UsageError(f"{what} must be a SHA-256 hash, in hex")
    return value


def parse_resume(value: object, what: str) -> bytes:
    if not isinstance(value, bytes) or len(value) != _RESUME_BYTES:
        raise UsageError(f"{what} must be {_RESUME_BYTES} bytes")
    return value


def _new(session: Session, kind: str, seconds: float, now: float) -> Record:
    """A login that comes from the caller's credentials, and outlasts no login among them."""
    service, identity = session.service, session.identity
    if identity.token is None:
        raise RefusedError("this chooser has no credentials, so nobody needs to log in")
    if identity.proof == "trust":  # It would go on working after trust_stated_names is off.
        raise identity.refusal()
    known, created = service.farm.credentials.logins, service.farm.wall(now)
    parents = [identity.token.sha256]
    if identity.login:
        parents = known[identity.login]["parents"] + [identity.login]
    ends = [known[one]["expires"] for one in parents if known.get(one, {}).get("resume")]
    return {
        "kind": kind,
        "user": identity.caller.user,
        "origin": identity.caller.host,
        "parents": parents,
        "created": created,
        "expires": min([created + min(seconds, service.settings.login_time), *ends]),
    }


async def _add(session: Session, digest: str, login: Record) -> Message:
    service = session.service
    assert service.tokens
    login = logins.add(service.farm, service.tokens, digest, login, service.clock.aged())
    await service.sync()
    session.audit("login", f"was given {login_name(digest)}, a {login['kind']}")
    return {"op": "ok", "name": login_name(digest), "expires": login["expires"]}


async def log_in(session: Session, given: Message, now: float) -> Message:
    if session.identity.login:  # It could otherwise be renewed for ever.
        raise AuthError(
            "one login cannot make another; run `rschedule login HOST`", cause="not_proved"
        )
    login = _new(session, "login", session.service.settings.login_time, now)
    login |= {"resume": given["resume"], "origin": given.get("origin", login["origin"])}
    return await _add(session, given["sha256"], login)


async def make_link(session: Session, given: Message, now: float) -> Message:
    if session.login and session.login["kind"] != "login":
        raise AuthError("a browser's login cannot make a link", cause="not_proved")
    link = _new(session, "link", _LINK_SECONDS, now) | {"admin": session.caller.admin}
    return await _add(session, given["sha256"], link)


async def redeem_link(session: Session, given: Message, now: float) -> Message:
    if not (session.identity.login and (link := session.login) and link["kind"] == "link"):
        raise logins.unknown("link")
    browser = _new(session, "browser", _BROWSER_SECONDS, now)
    browser |= {key: link[key] for key in ("origin", "parents", "admin")}
    session.service.farm.credentials.set_login(session.identity.login, None)
    return await _add(session, given["sha256"], browser)


async def list_logins(session: Session, given: Message, now: float) -> None:
    """Those that are in force, and those that have expired but may still be in use."""
    farm, tokens = session.service.farm, session.service.tokens

    def row(digest: str, login: Record) -> Message | None:
        has_ended = logins.usable_until(login) <= farm.wall(now)
        if has_ended or not tokens or logins.is_revoked(tokens, digest, login):
            return None
        listed = {key: login[key] for key in ("kind", "user", "origin", "created", "expires")}
        return listed | {"name": login_name(digest), "admin": login.get("admin", False)}

    await session.send_rows(row(*one) for one in list(farm.credentials.logins.items()))
