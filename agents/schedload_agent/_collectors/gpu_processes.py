"""The user, command and jobs of the processes that NVML lists."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from schedload._system.peers import account_name
from schedload_agent._collectors.process_list import MAX_ROWS, command_line
from schedload_agent._collectors.procfs import Process, ProcessKey, ProcessTable
from schedload_agent._collectors.worker_thread import WorkerThread

# The GPUs' fields are delayed by up to this long. A slower look-up goes in a later report.
LOOK_UP_SECONDS = 0.5
# Keeps the list well inside a frame, although any number of jobs may watch one process.
MAX_JOBS = 16

Row = dict[str, Any]


class GpuProcessLister:
    def __init__(self, table: ProcessTable, jobs_of: Callable[[ProcessKey], list[str]]) -> None:
        self._table = table
        self._jobs_of = jobs_of
        self._worker = WorkerThread()
        # A process is looked up once, so one that gets stuck later blocks no look-up.
        self._details: dict[ProcessKey, Row] = {}

    async def describe(self, rows: list[Row]) -> list[Row]:
        """The largest of `rows`, with what can be seen of their processes."""
        rows = sorted(rows, key=lambda row: (-row.get("mem", 0), row["pid"]))[:MAX_ROWS]
        seen = {row["pid"]: one for row in rows if (one := self._table.process(row["pid"]))}
        old = self._details
        self._details = {one.key: old[one.key] for one in seen.values() if one.key in old}
        if new := [one for one in seen.values() if one.key not in self._details]:
            with suppress(TimeoutError):
                await self._worker.call(partial(self._look_up, new), LOOK_UP_SECONDS)
        described = []
        for row in sorted(rows, key=lambda row: (row["gpu"], row["pid"])):
            if process := seen.get(row["pid"]):
                row = row | self._details.get(process.key, {})
                if jobs := self._jobs_of(process.key):
                    row["jobs"] = jobs[:MAX_JOBS]
            described.append(row)
        return described

    def _look_up(self, processes: list[Process]) -> None:
        """This may block on a stuck process or a directory server."""
        name_of = cache(account_name)
        for process in processes:
            if (uid := self._table.uid(process.pid)) is not None:
                command = command_line(self._table, process)
                self._details[process.key] = {"user": name_of(uid), "command": command}
