"""A simulated process, whose use wanders around a usual level."""

import itertools
import random
import time

import trio

_pids = itertools.count(20_000, 37)


class Process:
    def __init__(self, user, command, cpus, mem, effort, *, gpu_mem, licence=None, age=0):
        """`gpu_mem` is by the index of the device."""
        self.user, self.command, self.licence, self.gpu_mem = user, command, licence, gpu_mem
        self.pid = next(_pids)
        self._cpus, self.peak_mem, self._usual_effort = cpus, mem, effort
        self.effort, self.mem = effort, int(mem * 0.8)
        self._started = time.time() - age
        self.cancelled = trio.Event()
        # What the chooser calls it in its `watch` and `supervise` requests.
        self.watched_as = self.supervised_as = None

    def drift(self):
        target = self._usual_effort * random.uniform(0.6, 1.35)
        self.effort = min(1, (self.effort + target) / 2)
        self.mem = min(self.peak_mem, int(self.mem * random.uniform(0.99, 1.012)))

    @property
    def load(self):
        return round(self._cpus * self.effort, 1)

    @property
    def elapsed(self):
        return time.time() - self._started

    @property
    def cpu_time(self):
        return self.elapsed * self._cpus * self._usual_effort

    def row(self):
        return {
            "pid": self.pid,
            "user": self.user,
            "nice": 0,
            "mem": self.mem,
            "state": "R" if self.load else "S",
            "cpu_time": round(self.cpu_time),
            "pctcpu": round(self.load * 100),
            "command": self.command,
        }
