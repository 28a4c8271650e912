"""Jobs through a stock sshd, with the client settings that people really have."""

import getpass
import os
import subprocess
from pathlib import Path

import pytest

import schedload
from schedload._core.features.track_records.records import ANY_APP
from tests.daemons import PATIENCE, eventually, free_port
from tests.jobs.lab import gated, let_end, started
from tests.jobs.watching import records, script

pytestmark = pytest.mark.slow(needs="sshd ssh")
SHARING = "ControlMaster auto\nControlPath {sockets}/%n"


@pytest.fixture
def configure(remote, sshd, tmp_path, tmp_path_factory, monkeypatch):
    """Put settings before the tests' own. The first value of each wins."""
    sockets = tmp_path_factory.mktemp("s")  # A socket's path must be short.

    def write(text):
        path = tmp_path / "ssh_config"
        path.write_text(text.format(sockets=sockets, config=path) + "\n" + sshd.config.read_text())
        monkeypatch.setenv("SCHEDLOAD_SSH", f"ssh -F '{path}'")
        return path

    write.sockets = sockets
    return write


def start(farm, name, *words):
    run = farm.spawn("run", *words, "--", *gated(name), stdin=subprocess.DEVNULL)
    started(name)
    return run


@pytest.mark.parametrize(
    "route", ["", "ProxyJump gate", "ProxyCommand ssh -F '{config}' -W %h:%p gate"]
)
def test_jobs_that_share_a_connection_outlive_the_first(remote, configure, route):
    configure(f"{SHARING}\nHost a b\n{route}")
    remote.add_host("a", 4)
    remote.add_host("b", 4)
    first = start(remote, "first", "--host", "a")
    others = [start(remote, host, "--host", host) for host in "ab"]
    assert {"a", "b", *["gate"] * bool(route)} == set(os.listdir(configure.sockets))
    let_end("first")
    assert first.communicate(timeout=PATIENCE) == ("", "")
    let_end("all")
    assert [run.communicate(timeout=PATIENCE) for run in others] == [("", "")] * 2
    assert [run.returncode for run in (first, *others)] == [0, 0, 0]
    eventually(lambda: not os.listdir(configure.sockets))


def test_more_jobs_than_max_sessions_on_a_shared_connection(remote, configure):
    configure(SHARING)
    remote.add_host("a", 16)
    runs = [start(remote, "0")]
    runs += [remote.spawn("run", "--", *gated(str(number))) for number in range(1, 12)]
    for number in range(12):
        started(str(number))
    let_end("all")
    assert [(run.wait(PATIENCE), run.stderr.read()) for run in runs] == [(0, "")] * 12


@pytest.mark.parametrize(
    "settings",
    [
        "RequestTTY force",
        "RequestTTY yes\nRemoteCommand tmux attach",
        "SessionType none\nForkAfterAuthentication yes\nStdinNull yes",
        "PermitLocalCommand yes\nLocalCommand cat\nLogLevel DEBUG3",
        "ExitOnForwardFailure yes\nLocalForward {port} localhost:1",
        "RequestTTY force\nRemoteCommand tmux attach\nHost a\nProxyJump outer,gate",
    ],
)
def test_settings_for_interactive_logins_do_no_harm(remote, configure, sshd, settings):
    configure(settings.replace("{port}", f"127.0.0.1:{sshd.port}"))
    remote.add_host("a", 4)
    data = b"a\r\n~.\n\3\4\xff"
    done = remote.run("run", "--", "cat", input=data, text=False)
    assert (done.stdout, done.stderr) == (data, b"")


def test_a_jump_on_the_command_line(remote, configure):
    path = configure(SHARING)
    remote.add_host("a", 4)
    assert (
        remote.run("run", "--ssh", f"ssh -F '{path}' -J gate", "--", "echo", "hi").stdout == "hi\n"
    )


@pytest.mark.parametrize("flags", ["-q", "-xnq", "-N -f", "-qoBatchMode=yes", "-ql {user}", "-tt"])
def test_flags_for_other_uses_do_no_harm(remote, sshd, flags):
    remote.add_host("a", 4)
    ssh = f"{sshd.command} {flags.format(user=getpass.getuser())}"
    assert remote.run("run", "--ssh", ssh, "--", "cat", input="hi").stdout == "hi"
    refused = remote.run("run", "--ssh", f"{ssh} -oPubkeyAuthentication=no", "--", "x", status=125)
    assert "Permission denied" in refused.stderr


def test_a_wrapper_named_ssh_gets_the_host_and_the_command_alone(remote, sshd, work):
    remote.add_host("a", 4)
    ssh = script(work / "ssh", f'echo "$# $1" >> calls; exec {sshd.command} "$@"')
    remote.run("run", "--ssh", f'"{ssh}"', "--", "true")
    assert Path("calls").read_text() == "2 a\n"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("PubkeyAuthentication no", "Permission denied"),
        ("UserKnownHostsFile /dev/null\nLogLevel QUIET", "Host key verification failed"),
        ("NoSuchSetting 1", "Bad configuration option"),
        ("Host a b\nProxyJump down-gate", "Connection refused"),
    ],
)
def test_the_users_own_failure_is_shown_and_held_against_no_host(
    remote, configure, settings, reason
):
    configure(settings)
    remote.add_host("a", 4)
    remote.add_host("b", 4)
    assert reason in remote.run("run", "--", "true", status=125).stderr
    Path("jobs").write_text("true\n" * 50)
    stderr = remote.run("batch", "jobs", status=1).stderr
    assert reason in stderr and "50 unfinished" in stderr and len(stderr.splitlines()) < 6
    with remote.client().hold() as hold, pytest.raises(schedload.RefusedError, match=reason):
        hold.run(["true"])
    assert records(remote) == {}


def test_a_refused_key_stops_a_batch_of_unlike_jobs_too(remote, configure):
    configure("PubkeyAuthentication no")
    remote.add_host("a", 4)
    Path("jobs").write_text("true\n--cpus 2 -- true\n" * 100)
    assert "no job could start on a" in remote.run("batch", "jobs", status=1).stderr


def test_a_host_that_its_jump_host_cannot_reach_is_blamed(remote, configure):
    configure(f"Host a\nPort {free_port()}\nProxyJump gate")
    remote.add_host("a", 4)
    assert "Connection refused" in remote.run("run", "--", "true", status=125).stderr
    assert records(remote)["a", ANY_APP]["failed"] == 1


def test_the_manuals_make_loses_no_recipe_to_max_startups_and_keeps_its_variables(remote, work):
    manual = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    recipe = manual.partition("```make\n")[2].partition("\n\n")[0]
    remote.add_host("a", 64)
    (work / "Makefile").write_text(
        f"{recipe}\nOPT = -O0\nall: {' '.join(f'{number}.part' for number in range(32))}\n"
        "\t$(MAKE) inner\ninner:\n\techo $(OPT) > $@\n%.part:\n\ttouch $@\n"
    )
    make = ["make", "-sj32", "OPT=-O3 -g"]
    done = subprocess.run(make, env=remote.environment(), capture_output=True, timeout=240)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (len(list(work.glob("*.part"))), Path("inner").read_text()) == (32, "-O3 -g\n")


def test_a_hundred_runs_at_once_lose_no_job(remote):
    remote.add_host("a", 128)
    # A hold on every CPU keeps them waiting, so that they all log in at the same moment.
    client = remote.client()
    with client.hold(cpus=128):
        runs = [remote.spawn("run", "--", "echo", number) for number in range(100)]
        eventually(lambda: len(client.ps()) == 100, 4 * PATIENCE)
    ends = [(*run.communicate(timeout=4 * PATIENCE), run.returncode) for run in runs]
    assert ends == [(f"{number}\n", "", 0) for number in range(100)]
    assert records(remote) == {}
