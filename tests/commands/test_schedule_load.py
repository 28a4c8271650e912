"""What docs/from-schedule-load.md promises: the same as Schedule::Load, or different as listed."""

import getpass
import socket

import pytest

import schedload
from schedload._config.settings import parse_service
from schedload._model.addresses import parse_choosers
from tests.daemons import eventually, hello

NO_PROCESS = 2**30


@pytest.mark.parametrize(
    ("dhost", "expected"),
    [
        ("localhost:", [("localhost", 1752)]),
        (":one::two:", [("one", 1752), ("two", 1752)]),
        ("one:1800:,:", [("one", 1800)]),
        ("[::1]:", [("::1", 1752)]),
    ],
)
def test_empty_items_among_the_choosers_are_skipped(dhost, expected):
    assert parse_choosers(dhost, 1752) == expected


@pytest.mark.parametrize(("dhost", "fault"), [(":", "no chooser"), ("fe80:::1", "has a port")])
def test_empty_items_hide_no_fault(dhost, fault):
    with pytest.raises(schedload.UsageError, match=fault):
        parse_choosers(dhost, 1752)


def test_a_port_may_be_the_name_of_a_service(farm, monkeypatch):
    monkeypatch.setattr(socket, "getservbyname", lambda *key: {("sl", "tcp"): farm.ports[0]}[key])
    monkeypatch.setenv("SLCHOOSED_HOST", "127.0.0.1:")
    assert farm.client(dhost=None, port="sl").ping()
    monkeypatch.setenv("SLCHOOSED_PORT", "sl")
    assert farm.client(dhost=None).ping()


@pytest.mark.parametrize("port", ["no-such-service", "a\0b", "caf\udce9", "0", "65536", ""])
def test_a_bad_port_names_both_forms(port):
    with pytest.raises(schedload.UsageError, match="--port must be 1 to 65535 or a name in /etc/"):
        parse_service(port, "--port")


def test_a_host_can_be_tested_against_a_selection(farm):
    farm.add_host("a", class_sim=1, class_lab=0, lab=1, reservable=1, memory=600)
    farm.add_host("b", dynamic={"reserved": "kim"})
    host, reserved = farm.client().hosts()
    for classes in ([], None, "sim", ["gpu", "class_sim"], ["reservable"]):
        assert host.classes_match(classes) is True
    for classes in (["gpu"], "lab"):
        assert host.classes_match(classes) is False
    for match in (None, "memory > 512 and free_cpus", lambda host: host.memory):
        assert host.eval_match(match) is True
    for match in ("memory > 600", "absent > 1", "memory / 0", lambda host: host.get("absent")):
        assert host.eval_match(match) is False
    with pytest.raises(schedload.ExpressionError):
        host.eval_match("sub { 1 }")
    assert host.host_match(classes=["sim"], match="memory", allow_reserved=False)
    assert not host.host_match(classes=["gpu"], match="memory")
    assert not host.host_match(classes=["sim"], match="not memory")
    assert reserved.host_match() and not reserved.host_match(allow_reserved=False)


def test_a_host_and_the_chooser_agree_on_a_field_that_stands_in_for_a_class(farm):
    farm.add_host("a", lic="0.00", rack="r1")
    farm.add_host("b", lic=2, rack=1, by_request=1)
    client = farm.client()
    for name, wanted in {"lic": [], "rack": ["a"], "free_cpus": []}.items():
        matching = [host.hostname for host in client.hosts() if host.classes_match(name)]
        assert matching == client.hostnames(classes=name) == wanted


def test_a_resource_request_gives_back_its_keywords():
    request = schedload.ResourceReq(classes="sim", max_jobs=-0.5)
    assert (request.classes, request.max_jobs, request.favor_host) == (["sim"], -0.5, None)
    assert schedload.ResourceReq().classes == []
    with pytest.raises(AttributeError, match="did you mean match"):
        request.match_cb  # noqa: B018


@pytest.mark.parametrize("fake", [True, False])
def test_with_pid_track_off_a_fixed_load_needs_no_process(farm, fake):
    farm.start_reporter("lab", "pid_track=0", "cpus=1000", fake=fake)
    client = farm.client()

    def held():
        return [(hold["load"], hold["comment"]) for hold in client.holds()]

    farm.run("cmnd_comment", NO_PROCESS, "--host", "lab", "--comment", "scope")
    farm.run("fixed_load", NO_PROCESS, "--host", "lab", "--load", 5)
    farm.run("fixed_load", NO_PROCESS, "--host", "lab", "--load", 300)
    assert held() == [(300, "scope")]
    farm.run("cmnd_comment", NO_PROCESS, "--host", "lab", "--comment", "probe")
    farm.chooser.restart()
    farm.await_hosts("lab")
    assert held() == [(300, "probe")]
    assert client.get_host("lab").adj_load >= 300
    farm.run("fixed_load", NO_PROCESS, "--host", "lab", "--load", 0)
    assert held() == []


def test_with_pid_track_off_only_a_real_host_follows_a_live_process(farm, spawn):
    farm.start_reporter("lab", "pid_track=0", "load_limit=1")
    farm.start_reporter("real", "pid_track=0", fake=False)
    client, process = farm.client(), spawn("sleep", "60")
    for host in ("lab", "real"):
        client.fixed_load(process.pid, load=2, host=host)
    assert client.get_host("real").fixed_load == 2
    process.kill()
    process.wait()
    eventually(lambda: client.get_host("real").fixed_load == 0)
    (row,) = farm.json("loads", "--host", "lab")
    assert (row["pid"], row["fixed_load"]) == (process.pid, 2)
    assert [hold["key"] for hold in client.holds()] == [f"fixed-{process.pid}-lab"]


def test_another_users_untracked_load_is_not_left_in_silence(farm):
    farm.add_host("lab", fake=1, pid_track=0)
    other = farm.wire()
    other.ask({"op": "hello", "version": 1, "role": "client", "user": "kim", "host": "desk"})
    assert other.ask({"op": "fixed_load", "host": "lab", "pid": 7, "load": 1})["op"] == "ok"
    done = farm.run("fixed_load", 7, "--host", "lab", "--load", 0, status=1)
    assert "hold_release fixed-7-lab --user kim" in done.stderr


def test_a_load_limit_of_0_closes_a_host_with_a_warning(farm):
    def warnings():
        return reporter.log.count("WARNING load_limit=0")

    reporter = farm.start_reporter("a", "load_limit=0")
    assert farm.run("best", status=None).returncode
    assert warnings() == 1
    reporter.stop()
    reporter = farm.start_reporter("b", settings={"fields": {"load_limit": 2}})
    farm.run("set_stored", "load_limit=1", "--host", "b")
    assert warnings() == 0
    reporter.reload("fields: {load_limit: 0}")
    assert warnings() == 1
    for count, command in enumerate(("set_const", "set_stored"), 2):
        farm.run(command, "load_limit=0", "--host", "b")
        assert warnings() == count
    reporter.reload("fields: {}")
    farm.run("set_stored", "rack=1", "--host", "b")
    assert warnings() == 3
    reporter.restart()
    eventually(lambda: warnings() == 4)


def test_reservations_differ_as_listed(farm):
    farm.start_reporter("a", "reservable=1", "cpus=4")
    client = farm.client()
    client.reserve("a", comment="first")
    reserved = client.get_host("a").reserved
    assert reserved.startswith(f"{getpass.getuser()} at ") and reserved.endswith(" first")
    farm.run("reserve", "--host", "a", "--comment", "-second")
    assert client.get_host("a").reserved == "second"
    assert (client.cpus(), client.cpus(allow_reserved=True)) == (0, 4)
    assert "by reserve" in farm.run("set_stored", "reserved=", "--host", "a", status=2).stderr


def test_holds_differ_as_listed(farm):
    farm.add_host("a", cpus=8, load_limit=2)
    assert farm.run("jobs").stdout == "2\n"
    for key in ("z", "y"):
        farm.run("best", "--hold-key", key, "--hold-time", "1h")
    farm.run("best_or_none", "--hold-key", "polling", status=1)
    assert [hold["key"] for hold in farm.json("holds")] == ["z", "y"]


def test_listings_differ_as_listed(farm):
    process = {"pid": 77, "user": "kim", "pctcpu": 90, "command": "sim"}
    farm.wire().ask(
        hello("a", archname="x86_64", osname="linux", osvers="6.1") | {"processes": [process]}
    )
    farm.add_host("B")
    assert farm.run("hostnames").stdout == "a B\n"
    lines = farm.run("holds", program="rhosts").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["HOST", "a", "B", "USER"]
    assert lines[1].split()[-1] == "x86_64-linux-6.1"
    assert farm.run("loads", "--kill", 0).stdout.startswith("ssh a kill -0 77 ")


def test_reporters_differ_as_listed(farm, spawn):
    farm.start_reporter("lab")
    farm.start_reporter("real", fake=False)
    client = farm.client()
    lab, real = client.hosts()
    assert (lab.cpus, lab.get("max_clock"), lab.get("osname")) == (1, None, None)
    assert real.physical_cpus < real.cpus
    for host in ("lab", "real"):
        assert "no process" in farm.run("fixed_load", NO_PROCESS, "--host", host, status=1).stderr
    pid = spawn("sleep", "60").pid
    client.fixed_load(pid, host="lab")
    assert (client.get_host("lab").adj_load, client.get_host("lab").fixed_load) == (1, 0)
    farm.run("cmnd_comment", pid, "--host", "lab", "--comment", "x", status=1)


def test_slrsh_takes_from_all_hosts_and_names_each_once(farm):
    for name in "abc":
        farm.add_host(name)
    done = farm.run("--hosts", "-a,b", program="slrsh", input="hosts HOSTS\n")
    assert done.stdout == "Hosts: b c\n"


@pytest.mark.parametrize(
    ("method", "keyword"),
    [
        ("jobs", "max_jobs"),
        ("hold_release", "hold_key"),
        ("fixed_load", "req_pid"),
        ("idle_host_names", "by_pctcpu"),
    ],
)
def test_the_library_refuses_the_keywords_that_are_gone(cluster, method, keyword):
    with pytest.raises((TypeError, schedload.UsageError), match=keyword):
        getattr(cluster.client(), method)(**{keyword: 1})
