"""`Client`, and `AsyncClient` under trio and asyncio. test_library.py and jobs/ have more."""

import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import schedload
from schedload import ResourceReq
from tests.daemons import PATIENCE, eventually, hello

pytestmark = pytest.mark.usefixtures("each_client")


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def waiters(client):
    return [row["comment"] for row in client.holds() if row["state"] == "waiting"]


def test_it_has_every_call_of_client_with_the_same_parameters(cluster):
    client = cluster.client()
    for name, method in inspect.getmembers(schedload.Client, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            twin = getattr(type(getattr(client, "_inner", client)), name)
            assert inspect.signature(twin).parameters == inspect.signature(method).parameters
            assert twin.__doc__ or name == "__init__"


def test_listings_and_changes(farm):
    farm.start_reporter("a", "cpus=8", "reservable=1", "gpus=1")
    client = farm.client()
    client.set_const("a", class_sim=1)
    (booking,) = client.reserve("a", "mine", "1h", if_free=True)
    assert [row["id"] for row in client.reservations()] == [booking["id"]]
    assert client.best_or_none() is None and client.best(mine=True, hold_key="k") == "a"
    client.hold_renew("k", "1h")
    client.hold_release("k", "ok")
    assert client.release("a") and not client.release("a")
    client.drain("a", wait=5)
    assert client.explain()["outcome"] == "not_now"
    client.undrain("a")
    assert client.idle_host_names(classes="sim") == ["a"] * 8
    assert (len(client.gpus()), client.counters(), client.ps(), client.history()) == (1, [], [], [])
    assert "drain" in {row["event"] for row in eventually(lambda: client.history(events=True))}
    client.fixed_load(os.getpid(), load=3, host="a")
    assert client.jobs() == 5
    client.fixed_load(os.getpid(), load=0, host="a")
    with pytest.raises(schedload.RefusedError, match="no job or batch"):
        client.wait("nothing")


def test_with_tls_and_a_listing_of_many_frames(secure):
    fields = {f"field{number}": "x" * 100 for number in range(50)}
    for number in range(40):
        secure.wire().ask(hello(f"h{number}", **fields) | {"token": secure.tokens["reporter"]})
    client = secure.cluster.client(token=secure.slcreds("add", "ci"))
    with client.hold():
        assert [host.field49 for host in client.hosts()] == ["x" * 100] * 40
    with pytest.raises(schedload.AuthError):
        secure.cluster.client(token="slt_" + "x" * 43).ping()
    with pytest.raises(schedload.AuthError, match="not trusted"):
        secure.cluster.client(tls_ca="system").ping()


def test_a_chooser_that_is_down_or_frozen_is_named(cluster):
    with pytest.raises(schedload.UnavailableError, match="Connection refused"):
        cluster.client().ping()
    cluster.start_chooser().freeze()
    with pytest.raises(schedload.UnavailableError, match="did not answer in time"):
        cluster.client(timeout=0.1).ping()


def test_a_wait_and_a_hold_move_to_the_standby(cluster, pool):
    cluster.add_standby_ports(1)
    first, _ = cluster.start_chooser(), cluster.start_chooser()
    cluster.start_reporter("a", "cpus=1")
    client, standby = cluster.client(), cluster.client(dhost=cluster.dhost.split(",")[1])
    eventually(standby.hostnames)
    with client.hold(cpus=1):
        waiting = pool.submit(client.hold, wait=PATIENCE, comment="next", gpus=0)
        eventually(lambda: waiters(client) == ["next"])
        first.kill()
        eventually(lambda: len(standby.holds()) == 2)
    assert waiting.result(PATIENCE).hostname == "a"


def test_closing_ends_the_waits_of_others_and_the_holds(farm, pool):
    farm.add_host("a", 1)
    client, watcher = farm.client(), farm.client()
    watcher.best(hold_time="1h")
    waiting = pool.submit(client.hold, wait=True, comment="w")
    eventually(lambda: waiters(watcher))
    client.close()
    with pytest.raises(schedload.UsageError, match="closed"):
        waiting.result(PATIENCE)
    eventually(lambda: not waiters(watcher))


def test_a_function_waits_for_a_host_that_it_will_accept(farm, pool):
    farm.add_host("a", 8)
    b, client, asked = farm.add_host("b", 2), farm.client(), threading.Event()

    def is_ready(host):
        asked.set()
        return host.get("ready")

    waiting = pool.submit(client.hold, match=is_ready, wait=PATIENCE)
    assert asked.wait(PATIENCE)
    b.send({"op": "report", "dynamic": {"ready": 1}})
    assert waiting.result(PATIENCE).hostname == "b"


def test_a_waiter_with_a_function_follows_its_answers_and_keeps_its_place(farm, pool):
    hosts = {name: farm.add_host(name, 1, dynamic={"ok": int(name == "a")}) for name in "ab"}
    client, seen = farm.client(), []
    holds = {name: client.hold(host=name) for name in hosts}

    def rating(host):
        seen.append((host.hostname, host.ok))
        return 1 if host.ok else None

    first = pool.submit(client.schedule, [ResourceReq(rating=rating)], wait=60, comment="first")
    eventually(lambda: waiters(client) == ["first"])
    # A request that is sent again loses its time in transit, so give it a clear lead.
    eventually(lambda: any(hold.get("waited", 0) > 1 for hold in client.holds()))
    second = pool.submit(client.hold, host="b", wait=60, comment="second")
    eventually(lambda: waiters(client) == ["first", "second"])
    for name, host in hosts.items():
        host.send({"op": "report", "dynamic": {"ok": int(name == "b")}})
    # By its next listing after that, it has asked again.
    eventually(lambda: seen.count(("b", 1)) > 1 and len(waiters(client)) == 2)
    holds["a"].release()
    holds["b"].release()
    with first.result(PATIENCE) as hold:
        assert hold.hostname == "b" and waiters(client) == ["second"]
    assert second.result(PATIENCE).hostname == "b"


def test_a_wait_with_a_function_runs_out_or_is_impossible(farm):
    farm.add_host("a", 4)
    client = farm.client()
    with pytest.raises(schedload.NoHostError, match="accepted no host") as caught:
        client.best(match=lambda host: False, wait=0.1)
    assert not isinstance(caught.value, schedload.NoMatchError)
    with pytest.raises(schedload.NoMatchError):
        client.hold(match=lambda host: True, cpus=5, wait=True)
    assert client.best(match=lambda host: True, host=["a"], wait=1) == "a"

    async def never_awaited(host):
        return False

    with pytest.raises(schedload.UsageError, match="plain function"):
        client.best(match=never_awaited)


@pytest.mark.parametrize("call", ["best", "hold"])
def test_an_exception_in_a_function_reaches_the_caller_and_leaves_no_hold(farm, call):
    """The second time, room comes free just before it raises, so a grant is on its way."""
    farm.add_host("a", 1)
    client, other, calls = farm.client(), schedload.Client(farm.dhost), []
    with pytest.raises(ZeroDivisionError):
        getattr(client, call)(match=lambda host: 1 / 0)

    def frees_the_host_and_raises(host):
        calls.append(host)
        if len(calls) == 1:
            return True
        taken.release()
        eventually(lambda: [row["state"] for row in other.holds()] == ["held"])
        raise OSError("from the function")

    with other, other.hold() as taken:
        with pytest.raises(OSError, match="from the function"):
            getattr(client, call)(match=frees_the_host_and_raises, wait=60, hold_time="1h")
        assert other.holds() == []
