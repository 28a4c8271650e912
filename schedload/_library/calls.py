"""The public calls of `Client` and `AsyncClient`, and the state that both keep."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, Never, Unpack

from schedload._client import steps
from schedload._client.api import ChooserApi, configured_api
from schedload._client.changes import Changes
from schedload._library.driven import api_call, call
from schedload._model.units import parse_wait
from schedload._views.listing import Listing
from schedload._views.table import LISTINGS

if TYPE_CHECKING:
    from schedload._client import history, processes, usage
    from schedload._client.keyword_types import (
        Argv,
        Duration,
        JobKeywords,
        PathOrText,
        SelectionKeywords,
        SubmitKeywords,
    )
    from schedload._library.jobs.command import CompletedJob
    from schedload._library.jobs.detached import Detached
    from schedload._library.jobs.submitted import JobFuture, Submitted
    from schedload._views import job_report


_first_job = threading.Lock()


class Calls:
    _submitted: Submitted | None = None
    _detached: Detached | None = None

    def __init__(
        self,
        dhost: str | Iterable[str] | None = None,
        port: int | None = None,
        *,
        config: PathOrText | None = None,
        token: str | None = None,
        tls_ca: PathOrText | None = None,
        timeout: Duration | None = None,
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
    hold_release = api_call(ChooserApi.hold_release)
    hold_renew = api_call(ChooserApi.hold_renew)

    get_host = api_call(ChooserApi.get_host)
    cpus = api_call(ChooserApi.cpus)

    if TYPE_CHECKING:  # Each listing's call comes from its row. These only tell editors the types.
        hosts = api_call(ChooserApi.hosts)
        hostnames = api_call(ChooserApi.hostnames)
        idle_host_names = api_call(ChooserApi.idle_host_names)
        jobs = api_call(ChooserApi.jobs)
        capacity = api_call(ChooserApi.capacity)
        classes = api_call(ChooserApi.classes)
        top = api_call(processes.top)
        loads = api_call(processes.loads)
        gpus = api_call(ChooserApi.gpus)
        reservations = api_call(ChooserApi.reservations)
        status = api_call(ChooserApi.status)
        shares = api_call(ChooserApi.shares)
        health = api_call(ChooserApi.health)
        history = api_call(history.history)
        usage = api_call(usage.usage)
        show = api_call(job_report.show)

        @call
        async def counters(self) -> list[dict[str, Any]]: ...

        @call
        async def holds(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]: ...

        @call
        async def ps(
            self, *, user: str | None = None, **selection: Unpack[SelectionKeywords]
        ) -> list[dict[str, Any]]: ...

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
    async def run(self, argv: Argv, *more: Never, **options: Unpack[JobKeywords]) -> CompletedJob:
        """Wait for room and run a command there, as `rschedule run` does.

        It takes the keywords of a request and those of `subprocess.run`. The result also has the
        job's `hostname` and `job_id`. Ctrl-C, or a cancellation, ends the wait or the job.
        """
        from schedload._library.jobs.calls import one_command, run

        return await run(self._jobs(), one_command(argv, more), options)

    def submit(self, argv: Argv, *more: Never, **options: Unpack[SubmitKeywords]) -> JobFuture:
        """Like `run`, for one slot, but return a `concurrent.futures.Future` at once.

        Its `cancel` ends the wait or the job. The job has no input unless you give it some.
        With `detach=True` it returns once the job is in your spool, and the job outlives you.
        """
        from schedload._library.jobs.calls import one_command, submit

        if not options.get("detach"):
            return submit(self._jobs(), one_command(argv, more), options)
        from schedload._library.jobs.detached import Detached

        with _first_job:
            if not self._detached or self._detached.pid != os.getpid():
                self._detached = Detached(self._api)
        return self._detached.submit(one_command(argv, more), options)

    promote = api_call(ChooserApi.promote)

    @call
    async def rerun(
        self,
        id: str,
        *,
        after: str | Iterable[str] | None = None,
        after_any: str | Iterable[str] | None = None,
        ssh: PathOrText | None = None,
    ) -> str:
        """Submit a detached job again, or a detached batch's failures. Return the new id."""
        from schedload._jobs.job import ssh_command
        from schedload._jobs.plans.plan import options_among
        from schedload._jobs.spool.handing import rerun

        order = options_among({"after": after, "after_any": after_any}, str)
        command = ssh_command(self._api, ssh)
        return (await steps.off_loop(lambda: rerun(self._api, id, command, order)))["id"]

    @call
    async def cancel(
        self,
        *ids: str,
        grace: Duration | None = None,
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
    async def logs(self, id: str, *, tail: int | None = None, ssh: PathOrText | None = None) -> str:
        """The output so far of a detached job, or of a batch's job: its stdout, then its stderr.

        With `tail`, that many lines from the end of each. A job that keeps none is a RefusedError.
        """
        from schedload._jobs.job import ssh_command
        from schedload._jobs.logs import print_logs

        data, command = bytearray(), ssh_command(self._api, ssh)
        await steps.off_loop(
            lambda: print_logs(self._api, id, command, data.extend, data.extend, tail=tail)
        )
        return data.decode(errors="replace")

    @call
    async def fetch(
        self, id: str, *patterns: PathOrText, ssh: PathOrText | None = None
    ) -> list[str]:
        """Bring the results of a job or a batch that had `sync` into the current directory.

        Return their paths. If any cannot be fetched, it raises RefusedError once it has the rest.
        """
        from schedload._jobs.job import ssh_command
        from schedload._jobs.sync.by_id import fetch
        from schedload._library.jobs.command import patterns_of

        command = ssh_command(self._api, ssh)
        return await steps.off_loop(lambda: fetch(self._api, id, patterns_of(patterns), command))

    @call
    async def wait(self, id: str, timeout: Duration | None = None) -> int | None:
        """The exit status of a job or a batch, once it has ended; None if `timeout` passes first.

        An unknown id is a RefusedError, and so is a job that was lost or never started.
        """
        from schedload._jobs.following import final_state

        seconds = parse_wait(True if timeout is None else timeout, "timeout")
        state = await final_state(self._api, id, seconds)
        return state["status"] if state else None


def _listing_call(listing: Listing) -> call[..., Any]:
    if own := listing.call or listing.fetch:
        return api_call(own)

    async def rows(api: ChooserApi, /, **values: Any) -> Any:
        return await listing.get(api, **values)

    named = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in listing.keywords]
    vars(rows)["__signature__"] = Signature([Parameter("api", Parameter.POSITIONAL_ONLY), *named])
    rows.__name__, rows.__doc__ = listing.name, f"As `rschedule {listing.name}`: {listing.summary}."
    return api_call(rows)


for _listing in LISTINGS.values():
    setattr(Calls, _listing.name, _listing_call(_listing))
