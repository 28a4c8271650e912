import time

import msgpack
import pytest

from schedload_agent._collectors.process_list import MAX_ROWS, ProcessLister
from schedload_agent._collectors.trees import FixedLoad


@pytest.fixture
def scan(linux):
    lister = ProcessLister(linux.table)

    def rows_by_pid(fixed=None, comments=None):
        return {row["pid"]: row for row in lister.scan(fixed or {}, comments or {}).rows.values()}

    return rows_by_pid


def test_processes_are_listed_by_their_recent_cpu_use(linux, scan):
    once_busy, light = linux.start(busy=1), linux.start(busy=1, duty=0.05)
    linux.start(busy=1, duty=0.02)
    linux.run(100)
    assert scan().keys() == {once_busy.pid, light.pid}
    once_busy.busy = 0
    linux.run(10)
    (row,) = scan().values()
    assert row.items() >= {"pid": light.pid, "user": "root", "command": "sim -v"}.items()
    assert (row["pctcpu"], row["cpu_time"], row["state"]) == (5, 5.5, "run")


def test_a_scan_right_after_another_keeps_its_figures(linux, scan):
    burner = linux.start(busy=1)
    scan()
    linux.run(10)
    assert scan()[burner.pid]["pctcpu"] == scan()[burner.pid]["pctcpu"] == 100


def test_marked_roots_are_listed_and_only_comments_are_inherited(linux, scan):
    root = linux.start()
    idle = linux.start(root)
    worker = linux.start(idle, busy=1)
    linux.run(5)
    key = linux.read(root).key
    rows = scan({key: FixedLoad(4, "desk")}, {key: "nightly"})
    assert rows.keys() == {root.pid, worker.pid}
    assert (rows[root.pid]["fixed_load"], rows[root.pid]["req_host"]) == (4, "desk")
    assert rows[root.pid]["comment"] == rows[worker.pid]["comment"] == "nightly"
    assert "fixed_load" not in rows[worker.pid]


def test_a_comment_does_not_pass_to_a_reused_pid(linux, scan):
    first = linux.start()
    comments = {linux.read(first).key: "old"}
    linux.run(1)
    linux.end(first)
    linux.start(pid=first.pid, busy=1)
    linux.run(1)
    assert "comment" not in scan(comments=comments)[first.pid]


def test_a_vanishing_dead_or_newborn_process_costs_only_its_row(linux, scan):
    good, gone, half_gone, zombie = (linux.start(busy=1) for _ in range(4))
    zombie.zombie = True
    linux.run(10)
    newborn = linux.start(seconds=0.05)
    (linux.root / f"proc/{gone.pid}/stat").write_bytes(b"")
    (linux.root / f"proc/{half_gone.pid}/status").unlink()
    rows = scan()
    assert rows.keys() == {good.pid, newborn.pid}
    assert rows[newborn.pid]["pctcpu"] == 5


def test_a_name_that_is_not_utf8_or_looks_like_stat_is_cleaned(linux, scan):
    odd = linux.start(busy=1, name=b"a) R 1 (\xff\n")
    linux.run(2)
    assert msgpack.unpackb(msgpack.packb(scan()[odd.pid]))["command"] == "a) R 1 (\ufffd\n -v"


def test_the_wall_clock_does_not_move_the_figures(linux, scan, monkeypatch):
    burner = linux.start(busy=1)
    key = linux.read(burner).key
    linux.run(2)
    an_hour_on = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: an_hour_on)
    assert linux.table.find(key)
    assert scan()[burner.pid]["pctcpu"] == 100


def test_a_long_list_keeps_fixed_loads_and_the_busiest(linux, scan, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(linux, "refresh", lambda: None)
        fixed = linux.start()
        busy = [linux.start(seconds=1 + number) for number in range(MAX_ROWS + 5)]
    linux.run(10)
    rows = scan({linux.read(fixed).key: FixedLoad(1, "")})
    assert rows.keys() == {fixed.pid, *(process.pid for process in busy[6:])}


@pytest.mark.parametrize(
    ("arguments", "command"),
    [
        (b"rschedule\0batch\0--env\0KEY=a b\0jobs\0", "rschedule batch --env KEY=... jobs"),
        (b"sh\0-c\0rschedule run --env='KEY=a b' -- x\0", "sh -c rschedule run --env='KEY=..."),
        (b"x\0--env=KEY=" + b"a " * 9000 + b"\0y\0", "x --env=KEY=... y"),
        (b"\0secret\0", "sim secret"),
        (b"", "sim"),
    ],
    ids=["env", "env-in-a-script", "long-env", "no-name", "no-arguments"],
)
def test_a_command_starts_with_a_program_and_has_no_value_of_env(linux, scan, arguments, command):
    busy = linux.start(busy=1)
    linux.run(2)
    linux.write(f"proc/{busy.pid}/cmdline", arguments)
    assert scan()[busy.pid]["command"] == command
