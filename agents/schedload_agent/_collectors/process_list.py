"""The notable processes, as `rschedule top` and `loads` show them."""

from __future__ import annotations

import heapq
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from schedload._model.command_lines import words_without_env_values
from schedload._model.units import MB
from schedload._system.peers import account_name
from schedload_agent._collectors.procfs import Process, ProcessKey, ProcessTable
from schedload_agent._collectors.trees import FixedLoad

NOTABLE_PCTCPU = 3
MAX_ROWS = 200
MAX_COMMAND = 256
# Of the other processes, this many of the largest are listed, if they have this much memory.
LARGE_ROWS, LARGE_BYTES = 5, 64 * MB
# CPU time comes in ticks of 10 ms, so a percentage taken over less than this is mostly noise.
SHORTEST_SPAN_SECONDS = 1


class Listing(NamedTuple):
    rows: dict[ProcessKey, dict[str, Any]]
    large: list[dict[str, Any]]
    total_rss: int
    total_size: int


class _Baseline(NamedTuple):
    taken_at: float
    cpu_seconds: dict[ProcessKey, float]


def command_line(table: ProcessTable, process: Process) -> str:
    """This may block on a stuck process."""
    program, *arguments = table.arguments(process.pid)[:MAX_COMMAND] or [b""]
    # With no name in front, the first argument would be shown to others as the program.
    words = (word[:MAX_COMMAND] for word in (program.lstrip() or process.name, *arguments))
    text = " ".join(words_without_env_values(word.decode(errors="replace") for word in words))
    return text.rstrip()[:MAX_COMMAND]


class ProcessLister:
    """`scan` may block on a stuck process or a directory server, so it belongs in a thread."""

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._older = self._newer = _Baseline(float("-inf"), {})

    def scan(
        self, fixed: Mapping[ProcessKey, FixedLoad], comments: Mapping[ProcessKey, str]
    ) -> Listing:
        now = time.monotonic()
        processes = {one.pid: one for one in self._table.all_processes() if not one.ended}
        if now - self._newer.taken_at >= SHORTEST_SPAN_SECONDS:
            latest = _Baseline(now, {one.key: one.cpu_seconds for one in processes.values()})
            self._older, self._newer = self._newer, latest
        notable = []
        for process in processes.values():
            pctcpu, key = self._pctcpu(process, now), process.key
            if pctcpu >= NOTABLE_PCTCPU or key in fixed or key in comments:
                notable.append((key in fixed, key in comments, pctcpu, process))
        name_of = cache(account_name)

        def described(chosen: Iterable[Process]) -> Iterator[tuple[ProcessKey, dict[str, Any]]]:
            for process in chosen:
                if (uid := self._table.uid(process.pid)) is None:
                    continue
                row = self._row(process, name_of(uid), self._pctcpu(process, now))
                if comment := _inherited_comment(process, processes, comments):
                    row["comment"] = comment
                if process.key in fixed:
                    row["fixed_load"], req_host = fixed[process.key]
                    row |= {"req_host": req_host} if req_host else {}
                yield process.key, row

        rows = dict(described(entry[-1] for entry in sorted(notable, reverse=True)[:MAX_ROWS]))
        large = (
            one for one in processes.values() if one.resident >= LARGE_BYTES and one.key not in rows
        )
        largest = heapq.nlargest(LARGE_ROWS, large, key=attrgetter("resident"))
        return Listing(
            rows,
            [row for _, row in described(largest)],
            total_rss=sum(process.resident for process in processes.values()),
            total_size=sum(process.size for process in processes.values()),
        )

    def _pctcpu(self, process: Process, now: float) -> float:
        before = self._older.cpu_seconds.get(process.key)
        if before is not None:
            return 100 * max(0, process.cpu_seconds - before) / (now - self._older.taken_at)
        if not process.cpu_seconds:
            return 0
        return 100 * process.cpu_seconds / max(SHORTEST_SPAN_SECONDS, self._table.age(process))

    def _row(self, process: Process, user: str, pctcpu: float) -> dict[str, Any]:
        return {
            "pid": process.pid,
            "user": user,
            "nice": process.nice,
            "mem": process.resident,
            "state": process.state,
            "cpu_time": round(process.cpu_seconds, 1),
            "pctcpu": round(pctcpu, 1),
            "command": command_line(self._table, process),
        }


def _inherited_comment(
    process: Process, processes: Mapping[int, Process], comments: Mapping[ProcessKey, str]
) -> str | None:
    seen = set()  # The table is not read in one instant, so a reused PID can make a loop.
    ancestor: Process | None = process
    while ancestor and ancestor.pid not in seen:
        if ancestor.key in comments:
            return comments[ancestor.key]
        seen.add(ancestor.pid)
        ancestor = processes.get(ancestor.parent)
    return None
