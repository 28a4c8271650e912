"""A simulated user, who submits a new job whenever one ends."""

import itertools
import random

import trio

from schedload._model.units import DAY
from schedload._system.ids import new_id
from simulation.connection import Refused, connect
from simulation.host import NAMESPACE
from simulation.process import Process

# Jobs end this many times sooner than those of the past week, so that there is something to watch.
_SPEED_UP = 15
_CANCELLED_STATUS = 143
_PAUSE_SECONDS = 3


class User:
    def __init__(self, name, address, hosts):
        self._name, self._address, self._hosts = name, address, hosts
        self._session = new_id()
        self._serials = itertools.count(1)

    def _connect(self):
        return connect(self._address, "client", user=self._name, host="login1")

    async def keep_beating(self, task_status):
        async with self._connect() as chooser:
            answer = await chooser.ask("beat", session=self._session)
            task_status.started()
            while True:
                await trio.sleep(answer["next"])
                answer = await chooser.ask("beat", session=self._session)

    async def keep_submitting(self, workload, task_status):
        """One job at a time. This has started once the first job runs, or has to wait."""
        async with self._connect() as chooser:
            job = await self._start(chooser, workload, wait=0)
            task_status.started()
            if job:
                # The first is shorter, so that some jobs end from the start.
                seconds = workload.draw_seconds() * random.uniform(0.1, 1)
                await self._follow(chooser, workload, *job, seconds)
            while True:
                if job := await self._start(chooser, workload, wait=DAY):
                    await self._follow(chooser, workload, *job, workload.draw_seconds())
                await trio.sleep(random.uniform(0.5, _PAUSE_SECONDS))

    async def _start(self, chooser, workload, wait):
        """Returns the job's id, host and process, unless it gets no host or is cancelled."""
        job_id, command = new_id(), workload.draw_command()
        owner = {"session": self._session, "serial": next(self._serials)}
        try:
            grant = await chooser.ask(
                "pick", parts=[_part(workload)], hold_key=job_id, wait=wait, explain=False,
                job_id=job_id, command=command, app=workload.app, **owner,
            )  # fmt: skip
            (slot,) = grant["slots"]
            host = self._hosts[slot["host"]]
            process = _process(workload, command, host.machine, slot)
            copy = {"rank": 0, "namespace": NAMESPACE, "uid": 1000, "born": 0, "session_born": 0}
            copy |= {"pid": process.pid, "session": process.pid}
            job = {"id": job_id, "command": command, "serial": 1, "copies": [copy]}
            # First, since the chooser may ask the host about it before it answers us.
            host.add(process)
            try:
                epoch = chooser.welcome["epoch"]
                await chooser.ask("start_job", key=job_id, epoch=epoch, job=job, **owner)
            except Refused:
                await host.end(process, {"reason": "unstarted"})
                raise
        except Refused as refusal:
            # A visitor can cancel a job, or close every host that it could have.
            if refusal.code in ("no_host", "no_match", "cancelled"):
                return None
            raise
        return job_id, host, process

    async def _follow(self, chooser, workload, job_id, host, process, seconds):
        ending = {"reason": "exited", "status": workload.draw_status()}
        with trio.move_on_after(seconds / _SPEED_UP):
            await process.cancelled.wait()
            ending = {"reason": "cancelled", "status": _CANCELLED_STATUS}
        ending |= {"elapsed": process.elapsed, "cpu_time": process.cpu_time}
        ending |= {"peak_mem": process.peak_mem}
        await host.end(process, ending)
        endings = [{"rank": 0, **ending}]
        await chooser.ask("end_job", id=job_id, session=self._session, endings=endings)
        outcome = None if process.cancelled.is_set() else "failed" if ending["status"] else "ok"
        await chooser.ask("hold_release", key=job_id, outcome=outcome, elapsed=ending["elapsed"])


def _part(workload):
    return {
        "classes": [workload.kind],
        "cpus": workload.cpus,
        "mem": workload.mem,
        "use": workload.use,
        "gpus": workload.gpus,
        "gpu_model": workload.gpu_model,
        "gpu_mem": workload.gpu_mem,
        "gpu_shared": bool(workload.gpu_mem),
    }


def _process(workload, command, machine, slot):
    fullness = random.uniform(0.55, 0.95)
    gpu_mem = {
        index: int((workload.gpu_mem or machine.gpus[index].mem) * fullness)
        for index in slot.get("gpus", ())
    }
    return Process(
        workload.user, command, workload.cpus, int(workload.mem * fullness), workload.effort,
        gpu_mem=gpu_mem, licence=workload.licence,
    )  # fmt: skip
