"""What may go on after a job: a daemon that `shell` left, and a shared ssh connection."""

import shlex
import subprocess
from pathlib import Path

import pytest

import schedload
from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import SEAT, gated, let_end, started
from tests.jobs.scripts import gate, in_another_session
from tests.jobs.watching import have_ended


@pytest.mark.parametrize("ending", ["by itself", "cancel"])
def test_a_daemon_that_a_shell_leaves_keeps_its_gpu_and_is_listed(lab, ending):
    typed = in_another_session("daemon", gate("daemon", "exec >/dev/null 2>&1; ")) + "exit 3\n"
    lab.run("shell", "--gpus", 1, input=typed, status=3, timeout=PATIENCE)
    job_id, pid, _ = started("daemon")
    with pytest.raises(schedload.NoHostError):
        lab.client.hold(gpus=1, wait=0.5)
    assert [(row["id"], row["state"]) for row in lab.client.ps()] == [(job_id, "running")]
    assert not have_ended([pid])
    if ending == "cancel":
        lab.run("cancel", job_id)
        assert have_ended([pid])
    else:
        let_end("daemon")
    with lab.client.hold(gpus=1, wait=PATIENCE):
        assert have_ended([pid])
    assert lab.row(job_id)["reason"] == ("cancelled" if ending == "cancel" else "exited")


def test_a_daemon_that_a_shell_with_no_unit_leaves_is_no_job(lab):
    typed = in_another_session("daemon", gate("daemon", "exec >/dev/null 2>&1; "))
    lab.run("shell", input=typed + "exit\n", timeout=PATIENCE)
    eventually(lambda: not lab.client.ps() and not lab.client.holds())
    assert not have_ended([started("daemon")[1]])


@pytest.fixture(params=["", "ProxyJump gate"], ids=["direct", "jump"])
def sharing_ssh(request, sshd, tmp_path, tmp_path_factory):
    """An ssh to the tests' server, which leaves a shared connection behind."""
    socket, config = tmp_path_factory.mktemp("s") / "shared", tmp_path / "sharing"
    sharing = f"ControlMaster auto\nControlPath {socket}\nControlPersist 60"
    config.write_text(f"Host server\n{sharing}\n{request.param}\n{sshd.config.read_text()}")
    yield ["ssh", "-F", str(config), "server"]
    subprocess.run(["ssh", "-F", config, "-O", "exit", "server"], capture_output=True)


@pytest.mark.parametrize("ending", ["cancel", "by itself"])
def test_a_shared_connection_outlives_the_job_that_opened_it(lab, work, sharing_ssh, ending):
    opener = lab.detach(*SEAT, "--", *gated("opener", f"{shlex.join(sharing_ssh)} true; "))
    started("opener")
    # This ssh can only use the shared connection.
    ssh = [sharing_ssh[0], "-oPubkeyAuthentication=no", *sharing_ssh[1:]]
    there = f"cd {shlex.quote(str(work))}; SCHEDLOAD_JOB_ID=none; {gate('user')}; touch went-on"
    user = lab.detach("--", *ssh, there)
    started("user")
    lab.run("cancel", opener) if ending == "cancel" else let_end("opener")
    lab.run("wait", opener, status=143 if ending == "cancel" else 0)
    eventually(lab.seat_is_free)
    let_end("user")
    assert (lab.client.wait(user), Path("went-on").exists()) == (0, True)
