"""Two real accounts on one machine, with credentials and without."""

import os
import socket
import subprocess

import pytest

from schedload._system.peers import uid_of_peer
from tests.accounts import OTHER, OWNER, acting_as, as_account, needs_root
from tests.daemons import BIN, BUSY_MACHINE_CPUS, eventually, hello
from tests.identity.callers import ELSEWHERE, greet, wire_of
from tests.secure import Secure

pytestmark = needs_root

AS_ROOT = {"LOGNAME": "root", "USER": "root"}


def test_an_account_is_itself_whatever_name_it_states(any_farm):
    farm, client = any_farm, any_farm.client()
    farm.run("hold", "--hold-key", "k", "--hold-time", "1h")
    (booking,) = farm.json("reserve", "--host", "a", "--from", "+1d", "--for", "1h")
    farm.spawn("run", "--cpus", BUSY_MACHINE_CPUS, "--", "true")
    (job,) = eventually(client.ps)
    for words in (
        ("cancel", job["id"]),
        ("release", "--id", booking["id"]),
        ("hold_release", "k", "--user", "root"),
        ("set_stored", "address=elsewhere", "--host", "a"),
    ):
        farm.run(*words, account=OTHER, env=AS_ROOT, status=5)
    farm.run("hold_release", "k", account=OTHER, env=AS_ROOT, status=None)
    farm.run("reserve", "--host", "a", "--for", "1h", account=OTHER, env=AS_ROOT)
    assert [row["id"] for row in client.ps()] == [job["id"]]
    assert ("root", "k") in [(row["user"], row["key"]) for row in client.holds()]
    assert sorted(row["user"] for row in client.reservations()) == [OTHER, "root"]
    assert client.get_host("a").get("address") is None
    (line,) = [line for line in farm.chooser.log.splitlines() if " reserved a" in line]
    assert f" {OTHER}@" in line


@pytest.mark.parametrize("has_credentials", [True, False])
def test_a_stated_name_escapes_no_limit(cluster, has_credentials):
    limits = {"user_limit": {"cpus": 2}, "user_limits": {"root": {"cpus": 8}}}
    Secure(cluster, settings=limits) if has_credentials else cluster.start_chooser(limits)
    cluster.start_reporter("a", "cpus=16")
    hold = ("hold", "--cpus", "2", "--hold-time", "1h")
    cluster.run(*hold, account=OTHER)
    for name in ("root", OWNER):
        assert "limit" in cluster.run(*hold, account=OTHER, env={"LOGNAME": name}, status=1).stderr
    cluster.run(*hold, account=OWNER)


def test_with_no_credentials_root_and_the_choosers_account_are_administrators(cluster):
    state = cluster.folder / f"state-{cluster.ports[0]}"
    state.mkdir()
    state.chmod(0o777)
    argv = [*as_account(OWNER), BIN / "slchoosed", "--port", cluster.ports[0], "--state-dir", state]
    cluster.start_daemon(argv, port=cluster.ports[0])
    for account, user, is_admin in (None, "ci", True), (OWNER, "ci", True), (OTHER, OTHER, False):
        welcome = greet(cluster, account, user="ci")[1]
        assert (welcome["user"], welcome["admin"], welcome["proved"]) == (user, is_admin, True)
        answer = wire_of(cluster, account).ask(hello(f"of-{account}"))
        assert answer.get("cause") == (None if is_admin else "account")
    assert "only root and the chooser's own" in cluster.run("doctor", status=1).stdout


@pytest.mark.parametrize("variable", ["USER", "LOGNAME"])
def test_with_no_credentials_an_administrator_states_a_name_by_either_variable(farm, variable):
    farm.add_host("a")
    farm.run("hold", env=AS_ROOT | {variable: "ci"})
    assert [row["user"] for row in farm.client().holds()] == ["ci"]


def test_with_insecure_everybody_is_an_administrator(cluster):
    cluster.start_chooser({"insecure": True})
    welcome = greet(cluster, OTHER, user="ci")[1]
    assert (welcome["user"], welcome["admin"]) == ("ci", True)
    assert wire_of(cluster, OTHER).ask(hello("a"))["op"] == "welcome"


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.9", "::1"])
def test_the_kernel_names_a_peer_only_while_its_socket_is_open(address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as listener:
        with acting_as(OTHER):
            caller, uid = socket.socket(family), os.geteuid()
        caller.connect(listener.getsockname())
        accepted, peer = listener.accept()
        with accepted, caller:
            assert uid_of_peer(peer, accepted.getsockname()) == uid != 0
            # A port with no connection must not be taken for the socket that listens on it.
            assert uid_of_peer(listener.getsockname(), (address, 1)) is None
            caller.close()
            assert uid_of_peer(peer, accepted.getsockname()) is None


def test_the_shared_token_alone_is_told_how_to_log_in(secure):
    cluster = secure.cluster
    cluster.start_reporter("a", "reservable=1")
    cluster.run("reserve", "--host", "a", "--for", "1h", account=OWNER)
    cluster.start_reporter("b", fake=False)
    away = {"account": OTHER, "env": ELSEWHERE | {"LOGNAME": OWNER}}
    assert cluster.run("best", "--sticky", "8h", **away).stdout == "b\n"
    assert cluster.run("hostnames", "--mine", **away).stdout == "a\n"
    for words in ["release", "--host", "a"], ["hold"], ["best", "--cpus", "1"], ["batch", "-"]:
        said = cluster.run(*words, input="true\n", cwd="/tmp", status=5, **away).stderr
        assert "rschedule login HOST" in said
    assert "rschedule login HOST" in cluster.run("run", "--", "true", status=125, **away).stderr
    assert "only look" in cluster.run("doctor", **away).stdout


def test_a_site_can_trust_stated_names_and_stop_trusting_them(cluster):
    secure = Secure(cluster, settings={"trust_stated_names": True})
    cluster.start_reporter("a", "reservable=1")
    cluster.run("reserve", "--host", "a", account=OTHER, env=ELSEWHERE | {"LOGNAME": "ci"})
    assert cluster.client().get_host("a").reserved_by == "ci"
    assert "trust_stated_names" in cluster.run("doctor").stdout
    cluster.run("login", "--print", env={"LOGNAME": "ci"}, status=5)
    cluster.run("login", "--print", account=OWNER, env={"LOGNAME": OWNER})
    wire, _ = greet(cluster, user="ci")
    config = cluster.chooser.config.read_text()
    cluster.chooser.reload(config.replace("names: true", "names: false"))
    assert wire.ask({"op": "release", "host": "a"})["code"] == "protocol"
    assert greet(secure.cluster, user="ci")[1]["proved"] is False


def test_vouching_works_where_proc_hides_other_accounts(secure):
    cluster, state = secure.cluster, secure.cluster.folder / "hidden"
    state.mkdir()
    state.chmod(0o777)
    mount = 'mount -t proc -o hidepid=2 proc /proc && exec "$@"'
    hidden = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*hidden, "true"]).returncode:
        pytest.skip("this machine does not let root mount /proc")
    argv = [*hidden, *as_account(OTHER), BIN / "slreportd", "--config", secure.folder]
    reporter = cluster.start_daemon([*argv, "--stored_filename", state / "a.json", "hostname=a"])
    cluster.await_hosts("a")
    assert "cannot see the others" in reporter.log
    hold = [*hidden, *as_account(OWNER), BIN / "rschedule", "hold"]
    subprocess.run(hold, env=cluster.environment(**AS_ROOT), check=True)
    assert [row["user"] for row in cluster.client().holds()] == [OWNER]
