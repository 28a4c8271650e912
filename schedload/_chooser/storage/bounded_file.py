"""A SQLite file of records about the past, which has a limit on its size and may be moved away."""

from __future__ import annotations

import os
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

PROBLEMS = (sqlite3.Error, OSError, ValueError)

_PAGE_BYTES = 4096


def bytes_in_use(db: sqlite3.Connection) -> int:
    pages: list[int] = [db.execute(f"PRAGMA {n}_count").fetchone()[0] for n in ("page", "freelist")]
    return (pages[0] - pages[1]) * _PAGE_BYTES


class BoundedFile:
    """One thread at a time may write, and any may read. A failure is one of PROBLEMS."""

    def __init__(self, path: Path, tables: str, version: int) -> None:
        self.path = path
        # What any thread has found wrong with single rows, until someone takes it to report it.
        self.damage: deque[str] = deque(maxlen=100)
        self._tables, self._version = tables, version
        self._writer: sqlite3.Connection | None = None
        self._inode = 0

    def _check_version(self, db: sqlite3.Connection) -> None:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version != self._version:
            raise ValueError(f"it has format {version}, and this slchoosed reads {self._version}")

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o600)
        db = sqlite3.connect(self.path, timeout=1, check_same_thread=False)
        try:
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.executescript(
                    f"PRAGMA auto_vacuum = FULL; BEGIN; {self._tables}"
                    f" PRAGMA user_version = {self._version}; COMMIT;"
                )
            self._check_version(db)
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        except BaseException:
            db.close()
            raise
        self._inode = self.path.stat().st_ino
        return db

    @contextmanager
    def _transaction(self, max_size: int) -> Iterator[tuple[sqlite3.Connection, int]]:
        """Yield the connection, and how much of `max_size` the tables may take."""
        if not (os.path.exists(self.path) and self.path.stat().st_ino == self._inode):
            self.close()  # It has been moved away.
        self._writer = db = self._writer or self._open()
        try:
            # The write-ahead log gets an eighth of the room.
            log_bytes = min(max_size // 8, 1000 * _PAGE_BYTES)
            db.execute(f"PRAGMA wal_autocheckpoint = {log_bytes // _PAGE_BYTES // 2}")
            db.execute(f"PRAGMA journal_size_limit = {log_bytes}")
            with db:
                yield db, max_size - log_bytes
        except sqlite3.Error:
            self.close()
            raise

    def _reader(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro", uri=True))

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
