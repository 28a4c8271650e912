"""The history, in a SQLite file of its own. Every method blocks, so each belongs in a thread.

A row is kept as JSON text, beside the columns that select it. SQLite joins a page of them into one
text, so a long listing takes almost none of the interpreter's time from picks. For the same reason,
SQLite groups a page's rows by their keys and types, and Python checks only one row of each group.
"""

from __future__ import annotations

import json
import math
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from schedload._chooser.storage.bounded_file import BoundedFile, bytes_in_use
from schedload._chooser.storage.history_index import (
    FAILED,
    STORED,
    HistoryIndex,
    Stored,
    search_for,
    tag,
)
from schedload._core.store_format import ended_job
from schedload._model.messages import HistoryEvent, HistoryRow
from schedload._model.stored import (
    Complain,
    IfPresent,
    OrElse,
    OrNone,
    checker,
    from_json,
    parse_scalar,
    read_record,
)

FORMAT_VERSION = 1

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
_EVENT = {
    "time": float,
    "event": str,
    "hostname": str,
    "user": OrElse(OrNone(str), None),
    "text": OrElse(str, ""),
    "parts": IfPresent([parse_scalar]),
}
_CHECKERS = {"jobs": checker(ended_job(path=str)), "events": checker(_EVENT)}
_ROW = "rowid, CAST(row AS BLOB)"
# The same for any two rows that have the same keys and types.
_OUTLINE = """
CASE WHEN typeof(row) = 'text' AND json_valid(row)
THEN (SELECT group_concat(coalesce(key, '') || type) FROM json_tree(row)) ELSE rowid END
"""
# SQLite sorts every number before every text. So this is true of all but a damaged time.
_HAS_TIME = "time < ''"
# A row with a status is final. One without may be a guess, which its user's later row corrects.
_ADD_JOB = """
REPLACE INTO jobs (id, batch, user, app, hosts, status, started, time, row)
SELECT :id, :batch, :user, :app, :hosts, :status, :started, :ended, :row
WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE id = :id AND (status IS NOT NULL OR user != :user))
"""
_OLDEST = f"""
SELECT max(time) FROM (SELECT time FROM jobs UNION ALL SELECT time FROM events ORDER BY 1 LIMIT 100)
WHERE {_HAS_TIME}
"""
# For each app, how many jobs had about each value of a figure, and the largest such value.
_FIGURES = """
SELECT name, max(value), count(*) FROM (
    SELECT coalesce(app, json_extract(row, '$.program')) AS name, json_extract(row, :path) AS value
    FROM jobs WHERE time BETWEEN :since AND :until AND status NOTNULL AND json_valid(row) LIMIT -1
) WHERE typeof(name) = 'text' AND value < '' AND name = coalesce(:name, name)
GROUP BY name, printf('%.2e', value)
"""
_FAMILY = "FROM jobs WHERE id >= ?1 AND id < ?1 || '/' AND (id = ?1 OR batch IS NOT ?1)"
# No try follows one that has succeeded. Another user's id cannot pass for a later try.
_LAST_TRY = f"""
{_FAMILY} AND user = coalesce((SELECT user FROM jobs WHERE id = ?1), user)
ORDER BY status IS 0 DESC, length(id) DESC, id DESC
"""
_NAMED = """
FROM jobs WHERE rowid = (
    SELECT rowid FROM jobs WHERE user = ?1
    AND CASE WHEN json_valid(row) THEN json_extract(row, '$.name') END = ?2 ORDER BY time DESC
)
"""
PAGE_ROWS = 500
_TRIMS_A_CALL = 50


class HistoryQuery(NamedTuple):
    events: bool
    # Rows that ended from `since` and before `before`, and had started by `until`.
    since: float
    until: float
    before: float = math.inf
    user: str | None = None
    app: str | None = None
    # Keys of hosts, any of which will do.
    hosts: tuple[str, ...] = ()
    batch: str | None = None
    failed: bool = False
    # Phrases; and the one user whose arguments they may be found in, or None for every user.
    search: Sequence[str] = ()
    reader: str | None = None
    # These give every row at once: those of some ids; one id's, and its tries'; or the latest
    # that has a name, of `user`.
    ids: Sequence[str] = ()
    family: str | None = None
    name: str | None = None
    # Whether the pages go back in time, and about how many rows each has.
    newest: bool = False
    limit: int = PAGE_ROWS
    # Whether the index has every row.
    is_indexed: bool = False

    @property
    def for_the_index(self) -> str:
        """What to ask the index for; nothing, if it is of no use."""
        named = {"u": self.user, "a": self.app, "b": self.batch}
        tags = [tag(kind, name) for kind, name in named.items() if name]
        tags += [FAILED] if self.failed else []
        tags += [f"({' OR '.join(tag('h', host) for host in self.hosts)})"] if self.hosts else []
        terms = [f"tags: {one}" for one in tags]
        terms += [search_for(phrase, self.reader) for phrase in self.search]
        return "" if self.events else " AND ".join(terms)


def _text(row: Mapping[str, object]) -> str:
    # The only bytes are the paths of logs.
    return json.dumps(
        row, separators=(",", ":"), default=lambda path: path.decode(errors="surrogateescape")
    )


def _read_row(table: str, number: int, text: bytes, complain: Complain) -> Any:
    return read_record(_CHECKERS[table], from_json(text), f"row {number} of {table}", complain)


def _words(hostnames: Iterable[str]) -> str:
    return f" {' '.join(dict.fromkeys(hostnames))} ".lower()


def _conditions(query: HistoryQuery) -> tuple[str, list[object]]:
    tests: dict[str, object] = {"user = ?": query.user}
    if query.events:
        tests["+time <= ?"] = query.until
    else:
        # The row of a batch as a whole is no job.
        tests["batch IS NOT id AND coalesce(started, time) <= ?"] = query.until
        tests |= {"app = ?": query.app, "+batch = ?": query.batch}
        tests["status IS NOT ?"] = 0 if query.failed else None
    tests = {test: value for test, value in tests.items() if value is not None}
    on_host = " OR ".join(["instr(hosts, ?)"] * len(query.hosts)) or "1"
    values = [*tests.values(), *(_words([host]) for host in query.hosts)]
    return " AND ".join([*tests, f"({on_host})"]), values


def _edge(db: sqlite3.Connection, table: str, query: HistoryQuery) -> float | None:
    """The time at which a page ends, or begins if it is the newest. None if it is the last."""
    found = db.execute(
        f"SELECT time FROM {table} WHERE time > ? AND time < ?"
        f" ORDER BY time {'DESC' if query.newest else ''} LIMIT 1 OFFSET ?",
        [query.since, query.before, query.limit],
    ).fetchone()
    return found[0] if found else None


class HistoryFile(BoundedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _TABLES, FORMAT_VERSION)
        self.index = HistoryIndex(path.with_name(f"{path.stem}-index.db"))

    def write(
        self, jobs: list[HistoryRow], events: list[HistoryEvent], oldest: float, max_size: int
    ) -> bool:
        """Add rows, and drop some of those past the bounds. Say whether there are more to drop."""
        removed: list[Stored] = []
        with self._transaction(max_size) as (db, room):
            self.index.check(db)
            db.executemany(
                _ADD_JOB,
                ({**row, "hosts": _words(row["hostnames"]), "row": _text(row)} for row in jobs),
            )
            db.executemany(
                "INSERT INTO events (user, hosts, time, row) VALUES (?, ?, ?, ?)",
                ((e["user"], _words([e["hostname"]]), e["time"], _text(e)) for e in events),
            )
            has_more = self._trim(db, oldest, room, removed)
        self.index.follow(db, removed)
        return has_more

    def extend_index(self) -> None:
        """Call this after a `write` that worked."""
        assert self._writer
        self.index.extend(self._writer)

    def close(self) -> None:
        self.index.close()
        super().close()

    def _trim(
        self, db: sqlite3.Connection, oldest: float, max_size: int, removed: list[Stored]
    ) -> bool:
        for _ in range(_TRIMS_A_CALL):
            (cut,) = db.execute(_OLDEST).fetchone()
            if cut is None:
                return False
            if bytes_in_use(db) <= max_size:
                cut = min(cut, oldest)
            removed += db.execute(f"SELECT {STORED} FROM jobs WHERE time <= ?", [cut])
            statements = (f"DELETE FROM {table} WHERE time <= ?" for table in ("jobs", "events"))
            if not sum(db.execute(statement, [cut]).rowcount for statement in statements):
                return False
        return True

    def find(self, name: str, of_last_try: bool = False) -> tuple[HistoryRow | None, str | None]:
        """The row with this id, or of its last try; and the user of a batch with this id."""
        rows = _LAST_TRY if of_last_try else "FROM jobs WHERE id = ?"
        with self._reader() as db:
            found = db.execute(f"SELECT {_ROW} {rows}", [name]).fetchone()
            in_batch = db.execute("SELECT user FROM jobs WHERE batch = ?", [name]).fetchone()
        row = found and _read_row("jobs", found[0], found[1], self.damage.append)
        for log in row["logs"] if row else ():
            log["path"] = log["path"].encode(errors="surrogateescape")
        return row, in_batch and in_batch[0]

    def figures(
        self, since: float, until: float, name: str | None
    ) -> dict[str, dict[str, list[tuple[float, int]]]]:
        """By app, and then for `peak_mem` and `elapsed`: values, each with its count of jobs."""
        found: dict[str, dict[str, list[tuple[float, int]]]] = {}
        with self._reader() as db:
            for figure in "peak_mem", "elapsed":
                values = {"path": f"$.{figure}", "since": since, "until": until, "name": name}
                for app, value, count in db.execute(_FIGURES, values):
                    found.setdefault(app, {}).setdefault(figure, []).append((value, count))
        return found

    def by_id(self, query: HistoryQuery) -> str:
        """As a JSON array. A batch's family is its own row alone."""
        rows = "FROM jobs WHERE id IN (SELECT value FROM json_each(?))"
        values: list[object] = [json.dumps(query.ids)]
        if query.family:
            rows, values = _FAMILY, [query.family]
        elif query.name:
            rows, values = _NAMED, [query.user, query.name]
        with self._reader() as db:
            db.execute("BEGIN")
            return f"[{self._joined(db, 'jobs', rows, values)}]"

    def page(self, query: HistoryQuery) -> tuple[str, HistoryQuery | None]:
        """The next rows, by the time of their end, as a JSON array; and the query for the rest."""
        table, (conditions, values) = "events" if query.events else "jobs", _conditions(query)
        since, before = query.since, query.before
        with self._reader() as db:
            db.execute("BEGIN")  # So that every statement sees the same rows.
            if query.is_indexed and (search := query.for_the_index):
                numbers, edge = self.index.matches(
                    search, since, before, query.limit, newest=query.newest
                )
                # A + keeps SQLite from reading the whole period by its index of times.
                rows = f"rowid IN ({','.join(map(str, numbers))}) AND +time >= ? AND +time < ?"
            else:
                edge, rows = _edge(db, table, query), "time >= ? AND time < ?"
            rest = None
            if edge is not None and query.newest:
                since, rest = max(since, edge), query._replace(before=edge)
            elif edge is not None:
                before, rest = min(before, edge), query._replace(since=edge)
            rows = f"FROM {table} WHERE {rows} AND {conditions}"
            text = self._joined(db, table, rows, [since, before, *values])
            for (number,) in db.execute(f"SELECT rowid FROM {table} WHERE time >= ''"):
                self.damage.append(f"row {number} of {table} is skipped: time must be a number")
        return f"[{text}]", rest

    def _joined(self, db: sqlite3.Connection, table: str, rows: str, values: list[object]) -> str:
        """The rows that the clause `rows` selects, with commas between them."""
        faults: list[str] = []
        for number, data in db.execute(f"SELECT {_ROW} {rows} GROUP BY {_OUTLINE}", values):
            _read_row(table, number, data, faults.append)
        if not faults:
            joined = (
                f"SELECT CAST(group_concat(row) AS BLOB) FROM (SELECT row {rows} ORDER BY time)"
            )
            text: bytes = db.execute(joined, values).fetchone()[0] or b""
            with suppress(UnicodeDecodeError):
                return text.decode()
        each = db.execute(f"SELECT {_ROW} {rows} ORDER BY time", values)
        checked = (_read_row(table, number, text, self.damage.append) for number, text in each)
        return ",".join(_text(row) for row in checked if row)
