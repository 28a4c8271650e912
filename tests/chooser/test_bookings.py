"""Bookings across crashes, in each kind of store."""

import time

import pytest

import schedload
from tests.daemons import eventually
from tests.etcd import Operator, needs_etcd

STORES = ["sqlite", pytest.param("etcd", marks=needs_etcd)]


def start_chooser(cluster, store):
    if store == "sqlite":
        return cluster.start_chooser()
    return cluster.start_chooser({"etcd": {"endpoints": [Operator(cluster).url], "lease": 2}})


def holder_when_asked(client):
    """Who has the host, between which two times that was so."""
    asked = time.time()
    host = eventually(lambda: client.get_host("a"))
    return host.get("reserved_by"), asked, time.time()


@pytest.mark.parametrize("store", STORES)
def test_a_booking_starts_and_ends_on_time_across_kills_of_both_daemons(cluster, store):
    chooser, reporter = start_chooser(cluster, store), cluster.start_reporter("a", "reservable=1")
    client = cluster.client()
    (booking,) = client.reserve("a", start="+7s", duration=7)
    start, end, seen = booking["from"], booking["until"], set()
    for kill_at in (0, start + 0.5, None):
        while time.time() < (end + 1.5 if kill_at is None else kill_at):
            holder, asked, answered = holder_when_asked(client)
            # A tick, or a report, may be late on a busy machine. Nothing is ever early.
            assert holder or not start + 1 < asked < answered < end
            assert not holder or (start <= answered and asked < end + 1)
            seen.add(holder)
            time.sleep(0.05)
        if kill_at is not None:
            for daemon in (chooser, reporter):
                daemon.kill()
            for daemon in (chooser, reporter):
                daemon.start()
    assert not holder_when_asked(client)[0] and client.reservations() == []
    assert booking["user"] in seen


def test_a_booking_that_has_started_is_on_its_hosts_disk_and_so_at_a_standby(cluster):
    cluster.add_standby_ports(1)
    first, _ = cluster.start_chooser(), cluster.start_chooser()
    cluster.start_reporter("a", "reservable=1")
    client = cluster.client()
    with pytest.warns(RuntimeWarning, match="only the chooser at .* knows of this booking"):
        (booking,) = client.reserve("a", start=time.time() + 1, duration="1h")
    eventually(lambda: booking["id"] in (cluster.folder / "stored-a.json").read_text())
    first.kill()
    assert eventually(client.reservations) == [booking]
    assert client.release(id=booking["id"]) and not client.get_host("a").reserved


@needs_etcd
def test_a_booking_that_cannot_be_stored_is_refused(cluster):
    etcd = Operator(cluster, "--quota-backend-bytes", 1_000_000)
    cluster.start_chooser({"etcd": {"endpoints": [etcd.url], "lease": 20}})
    cluster.start_reporter("a", "reservable=1")
    client = cluster.client()
    etcd.fill()
    for selection in {"host": "a"}, {"count": 1}:
        with pytest.raises(schedload.RefusedError, match="space exceeded"):
            client.reserve(start="+1h", **selection)
    assert client.reservations() == []
    assert client.reserve(count=1) == client.reservations()
