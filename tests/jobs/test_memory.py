"""Jobs and their memory, with real processes. The reserve is raised, so no host runs short."""

import fcntl
import mmap
import os
import sys
import time
from pathlib import Path

import psutil
import pytest

from schedload._jobs.wrapper import memory, processes
from schedload._model.units import GB, MB
from tests.daemons import PATIENCE, eventually
from tests.jobs.interfaces import INTERFACES
from tests.jobs.lab import gated, let_end, started

# The leak stops here, in case nothing ends it.
MOST = 3 * GB
LEAK = f"""
import time
kept = []
while len(kept) < {MOST // (20 * MB)}:
    kept.append(b"x" * (20 << 20))
    time.sleep(0.1)
time.sleep({PATIENCE})
"""
# It has so many megabytes in common with so many forks, and waits as a gated job does.
HOLDER = """
import os, sys, time
name, megabytes, forks = sys.argv[1], *map(int, sys.argv[2:])
kept = b"x" * (megabytes << 20)
children = []
while len(children) < forks and 0 not in children:
    children.append(os.fork())
if 0 not in children:
    with open(name + ".new", "w") as file:
        print(os.environ.get("SCHEDLOAD_JOB_ID"), os.getpid(), os.getppid(), file=file)
    os.rename(file.name, name)
while not (os.path.exists(name + ".open") or os.path.exists("all.open")):
    time.sleep(0.1)
for child in children if 0 not in children else ():
    os.waitpid(child, 0)
"""


def holder(name, megabytes, forks=0):
    return [sys.executable, "-c", HOLDER, name, str(megabytes), str(forks)]


@pytest.fixture
def only_leak(tmp_path_factory):
    """Another worker's leak would be a larger outsider, for whose sake no job is ended."""
    with open(tmp_path_factory.getbasetemp().parent / "leak.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.fixture
def short_lab(only_leak, idle_lab):
    """Its host is always short of memory."""
    if max(one.info["memory_info"].rss for one in psutil.process_iter(["memory_info"])) > MOST / 2:
        pytest.skip("a process on this machine is so large that no test's job would be ended")
    idle_lab.cluster.reporter_settings = {"memory_reserve": "100%"}
    return idle_lab.start()


def leak_beside_an_honest_job(lab, name):
    honest = lab.spawn("run", "--mem", "300M", "--", *holder(name, 200, 16))
    started(name)
    said = lab.run("run", "--mem", "100M", "--", sys.executable, "-c", LEAK, status=143).stderr
    assert "ended for its memory: it used " in said and "the 100M that it asked for" in said
    let_end(name)
    assert (*honest.communicate(timeout=PATIENCE), honest.returncode) == ("", "", 0)


def test_a_leak_is_ended_and_a_job_of_16_forks_within_its_request_is_left(short_lab):
    leak_beside_an_honest_job(short_lab, "honest")
    row = next(row for row in short_lab.client.history() if row["status"])
    assert (row["reason"], row["status"]) == ("memory", 143)
    for command in "show", "wait":
        done = short_lab.run(command, row["id"], status=None)
        assert row["message"] in done.stdout + done.stderr
    assert not [one for one in short_lab.client.health()["records"] if one["failed"]]


@pytest.mark.slow
def test_only_the_leak_is_ended_in_20_tries_of_20(short_lab):
    for number in range(20):
        leak_beside_an_honest_job(short_lab, f"honest{number}")


@pytest.mark.slow
@pytest.mark.parametrize("interface", INTERFACES)
def test_every_interface_says_why_even_if_the_job_then_exits_0(short_lab, interface):
    short_lab.spawn("run", "--", *gated("other"))
    started("other")
    Path("leak.py").write_text(LEAK)
    script = f"trap 'exit 0' TERM; {sys.executable} leak.py & wait"
    result = INTERFACES[interface](short_lab.cluster, script, mem="100M").result()
    assert (result.succeeded, result.status) == (False, 143)
    assert "ended for its memory: it used" in result.said


@pytest.mark.slow
def test_a_detached_leak_that_ignores_term_is_killed_with_no_chooser_and_its_log_says_why(
    short_lab,
):
    lab, program = short_lab, "import signal; signal.signal(15, signal.SIG_IGN)\n" + LEAK
    lab.detach("--", *gated("other"))
    script = f'until [ -e go ]; do sleep 0.1; done; exec {sys.executable} -c "$0"'
    job = lab.detach(
        "--mem", "100M", "--grace", "1h", "--log", "log", "--", "sh", "-c", script, program
    )
    lab.chooser.kill()
    lab.reporter.restart()
    Path("go").touch()
    eventually(lambda: "ended for its memory" in Path("log").read_text().rstrip().split("\n")[-1])
    lab.chooser.start()
    assert (lab.row(job)["reason"], lab.row(job)["status"]) == ("memory", 137)


def test_a_job_that_is_over_while_there_is_room_is_told_once_and_is_the_kernels_choice(lab):
    lab.detach("--mem", "1G", "--", *holder("honest", 400))
    lab.detach("--mem", "50M", "--log", "log", "--", *holder("over", 100))
    honest, over = (Path(f"/proc/{started(name)[1]}/oom_score") for name in ("honest", "over"))
    eventually(lambda: int(over.read_text()) > int(honest.read_text()))
    eventually(Path("log").read_text)
    lab.reporter.restart()
    time.sleep(3)  # For the new reporter to have it measured again.
    let_end("over")
    assert lab.row(started("over")[0])["status"] == 0
    assert Path("log").read_text().count("uses more memory than the 50M that it asked for") == 1


def test_forks_and_files_do_not_count_and_nameless_shared_memory_does(work, spawn):
    def own():
        return memory.own_kilobytes(processes.read_proc("self/smaps")) * 1024

    Path("file").write_bytes(os.urandom(64 * MB))
    before = own()
    with open("file", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped.find(b"a text that is not there") < 0 and own() < before + 16 * MB
    with mmap.mmap(-1, 64 * MB) as shared:
        shared[::4096] = b"x" * (64 * MB // 4096)
        assert own() > before + 48 * MB
    parent = spawn(*holder("forks", 100, 16))
    started("forks")
    family = processes.Session(parent.pid, processes.born(parent.pid)).family()
    assert len(family.members) == 17 and 100 * MB < memory.own_bytes(family) < 160 * MB


@pytest.mark.parametrize(
    ("peak", "kills", "is_explained"), [(200, 8, True), (50, 8, False), (200, 7, False)]
)
def test_a_kill_is_put_down_to_memory_only_if_the_kernel_killed_and_the_job_was_over(
    monkeypatch, peak, kills, is_explained
):
    allowance = memory.Allowance()
    monkeypatch.setattr(memory, "read_proc", lambda name: b"pgfault 1\noom_kill 7\nthp 2\n")
    allowance.set(list, 0, 100, b"the 100 that it asked for")
    monkeypatch.setattr(memory, "read_proc", lambda name: b"pgfault 1\noom_kill %d\n" % kills)
    assert allowance.explains_a_kill(peak) == is_explained


def test_a_reserve_that_cannot_be_read_is_refused_with_its_line(cluster, tmp_path):
    (tmp_path / "reporter.yaml").write_text("interval: 1\nmemory_reserve: plenty\n")
    said = cluster.run(program="slreportd", status=2).stderr
    assert "reporter.yaml:2:" in said and "memory_reserve must be a size" in said


def test_a_job_whose_only_company_is_its_parent_is_left(short_lab):
    script = f"import time; kept = b'x' * {MOST // 2}; time.sleep(3)"
    inner = ["rschedule", "run", "--mem", "50M", "--", sys.executable, "-c", script]
    assert "uses more memory than the 50M" in short_lab.run("run", "--", *inner).stderr


@pytest.mark.parametrize(
    ("path", "counted"), [("/dev/zero", 80), ("/dev/shm/torch_1", 80), ("/nfs/train.npy", 0)]
)
def test_a_deleted_file_counts_only_if_it_is_shared_memory(path, counted):
    smaps = f"7f00-7f80 r--s 00000000 00:3a 77 {path} (deleted)\nPss: 80 kB\nAnonymous: 0 kB\n"
    assert memory.own_kilobytes(smaps.encode()) == counted
