"""The operations that only show the farm. Long answers go out in slices."""

from __future__ import annotations

import heapq
import socket
import time
from collections.abc import Callable, Iterator
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import trio

from schedload._chooser.service import Service
from schedload._chooser.session import Session, arguments
from schedload._core.hosts.state import HostState
from schedload._core.placement.feasibility import check_counters
from schedload._core.placement.match import host_classes
from schedload._core.reports import listings
from schedload._core.reports.listings import Row
from schedload._core.request import Query, build_part
from schedload._model import keywords
from schedload._model.errors import UsageError
from schedload._model.fields import DERIVED_FIELDS
from schedload._model.text import parse_name
from schedload._model.units import parse_count, parse_switch
from schedload._version import __version__

if TYPE_CHECKING:
    from schedload._wire import Message

_LISTING: dict[str, keywords.Parser] = {
    "fields": keywords.parse_field_names,
    "form": keywords.one_of(("flat", "layers", "classes")),
    "since": parse_count,
    "limit": parse_count,
    "troubled": parse_switch,
    "if_known": parse_switch,
    "host": keywords.parse_host,
    "app": parse_name,
}
_DONE = {"op": "ok"}
_HOSTS_A_SLICE = 20


def _query(session: Session, frame: Message, *, for_work: bool = False) -> Query:
    """A listing shows reserved hosts and licences too; a count of free slots does not."""
    farm = session.service.farm
    given = keywords.read_keywords(frame, keywords.SELECTION)
    if "host" in given:
        given["host"] = farm.table.resolve(given["host"])
    query = build_part({"allow_reserved": not for_work} | given, farm.policy, allow_none=True).query
    return Query(query.selection._replace(named=query.selection.named or not for_work), query.needs)


def _layers(service: Service, host: HostState) -> Row:
    reporter, now = service.reporters.get(host.key), trio.current_time()
    return {
        "const": host.const,
        "stored": host.stored | (host.overlay or {}),
        "dynamic": host.dynamic,
        "derived": {name: host.fields[name] for name in DERIVED_FIELDS},
        "holds": [listings.hold_row(hold, now) for hold in listings.holds_on([host])],
        "processes": reporter.packed_processes if reporter else b"",
    }


def _row_maker(service: Service, given: Message) -> Callable[[HostState], Row]:
    if given.get("form") == "layers":
        return lambda host: _layers(service, host)
    if given.get("form") == "classes":
        return lambda host: {"hostname": host.name, "classes": host_classes(host)}
    if "fields" not in given:
        return lambda host: host.fields | {"slow": host.slow}
    names = ("hostname", *given["fields"])

    def some_fields(host: HostState) -> Row:
        fields = host.fields
        row = {name: fields[name] for name in names if name in fields}
        row["slow"] = host.slow
        return row

    return some_fields


async def hosts(session: Session, frame: Message, now: float) -> Message:
    """With `since`, the `version` of an earlier answer, only what has changed since then."""
    service, farm = session.service, session.service.farm
    given = arguments(frame, _LISTING)
    if given.get("if_known") and not farm.table.keys_for(given.get("host", "")):
        return _DONE
    selection = _query(session, frame).selection
    table, version, since = farm.table, farm.table.version, given.get("since", -1)
    is_update = frame.get("epoch") == farm.epoch and table.oldest_version <= since <= version
    considered = table.changed_since(since) if is_update else listings.considered(farm, selection)
    is_listed, make_row = listings.is_listed(farm, selection), _row_maker(service, given)
    gone: list[str] = []

    def rows() -> Iterator[Row | None]:
        for host in considered:
            listed = is_listed(host)
            if is_update and not listed:
                gone.append(host.name)
            yield make_row(host) if listed else None

    await session.send_rows(rows())
    return {"op": "ok", "epoch": farm.epoch, "version": version, "update": is_update, "gone": gone}


async def slots(session: Session, frame: Message, now: float) -> Message:
    """Each matching host's CPUs and free slots."""
    farm = session.service.farm
    query = _query(session, frame, for_work=True)
    compiled = farm.views.compiled(query)
    await session.send_rows(
        {
            "hostname": host.name,
            "address": host.fields.get("address"),
            "fake": not host.real,
            "cpus": host.cpus,
            "slots": int(compiled.slots_on(host)) if compiled.entry(host) else 0,
        }
        if compiled.matches(host)
        else None
        for host in listings.considered(farm, query.selection)
    )
    return _DONE


def _processes_on(service: Service, host: HostState) -> list[Row]:
    reporter = service.reporters.get(host.key)
    rows = reporter.processes() if reporter else []
    if not host.real:
        rows += listings.fixed_load_rows(host)
    about_host = {"hostname": host.name, "address": host.fields.get("address")}
    return [about_host | row for row in rows]


async def processes(session: Session, frame: Message, now: float) -> Message:
    """With `limit`, only that many of the busiest."""
    service, limit = session.service, arguments(frame, _LISTING).get("limit")
    chosen = listings.selected(service.farm, _query(session, frame).selection)
    busiest: list[Row] = []
    while some := list(islice(chosen, _HOSTS_A_SLICE)):
        rows = [row for host in some for row in _processes_on(service, host)]
        if limit is None:
            await session.send_rows(rows)
        elif len(busiest := busiest + rows) > 2 * limit:
            busiest = heapq.nlargest(limit, busiest, key=itemgetter("pctcpu"))
        await trio.lowlevel.checkpoint()
    await session.send_rows(heapq.nlargest(limit or 0, busiest, key=itemgetter("pctcpu")))
    return _DONE


async def holds(session: Session, frame: Message, now: float) -> Message:
    """With `limit`, that many holds and that many waiters."""
    farm, selection = session.service.farm, _query(session, frame).selection
    limit = arguments(frame, _LISTING).get("limit")
    if selection == _query(session, {}).selection:
        held, waiting = list(islice(farm.ledger, limit)), farm.queue.in_order(limit)
    else:
        held, waiting = listings.holds_on(listings.selected(farm, selection))[:limit], []
    await session.send_rows(listings.hold_row(hold, now) for hold in held)
    await session.send_rows(listings.waiter_row(waiter, now) for waiter in waiting)
    return {"op": "ok", "held": len(farm.ledger), "waiting": farm.queue.length}


async def capacity(session: Session, frame: Message, now: float) -> Message:
    farm, request = session.service.farm, session.read_request(frame, now, allow_none=True)
    if len(request.parts) != 1:
        raise UsageError("capacity is for one kind of slot")
    if farm.table.present_count:
        check_counters(farm, request)
    return {"op": "ok", "capacity": listings.capacity(farm, request, now)}


async def shares(session: Session, frame: Message, now: float) -> Message:
    farm = session.service.farm
    return {
        "op": "ok",
        "configured": bool(farm.policy.accounts),
        "accounts": listings.share_rows(farm),
        "pools": listings.pool_rows(farm),
    }


async def health(session: Session, frame: Message, now: float) -> Message:
    farm, given = session.service.farm, arguments(frame, _LISTING)
    troubled, app = given.get("troubled", False), given.get("app")
    name = farm.table.names[farm.table.resolve(given["host"])] if "host" in given else None
    await session.send_rows(
        row if name in (None, row["hostname"]) and app in (None, row["app"]) else None
        for row in listings.health_rows(farm, troubled_only=troubled)
    )
    apps = [] if troubled else listings.app_rows(farm)
    return {"op": "ok", "apps": [row for row in apps if app in (None, row["app"])]}


async def usage(session: Session, frame: Message, now: float) -> Message:
    await session.send_rows(session.service.farm.usage.listing(now))
    return _DONE


def _status_row(service: Service, key: str, name: str, now: float) -> Row:
    farm, reporter = service.farm, service.reporters.get(key)
    row: dict[str, Any] = {"hostname": name, "state": "gone", "version": None, "problems": []}
    drained = farm.membership.drains.get(key, {}).get("drained")
    if reporter:
        host = reporter.host
        drained = host.fields.get("drained")
        row |= {"state": "slow" if host.slow else "up", "version": reporter.software}
        row |= {"age": now - host.joined_at, "silence": now - host.heard_at}
        pool = host.fields.get("pool")
        if pool is not None and farm.policy.pools and pool not in farm.policy.pools:
            row["problems"].append(f"unknown pool {pool}")
    else:
        left_at = farm.membership.left_at.get(key)
        row |= {"age": None, "silence": left_at and max(0, time.time() - left_at)}
    if drained:
        row["problems"].append(f"drained: {drained}")
    return row


async def status(session: Session, frame: Message, now: float) -> Message:
    service, farm = session.service, session.service.farm
    names = list(farm.table.names.items())
    await session.send_rows(_status_row(service, key, name, now) for key, name in names)
    chooser = {
        "hostname": socket.gethostname(),
        "version": __version__,
        "age": now - service.started_at,
        "store": "etcd" if service.settings.etcd else "sqlite",
        "hosts": farm.table.present_count,
        "clients": len(service.sessions),
        "holds": len(farm.ledger),
        "waiters": farm.queue.length,
    }
    events = [{"time": when, "text": text} for when, text in service.events]
    return {"op": "ok", "chooser": chooser, "events": events}


async def ping(session: Session, frame: Message, now: float) -> Message:
    return _DONE
