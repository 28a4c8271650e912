"""Logins that later commands reuse, by OpenSSH's own sharing."""

import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from subprocess import PIPE

import pytest

from schedload._system.ssh.options import ssh_argv
from schedload._system.ssh.sockets import private_directory, socket_name
from tests.daemons import BIN, PATIENCE, eventually
from tests.jobs.lab import gated, let_end, started
from tests.sshd import Sshd, close_shared_connections, shared_connections

needs_ssh = pytest.mark.slow(needs="sshd ssh")


@pytest.fixture
def server(tmp_path_factory):
    settings = "LogLevel INFO\nMaxSessions 2\n"
    with closing(Sshd(tmp_path_factory.mktemp("sshd"), settings=settings)) as server:
        yield server


@pytest.fixture
def shared(farm, server, work, monkeypatch):
    monkeypatch.setenv("SCHEDLOAD_SSH", server.command)
    farm.add_host("a", 8)
    return farm


def our_socket(*ssh, share=True):
    words = ssh_argv(["ssh", *map(str, ssh)], "a", share=share)
    paths = [word.partition("=")[2] for word in words if word.startswith("-oControlPath=")]
    return paths[0] if paths else None


@needs_ssh
def test_commands_share_one_login_which_keeps_none_of_their_pipes(shared, server, own_ssh_sockets):
    ours, theirs = os.pipe()
    with open(ours, "rb") as extra:
        first = shared.spawn("run", "--", "echo", "1", stdin=PIPE, pass_fds=[theirs])
        os.close(theirs)
        assert first.communicate(timeout=PATIENCE) == ("1\n", "") and extra.read() == b""
    assert len(shared_connections(own_ssh_sockets)) == 1
    assert shared.run("run", "--", "echo", "2").stdout == "2\n"
    assert server.logins() == 1


@needs_ssh
def test_first_commands_at_once_and_more_than_max_sessions(shared, own_ssh_sockets):
    for wave in "ab":
        runs = [shared.spawn("run", "--", *gated(f"{wave}{number}")) for number in range(4)]
        for number in range(4):
            started(f"{wave}{number}")
        for number, run in enumerate(runs):
            let_end(f"{wave}{number}")
            assert (*run.communicate(timeout=PATIENCE), run.returncode) == ("", "", 0)
        assert len(shared_connections(own_ssh_sockets)) == 1


@needs_ssh
def test_killing_the_first_commands_group_cuts_no_other_job(shared, server, spawn):
    argv = [BIN / "rschedule", "run", "--", *gated("first")]
    first = spawn(*argv, env=shared.environment(), stdin=subprocess.DEVNULL)
    started("first")
    second = shared.spawn("run", "--", *gated("second"))
    started("second")
    os.killpg(first.pid, signal.SIGKILL)
    eventually(lambda: len(shared.client().ps()) == 1)
    let_end("second")
    assert (second.wait(PATIENCE), server.logins()) == (0, 1)


@needs_ssh
def test_a_stale_socket_is_replaced(shared, server):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(our_socket("-F", server.config))
    assert [shared.run("run", "--", "true").stderr for _ in range(2)] == ["", ""]
    assert server.logins() == 1


@needs_ssh
def test_a_connection_that_ends_just_as_it_is_used_costs_nothing(shared, server):
    with socket.socket(socket.AF_UNIX) as ending:
        ending.bind(path := our_socket("-F", server.config))
        ending.listen()
        ending.settimeout(PATIENCE)
        run = shared.spawn("run", "--", "echo", "hi")
        with ending.accept()[0]:
            os.unlink(path)
    assert run.communicate(timeout=PATIENCE) == ("hi\n", "")


@needs_ssh
def test_a_client_outlasts_the_removal_of_the_sockets_directory(shared, own_ssh_sockets):
    assert shared.client().run(["true"]).returncode == 0
    close_shared_connections(own_ssh_sockets)
    shutil.rmtree(own_ssh_sockets)
    assert shared.client().run(["true"]).returncode == 0


@needs_ssh
@pytest.mark.parametrize(
    ("settings", "flags", "is_shared"),
    [
        ("", [], True),
        ("Host b\nControlMaster no", [], True),
        ("ControlMaster auto", [], True),
        ("ControlMaster no", [], False),
        ("ControlMaster ask", [], False),
        ("ControlPath none", [], False),
        ("ControlPath /own", [], False),
        ("ControlPersist no", [], False),
        ("Match final host a\nControlMaster no", [], False),
        ("Include {included}", [], False),
        ("ProxyJump gate", [], False),
        ("ProxyCommand nc %h %p", [], False),
        ("NoSuchSetting 1", [], False),
        ("", ["-S", "none"], False),
        ("", ["-oControlMaster=no"], False),
        ("", ["-o", "ControlPath none"], False),
    ],
)
def test_the_users_settings_decide(tmp_path, settings, flags, is_shared):
    config, included = tmp_path / "it's [a] config", tmp_path / "included"
    included.write_text("ControlMaster no")
    included.chmod(0o600)
    config.write_text(settings.format(included=included))
    config.chmod(0o664)
    assert bool(our_socket("-F", config, *flags)) == is_shared
    assert os.listdir(private_directory()) == []


@needs_ssh
def test_the_idle_time_is_30_s_or_the_users():
    assert "-oControlPersist=30" in ssh_argv(["ssh", "-Fnone"], "a", share=True)
    words = ssh_argv(["ssh", "-Fnone", "-oControlPersist=5m"], "a", share=True)
    assert "-oControlPersist=300" in words


@needs_ssh
def test_neither_a_tool_nor_a_job_opens_a_shared_connection(monkeypatch):
    assert our_socket("-Fnone", share=False) is None and our_socket("-Fnone")
    monkeypatch.setenv("SCHEDLOAD_JOB_ID", "k3x9q2ma")
    assert our_socket("-Fnone") is None


@needs_ssh
def test_only_like_logins_share_a_socket():
    flags = [[], ["-lother"], ["-p2222"], ["-A"], ["-i/dev/null"], ["-i/dev/null", "-i/dev/zero"]]
    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(lambda more: our_socket("-Fnone", *more), flags * 2))
    assert paths[:6] == paths[6:] and len(set(paths) - {None}) == 6


@pytest.mark.parametrize("name", ["SSH_AUTH_SOCK", "JENKINS_NODE_COOKIE", "RUNNER_TRACKING_ID"])
def test_another_agent_or_build_has_another_socket(monkeypatch, name):
    before = socket_name({})
    monkeypatch.setenv(name, "another")
    assert socket_name({}) != before


def test_the_display_counts_only_if_it_is_forwarded(monkeypatch):
    plain, forwarded = socket_name({}), socket_name({"forwardx11": "yes"})
    monkeypatch.setenv("DISPLAY", "another")
    assert socket_name({}) == plain and socket_name({"forwardx11": "yes"}) != forwarded


def test_a_directory_that_others_could_use_is_unfit(own_ssh_sockets):
    path = Path(private_directory())
    path.chmod(0o750)
    assert private_directory() is None
    path.chmod(0o700)
    own_ssh_sockets.chmod(0o777)
    assert private_directory() is None
    own_ssh_sockets.chmod(0o1777)
    assert private_directory() == str(path)
    path.symlink_to(path.rename(own_ssh_sockets / "elsewhere"))
    assert private_directory() is None


@pytest.mark.parametrize("name", ["x" * 50, "100%", "a b"])
def test_a_path_that_ssh_cannot_take_is_unfit(own_ssh_sockets, monkeypatch, name):
    (own_ssh_sockets / name).mkdir(0o700)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(own_ssh_sockets / name))
    assert private_directory() is None
