"""`rschedule ssh-config` a second time, and under an old OpenSSH."""

import os
import shutil
import subprocess

import pytest

from tests.daemons import BIN


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home" / ".ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def append(cluster, path, *words, status=0):
    with open(path, "a") as file:
        streams = {"stdout": file, "stderr": subprocess.PIPE, "text": True}
        argv = [BIN / "rschedule", "ssh-config", *words]
        done = subprocess.run(argv, env=cluster.environment(), **streams)
    assert done.returncode == status, done.stderr
    return done.stderr


@pytest.mark.parametrize("name", [".ssh/config", "another"])
def test_a_second_block_is_refused_with_the_lines_to_remove(cluster, home, name):
    (config := home / name).write_text("Host other\n  HostName x\n")
    append(cluster, config, "sim", "--class", "old")
    append(cluster, config, "sim2")
    before = config.read_text()
    assert "already" in append(cluster, config, "sim", "--class", "old")
    said = append(cluster, config, "sim", "--class", "new", status=2)
    assert f"remove lines 4 to 11 of {config}" in said and config.read_text() == before
    lines = before.splitlines(keepends=True)
    config.write_text("".join(lines[:3] + lines[11:]))
    assert append(cluster, config, "sim", "--class", "new") == ""
    assert "old" not in config.read_text().replace(str(home), "")


def test_a_block_that_goes_elsewhere_comes_with_a_note(cluster, home):
    append(cluster, home / ".ssh/config", "sim")
    done = cluster.run("ssh-config", "sim", "--class", "new")
    assert "remove lines 2 to 9 of" in done.stderr and "--class new" in done.stdout


def test_a_host_name_of_the_users_own_would_win_too(cluster, home):
    (config := home / "config").write_text("Host sim\n User a\nhost b sim\n Port 2\n hostname=c\n")
    assert "remove lines 3 to 5 of" in append(cluster, config, "sim", status=2)
    config.write_text("Host sim\n User a\nHost sim2\n HostName c\n")
    assert append(cluster, config, "sim") == ""


def stand_in(home, monkeypatch, version):
    (home / "ssh").write_text(f"#!/bin/sh\necho '{version}, OpenSSL 1.0.2k' >&2\n")
    (home / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")


def test_an_old_ssh_is_refused_and_nothing_is_left(farm, home, monkeypatch):
    farm.add_host("a")
    stand_in(home, monkeypatch, "OpenSSH_7.4p1")
    for words in ("ssh-config", "sim"), ("ssh-pick", home / ".ssh/schedload/sim"):
        done = farm.run(*words, status=1)
        assert "needs OpenSSH 8.0" in done.stderr and "7.4" in done.stderr and not done.stdout
    assert os.listdir(home / ".ssh") == [] and farm.client().holds() == []


@pytest.mark.parametrize("version", ["OpenSSH_8.0p1", "OpenSSH_10.0p2", "something else"])
def test_any_other_ssh_will_do(cluster, home, monkeypatch, version):
    stand_in(home, monkeypatch, version)
    assert "Match originalhost sim" in cluster.run("ssh-config", "sim").stdout


@pytest.mark.slow(needs="ssh")
def test_the_ssh_that_asks_counts_and_not_the_one_on_the_path(farm, home, monkeypatch):
    farm.add_host("a")
    append(farm, home / "config", "sim")
    argv = [shutil.which("ssh"), "-G", "-F", home / "config", "sim"]
    stand_in(home, monkeypatch, "OpenSSH_7.4p1")
    assert "\nhostname a\n" in subprocess.run(argv, capture_output=True, text=True).stdout
