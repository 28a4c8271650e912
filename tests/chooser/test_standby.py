"""A primary and a standby without etcd, with real processes."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
import yaml

import schedload
from schedload._chooser.primary import is_here, is_this_machine
from schedload._core.policy import Primary
from tests.daemons import PATIENCE, eventually, hello
from tests.etcd import Relay
from tests.faults import through
from tests.jobs.lab import gated, let_end, started

SEAT = {"counters": {"seat": 1}}
SILENCE = 3


def address(cluster, index):
    return f"127.0.0.1:{cluster.ports[index]}"


def only(cluster, index):
    return cluster.client(dhost=address(cluster, index))


def start_two(cluster, *words, fake=True, **settings):
    cluster.add_standby_ports(1)
    choosers = [cluster.start_chooser(SEAT | settings) for _ in cluster.ports]
    cluster.start_reporter("a", "cpus=999", "gpus=1", "reservable=1", *words, fake=fake)
    eventually(lambda: all("a joined" in one.log for one in choosers))
    return choosers


def roles(cluster):
    dhosts = cluster.dhost.split(",")
    return [cluster.json("--dhost", one, "status")["chooser"]["role"] for one in dhosts]


def primary_findings(cluster):
    findings = cluster.json("doctor", status=None)["findings"]
    return [one["code"] for one in findings if one["check"] == "primary"]


@pytest.mark.parametrize(
    ("name", "listen", "expected"),
    [
        (Primary("localhost"), [], True),
        (Primary("127.0.0.1", 1752), ["0.0.0.0"], True),
        (Primary("127.0.0.1", 1753), [], False),
        (Primary("127.0.0.2"), ["127.0.0.1"], False),
        (Primary("127.0.0.2"), ["127.0.0.2"], True),
        (Primary("a..b"), ["0.0.0.0"], False),
        (Primary(socket.gethostname().lower()), ["0.0.0.0", "::"], True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_chooser_knows_its_own_address(name, listen, expected):
    assert is_here(name, listen, 1752) == expected


@pytest.mark.parametrize(("source", "expected"), [("192.0.2.1", True), ("192.0.2.2", False)])
def test_an_address_is_this_machines_only_if_it_sends_from_it(source, expected):
    with mock.patch("socket.socket") as made:  # Any bind passes, as under ip_nonlocal_bind.
        made().__enter__().getsockname.return_value = source, 1
        assert is_this_machine("192.0.2.1") == expected


@pytest.mark.slow
def test_a_pause_of_the_primary_gives_and_counts_nothing_twice(cluster):
    first, _ = start_two(cluster)
    client, began = cluster.client(), time.time()
    client.best(use="seat", gpus=1, hold_key="timed", hold_time="1h")
    client.reserve("a", start=time.time() + 7200, duration="1h")
    owned = cluster.client().hold(app="owned")
    first.freeze()
    for words in (
        ["best", "--use", "seat", "--hold-key", "second", "--hold-time", "1h"],
        ["best", "--gpus", "1", "--hold-key", "second", "--hold-time", "1h"],
        ["reserve", "--host", "a", "--from", "+2h", "--for", "1h"],
    ):
        assert "only the primary chooser" in cluster.run(*words, status=1).stderr
    assert [hold["key"] for hold in only(cluster, 1).holds()] == [owned.key]
    first.thaw()
    owned.release()
    primary = only(cluster, 0)
    eventually(lambda: [hold["key"] for hold in primary.holds()] == ["timed"])
    longest = time.time() - began
    (row,) = cluster.json("usage", "--since", "1h", "--by", "app", "--name", "owned")
    assert 9 < row["cpu_held"] < longest  # Each refusal waited 3 s for the primary.


def test_what_a_standby_refuses_and_what_it_serves(cluster):
    first, _ = start_two(cluster)
    client = cluster.client()
    client.best(use="seat", hold_key="timed", hold_time="1h")
    client.reserve("a", duration="1h")
    first.kill()
    why = f"a standby, since the reporter of a lists {address(cluster, 0)} before it"
    client.release("a")
    for call in (
        lambda: client.hold(gpus=1),
        lambda: client.reserve("a", duration="1h"),
        lambda: client.reserve(match="gpus", duration="1h"),
        lambda: client.drain("a", start=time.time() + 7200),
    ):
        with pytest.raises(schedload.NoHostError, match=why):
            call()
    for call in (client.hold_release, client.hold_renew, lambda id: client.release(id=id)):
        with pytest.raises(schedload.UnavailableError, match=why):
            call("timed")
    assert why in cluster.run("status").stdout
    assert client.best() == "a"
    client.drain("a")
    client.undrain("a")
    first.start()
    client.hold_release("timed")  # A refusal sends the client to look for the primary at once.
    assert client.hold(use="seat", wait=PATIENCE).hostname == "a"


def test_a_waiter_for_a_gpu_waits_at_the_standby_until_the_primary_returns(cluster):
    first, _ = start_two(cluster)
    client, standby = cluster.client(), only(cluster, 1)
    hold = client.hold(gpus=1)
    with ThreadPoolExecutor() as pool, closing(cluster.client()) as other:
        waiting = pool.submit(other.hold, gpus=1, wait=PATIENCE)
        eventually(lambda: len(client.holds()) == 2)
        first.kill()
        eventually(lambda: len(standby.holds()) == 2)
        hold.release()
        assert [one["state"] for one in standby.holds()] == ["waiting"]
        first.start()
        assert waiting.result(PATIENCE).gpus == [[0]]


def test_clients_find_a_primary_that_is_second_in_their_list(cluster):
    cluster.add_standby_ports(1)
    for _ in cluster.ports:
        cluster.start_chooser(SEAT | {"primary": f"localhost:{cluster.ports[1]}"})
    cluster.start_reporter("a")
    assert roles(cluster) == ["standby", "primary"]
    assert [one.log.count("is a standby") for one in cluster.choosers] == [1, 0]
    assert cluster.json("status")["chooser"]["role"] == "primary"
    assert cluster.client().hold(use="seat").hostname == "a"


def test_a_waiter_follows_a_promotion(cluster):
    choosers = start_two(cluster)
    client = cluster.client()
    client.best(use="seat", hold_key="only the old one knows", hold_time="1h")
    waiter = cluster.spawn("hold", "--use", "seat", "--wait=5m", "--hold-key=w", "--hold-time=1h")
    eventually(lambda: len(client.holds()) == 2)
    for chooser in choosers:
        chooser.reload(yaml.safe_dump(SEAT | {"primary": address(cluster, 1)}))
    assert waiter.communicate(timeout=PATIENCE)[0] == "a w\n"


def test_a_standby_that_is_promoted_as_the_manual_says_grants_nothing_again(cluster):
    first, second = start_two(cluster)
    client = cluster.client()
    client.best(use="seat", hold_key="timed", hold_time="1h")
    gpu = client.hold(gpus=1, hold_key="owned")
    first.kill()
    second.stop()
    old, new = (cluster.folder / f"state-{port}" for port in cluster.ports)
    for path in list(new.glob("*.db*")):
        path.unlink()
    for path in list(old.glob("*.db*")):
        path.rename(new / path.name)
    for chooser in second, first:
        chooser.config.write_text(yaml.safe_dump(SEAT | {"primary": address(cluster, 1)}))
        chooser.start()
    assert roles(cluster) == ["standby", "primary"]
    cluster.await_hosts("a")
    assert sorted(hold["key"] for hold in cluster.json("holds")) == ["owned", "timed"]
    assert not gpu.lost
    gpu.release()
    assert client.hold(gpus=1, wait=PATIENCE).gpus == [[0]]


def test_a_primary_is_known_by_the_name_that_reporters_use(cluster):
    with closing(Relay(cluster.ports[0])) as relay:
        aliased = through(cluster, relay)
        cluster.start_chooser({"primary": aliased.dhost})
        assert roles(cluster) == ["standby"]
        aliased.start_reporter("a")
        assert roles(cluster) == ["primary"]


def test_one_chooser_that_a_reporter_lists_twice_is_the_primary(farm):
    reporter = farm.start_reporter("a", f"--dhost=localhost:{farm.ports[0]}")
    eventually(lambda: "names this chooser twice" in reporter.log)
    assert roles(farm) == ["primary"]


def test_the_doctor_says_who_is_the_primary(cluster):
    first, second = start_two(cluster)
    assert primary_findings(cluster) == ["is_standby", "is_primary"]
    second.reload(f"primary: {address(cluster, 1)}")
    assert primary_findings(cluster) == ["two_primaries"]
    for chooser in first, second:
        chooser.reload("primary: 127.0.0.1:1")
    assert primary_findings(cluster) == ["is_standby", "is_standby", "no_primary"]
    assert "chooser.yaml names 127.0.0.1:1 as the primary" in cluster.run("status").stdout


@pytest.mark.parametrize("text", ["a,b", "a:b", "''", "a:99999"])
def test_primary_names_one_chooser(farm, text):
    farm.client().ping()
    farm.chooser.reload(f"primary: {text}")
    assert "primary must name one chooser" in farm.chooser.log


@pytest.mark.parametrize(
    ("listed", "problem"),
    [
        ({"choosers": "a", "place": 0}, "choosers must be"),
        ({"choosers": [["a", 0]], "place": 0}, "port"),
        ({"choosers": [[1, 1]], "place": 0}, "host"),
        ({"choosers": [["a", 1]], "place": 1}, "place"),
        ({"choosers": [["a", 1]]}, "place"),
    ],
)
def test_a_hello_with_a_bad_list_is_refused(farm, listed, problem):
    assert problem in farm.wire().ask(hello("a") | listed)["message"]


@pytest.mark.parametrize(
    ("dhost", "primary"),
    [
        ("localhost:1800,127.0.0.2:1800", "localhost"),
        ("localhost:1800,127.0.0.1", "localhost:1800"),
        ("[::1]:2,[::1]:1", "[::1]:2"),
    ],
)
def test_slcreds_names_the_first_chooser(cluster, dhost, primary):
    cluster.run("init", cluster.folder / "farm", "--dhost", dhost, program="slcreds")
    settings = yaml.safe_load((cluster.folder / "farm" / "chooser.yaml").read_text())
    assert settings["primary"] == primary


@pytest.mark.slow
def test_an_owner_that_is_cut_off_from_the_primary_knows_before_its_seat_is_given_away(cluster):
    start_two(cluster, owner_silence=SILENCE)
    with closing(Relay(cluster.ports[0])) as relay:
        owner = through(cluster, relay).client()
        seat, plain = owner.hold(use="seat"), owner.hold()
        relay.cut()
        eventually(lambda: len(only(cluster, 1).holds()) == 2)
        with cluster.client().hold(use="seat", wait=PATIENCE):
            assert seat.lost and not plain.lost


@pytest.mark.slow
def test_an_owner_keeps_its_seat_however_long_the_primary_is_down(cluster):
    first, _ = start_two(cluster, owner_silence=SILENCE)
    client = cluster.client()
    seat = client.hold(use="seat")
    first.kill()
    time.sleep(2 * SILENCE)
    assert not seat.lost
    first.start()
    time.sleep(2 * SILENCE)
    assert not seat.lost
    assert client.best_or_none(use="seat", hold_key="second", hold_time=9) is None


@pytest.mark.slow
def test_a_standby_starts_no_job_on_a_seat_and_the_primary_learns_of_an_end(
    cluster, ssh, monkeypatch
):
    monkeypatch.chdir(cluster.folder)
    first, _ = start_two(cluster, fake=False)
    client = cluster.client(timeout=0.5)
    hold = cluster.client(timeout=0.5).hold(gpus=1)
    run = cluster.spawn("run", "--use", "seat", "--ssh", ssh, "--", *gated("j"))
    started("j")
    first.kill()
    eventually(lambda: len(client.holds()) == 2)
    with pytest.raises(schedload.Error, match="only the primary chooser starts a job"):
        hold.run(["touch", "ran"], ssh=ssh)
    assert not (cluster.folder / "ran").exists()
    waiter = cluster.spawn("run", "--use", "seat", "--ssh", ssh, "--", "true")
    (waiting,) = eventually(lambda: [row for row in client.ps() if row["state"] == "waiting"])
    assert waiting["reason"].startswith("waiting for the primary chooser: only the primary")
    let_end("j")
    assert run.wait(PATIENCE) == 0
    first.start()
    assert waiter.wait(PATIENCE) == 0
