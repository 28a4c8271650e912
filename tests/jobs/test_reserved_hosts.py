"""Jobs on hosts that are reserved, booked or being drained."""

import subprocess
from pathlib import Path

from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import gated, let_end, started

ANN, BOB = {"LOGNAME": "ann"}, {"LOGNAME": "bob"}
WHERE = ["sh", "-c", "echo $SCHEDLOAD_HOST"]


def test_run_and_batch_work_on_my_host_while_others_are_kept_off(lab):
    lab.run("set_stored", "reservable=1", "reserve", "--host", "a", env=ANN)
    lab.cluster.add_host("b", 9999)
    assert lab.run("run", "--mine", "--", *WHERE, env=ANN).stdout == "a\n"
    Path("jobs").write_text("true\n" * 20)
    lab.run("batch", "jobs", "--mine", env=ANN)
    eventually(lambda: len(lab.client.history(host="a", user="ann")) >= 21)
    lab.run("run", "--host", "a", "--wait", 0.1, "--", "true", env=BOB, status=125)


def test_a_timeout_keeps_a_job_off_a_booked_host_and_a_shorter_line_passes_it(lab):
    lab.run("set_stored", "reservable=1", "--host", "a")
    (booking,) = lab.json("reserve", "--host", "a", "--from", "+30m", "--for", "1h", env=ANN)
    refusal = lab.run("run", "--timeout=1h", "--wait=0.1", "--", "true", env=BOB, status=125)
    assert "ann has booked" in refusal.stderr
    Path("jobs").write_text("--timeout 1h -- true\n" * 40 + "--timeout 1m -- touch short\n")
    batch = lab.spawn("batch", "jobs", env=BOB)
    eventually(Path("short").exists)
    assert "a host that is not booked" in lab.client.ps()[-1]["reason"]
    lab.run("release", "--id", booking["id"])
    assert batch.wait(PATIENCE) == 0


def test_nothing_is_preempted_and_drain_waits_for_the_job(lab):
    job = lab.spawn("run", "--", *gated("sim"), env=BOB, stdout=subprocess.DEVNULL)
    job_id = started("sim")[0]
    told = lab.run("set_stored", "reservable=1", "reserve", "--host", "a", env=ANN).stderr
    assert f"still running on a: bob's job {job_id} (sh -c" in told
    assert job_id in lab.run("reservations").stdout
    draining = lab.spawn("drain", "--wait", "--host", "a")
    eventually(lambda: lab.client.get_host("a").drained)
    lab.run("drain", "--host", "a", "--wait", 0.5, status=1)
    assert draining.poll() is None
    let_end("sim")
    assert (draining.wait(PATIENCE), job.wait(PATIENCE)) == (0, 0)
