"""Detached work survives a logout, or its host says why it would not."""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from schedload._jobs.wrapper import logout
from tests.daemons import eventually
from tests.setup.machines import PYTHON, Machine, why_not

ADVICE = "run `loginctl enable-linger` there"
SESSION = "/user.slice/user-1000.slice/session-4.scope"
SCOPE = "/user.slice/user-1000.slice/user@1000.service/app.slice/schedload-1.scope"
# It answers from the files beside it, and fails if one is missing.
BUSCTL = f"""#!/bin/sh
cd "${{0%/*}}" && echo "$*" >> calls
case "$*" in
  *OOMPolicy*) [ -e old ] && exit 1;;
esac
case "$*" in
  *KillUserProcesses*) [ -e stuck ] && exec sleep 60; cat rules;;
  *Name) cat name;;
  *Linger) cat linger;;
  *StartTransientUnit*) cat job && if [ ! -e stays ]; then echo 0::{SCOPE} > cgroup; fi;;
esac
"""
# Prints a child from before the call, one from after it, the session and the answer.
DETACH = """
import os, subprocess, sys
sys.path.insert(0, "/mnt/shared")
from schedload._jobs.wrapper.logout import outlive_logout

def detach():
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    return subprocess.Popen(["sleep", "600"], start_new_session=True, **quiet).pid

before = detach()
reason = outlive_logout([os.getpid(), os.getppid()])
print(before, detach(), os.environ["XDG_SESSION_ID"], reason, sep="\\n")
"""


def rules(kills="true", only="0", excluded="0"):
    return f"b {kills}\nas {only}\nas {excluded}\n"


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Call the function as ann, in a session that would be killed, but for the files given."""
    (tmp_path / "busctl").write_text(BUSCTL)
    (tmp_path / "busctl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(logout, "read_proc", lambda _: (tmp_path / "cgroup").read_bytes())

    def ask(**files):
        usual = {"cgroup": f"0::{SESSION}\n", "rules": rules(), "name": 's "ann"\n'}
        for name, text in {**usual, "linger": "b false\n", "job": 'o "/1"\n', **files}.items():
            if text is not None:
                (tmp_path / name).write_text(text)
        return logout.outlive_logout([os.getpid(), 77])

    return ask


@pytest.mark.parametrize(
    "cgroup",
    [
        "",
        "0::/system.slice/ssh.service\n",
        f"0::{SCOPE}\n",
        f"4:memory:{SESSION}\n1:name=systemd:{SCOPE}\n",
    ],
)
def test_outside_a_session_nothing_is_asked(ask, tmp_path, cgroup):
    assert ask(cgroup=cgroup) == ""
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize(
    ("files", "is_killed"),
    [
        ({}, True),
        ({"cgroup": f"4:memory:/\n1:name=systemd:{SESSION}\n0::/\n"}, True),
        ({"rules": rules("false")}, False),
        ({"rules": rules("false", only='2 "bob" "ann"')}, True),
        ({"rules": rules(only='1 "anna"')}, False),
        ({"rules": rules(only='1 "ann"', excluded='1 "ann"')}, False),
        ({"rules": rules(excluded='1 "joann"')}, True),
        ({"rules": None}, False),
        ({"name": None, "linger": None}, True),
    ],
)
def test_loginds_rules_decide(ask, files, is_killed):
    reason = ask(**files)
    assert reason.endswith(ADVICE) if is_killed else reason == ""


def test_root_is_spared_unless_others_are_excluded_instead(ask):
    root = {"cgroup": "0::" + SESSION.replace("1000", "0"), "name": 's "root"\n'}
    assert ask(**root) == ""
    assert ADVICE in ask(**root, rules=rules(excluded='1 "ann"'))


def test_a_host_that_cannot_be_asked_is_used(ask, monkeypatch):
    monkeypatch.setattr(logout, "_TIMEOUT", 0.05)
    assert ask(stuck="") == ""
    monkeypatch.setenv("PATH", "/nonexistent")
    assert ask() == ""


@pytest.mark.parametrize("files", [{}, {"old": ""}])
def test_a_lingering_users_processes_are_moved(ask, tmp_path, files):
    assert ask(linger="b true\n", **files) == ""
    assert f"PIDs au 2 {os.getpid()} 77 " in (tmp_path / "calls").read_text()
    assert SCOPE in (tmp_path / "cgroup").read_text()


@pytest.mark.parametrize("files", [{"job": None}, {"stays": ""}])
def test_a_move_that_does_not_happen_is_reported(ask, monkeypatch, files):
    fast_clock = SimpleNamespace(monotonic=iter(range(100)).__next__, sleep=lambda _: None)
    monkeypatch.setattr(logout, "time", fast_clock)
    assert "`systemd --user` did not take them" in ask(linger="b true\n", **files)


@pytest.fixture
def machine(tmp_path, spawn):
    """With an sshd whose logins go through PAM, and an account named ann."""
    if reason := why_not():
        pytest.skip(reason)
    wrapper = tmp_path / "shared/schedload/_jobs/wrapper"
    wrapper.mkdir(parents=True)
    for name in ("logout.py", "processes.py"):
        shutil.copy(Path(logout.__file__).with_name(name), wrapper)
    (tmp_path / "shared/detach.py").write_text(DETACH)
    script = "ip link set lo up && echo up && exec sleep 3600"
    network = spawn("unshare", "--net", "sh", "-c", script, stdout=subprocess.PIPE)
    assert network.stdout.readline() == b"up\n"
    with closing(Machine("node1", tmp_path, f"/proc/{network.pid}/ns/net")) as machine:
        machine.await_boot()
        machine.run(
            "chmod -R a+rX /mnt/shared && useradd --create-home --password '*' ann"
            " && mkdir -p /run/sshd /run/systemd/logind.conf.d"
            " && ssh-keygen -q -t ed25519 -N '' -f /run/key"
            " && systemctl start dbus systemd-user-sessions"
            " && systemd-run -p Type=notify /usr/sbin/sshd -D -f /dev/null -h /run/key"
            " -o UsePAM=yes -o AuthorizedKeysFile=/run/key.pub -o StrictModes=no"
        )
        yield machine


def set_logind(machine, *lines):
    # With no delay, a scope that would end with the user's manager does so at once.
    machine.run(
        f"printf '%s\\n' [Login] UserStopDelaySec=0 {' '.join(lines)}"
        " > /run/systemd/logind.conf.d/test.conf"
        " && systemctl restart systemd-logind && systemctl reset-failed"
    )


def log_in_and_out(machine, user="ann"):
    """The answer, and whether the children from before and after the call are still running."""
    ssh = "ssh -F none -i /run/key -o BatchMode=yes -o StrictHostKeyChecking=no"
    # The `exit` keeps the shell as Python's parent.
    done = machine.run(f"{ssh} {user}@127.0.0.1 '{PYTHON} -BIS /mnt/shared/detach.py; exit'")
    before, after, session, reason = done.stdout.splitlines()

    def has_settled():
        # logind abandons the scope just before it stops it, and answers only after both.
        scope = f"systemctl show --value -p SubState -p Job session-{session}.scope"
        states = machine.run(f"{scope} && loginctl list-users > /dev/null && {scope}").stdout
        return states.split() in (["abandoned"] * 2, ["dead"] * 2)

    eventually(has_settled)
    running = machine.run("pgrep --exact --runstates R,S,D sleep", None).stdout.split()
    return reason, before in running, after in running


@pytest.mark.slow(needs=f"systemd-nspawn ip unshare sshd ssh pgrep dbus-daemon {PYTHON}")
def test_under_a_real_logind(machine):
    killed = f"ends a user's processes at logout (logind's KillUserProcesses); {ADVICE}"
    set_logind(machine, "KillUserProcesses=yes")
    assert log_in_and_out(machine) == (killed, False, False)
    assert log_in_and_out(machine, "root") == ("", True, True)

    set_logind(machine, "KillUserProcesses=no", "KillOnlyUsers=ann")
    assert log_in_and_out(machine) == (killed, False, False)

    set_logind(machine, "KillUserProcesses=yes")
    machine.run("loginctl enable-linger ann")
    assert log_in_and_out(machine) == ("", False, True)

    machine.run("loginctl disable-linger ann")
    set_logind(machine, "KillUserProcesses=no")
    assert log_in_and_out(machine) == ("", True, True)
