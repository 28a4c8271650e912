"""The farm as rows of plain values, for the commands that show it. None of this changes it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from schedload._core.farm import Farm
from schedload._core.features.shares import NOTHING, asked_for, deserved_shares
from schedload._core.features.track_records.apps import CEILING, App
from schedload._core.features.track_records.average import Average
from schedload._core.features.track_records.records import ANY_APP
from schedload._core.holds.hold import Hold
from schedload._core.hosts.state import HostState
from schedload._core.index.compiled_query import passing
from schedload._core.policy import DEFAULT_ACCOUNT
from schedload._core.queue.buckets import Waiter
from schedload._core.request import UNNAMED_APP, Needs, Query, Request, Selection, farm_use
from schedload._model.errors import UsageError

Row = dict[str, Any]


def considered(farm: Farm, selection: Selection) -> list[HostState]:
    hosts = farm.table.hosts
    return list(
        hosts.values() if selection.among is None else filter(None, map(hosts.get, selection.among))
    )


def is_listed(farm: Farm, selection: Selection) -> Callable[[HostState], bool]:
    """A listing shows slow and drained hosts too."""
    is_selected = farm.views.compiled(Query(selection)).is_selected
    return lambda host: host.present and is_selected(host)


def selected(farm: Farm, selection: Selection) -> Iterator[HostState]:
    return filter(is_listed(farm, selection), considered(farm, selection))


def free_slots(farm: Farm, query: Query) -> Iterator[tuple[HostState, int]]:
    compiled = farm.views.compiled(query)
    for _, _, host in compiled.entries(farm.table.hosts.values()):
        yield host, int(compiled.slots_on(host))


def capacity(farm: Farm, request: Request, now: float) -> Row:
    """How many of a request's slots fit now, where, and how much is free in pieces too small."""
    part = request.parts[0]
    query = farm.placer.query_for(request, part)
    if not query.needs.load:
        raise UsageError("capacity needs a load above 0")
    slots = dict(farm.placer.room_by_host(request, part, query, now))
    pools: dict[str | None, Row] = {}
    for host in passing(farm.views.compiled(query).matching_tests, farm.table.hosts.values()):
        name = host.fields.get("pool")
        if name not in pools:
            counts = (
                "jobs",
                "hosts",
                "hosts_with_room",
                "free_cpus",
                "free_mem",
                "largest_free_mem",
            )
            pools[name] = {"pool": name, **dict.fromkeys((*counts, "free_gpus"), 0)}
        row = pools[name]
        row["jobs"] += int(slots.get(host, 0))
        row["hosts"] += 1
        row["hosts_with_room"] += host in slots
        row["free_cpus"] += host.free_cpus
        row["free_mem"] += host.free_mem
        row["free_gpus"] += len(host.free_gpus()) if "gpus" in host.fields else 0
        row["largest_free_mem"] = max(row["largest_free_mem"], host.free_mem)
    one_slot = (part._replace(slots=1),)
    bounds = {"hosts": sum(slots.values())}
    bounds["a limit on the user or account"] = farm.shares.times_within_limits(
        request, asked_for(one_slot)
    )
    for name, amount in farm_use(one_slot).items():
        free = farm.policy.counters[name] - farm.ledger.farm_use.get(name, 0)
        bounds[f"counter {name}"] = max(0, free) // amount
    limited_by = min(bounds, key=bounds.__getitem__)
    return {
        "jobs": int(bounds[limited_by]) // part.slots,
        "limited_by": limited_by,
        "pools": sorted(pools.values(), key=lambda row: row["pool"] or ""),
    }


def _request_row(request: Request, key: str) -> Row:
    return {
        "key": key,
        "user": request.caller.user,
        "user_host": request.caller.host,
        "user_pid": request.caller.pid,
        "priority": request.priority,
        "comment": request.comment,
        "account": request.account,
        "app": None if request.app == UNNAMED_APP else request.app,
        "owned": bool(request.session),
    }


def hold_row(hold: Hold, now: float) -> Row:
    return _request_row(hold.request, hold.key) | {
        "state": "held",
        "hostnames": hold.hostnames,
        "load": sum(slot.load for slot in hold.slots),
        "slots": [slot.record() for slot in hold.slots],
        "waited": hold.granted_at - hold.request.since,
        "age": now - hold.granted_at,
        "expires_in": None if hold.expires is None else max(0, hold.expires - now),
    }


def waiter_row(waiter: Waiter, now: float) -> Row:
    return _request_row(waiter.request, waiter.key) | {
        "state": "waiting",
        "hostnames": [],
        "load": asked_for(waiter.request.parts).cpus,
        "slots": [],
        "waited": now - waiter.request.since,
        "age": now - waiter.request.since,
        "expires_in": None,
    }


def holds_on(hosts: Iterable[HostState]) -> list[Hold]:
    return list({slot.hold: None for host in hosts for slot in host.slots if slot.hold})


def fixed_load_rows(host: HostState) -> list[Row]:
    """The processes, wherever they run, that put a fixed load on a fake host."""
    return [
        {
            **dict.fromkeys(("nice", "mem", "cpu_time", "pctcpu"), 0),
            "pid": hold.request.fixed_pid,
            "user": hold.user,
            "state": "",
            "command": hold.request.comment,
            "fixed_load": hold.slots[0].load,
            "req_host": hold.request.caller.host,
            "remote": True,
        }
        for hold in holds_on([host])
        if hold.request.fixed_pid
    ]


def share_rows(farm: Farm) -> list[Row]:
    shares, policy = farm.shares, farm.policy
    waiters: Counter[str] = Counter()
    wanted: dict[str, float] = defaultdict(float)
    for line in farm.queue.lines.values():
        for lane in line.lanes():
            waiters[lane.identity[1]] += len(lane.waiters)
            wanted[lane.identity[1]] += len(lane.waiters) * line.amounts.cpus
    names = dict.fromkeys([*policy.accounts, *shares.by_account, *waiters]) or [DEFAULT_ACCOUNT]
    held = {name: shares.by_account.get(name, NOTHING).cpus for name in names}
    free = sum(slots for _, slots in free_slots(farm, Query(needs=Needs(free_cpu=True))))
    deserved = deserved_shares(
        sum(held.values()) + free,
        {name: policy.account(name).weight for name in names},
        {
            name: min(held[name] + wanted[name], policy.account(name).limit.get("cpus", math.inf))
            for name in names
        },
    )
    return [
        {
            "account": name,
            "weight": policy.account(name).weight,
            "held": held[name],
            "deserved": round(deserved[name], 2),
            "waiting": waiters[name],
            "limit": dict(policy.account(name).limit),
        }
        for name in names
    ]


def pool_rows(farm: Farm) -> list[Row]:
    rows: dict[str, Row] = {
        name: {"pool": name, "parent": pool.parent, "hosts": 0, "cpus": 0, "free_cpus": 0}
        for name, pool in farm.policy.pools.items()
    }
    for host in farm.table.hosts.values() if rows else ():
        if host.present and (row := rows.get(host.fields.get("pool", ""))):
            row["hosts"] += 1
            row["cpus"] += host.cpus
            row["free_cpus"] += host.free_cpus if host.answering and host.undrained else 0
    return list(rows.values())


def health_rows(farm: Farm, *, troubled_only: bool = False) -> Iterator[Row]:
    for app in list(farm.records.apps.values()):
        for key, record in list(app.records.items()):
            is_troubled = record.failures or record.allowance < CEILING or record.total_wrong
            if not is_troubled and (troubled_only or app.name in (ANY_APP, UNNAMED_APP)):
                continue
            host = farm.table.hosts.get(key)
            state = "limited" if record.allowance < CEILING else "good"
            if record.failures:
                state = "probes only" if app.is_benched(record) else "last failed"
            yield {
                "hostname": farm.table.names.get(key, key),
                "app": app.name,
                "state": state,
                "allowance": record.allowance if record.allowance < CEILING else None,
                "running": record.running,
                "streak": record.streak,
                "ok": record.total_ok,
                "failed": record.total_failed,
                "wrong": record.total_wrong,
                "run_time": record.run_time.mean if record.run_time.count else None,
                "turnaround": record.turnaround.mean if record.turnaround.count else None,
                "speed": app.speed(host) if host else None,
            }


def _app_row(farm: Farm, app: App) -> Row:
    speeds = [app.speed(host) for key in app.records if (host := farm.table.hosts.get(key))]
    mean = sum(speeds) / len(speeds) if speeds else 0
    speed = Average(
        len(speeds), mean, sum((one - mean) ** 2 for one in speeds) / (len(speeds) or 1)
    )
    return {
        "app": app.name,
        "failing_everywhere": app.failing,
        "speed_mean": speed.mean,
        "speed_deviation": speed.deviation,
        "size_mean": app.sizes.mean,
        "size_deviation": app.sizes.deviation,
    }


def app_rows(farm: Farm) -> list[Row]:
    apps = farm.records.apps.values()
    return [_app_row(farm, app) for app in apps if app.name not in (ANY_APP, UNNAMED_APP)]
