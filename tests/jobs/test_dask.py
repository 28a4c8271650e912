"""Dask starts threads and a loop of its own, so each test's program is a process."""

import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest

from tests.daemons import eventually
from tests.jobs.watching import have_ended

pytestmark = pytest.mark.slow(needs="sshd ssh")
PRELUDE = """
import os, signal, sys, time
import dask, distributed, pytest, schedload
from schedload.dask import Cluster
from tests.daemons import eventually

farm, here = schedload.Client(), {"scheduler_options": {"host": "127.0.0.1"}}
def workers(): return list(cluster.scheduler.workers.values())
"""
ADAPTING = """
def square(number):
    while not os.path.exists("open"):
        time.sleep(0.02)
    return number**2

with Cluster(mem="1G", **here) as cluster, distributed.Client(cluster) as client:
    assert cluster.scheduler_address.startswith("tls://") and farm.holds() == []
    cluster.adapt(maximum=4, interval="100ms", target_duration="100ms")
    total = client.submit(sum, client.map(square, range(40)))
    eventually(lambda: len(workers()) == 4 and any(one.processing for one in workers()), 100)
    assert [(one.nthreads, one.memory_limit) for one in workers()] == [(1, 2**30)] * 4
    assert sorted(row["hostnames"][0] for row in farm.holds()) == list("aabb")
    victim = next(one for one in workers() if one.processing)
    os.killpg(os.getpgid(victim.pid), signal.SIGKILL)
    eventually(lambda: victim not in workers() and len(workers()) == 4, 100)
    open("open", "w").close()
    assert total.result(100) == sum(number**2 for number in range(40))
    del total
    eventually(lambda: not workers() and not farm.holds(), 100)
    assert 137 in [row["status"] for row in farm.history()]
"""
SCALING = """
cluster = Cluster(3, cpus=2, **here)
eventually(lambda: len(workers()) == 2, 100)
assert [row["state"] for row in farm.ps()] == ["running", "running", "waiting"]
with pytest.raises(OSError):
    another_key = distributed.Security.temporary()
    distributed.Client(cluster.scheduler_address, security=another_key, timeout=0.5)
cluster.scale(1)
eventually(lambda: len(workers()) == len(farm.holds()) == 1)
earlier = set(cluster.worker_spec)
cluster.scale(2)
assert set(cluster.worker_spec) - earlier == {3}
cluster.scale(1)
eventually(lambda: len(workers()) == len(farm.holds()) == 1)
print(workers()[0].pid, flush=True)
sys.stdin.readline()
cluster.close()
print(farm.holds(), flush=True)
sys.stdin.readline()
"""
REPLACING = """
import psutil
from tests.sshd import close_shared_connections
def only_worker(other_than=None):
    return eventually(lambda: [one for one in workers() if one is not other_than], 100)[0]

with Cluster(1, **here) as cluster:
    first = only_worker()
    close_shared_connections(os.environ["XDG_RUNTIME_DIR"])
    second = only_worker(first)
    # Each of these makes a worker's job exit with 0.
    psutil.Process(second.pid).parent().terminate()
    third = only_worker(second)
    cluster.loop.add_callback(cluster.scheduler.stream_comms[third.address].abort)
    only_worker(third)
"""
DISMISSING = """
def is_dismissed():
    return eventually(lambda: not cluster.worker_spec and not farm.ps(), 100)

with Cluster(**here) as cluster, distributed.Client(cluster) as client:
    for remove in True, False:
        cluster.scale(1)
        client.retire_workers([eventually(workers, 100)[0].address], remove=remove)
        assert is_dismissed()
    def is_starting(): return [row for row in farm.ps() if row["state"] == "running"]
    for is_due in is_starting, workers:
        cluster.scale(1)
        eventually(is_due, 100)
        farm.cancel(farm.ps()[0]["id"])
        assert is_dismissed()
    with farm.hold(count=2, cpus=2):
        cluster.scale(1)
        farm.cancel(eventually(farm.ps)[0]["id"])
        assert is_dismissed()
assert len(farm.history()) == 5
"""
IMPORTING = """
import beside
with Cluster(1, **here) as cluster, distributed.Client(cluster) as client:
    assert client.submit(beside.double, 21).result(100) == 42
"""
# Dask may give up on a worker that has left before its job has ended, or after.
with_each_patience = pytest.mark.parametrize(
    "patience",
    [f"dask.config.set({{'distributed.deploy.lost-worker-timeout': {time}}})" for time in (0, 999)],
    ids=["before", "after"],
)


@pytest.fixture
def start(remote, spawn, request):
    for name in "ab":
        remote.add_host(name, 2, mem_total=2**32, dynamic={"mem_free": 2**32})
    env = remote.environment(PYTHONPATH=str(request.config.rootpath), TMPDIR=str(remote.folder))
    script = remote.folder / "scripts" / "main.py"
    script.parent.mkdir()
    script.with_name("beside.py").write_text("def double(number): return 2 * number")

    def start(program):
        script.write_text(PRELUDE + program)
        return spawn(sys.executable, script, env=env, stdin=PIPE, stdout=PIPE, text=True)

    return start


def test_it_adapts_from_none_to_four_and_back_and_outlasts_a_killed_worker(start):
    assert start(ADAPTING).wait(400) == 0


@with_each_patience
def test_a_worker_that_ends_unasked_is_replaced(start, patience):
    assert start(patience + REPLACING).wait(400) == 0


@with_each_patience
def test_a_worker_that_is_retired_or_cancelled_is_not_replaced(start, patience):
    assert start(patience + DISMISSING).wait(400) == 0


def test_workers_find_the_modules_beside_the_script(start):
    assert start(IMPORTING).wait(400) == 0


@pytest.mark.parametrize("end", ["close", "kill"])
def test_it_scales_and_its_end_frees_everything(start, remote, end):
    program = start(SCALING)
    worker = psutil.Process(int(program.stdout.readline()))
    pids = [worker.pid, worker.ppid()]
    if end == "close":
        print(file=program.stdin, flush=True)
        assert program.stdout.readline() == "[]\n" and have_ended(pids)
    else:
        program.kill()
        eventually(lambda: have_ended(pids) and not remote.client().holds())


def test_what_could_never_work_is_refused_at_once(start):
    program = start(
        "for options in {'cpus': 3}, {'cpu': 1}, {'count': 2}, {'mem': 'lots'}:\n"
        "    try: Cluster(**options, **here)\n"
        "    except schedload.Error as error: print(type(error).__name__)"
    )
    assert program.communicate()[0].split() == ["NoMatchError", *["UsageError"] * 3]


def test_the_missing_extra_is_named():
    program = "import sys; sys.modules['distributed'] = None; import schedload.dask"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install '.[dask]'" in done.stderr.splitlines()[-1]
