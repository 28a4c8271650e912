"""ps, cancel, --detach, logs and wait."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import schedload
from schedload._client.blocking import block
from schedload._jobs import following
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT, gated, let_end, started
from tests.jobs.watching import have_ended, read_until, records, script
from tests.spools import kill, own_spool, process_of
from tests.sshd import with_each_ssh

STUBBORN = "trap '' TERM; "


def test_ps_shows_what_runs_and_what_waits_and_why(lab):
    burn = "import time; ballast = b'x' * (200 << 20)\nwhile True: pass"
    first = lab.detach(*SEAT, "--cpus", 3, "--mem", "1G", "--", sys.executable, "-c", burn)
    second = lab.detach(*SEAT, "--comment", "other", "--", "echo", "a b", env={"LOGNAME": "ci"})
    assert re.fullmatch("[a-z][a-z0-9]{9}", first) and first != second
    eventually(lambda: (row := lab.client.ps()[0])["used_cpus"] and row["used_mem"] > 200 << 20)
    running, waiting = lab.json("ps")
    wanted = {"id": first, "batch": None, "state": "running", "hostnames": ["a"], "cpus": 3}
    assert wanted.items() <= running.items() and running["mem"] == 1 << 30
    wanted = {"id": second, "user": "ci", "state": "waiting", "command": "echo 'a b'", "place": 1}
    assert wanted.items() <= waiting.items() and "vcs" in waiting["reason"]
    table = lab.run("ps").stdout.splitlines()
    assert re.search(r"[0-9.]+/3 +[0-9.]+M/1G +vcs=1", table[1]) and "first in line, " in table[2]
    assert [row["id"] for row in lab.json("ps", "--user", "ci")] == [second]
    assert [row["id"] for row in lab.client.ps(host="a")] == [first]
    assert lab.json("ps", "--match", "cpus < 2") == []
    lab.client.cancel(first)
    assert lab.client.wait(second) == 0


def test_a_terminal_folds_a_batch_and_cancel_ends_all_of_it(lab):
    Path("jobs").write_text("".join(f"{gated(f'j{n}')[2]}\n" for n in range(40)))
    name = lab.run("batch", "jobs", "--detach", *SEAT, "--retries", 2).stdout.strip()
    job_id, pid, _ = started("j0")
    eventually(lambda: len(lab.client.ps()) == 33)
    assert job_id == f"{name}.1" and {row["batch"] for row in lab.json("ps")} == {name}
    ours, theirs = os.openpty()
    lab.spawn("ps", stdout=theirs).wait()
    assert read_until(ours, b"40 jobs: 1 running, 39 waiting").count(name.encode()) == 1
    lab.run("cancel", name)
    assert have_ended([pid]) and lab.client.ps() == []
    lab.run("wait", name, status=1)
    assert "40 unfinished" in lab.run("logs", name).stdout
    assert [path.name for path in Path().glob("j[0-9]*")] == ["j0"]
    assert name not in [row["id"] for row in lab.client.history()]
    lab.run("cancel", name)


def test_a_batch_goes_on_without_a_job_that_was_cancelled(lab):
    Path("jobs").write_text(f"{gated('j')[2]}\ntouch second\ntouch third\n")
    batch = lab.spawn("batch", "jobs", *SEAT, "--retries", 1, "--json")
    job_id, _, _ = started("j")
    eventually(lambda: len(lab.client.ps()) == 3)
    lab.run("cancel", job_id[:-1] + "2", job_id)
    summary = json.loads(batch.communicate(timeout=PATIENCE)[0])
    assert (summary["ok"], summary["unfinished"], Path("second").exists()) == (1, 2, False)


def test_a_batch_that_asks_for_one_job_at_a_time_is_cancelled_too(lab):
    Path("jobs").write_text(f"{gated('j')[2]}\ntouch second\n")
    batch = lab.spawn("batch", "jobs", "--max-jobs", 1)
    lab.run("cancel", started("j")[0].partition(".")[0])
    assert (batch.wait(PATIENCE), Path("second").exists()) == (1, False)


@pytest.mark.parametrize("its_run", ["there", "stopped"])
def test_cancel_returns_once_a_job_that_ignores_term_has_gone(lab, its_run):
    run = lab.spawn("run", *SEAT, "--app", "sim", "--", *gated("j", STUBBORN))
    job_id, pid, _ = started("j")
    if its_run == "stopped":
        run.send_signal(signal.SIGSTOP)
    lab.run("cancel", job_id, "--grace", 0.5, env={"LOGNAME": "ops", "SCHEDLOAD_SSH": "false"})
    assert have_ended([pid]) and lab.seat_is_free()
    run.send_signal(signal.SIGCONT)
    assert run.wait(PATIENCE) == 137 and "cancelled by ops" in run.stderr.read()
    row = lab.row(job_id)
    assert (row["status"], row["reason"], row["cancelled_by"]) == (137, "cancelled", "ops")
    assert records(lab.cluster)["a", "sim"]["failed"] == 0
    lab.run("cancel", job_id)


@pytest.mark.parametrize("stage", ["waiting", "granted", "lapsed"])
def test_a_job_that_is_cancelled_before_it_starts_never_does(lab, stage):
    seat = lab.client.hold(use="vcs")
    run = lab.spawn("run", *SEAT, "--", "touch", "ran")
    (row,) = eventually(lab.client.ps)
    run.send_signal(signal.SIGSTOP)
    if stage != "waiting":
        seat.release()
    if stage == "lapsed":
        eventually(lab.seat_is_free)
    lab.run("cancel", row["id"])
    seat.release()
    assert lab.seat_is_free()
    lab.chooser.restart()
    run.send_signal(signal.SIGCONT)
    assert run.wait(PATIENCE) == 125 and "cancelled" in run.stderr.read()
    assert "cancelled" in lab.run("wait", row["id"], status=125).stderr
    assert not Path("ran").exists()


@pytest.mark.parametrize("trouble", [signal.SIGKILL, signal.SIGSTOP])
@with_each_ssh
def test_a_job_with_no_working_runner_is_cancelled_by_a_login(lab, trouble):
    job_id = lab.detach(*SEAT, "--", *gated("j"))
    _, pid, runner = started("j")
    os.kill(runner, signal.SIGSTOP)
    psutil.Process(runner).parent().kill()
    os.kill(runner, trouble)
    lab.run("cancel", job_id, "--grace", 0.5)
    assert have_ended([pid]) and lab.row(job_id)["reason"] == "cancelled"


def test_a_cancel_waits_for_a_reporter_that_is_away(lab):
    job_id = lab.detach("--", *gated("j"))
    lab.reporter.kill()
    assert "silent" in lab.run("cancel", job_id, "--ssh", "false", status=1).stderr
    lab.reporter.start()
    lab.run("wait", job_id, status=143)


def test_cancelling_one_copy_of_a_quorum_cancels_the_vote(lab):
    lab.add_host("b")
    run = lab.spawn("run", "--quorum", 2, "--", *gated("j"))
    (row,) = eventually(lambda: [row for row in lab.client.ps() if row["state"] == "running"])
    lab.run("cancel", row["id"])
    assert run.wait(PATIENCE) == 143 and len(lab.client.history()) == 1


@with_each_ssh
def test_a_detached_job_survives_its_submitter_and_both_daemons(lab):
    with lab.client.hold(use="vcs"):
        job = gated("j", "echo out; echo err >&2; trap 'echo last; exit 7' EXIT; ")
        job_id = lab.detach(*SEAT, "--", *job, env={"MARK": str(Path.cwd())})
        assert "has not started" in lab.run("logs", job_id).stderr
        (waiter,) = [hold for hold in lab.client.holds() if hold["state"] == "waiting"]
        submitter = psutil.Process(waiter["user_pid"])
    assert started("j")[0] == job_id
    with suppress(psutil.NoSuchProcess):
        submitter.kill()
    waiting, tail = lab.spawn("wait", job_id), lab.spawn("logs", "--follow", job_id)
    assert tail.stdout.readline() == "out\n"
    for daemon in (lab.chooser, lab.reporter):
        daemon.restart()
    lab.cluster.await_hosts("a")
    assert (lab.states(), lab.seats_taken()) == (["running"], 1)
    let_end("j")
    assert (waiting.wait(PATIENCE), tail.stdout.read()) == (7, "err\nlast\n")
    assert lab.run("logs", job_id).stdout == "out\nerr\nlast\n"
    assert Path(f"schedload-{job_id}.log").read_text() == "out\nerr\nlast\n"
    assert (lab.row(job_id)["status"], lab.seat_is_free()) == (7, True)


@pytest.mark.parametrize("reporter", ["restarts afterwards", "is down too"])
def test_the_status_of_a_job_that_ends_while_the_chooser_is_down_is_kept(lab, reporter):
    job_id = lab.detach(*SEAT, "--app", "sim", "--", *gated("j"))
    _, pid, runner = started("j")
    lab.chooser.kill()
    if reporter == "is down too":
        lab.reporter.kill()
    let_end("j")
    eventually(lambda: have_ended([pid if reporter == "is down too" else runner]))
    lab.reporter.restart()
    lab.chooser.start()
    lab.run("wait", job_id)
    assert records(lab.cluster)["a", "sim"]["ok"] == 1
    lab.chooser.restart()
    assert lab.client.wait(job_id) == 0


def test_logs_are_appended_to_and_sought_over_ssh_if_they_are_not_here(lab, tmp_path):
    lab.add_host("b")
    Path("out").write_text("earlier\n")
    job = ["sh", "-c", "echo $SCHEDLOAD_RANK; exit $SCHEDLOAD_RANK"]
    job_id = lab.detach("--log", "out", "--count", 2, "--distinct", "--", *job)
    lab.run("wait", job_id, status=1)
    assert lab.run("logs", job_id, "--ssh", "false").stdout == "0\n1\n"
    assert Path("out").read_text() == "earlier\n0\n"
    # Another file of the same name, as on a machine that does not share the directory.
    Path("other").write_text("earlier\nS\n")
    Path("other").replace("out")
    assert "cannot reach" in lab.run("logs", job_id, "--ssh", "false", status=1).stderr
    assert "has gone" in lab.run("logs", job_id, status=1).stderr


@pytest.mark.parametrize(
    ("log", "cause"),
    [("no/such/log", "No such file"), (".", "Is a directory"), ("/dev/full", "No space")],
)
def test_a_log_that_cannot_be_written_stops_the_job_from_starting(lab, log, cause):
    done = lab.run("run", "--detach", "--log", log, "--", "touch", "ran", status=125)
    assert (done.stdout, cause in done.stderr, Path("ran").exists()) == ("", True, False)
    assert lab.client.holds() == []


def test_a_detached_job_that_cannot_start_later_says_why_through_wait(lab):
    with lab.client.hold(use="vcs"):
        done = lab.run("run", "--detach", *SEAT, "--log", "no/such/log", "--", "true")
        assert "cannot be written here" in done.stderr
    complaint = lab.run("wait", done.stdout.strip(), status=125).stderr
    assert "never started" in complaint and "cannot write the log" in complaint


def test_a_detached_batch_outlives_its_terminal(lab):
    Path("jobs").write_text(f"{gated('j')[2]}\necho second\n")
    ours, theirs = os.openpty()
    login = ["setsid", "--ctty", "--wait", "sh", "-c", "rschedule batch jobs --detach --max-jobs 1"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    subprocess.run(login, env=lab.cluster.environment(), timeout=PATIENCE, check=True, **streams)
    name = read_until(ours, b"\n").decode().strip()
    os.close(ours)
    os.close(theirs)
    assert lab.client.wait(name, timeout=0.1) is None
    let_end("j")
    lab.run("wait", name)
    assert Path("jobs.out/2.1.out").read_text() == "second\n"
    assert "2 jobs: 2 ok" in lab.run("logs", name).stdout


def test_wait_gives_the_first_failure_and_an_unknown_id_is_named(lab):
    ids = [lab.detach("--", "sh", "-c", f"exit {status}") for status in (0, 4, 5)]
    statuses = lab.json("wait", *ids, status=4)
    assert [row["status"] for row in statuses] == [0, 4, 5]
    lab.run("wait", lab.detach("--timeout", 0.1, "--", "sleep", 200), status=124)
    running = lab.detach("--", *gated("j"))
    for words in (["wait", running], ["logs"], ["cancel", running]):
        assert "no-such-id" in lab.run(*words, "no-such-id", status=1).stderr
    assert lab.client.wait(running) == 143
    with pytest.raises(schedload.RefusedError, match="no-such-id"):
        lab.client.wait("no-such-id")
    attached = lab.run("run", "--", "printenv", "SCHEDLOAD_JOB_ID").stdout.strip()
    assert "has no log" in lab.run("logs", attached, status=1).stderr


def test_a_host_whose_reporter_cannot_follow_jobs_runs_none_detached(remote):
    remote.add_host("a", 64)
    refused = remote.run("run", "--detach", "--", "true", status=125)
    assert "its reporter cannot see the host's processes" in refused.stderr
    run = remote.spawn("run", "--", *gated("j"))
    job_id, pid, _ = started("j")
    assert (
        "cannot see its processes"
        in remote.run("cancel", job_id, "--ssh", "false", status=1).stderr
    )
    remote.run("cancel", job_id)
    assert have_ended([pid]) and run.wait(PATIENCE) == 143


@pytest.mark.slow(needs="unshare")
def test_a_login_that_leads_to_other_namespaces_runs_jobs_but_not_detached(lab, tmp_path):
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    ssh = script(tmp_path / "ssh", 'exec unshare --net sh -c "$2"')
    lab.run("run", "--ssh", ssh, "--", "false", status=1)
    done = lab.run("run", "--ssh", ssh, "--detach", "--", "touch", "ran", status=125)
    assert "cannot see its jobs" in done.stderr and not Path("ran").exists()
    assert [row["status"] for row in lab.client.history()] == [1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--log", "x"], "--log needs --detach"),
        (["--detach", "-t"], "cannot go with --detach"),
        (["--detach", "--quorum", 2], "cannot go with --detach"),
        (["--detach", "--local"], "cannot go with --local"),
    ],
)
def test_options_that_cannot_go_with_detach_are_named(cluster, words, cause):
    assert cause in cluster.run("run", *words, "--", "true", status=125).stderr


def test_top_finds_an_idle_process_that_fills_memory(idle_lab, spawn):
    source = "import time; ballast = b'x' * (900 << 20); print(flush=True); time.sleep(600)"
    idler = spawn(sys.executable, "-c", source, stdout=subprocess.PIPE)
    idler.stdout.readline()
    cluster = idle_lab.cluster
    cluster.start_chooser()
    cluster.start_reporter("a", fake=False, settings={"process_interval": 0.2})

    def is_listed(*words):
        return idler.pid in [row["pid"] for row in cluster.json(*words)]

    eventually(lambda: is_listed("top", "--sort", "mem") and not is_listed("loads"))
    sizes = [row["mem"] for row in cluster.json("top", "--sort", "mem")]
    assert sizes == sorted(sizes, reverse=True)
    assert "mem or cpu" in cluster.run("top", "--sort", "size", status=2).stderr


def test_the_history_keeps_what_a_cancelled_waiter_asked_for(lab):
    with lab.client.hold(use="vcs"):
        job_id = lab.detach(*SEAT, "--app", "sim", "--", "true")
        pid = lab.client.holds()[-1]["user_pid"]
        lab.client.cancel(job_id)
        eventually(lambda: have_ended([pid]))
    assert (lab.row(job_id)["app"], lab.row(job_id)["use"]) == ("sim", {"vcs": 1})


def test_a_stopped_batch_that_only_the_history_knows_is_cancelled(lab):
    Path("jobs").write_text(f"{gated('j')[2]}\ntouch second\n")
    batch = lab.spawn("batch", "jobs", "--max-jobs", 1)
    job_id, _, _ = started("j")
    batch.send_signal(signal.SIGSTOP)
    let_end("j")
    eventually(lambda: not lab.client.holds())
    lab.chooser.restart()
    lab.run("cancel", job_id.partition(".")[0])
    batch.send_signal(signal.SIGCONT)
    assert (batch.wait(PATIENCE), Path("second").exists()) == (1, False)


def test_a_detached_batch_that_ends_while_the_chooser_is_down_keeps_its_status(lab):
    Path("jobs").write_text(gated("j")[2])
    Path("hasty.yaml").write_text("timeout: 0.5")
    name = lab.run("batch", "jobs", "--detach", "--config", "hasty.yaml").stdout.strip()
    started("j")
    lab.chooser.kill()
    let_end("j")
    eventually(lambda: "1 ok" in Path("jobs.out/batch.log").read_text())
    time.sleep(1)
    lab.chooser.start()
    lab.run("wait", name)


def test_jobs_that_follow_each_other_in_one_log_each_get_their_own_part(lab):
    ids = []
    for word in ("one", "two"):
        ids.append(lab.detach("--log", "out", "--", "echo", word))
        lab.client.wait(ids[-1])
    assert [lab.run("logs", one).stdout for one in ids] == ["one\n", "two\n"]


def test_a_damaged_history_spares_no_job_from_a_cancel(idle_lab):
    folder = idle_lab.cluster.folder / f"state-{idle_lab.cluster.ports[0]}"
    folder.mkdir()
    (folder / "history.db").write_bytes(b"junk" * 999)
    lab = idle_lab.start()
    job_id = lab.detach("--", *gated("j"))
    assert "not a database" in lab.run("cancel", "older", job_id, status=1).stderr
    assert lab.states() == []


def test_wait_outlasts_the_chooser_that_a_standby_cannot_answer_for(idle_lab, monkeypatch):
    monkeypatch.setattr(following, "_AWAY_SECONDS", 0)
    idle_lab.cluster.add_standby_ports(1)
    lab = idle_lab.start()
    lab.cluster.start_chooser()
    job_id = lab.detach("--", *gated("j"))
    kill(process_of(own_spool()))  # Or it would tell the standby of the job.
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    states = []

    def is_enough(state):
        lab.chooser.kill()
        states.append(state["state"])
        return len(states) > 5

    block(following.follow(lab.client._api, job_id, 0.01, is_enough))
    assert states == ["running"] * 6
    assert "did not answer" in lab.run("cancel", job_id, status=1).stderr
    lab.chooser.start()
    lab.cluster.await_hosts("a")
    lab.client.cancel(job_id)
