"""A SQLite file of records about the past, which has a limit on its size and may be moved away.

The write-ahead log is emptied into the file after each write, so the file alone holds every row.
"""

from __future__ import annotations

import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

PROBLEMS = (sqlite3.Error, OSError, ValueError)

_PAGE_BYTES = 4096
_BUSY_SECONDS = 1


def bytes_in_use(db: sqlite3.Connection) -> int:
    pages: list[int] = [db.execute(f"PRAGMA {n}_count").fetchone()[0] for n in ("page", "freelist")]
    return (pages[0] - pages[1]) * _PAGE_BYTES


def check_sound(path: Path) -> None:
    with closing(sqlite3.connect(path)) as db:
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(f"{path.name} is damaged: {verdict.splitlines()[-1]}")


def copy_snapshot(snapshot: sqlite3.Connection, path: Path) -> None:
    """The copy is checked, so that a damaged file never takes the place of a good backup."""
    with closing(sqlite3.connect(path)) as copy:
        copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        snapshot.backup(copy)
    check_sound(path)


class BoundedFile:
    """One thread at a time may write, and any may read. A failure is one of PROBLEMS."""

    def __init__(self, path: Path, tables: str, version: int) -> None:
        self.path = path
        # What any thread has found wrong with single rows, until someone takes it to report it.
        self.damage: deque[str] = deque(maxlen=100)
        self._tables, self._version = tables, version
        self._writer: sqlite3.Connection | None = None
        self._inode = 0
        # Whether rows are still only in the log, because a reader was using the file.
        self.is_behind_log = False

    @property
    def is_missing(self) -> bool:
        """Whether the path leads to no file, or to another than the one that was last written."""
        try:
            return self.path.stat().st_ino != self._inode
        except OSError:
            return True

    def _empty_log(self, db: sqlite3.Connection) -> None:
        self.is_behind_log = True
        db.execute("PRAGMA busy_timeout = 0")
        self.is_behind_log = bool(db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
        db.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    def _leave_moved_file(self, db: sqlite3.Connection) -> None:
        """The log keeps its name when the file is moved, so the next file must not find it."""
        if self.is_behind_log:
            self._empty_log(db)
        if self.is_behind_log:
            raise sqlite3.OperationalError("the file that was moved away is still being read")
        self.close()
        for suffix in "-wal", "-shm":
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def _check_version(self, db: sqlite3.Connection) -> None:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version != self._version:
            raise ValueError(f"it has format {version}, and this slchoosed reads {self._version}")

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(0o600)
        db = sqlite3.connect(self.path, timeout=_BUSY_SECONDS, check_same_thread=False)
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
        if self._writer and self.is_missing:
            self._leave_moved_file(self._writer)
        self._writer = db = self._writer or self._open()
        try:
            # The write-ahead log gets an eighth of the room.
            log_bytes = min(max_size // 8, 1000 * _PAGE_BYTES)
            with db:
                yield db, max_size - log_bytes
        except sqlite3.Error:
            self.close()
            raise
        with suppress(sqlite3.Error):  # The rows are safe in the log, and must not be added again.
            self._empty_log(db)

    def _reader(self) -> closing[sqlite3.Connection]:
        uri = f"{self.path.absolute().as_uri()}?mode=ro"
        return closing(sqlite3.connect(uri, uri=True, check_same_thread=False))

    def check_version(self) -> None:
        with closing(sqlite3.connect(self.path)) as db:
            self._check_version(db)

    def snapshot(self) -> sqlite3.Connection:
        """A connection that goes on seeing the file as it is now. The caller closes it."""
        with ExitStack() as cleanups:
            db = cleanups.enter_context(self._reader())
            db.execute("BEGIN")
            self._check_version(db)
            cleanups.pop_all()
        return db

    def close(self) -> None:
        if self._writer:
            with suppress(sqlite3.Error):  # Closing does not do this for a file that was moved.
                self._empty_log(self._writer)
            self._writer.close()
            self._writer = None
