"""What a host's fields say that it has and uses at this moment."""

from __future__ import annotations

from schedload._core.hosts.charge import Charge
from schedload._core.hosts.gpus import FIELDS, size_of, utilisation
from schedload._core.hosts.state import HostState


def gpu_util(host: HostState, index: int) -> float | None:
    """From 0 to 1, or None if it is not measured."""
    util = utilisation(host.fields, index)
    return None if util is None else util / 100


def gpu_part(host: HostState, slot: Charge, index: int) -> float:
    """How much of a device a slot has. A share's is its part of the memory."""
    if not slot.gpu_mem:
        return 1
    total = next((one.mem_total for one in host.devices() if one.number == index), 0)
    return min(1, slot.gpu_mem / total) if total else 0


def host_levels(host: HostState) -> dict[str, float]:
    """Its capacity, and all its use, whether through schedload or not."""
    fields, levels = host.fields, dict[str, float]()
    if host.general:
        levels["cpu_total"] = host.cpus
        levels["cpu_used"] = host.cpus * fields["total_pctcpu"] / 100
    if total := size_of(fields.get("mem_total", 0)):
        levels["mem_total"] = total
        if "mem_free" in fields:
            levels["mem_used"] = max(0, total - fields["mem_free"])
    if count := len(FIELDS[: fields.get("gpus", 0)]):
        levels["gpu_total"] = count
        utils = [util for index in range(count) if (util := gpu_util(host, index)) is not None]
        if utils:
            levels["gpu_used"] = sum(utils)
    return levels
