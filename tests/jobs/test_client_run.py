"""`Client.run`, `Client.submit` and `Hold.popen`."""

import os
import signal
import subprocess
import sys
import threading
from concurrent import futures
from pathlib import Path
from subprocess import PIPE

import anyio
import psutil
import pytest

import schedload
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import gated, let_end, started
from tests.jobs.watching import FAMILY, have_ended, records

for_each_client = pytest.mark.usefixtures("each_client")


@pytest.fixture(params=["run", "submit"])
def run(request, remote):
    """Either way of running one job to its end."""
    client = remote.client()
    if request.param == "run":
        return client.run
    return lambda *given, **named: client.submit(*given, **named).result(PATIENCE)


def test_it_takes_the_keywords_of_a_request_and_of_subprocess(each_client, one, run, work):
    job = ["sh", "-c", "cat; echo $WORD $SCHEDLOAD_CPUS $SCHEDLOAD_JOB_ID >&2; exit 3"]
    done = run(job, cpus=2, app="x", input="é\n", env={"WORD": "w"}, capture_output=True, text=True)
    assert isinstance(done, subprocess.CompletedProcess)
    assert (done.args, done.returncode, done.stdout, done.hostname) == (job, 3, "é\n", "a")
    assert done.stderr == f"w 2 {done.job_id}\n"
    with pytest.raises(subprocess.CalledProcessError) as failed:
        run("kill $$", shell=True, check=True)
    with pytest.raises(subprocess.TimeoutExpired) as late:
        run("echo so far; sleep 600", shell=True, timeout=0.5, stdout=PIPE)
    assert (failed.value.returncode, failed.value.hostname, late.value.hostname) == (-15, "a", "a")
    client = one.client()
    assert client.holds() == []
    rows = eventually(lambda: len(rows := client.history()) == 3 and rows)
    assert [(row["id"], row["status"]) for row in rows] == [
        (done.job_id, 3),
        (failed.value.job_id, 143),
        (late.value.job_id, 124),
    ]
    assert records(one)["a", "x"]["failed"] == 1


def test_another_host_is_tried_before_the_start(each_client, remote, run, capfd):
    remote.add_host("down-1", 64)
    remote.add_host("a", 1)
    assert run(["true"]).hostname == "a"
    assert "cannot start a job on down-1" in capfd.readouterr().err
    with pytest.raises(schedload.NoMatchError, match="could not start on a") as caught:
        run(["true"], host="a", cwd="/no/such")
    assert "cannot enter /no/such" in str(caught.value.__cause__)
    assert remote.client().holds() == []


def test_it_waits_for_room_as_long_as_it_is_told(one, run):
    client = one.client()
    with futures.ThreadPoolExecutor() as pool:
        with client.hold(cpus=4):
            for wait in (False, "100ms"):
                with pytest.raises(schedload.NoHostError, match="no host"):
                    run(["true"], wait=wait)
            waiting = pool.submit(run, ["true"], wait=None, match=lambda host: host.cpus == 4)
            eventually(lambda: [row["state"] for row in client.ps()] == ["waiting"])
        assert waiting.result(PATIENCE).returncode == 0


def test_what_is_wrong_is_said_and_leaves_no_hold(one, run):
    for error, words, options in [
        (schedload.UsageError, "did you mean cpus", {"cpu": 1}),
        (schedload.UsageError, "unknown keyword rank", {"rank": 0}),
        (schedload.UsageError, "priority", {"priority": "high"}),
        (schedload.UsageError, "mem", {"mem": "lots"}),
        (schedload.ExpressionError, "", {"match": "cpus.x"}),
        (schedload.NoMatchError, "", {"cpus": 5}),
        (ZeroDivisionError, "", {"match": lambda host: 1 / 0}),
        (OSError, "No space", {"stdout": os.open("/dev/full", os.O_WRONLY)}),
    ]:
        with pytest.raises(error, match=words or None):
            run(["echo"], **options)
    assert run(["true"]).returncode == 0 and one.client().holds() == []


def test_with_no_chooser_every_job_fails(cluster, work):
    client = cluster.client(timeout=0.2)
    for future in [client.submit(["true"]) for _ in range(100)]:
        assert isinstance(future.exception(PATIENCE), schedload.UnavailableError)


@for_each_client
def test_run_starts_a_copy_in_each_slot_and_submit_refuses_to(one):
    client = one.client()
    done = client.run(
        "echo $SCHEDLOAD_RANK; exit $SCHEDLOAD_RANK", shell=True, count=3, stdout=PIPE
    )
    assert (sorted(done.stdout.split()), done.returncode) == ([b"0", b"1", b"2"], 1)
    with pytest.raises(schedload.UsageError, match="count is not for a submitted job"):
        client.submit(["true"], count=2)


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_cancelling_an_awaited_job_ends_it_first(one, backend):
    async def popen(client, argv):
        async with client.hold() as hold, hold.popen(argv):
            pass

    async def on_hold(client, argv):
        async with client.hold() as hold:
            await hold.run(argv)

    async def main():
        async with schedload.AsyncClient(one.dhost) as client:
            for start in (schedload.AsyncClient.run, on_hold, popen):
                async with anyio.create_task_group() as group:
                    group.start_soon(start, client, gated(start.__name__))
                    _, pid, _ = await anyio.to_thread.run_sync(started, start.__name__)
                    group.cancel_scope.cancel()
                assert have_ended([pid]) and await client.holds() == []

    anyio.run(main, backend=backend)


@for_each_client
def test_a_future_is_cancelled_wherever_its_job_is(remote):
    remote.add_host("a", 1)
    client = remote.client()
    running = client.submit(gated("first"))
    job_id, pid, _ = started("first")
    waiting = [client.submit(["touch", f"ran{number}"]) for number in range(50)]
    waiting.append(client.submit(["touch", "ran"], match=lambda host: False))
    last = client.submit(["true"])
    eventually(lambda: len(client.holds()) > 30)
    assert (running.running(), running.job_id, running.hostname) == (True, job_id, "a")
    assert not last.running() and all(future.cancel() for future in waiting)
    assert not futures.wait(waiting, PATIENCE).not_done
    assert running.cancel() and not futures.wait([running], PATIENCE).not_done
    assert have_ended([pid]) and last.result(PATIENCE).returncode == 0
    assert not last.cancel() and not list(Path().glob("ran*")) and client.holds() == []


def test_a_wait_counts_from_the_submit_however_many_are_ahead(remote):
    remote.add_host("a", 1)
    client = remote.client()
    with client.hold():
        patient = [client.submit(["true"]) for _ in range(40)]
        with pytest.raises(schedload.NoHostError):
            client.submit(["true"], wait=0.2).result(PATIENCE)
    assert {future.result(PATIENCE).returncode for future in patient} == {0}


def test_a_job_that_differs_passes_those_that_do_not_fit(remote):
    remote.add_host("a", 1, class_busy=1)
    remote.add_host("b", 1)
    client = remote.client()
    with client.hold(host="a"):
        for _ in range(40):
            client.submit(["true"], classes="busy")
        assert client.submit(["true"]).result(PATIENCE).hostname == "b"
        client.close()


@for_each_client
def test_a_with_block_waits_for_its_jobs_and_close_ends_them(one):
    with one.client() as client:
        first = client.submit(["sleep", "0.2"])
        first.add_done_callback(lambda _: client.submit(["touch", "second"]))
    assert first.result(0).returncode == 0 and Path("second").exists()
    with pytest.raises(KeyError), one.client() as client:
        future = client.submit(gated("third"))
        _, pid, _ = started("third")
        raise KeyError
    assert future.cancelled() and have_ended([pid]) and one.client().holds() == []
    with pytest.raises(schedload.UsageError, match="closed"):
        client.submit(["true"])


@pytest.mark.parametrize("where", ["one", "here"])
def test_jobs_that_share_a_login_each_keep_their_own_settings(request, where, work, monkeypatch):
    client, submitted = request.getfixturevalue(where).client(), []
    for number in range(24):
        (work / str(number)).mkdir()
        (work / f"{number}.in").write_text(f"in{number} " * 20_000 * (number == 3) + "end\n")
        monkeypatch.setenv("AT_SUBMIT", "odd") if number % 2 else monkeypatch.delenv("AT_SUBMIT", 0)
        with open(f"{number}.in") as stdin, open(f"{number}.out", "w") as stdout:
            options = {"cwd": str(number), "env": {f"V{number}": "set"}, "shell": True}
            line = "wc -w; env | grep '^V[0-9]'; basename \"$PWD\"; echo $AT_SUBMIT; "
            line += "cut -d ' ' -f 4 /proc/$PPID/stat"
            submitted.append(client.submit(line, stdin=stdin, stdout=stdout, **options))
    logins = set()
    for number, future in enumerate(submitted):
        assert future.result(PATIENCE).returncode == 0
        *said, login = (work / f"{number}.out").read_text().split()
        inherited = ["odd"] * (number % 2)
        assert said == [str(20_000 * (number == 3) + 1), f"V{number}=set", str(number), *inherited]
        logins.add(login)
    assert len(logins) == 1


@pytest.mark.parametrize("count", [150, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_submits_on_eight_slots_use_few_threads_and_connections(remote, count):
    remote.add_host("a", 8)
    client, me = remote.client(), psutil.Process()
    threads, descriptors = threading.active_count(), me.num_fds()
    submitted = [client.submit(["echo", str(number)], stdout=PIPE) for number in range(count)]
    while futures.wait(submitted, 0.05).not_done:
        assert threading.active_count() - threads < 50 and me.num_fds() - descriptors < 60
    assert [int(future.result().stdout) for future in submitted] == list(range(count))
    assert len({future.result().job_id for future in submitted}) == count
    client.close()
    eventually(lambda: threading.active_count() <= threads)


FORKING = """
import os, sys, time, schedload
schedload.Client().submit(sys.argv[1:])
while not os.path.exists("job"):
    time.sleep(0.02)
if os.fork():
    print(flush=True)
time.sleep(600)
"""


def test_the_jobs_of_a_killed_program_end_whatever_its_children_do(one, spawn):
    process = spawn(
        sys.executable, "-c", FORKING, *gated("job"), env=one.environment(), stdout=PIPE
    )
    _, pid, _ = started("job")
    process.stdout.readline()
    process.kill()
    eventually(lambda: have_ended([pid]) and not one.client().holds())


@for_each_client
def test_popen_streams_both_ways_while_the_job_runs(one):
    hold = one.client().hold()
    script = 'echo "$SCHEDLOAD_JOB_ID $$"; while read word; do echo "é$word"; done; exit 4'
    with hold.popen(script, shell=True, stdin=PIPE, stdout=PIPE, text=True, bufsize=1) as job:
        assert job.stdout.readline() == f"{job.job_id} {job.pid}\n"
        job.stdin.write("one\n")
        assert (job.stdout.readline(), job.poll(), job.hostname) == ("éone\n", None, "a")
        job.stdin.write("two\nthree\n")
        job.stdin.close()
        assert list(job.stdout) == ["étwo\n", "éthree\n"]
    assert job.returncode == 4
    data = os.urandom(3_000_000)
    job = hold.popen("cat; echo no >&2", shell=True, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    assert job.communicate(data) == (data, b"no\n") and job.returncode == 0
    with pytest.raises(schedload.UsageError, match="check is for run"):
        hold.popen(["true"], check=True)


@for_each_client
def test_a_piped_job_ends_though_nobody_reads_it(one):
    client = one.client()
    hold = client.hold()
    with hold.popen(["yes"], stdout=PIPE) as job:
        assert job.stdout.readline() == b"y\n"
    assert job.returncode == -signal.SIGPIPE
    job = hold.popen(["yes"], stdout=PIPE)
    job.stdout.readline()
    job.terminate()
    assert job.wait() == -signal.SIGTERM
    with pytest.raises(KeyError), hold.popen(FAMILY, shell=True, stdout=PIPE) as family:
        pids = [int(word) for word in family.stdout.readline().split()]
        raise KeyError
    assert have_ended(pids)
    job = hold.popen(["yes"], stdout=PIPE)
    job.stdout.readline()
    hold.release()
    assert job.wait() == -signal.SIGTERM and client.holds() == []


def test_popen_times_out_as_subprocess_does_and_leaves_the_job(one):
    job = one.client().hold().popen(gated("j", before="echo early; "), stdout=PIPE, bufsize=0)
    for wait in (job.wait, job.communicate):
        with pytest.raises(subprocess.TimeoutExpired):
            wait(timeout=0.05)
    let_end("j")
    assert job.communicate() == (b"early\n", None)


def test_a_function_whose_hosts_all_failed_to_start_is_not_waited_for(remote, run):
    remote.add_host("down-1")
    remote.add_host("a")
    with pytest.raises(schedload.NoMatchError, match="could not start on down-1"):
        run(["true"], match=lambda host: host.hostname == "down-1", wait=PATIENCE / 2)


def test_a_job_whose_reader_has_gone_meets_a_broken_pipe(one, run):
    readable, writable = os.pipe()
    os.close(readable)
    with open(writable, "wb") as stdout:
        assert run(["yes"], stdout=stdout).returncode == -signal.SIGPIPE


def test_a_callback_that_exits_loses_no_other_job(remote):
    remote.add_host("a", 1)
    client = remote.client()
    with client.hold():
        jobs = [client.submit(["true"]) for _ in range(4)]
        jobs[0].add_done_callback(sys.exit)
    assert [job.result(PATIENCE).returncode for job in jobs] == [0] * 4


def test_a_list_that_changes_after_the_call_changes_no_job(remote):
    for name in "ab":
        remote.add_host(name, 1)
    client, hosts = remote.client(), ["a"]
    with client.hold(host="a"):
        jobs = [client.submit(["true"], host=hosts) for _ in range(40)]
        hosts[0] = "b"
    assert {job.result(PATIENCE).hostname for job in jobs} == {"a"}


def test_a_waiting_job_is_cancelled_while_the_chooser_is_down(one):
    client = one.client()
    client.best(cpus=4, hold_time="1h")
    job = client.submit(["true"])
    eventually(client.ps)
    one.chooser.kill()
    assert job.cancel() and not futures.wait([job], PATIENCE).not_done


def test_behind_many_different_jobs_a_wait_still_ends_and_like_functions_are_one(remote):
    for name in "ab":
        remote.add_host(name, 1)
    client = remote.client()
    with client.hold(host="a"):
        for _ in range(140):
            client.submit(["true"], match=lambda host: host.hostname == "a")
        assert client.submit(["true"], host="b").result(PATIENCE).hostname == "b"
        for number in range(140):
            client.submit(["true"], host="a", timeout=number + 1)
        with pytest.raises(schedload.NoHostError):
            client.submit(["true"], host="a", wait=0.1, mem=0).result(PATIENCE)
        client.close()


WITH_FEW_DESCRIPTORS = """
import resource, schedload
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
with schedload.Client() as farm, farm.hold(cpus=4):
    jobs = []
    try:
        while True:
            with open(f"{len(jobs)}.out", "w") as file:
                jobs.append(farm.submit(["true"], stdout=file))
    except schedload.RefusedError as error:
        print(error)
assert len(jobs) > 50 and not any(job.result().returncode for job in jobs)
"""


def test_submit_refuses_a_file_before_its_jobs_would_lack_descriptors(one):
    argv = [sys.executable, "-c", WITH_FEW_DESCRIPTORS]
    assert "ulimit -n" in subprocess.check_output(argv, env=one.environment(), text=True)
