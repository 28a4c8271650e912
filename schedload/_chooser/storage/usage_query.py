"""Adding up the samples in usage.db. SQLite does the work, so that it takes no time from picks."""

from __future__ import annotations

import sqlite3
from typing import Any, NamedTuple

from schedload._core.features.metering.sums import DAILY, FINE, HOURLY
from schedload._model.errors import UsageError
from schedload._model.stored import Complain
from schedload._model.usage import MAX_ROWS

# The columns of the table `samples` that hold amounts of use.
AMOUNTS = (
    "covered",
    "cpu_held", "cpu_used", "cpu_unused", "cpu_total",
    "mem_held", "mem_used", "mem_unused", "mem_total",
    "gpu_held", "gpu_used", "gpu_unused", "gpu_total",
    "licence_held", "licence_used", "licence_unused", "licence_total",
)  # fmt: skip
COLUMNS = ("kind", "name", "counter", "step", *AMOUNTS, "grants", "wait_total", "wait_max")

# For each column, what is true of a damaged value. SQLite sorts every number before every text.
_DAMAGE = {
    **{name: f"typeof(s.{name}) != 'text'" for name in ("name", "counter")},
    **{name: f"coalesce(s.{name}, '') >= ''" for name in ("start", "first", "last")},
    **{name: f"s.{name} >= ''" for name in (*AMOUNTS, "grants", "wait_total", "wait_max")},
}
# The name of a damaged column in the row `s`, or NULL.
DAMAGED_COLUMN = (
    f"CASE {' '.join(f'WHEN {test} THEN {name!r}' for name, test in _DAMAGE.items())} END"
)


class UsageQuery(NamedTuple):
    # For each kind, the names to keep, or none to keep all.
    names: dict[str, tuple[str, ...]]
    since: float
    until: float
    # The last step runs on to `until`.
    step: float = 1
    steps: int = 1


# A name is last in the key. So to find one, hop from period to period and look it up in each.
_STARTS = """
WITH RECURSIVE starts(at) AS (
    SELECT :since - :length UNION ALL
    SELECT (SELECT min(start) FROM samples WHERE kind = :kind AND length = :length AND start > at)
    FROM starts WHERE at < :until
) SELECT at FROM starts
"""
_PERIODS = "CREATE TEMP TABLE periods (kind TEXT, length INTEGER, start INTEGER, name TEXT)"
_STEPS = "CREATE TEMP TABLE steps (step INTEGER PRIMARY KEY, since REAL, until REAL)"


def _fraction(moment: str) -> str:
    """How much of a row lies before a moment."""
    return f"max(0, min(1, ({moment} - first) / (last - first)))"


def _step_at(moment: str) -> str:
    return f"min(:steps - 1, CAST(({moment} - :since) / :step AS INTEGER))"


def _rows(*, by_name: bool) -> str:
    """The rows of the chosen periods. CROSS JOIN fixes the order of the loops."""
    key = "kind, length, start, name" if by_name else "kind, length, start"
    return f"FROM periods AS p CROSS JOIN samples AS s USING ({key})"


def _pieces(*, by_name: bool) -> str:
    """Each row beside each step that it overlaps."""
    return f"""
    {_rows(by_name=by_name)}
    CROSS JOIN steps ON step BETWEEN {_step_at("first")} AND {_step_at("last")}
    WHERE first < until AND last > since AND p.name {"NOTNULL" if by_name else "ISNULL"}
    """


def _sums(pieces: str) -> str:
    # Grants are shared out whole, so that the steps add up to the total.
    return f"""
    SELECT kind, name, counter, step, {", ".join(f"sum({name} * part)" for name in AMOUNTS)},
        sum(granted), sum(wait_total * granted / grants), max(CASE WHEN granted THEN wait_max END)
    FROM (
        SELECT s.*, step, {_fraction("until")} - {_fraction("since")} AS part,
            round(grants * {_fraction("until")}) - round(grants * {_fraction("since")}) AS granted
        {pieces} LIMIT -1 OFFSET 0
    )
    GROUP BY name, kind, counter, step LIMIT {MAX_ROWS + 1}
    """


def _prepare(db: sqlite3.Connection, query: UsageQuery) -> None:
    db.execute(_PERIODS)
    db.execute(_STEPS)
    # One transaction, so that thinning cannot move rows between the statements.
    db.execute("BEGIN")
    edges = [query.since + number * query.step for number in range(query.steps)] + [query.until]
    steps = ((number, edges[number], edges[number + 1]) for number in range(query.steps))
    db.executemany("INSERT INTO steps VALUES (?, ?, ?)", steps)
    for kind, names in query.names.items():
        for length in FINE, HOURLY, DAILY:
            values = {"kind": kind, "length": length, "since": query.since, "until": query.until}
            starts = [start for (start,) in db.execute(_STARTS, values)][1:]
            db.executemany(
                "INSERT INTO periods VALUES (?, ?, ?, ?)",
                ((kind, length, start, name) for start in starts for name in names or [None]),
            )


def name_damage(db: sqlite3.Connection, rows: str, values: Any, complain: Complain) -> bool:
    """Name the damaged rows among those that the clause `rows` selects. Say if there are any."""
    columns = f"s.kind, s.name, s.start, {DAMAGED_COLUMN} AS damaged"
    statement = f"SELECT * FROM (SELECT {columns} {rows}) WHERE damaged NOTNULL LIMIT 100"
    damaged = db.execute(statement, values).fetchall()
    for kind, name, start, column in damaged:
        complain(f"the sample of {kind} {name} at {start} is skipped: its {column} is damaged")
    return bool(damaged)


def select(db: sqlite3.Connection, query: UsageQuery, complain: Complain) -> list[tuple[Any, ...]]:
    """Rows of COLUMNS. A row that a step's end cuts is shared out over the time that it covers."""
    _prepare(db, query)
    by_name = any(query.names.values())
    pieces = _pieces(by_name=by_name)
    if name_damage(db, _rows(by_name=by_name), {}, complain):
        pieces += f" AND {DAMAGED_COLUMN} ISNULL"
    values = {"since": query.since, "step": query.step, "steps": query.steps}
    # Unlike the sums, this count stops at the limit.
    count = (
        f"SELECT count(*) FROM (SELECT DISTINCT s.kind, s.name, counter, step {pieces} LIMIT :most)"
    )
    if (
        query.steps == 1
        or db.execute(count, values | {"most": MAX_ROWS + 1}).fetchone()[0] <= MAX_ROWS
    ):
        rows = db.execute(_sums(pieces), values).fetchall()
        if len(rows) <= MAX_ROWS:
            return rows
    raise UsageError(
        f"the report would have over {MAX_ROWS:,} rows; ask for one kind or name, a shorter time"
        " or a longer step"
    )
