"""A scripted day: playing it on the virtual clock, and its use by the script alone."""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from typing import NamedTuple

from schedload._core.hosts.membership import Report
from schedload._core.hosts.state import JobSocket
from schedload._core.policy import Account, CounterSensor
from schedload._model.units import DAY, GB
from tests.core.driver import NEVER
from tests.gpu_fields import A100, gpu_fields

ACCOUNTS = {"ci": "build", "qa": "build", "sim": "research", "train": "research"}
SEATS, OUTSIDE_SEATS = 20, 3
POLICY = {
    "accounts": {name: Account() for name in ACCOUNTS.values()},
    "counters": {"vcs": SEATS, "turn": 1},
    "counter_sensors": {"vcs": CounterSensor("vcs_free", checkout_time=0, stale_after=NEVER)},
    "owner_silence": NEVER,
}
HOSTS = {"a": 0, "b": 0, "g": 2}
CPUS, MEM, OTHER_LOAD = 64, 512 * GB, 2
_COPY = {"rank": 0, "namespace": "boot.1.2", "uid": 7, "pid": 2, "born": 3, "session_born": 5}


class Task(NamedTuple):
    user: str
    app: str
    host: str
    asked: float
    start: float
    end: float
    cpus: int
    mem: int
    # What it really uses. With no load, it is a bare hold that runs no job.
    load: float | None
    used_mem: int
    counter: str | None = None
    # The device, its part of that, and the device's percent in use.
    gpu: tuple[int, float, int] | None = None


def script(seed):
    rng, tasks = random.Random(seed), []

    def add(user, app, host, start, seconds, *, asked=None, is_job=True, **more):
        cpus, mem = rng.randint(1, 4), rng.randint(1, 8) * GB
        load = rng.uniform(0.2, 1.1) * cpus if is_job else None
        when = start if asked is None else asked, start, start + seconds
        tasks.append(Task(user, app, host, *when, cpus, mem, load, int(mem * 0.6), **more))

    def lane(shortest, longest, gap):
        start = rng.uniform(1, 60)
        while (seconds := rng.uniform(shortest, longest)) + start < DAY - 1:
            yield start, seconds
            start += seconds + rng.uniform(0.1, gap)

    for start, seconds in lane(0.2, 8, 600):
        add("ci", "lint", rng.choice("ab"), start, seconds)
    for start, seconds in lane(0.2, 40, 600):
        add("qa", "probe", rng.choice("ab"), start, seconds, is_job=False)
    for start, seconds in lane(60, 900, 200):
        add(rng.choice(["ci", "qa"]), "make", rng.choice("ab"), start, seconds)
    for start, seconds in itertools.chain(lane(1800, 20_000, 900), lane(600, 5000, 900)):
        add("sim", "vcs", rng.choice("ab"), start, seconds, counter="vcs")
    for start, seconds in lane(1200, 9000, 900):
        add("train", "fit", "g", start, seconds, gpu=(0, 1, rng.randint(20, 90)))
    for start, seconds in lane(1200, 9000, 900):
        util = rng.randint(20, 90)
        add("train", "serve", "g", start, seconds, gpu=(1, 0.25, util))
        add("qa", "serve", "g", start, seconds, gpu=(1, 0.5, util))
    # There is one `turn`, so each waits for the one before.
    start = 100
    while (seconds := rng.uniform(300, 1500)) + start < DAY - 1:
        asked = start - rng.uniform(1, 290) * (start > 100)
        user = rng.choice(["qa", "sim"])
        add(user, "sign", "b", start, seconds, asked=asked, counter="turn")
        start += seconds
    return tasks


class Player:
    def __init__(self, core, tasks):
        self.core, self.tasks, self.running, self.waiters = core, tasks, {}, {}
        for name, gpus in HOSTS.items():
            const = {"hostname": name, "cpus": CPUS, "mem_total": MEM}
            # The second is the smaller, so shares go there.
            const |= gpu_fields(("big", 2 * A100[1]), A100) if gpus else {}
            socket = JobSocket("socket", 1, _COPY["namespace"])
            core.farm.join(Report(const, job_socket=socket), core.now, interval=NEVER)
            self.report(name)

    def report(self, name):
        here = {number: self.tasks[number] for number in self.running}
        seats = sum(task.counter == "vcs" for task in here.values())
        here = {n: task for n, task in here.items() if task.host == name and task.load}
        jobs = {self.running[n].job_name(0): (t.load, t.used_mem) for n, t in here.items()}
        load = OTHER_LOAD + sum(task.load for task in here.values())
        fields = {f"gpu{index}_util": 0 for index in range(HOSTS[name])}
        fields |= {f"gpu{t.gpu[0]}_util": t.gpu[2] for t in here.values() if t.gpu}
        fields |= {"report_load": load, "total_pctcpu": 100 * load / CPUS}
        fields["mem_free"] = MEM - sum(task.used_mem for task in here.values())
        self.core.report(name, jobs=jobs, **fields)
        self.core.report("a", vcs_free=SEATS - OUTSIDE_SEATS - seats)

    def ask(self, number, task):
        given = {"user": task.user, "account": ACCOUNTS[task.user], "app": task.app}
        given |= {"host": task.host, "cpus": task.cpus, "mem": task.mem, "use": task.counter}
        if task.load:
            given |= {"session": f"s{number}", "serial": 1, "job_id": f"j{number}"}
        if task.gpu and task.gpu[1] == 1:
            given |= {"gpu_model": "big"}
        elif task.gpu:
            given |= {
                "gpu_shared": True,
                "gpu_model": "A100",
                "gpu_mem": int(task.gpu[1] * A100[1]),
            }
        self.waiters[number] = self.core.queue(**given)

    def start(self, number, task):
        core, hold = self.core, self.waiters.pop(number).hold
        self.running[number] = hold
        if task.load:
            job = {"id": f"j{number}", "command": "x", "serial": 2}
            job["copies"] = [_COPY | {"session": number + 1}]
            origin, epoch = hold.request.origin, core.farm.epoch
            core.run(core.farm.job_control.start(task.user, hold.key, origin, epoch, job, core.now))
            core.introduce_jobs()
        self.report(task.host)

    def end(self, number, task):
        core, hold, seconds = self.core, self.running.pop(number), task.end - task.start
        if task.load:
            ending = {"reason": "exited", "status": 0, "elapsed": seconds}
            ending["cpu_time"] = task.load * seconds
            owner = task.user, f"s{number}"
            core.run(core.farm.job_control.end(f"j{number}", owner, {0: ending}, core.now))
        core.release(hold)
        self.report(task.host)

    def play(self, each_hour):
        events = sorted(
            (when, order, number, act)
            for number, task in enumerate(self.tasks)
            for order, (when, act) in enumerate(
                [(task.end, self.end), (task.asked, self.ask), (task.start, self.start)]
            )
        )
        # The chooser offers the meter a turn every second, and it takes one in about eleven.
        turns = ((when, 3, 0, None) for when in [*range(0, DAY, 11), DAY])
        for when, _, number, act in heapq.merge(events, turns):
            self.core.now = max(self.core.now, when)
            if act:
                act(number, self.tasks[number])
                continue
            self.core.sample_use(is_last=when == DAY)
            if when % 3600 < 11:
                each_hour()


def known_use(tasks, since, until):
    """By kind and name. It shares no code with the meter."""
    use, length = defaultdict(Counter), until - since
    for name, gpus in HOSTS.items():
        for key in ("host", name), ("farm", ""):
            levels = {
                "cpu_total": CPUS,
                "cpu_used": OTHER_LOAD,
                "mem_total": MEM,
                "gpu_total": gpus,
            }
            use[key].update({figure: level * length for figure, level in levels.items()})
            use[key]["covered"] = length
    use["licence", "vcs"].update(licence_total=SEATS * length, licence_used=OUTSIDE_SEATS * length)
    use["licence", "turn"].update(licence_total=length)
    use["licence", "vcs"]["covered"] = use["licence", "turn"]["covered"] = length
    use["farm", ""].update(licence_total=(SEATS + 1) * length, licence_used=OUTSIDE_SEATS * length)
    for task in tasks:
        seconds = max(0, min(until, task.end) - max(since, task.start))
        holders = [("user", task.user), ("account", ACCOUNTS[task.user]), ("app", task.app)]
        places = [("host", task.host), ("farm", "")]
        licences = [("licence", task.counter)] if task.counter else []

        def add(keys, seconds=seconds, **levels):
            for key in keys:
                use[key].update({figure: level * seconds for figure, level in levels.items()})

        add(holders + places, cpu_held=task.cpus, mem_held=task.mem)
        if task.load:
            add(holders + places, cpu_used=task.load, mem_used=task.used_mem)
            unused = max(0, task.cpus - task.load)
            add(holders + places, cpu_unused=unused, mem_unused=task.mem - task.used_mem)
        if task.gpu:
            _, part, percent = task.gpu
            add(holders + places, gpu_held=part, gpu_unused=part * (1 - percent / 100))
            add(holders, gpu_used=part * percent / 100)
            # The two shares of a device run together, and the host counts the whole device.
            add(places, gpu_used=percent / 100 * (part != 0.25))
        if task.counter:
            add(holders + places + licences, licence_held=1)
        if task.counter == "vcs":
            add([*licences, ("farm", "")], licence_used=1)
        for key in holders + places + licences if since <= task.start < until else ():
            use[key].update(grants=1, wait_total=task.start - task.asked)
            use[key]["wait_max"] = max(use[key]["wait_max"], task.start - task.asked)
    return use
