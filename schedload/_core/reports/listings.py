"""The farm as rows of plain values, for the commands that show it. None of this changes it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from schedload._core.features import counters
from schedload._core.features.shares import NOTHING, asked_for, deserved_shares
from schedload._core.holds.hold import Hold
from schedload._core.hosts.state import HostState
from schedload._core.placement.capacity import capacity, rooms_for
from schedload._core.placement.devices import usable
from schedload._core.placement.pipeline import PartRules
from schedload._core.policy import DEFAULT_ACCOUNT
from schedload._core.request import Caller, Needs, Part, Query, Request, Selection
from schedload._core.state import FarmState
from schedload._core.work import Pace, Stream, Work
from schedload._model.command_lines import command_and_comment
from schedload._model.errors import NoMatchError, RefusedError, recast
from schedload._model.fields import Fields
from schedload._model.host_names import unknown_host
from schedload._model.keywords import parse_host
from schedload._model.messages import AccountRow, Capacity, HoldRow, PoolCapacity, PoolRow, SlotsRow
from schedload._model.text import some_of
from schedload._model.units import MAX_NUMBER

_MOST_NAMED = 20


def waiting_row(request: Request, key: str, now: float) -> HoldRow:
    command, comment = command_and_comment(request.options)
    return {
        "key": key,
        "user": request.caller.user,
        "user_host": request.caller.host,
        "user_pid": request.caller.pid,
        "priority": request.priority,
        "comment": comment,
        "account": request.account,
        "app": request.named_app,
        "owned": bool(request.session),
        "state": "waiting",
        "hostnames": [],
        "load": asked_for(request.parts).cpus,
        "slots": [],
        "waited": now - request.since,
        "age": now - request.since,
        "expires_in": None,
        "jobs": [request.job_id] if request.job_id else [],
        "command": command,
    }


def hold_row(hold: Hold, now: float) -> HoldRow:
    return waiting_row(hold.request, hold.key, hold.granted_at) | {
        "state": "held",
        "hostnames": hold.hostnames,
        "load": sum(slot.load for slot in hold.slots),
        "slots": [slot.record() for slot in hold.slots],
        "age": now - hold.granted_at,
        "expires_in": None if hold.expires is None else max(0, hold.expires - now),
        "jobs": hold.job_ids,
    }


def _no_capacity(pool: str | None) -> PoolCapacity:
    return {
        "pool": pool, "jobs": 0, "hosts": 0, "hosts_with_room": 0, "free_cpus": 0, "free_mem": 0,
        "largest_free_mem": 0, "free_gpus": 0,
    }  # fmt: skip


class Listings:
    def __init__(self, farm: FarmState) -> None:
        self._farm = farm

    # Hosts

    def resolve_all(
        self, names: Sequence[object], *, exactly: bool = False
    ) -> Work[tuple[str, ...]]:
        """Their keys, each once. The error lists the names that are unknown."""
        keys: dict[str, None] = {}
        unknown, pace = [], Pace()
        for one in names:
            if self._farm.table.keys_for(name := parse_host(one, "a host")):
                keys[self._farm.table.resolve(name, exactly=exactly)] = None
            else:
                unknown.append(name)
            if pace.is_due(15):
                yield
        if len(unknown) == 1:
            self._farm.table.resolve(unknown[0])
        elif unknown:
            raise unknown_host(f"unknown hosts {some_of(unknown, _MOST_NAMED)}", unknown[0])
        return tuple(keys)

    def with_keys(self, given: dict[str, Any], user: str) -> Work[dict[str, Any]]:
        """A selection's checked keywords, with the keys of its `hosts`, and `user` as `mine`."""
        if names := given.get("hosts", [given["host"]] if "host" in given else ()):
            given = given | {"hosts": (yield from self.resolve_all(names))}
        return given | {"mine": user} if given.get("mine") else given

    def part_with_keys(self, given: dict[str, Any], user: str) -> Work[dict[str, Any]]:
        """The same for a part of a request, which an unknown host makes impossible."""
        try:
            return (yield from self.with_keys(given, user))
        except RefusedError as error:
            raise recast(error, NoMatchError) from None

    def down(self, selection: Selection, keys: Sequence[str] | None) -> Stream[HostState]:
        """The selected hosts, among `keys` if given, that are not connected, as last seen."""
        is_selected, hosts = self._farm.is_selected(selection), self._farm.table.hosts
        last_known = self._farm.membership.last_known
        for key in selection.among or list(self._farm.table.names) if keys is None else keys:
            host = None if key in hosts and hosts[key].present else last_known(key)
            yield host if host and is_selected(host) else None

    def changed_since(self, version: int, *, with_down: bool = False) -> list[HostState] | None:
        """The hosts that have changed since a version; None if that version is too old."""
        table = self._farm.table
        oldest = max(table.oldest_version, self._farm.membership.absent_version if with_down else 0)
        is_known = oldest <= version <= table.version
        return table.changed_since(version) if is_known else None

    def is_listed(self, selection: Selection) -> Callable[[HostState], bool]:
        """A listing shows slow and drained hosts too."""
        is_selected = self._farm.is_selected(selection)
        return lambda host: host.present and is_selected(host)

    def considered(self, selection: Selection) -> list[HostState]:
        return self._farm.placer.index.considered(selection)

    def selected(self, selection: Selection) -> Stream[HostState]:
        is_listed = self.is_listed(selection)
        return (host if is_listed(host) else None for host in self.considered(selection))

    def _one_cpu(self, selection: Selection, now: float) -> Work[PartRules]:
        """The rules for a new request, from nobody in particular, for one free CPU."""
        part = Part(Query(selection, Needs(free_cpu=True)))
        request = Request((part,), Caller(""), DEFAULT_ACCOUNT, {}, now)
        return (yield from self._farm.placer.rules_for(self._farm.trial(request, now), part))

    def slot_rows(self, selection: Selection, now: float) -> Stream[SlotsRow]:
        """Each matching host's CPUs and free slots."""
        part = yield from self._one_cpu(selection, now)
        for host in self.considered(selection):
            if not part.compiled.matches(host):
                yield None
                continue
            yield {
                "hostname": host.name,
                "address": host.fields.get("address"),
                "fake": not host.real,
                "cpus": host.cpus,
                "slots": int(part.room(host)),
            }

    def capacity(self, request: Request, now: float) -> Work[Capacity]:
        """How many such jobs fit now, where, and how much is free in pieces too small."""
        if self._farm.table.present_count:
            counters.check_names(request, self._farm.table, self._farm.policy)
        jobs, limited_by, part, rooms = yield from capacity(self._farm.placer, request, now)
        pools: dict[str | None, PoolCapacity] = {}
        for host in self.considered(part.compiled.query.selection):
            if part.compiled.matches(host):
                name = host.fields.get("pool")
                row = pools.get(name) or pools.setdefault(name, _no_capacity(name))
                room = rooms.get(host, 0)
                row["jobs"] += int(min(room, 1) if part.part.distinct else room)
                row["hosts"] += 1
                row["hosts_with_room"] += 1 if room else 0
                row["free_cpus"] += host.free_cpus
                row["free_mem"] = min(MAX_NUMBER, row["free_mem"] + host.free_mem)
                row["free_gpus"] += len(usable(host, None))
                row["largest_free_mem"] = max(row["largest_free_mem"], host.free_mem)
            if part.attempt.pace.is_due(part.cost + 10):
                yield
        by_name = sorted(pools.values(), key=lambda row: row["pool"] or "")
        return {"jobs": jobs, "limited_by": limited_by, "pools": by_name}

    def fixed_load_rows(self, host: HostState) -> list[Fields]:
        """The processes, wherever they run, that put a fixed load on a fake host."""
        return [
            {
                **dict.fromkeys(("nice", "mem", "cpu_time", "pctcpu"), 0),
                "pid": hold.request.fixed_pid,
                "user": hold.user,
                "state": "",
                **dict.fromkeys(("command", "comment"), hold.request.comment),
                "fixed_load": hold.slots[0].load,
                "req_host": hold.request.caller.host,
                "remote": True,
            }
            for hold in self._farm.ledger.on_host(host.key)
            if hold.request.fixed_pid
        ]

    # Features

    def share_rows(self, now: float) -> Work[list[AccountRow]]:
        shares, policy, pace = self._farm.shares, self._farm.policy, Pace()
        waiters: Counter[str] = Counter()
        wanted: dict[str, float] = defaultdict(float)
        for lane in self._farm.queue.lanes():
            if count := len(lane.waiters):
                waiters[lane.member[0]] += count
                wanted[lane.member[0]] += count * asked_for(lane.waiters[0].request.parts).cpus
            if pace.is_due(15):
                yield
        free = yield from rooms_for(self._farm.placer, (yield from self._one_cpu(Selection(), now)))
        by_account = yield from shares.by_account()
        self._farm.queue.follow_size()
        names = dict.fromkeys([*policy.accounts, *by_account, *waiters]) or [DEFAULT_ACCOUNT]
        held = {name: by_account.get(name, NOTHING).cpus for name in names}
        limits = {name: policy.account(name).limit for name in names}
        deserved = deserved_shares(
            sum(held.values()) + sum(free.values()),
            {name: policy.account(name).weight for name in names},
            {
                name: min(held[name] + wanted[name], limits[name].get("cpus", math.inf))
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
                "limit": dict(limits[name]),
                "part": round(100 * self._farm.turns.part_held(name), 1),
            }
            for name in names
        ]

    def pool_rows(self) -> Work[list[PoolRow]]:
        rows: dict[str, PoolRow] = {
            name: {"pool": name, "parent": pool.parent, "hosts": 0, "cpus": 0, "free_cpus": 0}
            for name, pool in self._farm.policy.pools.items()
        }
        pace = Pace()
        for host in self.considered(Selection()) if rows else ():
            if host.present and (row := rows.get(host.fields.get("pool", ""))):
                row["hosts"] += 1
                row["cpus"] += host.cpus
                row["free_cpus"] += host.free_cpus if host.answering and host.undrained else 0
            if pace.is_due(5):
                yield
        return list(rows.values())
