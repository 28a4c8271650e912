"""A host's GPUs, device by device: what each is, and how much of it is spoken for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from schedload._core.hosts.charge import Charge
from schedload._model.errors import UsageError
from schedload._model.fields import MAX_GPUS, Fields
from schedload._model.units import GB, MB, as_number, parse_size

FREE, SHARED, HELD, BUSY, FAILED, WITHHELD = "free", "shared", "held", "busy", "failed", "withheld"

# Memory in use below this is the driver's own, and counts as none.
_OVERHEAD = 256 * MB
_NAMEPLATE_STEP = 4


class FieldNames(NamedTuple):
    model: str
    uuid: str
    mem_total: str
    mem_used: str
    util: str
    busy: str
    failed: str
    withheld: str
    exclusive: str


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
    # Its percentage of the device's time, if it shares that and the driver says.
    util: int | None = None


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
    # What it counts as having when it is taken whole.
    nameplate: int
    # Whether it takes only one process at a time.
    is_exclusive: bool
    # By how much its shares, and what is in use beyond them, exceed its memory.
    shortfall: int = 0


def nameplate(total: int) -> int:
    """A card that is sold as 80G has at least 80 thousand million bytes, and less than 80G."""
    sold_as = -(-total // (_NAMEPLATE_STEP * GB)) * _NAMEPLATE_STEP
    return sold_as * GB if total >= sold_as * 10**9 else total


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
        sizes = [get("mem_total" if get("gpu_unified") else "gpu_mem_total")] * len(names)
    devices = []
    for index, one in enumerate(names):
        state = BUSY if get(one.busy) else FREE
        state = WITHHELD if get(one.withheld) else FAILED if get(one.failed) else state
        total, used = size_of(sizes[index] or 0), size_of(get(one.mem_used, 0))
        used = used if used >= _OVERHEAD else 0
        model = str(models[index] or "")
        free, is_exclusive = max(0, total - used), bool(get(one.exclusive))
        devices.append(
            Device(total, index, model, state, free, used, nameplate(total), is_exclusive)
        )
    return sorted(devices)


def under_holds(
    device: Device, shares: list[Charge], processes: Sequence[DeviceProcess], *, is_whole: bool
) -> Device:
    """A held device. Each share takes the larger of what it holds and what it uses."""
    index, state, used = device.number, device.state, device.excess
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
    left = device.mem_total - measured - unmeasured - excess
    free = 0 if device.is_exclusive else max(0, left)
    return device._replace(state=state, mem_free=free, excess=excess, shortfall=max(0, -left))


def memory_freed(fields: Fields, dynamic: Fields, index: int) -> int:
    """How much less is in use on a device, once these new values are taken in."""
    name = FIELDS[index].mem_used
    before = fields.get(name, 0)
    return max(0, size_of(before) - size_of(dynamic.get(name, before)))


def utilisation(fields: Fields, index: int) -> float | None:
    """In percent, or None if it is not measured."""
    util = as_number(fields.get(FIELDS[index].util)) if index < len(FIELDS) else None
    return min(max(util, 0), 100) if isinstance(util, int | float) else None


def is_working(fields: Fields, index: int) -> bool | None:
    """Whether a device is computing. None if that is not measured."""
    measured = fields.get(FIELDS[index].util, fields.get(FIELDS[index].busy))
    return None if measured is None else bool(as_number(measured))
