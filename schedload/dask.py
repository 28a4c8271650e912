"""A Dask cluster whose workers are jobs on the farm. It needs the extra `dask`."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import sys
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial
from time import monotonic
from typing import Any, Unpack

from schedload._jobs.batch.submitted import JobFuture, check_keywords
from schedload._library.client import Client
from schedload._model import keywords
from schedload._model.errors import NoMatchError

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

from schedload._client.keyword_types import JobKeywords

__all__ = ["Cluster"]

_log = logging.getLogger(__name__)

# Before a worker is started again. It doubles while they keep ending sooner than the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60
_CLOSING_SECONDS = 10
# How long a worker tries to reach the scheduler.
_CONNECTING_SECONDS = 60


class _Worker(ProcessInterface):
    """One of the cluster's workers, through every job that it takes."""

    status: Status
    # SpecCluster sets this once the worker has started.
    _cluster: Callable[[], SpecCluster | None]

    def __init__(
        self, scheduler: str, submit: Callable[[list[str]], JobFuture], **options: Any
    ) -> None:
        super().__init__()
        self.name = options["name"]
        spec = json.dumps({"cls": "distributed.Nanny", "opts": options})
        self._submit = partial(
            submit, ["-m", "distributed.cli.dask_spec", scheduler, "--spec", spec]
        )

    async def start(self) -> None:
        self._job = self._submit()
        self._keeper = asyncio.create_task(self._keep_running())
        await super().start()

    async def _keep_running(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            began = monotonic()
            try:
                done = await asyncio.wrap_future(self._job)
                if not done.returncode:  # It was retired, or cancelled by its id.
                    self._update_cluster(is_retired=True)
                    return
                problem: object = f"it ended on {done.hostname} with status {done.returncode}"
            except Exception as error:
                problem = error
            if monotonic() > began + _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            _log.warning("worker %s will be started again in %d s: %s", self.name, pause, problem)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._job = self._submit()

    def _update_cluster(self, *, is_retired: bool) -> None:
        if (cluster := self._cluster()) is not None and cluster.status == Status.running:
            if is_retired:
                cluster.worker_spec.pop(self.name, None)
            cluster.scale(len(cluster.worker_spec))

    async def close(self) -> None:
        if self.status == Status.running:
            self.status = Status.closing
            self._keeper.cancel()
            self._job.cancel()
            give_up_at = monotonic() + _CLOSING_SECONDS
            # No thread can be started to wait, if this is called as Python exits.
            while futures.wait([self._job], 0).not_done and monotonic() < give_up_at:
                await asyncio.sleep(0.02)
            # Dask also closes a worker that has been away for a while, and does not replace it.
            self._update_cluster(is_retired=False)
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
        **job: Unpack[JobKeywords],
    ) -> None:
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
        worker["submit"] = lambda words: client.submit([python, *words], **given)
        super().__init__(
            scheduler={"cls": Scheduler, "options": scheduler},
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
