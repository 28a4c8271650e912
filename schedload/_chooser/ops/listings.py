"""The operations that only show the farm. Long answers go out in slices."""

from __future__ import annotations

import heapq
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import trio

from schedload._chooser.ops.pick import with_reasons
from schedload._chooser.reporter import Reporter
from schedload._chooser.service import Service
from schedload._chooser.session import Session, arguments
from schedload._core.holds.hold import Hold
from schedload._core.hosts.state import HostState
from schedload._core.placement.match import host_classes
from schedload._core.policy import Policy
from schedload._core.queue.buckets import Waiter
from schedload._core.reports.listings import Listings, hold_row, waiter_row
from schedload._core.reports.resources import gpu_problems
from schedload._core.request import WHOLE_FARM, Selection
from schedload._core.work import STEP, Stream, T, Work, collect
from schedload._model import keywords
from schedload._model.fields import CLOSURES, DERIVED_FIELDS, without_expired, without_nil
from schedload._model.sentences import times_in
from schedload._model.text import parse_name
from schedload._model.units import format_duration, parse_count, parse_switch
from schedload._version import __version__
from schedload._wire import CLOCK_SLACK_SECONDS

if TYPE_CHECKING:
    from schedload._model.fields import Fields
    from schedload._wire import Message

_LISTING: dict[str, keywords.Parser] = {
    "fields": keywords.parse_field_names,
    "form": keywords.one_of(("flat", "layers", "classes")),
    "since": parse_count,
    "limit": parse_count,
    "troubled": parse_switch,
    "if_known": parse_switch,
    "all": parse_switch,
    "large": parse_switch,
    "reasons": parse_switch,
    "host": keywords.parse_host,
    "app": parse_name,
}
_DONE = {"op": "ok"}


def _layers(service: Service, host: HostState, derived: Fields) -> Fields:
    reporter, now = service.reporters.get(host.key), trio.current_time()
    return {
        "const": host.const,
        "stored": host.stored | (host.overlay or {}),
        "dynamic": host.dynamic,
        "derived": {name: host.fields[name] for name in DERIVED_FIELDS} | derived,
        "holds": [hold_row(hold, now) for hold in service.farm.listings.holds_on(host.key)],
        "processes": reporter.packed_processes if reporter else b"",
    }


def _down_row(service: Service, host: HostState, given: Message) -> Fields:
    """What was last known of a host, as a row of the same form as the others."""
    stored = without_expired(without_nil(host.stored | (host.overlay or {})), time.time())
    derived = {name: host.fields[name] for name in ("down", "down_since")} | {"rating_text": "down"}
    if given.get("form") == "layers":
        return _layers(service, host, {}) | {"stored": stored, "derived": derived}
    fields = host.const | stored
    names = ("hostname", *given.get("fields", fields))
    return {name: fields[name] for name in names if name in fields} | derived | {"slow": False}


def _row_maker(service: Service, given: Message) -> Callable[[HostState], Fields]:
    if given.get("form") == "layers":
        return lambda host: _layers(service, host, {"down": False} if given.get("all") else {})
    if given.get("all"):
        make_row = _row_maker(service, given | {"all": False})
        return lambda host: make_row(host) | {"down": False}
    if given.get("form") == "classes":
        return lambda host: {"hostname": host.name, "classes": host_classes(host)}
    if "fields" not in given:
        return lambda host: host.fields | {"slow": host.slow}
    names = ("hostname", *given["fields"])

    def some_fields(host: HostState) -> Fields:
        fields = host.fields
        row = {name: fields[name] for name in names if name in fields}
        row["slow"] = host.slow
        return row

    return some_fields


async def hosts(session: Session, frame: Message, now: float) -> Message:
    """With `since`, the `version` of an earlier answer, only what has changed since then."""
    service, farm = session.service, session.service.farm
    given = arguments(frame, _LISTING)
    listings = farm.listings
    if given.get("if_known") and not listings.keys_for(given.get("host", "")):
        return _DONE
    selection, version = await session.read_selection(frame), listings.version
    since = given.get("since", -1) if frame.get("epoch") == farm.epoch else -1
    with_down = given.get("all", False)
    changed = listings.changed_since(since, with_down=with_down)
    is_update = changed is not None
    considered = listings.considered(selection) if changed is None else changed
    is_listed, make_row = listings.is_listed(selection), _row_maker(service, given)
    gone: list[str] = []

    def rows() -> Stream[Fields]:
        absent = []
        for host in considered:
            listed = is_listed(host)
            if is_update and not listed:
                gone.append(host.name)
                if not host.present:
                    absent.append(host.key)
            yield make_row(host) if listed else None
        if with_down:
            for one in listings.down(selection, absent if is_update else None):
                yield _down_row(service, one, given) if one else None

    await session.send_rows(rows())
    return {"op": "ok", "epoch": farm.epoch, "version": version, "update": is_update, "gone": gone}


async def slots(session: Session, frame: Message, now: float) -> Message:
    selection = await session.read_selection(frame, for_work=True)
    await session.send_rows(session.service.farm.listings.slot_rows(selection, now))
    return _DONE


def _processes_on(service: Service, host: HostState, *, with_large: bool) -> list[Fields]:
    reporter = service.reporters.get(host.key)
    rows = reporter.processes(with_large=with_large) if reporter else []
    if not host.real:
        rows += service.farm.listings.fixed_load_rows(host)
    about_host = {"hostname": host.name, "address": host.fields.get("address")}
    return [about_host | row for row in rows]


def _process_rows(service: Service, selection: Selection, *, with_large: bool) -> Stream[Fields]:
    for host in service.farm.listings.selected(selection):
        yield from _processes_on(service, host, with_large=with_large) if host else ()
        yield None


def _busiest(rows: Stream[Fields], limit: int) -> Stream[Fields]:
    busiest: list[Fields] = []
    for row in rows:
        busiest += [row] if row else []
        if len(busiest) > 2 * limit + 100:
            busiest = heapq.nlargest(limit, busiest, key=itemgetter("pctcpu"))
        yield None
    yield from heapq.nlargest(limit, busiest, key=itemgetter("pctcpu"))


async def processes(session: Session, frame: Message, now: float) -> Message:
    """`limit` keeps the busiest. `large` adds the idle ones that use most memory."""
    given, selection = arguments(frame, _LISTING), await session.read_selection(frame)
    rows = _process_rows(session.service, selection, with_large=given.get("large", False))
    await session.send_rows(_busiest(rows, given["limit"]) if "limit" in given else rows)
    return _DONE


def _holds_on(listings: Listings, selection: Selection) -> Work[list[Hold]]:
    found: dict[Hold, None] = {}
    for host in listings.selected(selection):
        found |= dict.fromkeys(listings.holds_on(host.key) if host else ())
        yield
    return list(found)


async def holds(session: Session, frame: Message, now: float) -> Message:
    """With `limit`, that many holds and that many waiters."""
    listings, given = session.service.farm.listings, arguments(frame, _LISTING)
    selection, limit = await session.read_selection(frame), given.get("limit")
    if selection == WHOLE_FARM:
        held, waiting = listings.holds(limit), await session.look(listings.waiters(limit))
    else:
        held, waiting = (await session.look(_holds_on(listings, selection)))[:limit], []
    await session.send_rows(hold_row(hold, now) for hold in held)
    more: dict[Waiter, Message] = {}
    if given.get("reasons"):  # `ps` has those of jobs.
        found = await with_reasons(session, waiting, lambda request: not request.job_id)
        more = {waiter: {"reason": reason, "place": place} for waiter, reason, place in found}
    await session.send_rows({**waiter_row(one, now), **more.get(one, {})} for one in waiting)
    return {"op": "ok", "held": listings.hold_count, "waiting": listings.waiter_count}


async def capacity(session: Session, frame: Message, now: float) -> Message:
    service, request = session.service, await session.read_request(frame, now, allow_none=True)
    return {
        "op": "ok",
        "capacity": await session.look(service.farm.listings.capacity(request, now)),
    }


def _first(rows: Stream[T], count: int) -> Stream[T]:
    for row in rows:
        if not count:
            return
        count -= row is not None
        yield row


async def gpus(session: Session, frame: Message, now: float) -> Message:
    """With `limit`, only that many, in no order."""
    farm, limit = session.service.farm, arguments(frame, _LISTING).get("limit")
    rows = farm.resources.gpu_rows(farm.listings.selected(await session.read_selection(frame)), now)
    await session.send_rows(rows if limit is None else _first(rows, limit))
    return _DONE


async def counters(session: Session, frame: Message, now: float) -> Message:
    await session.send_rows(await session.look(session.service.farm.resources.counter_rows(now)))
    return _DONE


async def shares(session: Session, frame: Message, now: float) -> Message:
    farm = session.service.farm
    return {
        "op": "ok",
        "configured": bool(farm.policy.accounts),
        "accounts": await session.look(farm.listings.share_rows(now)),
        "pools": await session.look(farm.listings.pool_rows()),
    }


async def health(session: Session, frame: Message, now: float) -> Message:
    listings, given = session.service.farm.listings, arguments(frame, _LISTING)
    troubled, app = given.get("troubled", False), given.get("app")
    name = listings.names[listings.resolve(given["host"])] if "host" in given else None
    await session.send_rows(
        row if row and name in (None, row["hostname"]) and app in (None, row["app"]) else None
        for row in listings.health_rows(troubled_only=troubled)
    )
    apps = [] if troubled else await session.look(collect(listings.app_rows(), STEP))
    return {"op": "ok", "apps": [row for row in apps if app in (None, row["app"])]}


async def usage(session: Session, frame: Message, now: float) -> Message:
    await session.send_rows(session.service.farm.listings.usage_rows(now))
    return _DONE


def _problems(found: Iterable[tuple[str, str | None]]) -> Message:
    """The keys `problems` and `problem_codes`, from pairs of a code and a text."""
    pairs = [(code, text) for code, text in found if text]
    return {"problems": [text for _, text in pairs], "problem_codes": [code for code, _ in pairs]}


def _host_problems(reporter: Reporter, policy: Policy) -> Iterator[tuple[str, str]]:
    pool = reporter.host.fields.get("pool")
    if pool is not None and policy.pools and pool not in policy.pools:
        yield "unknown_pool", f"unknown pool {pool}"
    yield from (("gpu", text) for text in gpu_problems(reporter.host))
    yield from reporter.faults
    if abs(ahead := reporter.clock_ahead) > CLOCK_SLACK_SECONDS:
        way = "ahead" if ahead > 0 else "behind"
        yield "clock", f"clock is {format_duration(abs(ahead))} {way}"


def _status_row(service: Service, key: str, name: str, now: float) -> Fields:
    farm, reporter = service.farm, service.reporters.get(key)
    row: dict[str, Any] = {"hostname": name, "state": "gone", "version": None}
    row |= _problems(_host_problems(reporter, farm.policy) if reporter else ())
    if reporter:
        host = reporter.host
        row |= {"state": "slow" if host.slow else "up", "version": reporter.software}
        row |= {"age": now - host.joined_at, "silence": now - host.heard_at}
    else:
        left_at = farm.listings.left_at(key)
        row |= {"age": None, "silence": left_at and max(0, time.time() - left_at)}
        row["down_since"] = left_at
    for kind in CLOSURES:
        if booking := farm.calendar.present(kind, key, now):
            row |= {kind: booking.text, f"{kind}_until": booking.until}
    return row


async def status(session: Session, frame: Message, now: float) -> Message:
    service, farm = session.service, session.service.farm
    names = list(farm.listings.names.items())
    await session.send_rows(_status_row(service, key, name, now) for key, name in names)
    room = await service.store.room()
    problems = [
        ("store", service.store.problem),
        ("history", service.history.problem),
        ("usage", service.usage.problem),
        *(("counter", text) for text in farm.resources.problems(now)),
    ]
    chooser = {
        "hostname": socket.gethostname(),
        "version": __version__,
        "age": now - service.started_at,
        "store": "etcd" if service.settings.etcd else "sqlite",
        "hosts": farm.listings.host_count,
        "clients": len(service.sessions),
        "holds": farm.listings.hold_count,
        "waiters": farm.listings.waiter_count,
        **_problems(problems),
        "room": room,
        "refused": service.refusals.rows(now),
    }
    events = [{"time": when, "text": text, **times_in(text)} for when, _, text in service.events]
    return {"op": "ok", "chooser": chooser, "events": events}


async def ping(session: Session, frame: Message, now: float) -> Message:
    return _DONE
