"""history.db and usage.db."""

import json
import math
from contextlib import closing

import pytest

from schedload._chooser.config import HistorySettings
from schedload._chooser.history import History
from schedload._chooser.storage.history_file import HistoryFile, HistoryQuery
from schedload._chooser.storage.usage_file import UsageFile
from schedload._chooser.timekeeper import Timekeeper
from schedload._core.features.metering.sums import Sums
from schedload._model.sentences import sentence
from schedload._model.usage import AMOUNTS
from tests.stored.samples import WALL, damages, execute, make_database
from tests.usage_rows import by_name, read, write

TABLES = "SELECT name, sql FROM sqlite_master ORDER BY name"
DAY = 86400


@pytest.fixture
def history(tmp_path):
    with closing(HistoryFile(make_database(tmp_path / "history.db", "1.1.0/history.sql"))) as file:
        yield file


@pytest.fixture
def usage(tmp_path):
    with closing(UsageFile(make_database(tmp_path / "usage.db", "1.1.0/usage.sql"))) as file:
        yield file


def listed(file, table):
    text, rest = file.page(HistoryQuery(table == "events", 0, 2 * WALL))
    assert rest is None
    return json.loads(text)


def take_damage(file):
    named = "\n".join(file.damage)
    file.damage.clear()
    return named


def test_the_history_opens_whole(history):
    assert [(row["id"], row["reason"], row["status"]) for row in listed(history, "jobs")] == [
        ("t5t77mqrqv.1", "exited", 0),
        ("t5t77mqrqv.3", "exited", 3),
        ("t5t77mqrqv.2", "exited", 0),
        ("t5t77mqrqv.4", "exited", 0),
        ("ryxves33tm", "exited", 3),
        ("vcfnmnqu8x", "cancelled", 143),
        ("gufjhvyes6", "lost", None),
    ]
    assert " ".join(row["event"] for row in listed(history, "events")) == (
        "join join join join leave drain book book book join leave reserve reserve"
    )
    (log,) = history.find("vcfnmnqu8x")[0]["logs"]
    assert log["path"] == b"/tmp/sample/work/schedload-vcfnmnqu8x.log"
    assert history.find("t5t77mqrqv") == (None, "ann")
    assert not history.damage


def test_a_history_with_the_keys_of_2_0_opens_whole(tmp_path):
    with closing(HistoryFile(make_database(tmp_path / "history.db", "2.0.0/history.sql"))) as file:
        (job,) = listed(file, "jobs")
        assert (job["program"], job["needs"], job["batch_size"]) == ("jobs", "class sim", 2)
        assert job["logs"][0]["path"] == "/tmp/sample/work/jobs.out/bad.1.out"
        assert [row["event"] for row in listed(file, "events")] == ["join", "book", "rebook"]
        assert not file.damage


def test_a_history_keeps_a_job_that_was_ended_for_its_memory(tmp_path):
    path = make_database(tmp_path / "history.db", "2.0.0/neighbours-history.sql")
    with closing(HistoryFile(path)) as file:
        (job,) = listed(file, "jobs")
        assert (job["reason"], job["peak_gpu_mem"]) == ("memory", 47177531392) and not file.damage


def test_a_history_keeps_each_copy_and_try_of_a_spooled_job(tmp_path):
    path = make_database(tmp_path / "history.db", "2.0.0/plans-history.sql")
    with closing(HistoryFile(path)) as file:
        first, last = (file.find("q6dayyje2v", of_last_try)[0] for of_last_try in (False, True))
        assert [one["status"] for one in first["copies"]] == [0, 3]
        assert (last["id"], last["name"], last["spool"]) == ("q6dayyje2v.2", "prep", "vm")
        assert file.find("m6b3nmqftd.1")[0]["logs"][0]["kept_on"] == ["vm", None]
        assert listed(file, "jobs") and not file.damage


def test_the_history_is_written_as_the_release_wrote_it(history, tmp_path):
    jobs = [history.find(row["id"])[0] for row in listed(history, "jobs")]
    with closing(HistoryFile(tmp_path / "new.db")) as new:
        new.write(jobs, listed(history, "events"), 0, 2**30)
    for statement in (
        TABLES,
        "PRAGMA user_version",
        "SELECT id, batch, user, app, hosts, status FROM jobs ORDER BY id",
        "SELECT user, hosts, row FROM events ORDER BY time",
    ):
        assert execute(new.path, statement) == execute(history.path, statement)
    assert listed(new, "jobs") == listed(history, "jobs")


@pytest.mark.parametrize(("table", "number"), [("jobs", 6), ("events", 6)])
def test_a_damaged_row_of_the_history_is_named_and_costs_no_other(history, table, number):
    before, where = listed(history, table), f"WHERE rowid = {number}"
    ((text,),) = execute(history.path, f"SELECT row FROM {table} {where}")
    others = [row for row in before if row != json.loads(text)]
    cases = [
        (one.how, one.key, json.dumps(one.record).encode()) for one in damages(json.loads(text))
    ]
    cases += [("junk", "decoded", data) for data in (b"{", text.encode().replace(b"n", b"\xff"))]
    cases += [("junk", "decoded", text.encode().replace(b"Down", b"\xff").replace(b"ann", b"\xff"))]
    for how, key, data in cases:
        execute(history.path, f"UPDATE {table} SET row = CAST(? AS TEXT) {where}", data)
        found = listed(history, table)
        named = take_damage(history)
        assert f"row {number} of {table}" in named and key in named, data
        assert all(row in found for row in others) and (found == before or how != "unknown")
        assert all(row.keys() == before[0].keys() for row in found)
        if table == "jobs":
            row, _ = history.find("vcfnmnqu8x")
            assert (row is None) == (found == others) and key in take_damage(history)


def test_a_row_whose_time_is_damaged_is_named_and_kept(history):
    execute(history.path, "UPDATE jobs SET time = 'junk' WHERE rowid = 6")
    history.write([], [], 0, 2**30)
    assert len(listed(history, "jobs")) == 6
    assert take_damage(history) == "row 6 of jobs is skipped: time must be a number"
    assert history.find("vcfnmnqu8x")[0]["status"] == 143


async def test_an_event_keeps_its_times_and_a_damaged_row_is_noted_once(history):
    execute(history.path, "UPDATE events SET row = '{' WHERE rowid = 1")
    notes = []
    service = History(
        history.path, lambda text, level: notes.append(text), print, Timekeeper(print)
    )
    service.settings = HistorySettings(max_age=100 * 365 * DAY)
    service.add_event("book", "new", "ann", sentence("from ", 86400.0))
    service.add_event("join", "new")
    with closing(service._file):
        await service.write()
    for _ in range(2):
        text, _ = await service.page(HistoryQuery(True, 0, math.inf))
    booked, joined = (row for row in json.loads(text) if row["hostname"] == "new")
    assert (booked["text"], booked["parts"]) == ("from 1970-01-02T00:00:00Z", ["from ", 86400])
    assert list(joined) == ["time", "event", "hostname", "user", "text"]
    assert notes == [
        f"in the history {history.path}, row 1 of events is skipped: it cannot be decoded"
    ]


def report(file):
    return by_name(read(file, WALL - DAY, WALL + DAY))


def test_the_usage_opens_whole(usage):
    found = report(usage)
    assert [name for kind, name in found if kind == "user"] == ["ann", "bob"]
    bob = found["user", "bob"]
    assert [bob[key] for key in ("cpu_held", "gpu_held", "grants")] == pytest.approx(
        [25.472517, 16.472423, 3]
    )
    assert bob["licences"] == pytest.approx({"disk": 12.992859, "seat": 12.992859})
    assert found["host", "a"]["cpu_total"] == pytest.approx(874.391949)
    assert not usage.damage


def test_the_usage_is_written_as_the_release_wrote_it(usage, tmp_path):
    columns = [row[1] for row in execute(usage.path, "PRAGMA table_info(samples)")]
    assert set(AMOUNTS) < set(columns)  # Or the meter measures something that is not stored.
    sums = Sums()
    for kind, length, start, name, counter, *values in execute(usage.path, "SELECT * FROM samples"):
        sums.others[(kind, name, counter), length, start] = dict(
            zip(columns[5:], values, strict=True)
        )
    with closing(UsageFile(tmp_path / "new.db")) as new:
        write(new, sums, WALL)
    for statement in TABLES, "PRAGMA user_version", "SELECT * FROM samples":
        assert execute(new.path, statement) == execute(usage.path, statement)


def test_a_damaged_sample_is_named_and_costs_no_other(usage, tmp_path):
    before = report(usage)
    del before["account", "nightly"]
    columns = [row[1] for row in execute(usage.path, "PRAGMA table_info(samples)")]
    cases = [(column, b"junk") for column in columns[2:]] + [("first", None), ("last", None)]
    for number, (column, value) in enumerate(cases):
        file = UsageFile(tmp_path / f"{number}.db")
        file.path.write_bytes(usage.path.read_bytes())
        execute(file.path, f"UPDATE samples SET {column} = ? WHERE name = 'nightly'", value)
        assert report(file) == before, column
        assert "sample of account" in file.damage[0] and f"its {column} is" in file.damage[0]


def test_thinning_names_a_damaged_sample_and_adds_it_to_no_other(usage):
    sums = Sums()
    sums.add_grants([("account", "nightly", "")], WALL, 1, 2, 2)
    execute(usage.path, "UPDATE samples SET wait_max = 'junk' WHERE name = 'nightly'")
    write(usage, sums, WALL + 3 * DAY)
    assert report(usage)["account", "nightly"]["wait_max"] == 2
    assert "nightly at 1798879500 is skipped: its wait_max" in take_damage(usage)


def test_an_unknown_column_stops_neither_writing_nor_reading(history, usage):
    for file, table in (history, "jobs"), (history, "events"), (usage, "samples"):
        execute(file.path, f"ALTER TABLE {table} ADD COLUMN novel")
    job, event = history.find("ryxves33tm")[0], listed(history, "events")[0]
    history.write([job | {"id": "new"}], [event], 0, 2**30)
    assert [len(listed(history, table)) for table in ("jobs", "events")] == [8, 14]
    sums = Sums()
    sums.add_grants([("user", "bob", "")], WALL, 1, 0, 0)
    write(usage, sums, WALL + 3 * DAY)
    assert report(usage)["user", "bob"]["grants"] == 4
