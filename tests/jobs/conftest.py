import shutil
import socket

import pytest

from tests.jobs.lab import Lab
from tests.jobs.separate import Separate


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The current directory, whose name needs quoting."""
    folder = tmp_path / "it's $here"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def remote(farm, ssh, work, monkeypatch):
    """A farm whose hosts, whatever their names, are all this machine."""
    monkeypatch.setenv("SCHEDLOAD_SSH", ssh)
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
def idle_lab(cluster, ssh, work, monkeypatch):
    monkeypatch.setenv("SCHEDLOAD_SSH", ssh)
    lab = Lab(cluster, work)
    yield lab
    lab.open_gates()


@pytest.fixture
def lab(idle_lab):
    """A real chooser and reporter; one host with a GPU; and a one-seat licence."""
    return idle_lab.start()


@pytest.fixture
def apart(idle_lab, tmp_path, monkeypatch):
    """With `lab`: its hosts share no state directory, with each other or with this machine."""
    for program in "rsync", "git":
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    hosts = Separate(tmp_path)
    monkeypatch.setenv("SCHEDLOAD_SSH", hosts.ssh)
    return hosts
