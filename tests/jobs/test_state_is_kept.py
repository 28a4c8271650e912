"""Real jobs, while the chooser is killed, backed up, restored or moved to etcd."""

import shutil
import socket
from pathlib import Path

import pytest

from tests.daemons import eventually
from tests.etcd import Operator, needs_etcd
from tests.jobs.lab import SEAT, gated, let_end, started
from tests.restoring import restore, state_of
from tests.stored.samples import execute

IN_EACH_STORE = pytest.mark.parametrize("has_etcd", [False, pytest.param(True, marks=needs_etcd)])


def start_lab(idle_lab, has_etcd):
    etcd = has_etcd and {"endpoints": [Operator(idle_lab.cluster).url], "lease": 2}
    return idle_lab.start(
        owner_silence=60, user_limit={"jobs": 8}, **{"etcd": etcd} if etcd else {}
    )


def start_batch(lab, count, seconds):
    Path("jobs").write_text(f"sleep {seconds}; echo >> ran\n" * count)
    Path("ran").touch()
    return lab.spawn("batch", "jobs")


def await_jobs(count):
    eventually(lambda: Path("ran").stat().st_size >= count)


def check_use(lab):
    """Each job has a hold of its own, which lasts a little longer than it does."""
    eventually(lambda: not lab.client.holds())
    rows = [row for row in lab.client.history() if row["elapsed"] is not None]
    (total,) = [row["total"] for row in lab.json("usage") if row["kind"] == "user"]
    least = sum(row["elapsed"] for row in rows)
    for kind in "user", "host":
        (span,) = lab.json("usage", "--since", "1h", "--by", kind)
        assert span["cpu_held"] > 0.99 * least and total > 0.99 * least
        # A hold may be granted to a job that then runs under another.
        assert len(rows) <= span["grants"] < 1.2 * len(rows)
    (span,) = lab.json("usage", "--since", "1h", "--by", "user")
    assert span["cpu_used"] == pytest.approx(sum(row["cpu_time"] for row in rows), rel=0.1)
    return rows


@pytest.mark.slow
@IN_EACH_STORE
def test_every_job_of_a_batch_is_counted_although_the_chooser_is_killed_often(idle_lab, has_etcd):
    lab = start_lab(idle_lab, has_etcd)
    batch = start_batch(lab, 200, 0.2)
    for count in range(20, 200, 40):
        await_jobs(count)
        lab.chooser.restart()
    assert batch.wait(120) == 0
    lab.chooser.restart()
    assert len(check_use(lab)) == 200


@pytest.mark.slow
@IN_EACH_STORE
def test_a_backup_taken_during_a_batch_restores_to_a_farm_that_agrees(idle_lab, has_etcd):
    lab = start_lab(idle_lab, has_etcd)
    lab.add_host("b", "reservable=1")
    lab.run("reserve", "--host", "b", "--from", "2030-01-01", "--for", "1h")
    long_id = lab.detach(*SEAT, "--", *gated("long"))
    started("long")
    bookings = lab.json("reservations")
    batch = start_batch(lab, 100, 0.2)
    await_jobs(40)
    before = {row["id"] for row in lab.client.history()}
    lab.run("backup", "farm.backup")
    assert batch.wait(120) == 0
    final = {row["id"]: row["status"] for row in lab.client.history()}

    lab.chooser.kill()
    shutil.rmtree(state_of(lab.chooser))
    restore(lab.cluster, lab.chooser, "farm.backup", *["--replace"] * has_etcd)
    lab.chooser.start()
    lab.cluster.await_hosts("a", "b")
    # The reporters say how the jobs that were running at the backup have ended.
    eventually(lambda: [row["id"] for row in lab.client.ps()] == [long_id])
    assert lab.json("reservations") == bookings and not lab.seat_is_free()
    rows = lab.client.history()
    assert before < {row["id"] for row in rows}
    assert all(final[row["id"]] == row["status"] for row in rows)
    let_end("long")
    assert lab.client.wait(long_id) == 0
    # The holds of jobs that had yet to start would lapse only after `owner_silence`.
    for hold in lab.client.holds():
        lab.run("hold_release", hold["key"])
    ran = sum(row["elapsed"] or 0 for row in lab.client.history())
    (span,) = lab.json("usage", "--since", "1h", "--by", "user")
    assert span["cpu_held"] > 0.99 * ran and lab.seat_is_free()


def test_a_licence_that_was_granted_after_the_backup_is_not_granted_again(lab):
    lab.run("backup", "farm.backup")
    with lab.client.hold(use="vcs") as hold:
        lab.chooser.kill()
        restore(lab.cluster, lab.chooser, "farm.backup", "--replace")
        lab.chooser.start()
        eventually(lambda: [one["key"] for one in lab.client.holds()] == [hold.key])


@needs_etcd
def test_adding_etcd_keeps_the_bookings_and_a_running_job_with_its_licence(lab):
    lab.add_host("b", "reservable=1")
    lab.run("reserve", "--host", "b", "--from", "2030-01-01", "--for", "1h")
    job_id = lab.detach(*SEAT, "--", *gated("j"))
    started("j")
    bookings = lab.json("reservations")
    lab.chooser.kill()
    with lab.chooser.config.open("a") as config:
        config.write(f"etcd: {Operator(lab.cluster).url}\n")
    lab.chooser.start()
    lab.cluster.await_hosts("a", "b")
    assert lab.json("reservations") == bookings and not lab.seat_is_free()
    let_end("j")
    assert lab.client.wait(job_id) == 0
    assert [path.name for path in state_of(lab.chooser).glob("chooser.*")] == [
        "chooser.db.carried-over"
    ]


@pytest.mark.parametrize("how", ["running", "kill", "stop"])
def test_moving_the_history_and_the_usage_file_away_loses_nothing(here, how):
    def run_job():
        job_id = here.run("run", "--", "printenv", "SCHEDLOAD_JOB_ID").stdout.strip()
        (span,) = here.json("usage", "--since", "1h", "--by", "user")
        assert span["grants"] == 1 and job_id in [row["id"] for row in here.json("history")]
        return job_id

    job_id = run_job()
    if how != "running":
        getattr(here.chooser, how)()
    for name in "history.db", "usage.db":
        (state_of(here.chooser) / name).rename(name)
    assert execute("history.db", "SELECT id FROM jobs") == [(job_id,)]
    assert execute("usage.db", "SELECT sum(grants) FROM samples WHERE kind = 'user'") == [(1,)]
    if how != "running":
        here.chooser.start()
        here.add_host(socket.gethostname())
    run_job()
