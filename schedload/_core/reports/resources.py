"""Who has each GPU and each counter, as rows of plain values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter

from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.gpus import FAILED, FIELDS, WITHHELD, Device, is_working, size_of
from schedload._core.hosts.state import HostState
from schedload._core.placement.fit import counter_total, host_counter_names
from schedload._core.state import FarmState
from schedload._core.work import Pace, Stream, Work
from schedload._model.messages import CounterRow, GpuProcess, GpuRow
from schedload._model.units import MAX_NUMBER, as_number

_OnDevice = list[tuple[Hold, Slot]]


def gpu_problems(host: HostState) -> list[str]:
    if problem := host.fields.get("gpu_problem"):
        return [str(problem)]
    failed = sorted(one.number for one in host.devices() if one.state == FAILED)
    return [f"GPU {index} does not answer" for index in failed]


def _reason(host: HostState, device: Device) -> str | None:
    if device.state == WITHHELD:
        return str(host.fields[FIELDS[device.number].withheld])
    if host.undrained and host.unreserved and not host.slow:
        return None
    closures = {"slow": host.slow, "drained": not host.undrained, "reserved": not host.unreserved}
    return next((f"host {word}" for word, is_so in closures.items() if is_so), None)


def _processes(host: HostState, index: int, held: _OnDevice) -> list[GpuProcess]:
    if not host.gpu_processes:
        return []
    jobs = {slot.job for _, slot in held}
    # A hold with no process attached may be for any process of its user.
    users = {hold.user for hold, slot in held if not slot.job}
    return [
        {
            "pid": one.pid,
            "user": one.user,
            "command": one.command,
            "mem": one.mem,
            "outside": jobs.isdisjoint(one.jobs) and one.user not in users,
        }
        for one in host.gpu_processes
        if one.gpu == index
    ]


def _idle_seconds(host: HostState, index: int, held: _OnDevice, now: float) -> float:
    if not held or is_working(host.fields, index) is not False:
        return 0
    granted_at = min(hold.granted_at for hold, _ in held)
    return now - max(granted_at, host.joined_at, host.gpu_worked_at.get(index, granted_at))


class Resources:
    def __init__(self, farm: FarmState) -> None:
        self._farm = farm

    def gpu_rows(self, hosts: Iterable[HostState | None], now: float) -> Stream[GpuRow]:
        for host in hosts:
            yield None
            if host is None or not host.devices():
                continue
            held: dict[int, _OnDevice] = defaultdict(list)
            for hold in self._farm.ledger.on_host(host.key) if host.held_gpus else ():
                for slot in hold.slots:
                    for index in slot.gpus if slot.host is host else ():
                        held[index].append((hold, slot))
            for device in sorted(host.devices(), key=attrgetter("number")):
                yield self._gpu_row(host, device, held[device.number], now)

    def _gpu_row(self, host: HostState, device: Device, held: _OnDevice, now: float) -> GpuRow:
        index, names = device.number, FIELDS[device.number]
        util, used = as_number(host.fields.get(names.util)), host.fields.get(names.mem_used)
        processes, idle = _processes(host, index, held), _idle_seconds(host, index, held, now)
        users = [hold.user for hold, _ in held]
        users += [one["user"] for one in processes if one["outside"] and one["user"]]
        return {
            "hostname": host.name,
            "index": index,
            "model": device.model or None,
            "state": device.state,
            "reason": _reason(host, device),
            "util": None if isinstance(util, str) else util,
            "mem_total": device.mem_total or None,
            "mem_used": None if used is None else size_of(used),
            "mem_free": device.mem_free if device.mem_total else None,
            "users": list(dict.fromkeys(users)),
            "holds": [
                {
                    "user": hold.user,
                    "key": hold.key,
                    "jobs": hold.job_ids,
                    "mem": slot.gpu_mem or None,
                }
                for hold, slot in held
            ],
            "processes": processes,
            "idle": idle if idle >= self._farm.policy.gpu_idle_after else None,
        }

    def counters_held(self) -> dict[str, int]:
        return {name: self._farm.counters.held.get(name, 0) for name in self._farm.policy.counters}

    def problems(self, now: float) -> list[str]:
        counters = self._farm.counters
        return [text for name in counters.readings if (text := counters.problem_message(name, now))]

    def _host_totals(self, pace: Pace) -> Work[dict[str, int]]:
        policy = self._farm.policy
        totals = dict.fromkeys(host_counter_names(self._farm.table, policy), 0)
        for host in list(self._farm.table.hosts.values()) if totals else ():
            for name in totals if host.present else ():
                totals[name] += counter_total(host, name, policy)
            if pace.is_due(3 * len(totals)):
                yield
        return {name: min(total, MAX_NUMBER) for name, total in totals.items()}

    def counter_rows(self, now: float) -> Work[list[CounterRow]]:
        """A counter that each host has its own of is summed over the hosts."""
        pace, farm_wide = Pace(), self._farm.policy.counters
        totals = {**(yield from self._host_totals(pace)), **farm_wide}
        held: dict[str, Counter[str]] = defaultdict(Counter)
        for hold in list(self._farm.ledger) if totals else ():
            for slot in hold.slots if hold.exclusive else ():
                for name, amount in slot.host_use + slot.farm_use:
                    held[name][hold.user] += amount
            if pace.is_due(2 + 4 * len(hold.slots)):
                yield
        waiting: Counter[str] = Counter()
        for lane in self._farm.queue.lanes() if totals else ():
            needs = [part.query.needs for one in lane.waiters[:1] for part in one.request.parts]
            for name in {name for one in needs for name, _ in one.host_use + one.farm_use}:
                waiting[name] += len(lane.waiters)
            if pace.is_due(15):
                yield
        rows: list[CounterRow] = []
        for name in sorted(totals):
            outside = self._farm.counters.outside(name)
            rows.append(
                {
                    "name": name,
                    "total": totals[name],
                    "used": held[name].total() + outside,
                    "waiting": waiting[name],
                    "users": sorted(held[name]),
                    "held": dict(sorted(held[name].items())),
                    "outside": outside,
                    "per_host": name not in farm_wide,
                    "problem": self._farm.counters.problem(name, now),
                }
            )
        return rows
