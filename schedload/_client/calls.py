"""The library's calls, written once for `Client` and `AsyncClient`.

Each `call` is a function of the protocol layer, which those two classes wrap in their drivers. So
one must not use another through `self`.
"""

from __future__ import annotations

import os
from _thread import allocate_lock
from collections.abc import Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Unpack

from schedload._client import steps
from schedload._client.api import configured_api
from schedload._client.requests import ResourceReq, check_names, split
from schedload._client.steps import call
from schedload._model import keywords
from schedload._model.errors import NoHostError, UsageError
from schedload._model.units import parse_duration, parse_wait

if TYPE_CHECKING:
    from datetime import datetime

    from schedload._client.host import Host
    from schedload._client.keyword_types import (
        Argv,
        HoldKeywords,
        Hosts,
        JobKeywords,
        PathOrText,
        RequestKeywords,
        ReserveKeywords,
        SelectionKeywords,
    )
    from schedload._client.owned_hold import OwnedHold
    from schedload._client.times import Moment
    from schedload._jobs.batch.submitted import JobFuture, Submitted
    from schedload._jobs.command import CompletedJob

_first_submit = allocate_lock()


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

    async def _finish_submitted(self) -> None:
        if self._submitted:
            await steps.off_loop(self._submitted.wait)

    async def _close(self) -> None:
        try:
            if self._submitted:
                await steps.off_loop(self._submitted.close)
        finally:
            await self._api.close()

    # Picking

    @call
    async def best(self, **request: Unpack[RequestKeywords]) -> str:
        """The best host's name, under a timed hold. Raises NoHostError if there is none."""
        check_names(request, keywords.PUBLIC)
        return (await self._api.pick(request))["slots"][0]["host"]

    @call
    async def best_or_none(self, **request: Unpack[RequestKeywords]) -> str | None:
        """Like `best`, but only a host with a free CPU will do, and None is the answer if not."""
        check_names(request, keywords.PUBLIC)
        try:
            grant = await self._api.pick({**request, "allow_none": True, "explain": False})
        except NoHostError:
            return None
        return grant["slots"][0]["host"]

    @call
    async def explain(self, **request: Unpack[RequestKeywords]) -> dict[str, Any]:
        """What `best` would do, and why, placing no hold. The key `text` has it in words."""
        check_names(request, keywords.PUBLIC)
        return dict(await self._api.explain(request))

    def _hold(self, request: RequestKeywords) -> Coroutine[Any, Any, OwnedHold]:
        check_names(request, keywords.PUBLIC)
        return self._api.hold(request)

    async def _schedule(
        self, resources: Iterable[ResourceReq], hold_options: HoldKeywords
    ) -> OwnedHold:
        check_names(hold_options, {*keywords.HOLD, "hold_load"})
        shared, options = split(hold_options)
        parts = []
        for resource in resources:
            if not isinstance(resource, ResourceReq):
                raise UsageError("schedule takes a list of ResourceReq")
            part = split(resource._keywords)[0]
            parts.append(part if "cpus" in part else shared | part)
        return await self._api.schedule(parts, options)

    @call
    async def hold_release(
        self, key: str, outcome: str | None = None, elapsed: float | None = None
    ) -> None:
        """End one of this user's holds, or a wait for one. An unknown key is not an error."""
        await self._release_key(key, outcome, elapsed)

    async def _release_key(self, key: str, outcome: str | None, elapsed: float | None) -> None:
        outcome = outcome and keywords.parse_outcome(outcome, "outcome")
        if hold := self._api.find_owned(key):
            await self._api.release(hold, outcome, elapsed)
        else:
            await self._api.release_key(key, outcome, elapsed)

    @call
    async def hold_renew(self, key: str, hold_time: float | str | None = None) -> None:
        """Let a hold last `hold_time` from now; by default, as long as it was first given."""
        seconds = None if hold_time is None else parse_duration(hold_time, "hold_time")
        await self._api.renew(key, seconds)
        if hold := self._api.find_owned(key):
            hold.note_renewal(seconds)

    # Jobs

    @call
    async def run(self, argv: Argv, **options: Unpack[JobKeywords]) -> CompletedJob:
        """Wait for room and run a command there, as `rschedule run` does.

        It takes the keywords of a request and those of `subprocess.run`. The result also has the
        job's `hostname` and `job_id`. Ctrl-C, or a cancellation, ends the wait or the job.
        """
        from schedload._jobs.library import run

        return await run(self._api, argv, options)

    def submit(self, argv: Argv, **options: Unpack[JobKeywords]) -> JobFuture:
        """Like `run`, for one slot, but return a `concurrent.futures.Future` at once.

        Its `cancel` ends the wait or the job. The job has no input unless you give it some.
        """
        from schedload._jobs.batch.submitted import Submitted

        with _first_submit:
            if not self._submitted or self._submitted.is_inherited:
                self._submitted = Submitted(self._api)
        return self._submitted.add(argv, options)

    @call
    async def ps(
        self, *, user: str | None = None, **selection: Unpack[SelectionKeywords]
    ) -> list[dict[str, Any]]:
        """Running jobs, then waiting ones; with a selection, the jobs on those hosts."""
        return [dict(row) for row in await self._api.ps(selection, user)]

    @call
    async def cancel(self, *ids: str, ssh: PathOrText | None = None) -> None:
        """End jobs or whole batches, and return once their processes have ended.

        One that has ended is no error, and an unknown id is a RefusedError.
        """
        from schedload._jobs.cancel import cancel
        from schedload._jobs.job import ssh_command

        await cancel(self._api, ids, ssh_command(self._api, ssh))

    @call
    async def wait(self, id: str, timeout: float | str | None = None) -> int | None:
        """The exit status of a job or a batch, once it has ended; None if `timeout` passes first.

        An unknown id is a RefusedError, and so is a job that was lost or never started.
        """
        from schedload._jobs.following import wait

        return await wait(
            self._api, id, parse_wait(True if timeout is None else timeout, "timeout")
        )

    @call
    async def history(
        self,
        *,
        since: float | str | datetime | None = None,
        until: float | str | datetime | None = None,
        user: str | None = None,
        host: str | None = None,
        app: str | None = None,
        events: bool = False,
    ) -> list[dict[str, Any]]:
        """The jobs that have ended, or with `events` what happened to hosts, oldest first.

        By default it covers the last day. If a part cannot be read, it gives a RuntimeWarning.
        """
        import warnings

        from schedload._client.history import read_history

        rows, problems = await read_history(
            self._api, since, until, user=user, host=host, app=app, events=events
        )
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=4)
        return rows

    # Listing

    @call
    async def hosts(
        self, *, all: bool = False, **selection: Unpack[SelectionKeywords]
    ) -> list[Host]:
        """The selected hosts by name, reserved ones included unless `allow_reserved=False`.

        With `all`, those that are down too. They have the fields `down` and `down_since`.
        """
        return await self._api.hosts(selection, with_down=bool(all))

    @call
    async def get_host(self, name: str) -> Host | None:
        """The host of that name, or None if no such host is reporting."""
        return await self._api.host(name)

    @call
    async def hostnames(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """The names of the hosts that `hosts` lists."""
        return [row["hostname"] for row in await self._api.host_fields(selection, [])]

    @call
    async def idle_host_names(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """A host's name once for each of its free slots."""
        return [
            row["hostname"] for row in await self._api.slots(selection) for _ in range(row["slots"])
        ]

    @call
    async def jobs(self, **selection: Unpack[SelectionKeywords]) -> int:
        """The number of free slots."""
        return sum(row["slots"] for row in await self._api.slots(selection))

    @call
    async def cpus(self, **selection: Unpack[SelectionKeywords]) -> float:
        """The CPUs of the hosts that a pick could choose from, busy or not."""
        return sum(row["cpus"] for row in await self._api.slots(selection))

    @call
    async def classes(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """The classes that any selected host is in."""
        rows = await self._api.host_classes(selection)
        return sorted({name for row in rows for name in row["classes"]})

    @call
    async def holds(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
        """Everyone's holds, then the waiters; with a selection, the holds on those hosts."""
        return [dict(row) for row in (await self._api.holds(selection))["rows"]]

    @call
    async def gpus(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
        """Each GPU of the selected hosts, by host and index, with its state and its users."""
        return [dict(row) for row in await self._api.gpus(selection)]

    @call
    async def reservations(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
        """Present and booked reservations and drains, by their starts. `mine` lists your own."""
        return [dict(row) for row in await self._api.reservations(selection)]

    @call
    async def counters(self) -> list[dict[str, Any]]:
        """Each counter, such as a licence, by name: its total, what is used, and by whom."""
        return [dict(row) for row in await self._api.counters()]

    @call
    async def capacity(self, **request: Unpack[RequestKeywords]) -> int:
        """How many such jobs fit now. Each takes one CPU unless `cpus` says otherwise."""
        check_names(request, keywords.PUBLIC)
        return (await self._api.capacity(request))["jobs"]

    @call
    async def ping(self) -> bool:
        """True once a chooser has answered. Like every call, it raises if none does."""
        await self._api.ping()
        return True

    # Changing hosts. A host that is None is this machine. Of several, every name is checked
    # first; then each is tried, and the error has a line for each that failed.

    async def _change(self, op: str, host: Hosts | None, **arguments: Any) -> list[dict[str, Any]]:
        from schedload._client.changes import change_hosts

        return await change_hosts(self._api, op, host, **arguments)

    @call
    async def reserve(
        self,
        host: Hosts | None = None,
        comment: str | None = None,
        duration: float | str | None = None,
        *,
        start: Moment | None = None,
        until: Moment | None = None,
        if_free: bool = False,
        count: int | None = None,
        wait: float | str | bool | None = None,
        **selection: Unpack[ReserveKeywords],
    ) -> list[dict[str, Any]] | None:
        """Keep others' picks off reservable hosts, until `release`, `until` or for `duration`.

        With a selection or a `count`, it takes the best free ones. `if_free` refuses a host that
        you have reserved already. With any of those, `start` or `until`, it returns what it made,
        as `reservations` would list it.
        """
        from schedload._client.changes import reserve

        check_names(selection, ("classes", "match", "pool"))
        rows = await reserve(
            self._api, {"host": host, **selection}, comment=comment, duration=duration,
            start=start, until=until, if_free=if_free, count=count, wait=wait,
        )  # fmt: skip
        is_plain = not if_free and all(
            one is None for one in (start, until, count, *selection.values())
        )
        return None if is_plain else [dict(row) for row in rows]

    @call
    async def release(self, host: Hosts | None = None, *, id: str | None = None) -> bool:
        """End present reservations, and say whether there was one.

        With `id`, cancel that reservation or drain, started or not. An unknown id is refused.
        """
        if id is None:
            return any(answer["released"] for answer in await self._change("release", host))
        if host is not None:
            raise UsageError("give only one of host and id")
        from schedload._client.changes import cancel_booking

        await cancel_booking(self._api, id)
        return True

    @call
    async def drain(
        self,
        host: Hosts | None = None,
        comment: str | None = None,
        duration: float | str | None = None,
        *,
        start: Moment | None = None,
        until: Moment | None = None,
        wait: float | str | bool | None = None,
    ) -> list[dict[str, Any]] | None:
        """Close hosts to new work, even ones that are down. `wait` waits for their jobs to end.

        With `start` or `until` it returns what it made, as `reservations` would list it.
        """
        from schedload._client.changes import drain

        rows = await drain(
            self._api, host, comment=comment, duration=duration, start=start, until=until, wait=wait
        )
        return None if start is None and until is None else [dict(row) for row in rows]

    @call
    async def undrain(self, host: Hosts | None = None) -> None:
        """Open drained hosts to new work."""
        await self._change("undrain", host)

    @call
    async def forget(self, host: Hosts) -> None:
        """Remove hosts that are down for good, with their bookings and track records."""
        await self._change("forget", host or "")

    @call  # type: ignore[arg-type]  # To mypy, a field could be named self.
    async def set_stored(self, host: Hosts | None = None, **fields: Any) -> None:
        """Set fields that a host keeps across reboots. None removes one."""
        await self._change("set_stored", host, fields=fields)

    @call  # type: ignore[arg-type]  # To mypy, a field could be named self.
    async def set_const(self, host: Hosts | None = None, **fields: Any) -> None:
        """Set fields until a host's reporter restarts."""
        await self._change("set_const", host, fields=fields)

    @call
    async def fixed_load(
        self, pid: int | None = None, *, load: float = 1, host: Hosts | None = None
    ) -> None:
        """Count a process and its descendants as `load` until it ends; 0 removes a fixed load.

        The process, by default this one, is on `host`; for a fake host it is on this machine.
        """
        pid = os.getpid() if pid is None else pid
        answers: list[dict[str, Any]] = []
        try:
            await self._change("fixed_load", host, on_done=answers.extend, pid=pid, load=load)
        finally:
            for fake in (answer["fake"] for answer in answers if "fake" in answer):
                await self._fix_on_fake(fake, pid, load)

    async def _fix_on_fake(self, fake: str, pid: int, load: float) -> None:
        key = f"fixed-{pid}-{self._api.here[:50]}-{fake[:60]}"
        if load:
            from schedload._client.follower import follow

            request = {"host": fake, "hold_load": load, "hold_key": key, "fixed_pid": pid}
            await steps.off_loop(lambda: follow(self._api.choosers.connection, request))
        else:
            await self._release_key(key, None, None)

    @call
    async def cmnd_comment(
        self, pid: int | None = None, *, comment: str, host: Hosts | None = None
    ) -> None:
        """Label a process and its descendants in listings, until it ends."""
        await self._change(
            "cmnd_comment", host, pid=os.getpid() if pid is None else pid, comment=comment
        )
