"""The history, in a SQLite file of its own. Every method blocks, so each belongs in a thread.

A row is kept as JSON text, beside the columns that select it. SQLite joins a page of them into one
text, so a long listing takes almost none of the interpreter's time from picks.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from schedload._chooser.storage.bounded_file import BoundedFile, bytes_in_use

if TYPE_CHECKING:
    from schedload._model.messages import HistoryEvent, HistoryRow

FORMAT_VERSION = 1
FILENAME = "history.db"

_TABLES = """
CREATE TABLE jobs (
    id TEXT NOT NULL UNIQUE, batch TEXT, user TEXT, app TEXT, hosts TEXT, status INTEGER,
    started REAL, time REAL NOT NULL, row TEXT NOT NULL
);
CREATE INDEX jobs_by_time ON jobs (time);
CREATE INDEX jobs_by_batch ON jobs (batch) WHERE batch IS NOT NULL;
CREATE TABLE events (user TEXT, hosts TEXT, time REAL NOT NULL, row TEXT NOT NULL);
CREATE INDEX events_by_time ON events (time);
"""
# A row with a status is final. One without may be a guess, which a later row corrects.
_ADD_JOB = """
REPLACE INTO jobs SELECT :id, :batch, :user, :app, :hosts, :status, :started, :ended, :row
WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE id = :id AND status IS NOT NULL)
"""
_OLDEST = """
SELECT max(time) FROM (SELECT time FROM jobs UNION ALL SELECT time FROM events ORDER BY 1 LIMIT 100)
"""
_PAGE_ROWS = 500
_TRIMS_A_CALL = 50


class Query(NamedTuple):
    events: bool
    since: float
    until: float
    user: str | None = None
    app: str | None = None
    # Keys of hosts, any of which will do.
    hosts: tuple[str, ...] = ()


def _text(row: Mapping[str, object]) -> str:
    # The only bytes are the paths of logs.
    return json.dumps(
        row, separators=(",", ":"), default=lambda path: path.decode(errors="surrogateescape")
    )


def _words(hostnames: Iterable[str]) -> str:
    return f" {' '.join(dict.fromkeys(hostnames))} ".lower()


def _conditions(query: Query) -> tuple[str, list[object]]:
    tests: dict[str, object] = {"user = ?": query.user}
    if query.events:
        tests["time <= ?"] = query.until
    else:
        # The row of a batch as a whole is no job.
        tests["batch IS NOT id AND coalesce(started, time) <= ?"] = query.until
        tests["app = ?"] = query.app
    tests = {test: value for test, value in tests.items() if value is not None}
    on_host = " OR ".join(["instr(hosts, ?)"] * len(query.hosts)) or "1"
    values = [*tests.values(), *(_words([host]) for host in query.hosts)]
    return " AND ".join([*tests, f"({on_host})"]), values


class HistoryFile(BoundedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _TABLES, FORMAT_VERSION)

    def write(
        self, jobs: list[HistoryRow], events: list[HistoryEvent], oldest: float, max_size: int
    ) -> bool:
        """Add rows, and drop some of those past the bounds. Say whether there are more to drop."""
        with self._transaction(max_size) as (db, room):
            db.executemany(
                _ADD_JOB,
                ({**row, "hosts": _words(row["hostnames"]), "row": _text(row)} for row in jobs),
            )
            db.executemany(
                "INSERT INTO events VALUES (?, ?, ?, ?)",
                ((e["user"], _words([e["hostname"]]), e["time"], _text(e)) for e in events),
            )
            return self._trim(db, oldest, room)

    def _trim(self, db: sqlite3.Connection, oldest: float, max_size: int) -> bool:
        for _ in range(_TRIMS_A_CALL):
            (cut,) = db.execute(_OLDEST).fetchone()
            if cut is None:
                return False
            if bytes_in_use(db) <= max_size:
                cut = min(cut, oldest)
            statements = (f"DELETE FROM {table} WHERE time <= ?" for table in ("jobs", "events"))
            if not sum(db.execute(statement, [cut]).rowcount for statement in statements):
                return False
        return True

    def find(self, name: str) -> tuple[HistoryRow | None, str | None]:
        """The row with this id, and the user of a batch with it."""
        with self._reader() as db:
            found = db.execute("SELECT row FROM jobs WHERE id = ?", [name]).fetchone()
            in_batch = db.execute("SELECT user FROM jobs WHERE batch = ?", [name]).fetchone()
        row: Any = found and json.loads(found[0])
        for log in row["logs"] if row else ():
            log["path"] = log["path"].encode(errors="surrogateescape")
        return row, in_batch and in_batch[0]

    def page(self, query: Query) -> tuple[str, Query | None]:
        """The next rows, by the time of their end, as a JSON array; and the query for the rest."""
        table, (conditions, values) = "events" if query.events else "jobs", _conditions(query)
        with self._reader() as db:
            (end,) = db.execute(
                f"SELECT time FROM {table} WHERE time > ? ORDER BY time LIMIT 1 OFFSET ?",
                [query.since, _PAGE_ROWS],
            ).fetchone() or [float("inf")]
            (text,) = db.execute(
                f"SELECT group_concat(row) FROM (SELECT row FROM {table}"
                f" WHERE time >= ? AND time < ? AND {conditions} ORDER BY time)",
                [query.since, end, *values],
            ).fetchone()
        return f"[{text or ''}]", None if end == float("inf") else query._replace(since=end)
