"""`usage --since` against real choosers."""

import sqlite3
import time
import warnings
from contextlib import closing

import pytest

from examples.simulation.usage_spans import add_past
from schedload._cli.parse import CommandLine
from schedload._client.blocking import block
from schedload._client.usage import add_up, read_usage
from schedload._model.errors import RefusedError, UsageError
from schedload._model.messages import UsageSpan
from schedload._model.units import HOUR
from tests.daemons import eventually


def usage_file(cluster):
    return cluster.folder / f"state-{cluster.ports[0]}" / "usage.db"


def read(cluster, since="1h", until=None, **options):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        return block(read_usage(cluster.client()._api, since, until, **options))


def test_the_table_and_its_json(cluster):
    start = time.time() // HOUR * HOUR - 3 * HOUR
    past = {"from": start, "until": start + 2 * HOUR, "grants": 2, "wait_total": 180}
    past |= {"cpu_held": 8 * HOUR, "cpu_used": 6 * HOUR, "cpu_unused": 2 * HOUR, "wait_max": 150}
    add_past(
        usage_file(cluster),
        [
            past | {"kind": "user", "name": "qa", "licences": {"vcs": HOUR}},
            past | {"kind": "user", "name": "ci", "cpu_held": 9 * HOUR},
            past | {"kind": "host", "name": "big.example", "cpu_total": 16 * HOUR},
            {"kind": "farm", "name": "", "from": start, "until": start + 1, "gpu_total": 1},
        ],
    )
    cluster.start_chooser()
    assert [
        " ".join(line.split()) for line in cluster.run("usage", "--since", "5h").stdout.splitlines()
    ] == [
        "BY NAME CPU_HOURS CPU_USED CPU_UNUSED LIC_HOURS GRANTS MEAN_WAIT MAX_WAIT",
        "user ci 9.00 6.00 2.00 0.00 2 1m30s 2m30s",
        "user qa 8.00 6.00 2.00 1.00 2 1m30s 2m30s",
        "host big.example 8.00 6.00 2.00 0.00 2 1m30s 2m30s",
    ]
    assert "GPU_TOTAL" in cluster.run("usage", "--by", "farm").stdout
    cluster.add_host("Big.example")
    words = "--since", start, "--until", start + 3 * HOUR, "--step", "1h", "--by", "host"
    rows = cluster.json("usage", *words, "--name", "BIG")
    assert [(row["name"], row["from"] - start, row["cpu_total"]) for row in rows] == [
        ("Big.example", 0, 8 * HOUR), ("Big.example", HOUR, 8 * HOUR),
    ]  # fmt: skip
    assert list(rows[0]) == list(UsageSpan.__annotations__)
    for options, message in (
        ({"step": 1}, "3,600 steps"),
        ({"step": 0}, "at least 1 s"),
        ({"until": "2h"}, "later than"),
        ({"by": "colour"}, "one of user, account"),
    ):
        with pytest.raises(UsageError, match=message):
            read(cluster, **options)
    wire = cluster.wire()
    wire.ask({"op": "hello", "version": 1, "role": "client"})
    for query in {"step": 5}, {"step": 5, "steps": 2001}, {"by": []}, {"since": "x"}:
        assert wire.ask({"op": "usage_samples", **query})["code"] == "usage"


def test_bad_options_are_refused_before_any_chooser_is_asked():
    for option in "--by", "--step", "--since", "--until":
        with pytest.raises(UsageError, match=option):
            CommandLine().read(["usage", option, "soon"])


def test_use_shows_at_once_and_outlasts_a_stop(farm):
    farm.add_host("a")
    farm.add_host("b", 1)
    client = farm.client()
    with client.hold(cpus=2, app="brief"):
        time.sleep(0.05)
    (row,) = read(farm, by="app")
    assert (row["name"], row["grants"]) == ("brief", 1) and row["cpu_held"] >= 0.1
    assert read(farm, by="host", name="A")[0]["grants"] == 1
    with closing(sqlite3.connect(usage_file(farm))) as db:  # A large farm's would take long.
        assert db.execute("SELECT DISTINCT name FROM samples WHERE kind = 'host'").fetchall() == [
            ("a",)
        ]
    client.best(hold_key="k", hold_time="1h", app="long", host="a")
    farm.chooser.stop()
    farm.chooser.start()
    assert {row["name"]: row["grants"] for row in read(farm, by="app")} == {"brief": 1, "long": 1}
    assert read(farm, by="host")[0]["grants"] == 2
    assert not read(farm, by="host", name="h" * 253)


def newer_file(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("CREATE TABLE samples (id); PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(lambda path: path.write_bytes(b"junk" * 999), "not a database"), (newer_file, "format 2")],
)
def test_a_file_that_cannot_be_used_is_reported_and_loses_no_use(cluster, spoil, cause):
    path = usage_file(cluster)
    path.parent.mkdir()
    spoil(path)
    before = path.read_bytes()
    cluster.start_chooser()
    cluster.add_host("a")
    client = cluster.client()
    for _ in range(2):
        client.hold(app="sim").release()
        with pytest.raises(RefusedError, match=cause):
            read(cluster)
    assert cause in client.status()["chooser"]["problems"][0]
    assert cause in cluster.chooser.log and path.read_bytes() == before
    path.rename(path.with_name("aside"))
    assert [row["grants"] for row in read(cluster)] == [2] * 4


def test_standbys_add_their_holds_and_count_a_host_once(cluster):
    cluster.add_standby_ports(1)
    choosers = [cluster.start_chooser() for _ in range(2)]
    began = time.time()
    cluster.start_reporter("a", "cpus=4")
    eventually(lambda: all("a joined" in chooser.log for chooser in choosers))
    for port in cluster.ports:
        cluster.client(dhost=f"127.0.0.1:{port}").hold().release()
    time.sleep(0.5)
    (row,) = read(cluster, by="host")
    assert row["grants"] == 2 and 0.4 < row["covered"] < time.time() - began
    assert row["cpu_total"] == pytest.approx(4 * row["covered"])
    choosers[0].kill()
    with pytest.warns(RuntimeWarning, match="part of the usage is missing"):
        rows = block(read_usage(cluster.client()._api, "1h", None, by="user"))
    assert rows[0]["grants"] == 1


@pytest.mark.parametrize(("replicated", "covered"), [(False, 200), (True, 300)])
def test_only_replicated_choosers_have_their_totals_added(replicated, covered):
    row = {"kind": "farm", "name": "", "counter": "", "step": 0, "cpu_held": 5}
    parts = [
        {"rows": [row | {"covered": seconds, "cpu_total": 4 * seconds}], "replicated": replicated}
        for seconds in (100, 200)
    ]
    (span,) = add_up(parts, [0, 300])
    assert (span["covered"], span["cpu_total"], span["cpu_held"]) == (covered, 4 * covered, 10)
