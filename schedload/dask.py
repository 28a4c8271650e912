"""A Dask cluster whose workers are jobs on the farm. It needs the extra `dask`."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from pathlib import PurePath
from time import monotonic
from typing import Any, Unpack

from schedload._client.blocking import block
from schedload._client.requests import check_names
from schedload._library.client import Client
from schedload._library.jobs.calls import check_keywords
from schedload._library.jobs.submitted import JobFuture
from schedload._model import keywords
from schedload._model.errors import Error, JobCancelled, NoMatchError
from schedload._model.units import parse_duration

try:
    import dask.config
    from distributed import Scheduler, Security, SpecCluster
    from distributed.core import Status
    from distributed.deploy.spec import ProcessInterface
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "schedload.dask needs the extra `dask`: in schedload's source, run `pip install '.[dask]'`",
        name=error.name,
    ) from error

from schedload._client.keyword_types import CommonKeywords

__all__ = ["Cluster"]

_log = logging.getLogger(__name__)

# Before a worker is started again. It doubles while they keep ending sooner than the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60
# This outlasts a job's default grace. A job on a silent host is not waited for any longer.
_CLOSING_SECONDS = 40
# How long a worker tries to reach the scheduler.
_CONNECTING_SECONDS = 60


class _Scheduler(Scheduler):
    """It notes which workers it retires. A worker's status is 0 also when it loses its link."""

    def __init__(self, **options: Any) -> None:
        # By name, the worker's address. A Nanny may start another worker of that name.
        self.retired: dict[object, str] = {}
        super().__init__(**options)

    def close_worker(self, worker: str) -> None:
        if state := self.workers.get(worker):
            self.retired[state.name] = worker
        super().close_worker(worker)

    async def remove_worker(self, address: str, *, expected: bool = False, **options: Any) -> Any:
        if state := self.workers.get(address):
            if expected:
                self.retired[state.name] = address
            elif self.retired.get(state.name) != address:
                self.retired.pop(state.name, None)
        return await super().remove_worker(address, expected=expected, **options)


def _own_module_path() -> list[str]:
    """Where this program finds modules that are not installed, such as the script's directory."""
    stdlib = sysconfig.get_path("stdlib")
    installed = {stdlib, *site.getsitepackages(), site.getusersitepackages()}
    paths = (os.path.abspath(entry) for entry in sys.path)
    return [
        path
        for path in paths
        if os.path.exists(path) and not any(PurePath(path).is_relative_to(one) for one in installed)
    ]


class _Worker(ProcessInterface):
    """One of the cluster's workers, through every job that it takes."""

    status: Status
    # SpecCluster sets this once the worker has started.
    _cluster: Callable[[], SpecCluster | None]

    def __init__(
        self, scheduler: str, farm: Client, python: str, job: dict[str, Any], **options: Any
    ) -> None:
        super().__init__()
        self.name, self._farm = options["name"], farm
        self._closing_seconds = _CLOSING_SECONDS + parse_duration(job.get("grace") or 0, "grace")
        spec = json.dumps({"cls": "distributed.Nanny", "opts": options})
        program = (
            f"import sys; sys.path[:0] = {_own_module_path()!a};"
            " from distributed.cli.dask_spec import main; main()"
        )
        argv = [python, "-c", program, scheduler, "--spec", spec]
        self._submit = partial(farm.submit, argv, **job)

    async def start(self) -> None:
        self._job: JobFuture = self._submit()
        self._keeper = asyncio.create_task(self._keep_running())
        await super().start()

    async def _keep_running(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            began = monotonic()
            try:
                done = await asyncio.wrap_future(self._job)
                problem: object = f"it ended on {done.hostname} with status {done.returncode}"
            except Exception as error:
                problem = error
            if isinstance(problem, JobCancelled) or not await self._is_wanted():
                self._update_cluster(is_wanted=False)
                return
            if monotonic() > began + _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            _log.warning("worker %s will be started again in %d s: %s", self.name, pause, problem)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._job = self._submit()

    def _running_cluster(self) -> SpecCluster | None:
        cluster = self._cluster()
        return cluster if cluster is not None and cluster.status == Status.running else None

    def _was_cancelled(self) -> bool:
        """By its id. The job's status cannot tell."""
        try:
            return bool(block(self._farm._api.find_job(self._job.job_id, 1)).get("cancelled_by"))
        except Error:
            return False

    async def _is_wanted(self) -> bool:
        """Whether another job should take the place of the one that has ended."""
        if (cluster := self._running_cluster()) is None or self.name not in cluster.worker_spec:
            return False
        if cluster.scheduler.status != Status.running or self.name in cluster.scheduler.retired:
            return False
        return not await asyncio.to_thread(self._was_cancelled)

    def _update_cluster(self, *, is_wanted: bool) -> None:
        if (cluster := self._running_cluster()) is not None:
            if not is_wanted:
                cluster.worker_spec.pop(self.name, None)
            cluster.scale(len(cluster.worker_spec))

    async def close(self) -> None:
        if self.status == Status.running:
            self.status = Status.closing
            self._keeper.cancel()
            self._job.cancel()
            give_up_at = monotonic() + self._closing_seconds
            # No thread can be started to wait, if this is called as Python exits.
            while futures.wait([self._job], 0).not_done and monotonic() < give_up_at:
                await asyncio.sleep(0.02)
            # Dask also closes a worker that has been away for a while, and does not replace it.
            self._update_cluster(is_wanted=await self._is_wanted())
        await super().close()


def _worker_settings(security: Security) -> str:
    """This process's Dask configuration, with the worker's keys. It travels inside ssh."""
    tls = security.get_tls_config_for_role("worker")
    keys = {"ca-file": tls["ca_file"], "worker": {"cert": tls["cert"], "key": tls["key"]}}
    comm = {"require-encryption": security.require_encryption, "tls": keys}
    settings = dask.config.merge(dask.config.config, {"distributed": {"comm": comm}})
    return str(dask.config.serialize(settings))


class Cluster(SpecCluster):
    """A scheduler in this process, and workers that each wait for a hold and run under it.

    `job` is the keywords of `Client.submit`, for each worker. It gets a thread for each of its
    `cpus`, and `mem` as its memory limit. `farm` is the Client to use, and `python` the
    interpreter on the hosts. `scheduler_options` and `worker_options` go to Dask's Scheduler and
    Nanny. Anyone who can reach a scheduler can run code as you, so `security` is by default a
    temporary key; it may also be Dask's Security, or False.
    """

    def __init__(
        self,
        n_workers: int = 0,
        *,
        farm: Client | None = None,
        python: str = sys.executable,
        scheduler_options: Mapping[str, Any] | None = None,
        worker_options: Mapping[str, Any] | None = None,
        security: Security | bool = True,
        silence_logs: int = logging.WARNING,
        asynchronous: bool = False,
        name: str | None = None,
        **job: Unpack[CommonKeywords],
    ) -> None:
        check_names(job, CommonKeywords.__annotations__)
        check_keywords(job)
        given: Any = {"comment": "Dask worker", **job, "cpus": job.get("cpus") or 1}
        request = {key: value for key, value in given.items() if key in keywords.PUBLIC}
        needs = keywords.read_keywords(
            request, {key: keywords.PART[key] for key in ("cpus", "mem")}
        )
        client = farm or Client()
        self._names = itertools.count()
        self._own_farm = None if farm else client
        # A function may accept hosts later that it refuses now.
        lasting = {key: value for key, value in request.items() if not callable(value)}
        if (explanation := client.explain(**lasting))["outcome"] == "impossible":
            raise NoMatchError(explanation["text"])
        if isinstance(security, bool):
            security = Security.temporary() if security else Security()
        settings = {"DASK_INTERNAL_INHERIT_CONFIG": _worker_settings(security)}
        given["env"] = settings | dict(given.get("env") or {})
        scheduler = {
            "port": 0,
            "protocol": "tls" if security.require_encryption else "tcp",
            "security": security,
            "dashboard_address": "127.0.0.1:0",
            **(scheduler_options or {}),
        }
        worker = {
            "nthreads": needs["cpus"],
            **({"memory_limit": needs["mem"]} if needs.get("mem") else {}),
            "death_timeout": _CONNECTING_SECONDS,
            "silence_logs": silence_logs,
            "dashboard_address": "127.0.0.1:0",
            **(worker_options or {}),
        }
        json.dumps(worker)  # An option that cannot be sent should fail here, not in Dask's thread.
        worker |= {"farm": client, "python": python, "job": given}
        super().__init__(
            scheduler={"cls": _Scheduler, "options": scheduler},
            worker={"cls": _Worker, "options": worker},
            security=security,
            silence_logs=silence_logs,
            asynchronous=asynchronous,
            name=name,
        )
        self.scale(n_workers)

    def _new_worker_name(self, worker_number: int) -> int:
        """Never reuse a name. Dask would mistake a waiting worker for the lost one of that name."""
        return next(self._names)

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            if self._own_farm:
                self._own_farm.close()
