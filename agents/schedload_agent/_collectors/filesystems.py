"""Space on the file systems that the site chose."""

from __future__ import annotations

from dataclasses import dataclass

import psutil
import trio

from schedload._model.units import MB
from schedload_agent._collectors.fault_log import FaultLog
from schedload_agent._collectors.rounding import steady
from schedload_agent._collectors.worker_thread import WorkerThread
from schedload_agent._state import HostState, Rank, Source

POLL_SECONDS = 10
ANSWER_SECONDS = 5


@dataclass(frozen=True)
class Filesystem:
    name: str
    path: str


async def report_filesystem(filesystem: Filesystem, state: HostState) -> None:
    """Keep one file system's fields up to date. They are missing while it does not answer."""
    source = Source("dynamic", Rank.MEASURED, filesystem)
    worker, fault_log = WorkerThread(), FaultLog(f"file system {filesystem.path}")
    size, free, pct = (f"fs_{filesystem.name}_{suffix}" for suffix in ("size", "free", "pct"))
    try:
        while True:
            try:
                usage = await worker.call(
                    lambda: psutil.disk_usage(filesystem.path), ANSWER_SECONDS
                )
            except OSError as error:
                fault_log.note(fault := error.strerror or str(error))
                text = f"file system {filesystem.path} fails: {fault}"
                state.publish_fault(source, "file_system", text)
                state.publish(source, {})
            else:
                fault_log.note("")
                state.clear_fault(source)
                rounded = steady(state.fields_of(source).get(free), usage.free, MB, fraction=0.001)
                state.publish(source, {size: usage.total, free: rounded, pct: round(usage.percent)})
            await trio.sleep(POLL_SECONDS)
    finally:
        state.publish(source, {})
        state.clear_fault(source)
