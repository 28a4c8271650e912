"""The past week's use, as the spans that `usage_spans.add_past` takes."""

import random
from collections import Counter, defaultdict
from itertools import groupby

from schedload._model.units import DAY, HOUR
from simulation.inventory import LICENCES, MACHINES, SENSED_LICENCE, account_of
from simulation.licence_server import OUTSIDE_SEATS
from simulation.measurements import SYSTEM_MEM
from simulation.past_week import STEP
from simulation.workloads import OUTSIDER_EFFORT, OUTSIDERS

_FARM = "farm", ""
# The part of its memory that a job uses.
_FULLNESS = 0.6


class _Period:
    """Amounts by kind and name. Each is added to all that it concerns, so the kinds agree."""

    def __init__(self):
        self.amounts = defaultdict(Counter)
        self.licences = defaultdict(Counter)

    def _add(self, subjects, seconds, **levels):
        for subject in subjects:
            amounts = self.amounts[subject]
            for name, level in levels.items():
                amounts[name] += level * seconds

    def add_jobs(self, workload, machine, seconds):
        subjects = _subjects(workload, machine)
        effort = workload.effort * random.uniform(0.9, 1.05)
        cpus, mem = workload.cpus, workload.mem
        self._add(
            subjects, seconds,
            cpu_held=cpus, cpu_used=cpus * effort, cpu_unused=cpus * (1 - effort),
            mem_held=mem, mem_used=mem * _FULLNESS, mem_unused=mem * (1 - _FULLNESS),
        )  # fmt: skip
        if gpus := workload.gpus:
            gpus *= workload.gpu_mem / machine.gpus[0].mem or 1
            self._add(
                subjects, seconds,
                gpu_held=gpus, gpu_used=gpus * effort, gpu_unused=gpus * (1 - effort),
            )  # fmt: skip
        if licence := workload.licence:
            for subject in [*subjects, ("licence", licence)]:
                self.licences[subject][licence] += seconds
        if licence == SENSED_LICENCE:
            self._add([("licence", licence), _FARM], seconds, licence_used=1, licence_unused=0)

    def add_grant(self, run):
        licences = [("licence", name) for name in run.workload.use]
        for subject in _subjects(run.workload, run.machine) + licences:
            amounts = self.amounts[subject]
            amounts["grants"] += 1
            amounts["wait_total"] += run.waited
            amounts["wait_max"] = max(amounts["wait_max"], run.waited)

    def add_capacity(self, seconds):
        """And what is used outside schedload."""
        for machine in MACHINES:
            subjects, mem = [("host", machine.name), _FARM], machine.mem
            self._add(subjects[:1], seconds, covered=1)
            self._add(subjects, seconds, cpu_total=machine.cpus, cpu_used=0)
            self._add(subjects, seconds, mem_total=mem, mem_used=SYSTEM_MEM)
            if machine.gpus:
                self._add(subjects, seconds, gpu_total=len(machine.gpus), gpu_used=0)
            if outsider := OUTSIDERS.get(machine.name):
                cpus = outsider.cpus * OUTSIDER_EFFORT
                self._add(subjects, seconds, cpu_used=cpus, mem_used=outsider.mem * 0.8)
                if outsider.gpu is not None:
                    self._add(subjects, seconds, gpu_used=OUTSIDER_EFFORT)
        for name, total in LICENCES.items():
            self._add([("licence", name), _FARM], seconds, licence_total=total)
        self._add([("licence", SENSED_LICENCE), _FARM], seconds, licence_used=OUTSIDE_SEATS)
        self._add([_FARM, *(("licence", name) for name in LICENCES)], seconds, covered=1)


def _subjects(workload, machine):
    holder = ("user", workload.user), ("account", account_of(workload.user)), ("app", workload.app)
    return [*holder, ("host", machine.name), _FARM]


def spans(moments, now):
    def period_of(moment):
        return moment.time - moment.time % (HOUR if moment.time < now - DAY else 2 * STEP)

    for _, grouped in groupby(moments, period_of):
        group, period, job_seconds = list(grouped), _Period(), Counter()
        for moment in group:
            for run in moment.running:
                job_seconds[run.workload, run.machine] += min(STEP, now - moment.time)
                if run.started > moment.time - STEP:
                    period.add_grant(run)
        for (workload, machine), seconds in job_seconds.items():
            period.add_jobs(workload, machine, seconds)
        start, end = group[0].time, min(group[-1].time + STEP, now)
        period.add_capacity(end - start)
        # A span of more than an hour is stored by the hour, in far fewer rows.
        end += 0.001 * (end - start == HOUR)
        for (kind, name), amounts in period.amounts.items():
            span = {"kind": kind, "name": name, "from": start, "until": end}
            yield {**span, **amounts, "licences": period.licences[kind, name]}
