"""A chooser's operations, as typed methods. Both clients and the commands are built on them.

This is the top of the protocol layer: see `steps.py`. Call a method through `block` or `drive`.
"""

# Frames arrive untyped, and each method's annotation says which message its answer is.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import os
import socket
from _thread import allocate_lock
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from schedload._client import requests, steps
from schedload._client.failover import DEFAULT_TIMEOUT, Choosers, Waiter
from schedload._client.host import Host
from schedload._config.settings import Connection, describe_config, read_client_config
from schedload._model import keywords
from schedload._model.errors import Error, UnavailableError, UsageError
from schedload._model.units import DAY, parse_time_limit

if TYPE_CHECKING:
    from schedload._client.heartbeat import Heartbeat
    from schedload._client.keyword_types import PathOrText
    from schedload._client.owned_hold import OwnedHold, OwnedJob
    from schedload._client.requests import Keywords
    from schedload._client.rounds import Round, RoundAnswer
    from schedload._client.rpc import OnWaiting
    from schedload._model import messages
    from schedload._model.addresses import Address
    from schedload._model.fields import Fields
    from schedload._wire import Message

# Longer than the chooser itself waits for a reporter.
_REPORTER_SECONDS = 6


def _by_hostname(rows: list[Any]) -> list[Any]:
    return sorted(rows, key=lambda row: row["hostname"].lower())


def _warn_in_python(text: str) -> None:
    import warnings

    warnings.warn(text, RuntimeWarning, stacklevel=1)


class ChooserApi:
    """Safe to share between threads. Unlike `Client`, it lets wire-only keywords through."""

    def __init__(
        self,
        connection: Connection,
        timeout: float = DEFAULT_TIMEOUT,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.choosers = Choosers(connection, timeout)
        self.here = socket.gethostname()
        # The keys of the configuration file.
        self.config = config or {}
        # Shows a warning about a request.
        self.warn: Callable[[str], None] = _warn_in_python
        self.warns_of_memory = True
        self._heartbeat: Heartbeat | None = None
        self._heartbeat_lock = allocate_lock()

    async def close(self) -> None:
        """Release the owned holds and hang up. Calls in other threads then raise."""
        try:
            for hold in self._heartbeat.holds() if self._heartbeat else ():
                await self.release(hold)
        finally:
            self.choosers.close()
            if self._heartbeat:
                self._heartbeat.close()

    def alone(self, address: Address) -> ChooserApi:
        """An interface to just this one of the choosers, leader or not. Close its `choosers`."""
        given, seconds = self.choosers.connection, self.choosers.answer_timeout
        api = ChooserApi(
            Connection.exactly([address], given.token, given.tls_ca, given.user), seconds
        )
        api.choosers.takes_followers = True
        return api

    async def _call(self, op: str, **arguments: Any) -> Any:
        return await self.choosers.call({"op": op, **arguments})

    async def ping(self) -> None:
        await self._call("ping")

    async def welcome(self) -> messages.Welcome:
        return (await self._call("ping"))["welcome"]

    async def knows(self, keyword: str) -> bool:
        """Whether the chooser in use knows one of `keywords.ADDED`."""
        return keyword in (await self.welcome()).get("keywords", ())

    def _warn_of_versions(self, text: object) -> None:
        if isinstance(text, str) and ("<" in text or ">" in text):
            from schedload._expr.hints import version_hint

            if hint := version_hint(text):
                self.warn(hint)

    # Picking

    def _request_frame(self, op: str, parts: list[Keywords], options: Keywords) -> Message:
        for part in parts:
            requests.put_numbers(part)
            if (
                "mem" in part
                and self.warns_of_memory
                and (warning := requests.memory_warning(part))
            ):
                self.warn(warning)
            if "match" in part or "rating" in part:
                self._warn_of_versions(part.get("match"))
                self._warn_of_versions(part.get("rating"))
            if "host" in part:
                requests.put_hosts(part)
        return {"op": op, "parts": parts, **requests.put_numbers(options)}

    def _best_frame(self, op: str, request: Mapping[str, Any]) -> Message:
        part, options = requests.split(request)
        if "favor_host" not in part:
            part["here"] = self.here
        return self._request_frame(op, [part], options)

    def _send_request(self, frame: Message, on_waiting: OnWaiting | None = None) -> Awaitable[Any]:
        if on_waiting:
            frame["progress"] = True
        wait = frame["op"] == "pick" and frame.get("wait")
        waiter = Waiter(wait, on_waiting) if wait else None
        if any(map(requests.has_functions, frame["parts"])):
            from schedload._client.functions import send_with_functions

            return send_with_functions(self.choosers, self.hosts, frame, waiter)
        return self.choosers.call(frame, waiter=waiter)

    async def pick(
        self, request: Mapping[str, Any], on_waiting: OnWaiting | None = None
    ) -> messages.Grant:
        """Place a timed hold."""
        return self._warn_of(
            await self._send_request(self._best_frame("pick", request), on_waiting)
        )

    def _warn_of(self, grant: messages.Grant) -> messages.Grant:
        if "warning" in grant:
            self.warn(grant["warning"])
        return grant

    async def explain(
        self, request: Mapping[str, Any], *, brief: bool = False
    ) -> messages.Explanation:
        """With `brief`, rely only on `outcome`, and on `text` if that is "impossible"."""
        frame = self._best_frame("explain", request)
        if brief:
            frame["brief"] = True
        return (await self._send_request(frame))["explanation"]

    async def capacity(self, request: Mapping[str, Any]) -> messages.Capacity:
        part, options = requests.split(request)
        frame = self._request_frame("capacity", [part], options)
        return (await self._send_request(frame))["capacity"]

    # Owned holds

    def hold(
        self, request: Mapping[str, Any], on_waiting: OnWaiting | None = None
    ) -> Coroutine[Any, Any, OwnedHold]:
        part, options = requests.split(request)
        return self.schedule([part], options, on_waiting)

    async def schedule(
        self, parts: list[Keywords], options: Keywords, on_waiting: OnWaiting | None = None
    ) -> OwnedHold:
        frame = self._owned_frame(parts, options)
        heartbeat = self._heartbeat or self._start_heartbeat()
        options = await heartbeat.begin(options)
        try:
            grant = self._warn_of(await self._send_request(frame | options, on_waiting))
        except BaseException:
            heartbeat.abandon(options["serial"])
            raise
        return heartbeat.keep(options["serial"], options, grant)

    def _owned_frame(self, parts: list[Keywords], options: Keywords) -> Message:
        frame = self._request_frame("pick", parts, options)
        if options.get("hold_time") == 0:
            raise UsageError("an owned hold needs a hold_time above 0, or none")
        return frame

    def _start_heartbeat(self) -> Heartbeat:
        from schedload._client.heartbeat import Heartbeat

        with self._heartbeat_lock:
            self._heartbeat = self._heartbeat or Heartbeat(self.choosers)
            return self._heartbeat

    def find_owned(self, key: str) -> OwnedHold | None:
        return self._heartbeat.find(key) if self._heartbeat else None

    async def is_lost(self, hold: OwnedHold) -> bool:
        """`hold.is_lost`, after waiting for a beat if the last one is too old to rely on."""
        if self._heartbeat and not hold.is_lost and not hold.is_released:
            await self._heartbeat.await_confirmation(hold)
        return hold.is_lost

    async def attach(self, hold: OwnedHold, pid: int, rank: int) -> None:
        request = {"op": "attach", "key": hold.key, "pid": pid, "rank": rank}
        born = (await self.choosers.call(request, extra_time=_REPORTER_SECONDS))["born"]
        hold.slots[rank].update({"pid": pid, "born": born})

    async def release(
        self, hold: OwnedHold, outcome: str | None = None, elapsed: float | None = None
    ) -> None:
        """End its jobs, and then the hold. No chooser need be answering."""
        assert self._heartbeat
        was_released, hold.is_released = hold.is_released, True
        # A forked child has the hold's jobs in its memory, but they are not its own.
        try:
            for job in hold.jobs if hold.options["session"] == self._heartbeat.session else ():
                await steps.off_loop(job.stop)
        finally:
            was_kept = self._heartbeat.forget(hold)
        if not was_kept and (was_released or not outcome):
            return
        request = {"op": "hold_release", "key": hold.key, "session": hold.options["session"]}
        if outcome:
            request |= {"outcome": outcome, "elapsed": elapsed}
        try:
            await self.choosers.call(request, retry=False)
        except UnavailableError:
            pass  # The heartbeat no longer claims it, so it ends at the next beat.

    # The jobs of owned holds

    async def start_job(self, hold: OwnedHold, job: OwnedJob) -> messages.Started:
        """Have the chooser confirm the hold, and charge it to the job. Then call `end_job`."""
        from schedload._client.starting import start_job

        return await start_job(self.choosers, self._start_heartbeat(), hold, job)

    async def end_job(
        self, hold: OwnedHold, job: OwnedJob, endings: Mapping[int, messages.CopyEnding]
    ) -> None:
        """Give the endings that are known, by rank. No chooser need be answering."""
        from schedload._client.starting import end_job

        await end_job(self.choosers, self._start_heartbeat(), hold, job, endings)

    async def start_failed(self, hold: OwnedHold, rank: int) -> None:
        """Put it on record that a slot's host could not start a job, if the chooser can."""
        try:
            await self.choosers.call(
                {"op": "start_failed", "key": hold.key, "rank": rank}, retry=False
            )
        except Error:
            pass

    async def batch_round(self, asked: Round) -> RoundAnswer:
        """Start, end and ask for many jobs in one call. If it raises, each can be done singly."""
        from schedload._client.rounds import batch_round

        heartbeat = self._start_heartbeat()
        split = (requests.split(pick.request) for pick in asked.picks)
        frames = [(self._owned_frame([part], options), options) for part, options in split]
        picks = []
        for frame, options in frames:
            options = await heartbeat.begin(options)
            picks.append((frame | options, options))
        return await batch_round(self.choosers, heartbeat, asked, picks)

    async def end_submission(self, ended: messages.EndedSubmission, *, is_detached: bool) -> None:
        """A detached command outwaits a chooser that is down, since only `wait` can tell of it."""
        give_up_at = monotonic() + DAY * is_detached
        while True:
            try:
                await self.choosers.call({"op": "end_submission", **ended}, retry=False)
                return
            except Error as error:
                if not isinstance(error, UnavailableError) or monotonic() >= give_up_at:
                    return
            await steps.sleep(1)

    # Jobs by id

    async def ps(
        self, selection: Mapping[str, Any], user: str | None = None
    ) -> list[messages.JobRow]:
        return (await self._list("ps", selection, user=user))["rows"]

    async def find_job(self, name: str, seconds: float = 0) -> messages.JobState:
        """Wait up to `seconds`, and at most one, for a job or a batch to end."""
        return await self.choosers.call(
            {"op": "find_job", "id": name, "seconds": seconds}, extra_time=3
        )

    async def ending_of(self, name: str) -> messages.JobState:
        """Like `find_job`, for a message that can do without the answer."""
        try:
            return await self.choosers.call({"op": "find_job", "id": name}, retry=False)
        except Error:
            return {"state": "unknown", "logs": []}

    async def cancel(self, name: str, seconds: float = 0) -> list[messages.CancelRow]:
        """The copies that still run, after waiting up to `seconds` for one to end."""
        return (await self._call("cancel", id=name, seconds=seconds))["rows"]

    async def history(self, **query: object) -> tuple[list[str], str | None]:
        """Pages of JSON, and the chooser's trouble with its file."""
        answer = await self._call("history", **query)
        return answer["rows"], answer["problem"]

    async def usage_samples(self, **query: object) -> messages.UsageSamples:
        answer: messages.UsageSamples = await self._call("usage_samples", **query)
        return answer

    # Holds by key. Only an administrator may name another `user`.

    async def release_key(
        self,
        key: str,
        outcome: str | None = None,
        elapsed: float | None = None,
        *,
        user: str | None = None,
        retry: bool = True,
    ) -> messages.Release:
        details = {"key": key, "outcome": outcome, "elapsed": elapsed, "user": user}
        return await self.choosers.call({"op": "hold_release", **details}, retry=retry)

    async def force_release(self, key: str, user: str | None) -> messages.Release:
        return await self._call("force_release", key=key, user=user)

    async def renew(self, key: str, hold_time: float | None, *, user: str | None = None) -> None:
        await self._call("hold_renew", key=key, hold_time=hold_time, user=user)

    async def job_results(
        self, job: str, results: list[messages.JobResult], *, replicas: bool
    ) -> None:
        """Give each host's outcome for a job whose holds have been released without one."""
        await self._call("job_results", job=job, results=results, replicas=replicas)

    # Listings of selected hosts. A plain list is in order of host name.

    async def _list(self, op: str, selection: Mapping[str, Any], **details: Any) -> Any:
        requests.check_names(selection, keywords.SELECTION)
        chosen = requests.split(selection)[0]
        if not callable(match := chosen.get("match")):
            self._warn_of_versions(match)
            return await self._call(op, **requests.put_hosts(chosen), **details)
        is_calendar = op == "reservations"  # Its hosts may be down, and not the caller's yet.
        hosts = await self.hosts(
            chosen | {"mine": None} if is_calendar else chosen, with_down=is_calendar
        )
        names = {host["hostname"] for host in hosts}
        answer = await self._call(op, **requests.put_hosts(chosen | {"match": None}), **details)
        answer["rows"] = [
            row
            for row in answer["rows"]
            if names.intersection(row.get("hostnames") or [row.get("hostname")])
        ]
        return answer

    async def hosts(self, selection: Mapping[str, Any], *, with_down: bool = False) -> list[Host]:
        if callable(match := selection.get("match")):
            hosts = await self.hosts({**selection, "match": None}, with_down=with_down)
            return [host for host in hosts if requests.apply(match, host)]
        rows = (await self._list("hosts", selection, form="layers", all=with_down or None))["rows"]
        return _by_hostname(list(map(Host, rows)))

    async def host(self, name: str, *, with_down: bool = False) -> Host | None:
        details = {"host": name, "form": "layers", "if_known": True, "all": with_down or None}
        rows = (await self._call("hosts", **details))["rows"]
        return Host(rows[0]) if rows else None

    async def host_fields(
        self,
        selection: Mapping[str, Any],
        fields: Sequence[str] | None = None,
        *,
        with_down: bool = False,
    ) -> list[Fields]:
        """Each host's `hostname` and `slow`, and those of `fields` that it has; by default all."""
        answer = await self._list("hosts", selection, fields=fields, all=with_down or None)
        return _by_hostname(answer["rows"])

    async def host_changes(
        self,
        selection: Mapping[str, Any],
        fields: Sequence[str] | None,
        since: tuple[str, int] | None,
        *,
        with_down: bool,
    ) -> messages.HostListing:
        """`since` is the epoch and version of an earlier answer."""
        epoch, version = since or (None, None)
        details = {"fields": fields, "epoch": epoch, "since": version, "all": with_down or None}
        return await self._list("hosts", selection, **details)

    async def host_classes(self, selection: Mapping[str, Any]) -> list[messages.ClassesRow]:
        return _by_hostname((await self._list("hosts", selection, form="classes"))["rows"])

    async def slots(self, selection: Mapping[str, Any]) -> list[messages.SlotsRow]:
        return _by_hostname((await self._list("slots", selection))["rows"])

    async def processes(
        self, selection: Mapping[str, Any], limit: int | None = None
    ) -> list[messages.ProcessRow]:
        """With `limit`, only that many of the busiest."""
        return _by_hostname((await self._list("processes", selection, limit=limit))["rows"])

    async def large_processes(self, selection: Mapping[str, Any]) -> messages.LargeProcesses:
        return await self._list("large_processes", selection)

    async def holds(
        self, selection: Mapping[str, Any], limit: int | None = None, *, reasons: bool | None = None
    ) -> messages.HoldListing:
        """With `limit`, that many holds and that many waiters. Release 1.0.0 gives no reasons."""
        return await self._list("holds", selection, limit=limit, reasons=reasons)

    async def gpus(
        self, selection: Mapping[str, Any], limit: int | None = None
    ) -> list[messages.GpuRow]:
        return _by_hostname((await self._list("gpus", selection, limit=limit))["rows"])

    async def reservations(self, selection: Mapping[str, Any]) -> list[messages.ReservationRow]:
        """In order of their starts."""
        rows = _by_hostname((await self._list("reservations", selection))["rows"])
        return sorted(rows, key=lambda row: row["from"])

    # Reports on the whole farm

    async def counters(self) -> list[messages.CounterRow]:
        return (await self._call("counters"))["rows"]

    async def status(self) -> messages.Status:
        return await self._call("status")

    async def shares(self) -> messages.Shares:
        return await self._call("shares")

    async def usage(self) -> list[messages.UsageRow]:
        return (await self._call("usage"))["rows"]

    async def health(
        self, host: str | None = None, app: str | None = None, *, troubled: bool = False
    ) -> messages.Health:
        return await self._call("health", host=host, app=app, troubled=troubled)

    # Changes

    async def change(self, request: Message, on_waiting: OnWaiting | None = None) -> Message:
        """Send an operation that reporters may have to carry out. `changes.py` builds them."""
        request = requests.put_hosts(requests.put_numbers(request | {"progress": bool(on_waiting)}))
        waiter = Waiter(wait, on_waiting) if (wait := request.get("wait")) else None
        return await self.choosers.call(request, extra_time=_REPORTER_SECONDS, waiter=waiter)


def configured_api(
    dhost: str | Iterable[str] | None,
    port: int | None,
    config: PathOrText | None,
    token: str | None = None,
    tls_ca: PathOrText | None = None,
    timeout: float | str | None = None,
) -> ChooserApi:
    """What is None comes from the environment, then the configuration file."""
    flag = os.fsdecode(config) if config else None
    file, about = read_client_config(flag), describe_config("client.yaml", flag)
    authority = os.fsdecode(tls_ca) if tls_ca else None
    connection = Connection(file, about, dhost=dhost, port=port, token=token, tls_ca=authority)
    seconds = file.get("timeout", DEFAULT_TIMEOUT) if timeout is None else timeout
    return ChooserApi(connection, parse_time_limit(seconds, "timeout"), file)


class EachChooser:
    """In a `with` block, an interface to each of several choosers alone, leader or not.

    With only one chooser the list is empty: `api` itself is all there is to ask.
    """

    def __init__(self, api: ChooserApi) -> None:
        addresses = api.choosers.connection.addresses
        self._apis = [api.alone(address) for address in addresses if len(addresses) > 1]

    def __enter__(self) -> list[ChooserApi]:
        return self._apis

    def __exit__(self, *exception: object) -> None:
        for api in self._apis:
            api.choosers.close()
