"""A real etcd that fills up or refuses writes."""

import re
from pathlib import Path

import pytest
import trio

import schedload
from schedload._chooser.config import EtcdSettings
from schedload._chooser.storage.etcd import Etcd, encoded
from schedload._chooser.storage.etcd_errors import EtcdError
from schedload._chooser.storage.etcd_room import RoomGauge
from schedload._chooser.storage.etcd_store import EtcdStore, read_records
from tests.daemons import eventually, free_port
from tests.etcd import Operator, needs_etcd

pytestmark = needs_etcd
QUOTA = 1_000_000


def lead(cluster, etcd, **settings):
    etcd_settings = {"endpoints": [etcd.url], "lease": 20, **settings}
    chooser = cluster.start_chooser({"counters": {"seat": 2}, "etcd": etcd_settings})
    eventually(lambda: "is the leader" in chooser.log)
    cluster.start_reporter("a", "cpus=8")
    return chooser, cluster.client()


def keys(client):
    return sorted(hold["key"] for hold in client.holds())


def problems(cluster):
    return cluster.json("status")["chooser"]["problems"]


def test_a_full_etcd_refuses_the_picks_that_need_it_until_room_is_made(cluster):
    etcd = Operator(cluster, "--quota-backend-bytes", QUOTA)
    chooser, client = lead(cluster, etcd)
    client.best(hold_key="before", hold_time="1h", use="seat")
    client.best(hold_key="released", hold_time="1h")
    etcd.fill()

    wire = cluster.wire()
    wire.ask({"op": "hello", "version": 1, "role": "client"})
    picks = [{"hold_key": "k", "serial": 1, "parts": [{"use": {"seat": 1}}]}]
    refusal = wire.ask({"op": "batch_round", "session": "s", "picks": picks})
    assert "database space exceeded" in refusal["message"]
    for key in ("refused", "before"):
        with pytest.raises(schedload.RefusedError, match=r"space exceeded; compact.*disarm"):
            client.best(hold_key=key, hold_time="1h", use="seat")
    with pytest.raises(schedload.RefusedError, match="space exceeded"):
        client.hold(use="seat")
    assert client.best(hold_time=0) == "a"
    client.hold().release()
    client.hold_release("released")
    assert keys(client) == ["before"]
    assert f"{etcd.url}: HTTP 429" in problems(cluster)[0]
    assert chooser.log.count("space exceeded") == 1

    etcd.make_room()
    client.best(hold_key="after", hold_time="1h", use="seat")
    assert problems(cluster) == [] and "etcd can be written again" in chooser.log
    chooser.stop()
    chooser.start()
    assert eventually(lambda: keys(client)) == ["after", "before"]


def test_on_a_full_etcd_a_drain_is_stored_by_its_host_or_said_to_be_unsafe(cluster):
    etcd = Operator(cluster, "--quota-backend-bytes", QUOTA)
    _, client = lead(cluster, etcd)
    cluster.start_reporter("keeps")
    cluster.start_reporter("away").stop()
    etcd.fill()
    client.drain("keeps")
    assert "drained" in (cluster.folder / "stored-keeps.json").read_text()
    with pytest.raises(schedload.RefusedError, match=r"in force, but .*space exceeded"):
        client.drain("away")


def test_a_chooser_that_starts_on_a_full_etcd_says_so_and_leads_once_room_is_made(cluster):
    etcd = Operator(cluster, "--quota-backend-bytes", QUOTA)
    chooser, client = lead(cluster, etcd)
    client.best(hold_key="before", hold_time="1h")
    etcd.fill()
    chooser.stop()
    chooser.start()
    eventually(lambda: "no lease" in chooser.log)
    with pytest.raises(schedload.UnavailableError, match=r"not the leader.*space exceeded"):
        cluster.client(timeout=1.5).best()
    assert chooser.log.count("no lease") == 1
    etcd.make_room()
    assert eventually(lambda: keys(client)) == ["before"]
    manual = (Path(__file__).parents[2] / "docs/storage.md").read_text()
    steps = "endpoint status", "compact", "defrag", "alarm disarm"
    assert re.search(".*".join(f"etcdctl {step}" for step in steps), manual, re.DOTALL)


def test_a_role_that_loses_its_right_to_write_is_a_refusal_too(cluster):
    etcd = Operator(cluster)
    etcd.enable_auth("secret")
    (cluster.folder / "password").write_text("secret")
    _, client = lead(cluster, etcd, user="schedload", password_file="password")
    etcd.allow("READ")
    with pytest.raises(schedload.RefusedError, match=r"HTTP 403.*permission denied.*readwrite"):
        client.best(hold_key="refused")
    etcd.allow("READWRITE")
    client.best(hold_key="kept")
    assert keys(client) == ["kept"]


@pytest.fixture
async def open_store(cluster, nursery):
    async def open_store(*flags):
        etcd = Etcd(EtcdSettings([Operator(cluster, *flags).url], lease=120))
        store = EtcdStore(etcd, "term", lambda text, level: None)
        await nursery.start(write_forever, etcd, store)
        return etcd, store

    async def write_forever(etcd, store, task_status):
        async with etcd.http:
            await etcd.call("kv/put", {"key": etcd.key("fence"), "value": encoded(store.fence)})
            task_status.started()
            await store.write_forever()

    return open_store


async def write(store, changes):
    store.submit(changes, durable=True)
    await store.settled()


async def test_a_write_that_is_too_large_is_split_and_only_one_huge_record_is_refused(open_store):
    _, store = await open_store("--max-request-bytes", "20000", "--max-txn-ops", "10")
    records = {f"r{number}": "x" * 3000 for number in range(30)}
    await write(store, records)
    for size in (30_000, 900_000):
        with pytest.raises(schedload.RefusedError, match="--max-request-bytes"):
            await write(store, {"huge": "x" * size})
    await write(store, {"huge": None, "small": 1})
    assert await read_records(store._etcd) == records | {"small": 1} and store.problem is None


async def test_a_write_that_lands_though_it_is_refused_hides_no_later_one(open_store):
    etcd, store = await open_store()
    call = etcd.call

    async def land_and_refuse(method, body):
        etcd.call = call
        await call(method, body)
        raise EtcdError("full", is_lasting=True)

    etcd.call = land_and_refuse
    with pytest.raises(schedload.RefusedError):
        await write(store, {"revoked": 1})
    await write(store, {"revoked": None, "kept": 2})
    assert await read_records(store._etcd) == {"kept": 2}


def test_status_gives_the_size_and_quota_to_a_user_who_has_only_the_prefix(cluster):
    etcd = Operator(cluster)
    etcd.enable_auth("secret")
    (cluster.folder / "password").write_text("secret")
    lead(cluster, etcd, user="schedload", password_file="password")
    room = eventually(lambda: cluster.json("status")["chooser"]["room"])
    assert room["limit"] == 2 * 2**30 and 0 < room["used"] < QUOTA


async def test_the_fullest_member_counts_and_is_warned_of_once(cluster):
    roomy, small = Operator(cluster), Operator(cluster, "--quota-backend-bytes", QUOTA)
    roomy.waste(QUOTA)
    etcd = Etcd(EtcdSettings([f"http://127.0.0.1:{free_port()}", roomy.url, small.url], lease=120))
    notes = []
    gauge = RoomGauge(etcd, lambda text, level: notes.append(text))
    async with etcd.http:
        await gauge._measure()
        assert (await gauge.room())["limit"] == QUOTA and not notes
        small.fill()
        with trio.fail_after(30):
            while not notes:
                await gauge.room()
        await gauge._measure()
        assert (await gauge.room())["used"] > 0.8 * QUOTA
    assert len(notes) == 1 and "% full" in notes[0]
