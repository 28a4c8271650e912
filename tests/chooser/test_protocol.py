"""What docs/protocol.md promises to programs that speak frames."""

import json
import re
import time
from pathlib import Path

import pytest
import trio
import trio.testing

from schedload._chooser.auth.identity import Identity
from schedload._chooser.clients import serve_client
from schedload._chooser.config import Settings
from schedload._chooser.ops.table import OPERATIONS
from schedload._chooser.service import Service
from schedload._core.request import Caller
from schedload._model import keywords
from schedload._model.errors import NotLeaderError
from schedload._system.link import Link
from schedload._wire import REVISION
from tests.daemons import eventually, hello

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs" / "protocol.md").read_text()
CLIENT = {"op": "hello", "version": 1, "role": "client", "user": "ann"}


def frames_shown(heading):
    """The frames in the first block of code below a heading."""
    block = PAGE.partition(f"\n## {heading}\n")[2].split("```")[1]
    texts = re.split(r"^(?:[→←] )?(?=\{)", block.replace("...", "null"), flags=re.MULTILINE)
    return [json.loads(text) for text in texts[1:]]


def connect(farm):
    wire = farm.wire()
    assert wire.ask(CLIENT)["op"] == "welcome"
    return wire


def rows_of(wire, frame):
    wire.send(frame)
    rows = []
    while (answer := wire.receive())["op"] == "rows":
        rows += answer["rows"]
    assert answer["op"] == "ok", answer
    return rows


def test_the_minimal_reporter_of_the_page_is_a_working_host(farm):
    (first, report), wire = frames_shown("Reporters"), farm.wire()
    assert wire.ask(first)["revision"] == REVISION
    wire.send(report)
    client = farm.client()
    eventually(lambda: client.get_host("a").report_load == 2.5)
    assert client.best() == "a"


def test_the_pick_of_the_page_gets_the_answers_that_it_shows(farm):
    first, welcome, pick, waiting, grant = frames_shown("Clients")
    host = farm.add_host("sim2", 4, class_sim=1, dynamic={"report_load": 4})
    wire = farm.wire()
    answer = wire.ask(first)
    assert answer.keys() == welcome.keys()
    assert answer["revision"] == welcome["revision"]
    wire.send(pick)
    assert wire.receive() == waiting
    host.send({"op": "report", "dynamic": {"report_load": 0}})
    while (answer := wire.receive()) == waiting:
        pass
    assert answer == grant


def test_the_page_names_every_operation():
    assert [name for name in OPERATIONS if f"`{name}`" not in PAGE] == []


def test_the_operations_and_keywords_change_only_with_the_revision():
    """If this fails, raise `_wire.REVISION`, and rename the file before you change it."""
    sets = {"HOLD": keywords.WIRE_HOLD, "PART": keywords.WIRE_PART}
    sets["SELECTION"] = keywords.WIRE_SELECTION
    lines = [f"{name}: {' '.join(sorted(its))}" for name, its in sets.items()]
    for name, op in sorted(OPERATIONS.items()):
        keys = set(op.arguments.readers)
        for title, its in sets.items():
            if keys >= its.keys():
                keys = keys - its.keys() | {title}
        marked = (key + "!" if key in op.arguments.required else key for key in sorted(keys))
        lines.append(f"{name}: {' '.join(marked)}".rstrip())
    assert lines == (HERE / f"revision-{REVISION}.txt").read_text().splitlines()


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "backup"])
async def test_a_chooser_that_is_not_the_leader_answers_only_from_its_history(
    name, nursery, tmp_path
):
    service = Service(Settings(state_dir=str(tmp_path)), nursery)
    service.leader, service.why_not_leader = "other:1752", "the leader is other:1752"
    ours, theirs = map(Link, trio.testing.memory_stream_pair())
    await ours.send({"op": name, "id": "j1"})
    await ours.send({"op": "ping"})
    with pytest.raises(NotLeaderError) as raised:
        await serve_client(
            service,
            theirs,
            CLIENT | {"history": True},
            Identity(Caller("ci", admin=True), "ci", "kernel"),
            trio.CancelScope(),
        )
    known = {"leader": "other:1752", "why": "the leader is other:1752", "ignored_store": None}
    assert raised.value.fields == known
    await theirs.send({"op": "end"})
    answers = [(await ours.receive())["op"] for _ in range(2)]
    is_answered = name in ("history", "find_job", "usage_samples", "logins", "app_figures")
    assert answers == ["welcome", "rows" if name == "history" else "ok" if is_answered else "end"]


def test_these_operations_answer_for_each_of_a_list_of_hosts(farm):
    names = "reserve release drain undrain set_stored set_const fixed_load cmnd_comment"
    names = [*names.split(), "health_reset", "forget"]
    assert {name for name, op in OPERATIONS.items() if op.each_host} == set(names)
    farm.add_host("A"), farm.add_host("b")
    wire, more = connect(farm), {"fields": {"x": 1}, "pid": 1, "load": 1, "comment": "c"}
    for name in names:
        rows = rows_of(wire, {"op": name, "hosts": ["a", "b"], **more})
        assert [row["hostname"] for row in rows] == ["A", "b"]
        assert wire.ask({"op": name, "hosts": ["a", "c"], **more})["cause"] == "unknown_host"
        assert wire.ask({"op": name, **more})["message"] == f"{name} needs host"


def test_an_error_has_its_cause_and_fields(farm):
    farm.add_host("a")
    wire, unknown = connect(farm), {"host": "b", "keyword": "host"}
    for frame, expected in [
        ({"op": "reserve", "host": "b"}, ("refused", "unknown_host", unknown)),
        ({"op": "hosts", "hosts": ["b", "c"]}, ("refused", "unknown_host", unknown)),
        ({"op": "pick", "parts": [{"host": "b"}]}, ("no_match", "unknown_host", unknown)),
        ({"op": "hold_renew", "key": "k"}, ("refused", "unknown_hold", {"key": "k"})),
        ({"op": "cancel_booking", "id": "r"}, ("refused", "unknown_booking", {"id": "r"})),
    ]:
        answer = wire.ask(frame)
        assert (answer["code"], answer["cause"], answer["fields"]) == expected
    answer = farm.wire().ask(hello("a"))
    assert (answer["cause"], answer["fields"]) == ("name_in_use", {"host": "a"})
    (refused,) = wire.ask({"op": "status"})["chooser"]["refused"]
    assert (refused["hostname"], refused["cause"]) == ("a", "name_in_use")


def test_an_error_that_is_due_to_one_keyword_names_it(farm):
    farm.add_host("a", gpus=1, gpu_model="T4")
    wire = connect(farm)
    for keyword, value in {
        "classes": ["sim"],
        "match": "colour == 1",
        "rating": "1 +",
        "pool": "p",
        "account": "x",
        "use": "seat",
        "same": "rack",
        "gpu_model": "H100",
        "gpu_shared": True,
    }.items():
        given = {keyword: value}
        answer = wire.ask({"op": "pick", "hold_key": "k", "hold_time": 9, "parts": [given]} | given)
        assert answer["fields"] == {"keyword": keyword}, answer
    assert "fields" not in wire.ask({"op": "pick", "parts": [{"cpus": 99}]})


def test_each_problem_of_a_host_has_a_code(cluster):
    cluster.start_chooser({"pools": {"known": {}}})
    faults = {"faults": ["no disk", "odd"], "fault_codes": ["file_system"]}
    first = hello("a", pool="p", gpu_problem="no driver") | {"time": time.time() + 3600}
    host = cluster.wire()
    assert host.ask(first)["op"] == "welcome"
    assert host.ask({"op": "report", "ping": True} | faults)["op"] == "pong"
    wire = connect(cluster)
    assert wire.ask({"op": "drain", "host": "a"})["op"] == "ok"
    (row,) = rows_of(wire, {"op": "status"})
    assert row["problem_codes"] == ["unknown_pool", "gpu", "file_system", "other", "clock"]
    assert row["problems"][:4] == ["unknown pool p", "no driver", "no disk", "odd"]


def test_a_time_in_a_message_travels_as_a_number(farm):
    farm.add_host("a", reservable=1)
    wire, start = connect(farm), int(time.time()) + 3600
    period = {"from": start, "until": start + 60}

    def times(row):
        return [part for part in row["parts"] if not isinstance(part, str)]

    assert wire.ask({"op": "reserve", "host": "a"} | period)["notices"] == []
    assert times(wire.ask({"op": "status"})["events"][-1]) == [start, start + 60]
    refusals = [
        wire.ask({"op": "reserve", "host": "a"} | period),
        *rows_of(wire, {"op": "reserve", "hosts": ["a"]} | period),
        wire.ask({"op": "reserve_best", "id": "r"} | period),
    ]
    assert [times(one) for one in refusals] == [[start, start + 60, start + 60]] * 3
    assert refusals[-1]["message"].startswith("no host is free then\n")
    (notice,) = wire.ask({"op": "drain", "host": "a"})["notices"]
    assert (notice["code"], times(notice)) == ("overlaps", [start, start + 60])


def test_idle_processes_are_listed_only_if_the_large_ones_are_asked_for(farm):
    lists = {"processes": [{"pid": 1}], "large_processes": [{"pid": 2}]}
    assert farm.wire().ask(hello("a") | lists)["op"] == "welcome"
    wire = connect(farm)
    for large, pids in (False, [1]), (True, [1, 2]):
        assert [row["pid"] for row in rows_of(wire, {"op": "processes", "large": large})] == pids
