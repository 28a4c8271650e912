"""Facts, rates, rounding, file systems, and systems other than Linux."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
import trio

from schedload_agent._collectors import activity, filesystems
from schedload_agent._collectors.facts import cpu_model, machine_facts
from schedload_agent._collectors.filesystems import Filesystem, report_filesystem
from schedload_agent._collectors.machine import Machine
from schedload_agent._collectors.rounding import steady, steady_load
from schedload_agent._collectors.trees import FixedLoad
from schedload_agent._state import HostState
from tests.agent.waiting import PATIENCE, until


def no_frequency_file():
    raise FileNotFoundError


@pytest.mark.parametrize(
    ("cpu_freq", "max_clock"),
    [
        (lambda: None, None),
        (no_frequency_file, None),
        (lambda: SimpleNamespace(max=0.0, current=0.0), None),
        (lambda: SimpleNamespace(max=0.0, current=2595.1), 2595),
        (lambda: SimpleNamespace(max=3500.0, current=800.0), 3500),
    ],
)
def test_an_unknown_clock_is_left_out(linux, monkeypatch, cpu_freq, max_clock):
    monkeypatch.setattr(psutil, "cpu_freq", cpu_freq)
    facts = machine_facts(linux.scope())
    assert (facts["cpus"], facts.get("max_clock")) == (2, max_clock)


@pytest.mark.parametrize(
    ("cpuinfo", "model"),
    [
        ("cpu family\t: 25\nmodel name\t: AMD  EPYC 7763\n", "AMD EPYC 7763"),
        ("processor\t: 0\ncpu\t\t: POWER9\n", "POWER9"),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n" * 2, "arm 0x41 0xd0c"),
        ("", None),
    ],
)
def test_cpu_model(cpuinfo, model):
    assert cpu_model(cpuinfo) == model


@pytest.mark.parametrize(
    ("later", "rate"),
    [
        ({"a": (5200,), "b": (5400,)}, 300),
        ({"a": (5200,), "b": (3,)}, 100),
        ({"a": (5200,), "b": (2**63,)}, 100),
        ({"a": (5200,)}, 100),
        ({"a": (5200,), "b": (5000,), "new": (10**9,)}, 100),
    ],
    ids=["plain", "wrapped", "leapt", "unplugged", "plugged in"],
)
def test_a_broken_counter_gives_no_negative_or_huge_rate(later, rate):
    readings = iter([{"a": (5000,), "b": (5000,)}, later])
    assert activity.Rates({"rate": 1}, lambda: next(readings), 0).sample(2) == {"rate": rate}


def test_layered_devices_are_not_counted_twice(tmp_path):
    (tmp_path / "sda/device").mkdir(parents=True)
    assert activity._hardware({"sda": (1,), "sda1": (1,), "md0": (1,)}, tmp_path) == {"sda": (1,)}
    assert activity._hardware({"veth0": (1,)}, tmp_path) == {"veth0": (1,)}


def write_disks(linux, names, read_ms=0, write_ms=0, in_progress=0):
    counts = f"{read_ms} 0 {read_ms} {read_ms} 0 0 0 {write_ms} {in_progress} 7 7"
    linux.write("proc/diskstats", "".join(f"   8  0 {name} {counts}\n" for name in names.split()))


@pytest.mark.parametrize(
    ("names", "hardware"),
    [
        ("sda sda1 nvme0n1 nvme0n1p2 dm-0 md0 loop1 zd16", "sda nvme0n1"),
        ("vda vda1 mmcblk0 mmcblk0p1 dm-0 md127 loop1", ""),
        ("nvme0c0n1 nvme0c1n1 nvme0n1", "nvme0c0n1 nvme0c1n1 nvme0n1"),
    ],
    ids=["layers", "no sysfs", "two paths"],
)
def test_the_time_and_queue_of_two_disks_count_once(linux, names, hardware):
    for name in hardware.split():
        linux.write(f"sys/block/{name}/device", "")
    write_disks(linux, names, in_progress=3)
    rates = activity.disk_rates(0, linux.root)
    write_disks(linux, names, read_ms=1280, write_ms=3000, in_progress=3)
    assert rates.sample(2) == {
        "disk_rd_num": 1280,
        "disk_rd_bytes": 1280 * 512,
        "disk_rd_sec": 1.3,
        "disk_wr_num": 0,
        "disk_wr_bytes": 0,
        "disk_wr_sec": 3,
        "disk_inprog_num": 6,
    }


def test_an_idle_disks_flush_changes_no_field(linux):
    write_disks(linux, "sda")
    rates = activity.disk_rates(0, linux.root)
    for second, in_progress in enumerate((0, 4, 0), 1):
        write_disks(linux, "sda", write_ms=30 * second, in_progress=in_progress)
        assert set(rates.sample(second).values()) == {0}


def test_without_diskstats_psutil_gives_all_but_the_queue(linux, monkeypatch):
    disk = SimpleNamespace(read_count=0, write_count=0, read_bytes=0, write_bytes=0, read_time=0)
    monkeypatch.setattr(psutil, "disk_io_counters", lambda **_: {"disk0": disk})
    rates = activity.disk_rates(0, linux.root)
    disk.read_time = 500
    fields = rates.sample(1)
    assert (fields["disk_rd_sec"], "disk_inprog_num" in fields) == (0.5, False)


def test_noise_does_not_change_a_figure():
    assert {steady(100, noisy, 10) for noisy in (93, 100, 107)} == {100}
    assert steady(100, 109, 10) == 110
    assert steady(1000, 1090, 10, fraction=0.1) == 1000
    assert steady(10, 0, 10) == 0
    assert [steady_load(0.5, load) for load in (0.03, 0.56, 0.7, 3.9)] == [0, 0.5, 0.7, 4]


async def test_a_hung_mount_loses_only_its_own_fields(monkeypatch, nursery, caplog):
    answering, calls = threading.Event(), []

    def disk_usage(path):
        if path == "/nfs":
            calls.append(path)
            answering.wait(PATIENCE)
        return SimpleNamespace(total=2**40, free=2**30, percent=75.2)

    monkeypatch.setattr(psutil, "disk_usage", disk_usage)
    monkeypatch.setattr(filesystems, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(filesystems, "ANSWER_SECONDS", 0.02)
    state = HostState()
    answering.set()
    for name in ("root", "nfs"):
        nursery.start_soon(report_filesystem, Filesystem(name, f"/{name}"), state)
    await until(lambda: state.field("fs_nfs_pct") == 75)
    answering.clear()
    calls.clear()
    await until(lambda: calls and not state.field("fs_nfs_pct"))
    await trio.sleep(0.1)
    await until(lambda: state.field("fs_root_free") == 2**30)
    assert len(calls) <= 2  # One may have been past the gate when it closed.
    assert "file system /nfs: no answer" in caplog.text
    answering.set()
    await until(lambda: state.field("fs_nfs_size") == 2**40)


async def test_a_missing_file_system_is_named(tmp_path, nursery, caplog):
    state = HostState()
    nursery.start_soon(report_filesystem, Filesystem("gone", f"{tmp_path}/gone"), state)
    await until(lambda: "gone: No such file or directory" in caplog.text)
    assert state.layers["dynamic"] == {}


def test_everything_imports_without_linuxs_own_functions():
    code = "import os; del os.pidfd_open, os.sched_getaffinity; import schedload_agent._main"
    code = "import psutil, trio; " + code  # These two have their own ways with other systems.
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_other_systems_are_measured_through_psutil(monkeypatch, nursery, spawn):
    for module in ("machine", "exits"):
        monkeypatch.setattr(
            f"schedload_agent._collectors.{module}.sys", SimpleNamespace(platform="darwin")
        )
    state = HostState()
    machine = Machine(state)
    machine.configure(interval=1, process_interval=10)
    await nursery.start(machine.run)
    assert state.field("cpus") == os.cpu_count()
    assert 0 < state.field("mem_free") <= state.field("mem_total")
    sleeper = spawn("sleep", "60")
    await machine.fix_load(machine.table.process(sleeper.pid), FixedLoad(3, "desk"))
    assert state.field("fixed_load") == 3
    await until(lambda: any(row["command"] == "sleep 60" for row in state.listings["processes"]))
    sleeper.kill()
    await until(lambda: state.field("fixed_load") == 0)
