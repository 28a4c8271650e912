"""Tickets, the names that they can never be, and the reporters that may give them."""

import os
import pwd
import shutil
import socket
import time
from contextlib import closing
from pathlib import Path

import pytest

import schedload
from tests.accounts import OTHER, OWNER, acting_as, needs_root
from tests.daemons import BIN, Cluster, eventually, hello
from tests.identity.callers import challenged, greet, machine, ticket_from
from tests.secure import Secure


def test_a_ticket_is_good_for_one_connection_to_one_farm(secure, tmp_path, launcher):
    cluster = secure.cluster
    cluster.start_reporter("a")
    (tmp_path / "second").mkdir()
    with closing(Cluster(tmp_path / "second", launcher)) as second:
        Secure(second)
        second.start_reporter("a")
        _, foreign, foreign_certificate = challenged(second)
        _, old, _ = challenged(cluster)

        def answer(change=None, **instead):
            wire, given, certificate = challenged(cluster)
            asked = {"name": given["sockets"][0][0], "challenge": given["challenge"]}
            ticket = ticket_from(account=None, **asked | {"certificate": certificate} | instead)
            return wire.ask(ticket | {"socket": asked["name"]} | (change or {}))

        assert answer()["vouched"]
        for refused in (
            answer({"user": "ci"}),
            answer({"user": ["ci"]}),
            answer({"signature": bytes(64)}),
            answer({"signature": "text"}),
            answer({"socket": "another"}),
            answer(challenge=old["challenge"]),
            answer(name=foreign["sockets"][0][0]),
            # As when the other farm's chooser passes our challenge on to its own clients.
            answer(certificate=foreign_certificate),
        ):
            assert (refused["code"], refused["cause"]) == ("auth", "ticket_refused")
            assert "rschedule login HOST" in refused["message"]


@needs_root
def test_a_vouched_name_is_no_administrator_and_has_never_had_a_token(secure):
    cluster = secure.cluster
    cluster.start_reporter("a", "reservable=1")
    assert [greet(cluster, "root")[1][key] for key in ("user", "admin")] == ["root", False]
    secure.slcreds("add", OTHER, "--role", "admin")
    assert "personal token" in cluster.run("hosts", account=OTHER, status=5).stderr

    cluster.run("hold", "--hold-key", "k", "--hold-time", "1h", account=OWNER)
    (booking,) = cluster.json("reserve", "--host", "a", "--for", "1h", account=OWNER)
    cluster.spawn("run", "--mine", "--", "true", account=OWNER, cwd="/")
    earlier, _ = greet(cluster, OWNER)
    secure.slcreds("add", OWNER)
    assert earlier.ask({"op": "ping"})["op"] == "ok"  # Adding a token stops no work.
    said = secure.slcreds("revoke", OWNER)
    assert earlier.receive() is None
    assert f"rschedule hold_release k --user {OWNER}" in said
    assert f"rschedule release --id {booking['id']}" in said
    assert "was revoked" in cluster.run("hosts", account=OWNER, status=5).stderr
    assert greet(cluster, user=OWNER)[1]["cause"] == "token_personal"
    cluster.run("hold_release", "k", env={"SCHEDLOAD_TOKEN": secure.slcreds("add", OWNER)})


def test_vouching_ends_with_the_shared_token_and_with_the_reporters(secure):
    cluster = secure.cluster
    reporter = cluster.start_reporter("a")
    cluster.run("hold")
    reporter.freeze()  # So that it still has its socket.
    secure.slcreds("revoke", "reporters")
    assert "does not prove" in cluster.run("hold", status=5).stderr
    cluster.reporter_settings["token"] = secure.slcreds("add", "new", "--role", "reporter")
    cluster.start_reporter("b")
    cluster.run("hold")
    secure.slcreds("revoke", "users")
    assert "revoked" in cluster.run("hold", status=5).stderr
    assert "needs a token" in cluster.run("hold", env={"SCHEDLOAD_TOKEN": ""}, status=5).stderr


def test_a_restart_of_the_reporter_or_the_chooser_stops_nobody(secure):
    cluster = secure.cluster
    reporter = cluster.start_reporter("a")
    host = secure.wire()
    host.ask(hello("b") | {"token": secure.tokens["reporter"]})
    reporter.kill()
    assert cluster.run("best", "--host", "b").stdout == "b\n"
    holding = cluster.spawn("hold", "--host", "b", "--hold-key", "k", "--hold-time", "1h")
    time.sleep(1)
    assert holding.poll() is None
    reporter.start()
    assert holding.wait(30) == 0

    # The store has the reporter's key, so its tickets are good before it has reconnected.
    sockets = challenged(cluster)[1]["sockets"]
    reporter.freeze()
    cluster.chooser.restart()
    assert challenged(cluster)[1]["sockets"] == sockets
    reporter.thaw()
    cluster.run("hold_release", "k")


def test_a_reporter_that_stays_away_is_named(secure):
    cluster = secure.cluster
    reporter, working = cluster.start_reporter("a"), cluster.client(timeout=0.5)
    working.ping()
    reporter.kill()
    with pytest.raises(schedload.AuthError, match="slreportd"):
        cluster.client(timeout=0.5).hold_release("k")
    assert "nothing vouches for you" in cluster.run("doctor", status=1).stdout
    cluster.chooser.restart()
    with pytest.raises(schedload.UnavailableError, match="slreportd"):
        working.hold_release("k")
    reporter.start()
    eventually(lambda: working.hold_release("k") is None)


def test_reporters_that_have_stopped_hide_no_live_one(secure):
    secure.cluster.start_reporter("live")
    for number in range(5):
        secure.cluster.start_reporter(f"stopped{number}").kill()
    eventually(lambda: secure.cluster.client().hostnames() == ["live"])
    assert "knows you as" in secure.cluster.run("doctor").stdout


def test_a_frozen_reporter_is_not_offered(secure):
    voucher = {"machine": machine(), "socket": "s", "uid": 0, "key": bytes(32)}
    first = {"token": secure.tokens["reporter"], "voucher": voucher, "secret": "s"}
    secure.wire().ask(hello("a", interval=1) | first)
    eventually(lambda: greet(secure.cluster, machine=machine())[1].get("reporter_away"))


def test_a_client_that_is_older_than_its_machines_reporter_comes_to_be_proved(secure):
    client = secure.cluster.client()
    with pytest.raises(schedload.AuthError):
        client.hold_release("k")
    secure.cluster.start_reporter("a")
    client.hold_release("k")


@needs_root
def test_an_account_that_takes_a_dead_reporters_socket_is_told_nothing(secure):
    cluster = secure.cluster
    reporter = cluster.start_reporter("a")
    ((name, _),) = challenged(cluster)[1]["sockets"]
    reporter.kill()
    with socket.socket(socket.AF_UNIX) as squatter:
        with acting_as(OTHER):
            squatter.bind("\0" + name)
            squatter.listen()
        cluster.run("hosts")
        with squatter.accept()[0] as connection:
            assert connection.recv(100) == b""
        reporter.start()
        cluster.run("hold_release", "k")


def test_a_login_machines_reporter_vouches_and_cannot_report(secure):
    cluster, stored = secure.cluster, secure.cluster.folder / "login.json"
    argv = [BIN / "slreportd", "--config", secure.folder / "voucher.yaml"]
    cluster.start_daemon([*argv, "--stored_filename", stored])
    eventually(lambda: cluster.run("hold_release", "k", status=None).returncode == 0)
    assert cluster.json("hosts", "--all") == []
    refused = secure.wire().ask(hello("a") | {"token": secure.tokens["voucher"]})
    assert refused["cause"] == "token_role"


def test_only_a_reporter_with_a_secret_can_vouch(secure):
    voucher = {"machine": machine(), "socket": "s", "uid": 0, "key": bytes(32)}
    first = {"token": secure.tokens["reporter"], "voucher": voucher}
    assert secure.wire().ask(hello("a") | first)["op"] == "welcome"
    assert greet(secure.cluster, machine=machine())[1]["op"] == "welcome"
    assert secure.wire().ask(hello("b") | first | {"secret": "s"})["op"] == "welcome"
    assert greet(secure.cluster, machine=machine())[1]["op"] == "challenge"


def test_a_name_is_bound_to_its_reporters_secret_until_it_is_forgotten(any_farm):
    farm, token = any_farm, any_farm.reporter_settings.get("token")
    secret = farm.folder / "stored-a.json.secret"
    assert secret.stat().st_mode & 0o777 == 0o600
    farm.reporter.kill()
    eventually(lambda: not farm.client().hostnames())
    farm.chooser.restart()
    for claim in {}, {"secret": "another"}:
        wire = greet(farm, **hello("A"), token=token, **claim)[1]
        assert wire["cause"] == "name_bound"
    farm.reporter.start()
    farm.await_hosts("a")

    farm.reporter.kill()
    old = secret.read_text().split('"')[-2]
    secret.unlink()
    farm.reporter.start()
    eventually(lambda: "is bound to another" in farm.reporter.log)
    assert "rschedule forget --host" in farm.run("doctor", status=1).stdout
    admin = {"SCHEDLOAD_TOKEN": farm.secure.tokens["admin"]} if token else {}
    farm.run("forget", "--host", "a", env=admin)
    farm.await_hosts("a")
    kept = b"".join(path.read_bytes() for path in farm.folder.glob("state-*/*"))
    assert old not in farm.chooser.log + farm.reporter.log and old.encode() not in kept


def test_a_token_for_one_host_is_as_good_as_its_secret(secure):
    own = secure.slcreds("add", "a", "--role", "reporter", "--host", "a")
    for secret in "first", "after a reboot with no disk":
        with closing(secure.wire()) as wire:
            assert wire.ask(hello("a") | {"token": own, "secret": secret})["op"] == "welcome"
        eventually(lambda: not secure.cluster.client().hostnames())
    shared = hello("a") | {"token": secure.tokens["reporter"], "secret": "first"}
    assert secure.wire().ask(shared)["cause"] == "name_bound"


def test_a_damaged_secret_is_named_and_left_alone(farm):
    (secret := farm.folder / "stored-a.json.secret").write_text('{"secret": "slt_hush"')
    reporter = farm.start_reporter("a", wait=False)
    assert reporter.process.wait(30) == 2
    assert f"{secret} is damaged" in reporter.log and "hush" not in reporter.log
    assert "hush" in secret.read_text()


def test_the_tokens_of_the_last_release_are_enough(cluster):
    shutil.copy(Path(__file__).parents[1] / "data" / "tokens-v1.json", cluster.folder / "tokens")
    cluster.start_chooser("tokens_file: tokens")
    cluster.client_settings = {"token": "sample-shared"}
    cluster.reporter_settings = {"token": "sample-reporter"}
    cluster.start_reporter("a")
    cluster.run("hold", env={"LOGNAME": "ci"})
    assert [row["user"] for row in cluster.client().holds()] == [pwd.getpwuid(os.getuid()).pw_name]
