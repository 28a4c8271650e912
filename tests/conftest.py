import os
import signal
import subprocess
from contextlib import closing, nullcontext, suppress

import pytest
from hypothesis import settings

from tests.awaited import awaited_clients
from tests.daemons import Cluster
from tests.secure import Secure
from tests.sshd import SSHD, Sshd

# Seeded, and with no deadline: a busy machine must not fail a property.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """Keep the user's configuration, state and choosers out of these tests."""
    for name in list(os.environ):
        if name.startswith(("SCHEDLOAD_", "SLCHOOSED_")) or name == "NOTIFY_SOCKET":
            monkeypatch.delenv(name)
    monkeypatch.setenv("SCHEDLOAD_CONFIG", str(tmp_path))
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "state"))


@pytest.fixture
def spawn():
    """Start a process in a group of its own, which ends with the test."""
    started = []

    def start(*argv, **options):
        started.append(subprocess.Popen(argv, start_new_session=True, **options))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def cluster(tmp_path):
    """Real daemons on loopback, none started yet."""
    with closing(Cluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def farm(cluster):
    """A cluster whose chooser is running."""
    cluster.start_chooser()
    return cluster


@pytest.fixture(params=["Client", "trio", "asyncio"])
def each_client(request, cluster):
    """Run a test with `cluster.client` giving a Client, and an AsyncClient under each loop."""
    with nullcontext() if request.param == "Client" else awaited_clients(cluster, request.param):
        yield request.param


@pytest.fixture
def secure(cluster):
    return Secure(cluster)


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    if SSHD is None:
        pytest.skip("needs sshd, from the package openssh-server")
    with closing(Sshd(tmp_path_factory.mktemp("sshd"))) as server:
        yield server
