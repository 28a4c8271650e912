"""A simulated host's reporter."""

import random
import time

import trio

import schedload
from schedload._model.fields import without_expired, without_nil
from simulation import measurements
from simulation.connection import connect
from simulation.process import Process
from simulation.workloads import OUTSIDER_EFFORT, OUTSIDERS

NAMESPACE = "simulated.1"
_REPORT_SECONDS = 2
# Longer than that, so that a busy machine does not make the hosts look slow.
_PROMISED_SECONDS = 10


class Host:
    def __init__(self, machine):
        self.machine = machine
        self.processes = {}
        # By field, a function that reads it.
        self.sensors = {}
        self._stored = {"reserved": 0, "drained": 0}
        self._ended = {}
        self._sending = trio.Lock()
        self._connection = None
        if outsider := OUTSIDERS.get(machine.name):
            user, command, cpus, mem, gpu = outsider
            gpu_mem = {} if gpu is None else {gpu: machine.gpus[gpu].mem // 2}
            self.add(
                Process(user, command, cpus, mem, OUTSIDER_EFFORT, gpu_mem=gpu_mem, age=20_000)
            )

    def add(self, process):
        self.processes[process.pid] = process

    async def end(self, process, ending):
        del self.processes[process.pid]
        if process.supervised_as:
            self._ended[process.supervised_as] = ending
        await self._report()

    def connect(self, address):
        return connect(
            address,
            "reporter",
            interval=_PROMISED_SECONDS,
            software=schedload.__version__,
            capabilities=["admin"],
            job_socket={"name": "simulated", "uid": 0, "namespace": NAMESPACE},
            const=measurements.const_fields(self.machine),
            stored=self._stored,
            large_processes=[],
            **self._sample(),
        )

    async def run(self, address, task_status):
        async with self.connect(address) as self._connection, trio.open_nursery() as nursery:
            task_status.started()
            nursery.start_soon(self._keep_reporting)
            while True:
                request = await self._connection.receive()
                if "id" in request:
                    await self._answer(request)

    def _sample(self):
        processes = list(self.processes.values())
        sensed = {field: read() for field, read in self.sensors.items()}
        return {
            "dynamic": measurements.dynamic_fields(self.machine, processes) | sensed,
            "sensed": dict.fromkeys(sensed, 0),
            "processes": [process.row() for process in processes],
            "gpu_processes": measurements.gpu_processes(processes),
            "jobs": {
                process.watched_as: {"load": process.load, "mem": process.mem}
                for process in processes
                if process.watched_as
            },
        }

    async def _report(self, **more):
        async with self._sending:
            ended, self._ended = self._ended, {}
            await self._connection.send({"op": "report", **self._sample(), "ended": ended, **more})

    async def _keep_reporting(self):
        while True:
            await trio.sleep(_REPORT_SECONDS * random.uniform(0.7, 1.3))
            for process in self.processes.values():
                process.drift()
            await self._report(stored=self._store(without_expired(self._stored, time.time())))

    def _store(self, fields):
        """Returns the changes, as a report states them."""
        old, self._stored = self._stored, fields
        return {
            name: fields.get(name) for name in old | fields if fields.get(name) != old.get(name)
        }

    async def _answer(self, request):
        answer = {"op": "done", "id": request["id"]}
        if problem := await self._carry_out(request):
            answer |= {"op": "failed", "code": "refused", "message": problem}
        async with self._sending:
            await self._connection.send(answer)

    async def _carry_out(self, request):
        """Returns why it cannot, if so."""
        op, process = request["op"], self.processes.get(request.get("pid"))
        if op == "set_stored":
            for name, expected in (request.get("expect") or {}).items():
                if self._stored.get(name) != expected:
                    return f"{name} has changed meanwhile"
            await self._report(stored=self._store(without_nil(self._stored | request["fields"])))
        elif op == "set_const":
            await self._report(const=request["fields"])
        elif op in ("watch", "supervise") and not process:
            return "that process has ended"
        elif op == "watch":
            process.watched_as = request["job"]
            await self._report()
        elif op == "supervise":
            process.supervised_as = request["job"]
            if request["cancel"]:
                process.cancelled.set()
        elif op not in ("ping", "unwatch"):
            return f"a simulated host cannot do {op}"
        return None
