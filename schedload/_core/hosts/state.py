"""One host as the chooser sees it: what it reports, and what is held on it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from schedload._core.placement.rating import DEFAULT_CLOCK, default_rating
from schedload._model.fields import LOAD_FIELDS

if TYPE_CHECKING:
    from schedload._core.holds.hold import Slot
    from schedload._model.fields import Fields

# Sockets of cores of CPU numbers.
Topology = tuple[tuple[tuple[int, ...], ...], ...]

# A CPU that is up to 30% busy still counts as free. The rest absorbs rounding in sums of loads.
FREE_CPU_SLACK = 0.7 + 1e-9

_LOAD_DEFAULTS: dict[str, Any] = dict.fromkeys(LOAD_FIELDS, 0)


class HostState:
    """After changing anything here, call `HostTable.changed`, which brings the rest up to date."""

    __slots__ = (
        "name", "key", "const", "stored", "dynamic", "overlay", "fields", "topology", "jobs",
        "interval", "heard_at", "joined_at", "gone_at", "joined", "present", "slow",
        "slots", "attached", "ended_jobs", "held_load", "held_mem", "held_gpus", "held_cpus",
        "held_counters", "cpus", "clock", "load_limit", "adj_load", "other_load", "free_cpus",
        "free_mem", "rating", "answering", "undrained", "unreserved", "general", "real",
        "under_limit",
    )  # fmt: skip

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = name.lower()
        self.const: Fields = {"hostname": name, "cpus": 1}
        self.stored: Fields = {}
        self.dynamic: Fields = {}
        # A drain that the reporter has not stored yet.
        self.overlay: Fields | None = None
        self.topology: Topology = ()
        # The load and memory of each job in the last report.
        self.jobs: dict[str, tuple[float, int]] = {}

        self.interval: float = 1
        self.heard_at = self.joined_at = self.gone_at = 0.0
        # Until a host has joined, nothing is known of it but its name.
        self.joined = False
        self.present = False
        self.slow = False

        self.slots: dict[Slot, None] = {}
        self.attached: dict[str, Slot] = {}
        # Released jobs whose use is still in the last report.
        self.ended_jobs: tuple[str, ...] = ()
        self.held_load: float = 0
        self.held_mem = 0
        self.held_gpus: frozenset[int] = frozenset()
        self.held_cpus: frozenset[int] = frozenset()
        self.held_counters: dict[str, int] = {}
        self.merge_layers()
        self.recompute()

    def __repr__(self) -> str:
        return f"<host {self.name}>"

    @property
    def slow_after(self) -> float:
        return self.heard_at + 3 * self.interval + 2

    def merge_layers(self) -> None:
        fields = _LOAD_DEFAULTS | self.const | self.stored | self.dynamic
        self.fields: Fields = fields
        if self.overlay:
            fields.update(self.overlay)
            for name, value in self.overlay.items():
                if value is None:
                    del fields[name]
        fields["hostname"] = self.name
        self.read_facts()

    def read_facts(self) -> None:
        get = self.fields.get
        self.cpus: float = self.fields["cpus"]
        self.clock: float = get("max_clock") or DEFAULT_CLOCK
        self.load_limit: float = get("load_limit", math.inf)
        self.undrained = not get("drained")
        self.unreserved = not get("reserved")
        self.general = not get("by_request")
        self.real = not get("fake")

    def recompute(self) -> None:
        """Work out the load, the free room and the rating."""
        fields = self.fields
        get = fields.get
        mem_total = get("mem_total", math.inf)
        other_load = fields["report_load"]
        held_load = self.held_load
        free_mem: Any = get("mem_free", 0 if mem_total == math.inf else mem_total)
        free_mem -= self.held_mem
        for job, (load, mem) in self.jobs.items():
            if slot := self.attached.get(job):
                other_load -= load
                held_load += max(0, load - slot.load)
                free_mem += min(mem, slot.mem)
            elif job in self.ended_jobs:
                other_load -= load
                free_mem += mem
        self.other_load = other_load = other_load if other_load > 0 else 0
        if free_mem > mem_total - self.held_mem:
            free_mem = mem_total - self.held_mem
        self.free_mem: int = free_mem if free_mem > 0 else 0

        adj_load = other_load + held_load
        if type(adj_load) is float:
            adj_load = (adj_load * 1e6 + 0.5) // 1 / 1e6  # round(), at a fifth of its cost
        spare = self.cpus - adj_load
        self.adj_load: float = adj_load
        self.free_cpus = int(spare + FREE_CPU_SLACK) if spare > 0 else 0
        self.under_limit = adj_load < self.load_limit
        self.answering = self.present and not self.slow
        self.rating = rating = (
            default_rating(
                cpus=self.cpus,
                clock=self.clock,
                pctcpu=fields["total_pctcpu"],
                adj_load=adj_load,
                mult=get("rating_mult") or 1,
                adder=get("rating_adder", 0),
            )
            if self.under_limit
            else 0
        )
        fields["adj_load"] = adj_load
        fields["free_cpus"] = self.free_cpus
        fields["rating"] = rating
        if rating <= 0 or not self.unreserved:
            fields["rating_text"] = "inf"
        else:
            fields["rating_text"] = "slow" if self.slow else f"{rating:.2f}"

    def free_gpus(self) -> list[int]:
        get = self.fields.get
        return [
            index
            for index in range(get("gpus", 0))
            if index not in self.held_gpus
            and not get(f"gpu{index}_busy")
            and not get(f"gpu{index}_failed")
        ]

    def bindable_cpus(self) -> int:
        return sum(len(core) for socket in self.topology for core in socket)

    def runs_job(self, job: str) -> bool:
        return self.answering and job in self.jobs

    def platform(self, level: str) -> str:
        get = self.fields.get
        facts: list[Any] = [get("osname"), get("archname")]
        if level == "fine":
            facts += [get("distro") or get("libc"), get("cpu_model")]
        return "/".join(str(fact or "unknown") for fact in facts)

    def charge(self, slot: Slot) -> None:
        self.slots[slot] = None
        self.held_load += slot.load
        self.held_mem += slot.mem
        if slot.gpus:
            self.held_gpus = self.held_gpus.union(slot.gpus)
        if slot.cpu_set:
            self.held_cpus = self.held_cpus.union(slot.cpu_set)
        for name, amount in slot.host_use:
            self.held_counters[name] = self.held_counters.get(name, 0) + amount
        if slot.job:
            self.attached[slot.job] = slot

    def discharge(self, slot: Slot) -> None:
        del self.slots[slot]
        self.held_load = self.held_load - slot.load if self.slots else 0
        self.held_mem -= slot.mem
        if slot.gpus:
            self.held_gpus = self.held_gpus.difference(slot.gpus)
        if slot.cpu_set:
            self.held_cpus = self.held_cpus.difference(slot.cpu_set)
        for name, amount in slot.host_use:
            self.held_counters[name] -= amount
        if slot.job and self.attached.pop(slot.job, None) and slot.job in self.jobs:
            self.ended_jobs += (slot.job,)
