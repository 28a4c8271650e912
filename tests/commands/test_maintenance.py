"""Changing many hosts at once, and hosts that are down."""

import time
from contextlib import closing

import pytest

import schedload
from tests.daemons import BIN, PATIENCE, eventually
from tests.tools.terminal import Terminal


def drained(client):
    return [host.hostname for host in client.hosts(all=True) if host.get("drained")]


def shut_down(client, name, wire):
    wire.close()
    eventually(lambda: not client.get_host(name))


@pytest.mark.parametrize(
    "hosts", ["node01,node02,gpu3", "node[01-02],gpu3", "node01, NODE02 gpu3,node01"]
)
def test_a_list_or_a_range_changes_and_selects_each_host(farm, hosts):
    for name in ("node01", "node02", "node03", "gpu3"):
        farm.add_host(name)
    assert farm.run("drain", "hostnames", "--host", hosts).stdout == "gpu3 node01 node02\n"
    client = farm.client()
    assert drained(client) == ["gpu3", "node01", "node02"]
    client.undrain(["node01", "gpu[3]"])
    assert drained(client) == ["node02"]
    assert client.best(host={"node02", "gpu3"}) == "gpu3"


def test_every_name_is_checked_before_any_host_is_changed(farm):
    farm.add_host("node01")
    refusal = farm.run("drain", "--host", "node[01-03]", status=1).stderr
    assert "unknown hosts node02, node03" in refusal
    assert "did you mean node01?" in farm.run("drain", "--host", "node01,nod01", status=1).stderr
    assert "and 99979 more" in farm.run("drain", "--host", "node[01-100000]", status=1).stderr
    assert "too long" in farm.run("drain", "--host", "n[1-99999]." + "x" * 40, status=2).stderr
    assert "is empty" in farm.run("drain", "--host", ",", status=2).stderr
    assert drained(farm.client()) == []


def test_each_host_that_fails_is_reported_and_the_others_are_changed(farm):
    for name in "ad":
        farm.start_reporter(name, "reservable=1", "pid_track=0", wait=False)
    client = farm.client()
    farm.add_host("b", reservable=1)
    shut_down(client, "c", farm.add_host("c"))
    farm.await_hosts("a", "d")
    for change in "set_stored x=1", "set_const y=1", "allow_class sim", "fixed_load 7", "reserve":
        lines = farm.run(*change.split(), "--host", "a,b,c,d", status=1).stderr.splitlines()
        assert [line[:3] for line in lines if "note:" not in line] == ["rsc", "b: ", "c: "]
        assert "rschedule: 2 of 4 hosts failed" in lines
    changed = "x and y and class_sim and adj_load == 1 and reserved"
    assert client.hostnames(match=changed) == ["a", "d"]
    assert "b was not reserved" in farm.run("release", "--host", "a,b,d").stderr
    farm.run("health", "--reset", "--host", "a,b,c")


def test_a_user_who_may_not_drain_is_told_once(secure):
    for name in "ab":
        secure.cluster.start_reporter(name, wait=False)
    secure.cluster.await_hosts("a", "b")
    refusal = secure.cluster.run("drain", "--host", "a,b", status=5).stderr
    assert refusal == "rschedule: only an administrator may drain a host\n"


def test_a_host_that_is_down_shows_since_when_and_why_even_after_a_restart(farm):
    reporter = farm.start_reporter("a", "class_sim=1", "cpus=8")
    farm.add_host("up")
    farm.run("drain", "--host", "a", "--for", "2h", "--comment", "new disk")
    client, before = farm.client(), time.time()
    reporter.kill()
    eventually(lambda: not client.get_host("a"))
    farm.chooser.restart()
    farm.add_host("up")
    assert [row["hostname"] for row in farm.json("hosts")] == ["up"]
    down, up = farm.json("hosts", "--all")
    assert (down["down"], up["down"], down["cpus"]) == (True, False, 8)
    assert before <= down["down_since"] <= time.time() and down["drained"].endswith("new disk")
    for words in ["rhosts", "--all"], ["rtop"], ["rschedule", "status"]:
        shown = farm.run(*words[1:], program=words[0]).stdout.lower()
        line = next(line for line in shown.splitlines() if line.startswith("a "))
        assert "down since 20" in line and "new disk (until 20" in line
    (host,) = client.hosts(all=True, classes="sim")
    assert host.down and host.drained_by and host.hostname == "a"
    assert [host.hostname for host in client.hosts(all=True, match="down")] == ["a"]
    assert farm.json("hosts", "--all", "--sort", "rating")[0]["hostname"] == "up"
    farm.run("best", "--class", "sim", status=1)
    assert "Nothing broken, 0 warnings" in farm.run("doctor").stdout


def test_forget_removes_a_host_only_if_it_is_down(farm):
    client = farm.client()
    farm.add_host("up")
    wire = farm.add_host("old", class_sim=1)
    client.drain("old", start="+1d")
    shut_down(client, "old", wire)
    with pytest.raises(schedload.RefusedError, match=r"1 of 2 hosts failed\nup: up is up"):
        client.forget("old,up")
    farm.run("best", "--class", "sim", status=3)
    farm.chooser.restart()
    assert "give it 30 s" in farm.run("forget", "--host", "up", status=1).stderr
    assert [row["hostname"] for row in farm.json("status")["hosts"]] == ["up"]
    assert client.reservations() == []


def test_forget_takes_a_hosts_old_short_name_and_says_which_bookings_go(farm):
    client = farm.client()
    shut_down(client, "node1", farm.add_host("node1", reservable=1))
    (booking,) = client.reserve("node1", start="+1d")
    farm.add_host("node1.example.com")
    assert booking["id"] in farm.run("forget", "--host", "node1,").stderr
    assert [host.hostname for host in client.hosts(all=True)] == ["node1.example.com"]


def test_a_booked_drain_starts_by_itself_and_wait_returns_when_its_hosts_are_idle(farm):
    client = farm.client()
    for name in "ab":
        farm.add_host(name)
    client.best(host="b", hold_key="k", hold_time="1h")
    waiting = farm.spawn("drain", "--host", "a,b", "--from", "+2s", "--wait")
    eventually(lambda: drained(client) == ["a", "b"])
    assert "still waiting for b" in farm.run("drain", "--wait", 0, "--host=b", status=1).stderr
    farm.chooser.restart()
    farm.run("drain", "--wait", 0.5, "--host=b", status=1)
    assert waiting.poll() is None
    client.hold_release("k")
    assert waiting.wait(PATIENCE) == 0


def test_on_a_terminal_a_drain_says_which_hosts_it_waits_for(farm):
    farm.start_reporter("a")
    hold = farm.client().hold()
    argv = [BIN / "rschedule", "drain", "--host=a", "--wait"]
    with closing(Terminal(argv, farm.environment())) as terminal:
        terminal.expect("waiting for a")
        hold.release()
        assert terminal.exit_status() == 0


def test_wait_fails_if_the_drain_ends_first(farm):
    farm.add_host("a")
    client = farm.client()
    with client.hold(), pytest.raises(schedload.RefusedError, match="has ended before its jobs"):
        client.drain("a", duration=0.5, wait=True)
