"""The operations that only show the farm. Long answers go out in slices."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from itertools import islice
from operator import itemgetter
from typing import Any

import trio

from schedload._chooser.ops.pick import with_reasons
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._core.bookings.rows import booking_rows
from schedload._core.farm import Farm
from schedload._core.features.track_records.rows import app_rows, health_rows
from schedload._core.holds.hold import Hold
from schedload._core.hosts.state import HostState
from schedload._core.placement.capacity import capacities
from schedload._core.placement.match import host_classes
from schedload._core.queue.buckets import Waiter
from schedload._core.reports.listings import hold_row, waiting_row
from schedload._core.request import WHOLE_FARM, Selection
from schedload._core.work import STEP, Stream, T, Work, collect
from schedload._model.fields import DERIVED_FIELDS, Fields, without_expired, without_nil
from schedload._model.messages import MEM_ROOM
from schedload._wire import Message

_SETTLING_SECONDS = 2


def _layers(service: Service, host: HostState, derived: Fields) -> Fields:
    reporter, now = service.reporters.get(host.key), trio.current_time()
    return {
        "const": host.const,
        "stored": host.stored | (host.overlay or {}),
        "dynamic": host.dynamic,
        "derived": {name: host.fields[name] for name in DERIVED_FIELDS} | derived,
        "holds": [hold_row(hold, now) for hold in service.farm.ledger.on_host(host.key)],
        "processes": reporter.packed_processes if reporter else b"",
    }


def _down_row(service: Service, host: HostState, given: Message) -> Fields:
    """What was last known of a host, as a row of the same form as the others."""
    wall = service.farm.wall(service.now())
    stored = without_expired(without_nil(host.stored | (host.overlay or {})), wall)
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
    if given.get("room"):
        make_fields = _row_maker(service, given | {"room": False})
        return lambda host: make_fields(host) | {MEM_ROOM: host.free_mem}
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


async def hosts(session: Session, given: Message, now: float) -> Message:
    """With `since`, the `version` of an earlier answer, only what has changed since then."""
    service, farm = session.service, session.service.farm
    listings = farm.listings
    if given.get("if_known") and not farm.table.keys_for(given.get("host", "")):
        return {"op": "ok"}
    selection, version = await session.read_selection(given), farm.table.version
    since = given.get("since", -1) if given.get("epoch") == farm.epoch else -1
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

    await session.send_rows(rows(), are_fields=given.get("form") != "layers")
    return {"op": "ok", "epoch": farm.epoch, "version": version, "update": is_update, "gone": gone}


async def slots(session: Session, given: Message, now: float) -> None:
    selection = await session.read_selection(given, for_work=True)
    await session.send_rows(session.service.farm.listings.slot_rows(selection, now))


def _processes_on(service: Service, host: HostState, *, with_large: bool) -> list[Fields]:
    rows = service.processes_on(host.key, with_large=with_large)
    if not host.real:
        rows += service.farm.listings.fixed_load_rows(host)
    about_host = {"hostname": host.name, "address": host.fields.get("address")}
    return [about_host | row for row in rows]


def _packed_on(service: Service, host: HostState, *, with_large: bool) -> Stream[Fields]:
    """A real host's processes go out as they are kept, which costs almost nothing."""
    lists: list[object] = []
    if not host.real:
        lists = [_processes_on(service, host, with_large=with_large)]
    elif reporter := service.reporters.get(host.key):
        lists = [reporter.packed_processes, with_large and reporter.packed_large]
    for its in lists:
        yield (
            {"hostname": host.name, "address": host.fields.get("address"), "processes": its}
            if its
            else None
        )


def _process_rows(
    service: Service,
    selection: Selection,
    rows_on: Callable[..., Iterable[Any]],
    *,
    with_large: bool,
) -> Stream[Fields]:
    for host in service.farm.listings.selected(selection):
        yield from rows_on(service, host, with_large=with_large) if host else ()
        yield None


def _busiest(rows: Stream[Fields], limit: int) -> Stream[Fields]:
    busiest: list[Fields] = []
    for row in rows:
        busiest += [row] if row else []
        if len(busiest) > 2 * limit + 100:
            busiest = heapq.nlargest(limit, busiest, key=itemgetter("pctcpu"))
        yield None
    yield from heapq.nlargest(limit, busiest, key=itemgetter("pctcpu"))


async def processes(session: Session, given: Message, now: float) -> None:
    """`limit` keeps the busiest. `large` adds the idle ones that use most memory."""
    selection = await session.read_selection(given)
    has_limit = "limit" in given
    rows_on = _packed_on if given.get("by_host") and not has_limit else _processes_on
    rows = _process_rows(session.service, selection, rows_on, with_large=given.get("large", False))
    await session.send_rows(_busiest(rows, given["limit"]) if has_limit else rows)


def _holds_on(farm: Farm, selection: Selection) -> Work[list[Hold]]:
    found: dict[Hold, None] = {}
    for host in farm.listings.selected(selection):
        found |= dict.fromkeys(farm.ledger.on_host(host.key) if host else ())
        yield
    return list(found)


async def holds(session: Session, given: Message, now: float) -> Message:
    """With `limit`, that many holds and that many waiters."""
    farm = session.service.farm
    selection, limit = await session.read_selection(given), given.get("limit")
    if selection == WHOLE_FARM:
        held = list(islice(farm.ledger, limit))
        waiting = await session.run_read_only(farm.queue.in_order(limit))
    else:
        held, waiting = (await session.run_read_only(_holds_on(farm, selection)))[:limit], []
    await session.send_rows(hold_row(hold, now) for hold in held)
    more: dict[Waiter, Message] = {}
    if given.get("reasons"):  # `ps` gives the reasons of the waiters that are jobs.
        found = await with_reasons(session, waiting, lambda request: not request.job_id)
        more = {waiter: {"reason": reason, "place": place} for waiter, reason, place in found}
    rows = ({**waiting_row(one.request, one.key, now), **more.get(one, {})} for one in waiting)
    await session.send_rows(rows)
    return {"op": "ok", "held": len(farm.ledger), "waiting": farm.queue.length}


async def capacity(session: Session, given: Message, now: float) -> Message:
    service, request = session.service, await session.read_request(given, now, allow_none=True)
    if given.get("growing"):
        work = capacities(service.farm.placer, request, now)
        return {"op": "ok", "jobs": await session.run_read_only(work)}
    found = await session.run_read_only(service.farm.listings.capacity(request, now))
    return {"op": "ok", "capacity": found}


def _first(rows: Stream[T], count: int) -> Stream[T]:
    for row in rows:
        if not count:
            return
        if row is not None:
            count -= 1
        yield row


async def gpus(session: Session, given: Message, now: float) -> None:
    """With `limit`, only that many, in no order."""
    farm, limit = session.service.farm, given.get("limit")
    rows = farm.resources.gpu_rows(farm.listings.selected(await session.read_selection(given)), now)
    await session.send_rows(rows if limit is None else _first(rows, limit))


async def counters(session: Session, given: Message, now: float) -> None:
    rows = await session.run_read_only(session.service.farm.resources.counter_rows(now))
    await session.send_rows(rows)


async def shares(session: Session, given: Message, now: float) -> Message:
    farm = session.service.farm
    return {
        "op": "ok",
        "configured": bool(farm.policy.accounts),
        "accounts": await session.run_read_only(farm.listings.share_rows(now)),
        "pools": await session.run_read_only(farm.listings.pool_rows()),
    }


async def health(session: Session, given: Message, now: float) -> Message:
    farm = session.service.farm
    troubled, app = given.get("troubled", False), given.get("app")
    name = farm.table.names[farm.table.resolve(given["host"])] if "host" in given else None
    await session.send_rows(
        row if row and name in (None, row["hostname"]) and app in (None, row["app"]) else None
        for row in health_rows(farm, troubled_only=troubled)
    )
    apps = [] if troubled else await session.run_read_only(collect(app_rows(farm), STEP))
    return {"op": "ok", "apps": [row for row in apps if app in (None, row["app"])]}


async def usage(session: Session, given: Message, now: float) -> None:
    await session.send_rows(session.service.farm.usage.listing(now))


async def reservations(session: Session, given: Message, now: float) -> None:
    service, farm = session.service, session.service.farm
    with trio.move_on_after(_SETTLING_SECONDS):
        while farm.is_settling:  # Owners have yet to say what they hold.
            await trio.sleep(0.05)
    selection = await session.read_selection(given)
    await session.send_rows(booking_rows(farm, selection, service.processes_on, service.now()))


async def ping(session: Session, given: Message, now: float) -> None:
    """The answer shows that this chooser leads."""
