"""`status`: the state of the chooser and of each reporter, with what is wrong with them."""

from __future__ import annotations

import socket
from collections.abc import Iterable, Iterator
from typing import Any

from schedload._chooser.reporter import Reporter
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.clock import by_how_much
from schedload._core.reports.resources import gpu_problems
from schedload._model.fields import CLOSURES, Fields
from schedload._model.sentences import times_in
from schedload._version import __version__
from schedload._wire import CLOCK_SLACK_SECONDS, Message


def _problems(found: Iterable[tuple[str, str | None]]) -> Message:
    """The keys `problems` and `problem_codes`, from pairs of a code and a text."""
    pairs = [(code, text) for code, text in found if text]
    return {"problems": [text for _, text in pairs], "problem_codes": [code for code, _ in pairs]}


def _host_problems(reporter: Reporter, service: Service) -> Iterator[tuple[str, str]]:
    pool, policy = reporter.host.fields.get("pool"), service.farm.policy
    if pool is not None and policy.pools and pool not in policy.pools:
        yield "unknown_pool", f"unknown pool {pool}"
    yield from (("gpu", text) for text in gpu_problems(reporter.host))
    yield from reporter.faults
    if abs(ahead := service.clock.ahead(reporter)) > CLOCK_SLACK_SECONDS:
        yield "clock", f"clock is {by_how_much(ahead)}"


def _status_row(service: Service, key: str, name: str, now: float) -> Fields:
    farm, reporter = service.farm, service.reporters.get(key)
    row: dict[str, Any] = {"hostname": name, "state": "gone", "version": None}
    row |= _problems(_host_problems(reporter, service) if reporter else ())
    if reporter:
        host = reporter.host
        row |= {"state": "slow" if host.slow else "up", "version": reporter.software}
        row |= {"age": now - host.joined_at, "silence": now - host.heard_at}
    else:
        left_at = farm.membership.left_at.get(key)
        row |= {"age": None, "silence": left_at and max(0, farm.wall(now) - left_at)}
        row["down_since"] = left_at
    for kind in CLOSURES:
        if booking := farm.calendar.present(kind, key, now):
            row |= {kind: booking.text, f"{kind}_until": booking.until}
    return row


async def status(session: Session, given: Message, now: float) -> Message:
    service, farm = session.service, session.service.farm
    names = list(farm.table.names.items())
    await session.send_rows(_status_row(service, key, name, now) for key, name in names)
    room = await service.store.room()
    problems = [
        ("standby", farm.role.why_standby and farm.role.description),
        ("store", service.store.problem),
        ("clock", service.clock.problem),
        ("ignored_store", service.ignored_store),
        ("uncompacted", await service.why_uncompacted() if service.why_uncompacted else None),
        ("history", service.history.problem),
        ("usage", service.usage.problem),
        *(("counter", text) for text in farm.resources.problems(now)),
    ]
    chooser = {
        "hostname": socket.gethostname(),
        "version": __version__,
        "age": now - service.started_at,
        "store": "etcd" if service.settings.etcd else "sqlite",
        "role": farm.role.name,
        "hosts": farm.table.present_count,
        "clients": len(service.sessions),
        "holds": len(farm.ledger),
        "waiters": farm.queue.length,
        **_problems(problems),
        "room": room,
        "refused": service.refusals.rows(now),
    }
    events = [{"time": when, "text": text, **times_in(text)} for when, _, text in service.events]
    return {"op": "ok", "chooser": chooser, "events": events}
