"""The jobs of the week up to now: busy by day, and quieter at night and at the weekend."""

import math
import random
import time
from typing import NamedTuple

from schedload._model.units import DAY, HOUR, MINUTE
from simulation.inventory import (
    CPU_LIMITS,
    FAILED_GPUS,
    LICENCES,
    MACHINES,
    SENSED_LICENCE,
    Machine,
)
from simulation.licence_server import OUTSIDE_SEATS
from simulation.workloads import OUTSIDERS, WORKLOADS, Workload

STEP = 5 * MINUTE
_WEEK = 7 * DAY
# The live farm is always at its busiest, so the past rises to that over this time.
_RISE = 4 * HOUR


class Run(NamedTuple):
    workload: Workload
    machine: Machine
    gpus: list[int]
    started: float
    ended: float
    waited: float


class Moment(NamedTuple):
    time: float
    running: list[Run]


def _activity(workload, when, now):
    """The part of a workload's `at_once` that is submitted then."""
    clock = time.localtime(when)
    daylight = (1 + math.cos((clock.tm_hour + clock.tm_min / 60 - 14) * math.pi / 12)) / 2
    if workload.hours == "day":
        level = 0.2 + daylight * (0.15 if clock.tm_wday >= 5 else 0.85)
    else:
        level = 1.05 - 0.9 * daylight if workload.hours == "night" else 0.9
    # Some days are busier than others.
    level *= 0.92 + 0.1 * math.sin(when / (0.37 * DAY) + len(workload.command))
    closeness = max(0, 1 - (now - when) / _RISE)
    return level + (1 - level) * closeness


def _most_running(workload):
    most = CPU_LIMITS.get(workload.user, math.inf) / workload.cpus
    outside = OUTSIDE_SEATS if workload.licence == SENSED_LICENCE else 0
    return min(most, LICENCES.get(workload.licence, math.inf) - outside)


def _free_gpus(workload, machine, runs):
    def has_room(index, gpu):
        taken = sum(run.workload.gpu_mem or gpu.mem for run in runs if index in run.gpus)
        return workload.gpu_model in gpu.model and taken + (workload.gpu_mem or gpu.mem) <= gpu.mem

    outsider = OUTSIDERS.get(machine.name)
    unusable = FAILED_GPUS.get(machine.name), outsider and outsider.gpu
    return [i for i, gpu in enumerate(machine.gpus) if i not in unusable and has_room(i, gpu)]


def _find_room(workload, runs_on):
    machines = [machine for machine in MACHINES if machine.kind == workload.kind]
    first = random.randrange(len(machines))
    for machine in machines[first:] + machines[:first]:
        runs = runs_on[machine.name]
        outsiders = filter(None, [OUTSIDERS.get(machine.name)])
        takers = [workload, *outsiders, *(run.workload for run in runs)]
        has_cpus = sum(one.cpus for one in takers) <= machine.cpus
        if has_cpus and sum(one.mem for one in takers) <= machine.mem:
            gpus = _free_gpus(workload, machine, runs)[: workload.gpus]
            if len(gpus) == workload.gpus:
                return machine, gpus
    return None


def moments(now):
    """The state of the farm at each STEP."""
    running = []
    last = int(now // STEP * STEP)
    for when in range(last - _WEEK, last + 1, STEP):
        running = [run for run in running if run.ended > when]
        runs_on = {machine.name: [] for machine in MACHINES}
        for run in running:
            runs_on[run.machine.name].append(run)
        for workload in WORKLOADS:
            level = _activity(workload, when, now) * random.uniform(0.93, 1.07)
            wanted, most = round(workload.at_once * level), _most_running(workload)
            count = sum(run.workload is workload for run in running)
            while count < min(wanted, most) and (room := _find_room(workload, runs_on)):
                waited = random.expovariate(1 / (4 * MINUTE)) if wanted > most else 0
                started = when - random.uniform(0, STEP)
                run = Run(workload, *room, started, when + workload.draw_seconds(), waited)
                running.append(run)
                runs_on[run.machine.name].append(run)
                count += 1
        yield Moment(when, running)
