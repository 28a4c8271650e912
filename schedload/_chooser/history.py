"""Gathering ended jobs and events, and writing them in a thread, so that no pick waits for that."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, cast
from weakref import WeakValueDictionary

import trio

from schedload._chooser.config import HistorySettings
from schedload._chooser.storage.file_threads import RETRY_SECONDS, FileThreads
from schedload._chooser.storage.history_file import PAGE_ROWS, HistoryFile, HistoryQuery
from schedload._chooser.storage.history_index import ROWS_A_STEP
from schedload._chooser.timekeeper import Timekeeper
from schedload._model.errors import RefusedError
from schedload._model.messages import HistoryEvent, HistoryRow
from schedload._model.sentences import times_in

_WRITE_SECONDS = 0.5
_TRIM_SECONDS = 60
_ROWS_A_WRITE = 500
# While the file cannot be written, this many of the latest jobs, and of events, are kept.
_MOST_UNWRITTEN = 20_000


class History(FileThreads[HistoryFile]):
    """`forget` is given the id of each job that the store need no longer keep."""

    def __init__(
        self,
        path: Path,
        note: Callable[[str, int], None],
        forget: Callable[[str], None],
        clock: Timekeeper,
    ) -> None:
        super().__init__(HistoryFile(path), "the history", note)
        self.settings = HistorySettings()
        self._forget, self._clock = forget, clock
        self._jobs: dict[str, HistoryRow] = {}
        self._events: deque[HistoryEvent] = deque(maxlen=_MOST_UNWRITTEN)
        self._trim_at = 0.0
        self._awaited: WeakValueDictionary[str, trio.Event] = WeakValueDictionary()

    def add(self, row: HistoryRow) -> None:
        if row["status"] is None and self._jobs.get(row["id"], row)["status"] is not None:
            return  # As in the file, a row with a status is final.
        self._jobs[row["id"]] = row
        if len(self._jobs) > _MOST_UNWRITTEN:
            self._done_with(next(iter(self._jobs.values())))
        if (ended := self._awaited.pop(row["id"], None)) is not None:
            ended.set()

    def add_event(self, event: str, hostname: str, user: str | None = None, text: str = "") -> None:
        row = {"time": self._clock.wall(), "event": event, "hostname": hostname, "user": user}
        self._events.append(cast("HistoryEvent", row | {"text": text, **times_in(text)}))

    def _done_with(self, row: HistoryRow) -> None:
        if self._jobs.get(row["id"]) is row:
            del self._jobs[row["id"]]
            self._forget(row["id"])

    async def await_ending(self, name: str, seconds: float) -> None:
        with trio.move_on_after(seconds):
            ended = self._awaited.setdefault(name, trio.Event())
            await ended.wait()

    async def keep_writing(self) -> None:
        try:
            while True:
                is_due = self._file.is_behind_log or trio.current_time() >= self._trim_at
                if self._jobs or self._events or is_due:
                    await self.write()
                # A query that needs the index adds the last rows to it.
                index = self._file.index
                if index.behind >= ROWS_A_STEP and not (self.problem or index.problem):
                    await self._extend_index()
                else:
                    await trio.sleep(RETRY_SECONDS if self.problem else _WRITE_SECONDS)
        finally:
            with trio.CancelScope(shield=True):
                await self.write()
                await self.close()

    async def write(self) -> None:
        """Write all that has been gathered, or set `problem`."""
        async with self._writing:
            for _ in range(1 + max(len(self._jobs), len(self._events)) // _ROWS_A_WRITE):
                # Cancelling would lose the events that were taken out for this write.
                with trio.CancelScope(shield=True):
                    await self._write_some()
                if self.problem:
                    return

    async def _write_some(self) -> None:
        jobs = list(islice(self._jobs.values(), _ROWS_A_WRITE))
        events = [self._events.popleft() for _ in range(min(len(self._events), _ROWS_A_WRITE))]
        bounds = self._clock.aged() - self.settings.max_age, self.settings.max_size
        self._trim_at = trio.current_time() + _TRIM_SECONDS
        if await self._write_in_thread(self._file.write, jobs, events, *bounds) or self.problem:
            self._trim_at = 0
        if self.problem:
            self._events.extendleft(reversed(events))
            return
        for row in jobs:
            self._done_with(row)

    async def _extend_index(self) -> None:
        async with self._writing:
            if not self.problem:
                await self._write_in_thread(self._file.extend_index)

    async def _is_indexed(self, *, must_be: bool) -> bool:
        """Index the last few rows. If many are left, do them only if it `must_be`."""
        index = self._file.index
        if not must_be and (index.problem or index.behind > ROWS_A_STEP):
            return False
        while index.behind or index.problem:
            await self._extend_index()
            if must_be and index.problem:
                raise index.failure()
            if must_be and self.problem:
                raise RefusedError(self.problem)
            if index.problem or self.problem:
                return False
        return True

    async def page(self, query: HistoryQuery) -> tuple[str, HistoryQuery | None]:
        """The next page that has rows, unless it is the last; and the query for the rest."""
        await self.write()
        if query.ids or query.family or query.name:
            return await self._read_in_thread(self._file.by_id, query), None
        if query.for_the_index:
            query = query._replace(is_indexed=await self._is_indexed(must_be=bool(query.search)))
        while True:
            text, rest = await self._read_in_thread(self._file.page, query)
            if text != "[]" or rest is None:
                return text, rest
            query = rest._replace(limit=PAGE_ROWS)

    async def figures(self, since: float, until: float, name: str | None) -> dict[str, Any]:
        await self.write()
        return await self._read_in_thread(self._file.figures, since, until, name)

    async def find(
        self, name: str, *, of_last_try: bool = False
    ) -> tuple[HistoryRow | None, str | None]:
        """The row of a job or a batch, if it has one; and the user of a batch with that id."""
        if (row := self._jobs.get(name)) and not (of_last_try and row["status"] != 0):
            return row, None
        await self.write()
        row, batch_user = await self._read_in_thread(self._file.find, name, of_last_try)
        return row if row and row["id"] != name else self._jobs.get(name, row), batch_user
