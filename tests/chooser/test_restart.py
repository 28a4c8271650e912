"""Restarts, standbys and replicas, with real processes."""

import resource
import shutil
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import schedload
from schedload._wire import REVISION
from tests.daemons import PATIENCE, Wire, await_clear_lead, eventually
from tests.etcd import Relay, needs_etcd, start_etcd


def keys(client):
    return sorted(hold["key"] for hold in client.holds())


def only(cluster, index):
    return cluster.client(dhost=f"127.0.0.1:{cluster.ports[index]}", timeout=1)


@pytest.mark.parametrize("victim", ["chooser", "reporter"])
def test_a_reservation_survives_kill_9(farm, victim):
    reporter, client = farm.start_reporter("a", "reservable=1"), farm.client()
    client.reserve("a", comment="-mine")
    (reporter if victim == "reporter" else farm.chooser).restart()
    eventually(lambda: farm.chooser.log.count("a joined") == 2)
    assert client.get_host("a").reserved == "mine"


def test_holds_and_places_in_line_survive_kill_9_of_the_chooser(cluster):
    cluster.start_chooser("counters: {seat: 1}")
    cluster.start_reporter("a", "cpus=3")
    client = cluster.client()
    client.best(hold_key="timed", hold_time="1h")
    client.best(hold_key="released")
    client.hold_release("released")
    owned, seat = client.hold(hold_key="owned"), client.hold(hold_key="seat", use="seat")
    with ThreadPoolExecutor() as pool:
        waiters = []
        for key in ("w1", "w2", "w3"):
            waiters.append(pool.submit(cluster.client().hold, hold_key=key, wait=120))
            await_clear_lead(client.holds, key)
        cluster.chooser.restart()
        eventually(lambda: keys(client) == ["owned", "seat", "timed", "w1", "w2", "w3"])
        assert [hold["key"] for hold in client.holds() if hold["state"] == "waiting"] == [
            "w1",
            "w2",
            "w3",
        ]
        assert not owned.lost and not seat.lost
        for waiter in waiters:
            owned.release()
            owned = waiter.result()


def test_shares_of_a_gpu_survive_kill_9_of_the_chooser(farm):
    farm.start_reporter("a", "cpus=8", "gpus=1", "gpu_mem_total=40G")
    client, share = farm.client(), {"gpu_mem": "15G", "gpu_shared": True}
    owned = client.hold(**share)
    client.best(hold_key="timed", hold_time="1h", **share)
    farm.chooser.restart()
    eventually(lambda: client.capacity(gpu_mem="10G", gpu_shared=True) == 1)
    assert (client.capacity(**share), client.capacity(gpus=1), owned.lost) == (0, 0, False)
    owned.release()
    assert client.capacity(**share) == 1


def test_a_slow_reconnection_counts_as_time_spent_in_line():
    def next_pick(listener, delay):
        wire = Wire(accepted=listener.accept()[0])
        wire.receive()
        time.sleep(delay)
        welcome = {"op": "welcome", "epoch": "one", "revision": REVISION}
        wire.send(welcome | {"proved": True, "standby": False, "replicated": False})
        return wire, wire.receive()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(PATIENCE)
        dhost = f"127.0.0.1:{listener.getsockname()[1]}"
        with schedload.Client(dhost=dhost, timeout=PATIENCE) as client:
            asking = pool.submit(client.best, wait=600)
            next_pick(listener, 0)[0].close()
            wire, pick = next_pick(listener, 1)
            wire.send({"op": "error", "code": "usage", "message": "enough"})
            assert str(asking.exception()) == "enough"
            wire.close()
    assert pick["waited"] > 1 and pick["wait"] == pytest.approx(600 - pick["waited"])


def test_a_hold_released_while_the_chooser_was_down_does_not_come_back(cluster):
    cluster.start_chooser("counters: {seat: 1}\nowner_silence: 1h")
    cluster.start_reporter("a", "cpus=2")
    client = cluster.client()
    client.hold(hold_key="kept")
    hold = client.hold(use="seat")
    cluster.chooser.kill()
    hold.release()
    cluster.chooser.start()
    eventually(lambda: keys(client) == ["kept"])


def test_a_host_that_is_down_can_be_drained_even_after_a_restart(farm):
    reporter, client = farm.start_reporter("a"), farm.client()
    reporter.kill()
    farm.chooser.restart()
    client.drain("a", comment="-new disk")
    farm.chooser.restart()
    reporter.start()
    assert eventually(lambda: client.get_host("a")).drained == "new disk"
    eventually(lambda: "new disk" in (farm.folder / "stored-a.json").read_text())


def test_a_frozen_chooser_is_an_error_not_a_hang_and_a_frozen_reporter_delays_no_pick(farm):
    farm.start_reporter("a").freeze()
    assert farm.client().best() == "a"
    farm.chooser.freeze()
    with pytest.raises(schedload.UnavailableError, match="did not answer"):
        farm.client(timeout=0.2).best()


def test_with_a_full_disk_a_hold_that_needs_the_store_is_refused_and_others_go_on(farm):
    farm.add_host("a")
    client = farm.client()
    resource.prlimit(farm.chooser.pid, resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
    with pytest.raises(schedload.RefusedError, match="cannot write its store"):
        client.best(hold_key="refused")
    assert client.best(hold_time=0) == "a"
    status = farm.json("status")["chooser"]
    assert "cannot write its store" in status["problems"][0]
    disk = shutil.disk_usage(farm.folder)
    assert status["room"] == pytest.approx(
        {"used": disk.used, "limit": disk.used + disk.free}, abs=2**30
    )
    resource.prlimit(farm.chooser.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    client.best(hold_key="kept", hold_time="1h")
    assert not any("its store" in one for one in farm.json("status")["chooser"]["problems"])
    farm.chooser.restart()
    assert keys(client) == ["kept"]


def store_from_sample(cluster, name="store-v1.sql"):
    path = cluster.folder / f"state-{cluster.ports[0]}" / "chooser.db"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as store:
        store.executescript((Path(__file__).parents[1] / "data" / name).read_text())
    return path


def test_a_store_of_version_1_opens_whole(cluster):
    store_from_sample(cluster)
    cluster.start_chooser("counters: {seat: 2}")
    holds = {hold["key"]: hold for hold in cluster.json("holds")}
    assert holds["timed"]["slots"] == [{"host": "a", "load": 2, "mem": 2**30}]
    assert holds["owned"]["slots"] == [{"host": "a", "load": 1, "gpus": [0], "use": {"seat": 1}}]
    (record,) = cluster.json("health")["records"]
    assert (record["app"], record["ok"], record["run_time"]) == ("sim", 1, 12)
    assert {row["name"] for row in cluster.json("usage")} == {"ci", "default", "a"}
    assert cluster.json("status")["hosts"][1]["drained"] == "new disk"
    cluster.add_host("other", archname="other")
    told = cluster.run("explain", "--group", "g", env={"LOGNAME": "ci"}).stdout
    assert "on the group's platform, linux/x86_64" in told


def test_a_sticky_host_in_a_store_of_version_1_is_kept(cluster):
    store_from_sample(cluster, "store-v1-sticky.sql")
    cluster.start_chooser()
    cluster.add_host("a", 64)
    cluster.add_host("b", 1, class_sim=1)
    picks = [cluster.run("best", "--sticky", "1h", env={"LOGNAME": user}) for user in ("ci", "sim")]
    assert [done.stdout for done in picks] == ["b\n", "a\n"]


def test_bookings_and_a_host_that_is_down_in_a_store_of_version_1_are_kept(cluster):
    store_from_sample(cluster, "store-v1-bookings.sql")
    cluster.start_chooser()
    rows = cluster.json("reservations", "--class", "sim")
    assert [[row[key] for key in ("user", "kind", "until", "comment")] for row in rows] == [
        ["ann", "reservation", 4102444800, "timing"],
        ["ops", "drain", None, "new disk"],
        ["bob", "reservation", None, "deadline"],
    ]
    assert (rows[2]["id"], rows[2]["from"]) == ("later", 4102444800)
    (host,) = cluster.json("hosts", "--all")
    assert (host["hostname"], host["cpus"], host["down"]) == ("a", 8, True)


def test_shares_in_a_store_of_version_1_are_still_held(cluster):
    store_from_sample(cluster, "store-v1-gpu-shares.sql")
    cluster.start_chooser()
    cluster.add_host("a", gpus=2, gpu_mem_total="40G")
    found = [(gpu["state"], gpu["mem_free"] / 2**30) for gpu in cluster.json("gpus")]
    assert found == [("shared", 25), ("held", 40)]


@pytest.mark.parametrize("problem", ["damaged", "has format 2"])
def test_a_damaged_or_newer_store_is_named_and_kept(cluster, problem):
    path = store_from_sample(cluster)
    if problem == "damaged":
        path.write_bytes(b"junk" * 1000)
    else:
        with closing(sqlite3.connect(path, isolation_level=None)) as store:
            store.execute("REPLACE INTO records VALUES ('store', ?)", [b"\x81\xa7version\x02"])
    size = path.stat().st_size
    words = ["--port", cluster.ports[0], "--state-dir", path.parent]
    complaint = cluster.run(*words, program="slchoosed", status=2).stderr
    assert problem in complaint and str(path) in complaint and path.stat().st_size == size


@pytest.mark.parametrize(("fail", "recover"), [("kill", "start"), ("freeze", "thaw")])
def test_a_standby_serves_with_the_owners_holds_until_the_first_returns(cluster, fail, recover):
    cluster.add_standby_ports(1)
    first, _ = cluster.start_chooser(), cluster.start_chooser()
    cluster.start_reporter("a", "cpus=2", "load_limit=2")
    client, primary, standby = cluster.client(), only(cluster, 0), only(cluster, 1)
    eventually(standby.hostnames)
    hold = client.hold(hold_key="owned")
    waiter = cluster.spawn("hold", "--cpus", "2", "--wait", "5m", "--hold-key", "waiter")
    eventually(lambda: len(keys(primary)) == 2)
    getattr(first, fail)()
    assert cluster.run("best", "--hold-time", "0").stdout == "a\n"
    eventually(lambda: keys(standby) == ["owned", "waiter"])
    getattr(first, recover)()
    eventually(lambda: "waiter" not in keys(standby) and keys(primary) == ["owned", "waiter"])
    eventually(
        lambda: (
            client._api._heartbeat._heartbeat_channel
            and client._api._heartbeat._heartbeat_channel.address[1] == first.port
        )
    )
    assert not hold.lost
    hold.release()
    assert waiter.communicate()[0] == "a waiter\n"


@needs_etcd
@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_a_new_leader_has_the_old_ones_store_and_the_old_one_grants_nothing(cluster, fault):
    etcd_port = start_etcd(cluster)
    cluster.add_standby_ports(1)
    with closing(Relay(etcd_port)) as relay:
        settings = {"counters": {"seat": 1}, "etcd": {"endpoints": [relay.url], "lease": 3}}
        first = cluster.start_chooser(settings)
        eventually(lambda: "is the leader" in first.log)
        settings["etcd"]["endpoints"] = [f"http://127.0.0.1:{etcd_port}"]
        cluster.start_chooser(settings)
        cluster.start_reporter("a", "cpus=4")
        client, old, new = cluster.client(), only(cluster, 0), only(cluster, 1)
        client.best(hold_key="timed", hold_time="1h")
        seat = client.hold(use="seat", hold_key="seat")
        first.kill() if fault == "kill" else relay.cut()
        assert eventually(lambda: keys(new)) == ["seat", "timed"]
        with pytest.raises(schedload.UnavailableError):
            old.best()
        assert client.best_or_none(use="seat", hold_key="second", hold_time=9) is None
        assert not seat.lost
        seat.release()
        assert client.hold(use="seat", wait=60).hostname == "a"


@needs_etcd
def test_a_leader_that_is_stopped_writes_its_latest_usage_to_etcd(cluster):
    endpoint = f"http://127.0.0.1:{start_etcd(cluster)}"
    chooser = cluster.start_chooser({"etcd": {"endpoints": [endpoint], "lease": 3}})
    eventually(lambda: "is the leader" in chooser.log)
    cluster.add_host("a")
    client = cluster.client()
    client.hold().release()
    chooser.stop()
    chooser.start()
    eventually(client.ping)
    assert "a" in [row["name"] for row in cluster.json("usage")]
