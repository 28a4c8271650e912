"""One host as the chooser sees it: what it reports, and what is held on it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from schedload._core.hosts.charge import Charge
from schedload._core.hosts.gpus import (
    FIELDS,
    Device,
    DeviceProcess,
    is_working,
    memory_freed,
    read_devices,
    under_holds,
)
from schedload._model.fields import DERIVED_FIELDS, LOAD_FIELDS, Fields
from schedload._model.units import MAX_NUMBER

# Sockets of cores of CPU numbers.
Topology = tuple[tuple[tuple[int, ...], ...], ...]

DEFAULT_CLOCK = 2000
MAX_CLASSES = 10_000
# A CPU that is up to 30% busy still counts as free. The rest absorbs rounding in sums of loads.
FREE_CPU_SLACK = 0.7 + 1e-9

_LOAD_DEFAULTS: dict[str, Any] = dict.fromkeys(LOAD_FIELDS, 0)
_NO_LOANS: Mapping[Charge, float] = {}


@lru_cache(maxsize=4096)
def _two_places(hundredths: float) -> str:
    """Cached, since formatting a float is the slowest line of `recompute`."""
    return f"{hundredths / 100:.2f}"


class JobSocket(NamedTuple):
    """Where runners reach a host's reporter."""

    name: str
    uid: int
    # It can follow only the jobs whose runners are in the same namespaces.
    namespace: str


class FarmClasses(set[str]):
    """Every `class_` field that any host has had since the chooser started.

    None is forgotten, so that a class's jobs never go elsewhere while its hosts are down.
    """

    # Hosts that are not back after a restart may have any class.
    awaits_hosts = False

    @property
    def is_full(self) -> bool:
        return len(self) >= MAX_CLASSES

    def stand_ins(self, classes: Iterable[str]) -> list[str]:
        """For each `class_x` that the farm does not have, the field `x`, which then selects."""
        if self.awaits_hosts or self.is_full:
            return []
        names = [name.removeprefix("class_") for name in classes if name not in self]
        return [name for name in names if name not in DERIVED_FIELDS]


class HostState:
    """After changing a host, call `HostTable.changed`; after changing a draft, `recompute`."""

    __slots__ = (
        "name", "key", "const", "stored", "dynamic", "overlay", "fields", "topology", "jobs",
        "interval", "heard_at", "joined_at", "gone_at", "lost_at", "joined", "present", "slow",
        "slot_count", "attached", "ended_jobs", "held_load", "held_mem", "held_gpus", "held_cpus",
        "held_counters", "cpus", "bindable_cpus", "clock", "load_limit", "adj_load", "free_cpus",
        "free_mem", "rating", "answering", "undrained", "unreserved", "general", "real",
        "under_limit", "job_socket", "gpu_shares", "gpu_processes", "gpu_worked_at", "sensed_at",
        "farm_classes", "lent", "is_emptied", "_unheld_devices", "_devices",
    )  # fmt: skip

    def __init__(self, name: str, farm_classes: FarmClasses) -> None:
        self.name = name
        self.farm_classes = farm_classes
        self.key = name.lower()
        self.const: Fields = {"hostname": name, "cpus": 1}
        self.stored: Fields = {}
        self.dynamic: Fields = {}
        # A reservation or a drain, or its end, that the reporter has not stored yet.
        self.overlay: Fields | None = None
        self.topology: Topology = ()
        self.bindable_cpus = 0
        self.job_socket: JobSocket | None = None
        # The load and memory of each job in the last report.
        self.jobs: dict[str, tuple[float, int]] = {}
        self.gpu_processes: tuple[DeviceProcess, ...] = ()
        # When each GPU was last seen computing under a hold.
        self.gpu_worked_at: dict[int, float] = {}
        # When each sensor's field was read, if the reporter says.
        self.sensed_at: dict[str, float] = {}

        self.interval: float = 1
        self.heard_at = self.joined_at = self.gone_at = 0.0
        # If it is gone, requests that only it can serve wait until then.
        self.lost_at = 0.0
        # Until a host has joined, nothing is known of it but its name.
        self.joined = False
        self.present = False
        self.slow = False
        self.is_emptied = False

        # Released jobs whose use is still in the last report.
        self.ended_jobs: frozenset[str] = frozenset()
        self._hold_nothing()
        self.merge_layers()
        self.recompute()

    def _hold_nothing(self) -> None:
        self.slot_count = 0
        self.attached: dict[str, Charge] = {}
        self.held_load: float = 0
        # The CPUs that each slot has lent. It is replaced and never changed, so drafts share it.
        self.lent = _NO_LOANS
        self.held_mem = 0
        # A number is here once for each slot on that device.
        self.held_gpus: tuple[int, ...] = ()
        self.gpu_shares: tuple[Charge, ...] = ()
        self.held_cpus: tuple[int, ...] = ()
        self.held_counters: dict[str, int] = {}

    def __repr__(self) -> str:
        return f"<host {self.name}>"

    @property
    def slow_after(self) -> float:
        return self.heard_at + 3 * self.interval + 2

    def merge_layers(self) -> None:
        fields = _LOAD_DEFAULTS | self.const | self.stored | self.dynamic
        self.fields: Fields = fields
        self._unheld_devices: list[Device] | None = None
        if self.overlay:
            fields.update(self.overlay)
            for name, value in self.overlay.items():
                if value is None:
                    del fields[name]
        fields["hostname"] = self.name
        get = fields.get
        self.cpus: float = fields["cpus"]
        self.clock: float = get("max_clock") or DEFAULT_CLOCK
        self.load_limit: float = get("load_limit", math.inf)
        self.undrained = not get("drained")
        self.unreserved = not get("reserved")
        self.general = not get("by_request")
        self.real = not get("fake")

    def recompute(self) -> None:
        """Work out the load, the free room and the default rating."""
        self._devices: list[Device] | None = None
        fields = self.fields
        get = fields.get
        mem_total = get("mem_total", math.inf)
        other_load = fields["report_load"]
        held_load = self.held_load
        free_mem: Any = get("mem_free", 0 if mem_total == math.inf else mem_total)
        free_mem -= self.held_mem
        if self.jobs:
            for job, (load, mem) in self.jobs.items():
                if slot := self.attached.get(job):
                    other_load -= load
                    held_load += max(0, load - slot.load + self.lent.get(slot, 0))
                    free_mem += min(mem, slot.mem)
                elif job in self.ended_jobs:
                    other_load -= load
                    free_mem += mem
        if free_mem > mem_total - self.held_mem:
            free_mem = mem_total - self.held_mem
        self.free_mem: int = free_mem if free_mem > 0 else 0

        adj_load = other_load + held_load if other_load > 0 else held_load
        if type(adj_load) is float:
            adj_load = (adj_load * 1e6 + 0.5) // 1 / 1e6  # round(), at a fifth of its cost
        spare = self.cpus - adj_load
        self.adj_load: float = adj_load
        self.free_cpus = int(spare + FREE_CPU_SLACK) if spare > 0 else 0
        self.under_limit = adj_load < self.load_limit
        self.answering = self.present and not self.slow

        busy = 0.8 + 0.2 * (fields["total_pctcpu"] + 1) / 100
        mult = get("rating_mult") or 1
        cost = 1e9 * busy * (adj_load + 1) * mult / (self.cpus * 0.4 * self.clock)
        is_usable = self.under_limit and 0 < cost < math.inf
        self.rating: float = math.log(cost) + get("rating_adder", 0) if is_usable else 0
        fields["adj_load"] = adj_load
        fields["free_cpus"] = self.free_cpus
        fields["rating"] = self.rating
        if self.rating <= 0 or not self.unreserved:
            fields["rating_text"] = "inf"
        elif self.slow:
            fields["rating_text"] = "slow"
        else:
            fields["rating_text"] = _two_places((self.rating * 100 + 0.5) // 1)

    def devices(self) -> list[Device]:
        """Its GPUs, smallest first. They are worked out only when asked for."""
        if self._devices is None:
            if self._unheld_devices is None:
                self._unheld_devices = read_devices(self.fields) if "gpus" in self.fields else []
            held, devices = self.held_gpus, self._unheld_devices
            if held:
                devices = [self._under_holds(one) if one.number in held else one for one in devices]
            if self.fields.get("gpu_unified"):
                most = self.free_mem
                devices = [one._replace(mem_free=min(one.mem_free, most)) for one in devices]
            self._devices = devices
        return self._devices

    def holds_on_gpu(self, index: int) -> tuple[list[Charge], bool]:
        """The shares of a device, and whether any slot holds it whole."""
        shares = [share for share in self.gpu_shares if index in share.gpus]
        return shares, len(shares) < self.held_gpus.count(index)

    def _under_holds(self, device: Device) -> Device:
        shares, is_whole = self.holds_on_gpu(device.number)
        return under_holds(device, shares, self.gpu_processes, is_whole=is_whole)

    def take_values(self, dynamic: Fields) -> None:
        """New values of dynamic fields that it has, and that `merge_layers` does not copy."""
        self.dynamic.update(dynamic)
        self.fields.update(dynamic)
        self._unheld_devices = None

    def note_gpu_use(self, dynamic: Fields, now: float) -> None:
        """Call this before taking in a report's values."""
        for index in self.held_gpus:
            if index < len(FIELDS) and is_working(self.fields, index):
                self.gpu_worked_at[index] = now
        for share in self.gpu_shares:
            share.gpu_excess = tuple(
                (index, max(0, excess - memory_freed(self.fields, dynamic, index)))
                for index, excess in share.gpu_excess
                if excess
            )

    def runs_job(self, job: str) -> bool:
        return self.answering and job in self.jobs

    def lendable(self, slot: Charge) -> float:
        """The CPUs that a slot holds, and neither uses nor has lent. It must have a job."""
        if self.attached.get(slot.job or "") is not slot:
            return 0
        left = slot.load - self.lent.get(slot, 0)
        used = self.jobs.get(slot.job or "", (0, 0))[0]
        return max(0, min(left, int(left - used + FREE_CPU_SLACK)))

    def lend(self, lender: Charge, cpus: float) -> None:
        """They count once while they are lent. A negative number gives them back."""
        lent = {**self.lent, lender: round(self.lent.get(lender, 0) + cpus, 6)}
        self.lent = {slot: its for slot, its in lent.items() if its}
        self.held_load -= cpus

    def charge(self, slot: Charge) -> None:
        self.slot_count += 1
        self.held_load += slot.load
        if slot.lender:
            self.lend(slot.lender, slot.borrowed)
        self.held_mem += slot.mem
        self.held_gpus += slot.gpus
        if slot.gpu_mem:
            self.gpu_shares += (slot,)
        self.held_cpus += slot.cpu_set
        for name, amount in slot.host_use:
            self.held_counters[name] = self.held_counters.get(name, 0) + amount
        if slot.job:
            self.attached[slot.job] = slot

    def discharge(self, slot: Charge) -> None:
        if self.lent:
            if slot.lender and slot.lender in self.lent:
                self.lend(slot.lender, -slot.borrowed)
            self.lend(slot, -self.lent.get(slot, 0))
        self.slot_count -= 1
        self.held_load = self.held_load - slot.load if self.slot_count else 0
        self.held_mem -= slot.mem
        if slot.gpus:
            self.held_gpus = _without(self.held_gpus, slot.gpus)
            self.gpu_shares = tuple(one for one in self.gpu_shares if one is not slot)
        if slot.cpu_set:
            self.held_cpus = _without(self.held_cpus, slot.cpu_set)
        for name, amount in slot.host_use:
            self.held_counters[name] -= amount
        if slot.job:
            self.detach(slot)

    def detach(self, slot: Charge) -> None:
        if slot.job and self.attached.pop(slot.job, None) and slot.job in self.jobs:
            self.ended_jobs |= {slot.job}

    # Drafts: copies on which placement asks "what if?", leaving the host itself alone.

    def draft(self) -> HostState:
        draft = HostState.__new__(HostState)
        for name, value in zip(HostState.__slots__, _all_values(self), strict=True):
            setattr(draft, name, value)
        draft.fields = self.fields.copy()
        draft.attached, draft.held_counters = self.attached.copy(), self.held_counters.copy()
        return draft

    def without(self, slots: Iterable[Charge]) -> HostState:
        draft = self.draft()
        for slot in slots:
            draft.discharge(slot)
        draft.recompute()
        return draft

    def lending(self, slot: Charge) -> HostState:
        """With a slot's idle CPUs free, however loaded the host is: they were granted already."""
        cpus, most = self.lendable(slot), min(self.cpus, self.load_limit)
        if not 0 < cpus <= most:
            return self
        draft = self.draft()
        draft.held_load -= cpus + max(0, max(self.adj_load, self.held_load) - most)
        draft.recompute()
        return draft

    def with_holds_ended(self) -> HostState:
        draft = self.draft()
        draft.ended_jobs = self.ended_jobs.union(self.attached)
        for index, names in enumerate(FIELDS[: self.fields.get("gpus", 0)]):
            if index in self.held_gpus:
                draft.fields[names.busy] = draft.fields[names.mem_used] = 0
        draft._unheld_devices = None
        draft._hold_nothing()
        draft.recompute()
        return draft

    def emptied(self) -> HostState:
        """With no holds or load, all its memory and GPUs free, and no limit set by a sensor."""
        draft = self.draft()
        fields = draft.fields
        draft._hold_nothing()
        draft.jobs, fields["report_load"], draft.is_emptied = {}, 0, True
        if "mem_free" in fields:
            fields["mem_free"] = MAX_NUMBER
        for names in FIELDS[: fields.get("gpus", 0)]:
            fields[names.busy] = fields[names.failed] = fields[names.mem_used] = 0
        draft._unheld_devices = None
        if "load_limit" in self.dynamic:
            draft.load_limit = math.inf
        fields |= {name: MAX_NUMBER for name in self.dynamic if name.startswith("counter_")}
        draft.recompute()
        return draft


_all_values = attrgetter(*HostState.__slots__)


def _without(numbers: tuple[int, ...], gone: tuple[int, ...]) -> tuple[int, ...]:
    """Remove each of `gone` once."""
    pending, left = set(gone), []
    for number in numbers:
        if number in pending:
            pending.remove(number)
        else:
            left.append(number)
    return tuple(left)
