"""Writing the meter's sums to usage.db in a thread, and reading them back."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import trio

from schedload._chooser.config import UsageSettings
from schedload._chooser.storage.file_threads import RETRY_SECONDS, FileThreads
from schedload._chooser.storage.usage_file import UsageFile
from schedload._chooser.storage.usage_query import UsageQuery
from schedload._chooser.timekeeper import Timekeeper
from schedload._core.features.metering.sums import Key, Row, Sums, take

_WRITE_SECONDS = 30
_HOSTS_SECONDS = 300
_ROWS_A_WRITE = 1000


class UsageLog(FileThreads[UsageFile]):
    """While the file cannot be written, the rows stay in `sums`, which bounds them."""

    def __init__(self, path: Path, note: Callable[[str, int], None], clock: Timekeeper) -> None:
        super().__init__(UsageFile(path), "the usage file", note)
        self.settings = UsageSettings()
        self.sums = Sums()
        self._clock = clock
        # Taken from `sums`, and not written yet.
        self._taken: list[tuple[Key, Row]] = []
        self._has_more_to_thin = False

    async def keep_writing(self) -> None:
        hosts_at = trio.current_time() + _HOSTS_SECONDS
        try:
            while True:
                if with_hosts := trio.current_time() >= hosts_at:
                    hosts_at = trio.current_time() + _HOSTS_SECONDS
                await self.write(with_hosts=with_hosts)
                while self._has_more_to_thin:
                    await self.write(with_hosts=False)
                await trio.sleep(RETRY_SECONDS if self.problem else _WRITE_SECONDS)
        finally:
            with trio.CancelScope(shield=True):
                await self.write(with_hosts=True)
                self._file.close()

    async def write(self, *, with_hosts: bool) -> None:
        """Write all that has been summed, or set `problem`."""
        async with self._writing:
            for rows in [self.sums.others, self.sums.hosts] if with_hosts else [self.sums.others]:
                # Rows that an earlier write left take one more write.
                for _ in range((2 if self._taken else 1) + len(rows) // _ROWS_A_WRITE):
                    self._taken = self._taken or take(rows, _ROWS_A_WRITE)
                    # A write adds, so one that was cancelled could not be tried again.
                    with trio.CancelScope(shield=True):
                        await self._write_taken()
                    if self.problem:
                        return

    async def _write_taken(self) -> None:
        has_more = await self._write_in_thread(
            self._file.write, self._taken, self._clock.aged(), self.settings
        )
        self._has_more_to_thin = bool(has_more)
        if not self.problem:
            self._taken = []

    async def read(self, query: UsageQuery) -> list[tuple[Any, ...]]:
        if hosts := query.names.get("host"):
            self.sums.hasten(hosts)
        await self.write(with_hosts=hosts == ())
        return await self._read_in_thread(self._file.read, query, trio.from_thread.check_cancelled)
