"""What one peer does wrong must end with that peer."""

import math
import random
import resource
import socket
from contextlib import suppress

import msgpack
import psutil
import pytest
import trio
import trio.testing

import schedload
from schedload._chooser.config import Settings
from schedload._chooser.ops.table import OPERATIONS
from schedload._chooser.server import Server
from schedload._chooser.service import Service
from schedload._model.errors import ProtocolError
from schedload._model.keywords import WIRE_HOLD, WIRE_PART
from schedload._system.link import FRAME_SECONDS, Link
from tests.daemons import eventually, hello

CLIENT = {"op": "hello", "version": 1, "role": "client", "user": "tester"}


def framed(value):
    body = msgpack.packb(value)
    return len(body).to_bytes(4) + body


def test_a_bad_hello_gets_an_error_on_that_connection_only(farm):
    farm.add_host("good")
    for data, message in [
        (b"GET / HTTP/1.1\r\n\r\n", "past the limit"),
        (b"\xff\xff\xff\xff", "past the limit"),
        (b"\0\0\0\2\xc1\xc1", "not msgpack"),
        (framed([1]), "must be a map"),
        (framed({"op": "hello", 1: 2}), "text keys"),
        (framed({"op": "report"}), "must be a hello"),
        (framed(hello("a") | {"version": 2}), "speaks version 1"),
        (framed(hello("a") | {"role": None}), "role must be"),
        (framed(hello("a") | {"const": {"cpus": 1}}), "hostname"),
        (framed(hello("a") | {"const": {"hostname": "a"}}), "cpus"),
        (framed(hello("a") | {"const": 5}), "const must be a map"),
        (framed(hello("a") | {"topology": [1]}), "topology"),
        (framed(hello("a") | {"gpu_processes": 5}), "gpu_processes must be a list"),
        (framed(hello("a") | {"gpu_processes": [{"gpu": 0}]}), "pid"),
        (framed(hello("a") | {"gpu_processes": [{"gpu": 0, "pid": 1, "jobs": [[]]}]}), "jobs"),
        (framed(hello("a") | {"faults": ["f"], "fault_codes": "gpu"}), "fault_codes"),
        (framed(hello("a") | {"faults": [], "fault_codes": ["gpu"]}), "fault_codes"),
        (framed(hello("a") | {"sensed": ["f"]}), "sensed must be a map"),
        (framed(hello("a") | {"sensed": {"f": -1}}), "a reading's age"),
        (framed(hello("a", interval=61)), "interval"),
        (framed(hello("a", cpus=0)), "cpus"),
        (framed(hello("a", load_limit="lots")), "load_limit"),
        (framed(hello("-oProxyCommand")), "hostname"),
        (framed(hello("a", address="x;y")), "address"),
        (framed(hello("a", dynamic={f"f{n}": 1 for n in range(1001)})), "1000"),
    ]:
        wire = farm.wire()
        wire.socket.sendall(data)
        assert message in wire.receive()["message"]
        assert wire.receive() is None
    assert farm.client().hostnames() == ["good"]


def test_a_bad_report_is_refused_by_name_and_leaves_other_hosts_alone(farm):
    farm.add_host("good")
    wire = farm.add_host("bad", 64)
    assert (
        "report_load" in wire.ask({"op": "report", "dynamic": {"report_load": math.nan}})["message"]
    )
    assert farm.client().best() == "good"


def test_a_second_claim_to_a_name_is_refused_and_a_restart_is_not(farm):
    first = farm.start_reporter("a", "cpus=3")
    assert "another reporter is live" in farm.wire().ask(hello("A"))["message"]
    assert "second reporter for A" in farm.run("status").stdout
    assert farm.client().get_host("a").cpus == 3
    first.restart()
    eventually(lambda: farm.chooser.log.count("a joined") == 2)
    # A machine that rebooted leaves a connection that nobody has closed.
    stale = farm.wire()
    stale.ask(hello("b", 1) | {"id": "same"})
    assert farm.wire().ask(hello("b", 2) | {"id": "same"})["op"] == "welcome"
    assert (stale.receive(), farm.client().get_host("b").cpus) == (None, 2)


def test_a_client_that_never_reads_costs_little_and_delays_nobody(farm):
    farm.add_host("a", **{f"f{number}": "x" * 1000 for number in range(100)})
    memory = psutil.Process(farm.chooser.pid).memory_info
    before, wire = memory().rss, farm.wire()
    wire.socket.settimeout(1)
    with suppress(TimeoutError):
        wire.socket.sendall(framed(CLIENT) + framed({"op": "hosts"}) * 20_000)
    client = farm.client()
    assert all(client.best() == "a" for _ in range(500))
    assert memory().rss - before < 20 * 2**20


def test_holds_expire_under_steady_traffic(farm):
    wire, client = farm.add_host("a"), farm.client()
    client.best(hold_time=0.3)

    def is_expired():
        wire.socket.sendall(framed({"op": "report", "dynamic": {"x": 1}}) * 2000)
        return not client.holds()

    eventually(is_expired)


def test_past_its_descriptors_the_chooser_warns_once_and_recovers(cluster):
    chooser = cluster.start_chooser(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (50, 100))
    )
    assert resource.prlimit(chooser.pid, resource.RLIMIT_NOFILE) == (100, 100)
    cluster.add_host("a")
    crowd = [cluster.wire() for _ in range(150)]
    answer = crowd[-1].ask(CLIENT)
    assert "its limit" in answer["message"] and answer["cause"] == "connection_limit"
    for wire in crowd:
        wire.close()
    assert eventually(cluster.client().best) == "a"
    assert chooser.log.count("WARNING refusing") + chooser.log.count("WARNING cannot accept") == 1


def test_an_oversized_request_is_refused_before_it_is_sent(farm):
    with pytest.raises(schedload.UsageError, match="too large"):
        farm.client().best(comment="x" * 3 * 2**20)


def test_no_fuzzed_request_causes_an_internal_error(farm):
    farm.start_reporter("a", "cpus=4", "reservable=1", "gpus=1")
    chance, wire = random.Random(11), farm.wire()
    wire.ask(CLIENT)
    likely = [1, 0, 2, "a", "k", True, "cpus", "pack", "fastest", "ok", "fine"]
    odd = [
        None,
        -1,
        2**63,
        1e308,
        math.nan,
        "",
        "x" * 200,
        b"x",
        [],
        ["a"],
        [[1]],
        {},
        {"a": 1},
        [{}],
    ]
    others = "key user rank pid outcome elapsed fields form since limit load duration"
    others += " holds pending results slots exclusive age epoch"
    names = [*WIRE_HOLD.keys() - {"wait"}, *WIRE_PART, *others.split()]

    def some(count):
        return {
            chance.choice(sorted(names)): chance.choice(chance.choice([likely, likely, odd]))
            for _ in range(count)
        }

    answers = set()
    for _ in range(4000):
        slot = {"host": "a"} | some(1)
        usual = {"host": "a", "key": "k", "session": "s", "job": "j", "pid": 1, "parts": [some(2)]}
        usual |= {"holds": [{"hold_key": "h", "slots": [slot]} | some(1)], "results": [slot]}
        op = chance.choice([*OPERATIONS, *["pick", "explain", "beat"] * 4])
        answer = wire.ask(usual | some(chance.randint(0, 3)) | {"op": op})
        assert answer, farm.chooser.log
        answers.add(answer.get("code", "ok"))
    assert answers >= {"ok", "usage", "refused", "no_match"}


async def test_silence_before_the_hello_is_cut_off(nursery, autojump_clock):
    ours, theirs = socket.socketpair()
    plain = trio.SocketStream(trio.socket.from_stdlib_socket(theirs))
    link = Link(plain)
    server = Server(Service(Settings(), nursery))
    with ours, theirs, pytest.raises(ProtocolError, match="no hello arrived in 20 s"):
        await server._converse(plain, link, trio.CancelScope(), "::1")
    assert trio.current_time() == 20


async def test_half_a_frame_and_then_silence_is_an_error_but_silence_alone_is_not(autojump_clock):
    ours, theirs = trio.testing.memory_stream_pair()
    link = Link(theirs)
    with trio.move_on_after(1000):
        await link.receive()
    await ours.send_all(framed({"op": "report"})[:6])
    with pytest.raises(ProtocolError, match="half a frame"):
        await link.receive()
    assert trio.current_time() == 1000 + FRAME_SECONDS


@pytest.mark.parametrize("extra", [{"fields": None}, {"fields": {"cause": 1}}, {"parts": 5}])
def test_a_reporter_that_refuses_in_an_odd_frame_stops_nothing(farm, extra):
    reporter, client = farm.wire(), farm.wire()
    assert reporter.ask(hello("odd") | {"capabilities": ["admin"]})["op"] == "welcome"
    client.ask(CLIENT)
    for request, outcome in (
        ({"op": "set_stored", "fields": {"a": 1}}, ("error", "no")),
        ({"op": "drain"}, ("ok", None)),
    ):
        client.send(request | {"host": "odd"})
        reporter.send({"op": "failed", "id": reporter.receive()["id"], "message": "no"} | extra)
        answer = client.receive()
        assert answer and (answer["op"], answer.get("message")) == outcome
