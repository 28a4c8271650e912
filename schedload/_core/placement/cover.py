"""Is there room for every slot of a request at once, and where?

1. Each part alone must have room. For most requests that is the whole question.
2. Parts are fitted greedily on drafts, so that one's slots are taken before the next looks.
3. Greedy fitting can miss, so its failure proves nothing. A count of the room may prove that
   the parts cannot fit.
4. If not, a search tries every way, within a budget. Past that, the answer is "not certain".
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import sub
from typing import NamedTuple

from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import CHARGE_COST, DRAFT_COST, NOW, slot_on
from schedload._core.placement.pipeline import PartRules
from schedload._core.placement.rule import Test
from schedload._core.request import Needs
from schedload._core.work import STEP, Work

# How many slots of one part each host could take, best host first.
Rooms = dict[HostState, float]
# The index of a part, and the host of one of its slots.
Take = tuple[int, HostState]

# A draft of each host that has been given slots, and how many.
_Drafts = dict[HostState, tuple[HostState, int]]

# About a tenth of a second, for the greedy retries and the search together.
_BUDGET = 400 * STEP


class Cover(NamedTuple):
    # For each part, hosts that have room and are of one group.
    rooms: list[Rooms]
    # The parts, with any that others would crowd out first.
    order: list[int]
    # A way to place every slot, in an order that works.
    takes: list[Take]


class Shortfall(NamedTuple):
    # The part that has no room even alone, and how many of its slots do fit.
    part: int | None = None
    room: float = 0
    is_certain: bool = True
    # It is called with each host that changes, and says whether there is now enough room.
    watch: Test | None = None


class _Tally:
    """A running total of room in each group of hosts, against what is needed."""

    def __init__(
        self,
        measure: Callable[[HostState], float],
        group_of: Callable[[HostState], Hashable],
        groups: dict[Hashable, Rooms],
        needed: float,
    ) -> None:
        self._measure, self._group_of, self._needed = measure, group_of, needed
        self._totals = {group: sum(rooms.values()) for group, rooms in groups.items()}
        self._rooms = {
            host: (group, room) for group, rooms in groups.items() for host, room in rooms.items()
        }

    def __call__(self, host: HostState) -> bool:
        if host in self._rooms:
            group, room = self._rooms.pop(host)
            self._totals[group] -= room
        if not (room := self._measure(host)):
            return False
        group = self._group_of(host)
        self._rooms[host] = group, room
        self._totals[group] = self._totals.get(group, 0) + room
        return self._totals[group] >= self._needed


def _is_simple(parts: Sequence[PartRules]) -> bool:
    """Whether counting room is exact."""
    first = parts[0]
    if len(parts) > 1 or first.attempt.most_load < math.inf:
        return False
    return first.part.slots == 1 or first.part.distinct or not first.compiled.reads_holds


def _rooms_by_group(
    part: PartRules, hosts: Sequence[HostState], parts: Sequence[PartRules]
) -> Work[dict[Hashable, Rooms]]:
    """It stops early where more hosts could not change the answer."""
    attempt, is_simple = part.attempt, _is_simple(parts)
    # With a host for every slot of the request, a part cannot be crowded out.
    plenty: float = sum(one.part.slots for one in parts)
    if not is_simple and (part.groupings or attempt.most_load < math.inf):
        plenty = math.inf
    if part.groupings and attempt.horizon is NOW:
        # Finish the best host's group before looking at another.
        members: dict[Hashable, list[HostState]] = defaultdict(list)
        for host in hosts:
            members[part.group_of(host)].append(host)
            if attempt.pace.is_due(8):
                yield
        hosts = list(itertools.chain.from_iterable(members.values()))
    groups: dict[Hashable, Rooms] = defaultdict(dict)
    totals: dict[Hashable, float] = defaultdict(float)
    for host in hosts:
        if room := part.room_in_one_job(host):
            group = part.group_of(host)
            groups[group][host] = room
            totals[group] += room
            if (totals[group] if is_simple else len(groups[group])) >= plenty:
                return {group: groups[group]}
        if attempt.pace.is_due(part.cost):
            yield
    return groups


def cover(
    parts: Sequence[PartRules], hosts: Sequence[Sequence[HostState]]
) -> Work[Cover | Shortfall]:
    """`hosts[i]` are those that `parts[i]` may use, in order of preference. It changes nothing."""
    # By what all parts must share: for each part, the groups that could take it alone.
    choices: dict[Hashable, list[list[Rooms]]] = defaultdict(lambda: [[] for _ in parts])
    for index, part in enumerate(parts):
        groups = yield from _rooms_by_group(part, hosts[index], parts)
        totals = {group: sum(rooms.values()) for group, rooms in groups.items()}
        if (most := max(totals.values(), default=0)) < part.part.slots:
            watch = _Tally(part.room_in_one_job, part.group_of, groups, part.part.slots)
            return Shortfall(index, most, watch=watch)
        for group, rooms in groups.items():
            if totals[group] >= part.part.slots:
                choices[part.group_of(next(iter(rooms)))[0]][index].append(rooms)
    if _is_simple(parts):
        (rooms,) = next(iter(choices.values()))[0]
        takes = [(0, host) for host, room in rooms.items() for _ in range(int(room))]
        return Cover([rooms], [0], takes[: parts[0].part.slots])

    fitter, shortfall = _Fitter(parts), Shortfall()
    for options in filter(all, choices.values()):
        found = yield from fitter.fit(options)
        if isinstance(found, Cover):
            return found
        shortfall = found if shortfall.is_certain else shortfall
    return shortfall


def _times_within(small: Needs, large: Needs) -> int:
    """How many `small` slots are sure to fit wherever one `large` slot does."""
    if (small.free_cpu and not large.free_cpu) or (small.bind and not large.bind):
        return 0
    if small.gpus and not large.has_gpus_like(small):
        return 0
    if small.gpus > 1 and small.device and small.device.shared:
        return 0  # How many of these fit depends on the order in which devices are filled.
    if large.cpus and small.load >= 0:
        times = [large.cpus // max(1, small.load)]
    else:
        times = [1 if large.load == small.load and not small.cpus else 0]
    use = dict(large.host_use)
    sizes = [(small.mem, large.mem), (small.gpus, large.gpus)]
    sizes += [(amount, use.get(name, 0)) for name, amount in small.host_use]
    return int(min(times + [has // needs for needs, has in sizes if needs]))


class _Fitter:
    """Steps 2 to 4, for parts that compete for hosts."""

    def __init__(self, parts: Sequence[PartRules]) -> None:
        self._parts = parts
        self._attempt = parts[0].attempt
        self._budget = _BUDGET

    def _is_due(self, cost: int) -> bool:
        self._budget -= cost
        return self._attempt.pace.is_due(cost)

    def _with_slot(self, state: HostState, part: PartRules) -> HostState:
        draft = state.draft()
        draft.charge(slot_on(draft, draft, part.part.query.needs))
        draft.recompute()
        return draft

    def fit(self, options: list[list[Rooms]]) -> Work[Cover | Shortfall]:
        """`options[i]` are the groups of hosts that part `i` may choose from."""
        # The part with the least room to spare goes first.
        spare = [sum(map(len, groups)) for groups in options]
        order = sorted(range(len(options)), key=lambda i: spare[i] / self._parts[i].part.slots)
        for _ in order:
            found = yield from self._greedily(options, order)
            if isinstance(found, Cover):
                return found
            if not found or self._budget < 0:
                break
            order.insert(0, order.pop(found))
        if shortfall := (yield from self._by_counting(options)):
            return shortfall
        for rooms in itertools.product(*options):
            takes = yield from self._by_search(rooms)
            if takes:
                return Cover(list(rooms), order, takes)
            if self._budget < 0:
                return Shortfall(is_certain=False)
        return Shortfall()

    def _greedily(self, options: list[list[Rooms]], order: list[int]) -> Work[Cover | int]:
        """On failure, the place in `order` of the part that was crowded out."""
        drafts: _Drafts = {}
        chosen, takes, load = [groups[0] for groups in options], [], 0.0
        for place, index in enumerate(order):
            part = self._parts[index]
            for rooms in options[index]:
                filled, hosts = yield from self._fill(part, rooms, drafts)
                if len(hosts) == part.part.slots:
                    break
            else:
                return place
            drafts |= filled
            chosen[index] = rooms
            takes += [(index, host) for host in hosts]
            load += sum(map(part.part.query.needs.load_on, hosts))
        return Cover(chosen, order, takes) if load <= self._attempt.most_load else 0

    def _fill(
        self, part: PartRules, rooms: Rooms, drafts: _Drafts
    ) -> Work[tuple[_Drafts, list[HostState]]]:
        """Fill each host in turn. Return the drafts that result, and the host of each slot."""
        filled, hosts = {}, []
        for host, room in rooms.items():
            state, taken = drafts.get(host) or (self._attempt.state_of(host), 0)
            for _ in range(int(room)):
                if self._is_due(part.cost + DRAFT_COST + CHARGE_COST):
                    yield
                if not part.fits(host, state, taken):
                    break
                state, taken = filled[host] = self._with_slot(state, part), taken + 1
                hosts.append(host)
                if len(hosts) == part.part.slots:
                    return filled, hosts
        return filled, hosts

    def _by_counting(self, options: list[list[Rooms]]) -> Work[Shortfall | None]:
        """Prove that a part's hosts lack room for it and for the parts that can use only them."""
        parts = self._parts
        hosts = [set(itertools.chain.from_iterable(groups)) for groups in options]
        for unit, units_hosts in zip(parts, hosts, strict=True):
            rivals = {
                part: times
                for part, its_hosts in zip(parts, hosts, strict=True)
                if (times := _times_within(unit.part.query.needs, part.part.query.needs))
                and its_hosts <= units_hosts
            }
            yield
            needed = sum(part.part.slots * times for part, times in rivals.items())
            if len(rivals) < 2 or len(units_hosts) >= needed:
                continue
            if shortfall := (yield from self._count(unit, list(rivals), units_hosts, needed)):
                return shortfall
        return None

    def _count(
        self, unit: PartRules, rivals: list[PartRules], hosts: set[HostState], needed: int
    ) -> Work[Shortfall | None]:
        def room_on(host: HostState) -> float:
            return min(needed, unit.compiled.slots_on(self._attempt.state_of(host)))

        rooms: Rooms = {}
        for host in hosts:
            rooms[host] = room_on(host)
            if self._attempt.pace.is_due(unit.cost):
                yield
        if sum(rooms.values()) >= needed:
            return None
        # A running total would be wrong if some hosts with room have been left out.
        plenty = sum(part.part.slots for part in self._parts)
        if len(hosts) >= plenty or any(part.groupings for part in self._parts):
            return Shortfall()

        def measure(host: HostState) -> float:
            return room_on(host) if any(part.room(host) for part in rivals) else 0

        return Shortfall(watch=_Tally(measure, lambda host: (), {(): rooms}, needed))

    def _by_search(self, rooms: Sequence[Rooms]) -> Work[list[Take] | None]:
        """Go through the hosts, keeping the plan of least load for each count of slots left."""
        best: dict[tuple[int, ...], tuple[float, list[Take]]] = {
            tuple(part.part.slots for part in self._parts): (0, [])
        }
        done = (0,) * len(rooms)
        for host in dict.fromkeys(itertools.chain.from_iterable(rooms)):
            ways = yield from self._ways_on(host, [its.get(host, 0) for its in rooms])
            for (left, (load, takes)), (counts, (more, order)) in itertools.product(
                list(best.items()), ways.items()
            ):
                rest, total = tuple(map(sub, left, counts)), load + more
                is_better = rest not in best or total < best[rest][0]
                if min(rest) >= 0 and is_better and total <= self._attempt.most_load:
                    best[rest] = total, takes + [(index, host) for index in order]
                if self._is_due(6 + len(rooms) + len(takes) // 20):
                    yield
                if done in best or self._budget < 0:
                    return best[done][1] if done in best else None
        return None

    def _ways_on(
        self, host: HostState, most: list[float]
    ) -> Work[dict[tuple[int, ...], tuple[float, tuple[int, ...]]]]:
        """Each mix of slots that fits on a host, with its load and an order in which it fits."""
        nothing = (0,) * len(most)
        ways: dict[tuple[int, ...], tuple[float, tuple[int, ...]]] = {nothing: (0, ())}
        pending = [(nothing, *ways[nothing], self._attempt.state_of(host).draft())]
        # The same mix in another order may leave other GPUs free.
        seen: set[Hashable] = set()
        has_choice = any(part.part.query.needs.device for part in self._parts)
        while pending and self._budget >= 0:
            counts, load, order, state = pending.pop()
            for index, part in enumerate(self._parts):
                more = (*counts[:index], counts[index] + 1, *counts[index + 1 :])
                is_new = more[index] <= most[index] and (has_choice or more not in ways)
                if is_new and part.fits(host, state, len(order)):
                    after = self._with_slot(state, part)
                    if (key := (more, *(after.devices() if has_choice else ()))) not in seen:
                        seen.add(key)
                        way = load + part.part.query.needs.load_on(state), (*order, index)
                        ways.setdefault(more, way)
                        pending.append((more, *way, after))
                if self._is_due(part.cost + DRAFT_COST // 2):
                    yield
        return ways
