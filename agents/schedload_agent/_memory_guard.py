"""Ending the job that is furthest over its memory, when the host runs short.

Sums of resident sizes show which jobs may be over. Only a job's runner can read what is really the
job's own, so it is asked before anything is done. The runner also does the ending.
"""

from __future__ import annotations

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import trio

from schedload._model.errors import UsageError
from schedload._model.text import counted
from schedload._model.units import GB, MB, brief, format_size, not_negative, parse_size
from schedload_agent._collectors.rounding import steady
from schedload_agent._collectors.trees import Census, Footprint

log = logging.getLogger(__name__)

# Available memory is read as often as a leak of this many bytes a second calls for.
_FASTEST_LEAK = 4 * GB
_SHORTEST_PAUSE, _REVIEW_SECONDS = 0.1, 1
# Measuring takes at most one part in this many of the time.
_REST = 20
# A job that may be over is measured when it has grown by this much, and otherwise this seldom.
_GROWTH, _MEASURE_SECONDS = 1.05, 30
# A runner has this long to answer, and a second more for each of so many bytes.
_ANSWER_SECONDS, _BYTES_A_SECOND = 2, 20 * GB
# A job that has had TERM gets KILL if the host loses this much more, or half of what it had left.
_FURTHER_LOSS = 256 * MB
_KILL_SECONDS = 5
# In thousandths of the host's memory, as oom_score_adj is. A job that is over gets a margin, since
# its neighbours may grow between two reviews.
_ADJUSTMENT_STEP, _MARGIN = 5, 50


class Reserve(NamedTuple):
    """The smaller of a part of the host's memory and a size."""

    part: float
    size: float

    def of(self, total: int) -> float:
        return min(self.part * total, self.size)


DEFAULT_RESERVE = Reserve(0.02, GB)


def parse_reserve(text: str, what: str) -> Reserve:
    try:
        if text.endswith("%"):
            reserve = Reserve(not_negative(text[:-1], what) / 100, math.inf)
        else:
            reserve = Reserve(1, parse_size(text, what))
        is_zero = not re.search("[1-9]", text)  # A size is rounded down, and 0.02 is not 0.
        if reserve.part <= 1 and (reserve.size >= MB or is_zero):
            return reserve
    except UsageError:
        pass
    raise UsageError(
        f"{what} must be a size such as 1G, a percentage such as 2%, or 0, not {brief(text)}"
    )


class Host(Protocol):
    """Runners are named by their PIDs."""

    @property
    def mem_total(self) -> int: ...
    def mem_available(self) -> int: ...
    def mem_of_one_cpu(self) -> float: ...
    def footprints(self) -> dict[int, Footprint]: ...
    def has_other_work(self, runners: Collection[int]) -> bool: ...
    async def census(self, runners: Collection[int]) -> Census: ...


@dataclass(slots=True, eq=False)
class Copy:
    """The part of a job that one runner has."""

    # The same for all the copies of a job.
    job: str
    runner: int
    # It sends the runner a verb, and what follows the job's name.
    tell: Callable[[str, str], None]
    # What it holds. `cpus` is 0 if its runner does not measure, and `mem` if it named none.
    cpus: int = 0
    mem: int = 0
    # The job that started it and waits for it, if there is one.
    parent: str = ""
    # Its runner's latest figure, when that was asked for, and how long it took.
    used: int = 0
    asked_at: float = -math.inf
    cost: float = 0
    answered: trio.Event = field(default_factory=trio.Event)
    resident_when_asked: int = 0
    adjustment: float | None = None
    has_ended: bool = False

    def ask(self) -> None:
        self.asked_at, self.answered = trio.current_time(), trio.Event()
        self.tell("measure", "")


class MemoryGuard:
    def __init__(self, host: Host) -> None:
        self._host, self.reserve = host, DEFAULT_RESERVE
        self._copies: dict[str, Copy] = {}
        # The largest process of any job, as far as that is within its allowance.
        self._largest_honest = 0

    # What runners say

    def add(self, name: str, copy: Copy) -> None:
        self.remove(name)
        self._copies[name] = copy
        if self._is_on and copy.cpus:
            self._adjust(copy, Footprint())

    def remove(self, name: str) -> None:
        if copy := self._copies.pop(name, None):
            copy.has_ended, copy.used = True, 0
            copy.answered.set()

    def measured(self, name: str, used: int) -> None:
        if copy := self._copies.get(name):
            copy.used, copy.cost = used, trio.current_time() - copy.asked_at
            copy.answered.set()

    # While there is room

    @property
    def _is_on(self) -> bool:
        return bool(self.reserve.part and self.reserve.size)

    def _allowed(self, copy: Copy) -> int:
        return copy.mem or int(copy.cpus * self._host.mem_of_one_cpu())

    def _in_words(self, copies: list[Copy]) -> str:
        size = format_size(sum(map(self._allowed, copies)))
        if copies[0].mem:
            return f"the {size} that it asked for"
        return f"the {size} that goes with {counted(sum(one.cpus for one in copies), 'CPU')}"

    def _adjust(self, copy: Copy, footprint: Footprint) -> None:
        """Have the kernel score its largest process as the largest honest one, plus its excess.

        So a job that passes its allowance is the kernel's choice at once, before we can see it.
        """
        allowed = self._allowed(copy)
        used = max(footprint.least, min(copy.used, footprint.resident))
        lift = self._largest_honest + max(0, used - footprint.largest) - allowed
        wanted = max(0, 1000 * lift / self._host.mem_total) + (_MARGIN if used > allowed else 0)
        if (adjustment := steady(copy.adjustment, wanted, _ADJUSTMENT_STEP)) != copy.adjustment:
            copy.adjustment = adjustment
            copy.tell("allow", f"{adjustment:.0f} {allowed} {self._in_words([copy])}")

    def _review(self) -> None:
        now, footprints = trio.current_time(), self._host.footprints()
        known = [
            (copy, footprints.get(copy.runner, Footprint()), self._allowed(copy))
            for copy in self._copies.values()
            if copy.cpus
        ]
        self._largest_honest = max((min(its.largest, most) for _, its, most in known), default=0)
        for copy, footprint, allowed in known:
            self._adjust(copy, footprint)
            has_grown = footprint.resident > _GROWTH * copy.resident_when_asked
            pause = max(_REST * copy.cost, 0 if has_grown else _MEASURE_SECONDS)
            # Its runner tells it when it is first found to be over.
            if copy.used <= allowed < footprint.resident and now >= copy.asked_at + pause:
                copy.resident_when_asked = footprint.resident
                copy.ask()

    # When there is not

    def _room(self) -> float:
        return self._host.mem_available() - self.reserve.of(self._host.mem_total)

    def _excess(self, copies: list[Copy]) -> int:
        return sum(one.used - self._allowed(one) for one in copies)

    def _has_company(self, job: list[Copy]) -> bool:
        """Jobs that it has started, or that wait for it, are part of the same work."""
        parents = {one.job: one.parent for one in self._copies.values()}

        def ancestry(name: str) -> list[str]:
            names = [name]
            while (name := parents.get(name, "")) and name not in names:
                names.append(name)
            return names

        above = ancestry(job[0].job)
        if any(name not in above and job[0].job not in ancestry(name) for name in parents):
            return True
        return self._host.has_other_work({one.runner for one in self._copies.values()})

    async def _furthest_over(self) -> list[Copy] | None:
        """The copies of the job that must end, if there is one."""
        jobs: dict[str, list[Copy]] = defaultdict(list)
        for copy in self._copies.values():
            jobs[copy.job].append(copy)
        if not any(map(self._has_company, jobs.values())):
            return None
        # A job whose runner does not measure counts as outside.
        resident, outside = await self._host.census(
            {copy.runner for job in jobs.values() for copy in job if copy.cpus}
        )

        def most_excess(job: list[Copy]) -> int:
            return sum(resident.get(one.runner, 0) - self._allowed(one) for one in job)

        suspects = [job for job in jobs.values() if job[0].cpus and most_excess(job) > outside]
        asked = [copy for job in suspects for copy in job if not copy.has_ended]
        for copy in asked:
            copy.ask()
        with trio.move_on_after(_ANSWER_SECONDS + sum(resident.values()) / _BYTES_A_SECOND):
            for copy in asked:
                await copy.answered.wait()
        silent = [job for job in suspects if not all(one.answered.is_set() for one in job)]
        worst = max((job for job in suspects if job not in silent), key=self._excess, default=None)
        if worst and self._excess(worst) > max([outside, *map(most_excess, silent)]):
            return worst if self._has_company(worst) else None
        return None

    async def _end(self, job: list[Copy]) -> None:
        """Return once it has gone, so that no other job is ended for the same shortage."""
        left = self._host.mem_available()
        why = (
            f"it used {format_size(sum(one.used for one in job))}, which is more than"
            f" {self._in_words(job)}, and its host had only {format_size(left)} left"
        )
        log.warning("ending job %s: %s", job[0].job, why)
        for copy in job:
            copy.tell("memory", why)
        with trio.CancelScope() as waiting:
            while not all(copy.has_ended for copy in job):
                is_worse = left - self._host.mem_available() > min(_FURTHER_LOSS, left / 2)
                if is_worse and waiting.deadline == math.inf:
                    waiting.deadline = trio.current_time() + _KILL_SECONDS
                    for copy in job:
                        copy.tell("kill", "")
                await trio.sleep(_SHORTEST_PAUSE)

    async def run(self) -> None:
        reviewed_at = -math.inf
        while True:
            began, pause = trio.current_time(), float(_REVIEW_SECONDS)
            if self._is_on and self._copies:
                if began >= reviewed_at + _REVIEW_SECONDS:
                    reviewed_at = began
                    self._review()
                if (room := self._room()) >= 0:
                    pause = min(pause, room / _FASTEST_LEAK)
                elif (job := await self._furthest_over()) and self._room() < 0:
                    await self._end(job)
                    pause = 0
                else:
                    pause = _REST * min(trio.current_time() - began, 0.25)
            await trio.sleep(max(_SHORTEST_PAUSE, pause))
