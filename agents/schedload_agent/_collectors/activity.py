"""Disk and network traffic, as rates."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from schedload._model.units import KB
from schedload_agent._collectors.procfs import read_file
from schedload_agent._collectors.rounding import steady

Counters = Mapping[str, tuple[float, ...]]

# This field is a current count. The others are rates.
IN_PROGRESS = "disk_inprog_num"

# Each field's rounding step. The reporter's own traffic is below a step, so it causes no report.
DISK_FIELDS = {
    "disk_rd_num": 5,
    "disk_wr_num": 5,
    "disk_rd_bytes": 64 * KB,
    "disk_wr_bytes": 64 * KB,
    "disk_rd_sec": 0.1,
    "disk_wr_sec": 0.1,
    IN_PROGRESS: 1,
}
NETWORK_FIELDS = {
    "network_rx_bytes": 8 * KB,
    "network_tx_bytes": 8 * KB,
    "network_rx_packets": 20,
    "network_tx_packets": 20,
}
# A rate is reported again once it has changed by this fraction.
NOTABLE_CHANGE = 0.1
# No device reaches this rate, so a larger jump means that the counter was reset.
IMPOSSIBLE_RATE = 2**40
SECTOR_BYTES = 512
# The names of partitions and stacked devices. /sys does not always tell them from disks.
_LAYERED_DISK = re.compile(r"(dm-|md|loop|bcache).*|.*\dp\d+|(s|h|v|xv)d[a-z]+\d+")


def _hardware(counters: Counters, folder: str) -> Counters:
    """Keep only physical devices. Partitions, RAID sets and bridges repeat their traffic."""
    real = {
        name: counts
        for name, counts in counters.items()
        if os.access(f"{folder}/{name.replace('/', '!')}/device", os.F_OK)
    }
    return real or counters  # A container has only virtual devices.


def _linux_disks(root: Path) -> Counters:
    """Read /proc/diskstats, because psutil leaves out the requests in progress."""
    counters = {}
    for line in read_file(f"{root}/proc/diskstats").decode(errors="replace").splitlines():
        words = line.split()
        if len(words) >= 12 and not _LAYERED_DISK.fullmatch(words[2]):
            reads, _, read, read_ms, writes, _, written, write_ms, queue = map(int, words[3:12])
            sizes = read * SECTOR_BYTES, written * SECTOR_BYTES
            counters[words[2]] = (reads, writes, *sizes, read_ms / 1000, write_ms / 1000, queue)
    # With NVMe multipath, nvme0n1 repeats its paths nvme0c0n1 and nvme0c1n1.
    for name in list(counters):
        if path := re.fullmatch(r"(nvme\d+)c\d+(n\d+)", name):
            counters.pop(path[1] + path[2], None)
    return _hardware(counters, f"{root}/sys/block")


def _portable_disks() -> Counters:
    try:
        disks = psutil.disk_io_counters(perdisk=True, nowrap=False)
    except (OSError, NotImplementedError):  # Some sandboxes have no disk statistics.
        return {}
    counters = {}
    for name, disk in disks.items():
        counts = disk.read_count, disk.write_count, disk.read_bytes, disk.write_bytes
        # NetBSD and OpenBSD give no times.
        seconds = (getattr(disk, time, 0) / 1000 for time in ("read_time", "write_time"))
        counters[name] = (*counts, *seconds)
    return _hardware(counters, "/sys/block")


def disk_rates(now: float, root: Path = Path("/")) -> Rates:
    if read_file(f"{root}/proc/diskstats"):
        return Rates(DISK_FIELDS, lambda: _linux_disks(root), now)
    steps = {field: step for field, step in DISK_FIELDS.items() if field != IN_PROGRESS}
    return Rates(steps, _portable_disks, now)


def network_counters() -> Counters:
    counters = {
        name: (card.bytes_recv, card.bytes_sent, card.packets_recv, card.packets_sent)
        for name, card in psutil.net_io_counters(pernic=True, nowrap=False).items()
        if name not in ("lo", "lo0")
    }
    return _hardware(counters, "/sys/class/net")


class Rates:
    """Sums devices' counters into rates. A counter that wraps, resets or is new adds nothing."""

    def __init__(
        self, steps: Mapping[str, float], read: Callable[[], Counters], now: float
    ) -> None:
        self._steps = steps
        self._read = read
        self._counters = read()
        self._read_at = now
        self._rates: dict[str, float] = {}

    def sample(self, now: float) -> dict[str, float]:
        old, new, seconds = self._counters, self._read(), now - self._read_at
        self._counters, self._read_at = new, now
        for column, (field, step) in enumerate(self._steps.items()):
            pairs = [(old[name][column], new[name][column]) for name in new if name in old]
            if field == IN_PROGRESS:
                # The smaller of two readings, so that an idle host's rare write causes no report.
                total = sum(min(pair) for pair in pairs)
            else:
                rates = ((after - before) / seconds for before, after in pairs)
                total = sum(rate for rate in rates if 0 < rate < IMPOSSIBLE_RATE)
            self._rates[field] = steady(
                self._rates.get(field), total, step, fraction=NOTABLE_CHANGE
            )
        return dict(self._rates)
