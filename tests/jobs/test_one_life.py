"""A job and its hold share one life."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import schedload
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT, SILENCE, gated, let_end, started
from tests.jobs.watching import have_ended
from tests.spools import kill, own_spool, process_of
from tests.sshd import with_each_ssh

STUBBORN = "trap '' TERM; "


def stays_taken(lab, seconds):
    """Nobody who waits for the seat this long gets it."""
    with pytest.raises(schedload.NoHostError):
        lab.client.hold(use="vcs", wait=seconds)


def test_a_waiter_that_was_stopped_and_lapsed_queues_again(lab):
    with lab.client.hold(use="vcs"):
        run = lab.spawn("run", *SEAT, "--", *gated("j"))
        eventually(lambda: len(lab.client.holds()) == 2)
        run.send_signal(signal.SIGSTOP)
    with lab.client.hold(use="vcs", wait=PATIENCE):
        run.send_signal(signal.SIGCONT)
        eventually(lambda: len(lab.client.holds()) == 2 or Path("j").exists())
        assert not Path("j").exists()
    started("j")
    let_end("j")
    assert run.wait(PATIENCE) == 0


def test_releasing_each_key_of_a_batch_oversells_nothing(lab):
    line = "flock -n seat sleep 0.4 || echo >> clashes\n"
    Path("jobs").write_text(line * 6)
    batch, released = lab.spawn("batch", "jobs", *SEAT), set()
    while batch.poll() is None:
        for hold in lab.client.holds():
            if hold["state"] == "held" and "pid" in hold["slots"][0]:
                lab.client.hold_release(hold["key"])
                released.add(hold["key"])
        time.sleep(0.02)
    assert (batch.returncode, len(released) > 1, Path("clashes").exists()) == (0, True, False)


def test_a_release_ends_no_job_and_says_what_would(lab):
    run = lab.spawn("run", *SEAT, "--hold-key", "k", "--", *gated("j"))
    job_id, pid, _ = started("j")
    assert f"rschedule cancel {job_id}" in lab.run("hold_release", "k").stderr
    assert (lab.seat_is_free(), have_ended([pid])) == (False, False)
    let_end("j")
    assert (run.wait(PATIENCE), lab.seat_is_free()) == (0, True)


@pytest.mark.parametrize("trouble", ["restart", "silence"])
def test_a_job_that_cannot_be_seen_stays_charged(lab, trouble):
    run = lab.spawn("run", *SEAT, "--", *gated("j"))
    started("j")
    run.send_signal(signal.SIGSTOP)
    if trouble == "restart":
        stays_taken(lab, SILENCE + 0.5)
        lab.reporter.restart()
        lab.cluster.await_hosts("a")
    else:
        lab.reporter.freeze()
        eventually(lambda: lab.json("hosts")[0]["slow"])
        lab.reporter.thaw()
    stays_taken(lab, 1)
    let_end("j")
    eventually(lab.seat_is_free)


def test_the_seat_of_a_stopped_run_is_freed_when_its_job_ends(lab):
    run = lab.spawn("run", *SEAT, "--", *gated("j"))
    started("j")
    run.send_signal(signal.SIGSTOP)
    let_end("j")
    eventually(lab.seat_is_free)
    run.send_signal(signal.SIGCONT)
    assert (run.wait(PATIENCE), run.stderr.read()) == (0, "")


@pytest.mark.parametrize("victim", ["ssh", "run"])
@with_each_ssh
def test_a_job_that_ignores_term_keeps_its_seat_until_it_has_gone(lab, victim):
    run = lab.spawn("run", *SEAT, "--grace", 1, "--", *gated("j", STUBBORN))
    _, pid, _ = started("j")
    process = psutil.Process(run.pid)
    (process.children()[0] if victim == "ssh" else process).kill()
    with lab.client.hold(use="vcs", wait=PATIENCE):
        assert have_ended([pid])


@pytest.mark.parametrize("victims", ["runner", "runner and login"])
def test_a_job_whose_runner_is_killed_is_charged_until_it_ends(lab, victims):
    run = lab.spawn("run", *SEAT, "--grace", "1h", "--", *gated("j", STUBBORN))
    job_id, _, runner = started("j")
    if victims != "runner":
        os.kill(runner, signal.SIGSTOP)
        psutil.Process(runner).parent().kill()
    os.kill(runner, signal.SIGKILL)
    lab.reporter.restart()
    lab.cluster.await_hosts("a")
    stays_taken(lab, 4)
    let_end("j")
    eventually(lab.seat_is_free)
    assert run.wait(PATIENCE) == 125
    assert (lab.row(job_id)["reason"], lab.row(job_id)["status"]) == ("lost", None)
    assert "is lost" in lab.run("wait", job_id, status=125).stderr


def test_a_key_with_a_running_job_is_not_given_to_another(lab):
    words = ["run", "--gpus", 1, "--hold-key", "k", "--"]
    lab.spawn(*words, *gated("j"))
    job_id, _, _ = started("j")
    assert job_id in lab.run(*words, "touch", "second", status=125).stderr
    assert job_id in lab.run("best", "--hold-key", "k", status=1).stderr
    assert not Path("second").exists()


@pytest.mark.parametrize("how", ["release", "close"])
def test_leaving_a_hold_ends_the_job_that_a_thread_runs_under_it_first(lab, how):
    client = lab.cluster.client()
    hold = client.hold(gpus=1)
    with ThreadPoolExecutor() as pool:
        done = pool.submit(hold.run, gated("j", STUBBORN), stdin=subprocess.DEVNULL, grace=0.5)
        job_id, pid, _ = started("j")
        try:
            hold.release() if how == "release" else client.close()
            assert have_ended([pid])
        finally:
            let_end("j")
        assert done.result().returncode == -signal.SIGKILL
    assert lab.client.hold(gpus=1).gpus == [[0]]
    assert lab.row(job_id)["reason"] == "interrupted"


def test_a_hold_given_a_process_by_attach_is_released_at_once(lab):
    lab.client.hold(use="vcs", hold_key="k").attach(os.getpid())
    lab.run("hold_release", "k")
    assert lab.seat_is_free()


@pytest.mark.slow
def test_thousands_of_holds_return_after_a_restart(lab):
    owner = lab.cluster.client()
    holds = [owner.hold(hold_load=0, comment="c" * 200) for _ in range(6000)]
    lab.chooser.restart()
    eventually(lambda: lab.json("status")["chooser"]["holds"] == 6000)
    assert not any(hold.lost for hold in holds)


def test_a_time_limit_ends_the_whole_session(lab):
    Path("jobs").write_text("timeout 1h sh -c 'echo $$ > pid; exec sleep 200' >&- 2>&-; :\n")
    assert "timed out" in lab.run("batch", "jobs", "--timeout", 2, status=1).stderr
    assert have_ended([int(Path("pid").read_text())])


def test_work_left_in_the_background_is_named_when_it_is_killed(lab):
    done = lab.run("run", "--", "sh", "-c", "nohup sleep 201 >/dev/null 2>&1 & echo $!")
    assert "killed what the job left running: sleep 201" in done.stderr
    assert "setsid" in done.stderr and "--detach" in done.stderr
    assert have_ended([int(done.stdout)])
    Path("jobs").write_text("sleep 202 &\n")
    complaints = lab.run("batch", "jobs").stderr
    assert "line 1: killed what the job left running: sleep 202" in complaints


def test_background_work_that_ends_soon_is_waited_for(lab):
    done = lab.run("run", "--", "sh", "-c", "(sleep 0.2; touch late) >/dev/null 2>&1 &")
    assert (done.stderr, Path("late").exists()) == ("", True)


def test_what_leaves_by_setsid_always_survives(lab):
    Path("job").write_text("until [ -e all.open ]; do sleep 0.1; done; echo >> survivors\n")
    for _ in range(10):
        done = lab.run("run", "--", "sh", "-c", "setsid sh job >/dev/null 2>&1 &")
        assert done.stderr == ""
    Path("survivors").touch()
    let_end("all")
    eventually(lambda: Path("survivors").read_text() == "\n" * 10)


def test_releasing_a_key_that_is_anothers_says_whose(lab):
    lab.run("hold", "--hold-key", "k", env={"LOGNAME": "ci"})
    assert "belongs to ci" in lab.run("hold_release", "k", env={"LOGNAME": "ops"}).stderr
    assert lab.run("hold_release", "k", "--user", "ci").stderr == ""
    assert lab.client.holds() == []


def test_force_frees_a_hold_and_ends_no_job(lab):
    job_id = lab.detach(*SEAT, "--hold-key", "k", "--", *gated("j"))
    lab.run("hold_release", "k", "--force")
    assert (lab.seat_is_free(), lab.states()) == (True, ["running"])
    let_end("j")
    lab.run("wait", job_id)


def test_a_job_on_a_host_that_stays_silent_is_lost_until_the_truth_arrives(lab):
    lab.chooser.reload("counters: {vcs: 1}\njob_lost_after: 1s")
    job_id = lab.detach(*SEAT, "--", *gated("j", "trap 'exit 9' EXIT; "))
    kill(process_of(own_spool()))
    lab.reporter.kill()
    assert lab.row(job_id)["reason"] == "lost"
    (row,) = lab.client.ps()
    assert (row["id"], row["reason"]) == (job_id, "it was lost; waiting to learn how it ended")
    assert lab.seats_taken() == 0
    lab.reporter.start()
    eventually(lambda: lab.states() == ["running"])
    let_end("j")
    lab.run("wait", job_id, status=9)
    assert lab.row(job_id)["status"] == 9


def test_a_job_whose_submitter_dies_at_a_standby_stays_charged_at_the_primary(cluster, ssh, work):
    cluster.add_standby_ports(1)
    for _ in cluster.ports:
        cluster.start_chooser("counters: {vcs: 1}")
    cluster.start_reporter("a", fake=False)
    run = cluster.spawn("run", *SEAT, "--grace", 1, "--ssh", ssh, "--", *gated("j", STUBBORN))
    job_id, pid, _ = started("j")
    cluster.chooser.kill()
    client = cluster.client()
    eventually(client.ps)
    run.kill()
    cluster.chooser.start()
    with client.hold(use="vcs", wait=PATIENCE):
        assert have_ended([pid])
    assert client.wait(job_id) == 137


def test_jobs_of_several_threads_share_a_hold(lab):
    with lab.client.hold(use="vcs") as hold:
        threads = [threading.Thread(target=hold.run, args=[gated(name)]) for name in "jk"]
        for thread in threads:
            thread.start()
        ids = {started(name)[0] for name in "jk"}
        assert {row["id"] for row in lab.client.ps()} == ids
        lab.run("hold_release", hold.key)
        let_end("j")
        threads[0].join()
        assert not lab.seat_is_free()
        with pytest.raises(schedload.RefusedError, match="has ended"):
            hold.run(["true"])
        let_end("k")
        threads[1].join()
        assert lab.seat_is_free()
