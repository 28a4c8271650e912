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


def when_it_comes_true(client, is_reserved):
    def look():
        host = client.get_host("a")
        return host and bool(host.reserved) == is_reserved and time.time()

    return eventually(look)


@pytest.mark.parametrize("store", STORES)
def test_a_booking_starts_and_ends_by_itself_across_kills_of_both_daemons(cluster, store):
    """Neither is early. That neither is late is tested on the virtual clock."""
    daemons = start_chooser(cluster, store), cluster.start_reporter("a", "reservable=1")
    client = cluster.client()
    (booking,) = client.reserve("a", start="+4s", duration=12)
    for is_reserved, moment in (True, booking["from"]), (False, booking["until"]):
        for daemon in daemons:
            daemon.kill()
        for daemon in daemons:
            daemon.start()
        assert when_it_comes_true(client, is_reserved) >= moment
    assert client.reservations() == []


def test_a_booking_that_has_started_is_on_its_hosts_disk_and_so_at_a_standby(cluster):
    cluster.add_standby_ports(1)
    first, _ = cluster.start_chooser(), cluster.start_chooser()
    cluster.start_reporter("a", "reservable=1")
    client = cluster.client()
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
