import os
import subprocess
import time
from pathlib import Path

import pytest
import trio

from schedload_agent._collectors.sensors import Sensor, parse_output, report_sensor
from schedload_agent._state import HostState, Rank, Source
from tests.agent.waiting import has_ended, until

EXAMPLES = Path(__file__).parents[2] / "agents/sensors"


def shell(script, **timing):
    return Sensor("probe", ("sh", "-c", script), **timing)


def test_output_is_typed_like_field_words():
    output = b"\xef\xbb\xbfa=1\r\n\n# note\n b = 5.10 \nclass_x=yes\nc=x=\xff"
    assert parse_output(output) == ({"a": 1, "b": "5.10", "class_x": 1, "c": "x=\ufffd"}, [])


@pytest.mark.parametrize(
    "line",
    ["hostname=b", "address=b", "reserved=0", "drained_until=1", "rating=1", "cpus=0", "words"],
)
def test_a_bad_line_is_named_and_the_rest_are_kept(line):
    fields, (fault,) = parse_output(f"a=1\n{line}\n".encode())
    assert fields == {"a": 1}
    assert "line 2" in fault
    assert line.partition("=")[0] in fault


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("exit 3", "status 3"),
        ("yes b=1", "more than 65536 bytes"),
        ("seq 2000 | sed 's/.*/f&=1/'", "the limit is 950"),
    ],
)
async def test_a_failing_sensor_loses_its_fields(tmp_path, nursery, caplog, failure, reason):
    state, broken = HostState(), tmp_path / "broken"
    script = f"echo a=1; if [ -e {broken} ]; then {failure}; fi"
    nursery.start_soon(report_sensor, shell(script, interval=0.01), state)
    await until(lambda: state.field("a"))
    broken.touch()
    await until(lambda: not state.field("a"))
    assert reason in caplog.text
    broken.unlink()
    await until(lambda: state.field("a"))


async def test_a_missing_program_is_named(tmp_path, nursery, caplog):
    nursery.start_soon(report_sensor, Sensor("gone", (f"{tmp_path}/gone",)), HostState())
    await until(lambda: caplog.text)
    assert "sensor gone" in caplog.text
    assert "No such file" in caplog.text


async def test_a_hung_sensor_is_killed_with_its_children(tmp_path, caplog):
    state, pids = HostState(), tmp_path / "pids"
    pids.touch()
    hung = shell(f"echo a=1; sleep 60 & echo $! >> {pids}; wait", interval=0.01, timeout=0.2)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(report_sensor, hung, state)
        nursery.start_soon(report_sensor, shell("echo b=2"), state)
        await until(lambda: len(pids.read_text().split()) >= 2 and state.field("b"))
        await until(lambda: has_ended(int(pids.read_text().split()[0])))
        assert state.layers["dynamic"] == {"b": 2}
        nursery.cancel_scope.cancel()
    assert "ran past its timeout of 0.2 s" in caplog.text
    await until(lambda: all(has_ended(int(pid)) for pid in pids.read_text().split()))


async def test_a_sensor_gets_no_token_and_cannot_hide_measured_load(monkeypatch, nursery):
    monkeypatch.setenv("SCHEDLOAD_TOKEN", "secret")
    state = HostState()
    state.publish(Source("dynamic", Rank.MEASURED, "load"), {"report_load": 3})
    script = "echo report_load=0; echo token=${SCHEDLOAD_TOKEN:-none}"
    nursery.start_soon(report_sensor, shell(script), state)
    await until(lambda: state.field("token"))
    assert state.layers["dynamic"] == {"report_load": 3, "token": "none"}


def run_example(tmp_path, command, tool, tool_output):
    (tmp_path / tool).write_text(f"#!/bin/sh\ncat <<END\n{tool_output}\nEND\n")
    (tmp_path / tool).chmod(0o755)
    argv = [EXAMPLES / command[0], *command[1:]]
    output = subprocess.check_output(argv, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    fields, faults = parse_output(output)
    assert not faults
    return fields


def test_the_flexlm_example(tmp_path):
    status = (
        "Users of vcs:  (Total of 10 licenses issued;  Total of 3 licenses in use)\n"
        "Users of DC-Ultra:  (Total of 1 license issued;  Total of 1 license in use)\n"
        "Users of viewer:  (Uncounted, node-locked)"
    )
    assert run_example(tmp_path, ["flexlm", "27000@localhost"], "lmutil", status) == {
        "seats_vcs_total": 10,
        "seats_vcs_free": 7,
        "seats_DC_Ultra_total": 1,
        "seats_DC_Ultra_free": 0,
    }


@pytest.mark.parametrize(("idle_minutes", "unattended"), [(1, 0), (20, 1)])
def test_the_logins_example(tmp_path, idle_minutes, unattended):
    terminal = tmp_path / "terminal"
    terminal.touch()
    os.utime(terminal, (time.time() - 60 * idle_minutes,) * 2)
    logins = f"root ..{terminal} 2026-01-05 09:30\n" * 2
    fields = run_example(tmp_path, ["logins"], "who", logins)
    assert fields == {"logins": 1, "class_unattended": unattended}
    assert run_example(tmp_path, ["logins"], "who", "") == {"logins": 0, "class_unattended": 1}
