"""Space on the file systems that the site chose."""

from __future__ import annotations

from dataclasses import dataclass

import psutil
import trio

from schedload._model.units import MB
from schedload_agent._collectors.probe import Probe, Trouble
from schedload_agent._collectors.rounding import steady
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
    probe, trouble = Probe(), Trouble(f"file system {filesystem.path}")
    size, free, pct = (f"fs_{filesystem.name}_{suffix}" for suffix in ("size", "free", "pct"))
    try:
        while True:
            try:
                usage = await probe.call(lambda: psutil.disk_usage(filesystem.path), ANSWER_SECONDS)
            except OSError as error:
                trouble.note(error.strerror or str(error))
                state.publish(source, {})
            else:
                trouble.note("")
                rounded = steady(state.fields_of(source).get(free), usage.free, MB, fraction=0.001)
                state.publish(source, {size: usage.total, free: rounded, pct: round(usage.percent)})
            await trio.sleep(POLL_SECONDS)
    finally:
        state.publish(source, {})
