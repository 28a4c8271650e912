"""Serving a client: one request at a time, each answered in full before the next."""

from __future__ import annotations

import trio

from schedload._chooser.auth import logins
from schedload._chooser.auth.identity import Identity
from schedload._chooser.ops import holds
from schedload._chooser.ops.each_host import answer_for_each
from schedload._chooser.ops.table import OPERATIONS, Op
from schedload._chooser.privacy import shown
from schedload._chooser.service import WELCOME, Service
from schedload._chooser.session import Session
from schedload._core.bookings.booking import numbered
from schedload._model.errors import (
    AuthError,
    Error,
    NotLeaderError,
    ProtocolError,
    UsageError,
    error_frame,
)
from schedload._system.link import Link
from schedload._wire import MAX_FRAME, Message


async def _on_each_host(name: str, op: Op, session: Session, given: Message) -> Message | None:
    """With `hosts`, every name is checked before any host is changed, and each gets a row."""
    service, listings = session.service, session.service.farm.listings

    async def run(host: str, **own: object) -> Message | None:
        key = service.farm.table.resolve(host, exactly=op.exact_names)
        return await op.handler(session, given | own | {"host": key}, service.now())

    if "hosts" not in given:
        if "host" not in given:
            raise UsageError(f"{name} needs host")
        return await run(given["host"])
    keys = await session.run_read_only(listings.resolve_all(given["hosts"], exactly=op.exact_names))
    await answer_for_each(
        session,
        keys,
        lambda index: run(keys[index], id=numbered(given.get("id"), index, len(keys))),
    )
    return None


def _welcome(session: Session) -> Message:
    service, identity, token = session.service, session.identity, session.token
    welcome = {
        **WELCOME,
        "time": service.clock.wall(),
        "epoch": service.farm.epoch,
        "store": service.store_id,
        "replicated": service.settings.etcd is not None,
        "standby": bool(service.farm.role.why_standby),
        "user": identity.name,
        "admin": identity.caller.admin,
        "token": token and ("shared" if token.shared and not token.logins else "personal"),
        "proved": bool(identity.proof),
    }
    if identity.proof == "ticket":
        welcome["vouched"] = True
    if identity.is_reporter_away:
        welcome["reporter_away"] = True
    if token and service.settings.trust_stated_names:
        welcome["trusts_names"] = True
    if login := session.login:
        welcome["expires"] = login["expires"]
        if "resume" in login and not identity.is_relay:
            welcome["resume"] = login["resume"]
    return welcome


def _check_still_proved(session: Session, name: str, now: float) -> None:
    """A login or the site's trust may end while a connection lasts. Running work goes on."""
    farm, identity, login = session.service.farm, session.identity, session.login
    if not identity.login:
        if not session.service.settings.trust_stated_names:
            session.heartbeat_of = None  # Its owner is not dead.
            raise ProtocolError("stated names are no longer trusted; connect again")
    elif login is None:
        raise logins.unknown("link" if name == "redeem_link" else "browser")
    elif "resume" in login and not identity.is_relay:
        logins.note_use(farm, identity.login, login, now)
    elif farm.wall(now) >= login["expires"]:
        raise logins.expired(login)
    elif login["kind"] == "link" and name != "redeem_link":
        raise AuthError("a link only signs a browser in; open it there", cause="login_unknown")


async def _is_open(op: Op, session: Session, given: Message, now: float) -> bool:
    return op.role == "anyone" or bool(op.open_if and await op.open_if(session, given, now))


async def serve_client(
    service: Service, link: Link, hello: Message, identity: Identity, scope: trio.CancelScope
) -> None:
    """Answer requests until the client leaves, or raise the Error to close it with."""
    is_for_history = hello.get("history") is True
    may_lapse = identity.login or identity.proof == "trust"
    session = Session(service, link, identity, scope)
    link.decoder.limit = MAX_FRAME
    service.sessions.add(session)
    try:
        # Its token may have been revoked while it was being challenged.
        if service.tokens and not service.tokens.is_valid(identity.token):
            return
        answer: Message | None = _welcome(session)
        while True:
            await link.send(shown(answer or {"op": "ok"}, session.sees_commands_of))
            frame = await link.receive()
            now = session.quiet_since = service.now()
            try:
                name = frame["op"]
                if (op := OPERATIONS.get(name)) is None:
                    raise UsageError(f"this chooser has no operation {name[:40]}")
                if op.needs_leader or not is_for_history:
                    service.check_leading(now)
                if may_lapse:
                    _check_still_proved(session, name, now)
                if op.role == "admin" and not session.caller.admin:
                    raise AuthError(f"only an administrator may {op.action}", cause="not_admin")
                given = op.arguments.read(frame, name)
                if not (identity.proof or await _is_open(op, session, given, now)):
                    raise identity.refusal()
                if op.each_host:
                    answer = await _on_each_host(name, op, session, given)
                else:
                    answer = await op.handler(session, given, now)
            except (ProtocolError, NotLeaderError):
                raise
            except Error as error:
                service.flush()
                answer = error_frame(error)
    finally:
        service.sessions.discard(session)
        holds.heartbeat_closed(session)
