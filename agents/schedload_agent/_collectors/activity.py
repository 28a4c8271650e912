"""Disk and network traffic, as rates."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

import psutil

from schedload._model.units import KB
from schedload_agent._collectors.rounding import steady

Counters = Mapping[str, tuple[int, ...]]

# Each field's rounding step. The reporter's own traffic is below a step, so it causes no report.
DISK_FIELDS = {
    "disk_rd_num": 5,
    "disk_wr_num": 5,
    "disk_rd_bytes": 64 * KB,
    "disk_wr_bytes": 64 * KB,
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


def _hardware(counters: Counters, folder: str) -> Counters:
    """Partitions, RAID sets, bridges and the like repeat the traffic of the devices under them."""
    real = {
        name: counts
        for name, counts in counters.items()
        if os.access(f"{folder}/{name.replace('/', '!')}/device", os.F_OK)
    }
    return real or counters  # A container has only virtual devices.


def disk_counters() -> Counters:
    try:
        disks = psutil.disk_io_counters(perdisk=True, nowrap=False)
    except (OSError, NotImplementedError):  # Some sandboxes have no disk statistics.
        return {}
    counters = {
        name: (disk.read_count, disk.write_count, disk.read_bytes, disk.write_bytes)
        for name, disk in disks.items()
    }
    return _hardware(counters, "/sys/block")


def network_counters() -> Counters:
    counters = {
        name: (card.bytes_recv, card.bytes_sent, card.packets_recv, card.packets_sent)
        for name, card in psutil.net_io_counters(pernic=True, nowrap=False).items()
        if name not in ("lo", "lo0")
    }
    return _hardware(counters, "/sys/class/net")


class Rates:
    """Sums devices' counters into rates. A counter that wraps, resets or is new adds nothing."""

    def __init__(self, steps: Mapping[str, int], read: Callable[[], Counters], now: float) -> None:
        self._steps = steps
        self._read = read
        self._counters = read()
        self._read_at = now
        self._rates: dict[str, float] = {}

    def sample(self, now: float) -> dict[str, float]:
        old, new, seconds = self._counters, self._read(), now - self._read_at
        self._counters, self._read_at = new, now
        for column, (field, step) in enumerate(self._steps.items()):
            rates = (
                (new[name][column] - old[name][column]) / seconds for name in new if name in old
            )
            total = sum(rate for rate in rates if 0 < rate < IMPOSSIBLE_RATE)
            self._rates[field] = steady(
                self._rates.get(field), total, step, fraction=NOTABLE_CHANGE
            )
        return dict(self._rates)
