"""A Client logs in to a host once, and each job still starts afresh."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.daemons import eventually
from tests.jobs.scripts import special_ssh
from tests.jobs.watching import have_ended

QUIETLY = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "check": True}


@pytest.fixture
def logins(one, ssh, tmp_path, monkeypatch):
    """Gives the PID of each ssh so far."""
    path = tmp_path / "logins"
    counting = special_ssh(tmp_path, ssh, here=f"echo $$ >> {shlex.quote(str(path))}")
    monkeypatch.setenv("SCHEDLOAD_SSH", counting)
    return lambda: [int(pid) for pid in path.read_text().split()]


def test_every_call_of_a_client_uses_one_login_which_ends_with_it(one, logins):
    with one.client() as client:
        for _ in range(2):
            runner = client.run("echo $PPID", shell=True, **QUIETLY).stdout
            client.submit(["true"], check=True).result()
            with client.hold() as hold:
                hold.run(["true"], **QUIETLY)
                assert hold.popen(["true"], stdin=subprocess.DEVNULL).wait() == 0
    assert len(logins()) == 1
    eventually(lambda: have_ended([*logins(), int(runner)]))


def test_a_job_on_a_reused_login_has_the_callers_present_state(one, logins, work, monkeypatch):
    client, job = one.client(), ["sh", "-c", 'echo "${SEED-none} ${GIVEN-none} $(umask) $PWD"']
    umask = os.umask(0o022)
    try:
        monkeypatch.setenv("SEED", "1")
        assert client.run(job, env={"GIVEN": "x"}, **QUIETLY).stdout == f"1 x 0022 {work}\n"
        monkeypatch.delenv("SEED")
        monkeypatch.chdir(work.parent)
        os.umask(0o027)
        assert client.run(job, **QUIETLY).stdout == f"none none 0027 {work.parent}\n"
    finally:
        os.umask(umask)
    assert len(logins()) == 1


def test_a_login_that_died_while_it_was_idle_is_replaced(one, logins):
    client = one.client()
    client.run(["true"], **QUIETLY)
    assert not have_ended(logins())
    os.kill(logins()[0], 9)
    eventually(lambda: have_ended(logins()))
    with client.hold() as hold:
        hold.run(["sh", "-c", "echo >> ran"], **QUIETLY)
    assert (Path("ran").read_text(), len(logins())) == ("\n", 2)


def test_an_idle_login_keeps_no_pipe_of_the_callers_open(one, logins):
    ours, theirs = os.pipe()
    one.client().run(["echo", "all"], stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs)
    os.close(theirs)
    os.set_blocking(ours, False)
    with open(ours, "rb", buffering=0) as pipe:
        assert pipe.read(99) == b"all\n"
        eventually(lambda: pipe.read(99) == b"", 5)
