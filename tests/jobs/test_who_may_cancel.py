"""A job's user cancels it with no ssh, and whoever is refused changes nothing."""

import socket
import subprocess
from pathlib import Path

import pytest

from tests.accounts import OTHER, OWNER, needs_root
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT, Lab, gated, let_end, started
from tests.jobs.scripts import gate
from tests.secure import Secure
from tests.spools import kill, own_spool, process_of

SETTINGS = {"counters": {"vcs": 1}}
NO_SSH = {"SCHEDLOAD_SSH": "false"}


@pytest.fixture
def start(cluster, work):
    """Start a farm of this machine alone, where any account can run jobs."""
    lab = Lab(cluster, work)
    work.chmod(0o777)

    def start(*, credentials, **settings):
        if credentials:
            Secure(cluster, settings=SETTINGS | settings)
        else:
            cluster.start_chooser(SETTINGS | settings)
        lab.reporter, lab.client = lab.add_host(socket.gethostname()), cluster.client()
        return lab

    yield start
    lab.open_gates()


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("credentials", [True, False], ids=["credentials", "none"])
def test_a_refused_cancel_or_signal_leaves_a_batch_to_finish(start, credentials):
    lab = start(credentials=credentials)
    Path("jobs").write_text(f"{gate('first')}\ntrue\n")
    batch = lab.spawn("batch", *SEAT, "jobs")
    job_id = started("first")[0]
    eventually(lambda: lab.states() == ["running", "waiting"])
    name, as_root = job_id.partition(".")[0], NO_SSH | {"LOGNAME": "root", "USER": "root"}
    for words in [name], [job_id], [f"{name}.2"], [name, "--signal", "KILL"]:
        lab.run("cancel", *words, status=5, account=OTHER, env=as_root)
    let_end("first")
    assert batch.wait(PATIENCE) == 0
    assert [(row["status"], row["reason"]) for row in lab.client.history()] == [(0, "exited")] * 2


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("credentials", [True, False], ids=["credentials", "none"])
def test_an_account_signals_and_cancels_its_own_job_with_no_ssh(start, credentials):
    lab = start(credentials=credentials)
    own = {"account": OWNER, "env": NO_SSH, "stdin": subprocess.DEVNULL}
    job_id = lab.detach("--", *gated("j", "trap 'touch signalled' USR1; "), **own)
    started("j")
    lab.run("cancel", job_id, "--signal", "USR1", **own)
    eventually(Path("signalled").exists)
    lab.run("cancel", job_id, **own)
    assert lab.row(job_id)["cancelled_by"] == OWNER


def test_a_stated_name_is_enough_where_the_site_trusts_it(start):
    lab = start(credentials=True, trust_stated_names=True)
    job_id = lab.detach("--", *gated("j"), env={"LOGNAME": "ci"})
    started("j")
    lab.run("cancel", job_id, status=5, env=NO_SSH | {"LOGNAME": "qa"})
    lab.run("cancel", job_id, env=NO_SSH | {"LOGNAME": "ci"})
    assert lab.row(job_id)["cancelled_by"] == "ci"


def test_two_tokens_in_one_spool_each_keep_their_own_user(cluster, work):
    secure, lab = Secure(cluster, settings=SETTINGS), Lab(cluster, work)
    lab.add_host(socket.gethostname())
    ann, bob = ({"SCHEDLOAD_TOKEN": secure.slcreds("add", name)} for name in ("ann", "bob"))
    eventually(lambda: not lab.run("ps", env=bob, status=None).returncode)
    first = lab.detach("--", *gated("j"), env=ann)
    second = lab.detach("--after", first, "--", "true", env=bob)
    kill(process_of(own_spool()))
    let_end("j")
    lab.run("wait", second)
    assert {row["id"]: row["user"] for row in lab.json("history")} == {first: "ann", second: "bob"}


def test_another_user_cannot_rewrite_the_end_of_a_cancelled_job(start):
    lab = start(credentials=False)
    with lab.client.hold(use="vcs"):
        job_id = lab.detach(*SEAT, "--", "true", env={"LOGNAME": "ci"})
        lab.run("cancel", job_id, env={"LOGNAME": "ci"})
    wire = lab.cluster.wire()
    wire.ask({"op": "hello", "version": 1, "role": "client", "user": "qa"})
    eventually(lambda: not process_of(own_spool()))
    ended = [{"id": one, "reason": "exited", "status": 0} for one in (job_id, f"{job_id}.2")]
    wire.ask({"op": "plans", "submitter": "s", "session": "s", "ended": ended})
    lab.run("wait", job_id, status=125)
    assert (lab.row(job_id)["user"], lab.row(job_id)["reason"]) == ("ci", "cancelled")
