"""Samples of use, in a SQLite file of their own. Every method blocks, so each belongs in a thread.

A row holds sums for one subject in one period. Writing adds to a row, and thinning adds a row to
that of a longer period, so neither changes a total. Periods of different lengths may overlap.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from schedload._chooser.config import UsageSettings
from schedload._chooser.storage.bounded_file import PROBLEMS, BoundedFile, bytes_in_use
from schedload._chooser.storage.usage_query import (
    AMOUNTS,
    DAMAGED_COLUMN,
    UsageQuery,
    name_damage,
    select,
)
from schedload._core.features.metering.sums import DAILY, FINE, HOURLY, Key, Row
from schedload._model.stored import Complain
from schedload._model.usage import KINDS

FORMAT_VERSION = 1

_SUMMED = (*AMOUNTS, "grants", "wait_total")
_VALUES = ("first", "last", *_SUMMED, "wait_max")
# In this order new rows go at the end of their kind, and a period's rows lie together.
_KEY = "kind, length, start, name, counter"
_TABLES = f"""
CREATE TABLE samples (
    kind TEXT, length INTEGER, start INTEGER, name TEXT, counter TEXT,
    {", ".join(f"{name} REAL" for name in _VALUES)},
    PRIMARY KEY ({_KEY})
) WITHOUT ROWID;
"""
# Files of earlier releases lack this table, so it is made when it is first written.
_PROGRESS = "CREATE TABLE IF NOT EXISTS progress (store TEXT PRIMARY KEY, record TEXT)"
# NULL means "not measured", so adding it to a number gives that number.
_OR_ADD = f"""
ON CONFLICT ({_KEY}) DO UPDATE SET
first = min(first, excluded.first), last = max(last, excluded.last),
wait_max = coalesce(max(wait_max, excluded.wait_max), wait_max, excluded.wait_max),
{", ".join(f"{n} = coalesce({n} + excluded.{n}, {n}, excluded.{n})" for n in _SUMMED)}
"""
_INSERT = f"INSERT INTO samples ({_KEY}, {', '.join(_VALUES)})"
_ADD = f"{_INSERT} VALUES ({', '.join('?' * (5 + len(_VALUES)))}) {_OR_ADD}"
_OF_PERIOD = "FROM samples AS s WHERE kind = :kind AND length = :length AND start = :start"
_MERGE = f"""
{_INSERT} SELECT kind, :longer, :longer_start, name, counter, {", ".join(_VALUES)}
{_OF_PERIOD} AND {DAMAGED_COLUMN} ISNULL {_OR_ADD}
"""

_LONGER = {FINE: HOURLY, HOURLY: DAILY}
# For periods of each length, the age at which they are thinned; and the same in a full file.
_AGES = {FINE: 2 * DAILY, HOURLY: 42 * DAILY}
_AGES_WHEN_FULL = {FINE: 2 * HOURLY, HOURLY: 2 * DAILY}
_HOSTS, _OTHERS = ("host",), tuple(kind for kind in KINDS if kind != "host")
# One write thins about this many rows, and a period counts as at least `_PERIOD_ROWS`.
_ROWS_A_CALL = 20_000
_PERIOD_ROWS = 40

# A kind, a length and a start.
_Period = tuple[str, int, int]
# A store's id, and the record of how far its holds and jobs are counted.
Progress = tuple[str, dict[str, Any]]


def _oldest(
    db: sqlite3.Connection, kinds: Iterable[str], ages: Mapping[int, float], now: float
) -> _Period | None:
    """The first to end of the periods that ended longer ago than the age for their length."""
    found = []
    for kind in kinds:
        for length, age in ages.items():
            (start,) = db.execute(
                "SELECT min(start) FROM samples WHERE kind = ? AND length = ?", [kind, length]
            ).fetchone()
            if isinstance(start, int) and start + length <= now - age:
                found.append((kind, length, start))
    return min(found, key=lambda period: period[1] + period[2], default=None)


def _remove(db: sqlite3.Connection, period: _Period, complain: Complain, *, keep_sums: bool) -> int:
    kind, length, start = period
    values = {"kind": kind, "length": length, "start": start}
    if keep_sums:
        name_damage(db, _OF_PERIOD, values, complain)
        longer = _LONGER[length]
        db.execute(_MERGE, values | {"longer": longer, "longer_start": start - start % longer})
    return db.execute(f"DELETE {_OF_PERIOD}", values).rowcount


def _is_mostly_hosts(db: sqlite3.Connection) -> bool:
    (share,) = db.execute("SELECT avg(kind = 'host') FROM samples").fetchone()
    return bool(share and share > 0.5)


def _next_to_go(
    db: sqlite3.Connection,
    now: float,
    max_age: float,
    room: int,
    is_mostly_hosts: Callable[[], bool],
) -> tuple[_Period | None, bool]:
    """A period, and whether it is to be thinned rather than dropped."""
    if period := _oldest(db, KINDS, dict.fromkeys((FINE, HOURLY, DAILY), max_age), now):
        return period, False
    if (period := _oldest(db, KINDS, _AGES, now)) or bytes_in_use(db) <= room:
        return period, True
    if period := _oldest(db, _HOSTS, _AGES_WHEN_FULL, now):
        return period, True
    any_age = dict.fromkeys((FINE, HOURLY, DAILY), -float("inf"))
    # Thinning the few other rows would free little, and they are the ones that people ask for.
    if is_mostly_hosts() and (period := _oldest(db, _HOSTS, any_age, now)):
        return period, False
    if period := _oldest(db, _OTHERS, _AGES_WHEN_FULL, now):
        return period, True
    return _oldest(db, KINDS, any_age, now), False


def _insert(db: sqlite3.Connection, rows: Iterable[tuple[Key, Row]]) -> None:
    db.executemany(
        _ADD,
        (
            (kind, length, start, name, counter, *map(row.get, _VALUES))
            for ((kind, name, counter), length, start), row in rows
        ),
    )


class UsageFile(BoundedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _TABLES, FORMAT_VERSION)

    def progress(self, store_id: str) -> Any:
        """The unchecked record that was last written for this store, or None."""
        with suppress(*PROBLEMS), self._reader() as db:
            for (record,) in db.execute("SELECT record FROM progress WHERE store = ?", [store_id]):
                return json.loads(str(record))
        return None

    def write(
        self,
        rows: Iterable[tuple[Key, Row]],
        now: float,
        settings: UsageSettings,
        progress: Progress | None = None,
    ) -> bool:
        """Add rows, and thin or drop some that are past the bounds. Say whether there are more."""
        with self._transaction(settings.max_size) as (db, room):
            _insert(db, rows)
            if progress:
                db.execute(_PROGRESS)
                values = progress[0], json.dumps(progress[1])
                db.execute("REPLACE INTO progress VALUES (?, ?)", values)
            is_mostly_hosts, done = cache(lambda: _is_mostly_hosts(db)), 0
            while done < _ROWS_A_CALL:
                period, keep_sums = _next_to_go(db, now, settings.max_age, room, is_mostly_hosts)
                if period is None:
                    return False
                removed = _remove(db, period, self.damage.append, keep_sums=keep_sums)
                done += max(_PERIOD_ROWS, removed)
            return True

    def read(
        self, query: UsageQuery, check: Callable[[], None] | None = None
    ) -> list[tuple[Any, ...]]:
        """`check` is called now and then, and may raise to stop the work."""
        with self._reader() as db:
            self._check_version(db)
            db.set_progress_handler(check, 1_000_000)
            return select(db, query, self.damage.append)
