"""Rounds, signals and endings, as frames."""

import itertools
import math
from collections import Counter

import pytest
import trio

from schedload._chooser.auth.identity import Identity
from schedload._chooser.config import Settings
from schedload._chooser.ops.table import OPERATIONS
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._chooser.storage.sqlite import NoStore
from schedload._core.hosts.membership import Report
from schedload._core.hosts.state import JobSocket
from schedload._core.request import Caller
from schedload._model.errors import RefusedError
from tests.chooser.test_protocol import connect, rows_of
from tests.daemons import eventually, hello

NAMESPACE = "boot.1.2"
_serials = itertools.count(1)


def runner(pid):
    processes = {"pid": pid, "born": 5, "session": pid, "session_born": 5}
    return processes | {"namespace": NAMESPACE, "uid": 7, "grace": 30}


def add_host(farm, name, cpus=4):
    job_socket = {"name": "socket", "uid": 1, "namespace": NAMESPACE}
    wire = farm.wire()
    first = hello(name, cpus) | {"capabilities": ["admin"], "job_socket": job_socket}
    assert wire.ask(first)["op"] == "welcome"
    return wire


def pick(job_id, **part):
    hold = {"hold_key": job_id, "job_id": job_id, "serial": next(_serials), "wait": 60}
    return hold | {"parts": [part]}


def start(picked, job_id, copy):
    job = {
        "id": job_id,
        "command": "true",
        "serial": next(_serials),
        "copies": [copy | {"rank": 0}],
    }
    return {"key": picked["hold_key"], "serial": picked["serial"], "epoch": "any", "job": job}


def ask_round(wire, **given):
    answer = wire.ask({"op": "batch_round", "session": "s", **given})
    assert answer["op"] == "ok", answer
    return answer["grants"]


@pytest.mark.parametrize("others_wait", [False, True])
def test_each_pick_has_its_grant_or_nil(farm, others_wait):
    add_host(farm, "big", 64), add_host(farm, "Small", 3), add_host(farm, "full", 1)
    wire = connect(farm)
    ask_round(wire, picks=[pick("filler", host="full")])
    if others_wait:
        waiting = {"op": "pick", "parts": [{"host": "full"}], "wait": 60}
        (other := connect(farm)).send(waiting)
        assert other.receive()["op"] == "waiting"
    grants = ask_round(
        wire, picks=[pick("a"), pick("huge", cpus=99), pick("b", favor_host="small")]
    )
    assert [grant and grant["slots"][0]["host"] for grant in grants] == ["big", None, "Small"]


def test_an_end_with_no_key_leaves_the_hold_to_the_next_job(farm):
    add_host(farm, "a")
    wire, picked = connect(farm), pick("first")
    ask_round(wire, picks=[picked])
    ask_round(wire, starts=[start(picked, name, runner(2)) for name in ("first", "second")])
    endings = [{"rank": 0, "reason": "exited", "status": 0}]
    for name, key, left in (("first", {}, ["second"]), ("second", {"key": "first"}, [])):
        assert [row["id"] for row in rows_of(wire, {"op": "ps"})] == [name]
        ask_round(wire, ends=[{"id": name, "endings": endings, **key}])
        assert [job for hold in farm.client().holds() for job in hold["jobs"]] == left


def test_a_signal_is_sent_to_the_reporter_and_changes_nothing(farm):
    host, wire = add_host(farm, "a"), connect(farm)
    earlier = {key: value for key, value in runner(3).items() if key != "grace"}
    picks = [pick("new"), pick("old"), pick("unstarted")]
    ask_round(wire, picks=picks)
    ask_round(wire, starts=[start(picks[0], "new", runner(2)), start(picks[1], "old", earlier)])
    for name, obstacles in ("old", ["unsupervised"]), ("unstarted", []), ("new", [None]):
        rows = rows_of(wire, {"op": "cancel", "id": name, "signal": "SIGUSR1"})
        assert [row["obstacle"] for row in rows] == obstacles
    while "signal" not in (frame := host.receive()):
        assert not frame.get("cancel")
    assert (frame["signal"], frame["pid"], frame["cancel"]) == ("SIGUSR1", 2, False)
    assert len(rows_of(wire, {"op": "ps"})) == 3
    assert wire.ask({"op": "find_job", "id": "new"})["may_run"]
    assert wire.ask({"op": "cancel", "id": "new", "signal": "SIGHUP\ncancel"})["code"] == "usage"
    end = {"key": "new", "id": "new", "endings": [{"rank": 0, "reason": "exited", "status": 0}]}
    ask_round(wire, ends=[end])
    answer = wire.ask({"op": "find_job", "id": "new"})
    assert (answer["status"], answer.get("may_run")) == (0, None)


def test_a_batchs_log_has_its_end_and_checksum(farm):
    log = {"path": b"/log", "inode": "1", "offset": 0, "end": 9, "sum": 77}
    ended = {"id": "b", "batch": "b", "reason": "exited", "status": 0, "log": log}
    wire = connect(farm)
    wire.ask({"op": "plans", "submitter": "s", "session": "s", "ended": [ended]})
    (place,) = wire.ask({"op": "find_job", "id": "b"})["logs"]
    assert place.items() >= log.items()


@pytest.mark.slow
def test_a_reporter_that_returns_is_asked_about_each_of_thousands_of_jobs(cluster):
    cluster.start_chooser({"max_holds_per_user": 10_000})
    host, wire, count = add_host(cluster, "a", 6000), connect(cluster), 5024
    for first in range(0, count, 32):
        numbers = range(first, first + 32)
        picks = {number: pick(f"j{number}") for number in numbers}
        ask_round(wire, picks=list(picks.values()))
        ask_round(wire, starts=[start(one, f"j{n}", runner(n + 2)) for n, one in picks.items()])
    for _ in range(2 * count):
        host.receive()
    host.close()
    eventually(lambda: not rows_of(wire, {"op": "hosts"}))
    host = add_host(cluster, "a", 6000)
    assert Counter(host.receive()["op"] for _ in range(2 * count)) == {
        "supervise": count,
        "watch": count,
    }


class FullStore(NoStore):
    async def settled(self):
        raise RefusedError("the disk is full")


async def test_a_round_that_cannot_be_stored_leaves_no_hold(nursery, tmp_path):
    service = Service(Settings(state_dir=str(tmp_path)), nursery)
    service.take_charge(FullStore(), {})
    report = Report({"hostname": "a", "cpus": 4}, job_socket=JobSocket("socket", 1, NAMESPACE))
    service.farm.join(report, service.now())
    session = Session(
        service,
        None,
        Identity(Caller("ann"), "ann", "kernel"),
        trio.CancelScope(),
        quiet_since=math.inf,
    )
    frame = {"session": "s", "picks": [pick("x"), pick("y")]}
    op = OPERATIONS["batch_round"]
    with pytest.raises(RefusedError, match="full"):
        await op.handler(session, op.arguments.read(frame, "a round"), service.now())
    assert list(service.farm.ledger) == []
