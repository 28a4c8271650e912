"""A host's GPUs, device by device: what each is, and how much of it is spoken for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from schedload._core.hosts.charge import Charge
from schedload._model.errors import UsageError
from schedload._model.fields import MAX_GPUS, Fields
from schedload._model.units import MB, as_number, parse_size

FREE, SHARED, HELD, BUSY, FAILED, WITHHELD = "free", "shared", "held", "busy", "failed", "withheld"

# Memory in use below this is the driver's own, and counts as none.
_OVERHEAD = 256 * MB


class FieldNames(NamedTuple):
    model: str
    uuid: str
    mem_total: str
    mem_used: str
    util: str
    busy: str
    failed: str
    withheld: str


# By the device's index.
FIELDS = [FieldNames(*(f"gpu{i}_{name}" for name in FieldNames._fields)) for i in range(MAX_GPUS)]


class DeviceProcess(NamedTuple):
    """A process on a device, as its reporter sees it."""

    gpu: int
    pid: int
    mem: int = 0
    user: str | None = None
    command: str = ""
    # The watched jobs that it is part of.
    jobs: tuple[str, ...] = ()


class Device(NamedTuple):
    """Devices sort smallest first. A size of 0 is not known."""

    mem_total: int
    number: int
    model: str
    state: str
    # Neither in use nor held by a share.
    mem_free: int
    # In use beyond what the shares account for.
    excess: int


@lru_cache(maxsize=1024)
def size_of(value: object) -> int:
    """A site may set a fake host's sizes to any value, such as `40G`."""
    try:
        return parse_size(as_number(value), "size")
    except UsageError:
        return 0


def read_devices(fields: Fields) -> list[Device]:
    """The devices as if none were held, smallest first."""
    get = fields.get
    names = FIELDS[: get("gpus", 0)]
    # A fake host may describe all its devices at once.
    models = [get(one.model) for one in names]
    if not any(models):
        models = [get("gpu_model")] * len(names)
    sizes = [get(one.mem_total) for one in names]
    if not any(sizes):
        sizes = [get("gpu_mem_total")] * len(names)
    devices = []
    for index, one in enumerate(names):
        state = BUSY if get(one.busy) else FREE
        state = WITHHELD if get(one.withheld) else FAILED if get(one.failed) else state
        total, used = size_of(sizes[index] or 0), size_of(get(one.mem_used, 0))
        used = used if used >= _OVERHEAD else 0
        model = str(models[index] or "")
        devices.append(Device(total, index, model, state, max(0, total - used), used))
    return sorted(devices)


def under_holds(
    device: Device, shares: list[Charge], processes: Sequence[DeviceProcess], *, is_whole: bool
) -> Device:
    """A held device. Each share takes the larger of what it holds and what it uses."""
    total, index, model, state, _, used = device
    if state in (FREE, BUSY):
        state = HELD if is_whole else SHARED
    measured = unmeasured = earlier_excess = 0
    processes = [one for one in processes if one.gpu == index]
    # A job's process in a container is outside its tree, and may be root's.
    possible_owners = {None, "root"}
    for share in shares:
        if own := sum(one.mem for one in processes if share.job in one.jobs):
            processes = [one for one in processes if share.job not in one.jobs]
            measured += max(own, share.gpu_mem)
            used -= own
        else:
            unmeasured += share.gpu_mem
            possible_owners.add(share.gpu_user)
            earlier_excess = max(earlier_excess, dict(share.gpu_excess).get(index, 0))
    # The rest may be the unmeasured shares' use, unless it is another user's or was there first.
    not_theirs = max(earlier_excess, sum(p.mem for p in processes if p.user not in possible_owners))
    excess = max(used - unmeasured, min(used, not_theirs)) if used >= _OVERHEAD else 0
    return Device(
        total, index, model, state, max(0, total - measured - unmeasured - excess), excess
    )


def memory_freed(fields: Fields, dynamic: Fields, index: int) -> int:
    """How much less is in use on a device, once these new values are taken in."""
    name = FIELDS[index].mem_used
    before = fields.get(name, 0)
    return max(0, size_of(before) - size_of(dynamic.get(name, before)))


def is_working(fields: Fields, index: int) -> bool | None:
    """Whether a device is computing. None if that is not measured."""
    measured = fields.get(FIELDS[index].util, fields.get(FIELDS[index].busy))
    return None if measured is None else bool(as_number(measured))
