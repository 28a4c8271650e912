"""Real process trees. Other programs load this machine too, so totals get only lower bounds."""

import getpass
import os
import subprocess
import sys
import threading

import pytest

from schedload._model.errors import RefusedError
from schedload_agent._collectors import machine as machine_module
from schedload_agent._collectors.machine import Machine
from schedload_agent._collectors.procfs import ProcessTable
from schedload_agent._state import HostState
from tests.agent.waiting import until

# Hashing releases Python's lock, so each thread really wants a CPU. The nice value spares the
# other tests.
BURNER = """
import hashlib, os, sys, threading
os.nice(5)
ballast = b"x" * (64 << 20)
for _ in range(int(sys.argv[1])):
    threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 400_000_000)).start()
"""

# Takes 100 MiB, then forks ten children. Each takes the given MiB more and prints a dot.
FORKER = """
import os, sys, time
shared = b"x" * (100 << 20)
for _ in range(10):
    if os.fork() == 0:
        own = b"y" * (int(sys.argv[1]) << 20)
        os.write(1, b".")
        break
time.sleep(600)
"""
# Prints the MiB in a process's tree, as the given user sees it.
MEASURER = """
import os, sys
from schedload_agent._collectors.procfs import ProcessTable
from schedload_agent._collectors.trees import Forest
os.setuid(int(sys.argv[2]))
table = ProcessTable()
_, use = Forest(table).add(table.process(int(sys.argv[1])))
print(use.memory >> 20)
"""
NOBODY = 65534


def wrapped_burner(spawn, threads):
    return spawn("sh", "-c", '"$@"; true', "sh", sys.executable, "-c", BURNER, str(threads))


def test_a_burner_shows_as_its_threads_even_with_a_long_interval(slreportd, chooser, spawn):
    slreportd("--interval", "60")
    peer = chooser.accept()
    spawn(sys.executable, "-c", BURNER, "8")
    peer.until(lambda: peer.dynamic["total_load"] >= 7.5)
    assert peer.dynamic["total_pctcpu"] > 0


def test_a_watched_job_is_reported_apart_until_it_ends(slreportd, chooser, spawn):
    slreportd()
    peer = chooser.accept()
    wrapper = wrapped_burner(spawn, 4)
    born = peer.do("watch", job="job", pid=wrapper.pid, owner=getpass.getuser())["born"]
    assert peer.jobs.keys() == {"job"}
    peer.until(lambda: peer.jobs["job"]["load"] == 4)
    assert peer.dynamic["report_load"] >= 4
    assert 60 << 20 < peer.jobs["job"]["mem"] < 100 << 20

    peer.connection.close()
    peer = chooser.accept()
    assert peer.hello["jobs"].keys() == {"job"}
    assert peer.do("watch", job="job", pid=wrapper.pid, born=born)["born"] == born
    assert "has ended" in peer.ask("watch", job="b", pid=wrapper.pid, born=born - 1)["message"]
    peer.do("watch", job="twin", pid=wrapper.pid)
    assert peer.jobs["twin"] == {"load": 0, "mem": 0}
    peer.do("unwatch", job="twin")
    assert peer.jobs.keys() == {"job"}
    wrapper.kill()
    peer.until(lambda: not peer.jobs)
    assert peer.ask("watch", job="job", pid=wrapper.pid, born=born)["code"] == "refused"


@pytest.mark.parametrize(
    "uid",
    [os.getuid(), pytest.param(NOBODY, marks=pytest.mark.slow)],
    ids=["same user", "another user"],
)
@pytest.mark.parametrize(("each", "least", "most"), [(0, 100, 130), (40, 350, 530)])
def test_pages_shared_after_a_fork_count_once(spawn, uid, each, least, most):
    if os.getuid() not in (0, uid):
        pytest.skip("needs root, to measure as another user")
    job = spawn(sys.executable, "-c", FORKER, str(each), stdout=subprocess.PIPE)
    assert job.stdout.read(10) == b"." * 10
    measured = subprocess.check_output([sys.executable, "-c", MEASURER, str(job.pid), str(uid)])
    assert least <= int(measured) <= most


def test_fixed_loads_and_comments_follow_their_process(slreportd, chooser, spawn):
    slreportd("cpus=16")
    peer = chooser.accept()
    root = spawn(b"sh", b"-c", b"read line", b"caf\xe9", stdin=subprocess.PIPE)
    peer.do("fixed_load", pid=root.pid, load=3, req_host="desk")
    assert peer.dynamic["report_load"] >= peer.dynamic["fixed_load"] == 3
    row = peer.row(root.pid)
    assert (row["fixed_load"], row["req_host"], row["user"]) == (3, "desk", getpass.getuser())
    assert row["command"] == "sh -c read line caf\ufffd"
    peer.do("fixed_load", pid=root.pid, load=0)
    assert (peer.dynamic["fixed_load"], peer.row(root.pid)) == (0, None)
    peer.do("cmnd_comment", pid=root.pid, comment="nightly")
    assert peer.row(root.pid)["comment"] == "nightly"
    for op in ("fixed_load", "cmnd_comment", "watch"):
        keys = {"load": 1, "comment": "x", "job": "job"}
        assert peer.ask(op, pid=root.pid, owner="not-the-owner", **keys)["code"] == "auth"
        answer = peer.ask(op, pid=2**30, **keys)
        assert "no process" in answer["message"]
        assert (answer["cause"], answer["fields"]["pid"]) == ("no_process", 2**30)
    peer.do("fixed_load", pid=root.pid, load=-1)
    assert peer.dynamic["fixed_load"] == 16
    root.kill()
    peer.until(lambda: peer.dynamic["fixed_load"] == 0 and not peer.row(root.pid))


@pytest.fixture
async def machine(nursery, monkeypatch):
    """One that takes no sample after its first, so only a pidfd can tell it of an exit."""
    monkeypatch.setattr(machine_module, "FIRST_SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr(machine_module, "SAMPLE_SECONDS", 1000)
    state = HostState()
    machine = Machine(state)
    machine.configure(interval=1, process_interval=10)
    await nursery.start(machine.run)
    machine.jobs = lambda: state.listings["jobs"]
    return machine


def open_pidfds():
    return sum(
        "pidfd" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")
    )


async def test_short_jobs_end_at_once_and_leave_nothing_open(machine, spawn):
    before = open_pidfds()
    for number in range(20):
        job = spawn("sleep", "60")
        machine.watch(f"job{number}", machine.table.process(job.pid))
        assert machine.jobs().keys() == {f"job{number}"}
        job.kill()
        await until(lambda: not machine.jobs())
    assert open_pidfds() <= before


async def test_watches_are_bounded(machine, spawn, monkeypatch):
    monkeypatch.setattr(machine_module, "MAX_MARKS", 2)
    process = machine.table.process(spawn("sleep", "60").pid)
    for job in ("a", "b", "b"):
        machine.watch(job, process)
    with pytest.raises(RefusedError, match="already has 2 watched jobs"):
        machine.watch("c", process)
    assert machine.jobs().keys() == {"a", "b"}


def test_a_thread_is_not_taken_for_a_process():
    uids = []
    thread = threading.Thread(target=lambda: uids.append(ProcessTable().uid(thread.native_id)))
    thread.start()
    thread.join()
    assert (uids, ProcessTable().uid(os.getpid())) == ([None], os.getuid())
