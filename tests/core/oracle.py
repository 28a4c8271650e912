"""A brute-force placer, written from the manual. It shares no code with the scheduler.

A host is a dict of its fields, and a part is a dict of request keywords, with `mem` in bytes
and `use` as a dict.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

MATCHES = {
    None: lambda host: True,
    "cpus >= 4": lambda host: host["cpus"] >= 4,
    "cpus < 4": lambda host: host["cpus"] < 4,
    "adj_load < 2": lambda host: host["adj_load"] < 2,
}
# The matches that do not depend on const and stored fields alone.
CHANGING_MATCHES = {"adj_load < 2"}
GATES = ("max_jobs", "jobs_running", "keep_idle_cpus")
# What a host loses when it is idle, unreserved and undrained.
PASSING_FIELDS = ("report_load", "mem_free", "gpu0_busy", "reserved", "drained")
ROUNDING = 1e-9


class Request(NamedTuple):
    parts: list[dict]
    user: str = "user"
    key: str | None = None
    # True for a request that waits, too.
    allow_none: bool = True

    def part_of_each_slot(self):
        return [index for index, part in enumerate(self.parts) for _ in range(part.get("count", 1))]


class Slot(NamedTuple):
    host: str
    load: float
    mem: int
    gpus: tuple[int, ...]
    cpu_set: tuple[int, ...]
    use: dict[str, int]


def cpus_of(part):
    return part.get("cpus", 1 if part.get("bind") else 0)


def load_of(part, host):
    load = part.get("hold_load", cpus_of(part) or 1)
    return host["cpus"] if load == -1 else load


def selection_rules(part, host):
    classes = part.get("classes")
    return {
        "classes": not classes or any(host.get("class_" + name) for name in classes),
        "match": MATCHES[part.get("match")](host),
        "drained": not host.get("drained"),
        "reserved": part.get("allow_reserved") or not host.get("reserved"),
    }


def matches(part, host):
    return all(selection_rules(part, host).values())


def is_under_load_limit(part, host):
    limit, load = host.get("load_limit", math.inf), host["adj_load"]
    return load < limit and load + load_of(part, host) <= limit + ROUNDING


def amounts(slots):
    return {
        "cpus": sum(slot.load for slot in slots),
        "mem": sum(slot.mem for slot in slots),
        "gpus": sum(len(slot.gpus) for slot in slots),
        "jobs": len(slots),
    }


@dataclass
class Oracle:
    counters: dict[str, int] = field(default_factory=dict)
    host_counters: dict[str, int] = field(default_factory=dict)
    user_limit: dict[str, float] = field(default_factory=dict)
    max_holds_per_user: float = math.inf
    hosts: dict[str, dict] = field(default_factory=dict)
    # By user and key.
    holds: dict[tuple[str, str], list[Slot]] = field(default_factory=dict)

    def can_place(self, request):
        """Whether some hosts, taken in some order, give every slot room at its turn."""
        return self._search(request, None)

    def is_valid(self, request, hostnames):
        """The same, for these hosts: one for each slot, in the order of the parts."""
        parts = request.part_of_each_slot()
        if len(hostnames) != len(parts):
            return False
        return self._search(request, Counter(zip(parts, hostnames, strict=True)))

    def can_place_when_empty(self, request):
        """Whether it fits with no holds, load, reservations or drains."""
        return self._emptied().can_place(request)

    def _emptied(self):
        hosts = {
            name: {key: value for key, value in host.items() if key not in PASSING_FIELDS}
            for name, host in self.hosts.items()
        }
        return replace(self, hosts=hosts, holds={})

    def is_ruled_out(self, request):
        """Whether it would not fit an empty farm even with every gate and changing match met."""
        parts = [
            {
                name: value
                for name, value in part.items()
                if name not in GATES and not (name == "match" and value in CHANGING_MATCHES)
            }
            for part in request.parts
        ]
        return not self.can_place_when_empty(request._replace(parts=parts))

    def grant(self, request, key, slots):
        """Check a grant and enter it. Each slot is a host's name, load, memory, GPUs and CPUs."""
        assert self.is_valid(request, [slot[0] for slot in slots]), (request, slots)
        self.holds.pop((request.user, key), None)
        taken = []
        for index, granted in zip(request.part_of_each_slot(), slots, strict=True):
            part = request.parts[index]
            slot = Slot(*granted, part.get("use", {}))
            host = self._state(slot.host, self._held() + taken)
            assert (slot.load, slot.mem) == (load_of(part, host), part.get("mem", 0))
            for numbers, wanted, free in (
                (slot.gpus, part.get("gpus", 0), host["free_gpus"]),
                (slot.cpu_set, cpus_of(part) if part.get("bind") else 0, host["unbound"]),
            ):
                assert len(numbers) == len(set(numbers) & set(free)) == wanted, (slot, free)
            taken.append(slot)
        self.holds[request.user, key] = taken

    def _held(self):
        return [slot for slots in self.holds.values() for slot in slots]

    def _state(self, name, held):
        """A host's fields, with what is left of it under the slots in `held`."""
        host = self.hosts[name]
        here = [slot for slot in held if slot.host == name]
        held_load = sum(slot.load for slot in here)
        adj_load = host.get("report_load", 0) + held_load
        total_mem = host.get("mem_total", 0)
        return host | {
            "name": name,
            "held_load": held_load,
            "adj_load": adj_load,
            "free_cpus": int(max(0, host["cpus"] - adj_load) + 0.7 + ROUNDING),
            "free_mem": max(
                0, min(total_mem, host.get("mem_free", total_mem)) - sum(slot.mem for slot in here)
            ),
            "free_gpus": [
                gpu
                for gpu in range(host.get("gpus", 0))
                if not host.get(f"gpu{gpu}_busy") and all(gpu not in slot.gpus for slot in here)
            ],
            "unbound": [
                cpu
                for cpu in range(host.get("bindable", 0))
                if all(cpu not in slot.cpu_set for slot in here)
            ],
        }

    def _free_units(self, counter, host, held):
        if counter in self.counters:
            total = self.counters[counter]
        else:
            total = host.get("counter_" + counter, self.host_counters.get(counter, 0))
            held = [slot for slot in held if slot.host == host["name"]]
        return total - sum(slot.use.get(counter, 0) for slot in held)

    def _faults(self, request, part, name, held):
        """The rules that keep one slot of a part off a host."""
        host, cpus, use = self._state(name, held), cpus_of(part), part.get("use", {})
        mem, gpus = part.get("mem", 0), part.get("gpus", 0)
        needs_a_cpu = request.allow_none or mem or gpus or use or part.get("count", 1) > 1
        passes = selection_rules(part, host) | {
            "avoid": name not in part.get("avoid", ()),
            "load_limit": is_under_load_limit(part, host),
            "cpus": host["free_cpus"] >= (cpus or bool(needs_a_cpu))
            and (not cpus or host["held_load"] + cpus <= host["cpus"]),
            "mem": host["free_mem"] >= mem,
            "gpus": len(host["free_gpus"]) >= gpus,
            "bind": len(host["unbound"]) >= (cpus if part.get("bind") else 0),
            **{counter: self._free_units(counter, host, held) >= use[counter] for counter in use},
        }
        return {rule for rule, is_met in passes.items() if not is_met}

    def _slot(self, part, name, held):
        host, bound = self._state(name, held), cpus_of(part) if part.get("bind") else 0
        devices, cpu_set = host["free_gpus"][: part.get("gpus", 0)], host["unbound"][:bound]
        mem, use = part.get("mem", 0), part.get("use", {})
        return Slot(name, load_of(part, host), mem, tuple(devices), tuple(cpu_set), use)

    def _take(self, request, part, name, held):
        """One slot of a part on a host, or None."""
        return None if self._faults(request, part, name, held) else self._slot(part, name, held)

    def obstacles(self, request, part, name):
        """The rules that leave a host room for fewer of a part's slots than it has when empty.

        It is None if the host could never take one.
        """
        empty, held, on_empty, found = self._emptied(), self.held_by_others(request), [], set()
        for _ in range(1 if part.get("distinct") else part.get("count", 1)):
            lasting = empty._faults(request, part, name, on_empty)
            if lasting - ({"match"} if part.get("match") in CHANGING_MATCHES else set()):
                break
            found |= self._faults(request, part, name, held)
            on_empty.append(empty._slot(part, name, on_empty))
            held.append(self._slot(part, name, held))
        return found if on_empty else None

    def held_by_others(self, request):
        """Every slot but those of the hold that a request would replace."""
        own = request.user, request.key
        return [slot for name, slots in self.holds.items() if name != own for slot in slots]

    def gate_is_open(self, part, held):
        if not any(name in part for name in GATES):
            return True
        states = (self._state(name, held) for name in self.hosts)
        matching = [host for host in states if matches(part, host)]
        total = sum(host["cpus"] for host in matching)
        max_jobs, keep_idle = (
            math.floor(-value * total) if value < 0 else value
            for value in (part.get("max_jobs", -1), part.get("keep_idle_cpus", 0))
        )
        free = sum(host["free_cpus"] for host in matching if is_under_load_limit(part, host))
        return part.get("jobs_running", 0) < max_jobs and free >= keep_idle

    def _may_join(self, part, name, others):
        """Whether a part that already has slots on the hosts `others` may take this one."""
        if part.get("distinct") and name in others:
            return False
        if "same" not in part:
            return True
        values = {self.hosts[one].get(part["same"]) for one in (name, *others)}
        return len(values) == 1 and None not in values

    def _is_within_limit(self, own, taken):
        held, more = amounts(own), amounts(taken)
        return all(
            not more[kind] or held[kind] + more[kind] <= most + ROUNDING
            for kind, most in self.user_limit.items()
        )

    def _own_holds(self, request):
        mine = {key: slots for (user, key), slots in self.holds.items() if user == request.user}
        return [slots for key, slots in mine.items() if key != request.key]

    def is_within_limits(self, request):
        """Whether its user may have it, if a slot that takes every CPU takes only one."""
        own, parts = (
            self._own_holds(request),
            map(request.parts.__getitem__, request.part_of_each_slot()),
        )
        least = [
            Slot(
                "",
                load_of(part, {"cpus": 1}),
                part.get("mem", 0),
                (0,) * part.get("gpus", 0),
                (),
                {},
            )
            for part in parts
        ]
        held = [slot for slots in own for slot in slots]
        return len(own) < self.max_holds_per_user and self._is_within_limit(held, least)

    def _search(self, request, allowed):
        """Try every order of taking slots. `allowed` counts the slots of each part on each host."""
        own = self._own_holds(request)
        if len(own) >= self.max_holds_per_user:
            return False
        own = [slot for slots in own for slot in slots]
        held = self.held_by_others(request)
        if request.allow_none and not all(self.gate_is_open(part, held) for part in request.parts):
            return False
        wanted, seen = len(request.part_of_each_slot()), set()

        def extend(chosen, taken):
            if chosen in seen or not self._is_within_limit(own, taken):
                return False
            seen.add(chosen)
            if len(chosen) == wanted:
                return True
            # Order matters only among the slots of one host, so hosts are filled one by one.
            names = [name for name in self.hosts if not taken or name >= taken[-1].host]
            for index, part in enumerate(request.parts):
                others = [name for one, name in chosen if one == index]
                for name in names if len(others) < part.get("count", 1) else ():
                    if (
                        (allowed is None or others.count(name) < allowed[index, name])
                        and self._may_join(part, name, others)
                        and (slot := self._take(request, part, name, held + taken))
                        and extend(tuple(sorted([*chosen, (index, name)])), [*taken, slot])
                    ):
                        return True
            return False

        return extend((), [])
