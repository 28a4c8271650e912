"""Writing the meter's sums to usage.db in a thread, and reading them back."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from schedload._chooser.config import UsageSettings
from schedload._chooser.storage.file_threads import FileThreads
from schedload._chooser.storage.sqlite import Writes
from schedload._chooser.storage.usage_file import Progress, UsageFile
from schedload._chooser.storage.usage_query import UsageQuery
from schedload._chooser.timekeeper import Timekeeper
from schedload._core.features.metering.gaps import PROGRESS
from schedload._core.features.metering.sums import Key, Row, Sums

_HOSTS_A_WRITE = 1000
# The time of day of one sample may differ by this much between two writes.
_DRIFT_SECONDS = 1


class UsageLog(FileThreads[UsageFile]):
    """While the file cannot be written, the rows stay in `sums`, which bounds them."""

    def __init__(self, path: Path, note: Callable[[str, int], None], clock: Timekeeper) -> None:
        super().__init__(UsageFile(path), "the usage file", note)
        self.settings = UsageSettings()
        self.sums = Sums()
        # Held during a sample of the holds, and while their sums are saved.
        self.saving = trio.Lock()
        self._clock = clock
        self._has_more_to_thin = False

    def with_progress(self, saved: Writes, store_id: str) -> Writes:
        """A store's records. The file is written before the store, so its progress may be later."""
        written = self._file.progress(store_id)
        with suppress(TypeError, KeyError):  # One of the two is missing or damaged.
            stored = saved[PROGRESS]
            is_later = written["sampled_until"] > stored["sampled_until"] - _DRIFT_SECONDS
            if is_later and written["serial"] > stored["serial"]:
                return saved | {PROGRESS: written}
        return saved

    async def write(self, rows: list[tuple[Key, Row]], progress: Progress | None = None) -> bool:
        """Add the rows in one transaction. If that fails, set `problem` and return False."""
        # A write adds, so one that was cancelled could not be tried again.
        with trio.CancelScope(shield=True):
            async with self._writing:
                has_more = await self._write_in_thread(
                    self._file.write, rows, self._clock.aged(), self.settings, progress
                )
        self._has_more_to_thin = bool(has_more)
        return has_more is not None

    async def write_hosts(self, names: Container[str] = ()) -> None:
        """Write the hosts' own totals: of those with these keys, or of all."""
        sums = self.sums
        keys = [key for key in sums.hosts if not names or key[0][1] in names]
        for start in range(0, len(keys), _HOSTS_A_WRITE):
            some = keys[start : start + _HOSTS_A_WRITE]
            rows = [(key, sums.hosts.pop(key)) for key in some if key in sums.hosts]
            if not await self.write(rows):
                return sums.put_back(sums.hosts, rows)

    async def tidy(self) -> None:
        """Finish what earlier writes left: thinning, and emptying the write-ahead log."""
        if self._file.is_behind_log:
            await self.write([])
        while self._has_more_to_thin:
            await trio.lowlevel.checkpoint()
            await self.write([])

    async def read(self, query: UsageQuery) -> list[tuple[Any, ...]]:
        if "host" in query.names:
            await self.write_hosts(query.names["host"])
        if self._file.is_missing:
            await self.write([])
        return await self._read_in_thread(self._file.read, query, trio.from_thread.check_cancelled)
