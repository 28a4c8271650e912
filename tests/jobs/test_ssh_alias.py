"""`rschedule ssh-config`, with OpenSSH's own ssh, scp and sshd, and rsync."""

import getpass
import os
import shlex
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from schedload._cli.main import rschedule
from tests.sshd import Sshd

pytestmark = pytest.mark.slow(needs="sshd ssh scp rsync")
NAMES = ["a", "b", "c", "d"]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Each has a host key of its own. `$WHO` says which one a login has reached."""
    made = {}
    for name in NAMES:
        settings = "Subsystem sftp internal-sftp\nMaxStartups 40\nLogLevel INFO\n"
        folder = tmp_path_factory.mktemp(name)
        address = f"127.0.0.{2 + len(made)}"
        made[name] = Sshd(folder, address=address, settings=settings, variables=f"WHO={name}")
    yield made
    for server in made.values():
        server.close()


class Laptop:
    def __init__(self, farm, servers, home):
        self.farm, self.home, self.config = farm, home, home / "config"
        home.mkdir()
        self.known_hosts = home / "known_hosts"
        self.known_hosts.write_text(
            "".join(f"{name} {one.host_key}" for name, one in servers.items())
        )
        # These apply only once ssh knows the real host.
        self._rest = "".join(
            f'Host {one.address}\n  Port {one.port}\n  IdentityFile "{one.folder}/user_key"\n'
            for one in servers.values()
        )
        self._rest += (
            f'Host *\n  User {getpass.getuser()}\n  UserKnownHostsFile "{self.known_hosts}"\n'
            "  IdentityAgent none\n  BatchMode yes\n  KexAlgorithms curve25519-sha256\n"
        )

    def set_up(self, *options, name="farm.invalid"):
        block = self.farm.run("ssh-config", name, *options, env={"HOME": str(self.home)}).stdout
        self.config.write_text("ServerAliveCountMax 3" + block + self._rest)  # With no line end.

    def run(self, *argv, shell="/bin/sh"):
        """As from an editor: with nothing of schedload's on its PATH or in its environment."""
        env = {"PATH": "/usr/bin:/bin", "SHELL": shell, "HOME": str(self.home)}
        return subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )

    def ssh(self, command="echo $WHO", name="farm.invalid", **options):
        return self.run("ssh", "-F", self.config, name, command, **options)

    def logins(self, count):
        with ThreadPoolExecutor(count) as pool:
            done = list(pool.map(lambda _: self.ssh(), range(count)))
        assert [one.stderr for one in done if one.returncode] == []
        return Counter(one.stdout.strip() for one in done)


@pytest.fixture
def laptop(farm, servers, tmp_path):
    for name, server in servers.items():
        farm.add_host(name, 8, address=server.address, note=f'{name}\'s "$x" 100% \\ #é!`')
    farm.add_host("licence", 999, fake=1)
    return Laptop(farm, servers, tmp_path / "my home")


def test_ssh_scp_and_rsync_reach_the_picked_host(laptop, servers, tmp_path):
    laptop.set_up("--match", "hostname == 'c'")
    assert laptop.ssh().stdout == "c\n"
    (tmp_path / "file").write_text("text")
    copiers = {"scp": ["-F", laptop.config], "rsync": ["-e", f"ssh -F '{laptop.config}'"]}
    for program in filter(shutil.which, copiers):
        words = program, *copiers[program], tmp_path / "file", f"farm.invalid:{tmp_path}/{program}"
        before = {name: server.logins() for name, server in servers.items()}
        assert laptop.run(*words).returncode == 0
        assert (tmp_path / program).read_text() == "text"
        assert [name for name, server in servers.items() if server.logins() > before[name]] == ["c"]
    assert os.listdir(laptop.home / ".ssh" / "schedload") == []


def test_twenty_logins_at_once_spread_evenly_or_stick_to_one_host(laptop):
    laptop.set_up("--hold-time", "1h")
    assert laptop.logins(20) == dict.fromkeys(NAMES, 5)
    laptop.set_up("--sticky", "1h", "--cpus", 2)
    (host,) = laptop.logins(20)
    laptop.farm.run("drain", "--host", host)
    assert host not in (moved := laptop.logins(2)) and len(moved) == 1


def test_a_wrong_host_key_is_refused_though_the_alias_and_the_address_have_the_right_one(
    laptop, servers
):
    laptop.set_up("--host", "a")
    a = servers["a"]
    right = f"farm.invalid,{a.address},[{a.address}]:{a.port} {a.host_key}"
    laptop.known_hosts.write_text(f"a {servers['b'].host_key}{right}")
    done = laptop.ssh()
    assert done.returncode == 255 and "Host key for a has changed" in done.stderr


def test_a_host_with_no_address_is_known_as_it_is_to_plain_ssh(laptop, servers):
    b = servers["b"]
    laptop.farm.add_host(b.address)
    laptop.set_up("--host", b.address)
    laptop.known_hosts.write_text(f"[{b.address}]:{b.port} {b.host_key}")
    assert laptop.ssh().stdout == "b\n"


@pytest.mark.parametrize(
    "shell",
    [
        pytest.param(name, marks=pytest.mark.slow(needs=name))
        for name in ("sh", "bash", "tcsh", "zsh")
    ],
)
def test_an_option_reaches_the_chooser_as_it_was_typed(laptop, shell):
    note, comment = 'd\'s "$x" 100% \\ #é!`', "a\n%h %41 $(touch x) ' \" -- *"
    laptop.set_up("--match", f"note == {note!r}", f"--comment={comment}", "--no-mine")
    assert laptop.ssh(shell=shutil.which(shell)).stdout == "d\n"
    assert laptop.farm.client().holds()[0]["comment"] == comment


def test_a_failed_pick_says_why_and_dials_nothing(laptop, servers):
    """This alias is a name that ssh could reach."""
    alias = servers["a"].address
    laptop.known_hosts.write_text(f"[{alias}]:{servers['a'].port} {servers['a'].host_key}")

    def failure(*options):
        laptop.set_up(*options, name=alias)
        done = laptop.ssh(name=alias)
        assert (done.returncode, done.stdout) == (255, "")
        return done.stderr

    assert "nearest miss" in failure("--cpus", 9)
    through = laptop.run("ssh", "-G", "-F", laptop.config, "-J", "gate", alias).stdout
    assert "hostname no-host-was-chosen.invalid\n" in through
    assert "has the alias's own name" in failure("--host", "a")
    laptop.farm.chooser.freeze()
    assert "did not answer in time" in failure()
    laptop.farm.chooser.kill()
    assert "rschedule: no chooser answered" in failure()


def test_a_choice_that_a_killed_ssh_left_misleads_no_other(laptop, servers):
    laptop.set_up("--host", "b")
    laptop.farm.run("ssh-pick", laptop.home / ".ssh/schedload/farm.invalid", "--host", "a")
    other = laptop.run("ssh", "-G", "-F", laptop.config, "elsewhere").stdout
    assert "hostname elsewhere\n" in other and "proxycommand" not in other
    assert laptop.ssh().stdout == "b\n"


@pytest.mark.parametrize(
    ("words", "home", "message"),
    [
        *((shlex.quote(f"a{sign}b"), "/", "must be letters") for sign in " *?!,\"'%#=\n;$/"),
        ("a --gpus 1", "/", "rschedule shell --gpus 1"),
        ("a --count 2", "/", "means nothing"),
        ("a --local", "/", "means nothing"),
        ("a --match cpus.x", "/", "bad expression"),
        ("a hosts", "/", "cannot be chained"),
        ("a", '/my "home"', "ssh would misread"),
    ],
)
def test_what_cannot_be_quoted_is_refused(words, home, message, monkeypatch, capsys):
    monkeypatch.setenv("HOME", home)
    monkeypatch.setattr("sys.argv", ["/usr/bin/rschedule"])
    assert rschedule(["ssh-config", *shlex.split(words)]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_best_prints_an_address_and_sticks_across_a_restart(farm):
    farm.start_reporter("a", "cpus=2", "address=192.0.2.1")
    farm.start_reporter("b", "cpus=2")
    assert farm.run("best", "--count", 2, "--address", "--hold-time", 0).stdout == "192.0.2.1\nb\n"
    first = farm.json("best", "--sticky", "1h", "--hold-time", "1h")
    assert (first["hostname"], first["addresses"]) == ("a", ["192.0.2.1"])
    farm.chooser.stop()
    farm.chooser.start()
    farm.await_hosts("a", "b")
    client = farm.client()
    with client.hold(host="a", hold_load=9):
        assert (client.best(), client.best(sticky="1h")) == ("b", "a")
