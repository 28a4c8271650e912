import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import pytest

import schedload
from schedload import ResourceReq
from schedload._model import keywords
from tests.daemons import eventually

OWNER = """
import os, sys, time, schedload
hold = schedload.Client().hold()
if os.fork() == 0:
    hold.release()
    time.sleep(600)
print("held", flush=True)
sys.stdin.readline()
print("lost", hold.lost, flush=True)
"""
# It reads its grant only once the heartbeat thread has had time to beat again.
SLOW_WAITER = """
import sys, time, schedload
from schedload._client.blocking import block
def stall(frame):
    if sys.stdin.readline():
        time.sleep(0.7)
api = schedload.Client()._api
print("lost", block(api.is_lost(block(api.hold({"wait": 60}, stall)))), flush=True)
"""
BURNER = """
import hashlib, threading
def burn():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
for _ in range({threads}):
    threading.Thread(target=burn).start()
"""


def test_the_public_names():
    names = {name for name in dir(schedload) if name[0] != "_" and getattr(schedload, name)}
    assert sorted(names - {"dask"}) == [name for name in schedload.__all__ if name[0] != "_"]


@pytest.mark.usefixtures("each_client")
def test_picks_and_errors(farm, monkeypatch):
    farm.add_host("a", 1, class_sim=1, dynamic={"mem_free": 2**34})
    monkeypatch.setenv("SLCHOOSED_HOST", farm.dhost)
    assert schedload.best(classes=["sim"], match="mem_free > 8*GB", hold_time="1h") == "a"
    assert schedload.best_or_none() is None
    client = farm.client()
    with pytest.raises(schedload.NoHostError) as failure:
        client.best(cpus=1)
    assert "nearest miss: a" in failure.value.explanation
    for error, request in [
        (schedload.NoMatchError, {"classes": "gpu"}),
        (schedload.ExpressionError, {"match": "cpus.x"}),
        (schedload.UsageError, {"clases": ["sim"]}),
        (schedload.UsageError, {"mem": -1}),
        (schedload.UsageError, {"mem": object()}),
    ]:
        with pytest.raises(error):
            client.hold(**request)
    assert client.ping() and len(client.holds()) == 1


@pytest.mark.parametrize("form", [str, Path, os.fsencode])
def test_files_may_be_named_by_any_form_of_path(farm, tmp_path, form):
    (tmp_path / "farm.yaml").write_text(f"dhost: {farm.dhost}")
    with schedload.Client(config=form(tmp_path / "farm.yaml")) as client:
        assert client.ping()
    with pytest.raises(schedload.UsageError, match=f" {tmp_path}/missing.crt"):
        schedload.Client(tls_ca=form(tmp_path / "missing.crt"))


@pytest.mark.usefixtures("each_client")
def test_none_is_like_no_keyword_except_for_favor_host(farm):
    farm.add_host("a", 64)
    farm.add_host(socket.gethostname(), 2, dynamic={"report_load": 0.5, "total_pctcpu": 25})
    client = farm.client()
    nothing = dict.fromkeys(keywords.PUBLIC.keys() - {"favor_host"})
    assert client.explain(**nothing)["hostname"] == socket.gethostname()
    assert client.best(**nothing, favor_host=None) == client.hold(**nothing).hostname == "a"


@pytest.mark.usefixtures("each_client")
def test_functions_run_in_the_caller(farm):
    for name, cpus in [("a", 2), ("b", 4), ("c", 8)]:
        farm.add_host(name, cpus)
    client = farm.client()
    assert client.best(match=lambda host: host.cpus < 8, hold_time=0) == "b"
    smallest_first = {"rating": lambda host: host.cpus, "match": "cpus > 2", "cpus": 4}
    assert [client.best_or_none(**smallest_first) for _ in range(4)] == ["b", "c", "c", None]
    assert client.hostnames(match=lambda host: host["free_cpus"]) == ["a"]
    assert client.best_or_none(match=lambda host: False) is None


@pytest.mark.usefixtures("each_client")
def test_hosts(farm):
    farm.start_reporter("a", "cpus=8", "physical_cpus=4", "class_sim=1", "x=1")
    client = farm.client()
    client.set_stored("a", x=2)
    with client.hold(cpus=3) as hold:
        host = client.get_host("A")
    assert (host.x, host["x"], host.const["x"], host.stored["x"]) == (2, 2, 1, 2)
    assert (host.get("y", 5), host.exists("y"), hasattr(host, "y")) == (5, False, False)
    assert (host.free_cpus, host.cpus_slash, host.top_processes) == (5, "4/8", [])
    assert host.rating_text == f"{host.rating:.2f}" == host.fields()["rating_text"]
    assert [one["key"] for one in host.holds] == [hold.key]
    assert client.get_host("nowhere") is None
    assert (client.cpus(), client.jobs(), client.classes(), client.capacity(cpus=3)) == (
        8,
        8,
        ["sim"],
        2,
    )


@pytest.mark.usefixtures("each_client")
def test_schedule_takes_a_host_and_a_licence_together(farm):
    farm.add_host("a", 8, gpus=2)
    farm.start_reporter("licence", "by_request=1", "class_vcs=1", "load_limit=1")
    client, both = farm.client(), [ResourceReq(gpus=1), ResourceReq(classes=["vcs"])]
    with ThreadPoolExecutor() as pool, client.schedule(both) as first:
        assert (first.hostnames, first.gpus) == (["a", "licence"], [[0], []])
        second = pool.submit(client.schedule, both, wait=60)
        eventually(lambda: len(client.holds()) == 2)
        assert client.get_host("a").adj_load == 1
        first.release()
        assert second.result().hostnames == ["a", "licence"]
    client.close()
    assert farm.client().holds() == []


@pytest.mark.usefixtures("each_client")
def test_threads_share_a_client(farm):
    farm.add_host("a", 2, load_limit=2)
    client, inside = farm.client(), set()

    def work(number):
        with client.hold(wait=60):
            inside.add(number)
            together = len(inside)
            client.ping()
            inside.remove(number)
        return together

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(work, range(80))) <= 2
    assert client.holds() == []


def start_owner(farm, spawn):
    owner = spawn(
        sys.executable, "-c", OWNER, env=farm.environment(), stdin=PIPE, stdout=PIPE, text=True
    )
    assert owner.stdout.readline() == "held\n"
    return owner


def test_an_owned_hold_ends_with_its_owner_whatever_its_children_do(cluster, spawn):
    cluster.start_chooser("owner_silence: 1h")
    cluster.add_host("a")
    owner, client = start_owner(cluster, spawn), cluster.client()
    assert len(client.holds()) == 1
    owner.kill()
    eventually(lambda: client.holds() == [])


def test_an_owner_that_was_silent_learns_that_its_hold_lapsed(cluster, spawn):
    cluster.start_chooser("owner_silence: 3s")
    cluster.add_host("a")
    owner, client = start_owner(cluster, spawn), cluster.client()
    owner.send_signal(signal.SIGSTOP)
    eventually(lambda: client.holds() == [])
    owner.stdin.write("\n")
    owner.stdin.flush()
    owner.send_signal(signal.SIGCONT)
    assert owner.stdout.readline() == "lost True\n"


def test_a_waiter_that_was_silent_learns_that_its_grant_lapsed_unread(cluster, spawn):
    cluster.start_chooser("owner_silence: 3s")
    cluster.add_host("a", 1)
    client = cluster.client()
    with client.hold():
        argv = sys.executable, "-c", SLOW_WAITER
        waiter = spawn(*argv, env=cluster.environment(), stdin=PIPE, stdout=PIPE, text=True)
        eventually(lambda: len(client.holds()) == 2)
        waiter.send_signal(signal.SIGSTOP)
    eventually(lambda: client.holds() == [])
    waiter.send_signal(signal.SIGCONT)
    assert waiter.communicate("\n", timeout=30)[0] == "lost True\n"


@pytest.mark.usefixtures("each_client")
def test_hold_time_caps_an_owned_hold(farm):
    farm.add_host("a")
    client = farm.client()
    capped, lasting = client.hold(hold_time=0.1), client.hold()
    eventually(lambda: capped.lost)
    assert not lasting.lost


def test_an_attached_job_is_not_counted_twice(farm, spawn):
    farm.start_reporter("a", fake=False)
    client, burner = farm.client(), spawn(sys.executable, "-c", BURNER.format(threads=4))
    with client.hold(cpus=4) as hold:
        hold.attach(burner.pid)
        # Other tests load this machine too, so compare the charge with what is measured.
        eventually(
            lambda: (
                (host := client.get_host("a")).report_load >= 4
                and host.adj_load < host.report_load + 1
            )
        )
        burner.kill()
        burner.wait()
        with pytest.raises(schedload.RefusedError):
            hold.attach(burner.pid)


def test_same_keeps_slots_in_one_rack_from_the_flag_and_the_library(farm):
    for name in ("a1", "b1", "b2"):
        farm.add_host(name, 2, rack=name[0])
    flags = ["--count", 3, "--same", "rack"]
    assert farm.run("best", *flags, "--hold-time", 0).stdout.split() == ["b1", "b2", "b1"]
    assert farm.run("capacity", "--cpus", 1, *flags).stdout == "1\n"
    assert (
        "5 slots with the same rack" in farm.run("explain", "--count", 5, "--same", "rack").stdout
    )
    client = farm.client()
    with client.hold(count=4, same="rack") as hold:
        assert set(hold.hostnames) == {"b1", "b2"}
        waiter = farm.spawn("hold", *flags, "--wait", "5m")
        eventually(lambda: len(client.holds()) == 2)
    assert {line.split()[0] for line in waiter.communicate()[0].splitlines()} == {"b1", "b2"}
