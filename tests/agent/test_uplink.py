"""The link to a chooser, over streams in memory and on a virtual clock."""

import itertools

import pytest
import trio
import trio.testing

from schedload._system.link import Link, LinkClosed
from schedload._version import __version__
from schedload._wire import MAX_HELLO, REVISION, encode
from schedload_agent import _uplink
from schedload_agent._collectors.filesystems import Filesystem, report_filesystem
from schedload_agent._collectors.sensors import Sensor, report_sensor
from schedload_agent._collectors.worker_thread import WorkerThread
from schedload_agent._state import HostState, Rank, Source
from schedload_agent._uplink import Chooser, Uplink
from tests.agent.stand_in import WELCOME

LOAD = Source("dynamic", Rank.MEASURED, "load")
SENSOR, OTHER_SENSOR = (Source("dynamic", Rank.SENSED, name) for name in "ab")


class Network:
    def __init__(self, nursery):
        self.state = HostState()
        self.state.publish(LOAD, {"report_load": 0, "other": 1})
        self.down = False
        self.attempts = []
        self._nursery = nursery
        self._arrivals = {}

    def start(self, name="a", interval=1):
        self._arrivals[name] = trio.open_memory_channel(100)
        uplink = Uplink(Chooser((name, 1), interval), self.state, {"id": "x"}, self._answer)
        self._nursery.start_soon(uplink.run)

    async def _answer(self, request):
        await trio.sleep(5)
        self.state.publish(LOAD, {"report_load": request["id"]})
        return {"op": "done", "id": request["id"]}

    async def open_stream(self, chooser):
        self.attempts.append(trio.current_time())
        if self.down:
            raise OSError("all attempts failed") from ConnectionRefusedError("Connection refused")
        # With no buffer between them, a chooser that does not read blocks the very next send.
        ours, theirs = trio.testing.lockstep_stream_pair()
        await self._arrivals[chooser.address[0]][0].send(Link(theirs))
        return ours

    async def accept(self, name="a", reply=None):
        link = await self._arrivals[name][1].receive()
        self.hello = await link.receive()
        await link.send(reply or WELCOME)
        return link

    def gaps(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.attempts)]


@pytest.fixture
def network(nursery, monkeypatch):
    network = Network(nursery)
    monkeypatch.setattr(_uplink, "open_stream", network.open_stream)
    return network


async def test_only_changes_are_sent_and_at_once_however_long_the_interval(autojump_clock, network):
    network.start(interval=60)
    link = await network.accept()
    assert network.hello["dynamic"] == {"report_load": 0, "other": 1}
    await trio.sleep(3)
    network.state.publish(LOAD, {"report_load": 0, "new": 2})
    assert await link.receive() == {"op": "report", "dynamic": {"new": 2, "other": None}}
    assert trio.current_time() == 3


@pytest.mark.parametrize("interval", [1, 7, 60])
async def test_a_quiet_host_sends_heartbeats_and_stays_while_pings_are_answered(
    autojump_clock, network, interval
):
    network.start(interval=interval)
    link = await network.accept()
    for beat in range(1, 100):
        frame = await link.receive()
        assert (frame["dynamic"], trio.current_time()) == ({}, beat * interval)
        if frame.get("ping"):
            await link.send({"op": "pong"})
    assert len(network.attempts) == 1


async def test_a_frozen_chooser_delays_no_other_and_gets_only_the_latest(autojump_clock, network):
    network.start("frozen")
    network.start("live")
    frozen, live = await network.accept("frozen"), await network.accept("live")
    for load in range(1, 500):
        network.state.publish(LOAD, {"report_load": load, "other": 1})
        assert (await live.receive())["dynamic"] == {"report_load": load}
    assert trio.current_time() == 0
    assert (await frozen.receive())["dynamic"]["report_load"] < 499
    assert (await frozen.receive())["dynamic"] == {"report_load": 499}


async def test_a_vanished_chooser_is_given_up_and_told_everything_again(
    autojump_clock, network, caplog
):
    network.start()
    await network.accept()
    network.state.publish_listings(jobs={"job": {"load": 1, "mem": 2}})
    await network.accept()
    assert 41 <= trio.current_time() <= 42
    assert network.hello["jobs"] == {"job": {"load": 1, "mem": 2}}
    assert "silent for 41 s" in caplog.text


async def test_a_chooser_gets_a_minute_to_answer_the_hello(autojump_clock, network, caplog):
    network.start()
    await trio.sleep(61)
    assert [round(gap) for gap in network.gaps()] == [60]
    assert "did not answer in time" in caplog.text


async def test_retries_are_jittered_capped_and_logged_once(autojump_clock, network, caplog):
    network.down = True
    network.start()
    await trio.sleep(100)
    gaps = network.gaps()
    assert gaps[0] <= 0.2
    assert all(1 <= gap <= 2 for gap in gaps[5:])
    assert len(set(gaps)) > len(gaps) / 2
    assert caplog.messages == ["no link to chooser a:1: Connection refused; trying again"]


async def test_a_refusal_is_logged_once_and_retried_slowly(autojump_clock, network, caplog):
    network.start()
    for _ in range(12):
        await network.accept(reply={"op": "error", "code": "refused", "message": "name in use"})
    assert 15 <= network.gaps()[-1] <= 30
    assert caplog.messages == ["chooser a:1 refused this host: name in use; trying again"]
    link = await network.accept()
    await trio.sleep(5)
    await link.stream.aclose()
    closed_at = trio.current_time()
    await network.accept()
    assert trio.current_time() - closed_at < 1


@pytest.mark.parametrize("revision", [{}, {"revision": REVISION - 1}], ids=["none", "lower"])
async def test_a_chooser_that_is_too_old_gets_no_report_until_it_is_upgraded(
    autojump_clock, network, caplog, revision
):
    network.start()
    for _ in range(12):
        link = await network.accept(reply={"op": "welcome", "software": "0.9.8"} | revision)
        with pytest.raises(LinkClosed):
            await link.receive()
    assert 15 <= network.gaps()[-1] <= 30
    (message,) = caplog.messages
    assert all(part in message for part in ("a:1", "0.9.8", __version__, "upgrade the choosers"))
    link = await network.accept(reply=WELCOME | {"revision": REVISION + 1})
    assert (await link.receive())["op"] == "report"


async def test_the_hello_has_every_field_whatever_its_name(autojump_clock, network):
    network.state.publish(LOAD, {"g++": 1, "3d": 1})
    network.start()
    await network.accept()
    assert network.hello["dynamic"] == {"g++": 1, "3d": 1}


async def test_a_value_that_is_not_utf8_is_measured_and_sent(autojump_clock, network):
    network.state.check_room(LOAD, {"room": "n\udce9e"})
    network.state.publish(LOAD, {"room": "n\udce9e"})
    network.start()
    await network.accept()
    assert network.hello["dynamic"] == {"room": "n?e"}


async def test_each_fault_is_sent_with_its_code(network):
    network.start()
    link = await network.accept()
    async with trio.open_nursery() as collectors:
        for sensor in Sensor("a", ("echo", "junk")), Sensor("b", ("false",)):
            collectors.start_soon(report_sensor, sensor, network.state)
        collectors.start_soon(report_filesystem, Filesystem("c", "/no/such"), network.state)
        while len((report := await link.receive()).get("faults", ())) < 3:
            assert len(report.get("faults", ())) == len(report.get("fault_codes", ()))
        collectors.cancel_scope.cancel()
    assert dict(zip(report["faults"], report["fault_codes"], strict=True)) == {
        "file system /no/such fails: No such file or directory": "file_system",
        "sensor a prints lines that are ignored": "sensor_lines",
        "sensor b fails: it ended with status 1": "sensor_fails",
    }
    while (report := await link.receive()).get("faults") != []:
        pass
    assert report["fault_codes"] == []


@pytest.mark.parametrize("junk", [b"\0\0\0\1\xc1", b"HTTP/1.1 400 Bad Request\r\n"])
async def test_junk_ends_only_that_connection(autojump_clock, network, caplog, junk):
    network.start()
    link = await network.accept()
    await link.stream.send_all(junk)
    await network.accept()
    assert "a frame" in caplog.text


async def test_changes_precede_their_answer_and_a_ping_waits_for_no_request(
    autojump_clock, network
):
    network.start(interval=60)
    link = await network.accept()
    await link.send({"op": "news from a later version"})
    await link.send({"op": "slow", "id": 7})
    await link.send({"op": "ping", "id": 8})
    assert await link.receive() == {"op": "done", "id": 8}
    assert (await link.receive())["dynamic"]["report_load"] == 7
    assert await link.receive() == {"op": "done", "id": 7}


async def test_each_successful_sensor_run_is_sent_with_the_age_of_its_start(
    autojump_clock, network, nursery, monkeypatch
):
    outputs = [b"a=1\nb=1", b"a=1\nb=1", b"a=1\nb=2", None, b"a=1"]

    async def run_for_two_seconds(*_):
        await trio.sleep(2)
        if (output := outputs.pop(0)) is None:
            raise TimeoutError
        return output

    monkeypatch.setattr(WorkerThread, "call", run_for_two_seconds)
    nursery.start_soon(report_sensor, Sensor("probe", ("probe",), interval=5), network.state)
    await trio.sleep(3)
    network.start(interval=60)
    link = await network.accept()
    assert network.hello["sensed"] == {"a": 3, "b": 3}
    frames = [await link.receive() for _ in range(4)]
    assert [(frame["dynamic"], frame.get("sensed")) for frame in frames] == [
        ({}, {"a": 2, "b": 2}),
        ({"b": 2}, {"a": 2, "b": 2}),
        ({"a": None, "b": None}, None),
        ({"a": 1}, {"a": 2}),
    ]


async def test_a_field_has_the_age_of_the_source_whose_value_is_sent(autojump_clock, network):
    state = network.state
    network.start(interval=60)
    link = await network.accept()
    assert "sensed" not in network.hello
    state.publish_sensed(SENSOR, {"seats": 1, "other": 5}, -7)
    state.publish_sensed(OTHER_SENSOR, {"seats": 2}, -4)
    assert (await link.receive())["sensed"] == {"seats": 4}
    state.publish_sensed(OTHER_SENSOR, {}, 0)
    assert await link.receive() == {"op": "report", "dynamic": {"seats": 1}, "sensed": {"seats": 7}}
    state.publish(LOAD, {"report_load": 0})
    assert await link.receive() == {"op": "report", "dynamic": {"other": 5}, "sensed": {"other": 7}}


@pytest.mark.parametrize("jobs", [0, 1024])
async def test_what_would_overfill_the_hello_is_in_the_first_report(autojump_clock, network, jobs):
    state, fields = network.state, {f"f{n:064}": 1 for n in range(948)}
    state.check_room(SENSOR, fields)
    state.publish_sensed(SENSOR, fields, -1)
    state.publish_listings(jobs={f"{n:0128}": {"load": 1.0, "mem": 2**40} for n in range(jobs)})
    state.publish_listings(
        gpu_processes=[{"gpu": 0, "pid": n, "command": "x" * 256} for n in range(200)]
    )
    network.start()
    report = await (await network.accept()).receive()
    assert len(encode(network.hello)) <= MAX_HELLO
    assert (report if jobs else network.hello)["sensed"] == dict.fromkeys(fields, 1)
    assert "gpu_processes" not in network.hello
    assert report["gpu_processes"] == state.listings["gpu_processes"]
