"""Which of a host's GPUs a slot gets: the rule, and the choice."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from operator import attrgetter

from schedload._core.hosts.gpus import BUSY, FAILED, FIELDS, FREE, SHARED, WITHHELD, Device
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.placement.fit import fewer_than, one_or_more
from schedload._core.placement.rule import Rule
from schedload._core.policy import Policy
from schedload._core.request import ANY_DEVICE, DeviceNeeds, Needs, Query
from schedload._expr.expression import compile_expression
from schedload._model.text import counted
from schedload._model.units import format_size

_COST = 30
_STATE_WORDS = {BUSY: "is busy outside schedload", FAILED: "does not answer"}


@lru_cache(maxsize=4096)
def is_model(wanted: str, model: str) -> bool:
    """A glob may start at any word, since listings leave out the maker's name."""
    wanted, model = wanted.casefold(), model.casefold()
    return wanted in model or fnmatchcase(f" {model}", f"* {wanted}")


def _meets(host: HostState, device: Device, match: str) -> bool:
    expression = compile_expression(match)
    own = {"gpu_model": device.model or None, "gpu_mem_total": device.mem_total or None}
    if host.is_emptied and not own.keys() >= {*expression.names}:
        return True  # The other fields may change. `could_pass_later` has said whether they can.
    values = (own[name] if name in own else host.fields.get(name) for name in expression.names)
    return bool(expression.evaluate_values(*values))


def _is_of_kind(host: HostState, device: Device, wanted: DeviceNeeds) -> bool:
    if wanted.model and not is_model(wanted.model, device.model):
        return False
    return not wanted.match or _meets(host, device, wanted.match)


def _size(device: Device, wanted: DeviceNeeds) -> int:
    return device.mem_total if wanted.shared else device.nameplate


def could_suit(host: HostState, device: Device, wanted: DeviceNeeds) -> bool:
    """Whether it would do if it were free."""
    return _size(device, wanted) >= wanted.mem and _is_of_kind(host, device, wanted)


def usable(host: HostState, wanted: DeviceNeeds | None) -> list[Device]:
    """The devices that will do, in the order in which they are taken."""
    mem, model, shared, match = wanted = wanted or ANY_DEVICE
    devices = host.devices()
    if model or match:
        devices = [one for one in devices if _is_of_kind(host, one, wanted)]
    if not shared:
        return [one for one in devices if one.state == FREE and one.nameplate >= mem]
    devices = [one for one in devices if one.mem_free >= mem]
    opened = sorted((one for one in devices if one.state == SHARED), key=attrgetter("mem_free"))
    return opened + [one for one in devices if one.state == FREE]


def _memory_in_all(needs: Needs) -> int:
    return needs.mem + (needs.device or ANY_DEVICE).mem * needs.gpus


def host_memory(host: HostState, needs: Needs) -> int:
    """What a slot takes of the host's memory, which some GPUs use in place of their own."""
    return _memory_in_all(needs) if host.fields.get("gpu_unified") else needs.mem


def chosen(host: HostState, needs: Needs) -> list[Device]:
    return usable(host, needs.device)[: needs.gpus]


def _slots(host: HostState, needs: Needs) -> int:
    devices, each = usable(host, needs.device), needs.gpus
    if not (needs.device and needs.device.shared):
        return len(devices) // each
    # The first devices stay first until one of them is full.
    rooms = [1 if one.is_exclusive else one.mem_free // needs.device.mem for one in devices]
    slots = 0
    while len(rooms) >= each:
        times = min(rooms[:each])
        slots += times
        rooms[:each] = [room - times for room in rooms[:each] if room > times]
    return slots


def _why_withheld(host: HostState, device: Device) -> str:
    return f": {host.fields[FIELDS[device.number].withheld]}" if device.state == WITHHELD else ""


def _faults(device: Device, wanted: DeviceNeeds, is_of_kind: bool) -> list[tuple[float, str]]:
    """Why a device will not do, and how far off each fault puts it. They add up to at most 1."""
    faults = []
    if not is_of_kind:
        faults.append((0.4, "does not match" if wanted.match else "is another model"))
    is_open = device.state == FREE or (device.state == SHARED and wanted.shared)
    if _size(device, wanted) < wanted.mem:
        words = "is too small" if device.mem_total else "reports no memory"
        faults.append((0.4 - 0.15 * device.mem_total / wanted.mem, words))
    elif is_open and wanted.shared and device.mem_free < wanted.mem:
        is_taken = device.is_exclusive and device.state == SHARED
        words = (
            "takes one job at a time" if is_taken else f"has {format_size(device.mem_free)} free"
        )
        faults.append((0.1 - 0.05 * device.mem_free / wanted.mem, words))
    if not is_open:
        words = _STATE_WORDS.get(device.state, f"is {device.state}")
        faults.append((0.2 if device.state == WITHHELD else 0.1, words))
    return faults


@lru_cache(maxsize=4096)
def _sum_of_faults(device: Device, wanted: DeviceNeeds, is_of_kind: bool) -> float:
    """It is cached, since a farm has few kinds of device."""
    return sum(gap for gap, _ in _faults(device, wanted, is_of_kind))


def _gap(host: HostState, device: Device, wanted: DeviceNeeds) -> float:
    return _sum_of_faults(device, wanted, _is_of_kind(host, device, wanted))


def _nearest(host: HostState, wanted: DeviceNeeds) -> Device | None:
    """Of the devices that will not do, the one that comes nearest."""
    misses = [(gap, one) for one in host.devices() if (gap := _gap(host, one, wanted))]
    return min(misses)[1] if misses else None


def _describe_nearest(host: HostState, device: Device, wanted: DeviceNeeds) -> str:
    size = format_size(device.mem_total) if device.mem_total else ""
    facts = ", ".join(filter(None, [device.model, size]))
    name = f"GPU {device.number} ({facts})" if facts else f"GPU {device.number}"
    faults = (words for _, words in _faults(device, wanted, _is_of_kind(host, device, wanted)))
    return f"the nearest, {name}, {' and '.join(faults)}{_why_withheld(host, device)}"


def _kind(wanted: DeviceNeeds) -> str:
    words = f" of model {wanted.model}" if wanted.model else ""
    words += f" with {format_size(wanted.mem)}" if wanted.mem else ""
    words += f" matching {wanted.match}" if wanted.match else ""
    return f"{words} to share" if wanted.shared else words


def rules(query: Query, policy: Policy) -> Iterable[Rule]:
    needs = query.needs
    if not needs.gpus:
        return ()
    wanted = needs.device or ANY_DEVICE

    def actual(host: HostState) -> str:
        devices, found = host.devices(), len(usable(host, wanted))
        nearest = _nearest(host, wanted)
        if not needs.device or not nearest:
            withheld = [one for one in devices if one.state == WITHHELD]
            reasons = [
                f"GPU {one.number} is withheld{_why_withheld(host, one)}" for one in withheld
            ]
            return "; ".join([f"{found} of {len(devices)} free", *reasons[:2]])
        words = _describe_nearest(host, nearest, wanted)
        return f"it has {found}, and {words}" if found else words

    def could_pass_later(host: HostState, table: HostTable) -> bool:
        names = compile_expression(wanted.match).names if wanted.match else ()
        may_change = any(table.may_change(host, name) for name in names)
        lasting = wanted._replace(match=None) if may_change else wanted
        offered = (one for one in host.devices() if one.state != WITHHELD)
        return sum(could_suit(host, one, lasting) for one in offered) >= needs.gpus

    def gap(host: HostState) -> float:
        devices = host.devices()
        gaps = [gap for one in devices if (gap := _gap(host, one, wanted))]
        missing = 1 - (len(devices) - len(gaps)) / needs.gpus
        if needs.device and gaps:
            return missing * min(gaps)
        return missing if devices else missing + 1

    def test(host: HostState) -> bool:
        devices = host.devices()  # The largest is last.
        is_possible = len(devices) >= needs.gpus and devices[-1].nameplate >= wanted.mem
        return is_possible and len(usable(host, wanted)) >= needs.gpus

    noun, kind = "GPU" if wanted.shared else "free GPU", _kind(wanted)
    return [
        Rule(
            counted(needs.gpus, noun) + kind,
            fewer_than(needs.gpus, noun) + kind,
            one_or_more(needs.gpus, "GPU") + kind,
            test,
            actual,
            could_pass_later,
            gap,
            slots=lambda host: _slots(host, needs),
            cost=_COST * (4 if wanted.match else 1),
        )
    ]


def unified_memory(query: Query, policy: Policy) -> Iterable[Rule]:
    """For a host whose GPUs have no memory of their own."""
    needs = query.needs
    if not (needs.device and needs.device.mem):
        return

    def slots(host: HostState) -> float:
        size = host_memory(host, needs)
        return host.free_mem // size if size > needs.mem else math.inf

    size = format_size(_memory_in_all(needs))
    yield Rule(
        f"{size} of free memory, where the GPU uses the host's",
        f"has less than {size} free of the memory that it shares with its GPU",
        f"{size} of memory",
        slots,
        lambda host: f"{format_size(host.free_mem)} free",
        lambda host, table: host.fields.get("mem_total", 0) >= host_memory(host, needs),
        slots=slots,
    )
