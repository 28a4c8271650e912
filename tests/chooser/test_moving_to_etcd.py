"""Carrying a chooser.db over to a real etcd, and keeping that from filling."""

import shutil
import threading
import time
from base64 import b64decode

import msgpack
import pytest

import schedload
from schedload._chooser.config import EtcdSettings
from schedload._chooser.storage.etcd import Etcd
from schedload._chooser.storage.etcd_compaction import Compactor
from schedload._chooser.storage.etcd_store import EtcdStore
from schedload._model.units import DAY
from tests.chooser.test_etcd import QUOTA, keys, lead
from tests.daemons import eventually, free_port
from tests.etcd import Operator, encoded, needs_etcd
from tests.restoring import state_of
from tests.stored.samples import execute, make_database

pytestmark = needs_etcd
HOLD = "hold/3/ann/timed"


def leave_store(cluster, place=0, extra=0):
    """The store of an earlier release, with `extra` more records."""
    path = cluster.folder / f"state-{cluster.ports[place]}/chooser.db"
    make_database(path, "1.1.0/chooser.sql")
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ?)"
    rows = "SELECT 'usage/user/u' || i, ? FROM n"
    execute(path, f"{numbers} INSERT INTO records {rows}", extra, msgpack.packb([1, 1, 1]))
    return path


def leave_standbys_store(cluster, place):
    path = leave_store(cluster, place)
    execute(path, "UPDATE records SET value = ? WHERE key = 'store'", about("standby"))
    execute(path, "DELETE FROM records WHERE key = ?", HOLD)
    return path


def about(store_id):
    return msgpack.packb({"version": 1, "id": store_id})


def start(cluster, etcd, **settings):
    return cluster.start_chooser({"etcd": {"endpoints": [etcd.url], "lease": 3, **settings}})


def has_the_hold(cluster):
    return "timed" in keys(cluster.client())


def findings(cluster):
    return {row["code"]: row for row in cluster.json("doctor", status=None)["findings"]}


def test_a_large_store_is_carried_over_by_a_user_who_has_only_the_prefix(cluster):
    etcd, path = Operator(cluster), leave_store(cluster, extra=3000)
    execute(path, "INSERT INTO records VALUES ('novel/a', x'c1')")
    records = dict(execute(path, "SELECT key, value FROM records WHERE key LIKE '%/u%'"))
    etcd.enable_auth("secret")
    (cluster.folder / "password").write_text("secret")
    start(cluster, etcd, user="schedload", password_file="password")
    assert eventually(lambda: has_the_hold(cluster)) and not path.exists()
    folder = {"key": encoded("/schedload/records/"), "range_end": encoded("/schedload/records0")}
    found = {
        b64decode(one["key"]).decode().split("/", 3)[3]: b64decode(one["value"])
        for one in etcd.call("kv/range", **folder)["kvs"]
    }
    assert (records | {"novel/a": b"\xc1"}).items() <= found.items()


def test_nobody_leads_on_half_a_store_and_its_chooser_finishes_it(cluster):
    cluster.add_standby_ports(1)
    etcd, path = Operator(cluster, "--max-txn-ops", "10"), leave_store(cluster, extra=5000)
    first = start(cluster, etcd)
    eventually(lambda: etcd.value("/schedload/records/store"))
    first.kill()
    assert etcd.value("/schedload/incoming") and path.exists()
    second = start(cluster, etcd)
    eventually(lambda: f"to finish carrying over {path}" in second.log)
    assert "cannot_lead" in findings(cluster)
    first.start()
    assert eventually(lambda: has_the_hold(cluster))
    assert len(cluster.json("usage")) > 5000 and not path.exists()


def test_a_file_that_was_carried_over_is_renamed_by_the_next_start(cluster):
    etcd, path = Operator(cluster), leave_store(cluster)
    chooser = start(cluster, etcd)
    eventually(lambda: has_the_hold(cluster))
    chooser.stop()
    path.with_name("chooser.db.carried-over").rename(path)
    store_id = msgpack.unpackb(etcd.value("/schedload/records/store"))["id"]
    etcd.call("kv/put", key=encoded("/schedload/carried"), value=encoded(store_id))
    chooser.start()
    assert eventually(lambda: has_the_hold(cluster))
    assert not path.exists() and "ignored" not in chooser.log


def test_a_store_in_etcd_is_used_and_each_ignored_file_is_named(cluster):
    cluster.add_standby_ports(1)
    etcd = Operator(cluster)
    first, client = lead(cluster, etcd)
    client.best(hold_key="kept", hold_time="1h")
    first.stop()
    paths = [leave_store(cluster, place) for place in (0, 1)]
    paths[1].write_bytes(b"junk" * 999)
    first.start()
    assert eventually(lambda: keys(client)) == ["kept"]
    second = start(cluster, etcd)
    for chooser, path in zip((first, second), paths, strict=True):
        eventually(lambda log=chooser, path=path: f"{path} is ignored" in log.log)
        assert f"{path} is ignored" in cluster.run("doctor", status=None).stdout
        path.unlink()
    assert "store_ignored" not in findings(cluster)


def test_a_chooser_with_no_store_that_was_elected_first_gives_way(cluster):
    cluster.add_standby_ports(1)
    etcd = Operator(cluster)
    first = start(cluster, etcd)
    cluster.start_reporter("new")
    path = leave_store(cluster, 1)
    start(cluster, etcd)
    assert eventually(lambda: has_the_hold(cluster))
    eventually(lambda: "the leader is" in first.log and not path.exists())


def test_a_standby_carries_its_store_over_if_the_primary_has_none(cluster):
    cluster.add_standby_ports(1)
    etcd = Operator(cluster)
    first = cluster.start_chooser()
    first.kill()
    shutil.rmtree(state_of(first))
    leave_store(cluster, 1)
    cluster.start_reporter("new", wait=False)
    second = start(cluster, etcd)
    eventually(lambda: "waiting for the primary" in second.log)
    first.config.write_text(second.config.read_text())
    first.start()
    assert eventually(lambda: has_the_hold(cluster))


def test_a_standby_does_not_carry_its_own_store_but_waits_for_the_primarys(cluster):
    cluster.add_standby_ports(1)
    etcd = Operator(cluster)
    cluster.start_reporter("new", wait=False)
    primary = cluster.start_chooser()
    primary.kill()
    shutil.rmtree(state_of(primary))
    paths = leave_store(cluster), leave_standbys_store(cluster, 1)
    standby = start(cluster, etcd)
    eventually(lambda: "waiting for the primary" in standby.log)
    with pytest.raises(schedload.UnavailableError):
        cluster.client(timeout=0.5).holds()
    primary.config.write_text(standby.config.read_text())
    primary.start()
    assert eventually(lambda: has_the_hold(cluster))
    eventually(lambda: f"{paths[1]} is ignored" in standby.log)


@pytest.mark.parametrize("has_file", [False, True])
def test_no_chooser_that_has_used_etcd_starts_without_it_unasked(cluster, has_file):
    cluster.add_standby_ports(1)
    etcd = Operator(cluster)
    if has_file:
        leave_store(cluster)
    leader, _ = lead(cluster, etcd)
    follower = start(cluster, etcd)
    eventually(lambda: "the leader is" in follower.log)
    for chooser in follower, leader:
        chooser.stop()
        chooser.config.write_text("")
        said = cluster.run(*chooser.argv[1:], program="slchoosed", status=2).stderr
        mark = state_of(chooser) / "uses-etcd"
        assert all(way in said for way in ("`etcd:`", "--restore", f"remove {mark}"))
        assert not mark.with_name("chooser.db").exists()
    mark.unlink()
    leader.start()
    assert keys(cluster.client()) == []


def test_a_chooser_that_never_reached_etcd_goes_back_to_its_file(cluster):
    leave_store(cluster)
    chooser = cluster.start_chooser({"etcd": {"endpoints": [f"http://127.0.0.1:{free_port()}"]}})
    eventually(lambda: "not the leader" in chooser.log)
    chooser.stop()
    chooser.config.write_text("")
    chooser.start()
    assert has_the_hold(cluster)


def churn(cluster, count):
    """Take and release stored holds, from several clients at once."""

    def work(client, key):
        for _ in range(count // 4):
            client.best(hold_key=key, hold_time="1h", comment="x" * 1000)
            client.hold_release(key)

    threads = [threading.Thread(target=work, args=(cluster.client(), f"k{n}")) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_stock_etcd_does_not_fill(cluster, is_shared):
    etcd = Operator(cluster, "--quota-backend-bytes", QUOTA)
    if is_shared:
        etcd.waste(1)
    lead(cluster, etcd, compact=is_shared)
    churn(cluster, 3000)
    assert "alarms" not in etcd.call("maintenance/alarm")
    assert cluster.json("status")["chooser"]["problems"] == []


@pytest.mark.parametrize("other", ["/a", "/schedload", "/schedload0/a", None])
def test_a_shared_etcd_is_not_compacted_and_the_doctor_says_so_until_it_is(cluster, other):
    etcd, login = Operator(cluster, "--quota-backend-bytes", QUOTA), {}
    if other:
        etcd.call("kv/put", key=encoded(other))
    else:
        etcd.enable_auth("secret")
        (cluster.folder / "password").write_text("secret")
        login = {"user": "schedload", "password_file": "password"}
    chooser, _ = lead(cluster, etcd, **login)
    eventually(lambda: "nobody compacts etcd" in chooser.log)
    assert findings(cluster)["etcd_uncompacted"]["level"] == "warning"
    churn(cluster, 60)
    revision = etcd.call("kv/range", key=encoded("a"), revision=1)["header"]["revision"]
    etcd.call("kv/compaction", revision=revision)
    eventually(lambda: "etcd_uncompacted" not in findings(cluster))


def compact(etcd):
    etcd.waste(1)
    etcd.waste(1)
    revision = etcd.call("kv/range", key=encoded("a"))["header"]["revision"]
    etcd.call("kv/compaction", revision=revision)


def test_the_choosers_own_compaction_does_not_count_once_etcd_is_shared(cluster):
    etcd = Operator(cluster)
    chooser, _ = lead(cluster, etcd)
    eventually(lambda: not etcd.post("kv/range", key=encoded("a"), revision=1).is_success)
    etcd.waste(1)
    eventually(lambda: "etcd_uncompacted" in findings(cluster))
    chooser.stop()
    chooser.start()
    eventually(lambda: "nobody compacts etcd" in chooser.log)
    compact(etcd)
    eventually(lambda: "etcd_uncompacted" not in findings(cluster))


@pytest.mark.parametrize("left", ["", "junk", "999 999 0"])
async def test_a_day_with_no_compaction_is_noticed_across_terms(cluster, monkeypatch, left):
    operator, now = Operator(cluster), time.time()
    operator.call("kv/put", key=encoded("/schedload/compaction"), value=encoded(left))
    etcd = Etcd(EtcdSettings([operator.url]))
    monkeypatch.setattr(time, "time", lambda: now)
    monkeypatch.setattr("schedload._chooser.storage.etcd_compaction._PATIENCE_SECONDS", 30)

    async def warns_in_a_new_term():
        store = EtcdStore(etcd, "term", print)
        return bool(await Compactor(etcd, store, print, is_asked=False).why_not())

    compact(operator)
    async with etcd.http:
        assert not await warns_in_a_new_term()
        for is_compacted in True, False:
            operator.waste(1)
            if is_compacted:
                compact(operator)
                operator.waste(1)
            now += DAY + 1
            assert await warns_in_a_new_term() != is_compacted
