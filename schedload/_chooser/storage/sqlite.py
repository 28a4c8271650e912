"""The chooser's store: msgpack records by text key, in SQLite."""

from __future__ import annotations

import logging
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

import msgpack
import trio

from schedload._chooser.startup import NotYetError
from schedload._core.store_format import check_version, unpack
from schedload._model.backups import STORE
from schedload._model.errors import RefusedError, UsageError
from schedload._model.messages import Room

log = logging.getLogger(__name__)

_TABLE = "CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID"
# As bytes, so that one damaged row cannot stop the reading of the others.
_ROWS = "SELECT CAST(key AS BLOB), CAST(value AS BLOB) FROM records"
_PAGE_RECORDS = 500
# Handing a sync to a thread costs about this much, so a quicker one is done in the event loop.
_QUICK_SYNC_SECONDS = 0.0005
# fdatasync skips the file's times, as SQLite does. macOS has only fsync.
_sync_data = getattr(os, "fdatasync", os.fsync)

Writes = dict[str, Any]
# Records as they are stored. None deletes one.
Packed = dict[str, bytes | None]


def packed(changes: Writes) -> Packed:
    return {key: None if value is None else msgpack.packb(value) for key, value in changes.items()}


def _write_packed(db: sqlite3.Connection, records: Packed) -> None:
    for key, value in records.items():
        if value is None:
            db.execute("DELETE FROM records WHERE key = ?", (key,))
        else:
            db.execute("REPLACE INTO records VALUES (?, ?)", (key, value))


class Store(Protocol):
    @property
    def problem(self) -> str | None:
        """Why it cannot be written, while that lasts."""

    async def room(self) -> Room | None:
        """How full it is, if that is known."""

    def submit(self, changes: Writes, *, durable: bool) -> None:
        """Begin writing. None deletes a record."""

    async def settled(self) -> None:
        """Return once all that was submitted is safe, or raise an Error."""


def cannot_write(cause: object) -> str:
    return f"the chooser cannot write its store: {cause}"


class NoStore:
    """For a chooser that lives inside one command."""

    problem = None

    async def room(self) -> Room | None:
        return None

    def submit(self, changes: Writes, *, durable: bool) -> None:
        changes.clear()

    async def settled(self) -> None:
        await trio.lowlevel.checkpoint()


class SqliteStore:
    """Writes reach the kernel at once, which survives `kill -9`. Only a durable one waits for
    the disk: in a thread unless the disk is quick, so that other requests go on meanwhile."""

    def __init__(self, folder: str) -> None:
        self._path = Path(folder, STORE)
        self._unwritten: Writes = {}
        self._problem: str | None = None
        self._sync_problem: str | None = None
        self._durable_writes = self._synced_writes = 0
        self._syncing = trio.Lock()
        # The write-ahead log, which SQLite keeps in place until it closes.
        self._log: int | None = None
        # A moving average. One slow sync sends many more to the thread.
        self._sync_seconds = 2 * _QUICK_SYNC_SECONDS
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)
            self._db = sqlite3.connect(self._path, isolation_level=None, timeout=1)
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                f" PRAGMA synchronous = NORMAL; {_TABLE}"
            )
            rows = self._db.execute(_ROWS)
            self.saved: Writes = {
                key.decode(errors="replace"): unpack(value or b"") for key, value in rows
            }
        except OSError as error:
            raise UsageError(
                f"cannot keep a store in {folder}: {error.strerror}; name another with --state-dir"
            ) from None
        except sqlite3.OperationalError as error:
            problem = f"cannot open {self._path}: {error}"
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                self._db.close()  # A later try must not meet this connection's own lock.
                raise NotYetError(f"{problem}; is another slchoosed using it?") from None
            raise UsageError(problem) from None
        except sqlite3.Error as error:
            raise UsageError(
                f"the store {self._path} is damaged: {error}. It is left as it is; move it away"
                " to start without its holds and track records"
            ) from None
        check_version(self.saved, self._path)

    @property
    def problem(self) -> str | None:
        cause = self._problem or self._sync_problem
        return cause and cannot_write(cause)

    async def room(self) -> Room | None:
        try:
            disk = await trio.to_thread.run_sync(shutil.disk_usage, self._path.parent)
        except OSError:
            return None
        # The total would include the blocks that only root may use.
        return {"used": disk.used, "limit": disk.used + disk.free or None}

    async def pages(self) -> AsyncIterator[Packed]:
        """Every record, a few at a time. One that changes meanwhile may come in either state."""
        unwritten = packed(self._unwritten)
        with closing(self._db.execute(_ROWS)) as cursor:
            while rows := cursor.fetchmany(_PAGE_RECORDS):
                yield {key.decode(errors="replace"): value or b"" for key, value in rows}
        yield unwritten

    async def records(self) -> Packed:
        return {key: value async for page in self.pages() for key, value in page.items()}

    def submit(self, changes: Writes, *, durable: bool) -> None:
        self._unwritten.update(changes)
        if durable:
            self._durable_writes += 1
        if self._problem is None:
            self._write()

    def _write(self) -> None:
        db, several = self._db, len(self._unwritten) > 1
        try:
            if several:
                db.execute("BEGIN")
            _write_packed(db, packed(self._unwritten))
            if several:
                db.execute("COMMIT")
        except sqlite3.Error as error:
            db.rollback()
            if self._problem is None:
                log.error("cannot write %s: %s; holds that need it are refused", self._path, error)
            self._problem = str(error)
            return
        self._unwritten.clear()
        if self._problem:
            log.info("%s can be written again", self._path)
            self._problem = None

    def retry(self) -> None:
        if self._unwritten:
            self._write()

    async def settled(self) -> None:
        self.retry()
        if self._problem:
            raise RefusedError(self.problem, cause="no_store")
        wanted = self._durable_writes
        if self._synced_writes < wanted and self._sync_seconds < _QUICK_SYNC_SECONDS:
            self._sync_log()
            self._synced_writes = wanted
        elif self._synced_writes < wanted:
            async with self._syncing:
                if self._synced_writes < wanted:
                    covered = self._durable_writes
                    await trio.to_thread.run_sync(self._sync_log)
                    self._synced_writes = max(covered, self._synced_writes)

    def _sync_log(self) -> None:
        # This is all that `synchronous = FULL` would add, and any thread can do it.
        began = time.perf_counter()
        try:
            if self._log is None:
                self._log = os.open(f"{self._path}-wal", os.O_RDONLY)
            _sync_data(self._log)
        except OSError as error:
            self._sync_problem = error.strerror
            raise RefusedError(cannot_write(error.strerror), cause="no_store") from None
        self._sync_problem = None
        self._sync_seconds += (time.perf_counter() - began - self._sync_seconds) / 10

    def close(self) -> None:
        self.retry()
        self._db.close()
        if self._log is not None:
            os.close(self._log)


class StoreCopy:
    """A new file in the format of chooser.db, which a thread writes. Closing does not sync it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch(0o600)
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_TABLE}")

    async def add(self, records: Packed) -> None:
        def write() -> None:
            with self._db:
                _write_packed(self._db, records)

        await trio.to_thread.run_sync(write)

    async def add_pages(self, pages: AsyncIterator[Packed]) -> None:
        async for page in pages:
            await self.add(page)

    def close(self) -> None:
        self._db.close()
