import gc
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import closing, nullcontext, suppress

import pytest
from hypothesis import settings

from tests import ssh_stand_in
from tests.awaited import awaited_clients
from tests.daemons import Cluster
from tests.fork_server import ForkServer
from tests.secure import Secure
from tests.spools import end_spools
from tests.sshd import SYSTEM_PATH, Sshd, runtime_directory

# These are for the systemd, make or pytest that runs the tests, not for one that a test starts.
_NOT_INHERITED = ("NOTIFY_SOCKET", "MAKEFLAGS", "MAKELEVEL", "PYTEST_ADDOPTS")

# Seeded, and with no deadline: a busy machine must not fail a property.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    meaning = "fail a test that needs a missing program, instead of skipping it"
    parser.addoption("--require-programs", action="store_true", help=meaning)
    meaning = "start every program afresh and log in through sshd, as the slow tier does"
    parser.addoption("--no-shortcuts", action="store_true", help=meaning)


def pytest_configure():
    # `nohup` and a shell's `&` ignore these, and the programs under test would inherit that.
    # A handler is not inherited.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            is_ctrl_c = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_ctrl_c else lambda *_: None)


def pytest_generate_tests(metafunc):
    if hasattr(metafunc.function, "hypothesis"):
        # Hypothesis seeds each case differently, so the two try different examples.
        shares = [pytest.param(0.2, id="few"), pytest.param(1, id="many", marks=pytest.mark.slow)]
        metafunc.parametrize("share_of_examples", shares, indirect=True)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk every imported module.


def pytest_itemcollected(item):
    if "sshd" in item.fixturenames:
        item.add_marker(pytest.mark.slow(needs="sshd ssh"))


def pytest_runtest_setup(item):
    for mark in item.iter_markers("slow"):
        for program in mark.kwargs.get("needs", "").split():
            check_program(item.config, program)


def check_program(config, program):
    if not shutil.which(program, path=SYSTEM_PATH):
        give_up = pytest.fail if config.getoption("require_programs") else pytest.skip
        give_up(f"needs the program {program}; .ci/run lists the packages")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """Keep the user's configuration, state and choosers out of these tests."""
    for name in list(os.environ):
        if name.startswith(("SCHEDLOAD_", "SLCHOOSED_")) or name in _NOT_INHERITED:
            monkeypatch.delenv(name)
    monkeypatch.setenv("SCHEDLOAD_CONFIG", str(tmp_path))
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user-state"))
    yield
    end_spools(tmp_path)


@pytest.fixture(autouse=True)
def own_ssh_sockets():
    """No test uses a shared ssh connection of the user's, or of another test."""
    with runtime_directory() as path:
        yield path


@pytest.fixture(autouse=True)
def share_of_examples(request, monkeypatch):
    """Run a property test with this share of its `max_examples`."""
    if share := getattr(request, "param", None):
        # Hypothesis has no public way to change the settings of a test.
        name = "_hypothesis_internal_use_settings"
        own = getattr(request.function, name)
        fewer = settings(own, max_examples=round(share * own.max_examples))
        monkeypatch.setattr(request.function, name, fewer)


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
def takes_shortcuts(request):
    is_slow = request.node.get_closest_marker("slow")
    return not is_slow and not request.config.getoption("no_shortcuts")


@pytest.fixture(scope="session")
def fork_server():
    with closing(ForkServer()) as server:
        yield server


@pytest.fixture
def launcher(fork_server, takes_shortcuts):
    return fork_server if takes_shortcuts else subprocess


@pytest.fixture
def ssh(request, takes_shortcuts, tmp_path_factory):
    """An ssh command for which every host is this machine, except `down-*`."""
    if not takes_shortcuts:
        check_program(request.config, "sshd")
        return request.getfixturevalue("sshd").command
    home = tmp_path_factory.mktemp("home")
    return shlex.join([sys.executable, "-IS", ssh_stand_in.__file__, str(home)])


@pytest.fixture
def cluster(tmp_path, launcher):
    """Real daemons on loopback, none started yet."""
    with closing(Cluster(tmp_path, launcher)) as cluster:
        yield cluster


@pytest.fixture
def farm(cluster):
    """A cluster whose chooser is running."""
    cluster.start_chooser()
    return cluster


@pytest.fixture(params=["Client", "asyncio", pytest.param("trio", marks=pytest.mark.slow)])
def each_client(request, cluster):
    """Run a test with `cluster.client` giving a Client, and an AsyncClient under each loop."""
    with nullcontext() if request.param == "Client" else awaited_clients(cluster, request.param):
        yield request.param


@pytest.fixture
def secure(cluster):
    return Secure(cluster)


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """OpenSSH's own server. A test that uses it is in the slow tier."""
    with closing(Sshd(tmp_path_factory.mktemp("sshd"))) as server:
        yield server
