"""Which of a host's GPUs a slot gets: the rule, and the choice."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import repeat
from operator import attrgetter

from schedload._core.holds.hold import Slot
from schedload._core.hosts.gpus import BUSY, FAILED, FIELDS, FREE, SHARED, WITHHELD, Device
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.placement.fit import fewer_than, one_or_more
from schedload._core.placement.rule import Rule
from schedload._core.policy import Policy
from schedload._core.request import ANY_DEVICE, DeviceNeeds, Needs, Query, Request
from schedload._expr.expression import compile_expression
from schedload._model.sentences import Advice
from schedload._model.text import counted
from schedload._model.units import format_size

_COST = 30
# A warning looks at no more slots than this, so that its step stays short.
_MOST_CHECKED = 64
_STATE_WORDS = {BUSY: "is busy outside schedload", FAILED: "does not answer"}


@lru_cache(maxsize=4096)
def is_model(wanted: str, model: str) -> bool:
    """A glob may start at any word, since listings leave out the maker's name."""
    wanted, model = wanted.casefold(), model.casefold()
    return wanted in model or fnmatchcase(f" {model}", f"* {wanted}")


def could_suit(device: Device, wanted: DeviceNeeds) -> bool:
    """Whether it would do if it were free."""
    return device.mem_total >= wanted.mem and is_model(wanted.model or "", device.model)


def _of_model(host: HostState, model: str | None) -> list[Device]:
    devices = host.devices()
    return [one for one in devices if is_model(model, one.model)] if model else devices


def usable(host: HostState, wanted: DeviceNeeds | None) -> list[Device]:
    """The devices that will do, in the order in which they are taken."""
    mem, model, shared = wanted or ANY_DEVICE
    devices = _of_model(host, model)
    if not shared:
        return [one for one in devices if one.state == FREE and one.mem_total >= mem]
    devices = [one for one in devices if one.mem_free >= mem]
    opened = sorted((one for one in devices if one.state == SHARED), key=attrgetter("mem_free"))
    return opened + [one for one in devices if one.state == FREE]


def chosen(host: HostState, needs: Needs) -> list[Device]:
    return usable(host, needs.device)[: needs.gpus]


def _slots(host: HostState, needs: Needs) -> int:
    devices, each = usable(host, needs.device), needs.gpus
    if not (needs.device and needs.device.shared):
        return len(devices) // each
    # The first devices stay first until one of them is full.
    rooms, slots = [one.mem_free // needs.device.mem for one in devices], 0
    while len(rooms) >= each:
        times = min(rooms[:each])
        slots += times
        rooms[:each] = [room - times for room in rooms[:each] if room > times]
    return slots


def _why_withheld(host: HostState, device: Device) -> str:
    return f": {host.fields[FIELDS[device.number].withheld]}" if device.state == WITHHELD else ""


def _faults(device: Device, wanted: DeviceNeeds) -> list[tuple[float, str]]:
    """Why a device will not do, and how far off each fault puts it. They add up to at most 1."""
    faults = []
    if wanted.model and not is_model(wanted.model, device.model):
        faults.append((0.4, "is another model"))
    is_open = device.state == FREE or (device.state == SHARED and wanted.shared)
    if device.mem_total < wanted.mem:
        words = "is too small" if device.mem_total else "reports no memory"
        faults.append((0.4 - 0.15 * device.mem_total / wanted.mem, words))
    elif is_open and wanted.shared and device.mem_free < wanted.mem:
        words = f"has {format_size(device.mem_free)} free"
        faults.append((0.1 - 0.05 * device.mem_free / wanted.mem, words))
    if not is_open:
        words = _STATE_WORDS.get(device.state, f"is {device.state}")
        faults.append((0.2 if device.state == WITHHELD else 0.1, words))
    return faults


@lru_cache(maxsize=4096)
def _gap(device: Device, wanted: DeviceNeeds) -> float:
    """It is cached, since a farm has few kinds of device."""
    return sum(gap for gap, _ in _faults(device, wanted))


def _nearest(host: HostState, wanted: DeviceNeeds) -> Device | None:
    """Of the devices that will not do, the one that comes nearest."""
    misses = [(gap, one) for one in host.devices() if (gap := _gap(one, wanted))]
    return min(misses)[1] if misses else None


def _describe_nearest(host: HostState, device: Device, wanted: DeviceNeeds) -> str:
    size = format_size(device.mem_total) if device.mem_total else ""
    facts = ", ".join(filter(None, [device.model, size]))
    name = f"GPU {device.number} ({facts})" if facts else f"GPU {device.number}"
    faults = " and ".join(words for _, words in _faults(device, wanted))
    return f"the nearest, {name}, {faults}{_why_withheld(host, device)}"


def _kind(wanted: DeviceNeeds) -> str:
    words = f" of model {wanted.model}" if wanted.model else ""
    words += f" with {format_size(wanted.mem)}" if wanted.mem else ""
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
        suited = [
            one
            for one in _of_model(host, wanted.model)
            if one.mem_total >= wanted.mem and one.state != WITHHELD
        ]
        return len(suited) >= needs.gpus

    def gap(host: HostState) -> float:
        devices = host.devices()
        gaps = list(filter(None, map(_gap, devices, repeat(wanted))))
        missing = 1 - (len(devices) - len(gaps)) / needs.gpus
        if needs.device and gaps:
            return missing * min(gaps)
        return missing if devices else missing + 1

    def test(host: HostState) -> bool:
        devices = host.devices()  # The largest is last.
        is_possible = len(devices) >= needs.gpus and devices[-1].mem_total >= wanted.mem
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
            cost=_COST,
        )
    ]


def model_warning(request: Request, slots: list[Slot]) -> str | None:
    """A warning if the request matches on `gpu_model`, and its host has several models."""
    for part in request.parts:
        needs, match = part.query.needs, part.query.selection.match
        if not (needs.gpus and match) or (needs.device and needs.device.model):
            continue
        if "gpu_model" not in compile_expression(match).names:
            continue
        for host in dict.fromkeys(slot.host for slot in slots[:_MOST_CHECKED] if slot.gpus):
            if len({one.model for one in host.devices()}) > 1:
                return Advice(
                    f"{host.name} has GPUs of several models, and a match on gpu_model chooses only"
                    " the host; to choose the device, ",
                    "use --gpu-model (gpu_model= in Python)",
                    "give its model",
                )
    return None
