"""Choosing the hosts for a request, all or nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from schedload._core.features.shares import asked_for, taken_by
from schedload._core.features.track_records.apps import SPEED_SAMPLES
from schedload._core.features.track_records.records import Standing
from schedload._core.holds.cpu_binding import choose_cpus
from schedload._core.holds.hold import Slot
from schedload._core.hosts.state import HostState
from schedload._core.placement.fit import Horizon
from schedload._core.placement.rating import FASTEST
from schedload._core.queue.starvation import must_yield
from schedload._core.request import Gate, Needs, Part, Query, Request, farm_use

if TYPE_CHECKING:
    from schedload._core.farm import Farm

# Under `fastest`, one job in this many tries a little-known host from among the first few.
_EXPLORE_EVERY = 4
_EXPLORE_AMONG = 200


def gate_problem(gate: Gate, cpus: float, free_cpus: int) -> str | None:
    max_jobs, keep_idle = (
        int(-limit * cpus + 1e-9) if limit < 0 else limit
        for limit in (gate.max_jobs, gate.keep_idle_cpus)
    )
    if max_jobs - gate.jobs_running < 1:
        return f"jobs_running is {gate.jobs_running:g} and max_jobs allows {max_jobs:g}"
    if free_cpus < keep_idle:
        return f"{free_cpus} CPUs are free and keep_idle_cpus keeps {keep_idle:g}"
    return None


class Placer:
    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        # Whether the last attempt met an obstacle that can lift with no host changing.
        self.obstructed = False

    def query_for(
        self, request: Request, part: Part, platform: tuple[str, str] | None = None
    ) -> Query:
        """A part's query, with what its group and its app's timings add."""
        query = part.query
        if request.group and (platform := platform or self._farm.groups.commitment(request)):
            query = query._replace(selection=query.selection._replace(platform=platform))
        if query.rating == FASTEST:
            app = self._farm.records.apps.get(request.app or "")
            small = bool(app and request.size and request.size < 0.9 * app.sizes.mean)
            query = query._replace(speed=(request.app or "", app.version if app else 0, small))
        return query

    def farm_problem(self, request: Request) -> str | None:
        """What forbids a request whichever hosts it gets: a farm-wide counter, or a limit."""
        farm = self._farm
        for name, amount in farm_use(request.parts).items():
            total = farm.policy.counters.get(name, 0)
            free = max(0, total - farm.ledger.farm_use.get(name, 0))
            if free < amount:
                return f"counter {name} has {free} of {total} free, and this asks for {amount}"
            starved = farm.starvation.counters.get(name)
            if starved and must_yield(request, starved):
                return f"counter {name} is set aside for a request that has waited long"
        if farm.shares.has_limits:
            return farm.shares.past_limit(request, asked_for(request.parts))
        return None

    def place(self, request: Request, now: float) -> list[Slot] | None:
        """Choose and charge every slot, or leave all as it was."""
        farm = self._farm
        self.obstructed = bool(request.group)
        if (farm.policy.counters or farm.shares.has_limits) and self.farm_problem(request):
            self.obstructed = True
            return None
        if request.group and not farm.groups.commitment(request):
            slots = self._on_one_platform(request, now)
        else:
            slots = self._in_any_order(request, None, now)
        if slots and farm.shares.has_limits and farm.shares.past_limit(request, taken_by(slots)):
            self.obstructed = True
            self.undo(slots)
            return None
        return slots

    def undo(self, slots: list[Slot]) -> None:
        for slot in slots:
            self._farm.ledger.discharge(slot)

    def _on_one_platform(self, request: Request, now: float) -> list[Slot] | None:
        first = request.parts[0]
        hosts = self.candidates(request, first, self.query_for(request, first), now)
        for platform in dict.fromkeys(host.platform(request.platform) for host in hosts):
            if slots := self._in_any_order(request, (request.platform, platform), now):
                return slots
        return None

    def _in_any_order(
        self, request: Request, platform: tuple[str, str] | None, now: float
    ) -> list[Slot] | None:
        """Place the parts. One that an earlier part crowded out goes first in the next attempt."""
        parts = request.parts
        if len(parts) == 1:
            return self._place_part(request, parts[0], platform, now)
        order = list(range(len(parts)))
        for _ in parts:
            placed: dict[int, list[Slot]] = {}
            for index in order:
                slots = self._place_part(request, parts[index], platform, now)
                if slots is None:
                    break
                placed[index] = slots
            else:
                return [slot for index in sorted(placed) for slot in placed[index]]
            if not placed:
                break
            self.undo([slot for slots in placed.values() for slot in slots])
            order.insert(0, order.pop(len(placed)))
        return None

    def _place_part(
        self, request: Request, part: Part, platform: tuple[str, str] | None, now: float
    ) -> list[Slot] | None:
        query = self.query_for(request, part, platform)
        if part.gate and gate_problem(part.gate, *self._farm.views.totals(query)):
            return None
        if part.slots == 1:
            host = self.choose(request, part, query, now)
            return None if host is None else [self.take(host, query.needs)]
        if part.distinct:
            hosts = list(islice(self.candidates(request, part, query, now), part.slots))
            enough = len(hosts) == part.slots
            return [self.take(host, query.needs) for host in hosts] if enough else None
        room = self.room_by_host(request, part, query, now)
        if not any(total >= part.slots for total in _running_total(room)):
            return None
        slots: list[Slot] = []
        taken: Counter[HostState] = Counter()
        while len(slots) < part.slots:
            host = self.choose(request, part, query, now, taken)
            if host is None:
                self.undo(slots)
                return None
            taken[host] += 1
            slots.append(self.take(host, query.needs))
        return slots

    def room_by_host(
        self, request: Request, part: Part, query: Query, now: float
    ) -> Iterator[tuple[HostState, float]]:
        """How many slots of a part each candidate could take."""
        compiled = self._farm.views.compiled(query)
        for host in self.candidates(request, part, query, now):
            slots = 1 if part.distinct else compiled.slots_on(host)
            if request.app:
                slots = min(slots, self._farm.records.free_allowance(request.app, host, now))
            yield host, slots

    def take(self, host: HostState, needs: Needs) -> Slot:
        slot = Slot(host, needs.load_on(host), needs.mem, needs.host_use, needs.farm_use)
        if needs.gpus:
            slot.gpus = tuple(host.free_gpus()[: needs.gpus])
        if needs.bind:
            slot.cpu_set = choose_cpus(host.topology, host.held_cpus, needs.cpus)
        self._farm.ledger.charge(slot)
        return slot

    def choose(
        self,
        request: Request,
        part: Part,
        query: Query,
        now: float,
        taken: Counter[HostState] | None = None,
    ) -> HostState | None:
        """The host for one slot. `taken` counts the request's earlier slots."""
        hosts = self.candidates(request, part, query, now)
        if taken and (app := request.app):
            free = self._farm.records.free_allowance
            hosts = (host for host in hosts if free(app, host, now) > taken[host])
        best = next(hosts, None)
        if best is None:
            return None
        if part.favor_host and (favoured := self.favoured(request, part, query, best, now)):
            return best if taken and request.app else favoured
        if query.speed and not self._is_doubted(request, best, now):
            return self._to_explore(request, best, hosts, now) or best
        return best

    def favoured(
        self, request: Request, part: Part, query: Query, best: HostState, now: float
    ) -> HostState | None:
        table = self._farm.table
        keys = table.keys_for(part.favor_host) if part.favor_host else []
        host = table.hosts.get(keys[0]) if len(keys) == 1 else None
        if host is None or not host.free_cpus or host.key in part.avoid:
            return None
        compiled = self._farm.views.compiled(query)
        if not compiled.entry(host) or (
            best.free_cpus and compiled.tier(host) > compiled.tier(best)
        ):
            return None
        is_probe = self._is_doubted(request, best, now)
        passed_over = self.is_set_aside(request, host) or self._is_doubted(request, host, now)
        return None if is_probe or passed_over else host

    def _to_explore(
        self, request: Request, best: HostState, others: Iterator[HostState], now: float
    ) -> HostState | None:
        app = self._farm.records.apps.get(request.app or "")
        if app is None or app.jobs % _EXPLORE_EVERY or app.samples(best) <= SPEED_SAMPLES:
            return None
        if (request.size or 1) > 1.1 * app.sizes.mean:  # Large jobs are not gambled.
            return None
        little_known = (
            host
            for host in islice(others, _EXPLORE_AMONG)
            if host.free_cpus
            and app.samples(host) <= SPEED_SAMPLES
            and not self._is_doubted(request, host, now)
        )
        return max(little_known, key=app.samples, default=None)

    def is_set_aside(self, request: Request, host: HostState) -> bool:
        starved = self._farm.starvation.hosts.get(host)
        return starved is not None and must_yield(request, starved)

    def standing(self, request: Request, host: HostState, now: float) -> Standing:
        return self._farm.records.standing(request.app, host, now) if request.app else Standing.GOOD

    def _is_doubted(self, request: Request, host: HostState, now: float) -> bool:
        return self.standing(request, host, now) is not Standing.GOOD

    def candidates(
        self, request: Request, part: Part, query: Query, now: float
    ) -> Iterator[HostState]:
        """The hosts that could take a slot, in the order in which they would be given it."""
        hosts = self._farm.views.in_order(query)
        if part.avoid or request.app or self._farm.starvation.hosts:
            return self._reordered(request, part, query, hosts, now)
        return hosts

    def _reordered(
        self, request: Request, part: Part, query: Query, hosts: Iterator[HostState], now: float
    ) -> Iterator[HostState]:
        probe = self._probe(request, part, query, now)
        if probe:
            yield probe
        suspects: list[HostState] = []
        benched: list[HostState] = []
        set_aside: list[HostState] = []
        for host in hosts:
            if host is probe or host.key in part.avoid:
                continue
            standing = self.standing(request, host, now)
            if standing is Standing.FULL:
                self.obstructed = True
            elif self.is_set_aside(request, host):
                set_aside.append(host)
            elif standing is Standing.GOOD:
                yield host
            else:
                (suspects if standing is Standing.SUSPECT else benched).append(host)
        yield from suspects
        self.obstructed |= bool(benched or set_aside)
        if benched and not self.would_rather_wait(request, part, query, now):
            yield from benched
        else:
            is_rested = self._farm.records.is_rested
            yield from (host for host in benched if is_rested(request.app or "", host, now))
        if not query.needs.free_cpu:
            yield from set_aside

    def _probe(self, request: Request, part: Part, query: Query, now: float) -> HostState | None:
        farm = self._farm
        for key in farm.records.due_for_probe(request.app) if request.app else ():
            host = farm.table.hosts.get(key)
            if (
                host
                and key not in part.avoid
                and farm.views.compiled(query).entry(host)
                and self.standing(request, host, now) is not Standing.FULL
                and not self.is_set_aside(request, host)
            ):
                return host
        return None

    def would_rather_wait(self, request: Request, part: Part, query: Query, now: float) -> bool:
        """Whether hosts that do not keep failing could serve it, once their holds have ended."""
        if not request.wait:
            return False
        compiled = self._farm.views.compiled(query)
        room = (
            (host, min(slots, 1) if part.distinct else slots)
            for host in self._farm.table.hosts.values()
            if compiled.matches(host)
            and host.key not in part.avoid
            and not self._farm.records.is_benched(request.app or "", host)
            and (slots := compiled.slots_on(host, Horizon.HOLDS_ENDED))
        )
        return any(total >= part.slots for total in _running_total(room))


def _running_total(room: Iterator[tuple[HostState, float]]) -> Iterator[float]:
    total: float = 0
    for _, slots in room:
        total += slots
        yield total
