"""A real reporter, between a stand-in chooser and stand-in runners."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import trio

from schedload._jobs.wrapper import processes
from schedload._model.job_frames import MAX_JOBS
from schedload_agent import _supervisor
from schedload_agent._endings import Endings
from schedload_agent._state import HostState
from tests.agent.waiting import PATIENCE, until

REPORT = "3 1.0 itself 0.5 1024"
JOB = f"{os.getuid()}/j"
# Like a runner, it has memory of its own, reaps an earlier job, and adopts what its job leaves.
RUNNER = """
import ctypes, subprocess, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
ballast = b"x" * (50 << 20)
subprocess.run([sys.executable, "-c", "sum(range(10**7))"])
print(flush=True)
subprocess.run(["setsid", "--fork", sys.executable, "-c", sys.stdin.readline()])
sys.stdin.read()
"""
# It ends when its standard input does.
DAEMON = (
    "import hashlib, os, threading; os.nice(5); ballast = b'x' * (100 << 20);"
    "threading.Thread(target=hashlib.pbkdf2_hmac, args=('sha256', b'', b'', 10**9), daemon=True)"
    ".start(); os.read(0, 1)\n"
)
BUSY_WITH_SHORT_JOBS = f"""
import itertools, socket, sys
link = socket.socket(socket.AF_UNIX)
link.connect("\\0" + sys.argv[1])
for number in itertools.count():
    sum(range(10**6))
    link.sendall(b"ended %d {REPORT}\\n" % number)
    link.recv(99)
"""


def copy_of(process):
    pid, born = process.pid, processes.born(process.pid)
    ids = {"pid": pid, "born": born, "session": pid, "session_born": born}
    return ids | {"namespace": processes.namespace(), "uid": os.getuid()}


@pytest.fixture
def runner(spawn):
    return spawn("sleep", "600")


@pytest.fixture
def connect():
    def lines_to(peer):
        link = stack.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(PATIENCE)
        link.connect("\0" + peer.hello["job_socket"]["name"])
        return stack.enter_context(link.makefile("rw", 1))

    with ExitStack() as stack:
        yield lines_to


def exchange(lines, text):
    """Send lines, and return all that the reporter has to say until it has read them."""
    lines.write(f"{text}ended mark {REPORT}\n")
    lines.flush()
    return [line.strip() for line in iter(lines.readline, "noted mark\n")]


def test_a_signal_is_given_once_and_a_cancel_with_its_grace_each_time(
    slreportd, chooser, runner, connect
):
    slreportd()
    peer, about = chooser.accept(), copy_of(runner) | {"job": JOB}
    lines = connect(peer)
    peer.do("supervise", **about, signal="SIGUSR1")
    assert exchange(lines, "") == []
    assert exchange(lines, "running j\n") == ["signal j SIGUSR1"]
    assert exchange(lines, "running j\n") == []
    for given, expected in [
        ({"signal": "SIGHUP"}, ["signal j SIGHUP"]),
        ({"cancel": True}, ["cancel j"]),
        ({"cancel": True, "grace": 0.5}, ["grace j 0.5", "cancel j"]),
    ]:
        peer.do("supervise", **about, **given)
        assert exchange(lines, "") == expected
    assert exchange(connect(peer), "running j\n") == ["grace j 0.5", "cancel j"]


def test_an_ending_is_reported_only_once_a_chooser_asks(slreportd, chooser, runner, connect):
    slreportd()
    peer = chooser.accept()
    assert exchange(connect(peer), f"ended j {REPORT}\n") == ["noted j"]
    peer.do("ping")
    assert peer.ended == {}
    peer.do("supervise", job=JOB, **copy_of(runner))
    assert peer.ended[JOB]["status"] == 3


def test_more_endings_than_fit_in_a_report_arrive_without_waiting_for_the_interval(
    slreportd, chooser, runner, connect
):
    slreportd("--interval", "60")
    peer, about = chooser.accept(), copy_of(runner)
    for number in range(500):
        peer.do("supervise", job=f"{JOB}{number}", **about)
    exchange(connect(peer), "".join(f"ended j{number} {REPORT}\n" for number in range(500)))
    peer.until(lambda: len(peer.ended) == 500)


def test_short_jobs_push_out_no_other_ending_and_the_file_is_bounded(tmp_path):
    path = tmp_path / "endings"
    endings, short = Endings(path), {"reason": "exited", "status": 0, "elapsed": 0.01}
    endings.add("asked", short, is_awaited=True)
    for number in range(2049):
        endings.add(f"long{number}", short | {"elapsed": 60})
    for number in range(2 * MAX_JOBS + 1):
        endings.add(f"short{number}", short)
    assert endings.get("asked") and endings.get("long0") and not endings.get("short0")
    assert Endings(path).get("long0")
    assert path.read_bytes().count(b"\n") < 2 * MAX_JOBS


@pytest.mark.parametrize("is_restarted", [False, True])
async def test_a_killed_runners_job_is_lost_only_when_its_login_hangs_up(
    nursery, tmp_path, runner, monkeypatch, is_restarted
):
    monkeypatch.setattr(_supervisor, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(_supervisor, "_TAKE_OVER_SECONDS", PATIENCE)
    monkeypatch.setattr(_supervisor, "_RECONNECT_SECONDS", 0)
    state, about = HostState(), copy_of(runner)
    reported = state.unsent_endings["chooser"] = {}
    supervisor = _supervisor.Supervisor(state, "id", tmp_path / "stored")
    await nursery.start(supervisor.run)
    if not is_restarted:
        supervisor.supervise(JOB, about)
    runner.kill()
    runner.wait()
    if is_restarted:
        supervisor.supervise(JOB, about)
    with trio.socket.socket(socket.AF_UNIX) as login:
        await trio.sleep(0.05)
        await login.connect("\0" + state.job_socket["name"])
        await login.send(b"running j\n")
        await trio.sleep(0.1)
        assert not reported
    await until(lambda: reported == {JOB: {"reason": "lost"}})


def test_a_reused_runner_is_measured_for_its_present_job_alone(slreportd, chooser, spawn):
    slreportd()
    peer, piped = chooser.accept(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runner = spawn(sys.executable, "-c", RUNNER, text=True, **piped)
    runner.stdout.readline()
    peer.do("supervise", job=JOB, **copy_of(runner))
    peer.do("watch", job="first", pid=runner.pid)
    assert peer.jobs == {"first": {"load": 0, "mem": 0}}
    runner.stdin.write(DAEMON)
    runner.stdin.flush()
    peer.until(lambda: peer.jobs["first"]["load"] and peer.jobs["first"]["mem"] > 100 << 20)
    assert peer.jobs["first"]["mem"] < 140 << 20


def test_a_runners_next_job_ends_the_watch_of_its_last(slreportd, chooser, runner):
    slreportd()
    peer = chooser.accept()
    peer.do("supervise", job=JOB, **copy_of(runner))
    for job in ("first", "second"):
        peer.do("watch", job=job, pid=runner.pid)
        assert peer.jobs.keys() == {job}


def test_the_load_of_short_jobs_is_left_to_their_holds(slreportd, chooser, spawn):
    slreportd()
    peer = chooser.accept()
    spawn(sys.executable, "-c", BUSY_WITH_SHORT_JOBS, peer.hello["job_socket"]["name"])
    peer.until(lambda: peer.dynamic["total_load"] > peer.dynamic["report_load"])
