"""What a batch calls ok, what --resume and --restart run, and that tries never overlap."""

import os
from pathlib import Path

import psutil
import pytest

from tests import resumes
from tests.daemons import PATIENCE, eventually
from tests.jobs.interfaces import logged_ends
from tests.jobs.lab import let_end, started
from tests.jobs.scripts import (
    IGNORE_TERM,
    fill_the_disk,
    gate,
    in_another_session,
    supervisor,
)
from tests.jobs.watching import records, script
from tests.sshd import with_each_ssh


def write_jobs(*lines):
    Path("jobs").write_text("\n".join(lines) + "\n")


def outcomes():
    return [end["outcome"] for end in logged_ends()]


def kill_its_ssh(batch):
    for child in psutil.Process(batch.pid).children():
        child.kill()


def test_a_batch_that_is_killed_at_random_moments_has_every_output_whole(lab, ssh):
    result = resumes.Trial(lab.cluster, ssh, kills=3, seed=1).run()
    assert resumes.is_sound(result), result


def test_a_job_whose_output_did_not_fit_on_the_disk_is_not_ok(lab):
    write_jobs("seq 46000")  # The job can finish before the last of its output is written.
    assert lab.run("batch", "jobs", preexec_fn=fill_the_disk, status=None).returncode != 0
    assert "ok" not in outcomes()
    lab.run("batch", "jobs", "--resume", "--retries", 1)
    output = Path(f"jobs.out/{logged_ends()[-1]['output']}.out")
    assert len(output.read_text().split()) == 46000


def test_name_and_command_together_identify_a_job(one, work):
    script(work / "t", "echo >> ran; mkdir first")
    write_jobs("--name a -- ./t", "--name b -- ./t")
    one.run("batch", "jobs", "--max-jobs", 1, status=1)
    Path("first").rmdir()
    write_jobs("--name b -- ./t")
    one.run("batch", "jobs", "--resume", "--retries", 1)
    assert Path("ran").read_text() == "\n" * 3
    assert (logged_ends()[-1]["name"], outcomes()[-1]) == ("b", "ok")
    write_jobs("--name b -- echo another command")
    assert one.json("batch", "jobs", "--resume")["skipped"] == 0


def test_resume_says_how_many_it_skipped_and_the_advice_offers_restart(one):
    write_jobs("echo >> ran", "echo >> ran")
    one.run("batch", "jobs")
    advice = one.run("batch", "jobs", status=2).stderr
    assert "--resume" in advice and "--restart" in advice
    said = one.run("batch", "jobs", "--resume").stderr
    assert any("2" in line and "skipped" in line for line in said.splitlines()), said
    assert one.json("batch", "jobs", "--resume")["skipped"] == 2
    assert Path("ran").read_text() == "\n" * 2


def test_restart_runs_everything_and_keeps_each_earlier_run_aside(one):
    write_jobs("cat word")
    for word in ("first", "second", "third"):
        Path("word").write_text(word)
        one.run("batch", "jobs", "--restart")
    kept = [Path("jobs.out", one, "1.1.out").read_text() for one in ("earlier.1", "earlier.2", ".")]
    assert (kept, outcomes()) == (["first", "second", "third"], ["ok"])
    assert len(logged_ends("jobs.out/earlier.1")) == 1
    assert "--resume" in one.run("batch", "jobs", "--restart", "--resume", status=2).stderr


def test_restart_leaves_the_users_own_files_in_the_output_directory(one):
    write_jobs("true")
    Path("notes.out").touch()
    for _ in range(2):
        one.run("batch", "jobs", "--restart", "--output-dir", ".")
    assert {"jobs", "notes.out", "1.1.out"} <= set(os.listdir())
    assert sorted(os.listdir("earlier.1")) == ["1.1.err", "1.1.out", "joblog.jsonl"]


def test_restart_moves_nothing_for_a_bad_file_or_from_under_a_running_batch(lab):
    write_jobs(gate("j"))
    batch = lab.spawn("batch", "jobs")
    started("j")
    assert "another batch" in lab.run("batch", "jobs", "--restart", status=1).stderr
    let_end("j")
    assert batch.wait(PATIENCE) == 0
    write_jobs("--mem lots -- true")
    assert "line 1" in lab.run("batch", "jobs", "--restart", status=2).stderr
    assert (outcomes(), Path("jobs.out/earlier.1").exists()) == (["ok"], False)


@with_each_ssh
def test_resume_runs_the_jobs_that_lost_their_link(lab):
    write_jobs(*map(gate, "abcd"))
    batch = lab.spawn("batch", "jobs")
    for name in "abcd":
        started(name)
    kill_its_ssh(batch)
    assert batch.wait(PATIENCE) == 1 and "4 unfinished" in batch.stderr.read()
    assert outcomes() == ["interrupted"] * 4
    eventually(lambda: not lab.client.ps())
    let_end("all")
    summary = lab.json("batch", "jobs", "--resume")
    assert (summary["ok"], summary["skipped"]) == (4, 0)
    assert not any(record["failed"] for record in records(lab.cluster).values())


@pytest.mark.parametrize("victim", ["runner", "login", "ssh", "batch"])
@with_each_ssh
def test_no_two_tries_of_a_job_overlap(lab, victim):
    Path("job").write_text(
        "exec 9>lock; flock -n 9 || echo >> clashes\n"
        "mkdir tried || exec touch tried-again\n"
        + IGNORE_TERM
        + in_another_session("worker", gate("worker"))
        + gate("j")
    )
    write_jobs("exec sh job")
    words = ["batch", "jobs", "--retries", 1, "--grace", 1]
    batch = lab.spawn(*words)
    runner = started("j")[2]
    if victim == "batch":
        batch.kill()
        batch.wait()
        lab.run(*words, "--resume")
    else:
        kill_its_ssh(batch) if victim == "ssh" else supervisor(victim, runner).kill()
        assert batch.wait(PATIENCE) == 0, batch.stderr.read()
    assert {"clashes", "tried-again"} & set(os.listdir()) == {"tried-again"}


@pytest.mark.parametrize("is_a_crash", [True, False], ids=["crash", "edit"])
def test_output_that_a_crash_cut_short_is_made_again_but_not_one_that_was_edited(here, is_a_crash):
    Path("jobs").write_text("echo x >> ran; seq 1000\n")
    here.run("batch", "jobs")
    output = Path("jobs.out/1.1.out")
    written = output.stat().st_mtime
    output.write_text("1\n")
    os.utime(output, (written, written if is_a_crash else written + 60))
    here.run("batch", "jobs", "--resume")
    assert len(Path("ran").read_text().split()) == (2 if is_a_crash else 1)
