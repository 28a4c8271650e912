"""Serving a client: one request at a time, each answered in full before the next."""

from __future__ import annotations

import time

import trio

from schedload._chooser.auth.tokens import Token
from schedload._chooser.ops import holds
from schedload._chooser.ops.each_host import answer_for_each
from schedload._chooser.ops.table import OPERATIONS, Op
from schedload._chooser.service import WELCOME, Service
from schedload._chooser.session import Session
from schedload._core.bookings.booking import numbered
from schedload._core.request import Caller
from schedload._model import keywords
from schedload._model.errors import (
    AuthError,
    Error,
    NotLeaderError,
    ProtocolError,
    UsageError,
    error_frame,
)
from schedload._model.text import parse_name
from schedload._model.units import parse_count
from schedload._system.link import Link
from schedload._wire import MAX_FRAME, Message

_HELLO: dict[str, keywords.Parser] = {
    "user": parse_name,
    "host": keywords.parse_host,
    "pid": parse_count,
}


def _caller(service: Service, hello: Message, token: Token | None) -> Caller:
    given = keywords.read_keywords(hello, _HELLO)
    user = given.get("user", "nobody")
    if token and service.tokens:
        user = service.tokens.user_of(token, user)
    # On a farm with no tokens, everyone is an administrator.
    is_admin = token is None or token.role == "admin"
    return Caller(user, given.get("host", ""), given.get("pid", 0), is_admin)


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


async def serve_client(
    service: Service, link: Link, hello: Message, token: Token | None, scope: trio.CancelScope
) -> None:
    """Answer requests until the client leaves, or raise the Error to close it with."""
    is_for_history = hello.get("history") is True
    if not is_for_history:
        service.check_leading(trio.current_time())
    session = Session(service, link, _caller(service, hello, token), token, scope)
    link.decoder.limit = MAX_FRAME
    service.sessions.add(session)
    try:
        answer: Message | None = {
            **WELCOME,
            "time": time.time(),
            "epoch": service.farm.epoch,
            "store": service.store_id,
            "replicated": service.settings.etcd is not None,
            "user": session.caller.user,
            "admin": session.caller.admin,
            "token": token and ("shared" if token.shared else "personal"),
        }
        while True:
            await link.send(answer or {"op": "ok"})
            frame = await link.receive()
            now = session.quiet_since = service.now()
            try:
                name = frame["op"]
                if (op := OPERATIONS.get(name)) is None:
                    raise UsageError(f"this chooser has no operation {name[:40]}")
                if op.needs_leader or not is_for_history:
                    service.check_leading(now)
                if op.role == "admin" and not session.caller.admin:
                    raise AuthError(f"only an administrator may {op.action}", cause="not_admin")
                given = op.arguments.read(frame, name)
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
