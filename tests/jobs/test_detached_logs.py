"""What a detached job's log holds, and when."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.daemons import eventually
from tests.jobs.lab import gated, started
from tests.jobs.scripts import IGNORE_TERM
from tests.jobs.watching import script

PRINTS_AND_WAITS = """
import os, time
print("step 1")
open("printed", "w").close()
while not os.path.exists("all.open"):
    time.sleep(0.02)
"""


@pytest.fixture(autouse=True)
def buffered_by_default(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def test_what_python_prints_is_in_the_log_at_once_and_after_a_cancel(lab):
    job_id = lab.detach("--", sys.executable, "-c", PRINTS_AND_WAITS)
    eventually(Path("printed").exists)
    assert lab.run("logs", job_id).stdout == "step 1\n"
    lab.run("cancel", job_id)
    assert lab.run("logs", job_id).stdout.startswith("step 1\n")


def test_so_is_what_it_prints_in_a_batch(lab):
    Path("prints.py").write_text(PRINTS_AND_WAITS)
    Path("jobs").write_text(f"{sys.executable} prints.py\n")
    lab.spawn("batch", "jobs")
    output = Path("jobs.out/1.1.out")
    eventually(lambda: output.exists() and output.read_text() == "step 1\n")


def test_the_user_may_keep_pythons_buffer_and_a_job_with_no_log_does(lab):
    job = ["--", "sh", "-c", 'echo "<${PYTHONUNBUFFERED-unset}>"']
    job_id = lab.detach(*job, env={"PYTHONUNBUFFERED": ""})
    assert lab.run("logs", "--follow", job_id).stdout == "<>\n"
    assert lab.run("run", *job).stdout == "<unset>\n"


def test_opening_dev_stderr_or_dev_stdout_erases_nothing(lab):
    script = "echo 1; echo 2 >&2; echo 3 > /dev/stderr; echo 4 > /dev/stdout; echo 5"
    job_id = lab.detach("--", "sh", "-c", script)
    lab.run("wait", job_id)
    assert lab.run("logs", job_id).stdout.split() == list("12345")
    Path("jobs").write_text(script + "\n")
    lab.run("batch", "jobs")
    outputs = [Path(f"jobs.out/1.1.{stream}").read_text().split() for stream in ("out", "err")]
    assert outputs == [list("145"), list("23")]


@pytest.mark.parametrize(
    ("ending", "status", "why"),
    [("timeout", 124, "time"), ("cancel", 143, "cancelled"), ("signal", 138, "USR1")],
)
def test_the_last_line_and_wait_say_why_a_job_ended(lab, ending, status, why):
    limit = ["--timeout", 1] if ending == "timeout" else []
    job_id = lab.detach(*limit, "--", *gated("j", "printf 'half a line'; "))
    pid = started("j")[1]
    if ending == "cancel":
        lab.run("cancel", job_id)
    elif ending == "signal":
        os.kill(pid, signal.SIGUSR1)
    assert why in lab.run("wait", job_id, status=status).stderr
    first, *_, last = lab.run("logs", job_id).stdout.splitlines()
    assert first.startswith("half a line") and last.startswith("rschedule: ") and why in last


def test_a_job_that_exits_by_itself_gets_no_last_line(lab):
    job_id = lab.detach("--", "sh", "-c", "echo failing; exit 3")
    lab.run("wait", job_id, status=3)
    assert lab.run("logs", job_id).stdout == "failing\n"


@pytest.mark.slow
def test_a_checkpoint_that_takes_six_seconds_is_whole_when_cancel_returns(lab):
    save = 'trap "" TERM; echo half; sleep 6; echo whole; exit 0'
    job_id = lab.detach("--", *gated("j", f"trap '{save}' TERM; "))
    started("j")
    lab.run("cancel", job_id)
    assert "half\nwhole\n" in lab.run("logs", job_id).stdout
    assert "cancelled" in lab.run("wait", job_id, status=143).stderr


def test_a_second_cancel_can_shorten_the_grace_of_the_first(lab):
    job_id = lab.detach("--grace", "1h", "--", *gated("j", "trap 'touch told' TERM; "))
    started("j")
    lab.spawn("cancel", job_id)
    eventually(Path("told").exists)
    lab.client.cancel(job_id, grace=0)
    assert lab.client.wait(job_id) == 137


def test_a_cancel_by_a_login_keeps_to_the_jobs_grace(lab):
    job_id = lab.detach("--grace", 0.1, "--", *gated("j", IGNORE_TERM))
    started("j")
    lab.reporter.kill()
    try:
        lab.run("cancel", job_id, timeout=25)
    finally:
        lab.reporter.start()
    assert (lab.row(job_id)["reason"], lab.row(job_id)["status"]) == ("cancelled", 137)


def test_percent_j_in_the_logs_name_is_the_id(lab):
    for word in ("one", "two"):
        job = lab.json("run", "--detach", "--log", "o-%j.log", "--", "echo", word)
        lab.run("wait", job["id"])
        assert Path(job["log"]).name == f"o-{job['id']}.log"
        assert Path(job["log"]).read_text() == lab.run("logs", job["id"]).stdout == f"{word}\n"


@pytest.mark.parametrize("other", ["short\n", "another file, and a longer one\n"])
def test_a_file_that_took_the_logs_name_is_not_shown_as_the_log(lab, other):
    job_id = lab.detach("--log", "out.log", "--", "echo", "the job's output")
    lab.run("wait", job_id)
    Path("out.log").unlink()
    Path("out.log").write_text(other)
    done = lab.run("logs", job_id, status=1)
    assert done.stdout == "" and "gone" in done.stderr


def test_nor_is_one_that_took_the_name_of_a_batchs_log(lab):
    Path("jobs").write_text("true\n")
    name = lab.run("batch", "jobs", "--detach").stdout.strip()
    lab.run("wait", name)
    assert "1 ok" in lab.run("logs", name).stdout
    Path("jobs.out/batch.log").unlink()
    Path("jobs.out/batch.log").write_text("another file\n" * 100)
    done = lab.run("logs", name, status=1)
    assert done.stdout == "" and "gone" in done.stderr


def test_a_job_whose_log_fills_goes_on_and_is_no_success(lab, ssh, tmp_path):
    small = script(tmp_path / "small", f'exec {ssh} "$1" "ulimit -S -f 1; $2"')
    job_id = lab.detach("--ssh", f"'{small}'", "--", "sh", "-c", "seq 100000; touch saved")
    assert "could not be written" in lab.run("wait", job_id, status=125).stderr
    assert Path("saved").exists()


def test_a_daemon_goes_on_writing_to_the_log_after_its_job(lab):
    daemon = "until [ -e all.open ]; do sleep 0.1; done; echo late"
    job_id = lab.detach("--log", "out", "--", "setsid", "--fork", "sh", "-c", daemon)
    lab.run("wait", job_id)
    Path("all.open").touch()
    eventually(lambda: Path("out").read_text() == "late\n")
