"""Using a bounded file from threads, so that no pick waits for it or fails with it."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Callable
from typing import Generic, TypeVar

import trio

from schedload._chooser.storage.bounded_file import PROBLEMS, BoundedFile
from schedload._core.work import T
from schedload._model.errors import RefusedError, reason_of

File = TypeVar("File", bound=BoundedFile)

RETRY_SECONDS = 5
# Each damaged row is named once, up to this many.
_MOST_NAMED = 1000


class FileThreads(Generic[File]):
    """The base of the history and the usage log.

    `noun` names the file in messages. `problem` says why the last write failed.
    """

    def __init__(self, file: File, noun: str, note: Callable[[str, int], None]) -> None:
        self.problem: str | None = None
        self._file, self._title, self._note = file, f"{noun} {file.path}", note
        self._writing = trio.Lock()
        self._named: set[str] = set()
        # A limiter of its own, so that listings never keep the store waiting for a thread.
        self._readers = trio.CapacityLimiter(2)

    async def _write_in_thread(self, write: Callable[..., T], *arguments: object) -> T | None:
        """If it fails, set `problem` and return None."""
        try:
            result = await trio.to_thread.run_sync(write, *arguments)
        except PROBLEMS as error:
            problem = self._describe("write", error)
            if problem != self.problem:
                self._note(problem, logging.ERROR)
            self.problem = problem
            return None
        self._name_damage()
        if self.problem:
            self._note(f"{self._title} can be written again", logging.INFO)
        self.problem = None
        return result

    async def _read_in_thread(self, read: Callable[..., T], *arguments: object) -> T:
        try:
            return await trio.to_thread.run_sync(read, *arguments, limiter=self._readers)
        except PROBLEMS as error:
            raise RefusedError(self.problem or self._describe("read", error)) from None
        finally:
            self._name_damage()

    def paused(self) -> trio.Lock:
        """Nothing is written while the caller holds this."""
        return self._writing

    async def snapshot(self) -> sqlite3.Connection:
        return await self._read_in_thread(self._file.snapshot)

    async def close(self) -> None:
        async with self._writing:
            self._file.close()

    def _name_damage(self) -> None:
        while self._file.damage:
            text = self._file.damage.popleft()
            if text not in self._named and len(self._named) < _MOST_NAMED:
                self._named.add(text)
                self._note(f"in {self._title}, {text}", logging.WARNING)

    def _describe(self, verb: str, error: Exception) -> str:
        cause = reason_of(error)
        return (
            f"cannot {verb} {self._title}: {cause}. It is left as it is; make room"
            " for it, or move it away to start a new one"
        )
