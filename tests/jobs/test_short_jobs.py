"""Batches of short jobs, which are picked for and started in rounds. Nothing else may differ."""

import json
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import gated, let_end, started
from tests.jobs.test_batch import logged, words_in, write_jobs
from tests.jobs.watching import have_ended, script


def counting(count, job="echo {} >> ran"):
    write_jobs(*map(job.format, range(count)))
    return [str(number) for number in range(count)]


def under_way(count=60):
    eventually(lambda: len(words_in("ran")) > count)


def test_one_slot_runs_them_in_order_a_few_under_each_hold(remote):
    remote.add_host("a", 1)
    numbers = counting(200, "echo {} >> ran; echo $SCHEDLOAD_HOLD_KEY >> keys")
    remote.run("batch", "jobs")
    assert words_in("ran") == numbers and max(Counter(words_in("keys")).values()) <= 16
    client = remote.client()
    assert client.holds() == []
    assert Counter(row["status"] for row in client.history() if row["started"]) == {0: 200}


def test_those_that_are_sent_back_keep_their_order_though_the_chooser_is_slow(remote):
    remote.add_host("a", 1)
    pid = remote.chooser.process.pid
    stall = f"kill -STOP {pid}; sleep 0.2; kill -CONT {pid}"
    numbers = counting(150, f"echo {{0}} >> ran; if (({{0}} % 23 == 22)); then {stall}; fi")
    remote.run("batch", "jobs")
    assert words_in("ran") == numbers


def test_each_runs_where_the_chooser_says_and_no_licence_is_oversold(cluster, ssh, work):
    cluster.start_chooser({"counters": {"vcs": 2}})
    for name in "abc":
        cluster.add_host(name, 2)
    ssh = script(work.parent / "hop", f'exec {ssh} "$1" "export REALLY=$1; $2"')
    job = "echo + >> seats; echo $SCHEDLOAD_JOB_ID $SCHEDLOAD_HOST $REALLY >> ran; echo - >> seats"
    counting(150, job)
    cluster.run("batch", "jobs", "--use", "vcs", "--ssh", ssh, "--no-env-all")
    hosts = {
        row["id"]: row["hostnames"] * 2 for row in cluster.client().history() if row["started"]
    }
    ran = map(str.split, Path("ran").read_text().splitlines())
    assert {name: rest for name, *rest in ran} == hosts
    steps = [1 if sign == "+" else -1 for sign in words_in("seats")]
    assert max(sum(steps[:end]) for end in range(len(steps))) <= 2 and len(hosts) == 150


@pytest.mark.parametrize(("earlier", "later", "seen"), [("1", "--gpus 1", "1:0"), ("4", "", "1:")])
def test_none_is_told_of_an_earlier_jobs_slot(remote, earlier, later, seen):
    remote.add_host("a", 4, gpus=1)
    job = f"--timeout 1h {later} -- echo $SCHEDLOAD_CPUS:$CUDA_VISIBLE_DEVICES >> ran"
    write_jobs(*[f"--cpus {earlier} -- true"] * 60, *[job] * 10)
    remote.run("batch", "jobs", "--max-jobs", 1)
    assert words_in("ran") == [seen] * 10


def test_one_that_follows_short_ones_is_cancelled_through_its_reporter(lab):
    write_jobs(*["true"] * 60, gated("last")[-1])
    batch = lab.spawn("batch", "jobs", "--max-jobs", 1)
    job_id, pid, _ = started("last")
    # Had the batch not named the reporter to the runner, only a login could end the job.
    lab.run("cancel", job_id, "--ssh", "false")
    assert have_ended([pid]) and lab.row(job_id)["reason"] == "cancelled"
    assert batch.wait(PATIENCE) == 1


def test_a_syntax_error_is_in_the_jobs_output(remote):
    remote.add_host("a", 2)
    write_jobs('echo "x')
    remote.run("batch", "jobs", status=1)
    assert "sh: " in Path("jobs.out/1.1.err").read_text()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_job_that_ended_before_its_runner_looked_is_not_repeated(remote, number):
    remote.add_host("a", 2)
    write_jobs("echo $PPID $$ > pids; until [ -e go ]; do sleep 0.05; done; echo x >> ran")
    batch = remote.spawn("batch", "jobs")
    runner, job = map(int, eventually(lambda: words_in("pids")))
    os.kill(runner, signal.SIGSTOP)
    try:
        Path("go").touch()
        eventually(lambda: have_ended([job]))
        batch.send_signal(number)
        time.sleep(0.5)  # For the news to reach the runner's stdin.
    finally:
        os.kill(runner, signal.SIGCONT)
    batch.wait(PATIENCE)
    eventually(lambda: have_ended([runner]))
    remote.run("batch", "jobs", "--resume")
    assert words_in("ran") == ["x"]


@pytest.mark.parametrize(("priority", "goes_first"), [(0, True), (9, False)])
def test_another_waiter_has_its_fair_turn(remote, priority, goes_first):
    remote.add_host("a", 1)
    numbers = counting(400)
    batch = remote.spawn("batch", "jobs", "--priority", 5)
    under_way()
    with remote.client().hold(wait=4 * PATIENCE, priority=priority):
        assert (len(words_in("ran")) < len(numbers)) == goes_first
    assert batch.wait(PATIENCE) == 0 and words_in("ran") == numbers


def test_a_drained_host_gets_no_more(remote):
    remote.start_reporter("a", fake=False)
    numbers = counting(600)
    batch = remote.spawn("batch", "jobs", "--max-jobs", 4)
    under_way()
    client = remote.client()
    remote.run("drain", "--host", "a")
    eventually(
        lambda: {row["state"] for row in client.ps()} == {"waiting"} and len(client.ps()) == 4
    )
    assert len(words_in("ran")) < len(numbers)
    remote.run("undrain", "--host", "a")
    assert batch.wait(PATIENCE) == 0 and sorted(words_in("ran"), key=int) == numbers


@pytest.mark.slow
@pytest.mark.parametrize(("count", "pause"), [(500, ""), (40, "sleep 0.05; ")])
def test_none_runs_twice_stays_charged_or_is_unrecorded_if_the_chooser_is_killed(lab, count, pause):
    numbers = counting(count, pause + "echo {} >> ran")
    batch = lab.spawn("batch", "jobs", "--max-jobs", 4)
    for share in 0.1, 0.4, 0.9:
        under_way(share * count)
        lab.chooser.restart()
    assert batch.wait(2 * PATIENCE) == 0, batch.stderr.read()
    assert sorted(words_in("ran"), key=int) == numbers
    eventually(lambda: not lab.client.holds() and not lab.client.ps())
    rows = [row for row in lab.client.history() if row["started"]]
    assert [row["status"] for row in rows] == [0] * count
    (use,) = lab.json("usage", "--since", "1h", "--by", "user")
    assert use["cpu_used"] == pytest.approx(sum(row["cpu_time"] for row in rows), rel=0.1)


@pytest.mark.slow
def test_resuming_after_kills_repeats_none_that_ended_and_skips_none(lab):
    numbers, rng = counting(400), random.Random(0)
    for _ in range(3):
        batch = lab.spawn("batch", "jobs", "--resume", "--max-jobs", 4)
        under_way(len(words_in("ran")) + rng.randrange(45, 70))
        batch.send_signal(signal.SIGKILL)
        batch.wait()
        eventually(lambda: not lab.client.holds())
    lab.run("batch", "jobs", "--resume")
    ends = logged("end", "line", "outcome")
    assert sorted(line for line, outcome in ends if outcome == "ok") == list(range(1, 401))
    # Of the jobs that were confirmed and never began, only a new runner's can seem lost.
    assert [row["reason"] for row in lab.client.history()].count("lost") <= 3 * 4
    # One that was ended after its last command may have left its mark.
    interrupted = Counter(str(line - 1) for line, outcome in ends if outcome == "interrupted")
    assert Counter(numbers) <= Counter(words_in("ran")) <= Counter(numbers) + interrupted


def test_max_failures_and_a_cancel_stop_it(lab):
    counting(600, "echo {0} >> ran; [ {0} != 99 ]")
    lab.run("batch", "jobs", "--max-failures", 1, "--max-jobs", 1, status=1)
    assert len(words_in("ran")) == 100
    batch = lab.spawn("batch", "jobs", "--resume", "--max-jobs", 2)
    under_way(160)
    lab.run("cancel", logged("start", "id")[-1][0].partition(".")[0])
    assert batch.wait(PATIENCE) == 1 and len(words_in("ran")) < 600
    assert lab.client.holds() == []


def test_cancelling_one_job_of_a_login_spares_the_others(lab):
    write_jobs(*(gated(name)[2] for name in ("one", "two")))
    batch = lab.spawn("--json", "batch", "jobs")
    (job_id, _, runner), (_, _, other) = started("one"), started("two")
    assert psutil.Process(runner).ppid() == psutil.Process(other).ppid()
    lab.run("cancel", job_id)
    let_end("two")
    summary = json.loads(batch.communicate(timeout=PATIENCE)[0])
    assert (summary["ok"], summary["unfinished"]) == (1, 1)


def test_a_long_job_among_short_ones_holds_up_none_of_them(lab):
    lines = [f"echo {number} >> ran" for number in range(300)]
    write_jobs(*lines[:100], gated("long")[-1], *lines[100:])
    batch = lab.spawn("batch", "jobs", "--max-jobs", 2)
    job_id = started("long")[0]
    eventually(lambda: len(words_in("ran")) == 300)
    eventually(
        lambda: (
            [(row["id"], row["used_mem"] is None) for row in lab.client.ps()] == [(job_id, False)]
        )
    )
    let_end("long")
    assert batch.wait(PATIENCE) == 0
    ids = [row["id"] for row in lab.client.history() if row["started"]]
    assert sorted(int(one.partition(".")[2]) for one in ids) == list(range(1, 302))
