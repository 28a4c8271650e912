import socket

import pytest

from tests.jobs.lab import Lab


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The current directory, whose name needs quoting."""
    folder = tmp_path / "it's $here"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def remote(farm, sshd, work, monkeypatch):
    """A farm whose hosts, whatever their names, are reached through the real sshd."""
    monkeypatch.setenv("SCHEDLOAD_SSH", sshd.command)
    return farm


@pytest.fixture
def one(remote):
    """Such a farm with one host."""
    remote.add_host("a", 4)
    return remote


@pytest.fixture
def here(farm, work, monkeypatch):
    """A farm of this machine alone, for which ssh would fail."""
    monkeypatch.setenv("SCHEDLOAD_SSH", "false")
    farm.add_host(socket.gethostname(), 4)
    return farm


@pytest.fixture
def idle_lab(cluster, sshd, work, monkeypatch):
    monkeypatch.setenv("SCHEDLOAD_SSH", sshd.command)
    lab = Lab(cluster, work)
    yield lab
    lab.open_gates()


@pytest.fixture
def lab(idle_lab):
    """A real chooser, reporter and sshd; one host with a GPU; and a one-seat licence."""
    return idle_lab.start()
