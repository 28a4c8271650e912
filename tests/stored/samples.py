"""The files that releases wrote, and every way to damage one key of a record."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

DATA = Path(__file__).parents[1] / "data"
RELEASES = ["1.0.0", "1.1.0"]
# Just after the samples were made.
WALL = 1_798_880_000
# No key may hold this.
JUNK = [{"junk": None}]


def make_database(path, sample):
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.executescript((DATA / sample).read_text())
    return path


def execute(path, statement, *values):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA synchronous = OFF")
        return db.execute(statement, values).fetchall()


def etcd_pairs(release):
    pairs = json.loads((DATA / release / "etcd.json").read_text())
    return {key: bytes.fromhex(value) for key, value in pairs.items()}


def store_records(sample):
    """A sample of the chooser's store, decoded with none of the product's code."""
    if sample.endswith("etcd.json"):
        pairs = etcd_pairs(Path(sample).parent).items()
        rows = [(key.split("/", 3)[3], value) for key, value in pairs if "/records/" in key]
    else:
        with closing(sqlite3.connect(":memory:")) as db:
            db.executescript((DATA / sample).read_text())
            rows = db.execute("SELECT key, value FROM records").fetchall()
    return {key: msgpack.unpackb(value) for key, value in rows}


class Damage(NamedTuple):
    # "unknown", "missing", "junk", or "swapped" for text in place of a number and the reverse.
    how: str
    # The keys that lead to the damage, without the positions in lists.
    keys: tuple[str, ...]
    record: Any

    @property
    def key(self):
        return self.keys[-1] if self.keys else ""


def damages(value, keys=()):
    """Copies of `value`, each with one fault."""
    yield Damage("junk", keys, JUNK)
    if isinstance(value, dict):
        yield Damage("unknown", (*keys, "novel"), value | {"novel": JUNK})
        for key, inner in value.items():
            yield Damage("missing", (*keys, key), {k: v for k, v in value.items() if k != key})
            for one in damages(inner, (*keys, key)):
                yield one._replace(record=value | {key: one.record})
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            for one in damages(inner, keys):
                yield one._replace(record=[*value[:at], one.record, *value[at + 1 :]])
    elif value is not None:
        yield Damage("swapped", keys, 7.5 if isinstance(value, str) else "junk")
