import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from schedload._model.units import MB
from tests.daemons import PATIENCE, eventually
from tests.jobs.watching import have_ended, read_until
from tests.sshd import with_each_ssh

SAMPLE_LOG = Path(__file__).parent.parent / "data" / "joblog-v1.jsonl"
LOG = Path("jobs.out/joblog.jsonl")
UNTIL_OPEN = "until [ -e open ]; do sleep 0.05; done"


def write_jobs(*lines):
    Path("jobs").write_text("\n".join(lines) + "\n")


def logged(event, *keys):
    rows = LOG.read_text().split("\n")[1:-1] if LOG.exists() else []
    found = [record for record in map(json.loads, rows) if record["event"] == event]
    return [tuple(record[key] for key in keys) for record in found]


def words_in(name):
    return Path(name).read_text().split() if Path(name).exists() else []


@with_each_ssh
def test_outputs_are_kept_apart_and_every_end_is_logged(remote):
    remote.add_host("a", 4)
    write_jobs(
        "echo out $SCHEDLOAD_CPUS; echo err >&2; cat",
        "--cpus 3 -- echo $SCHEDLOAD_CPUS; exit 9",
        "--timeout 0.1 -- sleep 600",
    )
    summary = remote.json("batch", "jobs", status=1)
    assert [(one["line"], one["status"]) for one in summary.pop("failures")] == [(2, 9), (3, 124)]
    assert summary == {
        "jobs": 3,
        "ok": 1,
        "failed": 2,
        "unfinished": 0,
        "skipped": 0,
        "log": str(LOG),
    }
    outputs = [words_in(f"jobs.out/{name}") for name in ("1.1.out", "1.1.err", "2.1.out")]
    assert outputs == [["out", "1"], ["err"], ["3"]]
    ends = sorted(logged("end", "line", "outcome", "status"))
    assert ends == [(1, "ok", 0), (2, "failed", 9), (3, "timeout", 124)]
    assert len(os.listdir("jobs.out")) == 7
    assert "--resume" in remote.run("batch", "jobs", status=2).stderr


def test_a_command_reaches_the_shell_as_saved_whatever_the_locale(remote):
    remote.add_host("a", 4)
    Path("jobs").write_bytes(b"echo \xc3\xa9 \xff\n")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    remote.run("batch", "jobs", env=ascii_only)
    assert Path("jobs.out/1.1.out").read_bytes() == b"\xc3\xa9 \xff\n"


@pytest.mark.parametrize(
    ("line", "status"), [("--mem lots -- x", 2), ("--use nothing=1 -- x", 2), ("--cpus 9 -- x", 3)]
)
def test_a_bad_line_stops_the_batch_before_anything_starts(here, line, status):
    write_jobs("touch ran", line)
    assert "jobs, line 2: " in here.run("batch", "jobs", status=status).stderr
    assert os.listdir() == ["jobs"]


def test_a_job_that_does_not_fit_is_deferred_and_a_smaller_one_passes(remote):
    for name, cpus, memory in (("a", 4, 4096 * MB), ("b", 2, 8192 * MB)):
        remote.add_host(name, cpus, mem_total=memory, dynamic={"mem_free": memory})
    write_jobs(
        f"--cpus 3 --mem 1000M -- {UNTIL_OPEN}",
        "--cpus 4 --mem 1000M -- test -e open",
        "--cpus 1 --mem 6000M -- touch open",
    )
    remote.run("batch", "jobs")
    assert sorted(logged("start", "line", "host")) == [(1, "a"), (2, "a"), (3, "b")]


def test_priority_goes_before_the_order_of_lines(here):
    write_jobs(*(f"--priority {n} -- echo {n} >> ran" for n in (5, 0, 9, 1)))
    here.run("batch", "jobs", "--cpus", 4)
    assert words_in("ran") == ["0", "1", "5", "9"]


def test_max_jobs_bounds_how_many_run_at_once(here):
    write_jobs(*["mkdir alone && sleep 0.05 && rmdir alone"] * 4)
    assert here.json("batch", "jobs", "--max-jobs", 1)["ok"] == 4


def test_a_retry_goes_elsewhere(remote):
    for order, name in enumerate(["down-1", "bad", "good"]):
        remote.add_host(name, 4, rating_adder=order)
    write_jobs("test $SCHEDLOAD_HOST = good")
    remote.run("batch", "jobs", "--retries", 1)
    ends = logged("end", "host", "outcome", "output")
    assert ends == [("bad", "failed", "1.1"), ("good", "ok", "1.2")]


def test_with_one_host_retries_go_there_and_resume_can_add_more(here):
    write_jobs("echo x >> ran; false")
    here.run("batch", "jobs", "--retries", 1, status=1)
    here.run("batch", "jobs", "--resume", status=1)
    assert len(words_in("ran")) == 2
    here.run("batch", "jobs", "--resume", "--retries", 2, status=1)
    assert len(words_in("ran")) == 3


def test_a_job_that_starts_nowhere_fails(remote):
    remote.add_host("down-1", 4)
    write_jobs("true")
    assert "line 1: it could not start on down-1" in remote.run("batch", "jobs", status=1).stderr


def test_max_failures_starts_no_more(here):
    write_jobs("false", "true", "false", "touch ran", "touch ran")
    summary = here.json("batch", "jobs", "--cpus", 4, "--max-failures", 2, status=1)
    assert (summary["ok"], summary["failed"], summary["unfinished"]) == (1, 2, 2)
    assert not Path("ran").exists()


def test_a_bounded_queue_only_slows_a_batch(cluster, ssh, work):
    cluster.start_chooser("queue_limit: 2")
    cluster.add_host("a", 1)
    write_jobs(*["true"] * 4)
    assert cluster.json("batch", "jobs", "--ssh", ssh)["ok"] == 4


def test_resuming_after_kill_9_repeats_no_finished_job_and_skips_none(remote):
    remote.add_host("a", 2)
    held_up = f"echo $$ >> pids; {UNTIL_OPEN}; "
    write_jobs(*(held_up * (n > 2) + f"echo {n} >> ran" for n in range(1, 7)))
    batch = remote.spawn("batch", "jobs")
    eventually(lambda: len(words_in("pids")) == 2)
    assert "another batch" in remote.run("batch", "jobs", "--resume", status=1).stderr
    batch.kill()
    eventually(lambda: have_ended(map(int, words_in("pids"))))
    assert sorted(words_in("ran")) == ["1", "2"]
    Path("open").touch()
    assert remote.json("batch", "jobs", "--resume")["ok"] == 6
    assert sorted(words_in("ran")) == list("123456")


def test_a_job_that_finished_unheard_is_not_repeated(remote):
    remote.add_host("a", 2)
    write_jobs(f"echo $$ >> pids; {UNTIL_OPEN}")
    batch = remote.spawn("batch", "jobs")
    eventually(lambda: words_in("pids"))
    batch.send_signal(signal.SIGSTOP)
    Path("open").touch()
    eventually(lambda: words_in("jobs.out/.1.1.ended"))
    batch.kill()
    batch.wait()
    assert logged("end") == []
    remote.run("batch", "jobs", "--resume")
    assert (len(words_in("pids")), logged("end", "outcome")) == (1, [("ok",)])


@with_each_ssh
def test_ctrl_c_ends_the_jobs_and_counts_none_as_failed(remote):
    remote.add_host("a", 1)
    write_jobs("echo $$ >> pids; exec sleep 600", "true")
    batch = remote.spawn("batch", "jobs", start_new_session=True)
    eventually(lambda: words_in("pids"))
    os.killpg(batch.pid, signal.SIGINT)
    assert batch.wait(PATIENCE) == 130
    assert "2 unfinished" in batch.stderr.read()
    assert logged("end", "line", "outcome") == [(1, "interrupted")]
    assert remote.client().holds() == []


def test_a_version_1_log_resumes_though_it_is_torn_and_lines_have_moved(here):
    LOG.parent.mkdir()
    shutil.copy(SAMPLE_LOG, LOG)
    with open(LOG, "a") as log:
        log.write('{"event": "en')
    write_jobs("echo new", "echo cut short", "exit 3", "echo twice", "echo twice")
    summary = here.json("batch", "jobs", "--resume", status=1)
    assert (summary["ok"], summary["failed"]) == (4, 1)
    assert sorted(logged("start", "line")[3:]) == [(1,), (2,), (5,)]


def test_a_log_of_a_newer_release_is_left_as_it_is(here):
    LOG.parent.mkdir()
    LOG.write_text(text := SAMPLE_LOG.read_text().replace('"version": 1', '"version": 2'))
    write_jobs("true")
    assert "newer schedload" in here.run("batch", "jobs", "--resume", status=2).stderr
    assert LOG.read_text() == text


def test_stdin_names_another_shell_and_the_list_of_failures(remote):
    remote.add_host("a", 4)
    lines = [
        "--name alu -- echo $0; [[ a == b ]]; true",
        "--shell /bin/sh -- echo $0",
        "exit 3",
    ]
    done = remote.run("batch", "-", "--shell", "bash -e", input="\r\n".join(lines), status=1)
    outputs = [words_in(f"stdin.out/{name}.1.out") for name in ("alu", "2")]
    assert outputs == [["bash"], ["/bin/sh"]]
    listed = [
        "rschedule: failed: line 1 (alu): status 1 on a, stdin.out/alu.1.out and .err",
        "rschedule: failed: line 3 (exit 3): status 3 on a, stdin.out/3.1.out and .err",
    ]
    assert done.stderr.splitlines()[-3:-1] == listed
    assert "alu: echo" in remote.run("history").stdout
    resumed = remote.run("batch", "-", "--resume", input="\n".join(lines), status=1)
    assert resumed.stderr.splitlines()[:-2] == listed


@pytest.mark.parametrize(
    ("name", "cause"),
    [("../up", "letters"), ("7", "line's number"), ("ALU", "line 1 has the name ALU too")],
)
def test_a_bad_name_is_refused(here, name, cause):
    write_jobs("--name alu -- true", f"--name {name} -- true")
    stderr = here.run("batch", "jobs", status=2).stderr
    assert "line 2" in stderr and cause in stderr


def test_a_terminal_shows_progress(here):
    write_jobs("true", UNTIL_OPEN)
    ours, theirs = os.openpty()
    batch = here.spawn("batch", "jobs", stderr=theirs, env={"TERM": "xterm", "COLUMNS": "100"})
    read_until(ours, b"1/2")
    Path("open").touch()
    read_until(ours, b"2 jobs: 2 ok")
    assert batch.wait(PATIENCE) == 0
    os.close(ours)
    os.close(theirs)


@with_each_ssh
def test_jobs_share_a_login_and_a_dead_one_is_replaced(remote):
    remote.add_host("a", 2)
    job = "cut -d ' ' -f 4 /proc/$PPID/stat >> logins"
    write_jobs(job, job, f"--cpus 2 -- {job}")
    with remote.client().hold():
        batch = remote.spawn("batch", "jobs")
        eventually(lambda: len(logged("end")) == 2)
        first, second = map(int, words_in("logins"))
        assert first == second
        with suppress(ProcessLookupError):
            os.kill(first, signal.SIGKILL)
        eventually(lambda: have_ended([first]))
    assert "cannot start" not in batch.communicate(timeout=PATIENCE)[1]
    assert (batch.returncode, len(set(words_in("logins")))) == (0, 2)
