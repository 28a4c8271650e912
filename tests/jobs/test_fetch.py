"""`--fetch` and `rschedule fetch`: bringing results back from a job's copy."""

import os
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT
from tests.jobs.separate import git, read, write
from tests.jobs.test_sync import ODD
from tests.spools import kill, own_spool, process_of
from tests.sshd import with_each_ssh


def run(lab, line, *options, **more):
    return lab.run("run", "--sync", *options, "--", "sh", "-c", line, **more)


def waiting(apart, line):
    """A line that runs this, says so outside its copy, and waits for `go`."""
    return (
        f"{line}; touch {apart.folder}/began; until [ -e {apart.folder}/go ]; do sleep 0.05; done"
    )


def began(apart):
    eventually((apart.folder / "began").exists)


def go(apart):
    (apart.folder / "go").touch()


@with_each_ssh
def test_results_come_back_even_from_a_job_that_failed(apart, lab, tmp_path):
    write(ODD, tmp_path / "odd")
    line = f"cp -a {tmp_path}/odd out; ln -s -- -rf out/link; chmod 700 out/-rf; seq 400000 > a.txt"
    done = run(lab, f"{line}; touch b.dat; exit 3", "--fetch", "out/", "--fetch", "*.txt", status=3)
    assert not done.stderr and sorted(os.listdir()) == ["a.txt", "out"]
    assert read("out") == ODD | {"link": "-rf!"} and os.readlink("out/link") == "-rf"
    assert os.stat("out/-rf").st_mode & 0o777 == 0o700
    assert Path("a.txt").read_text().split() == [str(n) for n in range(1, 400001)]


def test_fetch_later_takes_what_the_job_made_or_changed(apart, lab):
    write({"same": "", "edited": "1", "old/x": "x"})
    done = run(lab, "echo $SCHEDLOAD_JOB_ID; printf 2 >> edited; mv old logs; touch ./-n")
    job = done.stdout.strip()
    assert f"wrote 3 files in its copy. `rschedule fetch {job}`" in done.stderr
    assert lab.json("fetch", job, "logs", "--", "-n") == ["-n", "logs/x"]
    assert "matches 'same'" in lab.run("fetch", job, "same").stderr
    fetched = lab.run("fetch", job)
    assert fetched.stdout == "fetched 3 files\n" and "replaced edited" in fetched.stderr
    assert read() == {"same": "", "edited": "12", "old/x": "x", "logs/x": "x", "-n": ""}
    assert not lab.run("fetch", job).stderr


def test_a_file_that_has_changed_here_is_kept(apart, lab):
    write({"x": "given", "y": "given"})
    line = waiting(apart, "printf job | tee x y z > /dev/null")
    job = lab.spawn("run", "--sync", "--fetch", "?", "--", "sh", "-c", line)
    began(apart)
    write({"x": "edits", "z": "new"})
    go(apart)
    said, name = job.communicate(timeout=PATIENCE)[1], lab.client.history()[0]["id"]
    assert job.returncode == 0 and "replaced y" in said and f"x.{name}" in said
    assert read() == {"x": "edits", "y": "job", "z": "new", f"x.{name}": "job", f"z.{name}": "job"}


def test_an_ignored_file_is_replaced_unless_it_has_come_here_since(apart, lab):
    write({".gitignore": "out\nbest\n", "out/m": "old", "best/m": "only copy"})
    line = "mkdir out; printf $SCHEDLOAD_JOB_ID > out/m"
    assert "replaced out/m" in run(lab, line, "--fetch", "out").stderr
    job = lab.spawn("run", "--sync", "--fetch", "out", "--", "sh", "-c", waiting(apart, line))
    began(apart)
    shutil.rmtree("out")
    os.rename("best", "out")
    go(apart)
    assert job.wait(PATIENCE) == 0
    assert len(read("out")) == 2 and read("out")["m"] == "only copy"


@pytest.mark.parametrize("ignored", ["", "*.log"])
def test_a_log_is_added_to_by_each_job_and_each_try(apart, lab, ignored):
    write({".gitignore": ignored, "logs/all.log": "earlier\n"})
    line = "echo try $SCHEDLOAD_TRY; [ $SCHEDLOAD_TRY = 2 ]"
    for _ in range(2):
        job = lab.detach("--sync", "--log", "logs/all.log", "--retries", 1, "--", "sh", "-c", line)
        lab.run("wait", job)
    lab.run("fetch", job)
    assert read("logs") == {"all.log": "earlier\n" + "try 1\ntry 2\n" * 2}


@pytest.mark.parametrize(
    ("end", "status"), [("setsid sleep 3 &>/dev/null &", 0), ("kill -9 $PPID", 125)]
)
def test_what_a_job_was_given_is_no_result_however_it_ends(apart, lab, end, status):
    write({"gone.py": ""})
    line = f"rm {shlex.quote(os.path.abspath('gone.py'))}; touch made; {end}"
    lab.run("run", "--sync", "--fetch", ".", "--", "bash", "-c", line, status=status)
    assert read() == {"made": ""}


def test_an_interrupted_fetch_leaves_no_part_of_a_file_and_says_what_to_do(apart, lab):
    stopped = ExitStack()
    job = lab.spawn("run", "--sync", "--fetch", "big", "--", "truncate", "-s", "4G", "big")
    eventually(os.listdir)
    for login in psutil.Process(job.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            login.suspend()
            stopped.callback(kill, login)
    job.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        job.wait(0.5)
    job.send_signal(signal.SIGINT)
    with stopped:
        assert job.wait(PATIENCE) == 130
    assert not os.listdir() and "`rschedule fetch " in job.stderr.read()


def test_two_jobs_files_of_one_name_are_both_kept(apart, lab):
    job = "sh", "-c", "printf $SCHEDLOAD_INDEX > out"
    done = lab.run("run", "--sync", "--fetch", "out", "--array", "1-6", "--", *job)
    assert sorted(path.read_text() for path in Path().glob("out*")) == list("123456")
    assert done.stderr.count("saved out.") == 5


def test_in_another_directory_nothing_is_replaced(apart, lab, tmp_path):
    write({"out": "mine"}, other := tmp_path / "other")
    job = run(lab, "printf job > out; echo $SCHEDLOAD_JOB_ID").stdout.strip()
    lab.run("fetch", job, cwd=other)
    assert read(other) == {"out": "mine", f"out.{job}": "job"}


def test_nothing_is_written_outside_the_directory_or_into_its_repository(apart, lab, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    git("init")
    write({".gitignore": "out\n"})
    Path("out").symlink_to(outside)
    for pattern in "../x", "/etc/passwd", "", "out/x":
        run(lab, "true", "--fetch", pattern, status=125)
    assert not lab.client.history()
    head = Path(".git/HEAD").read_text()
    line = "mkdir out .git; touch out/x .git/HEAD good"
    said = run(lab, line, "--fetch", ".", status=125).stderr
    assert "out/x: it would be outside this directory, or in a .git. It stays on a" in said
    assert not read(outside) and Path("good").exists() and Path(".git/HEAD").read_text() == head
    Path("out").unlink()
    assert lab.json("fetch", lab.client.history()[0]["id"]) == ["good", "out/x"]


def test_a_job_that_is_interrupted_has_its_results_fetched(apart, lab):
    job = lab.spawn("run", "--sync", "--fetch", "x", "--", "sh", "-c", waiting(apart, "touch x"))
    began(apart)
    assert "has not ended" in lab.run("fetch", lab.client.ps()[0]["id"], status=1).stderr
    job.send_signal(signal.SIGINT)
    assert job.wait(PATIENCE) == 130 and Path("x").exists()


def test_the_results_are_those_of_the_last_try(apart, lab):
    lab.add_host("b")
    line = "printf $SCHEDLOAD_TRY > out; [ $SCHEDLOAD_TRY = 2 ]"
    run(lab, line, "--retries", 1, "--fetch", "out")
    assert read() == {"out": "2"}
    copies = apart.copies("a") + apart.copies("b")
    assert [(one / "fetched.json").exists() for one in copies] == [True, True]
    Path("out").unlink()
    lab.run("fetch", lab.client.history()[0]["id"])
    assert read() == {"out": "2"}


def test_a_batch_whose_results_cannot_be_fetched_fails_and_resume_gets_them(apart, lab):
    write({"jobs": f"touch x {apart.folder}/down-a; echo ran >> {apart.folder}/runs"})
    batch = "batch", "--sync", "--fetch", "x", "jobs"
    assert "cannot reach a" in lab.run(*batch, status=1).stderr and not Path("x").exists()
    (apart.folder / "down-a").unlink()
    lab.run(*batch, "--resume")
    assert Path("x").exists() and (apart.folder / "runs").read_text() == "ran\n"


def test_a_detached_job_is_over_only_once_its_results_are_here(apart, lab):
    line = f"echo said; printf job > x; touch {apart.folder}/down-a"
    hook = "--on-end", "cp x hooked"
    job = lab.detach("--sync", "--fetch", "x", "--fetch", "typo", *hook, "--", "sh", "-c", line)
    eventually(lambda: "cannot be fetched yet" in lab.run("ps").stdout)
    kill(process_of(own_spool()))
    (apart.folder / "down-a").unlink()
    lab.run("wait", job)
    assert Path("x").read_text() == "job" and lab.run("logs", job).stdout == "said\n"
    log = Path(f"schedload-{job}.log").read_text()
    assert log == "said\nrschedule: no file that the job made or changed matches 'typo'\n"
    eventually(Path("hooked").exists)


def test_a_job_with_no_copy_is_named(apart, lab):
    job = lab.client.run(["true"]).job_id
    assert "it had no --sync" in lab.run("fetch", job, status=1).stderr
    assert "needs --sync" in lab.run("run", "--fetch", "x", "--", "true", status=125).stderr


@with_each_ssh
def test_a_sweep_from_a_machine_that_goes_away_is_fetched_whole(apart, lab, work, tmp_path):
    lab.add_host("b")
    write({"seed": "then"})
    via = "--sync", "--via", "gate"
    first = lab.detach(*via, *SEAT, "--", "sh", "-c", waiting(apart, "echo first"))
    line = "mkdir r; cat seed > r/$SCHEDLOAD_INDEX; echo said $SCHEDLOAD_INDEX; "
    line += f"[ $SCHEDLOAD_INDEX != 3 -o -e {tmp_path}/mended ]"
    sweep = lab.detach(
        *via, "--after", first, "--array", "1-8", "--fetch", "r", "--", "sh", "-c", line
    )
    write({"seed": "now!"})
    work.rename(away := tmp_path / "away")
    shutil.rmtree(os.environ["XDG_STATE_HOME"])
    go(apart)
    lab.run("wait", sweep, status=1)
    away.rename(work)
    assert not own_spool().exists() and read() == {"seed": "now!"}
    lab.run("fetch", sweep)
    assert read("r") == {str(n): "then" for n in range(1, 9)}
    outputs = read(f"schedload-{sweep}.out")
    assert [outputs[f"{n}.1.out"] for n in range(1, 9)] == [f"said {n}\n" for n in range(1, 9)]
    assert "1 failed" in outputs["batch.log"] and "joblog.jsonl" in outputs
    assert lab.run("logs", f"{sweep}.2").stdout == "said 2\n"
    assert lab.json("fetch", first) == [f"schedload-{first}.log"]
    (tmp_path / "mended").touch()
    again = lab.run("rerun", sweep).stdout.strip()
    lab.run("wait", again)
    assert f"schedload-{sweep}.out/3.2.out" in lab.json("fetch", again)
