"""`--via`: detached work in the spool of another machine."""

import os
import random
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.daemons import PATIENCE, eventually
from tests.jobs.lab import gated, let_end, started
from tests.jobs.watching import script
from tests.spools import kill, own_spool, process_of
from tests.sshd import Sshd


def far_spool(state):
    (spool,) = state.glob("schedload/spool/*")
    return spool


@pytest.fixture
def far(lab, tmp_path, monkeypatch):
    """The state directory of the machine `gate`. It cannot log in while `locked` exists."""
    state, ssh = tmp_path / "gate-state", os.environ["SCHEDLOAD_SSH"]
    text = f"""
    [ -n "$ON_GATE" -a -e {tmp_path}/locked ] && {{ echo Permission denied >&2; exit 255; }}
    [ $1 = gate ] && exec {ssh} $1 "echo Welcome; export ON_GATE=1 XDG_STATE_HOME={state}; $2"
    exec {ssh} "$@"
    """
    monkeypatch.setenv("SCHEDLOAD_SSH", str(script(tmp_path / "via-ssh", text)))
    return state


def test_every_command_works_from_either_machine(lab, far):
    there = {"XDG_STATE_HOME": str(far)}
    Path("client.yaml").write_text("via: gate")
    hook = "--on-end", "echo $SCHEDLOAD_STATUS $SEED >> hook"
    job = gated("j", "echo $SEED; ")
    first = lab.detach("--via", "gate", *hook, "--", *job, env={"SEED": "7"})
    second = lab.detach("--config", "client.yaml", "--after-any", first, "--", "true")
    assert not own_spool().exists() and lab.json("spool", env=there)["ids"] == [first, second]
    started("j")
    lab.run("promote", second)
    assert lab.json("show", first)["job"]["spool"] == "gate"
    assert lab.run("logs", first).stdout == "7\n"
    lab.run("cancel", first)
    lab.run("wait", second)
    let_end("j")
    eventually(Path("hook").exists)
    for env in {}, there:
        lab.run("wait", lab.run("rerun", first, env=env).stdout.strip())
    eventually(lambda: Path("hook").read_text() == "143 7\n0 7\n0 7\n")
    assert not own_spool().exists()


def test_a_machine_that_cannot_log_in_by_itself_is_refused_with_what_to_do(lab, far, tmp_path):
    (tmp_path / "locked").touch()
    done = lab.run("run", "--detach", "--via", "gate", "--", "true", status=125)
    assert "on gate: it cannot log in" in done.stderr and "ssh-copy-id a" in done.stderr
    assert not done.stdout and not far.exists()
    done = lab.run("run", "--detach", "--via", "down-gate", "--", "true", status=125)
    assert "cannot use the spool on down-gate" in done.stderr and "refused" in done.stderr


@pytest.mark.slow(needs="sshd ssh ssh-agent")
def test_a_forwarded_agent_does_not_pass_for_a_key_of_that_machines_own(lab, tmp_path, spawn):
    (tmp_path / "sshd").mkdir()
    state = f"XDG_STATE_HOME={tmp_path}/gate-state"
    with closing(Sshd(tmp_path / "sshd", variables=state)) as sshd:
        agent = {"SSH_AUTH_SOCK": f"{os.environ['XDG_RUNTIME_DIR']}/agent"}
        spawn("ssh-agent", "-D", "-a", agent["SSH_AUTH_SOCK"], stdout=subprocess.DEVNULL)
        eventually(Path(agent["SSH_AUTH_SOCK"]).exists)
        subprocess.run(
            ["ssh-add", "-q", sshd.folder / "user_key"], env=os.environ | agent, check=True
        )
        (sshd.folder / "user_key").unlink()
        sshd.config.write_text(
            sshd.config.read_text().replace("IdentityAgent none", "ForwardAgent yes")
        )
        lab.run("run", "--ssh", sshd.command, "--", *sshd.command.split(), "a", "true", env=agent)
        words = "--ssh", sshd.command, "--detach", "--via", "gate", "--", "true"
        assert "without your ssh agent" in lab.run("run", *words, env=agent, status=125).stderr


def sweep_with_kills(lab, far, kills, seed):
    """Each job notes that it ran. So does the hook."""
    sweep = "".join(
        f"--name n{n} --after before -- sleep {kills / 50}; echo {n} >> ran\n" for n in range(200)
    )
    names = ",".join(f"n{n}" for n in range(200))
    Path("jobs").write_text(
        f"--name before -- echo before >> ran\n{sweep}--after {names} -- echo after >> ran\n"
    )
    words = (
        "--detach",
        "--via",
        "gate",
        "--max-jobs",
        4,
        "--on-end",
        "echo $SCHEDLOAD_STATUS >> hook",
    )
    sender = lab.spawn("batch", "jobs", *words, start_new_session=True)
    name = sender.stdout.readline().strip()
    assert name, sender.stderr.read()
    os.killpg(sender.pid, signal.SIGKILL)
    there, chance = {"XDG_STATE_HOME": str(far), "ON_GATE": "1"}, random.Random(seed)
    victims = ["spool", "chooser", "reporter"] * kills
    chance.shuffle(victims)
    for victim in victims:
        time.sleep(chance.uniform(0, 0.8))
        if victim != "spool":
            getattr(lab, victim).restart()
        elif process := process_of(far_spool(far)):
            kill(process)
            lab.run("spool", env=there)
    assert lab.client.wait(name, timeout=4 * PATIENCE) == 0
    first, *middle, last = Path("ran").read_text().split()
    assert (first, sorted(map(int, middle)), last) == ("before", list(range(200)), "after")
    eventually(lambda: not process_of(far_spool(far)))
    assert Path("hook").read_text() == "0\n"


def test_a_sweep_finishes_though_its_sender_is_killed(lab, far):
    sweep_with_kills(lab, far, 0, 0)


@pytest.mark.slow(needs="sshd ssh")
def test_each_job_runs_once_though_the_spool_and_both_daemons_keep_being_killed(lab, far):
    sweep_with_kills(lab, far, 20, seed=1)
