"""A bad host swallows few jobs, though nobody names an app."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import schedload
from schedload._core.features.track_records.records import ANY_APP
from tests.jobs.watching import records

# A good host takes a moment, so the bad one is always the first with room.
JOB = "[ $SCHEDLOAD_HOST != bad ] && sleep 0.1"


@pytest.fixture
def three(cluster, ssh, work, monkeypatch):
    monkeypatch.setenv("SCHEDLOAD_SSH", ssh)
    cluster.start_chooser({"daily_quota": 2})
    for name in ("bad", "good1", "good2"):
        cluster.add_host(name, 2)
    return cluster


def test_through_batch(three):
    Path("jobs").write_text(f"{JOB}\n" * 40)
    summary = three.json("batch", "jobs", status=1)
    assert summary["ok"] >= 34 and {one["host"] for one in summary["failures"]} == {"bad"}
    assert [host for host, _ in records(three)] == ["bad"]


@pytest.mark.slow
def test_through_run(three):
    def run(_):
        return three.run("run", "--", "sh", "-c", JOB, status=None).returncode

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(40))).count(0) >= 34


def test_a_command_that_fails_everywhere_restricts_no_host(three):
    Path("jobs").write_text("false\n" * 40)
    assert three.json("batch", "jobs", status=1)["failed"] == 40
    assert records(three) == {}


def test_hold_run_records_a_failed_start(remote):
    remote.add_host("down-idle", 64)
    remote.add_host("busy", 4, rating_adder=3)
    client, failures = remote.client(), 0
    for _ in range(12):
        with client.hold() as hold:
            try:
                hold.run(["true"])
            except schedload.RefusedError:
                failures += 1
    assert failures == 1
    assert records(remote)["down-idle", ANY_APP]["state"] != "good"
