"""Files that the old release has just written open whole in today's code."""

import json
import os
import shutil
import signal
from base64 import b64encode

import httpx
import pytest

from tests.compat.comparing import changes
from tests.compat.releases import ALL_NEW, ALL_OLD, MIXED, NEW, OLD, OLD_SOURCE, Python
from tests.daemons import eventually, hello
from tests.etcd import needs_etcd, start_etcd

HISTORY = """
farm = schedload.Client()
for host, outcome in [("a", "ok"), ("a", "ok"), ("b", "failed"), ("b", "timeout")]:
    hold = farm.hold(host=host, app="sim", size=2, account="nightly", group=host)
    hold.release(outcome, elapsed=12)
farm.best(host="a", hold_key="timed", hold_time="1h", cpus=2, mem="1G", comment="c", app="sim")
farm.best(host="a", hold_key="bound", hold_time="1h", bind=True, priority=4, account="nightly")
owned = farm.hold(host="a", hold_key="owned", gpus=1, use="seat")
"""


def add_hosts(cluster):
    cluster.add_host("b", archname="two", osname="linux")
    wire = cluster.wire()
    fields = {"archname": "one", "osname": "linux", "gpus": 2, "mem_total": 2**33}
    greeting = hello("a", 8, dynamic={"mem_free": 2**33}, **fields)
    assert wire.ask(greeting | {"topology": [[[0, 1], [2, 3]]]})["op"] == "welcome"


def remembered(cluster):
    """All that the store holds, as the old release's commands show it."""
    status = cluster.json("status")["hosts"]
    group = cluster.json("explain", "--group", "a", "--host", "b")
    return {
        "holds": {hold["key"]: hold for hold in cluster.json("holds")},
        "health": cluster.json("health"),
        "usage": cluster.json("usage"),
        "hosts": {row["hostname"]: [row["state"], row["problems"]] for row in status},
        "group allows b": group["outcome"] == "chosen",
    }


def is_in_etcd(url, key):
    query = {"key": b64encode(key.encode()).decode()}
    return "kvs" in httpx.post(f"{url}/v3/kv/range", json=query, trust_env=False).json()


@pytest.mark.parametrize("store", ["sqlite", pytest.param("etcd", marks=needs_etcd)])
def test_the_choosers_store(cluster, store):
    settings = {"counters": {"seat": 1}, "accounts": {"nightly": {}}, "owner_silence": "1h"}
    if store == "etcd":
        url = f"http://127.0.0.1:{start_etcd(cluster)}"
        settings["etcd"] = {"endpoints": [url]}
    chooser = ALL_OLD.apply(cluster).start_chooser(settings)
    client = cluster.client()
    eventually(client.ping)
    add_hosts(cluster)
    cluster.add_host("down").close()
    eventually(lambda: client.hostnames() == ["a", "b"])
    cluster.run("drain", "--host", "down", "--comment=-new disk", "--for", "1d")
    owner = Python(cluster)
    owner(HISTORY)
    # A stopped owner cannot claim its hold, so only the store can bring that back.
    owner.process.send_signal(signal.SIGSTOP)
    if store == "etcd":
        # The old chooser writes usage every 3 s, and does not wait for etcd when it stops.
        eventually(lambda: is_in_etcd(url, "/schedload/records/usage/host/b"))

    def reopened_by(release):
        assert chooser.stop() == 0
        chooser.argv[0] = release / "slchoosed"
        chooser.start()
        eventually(client.ping)
        add_hosts(cluster)
        return remembered(cluster)

    before = reopened_by(OLD)
    assert before["holds"].keys() == {"timed", "bound", "owned"}
    assert before["health"]["records"] and before["usage"] and not before["group allows b"]
    assert before["hosts"]["down"][1] == ["drained: new disk"]
    assert changes(before, reopened_by(NEW)) == []


def test_a_reporters_stored_fields(cluster):
    cluster.start_chooser()
    reporter = ALL_OLD.apply(cluster).start_reporter("a", "reservable=1")
    cluster.run(
        "set_stored", "rack=3", "room=née", "share=0.5", "allow_class", "sim", "--host", "a"
    )
    cluster.run("reserve", "drain", "--host", "a", "--for", "1d", "--comment", "why")
    client, path = cluster.client(), cluster.folder / "stored-a.json"
    stored, identity = client.get_host("a").stored, json.loads(path.read_text())["id"]
    assert {"rack", "class_sim", "reserved_until", "drained_by"} < stored.keys()

    assert reporter.stop() == 0
    eventually(lambda: not client.hostnames())
    reporter.argv[0] = NEW / "slreportd"
    reporter.start()
    assert eventually(lambda: client.get_host("a")).stored == stored
    client.set_stored("a", rack=4)
    assert json.loads(path.read_text())["id"] == identity


def test_a_batchs_job_log(farm, monkeypatch):
    monkeypatch.chdir(farm.folder)
    farm.add_host(os.uname().nodename)
    lines = ["echo ok >> ran", "echo ok >> ran", "echo retried >> ran; test -e mended"]
    (farm.folder / "jobs").write_text("\n".join(lines))
    assert ALL_OLD.apply(farm).json("batch", "jobs", status=1)["failed"] == 1
    (farm.folder / "mended").touch()
    (farm.folder / "ran").unlink()

    ALL_NEW.apply(farm)
    assert farm.json("batch", "jobs", "--resume", status=1)["failed"] == 1
    assert not (farm.folder / "ran").exists()
    assert farm.json("batch", "jobs", "--resume", "--retries", 1)["ok"] == 3
    assert (farm.folder / "ran").read_text() == "retried\n"
    assert (farm.folder / "jobs.out" / "3.2.out").exists()


def start_from(cluster, folder, *reporter_words):
    """A chooser and a reporter with the files in `folder`, but on the cluster's own address."""
    port, state = cluster.ports[0], cluster.folder / "state"
    argv = [cluster.chooser_bin / "slchoosed", "--config", folder, "--state-dir", state]
    cluster.start_daemon([*argv, "--listen", "127.0.0.1", "--port", port], port=port)
    argv = [cluster.reporter_bin / "slreportd", "--config", folder, "--dhost", cluster.dhost]
    cluster.start_daemon([*argv, "--fake", "hostname=a", *reporter_words])
    eventually(lambda: cluster.json("hostnames", "--config", folder) == ["a"])


@pytest.mark.parametrize("mix", MIXED)
def test_credentials_and_the_configuration_written_with_them(cluster, mix):
    folder = cluster.folder / "credentials"

    def slcreds(release, *words):
        cluster.command_bin = release
        return cluster.run(*words, "--config", folder, program="slcreds").stdout.strip()

    slcreds(OLD, "init", folder, "--dhost", cluster.dhost)
    alice, revoked = slcreds(OLD, "add", "alice"), slcreds(OLD, "add", "revoked")
    slcreds(OLD, "add", "pinned", "--role", "reporter", "--host", "b")
    slcreds(OLD, "revoke", "revoked")
    before, now = (json.loads(slcreds(release, "list", "--json")) for release in (OLD, NEW))
    assert len(before) == 5 and changes(before, now) == []

    start_from(MIXED[mix].apply(cluster), folder)
    as_alice = {"SCHEDLOAD_TOKEN": alice}
    cluster.run("hold", "--config", folder, env=as_alice)
    cluster.run("hold", "--config", folder, env={"LOGNAME": "bob"})
    assert {hold["user"] for hold in cluster.json("holds", "--config", folder)} == {"alice", "bob"}
    cluster.run("hosts", "--config", folder, env={"SCHEDLOAD_TOKEN": revoked}, status=5)
    cluster.run("drain", "--host", "a", "--config", folder, env=as_alice, status=5)
    cluster.run("drain", "--host", "a", "--config", folder / "admin.yaml")


def test_the_example_configuration(cluster):
    folder = OLD_SOURCE / "conf"
    start_from(cluster, folder, "pool=sim")
    words = ["hold", "--class", "build", "--pool", "engineering", "--use", "vcs=10"]
    cluster.run(*words, "--hold-time", "1m", "--account", "verification", "--config", folder)
    (share,) = [row for row in cluster.json("shares") if row["held"]]
    assert (share["account"], share["weight"]) == ("verification", 200)


@pytest.mark.parametrize(("role", "unit"), [("chooser", "slchoosed"), ("host", "slreportd")])
def test_slsetup_takes_over_the_releases_farm_and_its_unit(cluster, role, unit):
    farm, root = cluster.folder / "farm", cluster.folder / "root"
    cluster.command_bin = OLD
    cluster.run("init", farm, "--dhost", "chooser1", program="slcreds")
    (units := root / "etc/systemd/system").mkdir(parents=True)
    shutil.copy(OLD_SOURCE / f"systemd/{unit}.service", units)
    cluster.command_bin = NEW
    said = cluster.run(role, farm, "--root", root, program="slsetup").stdout
    assert f"replace {units}/{unit}.service, keeping a copy" in said
