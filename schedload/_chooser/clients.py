"""Serving a client: one request at a time, each answered in full before the next."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import trio

from schedload._chooser.auth.tokens import Token
from schedload._chooser.ops import (
    calendar,
    holds,
    hosts,
    jobs,
    listings,
    pick,
    release,
    reserve,
    rounds,
    usage,
)
from schedload._chooser.ops.each_host import Operation, on_each_host
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.request import Caller
from schedload._model import keywords
from schedload._model.errors import Error, NotLeaderError, ProtocolError, UsageError, error_frame
from schedload._model.text import parse_name
from schedload._model.units import parse_count
from schedload._system.link import Link
from schedload._version import __version__
from schedload._wire import MAX_FRAME, PROTOCOL_VERSION, REVISION

if TYPE_CHECKING:
    from schedload._wire import Message

OPERATIONS: dict[str, Operation] = {
    "pick": pick.pick,
    "explain": pick.explain_request,
    "hold_release": holds.hold_release,
    "force_release": holds.force_release,
    "hold_renew": holds.hold_renew,
    "attach": holds.attach,
    "job_results": holds.job_results,
    "beat": holds.beat,
    "away": holds.away,
    "start_job": jobs.start_job,
    "end_job": jobs.end_job,
    "start_failed": jobs.start_failed,
    "batch_round": rounds.batch_round,
    "end_submission": jobs.end_submission,
    "ps": jobs.ps,
    "find_job": jobs.find_job,
    "cancel": jobs.cancel,
    "history": jobs.history,
    "reserve": on_each_host(reserve.reserve),
    "release": on_each_host(release.release),
    "drain": on_each_host(reserve.drain),
    "undrain": on_each_host(release.undrain),
    "reserve_best": reserve.reserve_best,
    "cancel_booking": release.cancel_booking,
    "reservations": calendar.reservations,
    "set_stored": on_each_host(hosts.set_fields),
    "set_const": on_each_host(hosts.set_fields),
    "fixed_load": on_each_host(hosts.annotate),
    "cmnd_comment": on_each_host(hosts.annotate),
    "health_reset": on_each_host(hosts.health_reset),
    "forget": on_each_host(hosts.forget, exactly=True),
    "hosts": listings.hosts,
    "slots": listings.slots,
    "processes": listings.processes,
    "holds": listings.holds,
    "capacity": listings.capacity,
    "gpus": listings.gpus,
    "counters": listings.counters,
    "shares": listings.shares,
    "health": listings.health,
    "usage": listings.usage,
    "usage_samples": usage.usage_samples,
    "status": listings.status,
    "ping": listings.ping,
}

# Each chooser has a history of its own, so one that is not the leader answers these too.
_OF_THE_HISTORY = ("history", "find_job", "usage_samples")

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
    # With no credentials there is nobody to tell an administrator from.
    is_admin = token is None or token.role == "admin"
    return Caller(user, given.get("host", ""), given.get("pid", 0), is_admin)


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
        answer: Message = {
            "op": "welcome",
            "version": PROTOCOL_VERSION,
            "revision": REVISION,
            "software": __version__,
            "time": time.time(),
            "epoch": service.farm.epoch,
            "store": service.store_id,
            "replicated": service.settings.etcd is not None,
            "keywords": keywords.ADDED,
            "operations": list(keywords.ADDED_OPERATIONS),
            "user": session.caller.user,
            "admin": session.caller.admin,
            "token": token and ("shared" if token.shared else "personal"),
        }
        while True:
            await link.send(answer)
            frame = await link.receive()
            now = session.quiet_since = service.now()
            if not (is_for_history and frame["op"] in _OF_THE_HISTORY):
                service.check_leading(now)
            try:
                operation = OPERATIONS.get(frame["op"])
                if operation is None:
                    raise UsageError(f"this chooser has no operation {frame['op'][:40]}")
                answer = await operation(session, frame, now)
            except (ProtocolError, NotLeaderError):
                raise
            except Error as error:
                service.flush()
                answer = error_frame(error)
    finally:
        service.sessions.discard(session)
        holds.heartbeat_closed(session)
