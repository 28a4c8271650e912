"""usage.db: thinning, its bounds, and adding it up."""

import random
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from examples.simulation.usage_spans import add_past
from schedload._chooser.storage import usage_query
from schedload._chooser.storage.usage_file import UsageFile
from schedload._core.features.metering.sums import Sums
from schedload._model.errors import UsageError
from schedload._model.units import DAY, HOUR, KB
from tests.usage_rows import MIDNIGHT, by_name, read, write

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def file(tmp_path):
    with closing(UsageFile(tmp_path / "usage.db")) as file:
        yield file


def ask(file, statement):
    with closing(sqlite3.connect(file.path)) as db:
        return db.execute(statement).fetchall()


def size(file):
    return ask(file, "PRAGMA page_count")[0][0] * 4096


def totals(file, days):
    spans = read(file, MIDNIGHT, MIDNIGHT + days * DAY)
    names = "cpu_held", "gpu_used", "grants", "wait_total", "wait_max"
    return {(s["kind"], s["name"], name): s[name] for s in spans for name in names if s[name]}


@pytest.mark.parametrize(("seed", "max_size"), [(1, 100_000 * KB), (2, 100 * KB)])
def test_thinning_keeps_every_sum_and_the_size_within_bounds(file, seed, max_size):
    rng, sums, known = random.Random(seed), Sums(), Counter()
    subjects = [(kind, f"n{number}", "") for kind in ("host", "user") for number in range(4)]
    for day in range(0, 50, 2):
        for _ in range(20):
            subject, start = rng.choice(subjects), MIDNIGHT + (day + rng.uniform(0, 2)) * DAY
            amounts = {name: rng.random() for name in ("cpu_held", "gpu_used")[: rng.randint(1, 2)]}
            sums.add([subject], start, start + rng.choice([0, 9, 3000, 3000, 2 * DAY]), amounts)
            sums.add_grants([subject], start, 1, wait := rng.random(), wait)
            for name, amount in (amounts | {"grants": 1, "wait_total": wait}).items():
                known[*subject[:2], name] += amount
            known[*subject[:2], "wait_max"] = max(wait, known[*subject[:2], "wait_max"])
        write(file, sums, MIDNIGHT + (day + 2) * DAY, max_size=max_size)
        assert size(file) <= max_size
    assert totals(file, 60) == pytest.approx(dict(known))
    oldest = dict(ask(file, f"SELECT length, min(start) - {MIDNIGHT} FROM samples GROUP BY 1"))
    assert oldest[300] >= 48 * DAY and oldest[HOUR] >= 8 * DAY and oldest[DAY] == 0
    ((hours_of_hosts,),) = ask(
        file, f"SELECT min(start) - {MIDNIGHT} FROM samples WHERE kind = 'host' AND length = {HOUR}"
    )
    assert (hours_of_hosts > 12 * DAY) == (max_size == 100 * KB)


def test_a_full_file_drops_the_oldest_of_the_hosts_and_keeps_the_users(file):
    sums, hosts = Sums(), [("host", f"h{number}", "") for number in range(100)]
    for day in range(60):
        start = MIDNIGHT + day * DAY
        sums.add([*hosts, ("user", "ci", "")], start, start + 300, {"cpu_held": 1})
        write(file, sums, start + DAY, max_size=200 * KB)
        assert size(file) <= 200 * KB
    assert totals(file, 60)["user", "ci", "cpu_held"] == 60
    kept = read(file, MIDNIGHT, MIDNIGHT + 60 * DAY, kinds=["host"], name="h7", step=DAY)
    days = [(span["from"] - MIDNIGHT) / DAY for span in kept]
    assert 10 < len(days) < 60 and days == list(range(60 - len(days), 60))
    write(file, sums, MIDNIGHT + 60 * DAY, max_age=10 * DAY)
    assert totals(file, 60)["user", "ci", "cpu_held"] == 10


def test_a_period_is_shared_out_over_the_time_that_it_covers(file, monkeypatch):
    span = {"kind": "user", "name": "ci", "from": MIDNIGHT + 100, "until": MIDNIGHT + 200}
    add_past(
        file.path, [span | {"cpu_held": 100, "licences": {"vcs": 10}, "grants": 3, "wait_total": 6}]
    )
    steps = read(file, MIDNIGHT, MIDNIGHT + 180, step=60)
    assert [(one["from"] - MIDNIGHT, one["cpu_held"], one["grants"]) for one in steps] == [
        (60, pytest.approx(20), 1), (120, pytest.approx(60), 1),
    ]  # fmt: skip
    assert (steps[1]["licences"], steps[1]["wait_total"]) == ({"vcs": pytest.approx(6)}, 2)
    monkeypatch.setattr(usage_query, "MAX_ROWS", 3)
    with pytest.raises(UsageError, match="a longer step"):
        read(file, MIDNIGHT, MIDNIGHT + 180, step=60)


def test_one_name_and_the_farm_are_read_without_scanning_the_hosts(file):
    sums = Sums()
    subjects = [("farm", "", ""), *(("host", f"h{number}", "") for number in range(2000))]
    sums.add(subjects, MIDNIGHT, MIDNIGHT + 900, {"cpu_total": 900})
    write(file, sums, MIDNIGHT)
    for names in {"host": ("h1500",)}, {"farm": ()}:
        with closing(sqlite3.connect(file.path)) as db:
            # This interrupts a statement that takes as many instructions as there are hosts.
            db.set_progress_handler(lambda: True, 2000)
            query = usage_query.UsageQuery(names, MIDNIGHT, MIDNIGHT + 900, 300, 3)
            assert len(usage_query.select(db, query, pytest.fail)) == 3


def test_a_version_1_file_opens_whole(file):
    with closing(sqlite3.connect(file.path)) as db:
        db.executescript((DATA / "usage-v1.sql").read_text())
    write(file, Sums(), MIDNIGHT + 100 * DAY)
    found = by_name(read(file, MIDNIGHT, MIDNIGHT + 100 * DAY))
    wanted = {"cpu_held": 3600, "cpu_used": 1800, "gpu_used": None, "licences": {"vcs": 1800}}
    assert (wanted | {"grants": 3, "wait_max": 5}).items() <= found["user", "ci"].items()
    assert (found["host", "a"]["cpu_total"], found["licence", "vcs"]["covered"]) == (7200, 1800)
