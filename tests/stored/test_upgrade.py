"""Today's daemons, started on the files that a release left."""

import json
import shutil
from base64 import b64decode, b64encode

import msgpack
import pytest

import schedload
from tests.daemons import BIN, eventually
from tests.etcd import Operator, encoded, needs_etcd
from tests.stored.samples import DATA, RELEASES, etcd_pairs, execute, make_database

# The samples must stay in their files, whatever today's date.
FOR_EVER = {"max_age": "36500d"}
SETTINGS = {"counters": {"seat": 4}, "owner_silence": "1h", "history": FOR_EVER, "usage": FOR_EVER}
SINCE = ["--since", "2027-01-01", "--until", "2027-01-03"]


def leave_files(cluster):
    state = cluster.folder / f"state-{cluster.ports[0]}"
    for name in "chooser", "history", "usage":
        make_database(state / f"{name}.db", f"1.1.0/{name}.sql")
    return state


def seats(cluster):
    return next(row["held"] for row in cluster.json("counters") if row["name"] == "seat")


def test_a_farm_with_jobs_bookings_and_a_history_goes_on(cluster):
    leave_files(cluster)
    shutil.copy(DATA / "1.1.0/stored.json", cluster.folder / "stored-a.json")
    shutil.copy(DATA / "1.1.0/endings.jsonl", cluster.folder / "stored-a.json.endings")
    cluster.start_chooser(SETTINGS)
    client = cluster.client()
    ids = [row["id"] for row in client.ps() if row["state"] == "running"]
    assert ids == ["fbb5djdsh6", "sf46gbg89y", "kxeqpkse46.1", "wvk6gm9hdw"]
    assert seats(cluster) == {"ann": 3, "bob": 1}
    old = [row["id"] for row in cluster.json("history", *SINCE)]
    assert len(old) == 8 and old[-1] == "z8mh2dkbtz"  # That one was only in the store.
    spans = cluster.json("usage", "--by", "account", "--name", "default", *SINCE)
    assert spans[0]["grants"] == 15

    # One job ended while no chooser ran. The others are from an earlier boot, so they are gone.
    wire = cluster.wire()
    wire.ask({"op": "hello", "version": 1, "role": "client", "user": "ops"})
    assert wire.ask({"op": "cancel", "id": "sf46gbg89y"})["op"] == "ok"
    cluster.start_reporter("a", fake=False)
    assert client.wait("fbb5djdsh6") == 5
    assert client.get_host("a").stored["room"] == "née"
    eventually(lambda: not [row for row in client.ps() if row["state"] == "running"])
    rows = {row["id"]: row for row in client.history(since="2020-01-01")}
    assert (rows["sf46gbg89y"]["reason"], rows["sf46gbg89y"]["cancelled_by"]) == (
        "cancelled",
        "ops",
    )
    assert seats(cluster) == {"ann": 1, "bob": 1}
    # These two have no end, so they are listed on any date.
    booked = [
        (row["hostname"], row["user"], row["comment"]) for row in cluster.json("reservations")
    ]
    assert ("a", "ann", "mine") in booked and ("b", "ops", "retire") in booked
    assert "stored record" not in cluster.chooser.log


def test_damage_is_named_in_the_log_and_in_status(cluster):
    state = leave_files(cluster)
    execute(state / "chooser.db", "UPDATE records SET value = x'c1' WHERE key = 'job/sf46gbg89y'")
    execute(state / "chooser.db", "UPDATE records SET value = x'80' WHERE key = 'host/b'")
    execute(state / "history.db", "UPDATE jobs SET row = '{}' WHERE id = 'ryxves33tm'")
    execute(state / "usage.db", "UPDATE samples SET grants = 'junk' WHERE name = 'nightly'")
    tokens = json.loads((DATA / "tokens-v1.json").read_text())
    del tokens["tokens"][1]["shared"]
    (cluster.folder / "tokens.json").write_text(json.dumps(tokens))
    cluster.client_settings = {"token": "sample-admin"}
    chooser = cluster.start_chooser(SETTINGS | {"tokens_file": "tokens.json"})

    assert len(cluster.json("ps")) == 3 and len(cluster.json("history", *SINCE)) == 7
    assert "default" in [span["name"] for span in cluster.json("usage", *SINCE)]
    assert "retire" in cluster.run("reservations").stdout
    with pytest.raises(schedload.AuthError):
        cluster.client(token="sample-shared").hostnames()
    shown = json.dumps(cluster.json("status")["events"])
    for text in (
        "the stored record job/sf46gbg89y is skipped: it cannot be decoded",
        "the stored record host/b is skipped: the key name is missing",
        "row 5 of jobs is skipped: the key id is missing",
        "the sample of account nightly at 1798879500 is skipped: its grants is damaged",
        "is not accepted: the key shared is missing",
    ):
        assert text in shown and text in chooser.log
    assert chooser.stop() == 0
    kept = execute(state / "chooser.db", "SELECT value FROM records WHERE key = 'job/sf46gbg89y'")
    assert kept == [(b"\xc1",)]


def test_a_backup_comes_back_whole(cluster):
    words = ["--state-dir", cluster.folder / f"state-{cluster.ports[0]}"]
    cluster.run(*words, "--restore", DATA / "2.0.0/farm.backup", program="slchoosed")
    cluster.start_chooser(SETTINGS)
    assert seats(cluster) == {"root": 1} and "timing" in cluster.run("reservations").stdout
    assert [row["command"] for row in cluster.json("history", *SINCE)] == ["sleep 0.3"]
    assert cluster.json("usage", "--by", "app", "--name", "sleep", *SINCE)[0]["grants"] == 1
    assert "stored record" not in cluster.chooser.log


def test_the_releases_example_configuration_still_works(cluster):
    config, port = ["--config", DATA / "1.1.0/conf"], cluster.ports[0]
    argv = [BIN / "slchoosed", *config, "--state-dir", cluster.folder / "state"]
    cluster.start_daemon([*argv, "--listen", "127.0.0.1", "--port", port], port=port)
    config += ["--dhost", cluster.dhost]
    cluster.start_daemon([BIN / "slreportd", *config, "--fake", "hostname=a", "pool=sim"])
    cluster.await_hosts("a")
    words = ["hold", "--class", "build", "--pool", "engineering", "--use", "vcs=10"]
    cluster.run(*words, "--hold-time", "1m", "--account", "verification", *config)
    (share,) = [row for row in cluster.json("shares") if row["held"]]
    assert (share["account"], share["weight"]) == ("verification", 200)


@needs_etcd
@pytest.mark.parametrize("release", RELEASES)
def test_a_store_in_etcd_opens_whole_and_keeps_its_layout(cluster, release):
    etcd, pairs = Operator(cluster), etcd_pairs(release)
    del pairs["/schedload/leader"]  # It goes with its chooser's lease.
    pairs |= {"/schedload/records/hold/3/ann/cut": b"\x82", "/schedload/records/app/empty": b""}
    for key, value in pairs.items():
        etcd.call("kv/put", key=encoded(key), value=b64encode(value).decode())
    chooser = cluster.start_chooser(SETTINGS | {"etcd": {"endpoints": [etcd.url]}})
    client = cluster.client()
    assert {"timed", "bound", "owned"} < {hold["key"] for hold in eventually(client.holds)}
    assert chooser.log.count("stored record") == chooser.log.count("cannot be decoded") == 2
    cluster.add_host("new")
    client.best(hold_key="new", hold_time="1h", host="new")

    found = etcd.call("kv/range", key=encoded("/schedload/"), range_end=encoded("/schedload0"))
    now = {b64decode(one["key"]).decode(): b64decode(one.get("value", "")) for one in found["kvs"]}
    assert {key for key in now if "/records/" not in key} - {"/schedload/compaction"} == {
        "/schedload/fence",
        "/schedload/leader",
    }
    for name in "store", "hold/3/ann/timed", "hold/3/ann/cut":
        assert now[f"/schedload/records/{name}"] == pairs[f"/schedload/records/{name}"]
    assert msgpack.unpackb(now["/schedload/records/host/new"])["name"] == "new"
