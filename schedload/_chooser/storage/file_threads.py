"""Using a bounded file from threads, so that no pick waits for it or fails with it."""

from __future__ import annotations

import logging
from collections.abc import Callable

import trio

from schedload._chooser.storage.bounded_file import PROBLEMS
from schedload._core.work import T
from schedload._model.errors import RefusedError

RETRY_SECONDS = 5


class FileThreads:
    """`title` names the file in messages. `problem` says why the last write failed."""

    def __init__(self, title: str, note: Callable[[str, int], None]) -> None:
        self.problem: str | None = None
        self._title, self._note = title, note
        # Its own, so that listings never keep the store waiting for a thread.
        self._readers = trio.CapacityLimiter(2)

    async def write(self, write: Callable[..., T], *arguments: object) -> T | None:
        """If it fails, set `problem` and return None."""
        try:
            result = await trio.to_thread.run_sync(write, *arguments)
        except PROBLEMS as error:
            problem = self._describe("write", error)
            if problem != self.problem:
                self._note(problem, logging.ERROR)
            self.problem = problem
            return None
        if self.problem:
            self._note(f"{self._title} can be written again", logging.INFO)
        self.problem = None
        return result

    async def read(self, read: Callable[..., T], *arguments: object) -> T:
        try:
            return await trio.to_thread.run_sync(read, *arguments, limiter=self._readers)
        except PROBLEMS as error:
            raise RefusedError(self.problem or self._describe("read", error)) from None

    def _describe(self, verb: str, error: Exception) -> str:
        cause = getattr(error, "strerror", None) or error
        return (
            f"cannot {verb} {self._title}: {cause}. It is left as it is; make room"
            " for it, or move it away to start a new one"
        )
