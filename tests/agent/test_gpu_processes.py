"""Who is on each GPU."""

import os
import pwd
import subprocess
import threading
import time

import pytest
import trio

from schedload._model.text import parse_text
from schedload_agent._collectors import gpu_processes
from schedload_agent._collectors.gpu_processes import GpuProcessLister
from schedload_agent._collectors.procfs import ProcessTable
from tests.agent.waiting import PATIENCE
from tests.nvml import GIB, MIB, Nvml

USER = pwd.getpwuid(os.getuid()).pw_name
# Above the largest process ID that Linux allows.
UNSEEN = 2**22 + 1


@pytest.fixture
def lister(monkeypatch):
    monkeypatch.setattr(gpu_processes, "LOOK_UP_SECONDS", PATIENCE)
    return GpuProcessLister(ProcessTable(), lambda key: [])


def await_rows(peer, rows):
    """Return the frame that brings this list."""
    deadline = time.monotonic() + PATIENCE
    while (frame := peer.receive()).get("gpu_processes") != rows:
        assert time.monotonic() < deadline, f"never listed: {rows}"
    return frame


def test_a_reporter_names_the_users_and_jobs_on_its_devices(
    slreportd, chooser, spawn, tmp_path, monkeypatch
):
    nvml = Nvml(tmp_path / "nvml", count=2)
    nvml.activate(monkeypatch)
    job = spawn(
        "sh", "-c", "sh -c 'echo $$; read _'; :", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    child = int(job.stdout.readline())
    slreportd()
    peer = chooser.accept()
    assert "gpu_processes" not in peer.hello
    peer.do("watch", job="train", pid=job.pid)
    peer.do("fixed_load", pid=child, load=1)
    peer.until(lambda: peer.dynamic.get("gpu1_busy") == 0)

    nvml.gpus[1].set(compute={UNSEEN: None, child: GIB + 5}, graphics={os.getpid(): MIB})
    expected = {"gpu": 1, "pid": child, "mem": GIB, "user": USER, "jobs": ["train"]}
    expected["command"] = "sh -c echo $$; read _"
    await_rows(peer, [expected, {"gpu": 1, "pid": UNSEEN}])

    peer.do("unwatch", job="train")
    del expected["jobs"]
    nvml.gpus[1].set(compute={child: GIB})
    await_rows(peer, [expected])

    nvml.gpus[1].set(compute={})
    assert await_rows(peer, [])["dynamic"]["gpu1_busy"] == 0


async def test_the_largest_processes_are_kept(lister):
    rows = [{"gpu": 0, "pid": UNSEEN + n, "mem": n * GIB} for n in range(250)]
    assert await lister.describe([{"gpu": 1, "pid": UNSEEN}, *rows]) == rows[50:]


async def test_any_command_becomes_short_text(lister, spawn):
    argv = "sh", "-c", "echo; read _", b"\xff" * 5000
    process = spawn(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    (row,) = await lister.describe([{"gpu": 0, "pid": process.pid}])
    assert parse_text(row["command"], "command", limit=256).startswith("sh -c echo; read _ \ufffd")


async def test_a_hung_look_up_delays_only_the_user_and_command(lister, monkeypatch):
    answering, calls = threading.Event(), []

    def account_name(uid):
        calls.append(uid)
        answering.wait(PATIENCE)
        return "ann"

    monkeypatch.setattr(gpu_processes, "account_name", account_name)
    monkeypatch.setattr(gpu_processes, "LOOK_UP_SECONDS", 0.01)
    rows = [{"gpu": 0, "pid": os.getpid()}]
    with trio.fail_after(PATIENCE):
        while not calls:
            assert await lister.describe(rows) == rows
        assert await lister.describe(rows) == rows
        assert len(calls) == 1
        answering.set()
        while "user" not in (await lister.describe(rows))[0]:
            pass
    monkeypatch.setattr(gpu_processes, "account_name", None)
    assert (await lister.describe(rows))[0]["user"] == "ann"
