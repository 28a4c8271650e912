"""An index of the history's jobs by their words, user, app, host, batch and failure.

It is a file of its own, made from the history alone. So it takes none of the history's room, is in
no backup, and is made again whenever it is missing, damaged or of another history.

An entry's key is the second at which its job ended, and then its row's number. So SQLite's
full-text index gives matches in order of time, and a page of them costs the same in any history.
"""

from __future__ import annotations

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from schedload._model.command_lines import program_of_job, without_env_values
from schedload._model.errors import RefusedError, reason_of
from schedload._model.search import labels_of, words_in

# Raise this when `_entry` changes, since an entry is removed by giving its words again.
_VERSION = 1
_TABLES = f"""
PRAGMA journal_mode = WAL; BEGIN;
CREATE VIRTUAL TABLE entries USING fts5(tags, public, private, content='', columnsize=0,
    tokenize=ascii);
CREATE TABLE mark (number INTEGER, id TEXT, oldest REAL);
INSERT INTO mark VALUES (0, '', 0);
PRAGMA user_version = {_VERSION}; COMMIT;
"""
_ADD = "INSERT INTO entries (rowid, tags, public, private) VALUES (?, ?, ?, ?)"
_REMOVE = "INSERT INTO entries (entries, rowid, tags, public, private) VALUES ('delete', ?,?,?,?)"
_ROW_BITS = 31
_LAST_SECOND = 2**32 - 1
ROWS_A_STEP = 2000

# A row's number, its time, and its JSON.
Stored = tuple[int, float, bytes]
STORED = "rowid, time, CAST(row AS BLOB)"
FAILED = "failed"


class Mark(NamedTuple):
    """The last row that is indexed, and the history's oldest time. They identify the history."""

    number: int = 0
    id: str = ""
    oldest: float = 0


def tag(kind: str, name: str) -> str:
    """One word, whatever the name holds."""
    return kind + name.encode(errors="replace").hex()


def search_for(phrase: str, reader: str | None) -> str:
    """Only the arguments of this user's commands are searched; with None, everyone's."""
    own = f" AND tags: {tag('u', reader)}" if reader is not None else ""
    return f'(public: "{phrase}"* OR (private: "{phrase}"*{own}))'


def _second(time: float) -> int:
    return int(min(max(0, time), _LAST_SECOND))


def _entry(number: int, time: float, text: bytes) -> tuple[int, str, str, str]:
    job = json.loads(text)
    command, batch, app = job.get("command", ""), job.get("batch"), job.get("app")
    tags = [tag("u", job["user"]), *(tag("h", host.lower()) for host in job["hostnames"])]
    tags += [tag("b", batch)] if batch else []
    tags += [tag("a", app)] if app else []
    tags += [FAILED] if job["status"] != 0 else []
    return (
        _second(time) << _ROW_BITS | number % 2**_ROW_BITS,
        " ".join(tags),
        words_in(f"{labels_of(job)} {program_of_job(command)}"),
        words_in(without_env_values(command)),
    )


def _entries(rows: Iterable[Stored]) -> list[tuple[int, str, str, str]]:
    """In order, which SQLite writes fastest. A listing names the rows that are damaged."""
    found = []
    for row in rows:
        try:
            found.append(_entry(*row))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            continue
    return sorted(found)


class HistoryIndex:
    """The thread that writes the history writes this. `history` is that thread's connection."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._mark = Mark()
        # At most this many rows are not indexed yet.
        self.behind = math.inf
        # Why the last use failed. The file has been removed, or will be at the next write.
        self.problem: str | None = None

    def _open(self) -> sqlite3.Connection:
        self._path.touch(0o600)
        self._db = db = sqlite3.connect(self._path, check_same_thread=False)
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            db.executescript(_TABLES)
        db.execute("PRAGMA synchronous = NORMAL")
        self._mark = Mark(*db.execute("SELECT * FROM mark").fetchone())
        if db.execute("PRAGMA user_version").fetchone()[0] != _VERSION:
            raise sqlite3.DatabaseError("it is another release's")
        return db

    def _discard(self) -> None:
        self.close()
        self._mark = Mark()
        for suffix in "", "-wal", "-shm":
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        """A failure costs only the index."""
        try:
            assert self._db
            with self._db:
                yield self._db
        except (sqlite3.Error, OSError) as error:
            self.problem = reason_of(error)
            self._discard()

    def _mark_in(self, history: sqlite3.Connection, number: int) -> Mark:
        last = "SELECT rowid, id FROM jobs WHERE rowid <= ? ORDER BY rowid DESC LIMIT 1"
        found = history.execute(last, [number]).fetchone()
        oldest = history.execute("SELECT min(time) FROM jobs WHERE time < ''").fetchone()[0]
        return Mark(found[0], found[1], oldest or 0) if found else Mark()

    def check(self, history: sqlite3.Connection) -> None:
        """Start afresh unless it is this history's. Call this before the history changes."""
        try:
            if not self._db and self._path.exists():
                self._open()
            now = self._mark_in(history, self._mark.number)
            is_sound = not self.problem and self._path.exists() and now[:2] == self._mark[:2]
            if is_sound and now.oldest >= self._mark.oldest:
                return
        except (sqlite3.Error, TypeError):
            pass
        self._discard()

    def _move_mark(self, history: sqlite3.Connection, number: int) -> None:
        if (mark := self._mark_in(history, number)) != self._mark:
            assert self._db
            self._db.execute("UPDATE mark SET number = ?, id = ?, oldest = ?", mark)
            self._mark = mark

    def follow(self, history: sqlite3.Connection, removed: list[Stored]) -> None:
        """The history has changed, and has lost these rows."""
        if self._db:
            with self._writing() as db:
                indexed = (row for row in removed if row[0] <= self._mark.number)
                db.executemany(_REMOVE, _entries(indexed))
                self._move_mark(history, self._mark.number)
        (last,) = history.execute("SELECT max(rowid) FROM jobs").fetchone()
        self.behind = (last or 0) - self._mark.number

    def extend(self, history: sqlite3.Connection) -> None:
        """Index some more rows. After a failure, this tries again from the start."""
        self.problem = None
        try:
            self._db or self._open()
        except (sqlite3.Error, OSError) as error:
            self.problem = reason_of(error)
            return self._discard()
        newer = f"SELECT {STORED} FROM jobs WHERE rowid > ? ORDER BY rowid LIMIT {ROWS_A_STEP}"
        if rows := history.execute(newer, [self._mark.number]).fetchall():
            with self._writing() as db:
                db.executemany(_ADD, _entries(rows))
                self._move_mark(history, rows[-1][0])
        self.follow(history, [])

    def matches(
        self, search: str, since: float, before: float, count: int, *, newest: bool
    ) -> tuple[list[int], float | None]:
        """The numbers of about `count` rows, and the time at which the others begin or end.

        Any thread may call this. It gives whole seconds, so some rows may be outside the period.
        """
        last, numbers, second = self._mark.number, list[int](), None
        if self.problem:
            raise self.failure()
        if not last:
            return [], None
        first = _second(since) << _ROW_BITS
        end = (math.ceil(min(max(0, before), _LAST_SECOND)) << _ROW_BITS) - 1
        keys = "SELECT rowid FROM entries WHERE entries MATCH ? AND rowid BETWEEN ? AND ?"
        keys += " ORDER BY rowid" + " DESC" * newest
        try:
            uri = f"{self._path.absolute().as_uri()}?mode=ro"
            with closing(sqlite3.connect(uri, uri=True)) as db:
                for (key,) in db.execute(keys, [search, first, end]):
                    if second is not None and len(numbers) >= count and key >> _ROW_BITS != second:
                        return numbers, second if newest else second + 1
                    second = key >> _ROW_BITS
                    # A key has only the low bits of its row's number, which is near the last.
                    half = 2 ** (_ROW_BITS - 1)
                    numbers.append(last + (key - last + half) % 2**_ROW_BITS - half)
        except sqlite3.Error as error:
            self.problem = reason_of(error)
            raise self.failure() from None
        return numbers, None

    def failure(self) -> RefusedError:
        return RefusedError(
            f"cannot use the history's index {self._path}: {self.problem}. The next search makes"
            " it again"
        )

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None
