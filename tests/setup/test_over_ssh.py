"""`slsetup ssh`, with a stand-in for ssh. test_own_farm.py has the real sshd, systemd and cron."""

import json
import os
import re
import signal
import sys
import zipfile
from contextlib import closing

import pytest
import yaml
from packaging.requirements import Requirement

from schedload._setup.over_ssh import bundle
from tests.daemons import BIN, BUSY_MACHINE_CPUS, eventually
from tests.setup.homes import Homes

TOP = ".local/share/schedload"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
OWN_LINE = "0 3 * * * ./backup 100\\%\n"
# A Python that says it is 3.9.
OLD_PYTHON = f"""
[ "${{2#import os, platform}}" = "$2" ] && exec {sys.executable} "$@"
printf '9\\ncpython-39\\n/usr/bin/python3\\n'
"""
# The command, after a statement that changes one of its modules.
CHANGED = """
import sys
from schedload._jobs import connection
from schedload._setup import slsetup
from schedload._setup.over_ssh import bundle, starting
{}
sys.exit(slsetup.main(["ssh", *sys.argv[1:]]))
"""
PORT_HOLDER = (
    "import socket, time; s = socket.create_server(('', 1752)); print(flush=True); time.sleep(600)"
)
NO_OTHER_PYTHON = {f"python3.{minor}": "exit 1" for minor in range(11, 30)}


@pytest.fixture
def homes(tmp_path):
    with closing(Homes(tmp_path)) as homes:
        yield homes


def line_about(said, host):
    (line,) = re.findall(rf"^slsetup: (?:\w+@)?{host}: .*", said, re.MULTILINE)
    return line


def test_a_farm_is_made_grown_and_removed(homes):
    shared, settings = homes.add("a"), homes.config / "client.yaml"
    homes.add("b", crontab="echo 'you are not allowed' >&2; exit 1")
    homes.add("alias", name="c")
    homes.add("old", python3=OLD_PYTHON, **NO_OTHER_PYTHON)
    homes.add("full", home="small", first=f"mount -t tmpfs -o size=1M none {homes.folder}/small")
    homes.add("cut-off", first='[ "$CUT" ] || CUT=1 exec unshare --net "$0" "$@"')
    homes.crontab("a").write_text(OWN_LINE)
    (shared / ".local/bin").mkdir(parents=True)
    (shared / ".local/bin/rtop").write_text("mine")
    settings.write_text(earlier := "dhost: another-farm\nvia: its-login\nenv: [EDITOR]\n")

    # The first hosts are unfit, so the chooser goes to the next.
    said = homes.set_up("gone,old", "a", "b", "full", "cut-off", "me@a", status=1)
    assert "Could not resolve" in line_about(said, "gone")
    assert "Python is 3.9; install 3.11" in line_about(said, "old")
    assert "make room" in line_about(said, "full")
    assert "cannot reach the chooser's port 1752" in line_about(said, "cut-off")
    assert "not set up, for the reasons above: gone, old, full, cut-off\n" in said
    assert said.count("it is the same machine as") == 1
    assert "a: started slchoosed, slreportd; a keeper" in said and "and cron after a reboot" in said
    assert "b: started slreportd; a keeper restarts it after a crash, but NOT after" in said
    assert "rschedule login a --owner root\n" in said and "slt_" not in said
    assert len(list((shared / TOP / "releases").iterdir())) == 1
    assert (shared / ".local/bin/rtop").read_text() == "mine"
    assert homes.crontab("a").read_text().startswith(OWN_LINE + "@reboot /bin/sh ")
    values = yaml.safe_load(settings.read_text())
    assert values["env"] == ["EDITOR"] and values["via"].endswith("a")
    assert settings.with_name("client.yaml.1.bak").read_text() == earlier
    for path in [*homes.config.iterdir(), *shared.glob(f"{TOP}/hosts/*/*.[tky]*")]:
        assert path.stat().st_mode & 0o777 == 0o600, path
    assert not [one for one in homes.processes() if "slt_" in str(one.cmdline())]

    # A new host joins the same chooser, and nothing that runs is disturbed.
    before = homes.processes()
    (homes.config / "farm.json").unlink()
    assert "name one of its hosts too" in homes.set_up("full", status=1)
    said = homes.set_up("other@alias")
    assert "installing" not in said and set(before) < set(homes.processes())
    assert len(homes.processes("bin/slchoosed")) == 1
    more_cpus = "rschedule", "--host", "c", "set_stored", f"cpus={BUSY_MACHINE_CPUS}"
    homes.run(*more_cpus, status=5)
    homes.run(*more_cpus, "--config", homes.config / "admin.yaml")
    inner = ["sh", "-c", "hostname; ~/.local/bin/rschedule hostnames"]
    assert homes.run("rschedule", "run", "--host", "c", "--", *inner) == "c\na b c\n"
    assert (homes.folder / "logins").read_text().endswith("other@alias\n")

    (reporter,) = homes.processes(f"bin/slreportd --config {shared / TOP}/hosts/b")
    reporter.kill()
    eventually(
        lambda: set(homes.processes("bin/slreportd")) - {reporter} and len(homes.processes()) == 7
    )

    job = homes.run("rschedule", "run", "--detach", "--host", "c", "--", "sleep", "600").strip()
    assert job in homes.set_up("--remove", status=1)
    said = homes.set_up("--remove", "a", "b", "alias", status=1)
    assert "c still need" in line_about(said, "a") and job in line_about(said, "alias")
    assert [row["hostname"] for row in homes.json("status")["hosts"]] == ["a", "c"]
    homes.run("rschedule", "cancel", job)
    eventually(lambda: not list(shared.glob(".local/state/schedload/spool/*/waiting/*")))

    (shared / TOP / "hosts/a/sensor.sh").touch()
    homes.set_up("--remove")
    assert not homes.processes()
    assert homes.crontab("a").read_text() == OWN_LINE and not homes.crontab("alias").exists()
    assert os.listdir(shared / ".local/bin") == ["rtop"]
    assert sorted(os.listdir(shared / TOP / "hosts/a")) == [
        "chooser.yaml",
        "data",
        "reporter.yaml",
        "sensor.sh",
    ]
    assert (shared / TOP / "hosts/a/data/chooser.db").exists()
    assert not (shared / TOP / "releases").exists()
    assert not (shared / ".config/schedload/client.yaml").exists()
    assert sorted(os.listdir(homes.config)) == ["client.yaml", "client.yaml.1.bak"]
    assert yaml.safe_load(settings.read_text()) == {"env": ["EDITOR"]}
    homes.set_up("--remove", "--purge", "a", "b", "alias")
    assert not (shared / TOP).exists()


def set_up_changed(homes, change, *words, status=1):
    return homes.run("python", "-c", CHANGED.format(change), *words, status=status)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ([], "name the machines"),
        (["--remove"], "knows of no farm"),
        (["a,-oProxyCommand=x"], "not start with '-'"),
        (["a b;c@d"], "must be HOST or USER@HOST"),
        (["n[3-1]"], "runs backwards"),
        (["a", "--port", "0"], "--port must be"),
        (["a", "--purge"], "go with --remove"),
        (["a", "--remove", "--web"], "takes none of"),
        (["a", "--ssh", "no-such-ssh"], "there is no program no-such-ssh"),
    ],
)
def test_a_mistake_is_refused_before_any_login(cluster, tmp_path, words, problem):
    env = {"XDG_CONFIG_HOME": str(tmp_path), "SCHEDLOAD_SSH": f"touch {tmp_path}/login"}
    assert problem in cluster.run("ssh", *words, program="slsetup", status=2, env=env).stderr
    assert not (tmp_path / "login").exists()


def test_a_silent_host_is_given_up(homes):
    homes.add("a", first="exec sleep 600")
    said = set_up_changed(homes, "connection.READY_SECONDS = 1", "a")
    assert "it does not answer" in line_about(said, "a") and "no chooser could be started" in said
    assert not homes.processes("sleep 600") and not os.listdir(homes.config)


@pytest.mark.slow
def test_a_farm_around_this_machine_with_a_chooser_that_takes_no_jobs(homes):
    head = homes.add("head", home="head")
    homes.add(
        "twin", home="twin", name="laptop", first=f"mount --bind {homes.folder}/names {BOOT_ID}"
    )
    homes.add("unused", home="laptop", name="laptop")
    here = {"PATH": f"{homes.folder}/hosts/unused/bin:{BIN}:/usr/bin:/bin"}
    homes.spawn("python", "-c", PORT_HOLDER).stdout.readline()
    said = homes.set_up("head", "--port", 1752, status=1)
    assert "its port 1752 is in use" in line_about(said, "head") and not (head / TOP).exists()

    said = homes.set_up("localhost", "--chooser", "head", **here)
    assert "head: started slchoosed;" in said and "rschedule login laptop --owner" in said
    assert homes.json("hostnames") == ["laptop"]
    values = yaml.safe_load((homes.config / "client.yaml").read_text())
    assert values["dhost"] == ["head:1754"] and "via" not in values
    assert "it calls itself laptop, as laptop does" in homes.set_up("twin", status=1)
    assert "chooser is on head" in homes.set_up("--chooser", "twin", status=2)
    assert "has port 1754" in homes.set_up("--port", 1800, status=2)

    # Another of the owner's machines finds the farm through a host.
    (other := homes.folder / "other").mkdir()
    homes.set_up("head", HOME=str(other))
    assert homes.run("rschedule", "hostnames", HOME=str(other)) == "laptop\n"

    homes.add("lost", home="lost")
    homes.set_up("lost")
    for process in homes.processes("hosts/lost"):
        process.kill()
    (homes.folder / "hosts/lost").rename(homes.folder / "hosts/elsewhere")
    assert "add --force" in line_about(homes.set_up("--remove", "lost", status=1), "lost")
    homes.set_up("--remove", "lost", "--force")
    assert len(homes.json("status")["hosts"]) == 1

    # The chooser's copy of the record is made again, with the same credentials.
    before = (homes.config / "client.yaml").read_text()
    (head / TOP / "hosts/head/farm.json").unlink()
    homes.set_up("head")
    assert (homes.config / "client.yaml").read_text() == before and homes.json("hostnames")

    # An edit is applied, and a bad one stops nothing.
    with open(head / TOP / "hosts/head/chooser.yaml", "a") as settings:
        settings.write("counters: {seats: 2}\n")
        settings.flush()
        homes.set_up("head")
        assert "seats" in homes.run("rschedule", "counters")
        settings.write("colour: red\n")
    assert "unknown key colour" in homes.set_up("head", status=1)
    assert "seats" in homes.run("rschedule", "counters")
    for process in homes.processes("hosts/head"):
        process.kill()
    assert "cannot be asked about jobs" in homes.set_up("--remove", status=1, **here)
    homes.set_up("--remove", "--force", "--purge", **here)
    assert not homes.processes() and not os.listdir(homes.config)
    assert not (head / TOP).exists() and not (homes.laptop / TOP).exists()


@pytest.mark.slow
@pytest.mark.skipif("OLD_PYTHON" not in os.environ, reason="OLD_PYTHON names no Python 3.6")
def test_a_host_of_another_platform_uses_its_package_index(homes):
    """Its python3 is 3.6, with a newer one beside it. Its index has our own packages."""
    newer = {f"python3.{sys.version_info.minor}": f'exec {sys.executable} "$@"'}
    old = f'exec {os.environ["OLD_PYTHON"]} "$@"'
    home = homes.add("a", python3=old, **NO_OTHER_PYTHON | newer)
    (index := home / "wheels").mkdir()
    (home / ".config/pip").mkdir(parents=True)
    (home / ".config/pip/pip.conf").write_text(
        f"[global]\nno-index = yes\nfind-links = {index.as_uri()}\n"
    )
    said = set_up_changed(homes, "bundle.ABI = 'other'", "a")
    assert "give it a package index" in line_about(said, "a") and not (home / TOP).exists()

    for package in bundle._closure(list(map(Requirement, bundle.Bundle().requirements))):
        tag = package.read_text("WHEEL").rpartition("Tag: ")[2].split()[0]
        name = f"{package.name.replace('-', '_')}-{package.version}-{tag}.whl"
        with zipfile.ZipFile(index / name, "w") as wheel:
            for path, data in bundle._installed_files([package]).items():
                wheel.writestr(path, data)
    # What is sent first does not load there, as with an older libc.
    broken = "bundle._installed_files = lambda packages, real=bundle._installed_files: "
    broken += "real(packages) | {'psutil/__init__.py': b'raise ImportError'}"
    said = set_up_changed(homes, broken, "a", status=0)
    assert said.count("installing") == 2 and "the rest from its package index" in said
    assert homes.json("hostnames") == ["a"]
    homes.set_up("--remove")
    assert not homes.processes()


@pytest.mark.slow
def test_with_one_of_twelve_stalled_the_other_eleven_finish(homes):
    for number in range(1, 13):
        homes.add(f"n{number}", first="exec sleep 600" if number == 1 else None)
    process = homes.spawn(
        "python", "-c", CHANGED.format("connection.READY_SECONDS = 300"), "n[1-12]"
    )
    started = (line.partition(":")[0] for line in process.stdout if ": started " in line)
    assert {next(started) for _ in range(11)} == {f"n{number}" for number in range(2, 13)}
    assert len(homes.json("hostnames")) == 11

    assert process.poll() is None
    assert "another `slsetup ssh` of yours is running" in homes.set_up("n2", status=1)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=20)[1]
    assert process.returncode in (130, -signal.SIGINT)
    assert len(json.loads((homes.config / "farm.json").read_text())["hosts"]) == 11


@pytest.mark.slow
def test_a_chooser_that_fails_goes_to_the_next_host_or_back_to_the_earlier_release(homes):
    (homes.add("a", home="a") / ".local").mkdir()
    (homes.folder / "a/.local/bin").touch()
    home = homes.add("b", home="b")
    homes.add("twin", home="twin", name="b")
    said = homes.set_up("a", "b", status=1)
    assert line_about(said, "a") and "b: started slchoosed" in said
    assert "it calls itself b" in homes.set_up("b", "twin", status=1)
    homes.set_up("--remove", "twin", status=1)
    newer = """
from schedload._setup.over_ssh import setting_up
setting_up.__version__, starting.STARTING_SECONDS = "99", 3
real, main = bundle._own_files, "schedload/_chooser/main.py"
bundle._own_files = lambda own: (files := real(own)) | {main: files[main] + b"main = lambda: 1"}
"""
    assert "the earlier release has been started again" in set_up_changed(homes, newer)
    eventually(lambda: homes.run("rschedule", "hostnames", status=None) == "b\n")
    homes.set_up()
    assert len(list((home / TOP / "releases").iterdir())) == 1
