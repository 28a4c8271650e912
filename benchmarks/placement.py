"""How good the choices are: a seeded simulation of a farm, on the real scheduler.

A job's slowdown is the time that it took, over its time alone on a CPU of the farm's mean clock.
"""

import heapq
import itertools
import math
import random
from statistics import mean

from benchmarks.rig import percentile
from tests.core.driver import Driver

SIZES = [4] * 6 + [8] * 8 + [16] * 6 + [32] * 6 + [64] * 5 + [128] * 3
MEAN_SECONDS = 30
MEAN_BURST = 20
WARM_UP, SECONDS = 120, 900
LOADS = (0.5, 0.8, 0.95)
SEEDS = (1, 2, 3)


class Machine:
    """Its CPUs are shared equally when it has more jobs than CPUs."""

    def __init__(self, name, cpus, clock):
        self.name, self.cpus, self.clock = name, cpus, clock
        self.speed = 1.0
        # Jobs by the progress at which they finish; `progress` is the work that each has got.
        self.jobs, self.progress, self.updated = [], 0.0, 0.0

    def rate(self, extra=0):
        return self.speed * min(1, self.cpus / (len(self.jobs) + extra or 1))

    def catch_up(self, now):
        self.progress += (now - self.updated) * self.rate()
        self.updated = now

    def next_end(self):
        return (
            self.updated + (self.jobs[0][0] - self.progress) / self.rate()
            if self.jobs
            else math.inf
        )


class Policy:
    def __init__(self, machines, chance):
        self.machines, self.chance = machines, chance

    def each_second(self, now):
        """Most policies read no reports."""

    def ended(self, ticket, now):
        """Most policies are not told."""


class WeightedRandom(Policy):
    def choose(self, now):
        return self.chance.choices(self.machines, [one.cpus * one.clock for one in self.machines])[
            0
        ], None


class RoundRobin(Policy):
    """One turn for each CPU: a turn for each host would bury the small ones without limit."""

    def __init__(self, machines, chance):
        turns = [((n + 0.5) / one.cpus, one.name, one) for one in machines for n in range(one.cpus)]
        self.turns = itertools.cycle(turn[2] for turn in sorted(turns))

    def choose(self, now):
        return next(self.turns), None


class ScheduleLoad(Policy):
    """Its command: load up to 10 s old, no hold for a pick, per-core percentages summed."""

    def each_second(self, now):
        if now % 10 == 0:
            self.best = min(self.machines, key=self.rating)

    def rating(self, machine):
        load = len(machine.jobs)
        busy = 0.8 + 0.2 * (100 * min(load, machine.cpus) + 1) / 100
        return busy * (load + 1) / (machine.cpus * machine.clock)

    def choose(self, now):
        return self.best, None


class Oracle(Policy):
    """Knows the true state, and takes the host where the job adds least to the total slowdown."""

    def choose(self, now):
        return min(self.machines, key=self.added_slowdown), None

    def added_slowdown(self, machine):
        jobs = len(machine.jobs)
        return (jobs + 1) / machine.rate(extra=1) - jobs / machine.rate()


class Best(Policy):
    """`rschedule best`: a 10 s hold for each pick, on top of reports that are a second old."""

    request = {"hold_key": None, "hold_time": None}

    def __init__(self, machines, chance):
        self.machines, self.core, self.samples = {one.name: one for one in machines}, Driver(), {}
        for one in machines:
            self.core.add(one.name, one.cpus, max_clock=one.clock)

    def sample(self, machine):
        load = len(machine.jobs)
        return {"report_load": load, "total_pctcpu": 100 * min(1, load / machine.cpus)}

    def each_second(self, now):
        self.core.advance(now - self.core.now)
        for name, fields in self.samples.items():
            self.core.report(name, **fields)
        self.samples = {name: self.sample(one) for name, one in self.machines.items()}

    def choose(self, now):
        self.core.now = now
        hold = self.core.pick(**self.request)
        return self.machines[hold.hostnames[0]], hold


class Held(Best):
    """`Client.hold` and `Hold.run`: the job is attached to a hold that ends with it."""

    def __init__(self, machines, chance):
        super().__init__(machines, chance)
        self.serials = itertools.count()
        self.core.set_policy(owner_silence=math.inf)

    def sample(self, machine):
        return super().sample(machine) | {
            "jobs": {job[-1].job_name(0): (1, 0) for job in machine.jobs}
        }

    def choose(self, now):
        self.request = {"session": "s", "serial": next(self.serials), "hold_time": None}
        machine, hold = super().choose(now)
        self.core.farm.attach(hold, 0, 1, None, now)
        return machine, hold

    def ended(self, hold, now):
        self.core.now = now
        self.core.release(hold)


POLICIES = {
    "oracle": Oracle,
    "schedload, best": Best,
    "schedload, held": Held,
    "round robin": RoundRobin,
    "weighted random": WeightedRandom,
    "Schedule::Load": ScheduleLoad,
}


def _farm(chance):
    machines = [
        Machine(f"h{n:02}", cpus, chance.randrange(2000, 3700, 100)) for n, cpus in enumerate(SIZES)
    ]
    mean_clock = sum(one.cpus * one.clock for one in machines) / sum(SIZES)
    for one in machines:
        one.speed = one.clock / mean_clock
    return machines


def _arrivals(chance, load):
    now = 0
    while (
        now := now + chance.expovariate(load * sum(SIZES) / MEAN_SECONDS / MEAN_BURST)
    ) < SECONDS:
        for _ in range(chance.randint(MEAN_BURST // 2, MEAN_BURST * 3 // 2)):
            yield now, chance.expovariate(1 / MEAN_SECONDS)


def slowdowns(make_policy, load, seed):
    """The same seed gives every policy the same farm and the same jobs."""
    chance, found = random.Random(seed), []
    machines = _farm(chance)
    policy, numbers = make_policy(machines, random.Random(seed)), itertools.count()
    ticks = ((second, None) for second in range(SECONDS))
    events = heapq.merge(ticks, _arrivals(chance, load), key=lambda event: event[0])
    ends = dict.fromkeys(machines, math.inf)
    for now, work in itertools.chain(events, [(math.inf, None)]):
        while ends[machine := min(ends, key=ends.get)] < now:
            machine.catch_up(ends[machine])
            _, _, began, size, ticket = heapq.heappop(machine.jobs)
            policy.ended(ticket, machine.updated)
            if began >= WARM_UP:
                found.append((machine.updated - began) / size)
            ends[machine] = machine.next_end()
        if work is not None:
            machine, ticket = policy.choose(now)
            machine.catch_up(now)
            heapq.heappush(
                machine.jobs, (machine.progress + work, next(numbers), now, work, ticket)
            )
            ends[machine] = machine.next_end()
        elif now < math.inf:
            policy.each_second(now)
    return found


def compare_policies():
    table = {}
    for load, (name, policy) in itertools.product(LOADS, POLICIES.items()):
        found = [one for seed in SEEDS for one in slowdowns(policy, load, seed)]
        row = {"mean": round(mean(found), 3), "p99": round(percentile(found, 0.99), 2)}
        table.setdefault(f"{load:.0%}", {})[name] = row
    return table
