"""The public calls of `Client` and `AsyncClient`, and the state that both keep."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Unpack

from schedload._client import history, steps
from schedload._client.api import ChooserApi, configured_api
from schedload._client.changes import Changes
from schedload._library.driven import api_call, call
from schedload._model.units import parse_wait

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv, JobKeywords, PathOrText
    from schedload._library.jobs.command import CompletedJob
    from schedload._library.jobs.submitted import JobFuture, Submitted


_first_job = threading.Lock()


class Calls:
    _submitted: Submitted | None = None

    def __init__(
        self,
        dhost: str | Iterable[str] | None = None,
        port: int | None = None,
        *,
        config: PathOrText | None = None,
        token: str | None = None,
        tls_ca: PathOrText | None = None,
        timeout: float | str | None = None,
    ) -> None:
        self._api = configured_api(dhost, port, config, token, tls_ca, timeout)
        self._changes = Changes(self._api)

    async def _finish_submitted(self) -> None:
        if self._submitted:
            await steps.off_loop(self._submitted.wait)

    async def _close(self) -> None:
        try:
            if self._submitted:
                await steps.off_loop(self._submitted.close)
        finally:
            await self._api.close()

    ping = api_call(ChooserApi.ping)

    best = api_call(ChooserApi.best)
    best_or_none = api_call(ChooserApi.best_or_none)
    explain = api_call(ChooserApi.explain)
    capacity = api_call(ChooserApi.capacity)
    hold_release = api_call(ChooserApi.hold_release)
    hold_renew = api_call(ChooserApi.hold_renew)

    hosts = api_call(ChooserApi.hosts)
    get_host = api_call(ChooserApi.get_host)
    hostnames = api_call(ChooserApi.hostnames)
    idle_host_names = api_call(ChooserApi.idle_host_names)
    jobs = api_call(ChooserApi.jobs)
    cpus = api_call(ChooserApi.cpus)
    classes = api_call(ChooserApi.classes)
    holds = api_call(ChooserApi.holds)
    gpus = api_call(ChooserApi.gpus)
    reservations = api_call(ChooserApi.reservations)
    counters = api_call(ChooserApi.counters)
    ps = api_call(ChooserApi.ps)
    history = api_call(history.history)

    reserve = api_call(Changes.reserve, on="_changes")
    release = api_call(Changes.release, on="_changes")
    drain = api_call(Changes.drain, on="_changes")
    undrain = api_call(Changes.undrain, on="_changes")
    forget = api_call(Changes.forget, on="_changes")
    set_stored = api_call(Changes.set_stored, on="_changes")
    set_const = api_call(Changes.set_const, on="_changes")
    fixed_load = api_call(Changes.fixed_load, on="_changes")
    cmnd_comment = api_call(Changes.cmnd_comment, on="_changes")

    # These import `_jobs` when they are first used, since it is large and needs Unix.

    def _jobs(self) -> Submitted:
        from schedload._library.jobs.submitted import Submitted

        with _first_job:
            if not self._submitted or self._submitted.is_inherited:
                self._submitted = Submitted(self._api)
            return self._submitted

    @call
    async def run(self, argv: Argv, **options: Unpack[JobKeywords]) -> CompletedJob:
        """Wait for room and run a command there, as `rschedule run` does.

        It takes the keywords of a request and those of `subprocess.run`. The result also has the
        job's `hostname` and `job_id`. Ctrl-C, or a cancellation, ends the wait or the job.
        """
        from schedload._library.jobs.calls import run

        return await run(self._jobs(), argv, options)

    def submit(self, argv: Argv, **options: Unpack[JobKeywords]) -> JobFuture:
        """Like `run`, for one slot, but return a `concurrent.futures.Future` at once.

        Its `cancel` ends the wait or the job. The job has no input unless you give it some.
        """
        from schedload._library.jobs.calls import submit

        return submit(self._jobs(), argv, options)

    @call
    async def cancel(
        self,
        *ids: str,
        grace: float | str | None = None,
        signal: str | int | None = None,
        ssh: PathOrText | None = None,
    ) -> None:
        """End jobs or whole batches, and return once their processes have ended.

        `grace` replaces their own time between TERM and KILL. With `signal`, only that is sent.
        One that has ended is no error, and an unknown id is a RefusedError.
        """
        from schedload._jobs.cancel import cancel
        from schedload._jobs.job import ssh_command

        await cancel(self._api, ids, ssh_command(self._api, ssh), grace=grace, signal=signal)

    @call
    async def wait(self, id: str, timeout: float | str | None = None) -> int | None:
        """The exit status of a job or a batch, once it has ended; None if `timeout` passes first.

        An unknown id is a RefusedError, and so is a job that was lost or never started.
        """
        from schedload._jobs.following import final_state

        seconds = parse_wait(True if timeout is None else timeout, "timeout")
        state = await final_state(self._api, id, seconds)
        return state["status"] if state else None
