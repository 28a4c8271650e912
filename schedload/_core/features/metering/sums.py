"""Amounts of use by period, kind and name, until the chooser takes them to add to its file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from schedload._model.units import DAY

# The lengths of periods, in seconds. Each period starts at a multiple of its length.
FINE, HOURLY, DAILY = 300, 3600, int(DAY)
# When the sums are full, the use of further users, accounts, apps and hosts goes under this name.
OTHER = "(other)"
MOST_HOST_ROWS = 60_000
MOST_OTHER_ROWS = 60_000

# A kind, a name, and a counter. A row with a counter has only `licence_held`, for that counter.
Subject = tuple[str, str, str]
# A subject, and its period's length and start.
Key = tuple[Subject, int, int]
# Only what was measured is present. `first` and `last` are the times between which it fell.
Row = dict[str, float]

# A user, an account and an app.
Holder = tuple[str, str, str]

FARM: Subject = "farm", "", ""
# An event gets this length, so that every row can be shared out by time.
_INSTANT = 0.001


def holder_subjects(holder: Holder) -> list[Subject]:
    return [("user", holder[0], ""), ("account", holder[1], ""), ("app", holder[2], "")]


def _pieces(start: float, end: float) -> Iterator[tuple[int, int, float, float]]:
    """A long interval is cut into long periods, so that it makes few rows."""
    length = FINE if end - start <= HOURLY else HOURLY if end - start <= DAILY else DAILY
    period = int(start // length) * length
    while period < end:
        yield length, period, max(start, period), min(end, period + length)
        period += length


class Sums:
    def __init__(self) -> None:
        # The hosts' own totals are kept apart, because they are many and are written less often.
        self.hosts: dict[Key, Row] = {}
        self.others: dict[Key, Row] = {}

    def add(
        self, subjects: Iterable[Subject], start: float, end: float, amounts: Mapping[str, float]
    ) -> None:
        """Spread amounts evenly between two times of day. `subjects` is read more than once."""
        end = max(end, start + _INSTANT)
        for length, period, first, last in _pieces(start, end):
            part = (last - first) / (end - start)
            for subject in subjects:
                rows = self.hosts if subject[0] == "host" and "covered" in amounts else self.others
                row = self._row(rows, (subject, length, period), first, last)
                for name, amount in amounts.items():
                    row[name] = row.get(name, 0) + amount * part

    def add_levels(
        self, subjects: Iterable[Subject], start: float, end: float, levels: Mapping[str, float]
    ) -> None:
        """Like `add`, for amounts that are given for each second."""
        self.add(subjects, start, end, {name: one * (end - start) for name, one in levels.items()})

    def add_grants(
        self, subjects: Iterable[Subject], when: float, count: float, total: float, longest: float
    ) -> None:
        for subject in subjects:
            key = subject, FINE, int(when // FINE) * FINE
            row = self._row(self.others, key, when, when + _INSTANT)
            row["grants"] = row.get("grants", 0) + count
            row["wait_total"] = row.get("wait_total", 0) + total
            row["wait_max"] = max(row.get("wait_max", 0), longest)

    def take_others(self) -> list[tuple[Key, Row]]:
        rows, self.others = list(self.others.items()), {}
        return rows

    def put_back(self, rows: dict[Key, Row], taken: Iterable[tuple[Key, Row]]) -> None:
        """Add rows that could not be written to `rows`, which is `hosts` or `others`."""
        for key, old in taken:
            row = self._row(rows, key, old["first"], old["last"])
            for name in old.keys() - {"first", "last"}:
                pair = row.get(name, 0), old[name]
                row[name] = max(pair) if name == "wait_max" else sum(pair)

    def _row(self, rows: dict[Key, Row], key: Key, first: float, last: float) -> Row:
        row = rows.get(key)
        if row is None:
            if len(rows) >= (MOST_HOST_ROWS if rows is self.hosts else MOST_OTHER_ROWS):
                (kind, name, counter), _, period = key
                name = name if kind in ("farm", "licence") else OTHER
                key = (kind, name, counter), DAILY, period - period % DAILY
            row = rows.setdefault(key, {"first": first, "last": last})
        if first < row["first"]:
            row["first"] = first
        if last > row["last"]:
            row["last"] = last
        return row
