"""The waiters, and which of them a change could help."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import islice

from schedload._core.features.shares import Shares
from schedload._core.holds.hold import Hold
from schedload._core.hosts.state import HostState
from schedload._core.index.compiled_query import CompiledQuery
from schedload._core.queue.buckets import Bucket, Lane, Standing, Waiter, shape_of
from schedload._core.request import Query, Request, Selection


class Queue:
    def __init__(self, shares: Shares, compiled_for: Callable[[Query], CompiledQuery]) -> None:
        self._shares = shares
        self._compiled_for = compiled_for
        self.lines: dict[Hashable, Bucket] = {}
        self.by_user: dict[str, dict[str, Waiter]] = {}
        self.by_platform: Counter[str | None] = Counter()
        self.length = 0
        self._lanes_by_member: dict[tuple[str, str], set[Lane]] = {}
        # Lines that only a host with room can help, by the hosts that they mean.
        self._by_selection: dict[Selection, dict[Bucket, list[CompiledQuery]]] = {}
        # Lines that any change of any host might help.
        self._eager: set[Bucket] = set()
        # Lines last held up by something other than room: a counter, a limit, a set-aside host.
        self.obstructed: set[Bucket] = set()

    def __iter__(self) -> Iterator[Waiter]:
        for waiters in self.by_user.values():
            yield from waiters.values()

    def find(self, user: str, key: str | None) -> Waiter | None:
        waiters = self.by_user.get(user)
        return waiters.get(key) if waiters and key else None

    def add(self, waiter: Waiter, replaces: Hold | None) -> Bucket:
        request = waiter.request
        shape = shape_of(request, replaces)
        line = self.lines.get(shape)
        if line is None:
            line = self.lines[shape] = Bucket(
                shape, request, self._shares, replaces_a_hold=bool(replaces)
            )
            self._index(line)
        waiter.line = line
        line.by_age.add(waiter)
        lane = line.lane_of(request)
        lane.waiters.add(waiter)
        line.reorder(lane)
        self._lanes_by_member.setdefault(lane.identity[1:], set()).add(lane)
        self.by_user.setdefault(request.caller.user, {})[waiter.key] = waiter
        self.by_platform[waiter.platform] += 1
        self.length += 1
        return line

    def _index(self, line: Bucket) -> None:
        if line.replaces_a_hold or any(
            part.gate or not part.query.needs.free_cpu for part in line.parts
        ):
            self._eager.add(line)
            return
        for part in line.parts:
            lines = self._by_selection.setdefault(part.query.selection, {})
            lines.setdefault(line, []).append(self._compiled_for(part.query))

    def remove(self, waiter: Waiter) -> None:
        line, request = waiter.line, waiter.request
        if line is None:
            return
        waiter.line = None
        line.by_age.remove(waiter)
        lane = line.lane_of(request)
        lane.waiters.remove(waiter)
        line.reorder(lane)
        if not lane.waiters:
            lanes = self._lanes_by_member[lane.identity[1:]]
            lanes.remove(lane)
            if not lanes:
                del self._lanes_by_member[lane.identity[1:]]
        del self.by_user[request.caller.user][waiter.key]
        if not self.by_user[request.caller.user]:
            del self.by_user[request.caller.user]
        self.by_platform[waiter.platform] -= 1
        self.length -= 1
        if not line.by_age:
            self._drop(line)

    def _drop(self, line: Bucket) -> None:
        del self.lines[line.shape]
        self.obstructed.discard(line)
        if line in self._eager:
            self._eager.remove(line)
            return
        for selection in {part.query.selection for part in line.parts}:
            del self._by_selection[selection][line]
            if not self._by_selection[selection]:
                del self._by_selection[selection]

    def holdings_changed(self, request: Request) -> None:
        if self._shares.is_fair:
            for lane in self._lanes_by_member.get((request.account, request.caller.user), ()):
                lane.line.reorder(lane)

    def helped_by(
        self, hosts: list[HostState]
    ) -> dict[Bucket, list[tuple[CompiledQuery, HostState]] | None]:
        """The lines to try, each with the openings that woke it, or None to try it regardless."""
        helped: dict[Bucket, list[tuple[CompiledQuery, HostState]] | None] = {}
        for host in hosts:
            if not host.free_cpus:
                continue
            for lines in self._by_selection.values():
                if not next(iter(lines.values()))[0].matches(host):
                    continue
                for line, compiled_queries in lines.items():
                    for compiled in compiled_queries:
                        if compiled.has_room(host):
                            openings = helped[line] = helped.get(line) or []
                            openings.append((compiled, host))
        if hosts and self._eager:
            helped.update(dict.fromkeys(self._eager))
        return helped

    def in_turn(
        self, awake: dict[Bucket, list[tuple[CompiledQuery, HostState]] | None]
    ) -> Iterator[Waiter]:
        """Offer each awake line's head, fairest first. A line rests once its head stays put.

        Serving someone only ever moves others back, so a stale entry of the heap is merely
        looked at too early, and is then put back in its new place.
        """
        heap: list[tuple[Standing, Bucket]] = []
        for line in awake:
            self._push(heap, line)
        while heap:
            standing, line = heapq.heappop(heap)
            openings = awake[line]
            while openings and not openings[-1][0].has_room(openings[-1][1]):
                openings.pop()
            if openings == [] or (head := line.head()) is None:
                continue
            if head[0] == standing:
                yield head[1]
                if head[1].line:
                    continue
            self._push(heap, line)

    def _push(self, heap: list[tuple[Standing, Bucket]], line: Bucket) -> None:
        if head := line.head():
            heapq.heappush(heap, (head[0], line))
        if line.was_limited:
            self.obstructed.add(line)

    def standing(self, waiter: Waiter) -> Standing:
        request, shares = waiter.request, self._shares
        return (
            request.priority,
            shares.account_level(request.account),
            shares.member_level(request.account, request.caller.user),
            *waiter.age,
        )

    def in_order(self, limit: int | None) -> list[Waiter]:
        """The first waiters by their standing, whatever they ask for."""
        lanes = [lane.waiters for line in self.lines.values() for lane in line.lanes()]
        return list(islice(heapq.merge(*lanes, key=self.standing), limit))

    def place_of(self, waiter: Waiter) -> int:
        """Its place among those who ask for the same, from 1, as things stand."""
        if waiter.line is None:
            return 0
        priority, account_level, member_level, *_ = self.standing(waiter)
        ahead = 0
        for lane in waiter.line.lanes():
            rival = self.standing(lane.waiters[0])[:3]
            if rival < (priority, account_level, member_level):
                ahead += len(lane.waiters)
            elif rival == (priority, account_level, member_level):
                ahead += lane.waiters.bisect_key_left(waiter.age)
        return ahead + 1
