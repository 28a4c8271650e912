"""The methods that talk to a chooser. The library, the commands and rweb all call these.

A method that `_library/calls.py` lists is public, with this signature and docstring. The others
also let through the keywords that only our own code sends. Run one with `block` or `drive`.
"""

# Frames arrive untyped, and each method's annotation says which message its answer is.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import os
import socket
import threading
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Unpack

from schedload._client import requests, steps
from schedload._client.failover import DEFAULT_TIMEOUT, Choosers, Waiter
from schedload._client.host import Host
from schedload._config.settings import Connection, describe_config, read_client_config
from schedload._model import keywords
from schedload._model.errors import ChooserTooOld, Error, NoHostError, UnavailableError, UsageError
from schedload._model.units import parse_duration, parse_time_limit

if TYPE_CHECKING:
    from schedload._client.heartbeat import Heartbeat
    from schedload._client.keyword_types import PathOrText, RequestKeywords, SelectionKeywords
    from schedload._client.owned_hold import OwnedHold
    from schedload._client.requests import Keywords
    from schedload._client.rpc import OnWaiting
    from schedload._model import messages
    from schedload._model.addresses import Address
    from schedload._model.fields import Fields
    from schedload._wire import Message

# Longer than the chooser itself waits for a reporter.
REPORTER_SECONDS = 6


def _by_hostname(rows: list[Any]) -> list[Any]:
    return sorted(rows, key=lambda row: row["hostname"].lower())


def _warn_in_python(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=1)


class ChooserApi:
    """Safe to share between threads. Close it."""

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
        self._heartbeat_lock = threading.Lock()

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

    async def ask(self, op: str, **arguments: Any) -> Any:
        """Send one operation, and return its answer."""
        return await self.choosers.call({"op": op, **arguments})

    async def ping(self) -> bool:
        """True once a chooser has answered. Like every call, it raises if none does."""
        await self.ask("ping")
        return True

    async def welcome(self) -> messages.Welcome:
        return (await self.ask("ping"))["welcome"]

    def _warn_of_versions(self, text: object) -> None:
        if isinstance(text, str) and ("<" in text or ">" in text):
            from schedload._expr.hints import version_hint

            if hint := version_hint(text):
                self.warn(hint)

    # Picking

    def _request_frame(self, op: str, parts: list[Keywords], options: Keywords) -> Message:
        for part in parts:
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
        return {"op": op, "parts": parts, **options}

    def _one_part_frame(self, op: str, request: Mapping[str, Any]) -> Message:
        part, options = requests.split(request)
        if "favor_host" not in part and op != "capacity":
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
        frame = self._one_part_frame("pick", request)
        return self._warn_of(await self._send_request(frame, on_waiting))

    def _warn_of(self, grant: messages.Grant) -> messages.Grant:
        if "warning" in grant:
            self.warn(grant["warning"])
        return grant

    async def best(self, **request: Unpack[RequestKeywords]) -> str:
        """The best host's name, under a timed hold. Raises NoHostError if there is none."""
        return (await self.pick(requests.public(request)))["slots"][0]["host"]

    async def best_or_none(self, **request: Unpack[RequestKeywords]) -> str | None:
        """Like `best`, but only a host with a free CPU will do, and None is the answer if not."""
        asked = {**requests.public(request), "allow_none": True, "explain": False}
        try:
            grant = await self.pick(asked)
        except NoHostError:
            return None
        return grant["slots"][0]["host"]

    async def explain(self, **request: Unpack[RequestKeywords]) -> dict[str, Any]:
        """What `best` would do, and why, placing no hold. The key `text` has it in words."""
        return (await self.consider("explain", requests.public(request)))["explanation"]

    async def capacity(self, **request: Unpack[RequestKeywords]) -> int:
        """How many such jobs fit now. Each takes one CPU unless `cpus` says otherwise."""
        return (await self.consider("capacity", requests.public(request)))["capacity"]["jobs"]

    async def consider(self, op: str, request: Mapping[str, Any], **details: Any) -> Any:
        """The whole answer of `explain` or `capacity`, which place no hold."""
        return await self._send_request(self._one_part_frame(op, request) | details)

    # Owned holds

    def hold(
        self, request: Mapping[str, Any], on_waiting: OnWaiting | None = None
    ) -> Coroutine[Any, Any, OwnedHold]:
        part, options = requests.split(request)
        return self.schedule([part], options, on_waiting)

    async def schedule(
        self, parts: list[Keywords], options: Keywords, on_waiting: OnWaiting | None = None
    ) -> OwnedHold:
        frame = self.owned_frame(parts, options)
        heartbeat = self.heartbeat
        options = await heartbeat.begin(options)
        try:
            grant = self._warn_of(await self._send_request(frame | options, on_waiting))
        except BaseException:
            heartbeat.abandon(options["serial"])
            raise
        return heartbeat.keep(options["serial"], options, grant)

    def owned_frame(self, parts: list[Keywords], options: Keywords) -> Message:
        frame = self._request_frame("pick", parts, options)
        if "hold_time" in options and not parse_duration(options["hold_time"], "hold_time"):
            raise UsageError("an owned hold needs a hold_time above 0, or none")
        return frame

    @property
    def heartbeat(self) -> Heartbeat:
        if not self._heartbeat:
            from schedload._client.heartbeat import Heartbeat

            with self._heartbeat_lock:
                self._heartbeat = self._heartbeat or Heartbeat(self.choosers)
        return self._heartbeat

    def _find_owned(self, key: str) -> OwnedHold | None:
        return self._heartbeat.find(key) if self._heartbeat else None

    async def is_lost(self, hold: OwnedHold) -> bool:
        """`hold.is_lost`, after waiting for a beat if the last one is too old to rely on."""
        if self._heartbeat and not hold.is_lost and not hold.is_released:
            await self._heartbeat.await_confirmation(hold)
        return hold.is_lost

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
        except (UnavailableError, ChooserTooOld):
            pass  # The heartbeat no longer claims it, so it ends at the next beat.

    # Jobs by id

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
        return (await self.ask("cancel", id=name, seconds=seconds))["rows"]

    # Holds by key

    async def hold_release(
        self, key: str, outcome: str | None = None, elapsed: float | None = None
    ) -> None:
        """End one of this user's holds, or a wait for one. An unknown key is not an error."""
        outcome = outcome and keywords.parse_outcome(outcome, "outcome")
        if hold := self._find_owned(key):
            await self.release(hold, outcome, elapsed)
        else:
            await self.release_key(key, outcome, elapsed)

    async def hold_renew(self, key: str, hold_time: float | str | None = None) -> None:
        """Let a hold last `hold_time` from now; by default, as long as it was first given."""
        seconds = None if hold_time is None else parse_duration(hold_time, "hold_time")
        await self.ask("hold_renew", key=key, hold_time=seconds)
        if hold := self._find_owned(key):
            hold.note_renewal(seconds)

    async def release_key(
        self,
        key: str,
        outcome: str | None = None,
        elapsed: float | None = None,
        *,
        user: str | None = None,
        force: bool = False,
        retry: bool = True,
    ) -> messages.Release:
        """Only an administrator may name another `user`, or use `force`."""
        op = "force_release" if force else "hold_release"
        request = {"op": op, "key": key, "outcome": outcome, "elapsed": elapsed, "user": user}
        return await self.choosers.call(request, retry=retry)

    # Listings of selected hosts. A plain list is in order of host name.

    async def listing(self, op: str, selection: Mapping[str, Any], **details: Any) -> Any:
        """The whole answer, with its `rows` in the chooser's order."""
        requests.check_names(selection, keywords.SELECTION)
        chosen = requests.split(selection)[0]
        if not callable(match := chosen.get("match")):
            self._warn_of_versions(match)
            return await self.ask(op, **requests.put_hosts(chosen), **details)
        is_calendar = op == "reservations"  # Its hosts may be down, and not the caller's yet.
        hosts = await self.hosts(
            all=is_calendar, **chosen | ({"mine": None} if is_calendar else {})
        )
        names = {host["hostname"] for host in hosts}
        answer = await self.ask(op, **requests.put_hosts(chosen | {"match": None}), **details)
        answer["rows"] = [
            row
            for row in answer["rows"]
            if names.intersection(row.get("hostnames") or [row.get("hostname")])
        ]
        return answer

    async def rows(self, op: str, selection: Mapping[str, Any], **details: Any) -> list[Any]:
        """In order of host name."""
        return _by_hostname((await self.listing(op, selection, **details))["rows"])

    async def hosts(
        self, *, all: bool = False, **selection: Unpack[SelectionKeywords]
    ) -> list[Host]:
        """The selected hosts by name, reserved ones included unless `allow_reserved=False`.

        With `all`, those that are down too. They have the fields `down` and `down_since`.
        """
        if callable(match := selection.get("match")):
            hosts = await self.hosts(all=all, **selection | {"match": None})
            return [host for host in hosts if requests.apply(match, host)]
        rows = (await self.listing("hosts", selection, form="layers", all=bool(all)))["rows"]
        return _by_hostname(list(map(Host, rows)))

    async def get_host(self, name: str) -> Host | None:
        """The host of that name, or None if no such host is reporting."""
        return await self.find_host(name, with_down=False)

    async def find_host(self, name: str, *, with_down: bool) -> Host | None:
        answer = await self.ask("hosts", host=name, form="layers", if_known=True, all=with_down)
        return Host(answer["rows"][0]) if answer["rows"] else None

    async def host_fields(
        self,
        selection: Mapping[str, Any],
        fields: Sequence[str] | None = None,
        *,
        with_down: bool = False,
    ) -> list[Fields]:
        """Each host's `hostname` and `slow`, and those of `fields` that it has; by default all."""
        return await self.rows("hosts", selection, fields=fields, all=with_down)

    async def host_changes(
        self,
        selection: Mapping[str, Any],
        fields: Sequence[str] | None,
        since: tuple[str, int] | None,
    ) -> messages.HostListing:
        """With the hosts that are down. `since` is the epoch and version of an earlier answer."""
        epoch, version = since or (None, None)
        return await self.listing(
            "hosts", selection, fields=fields, epoch=epoch, since=version, all=True
        )

    async def host_classes(self, selection: Mapping[str, Any]) -> list[messages.ClassesRow]:
        return await self.rows("hosts", selection, form="classes")

    async def slots(self, selection: Mapping[str, Any]) -> list[messages.SlotsRow]:
        return await self.rows("slots", selection)

    async def processes(
        self, selection: Mapping[str, Any], limit: int | None = None
    ) -> list[messages.ProcessRow]:
        """With `limit`, only that many of the busiest."""
        return await self.rows("processes", selection, limit=limit)

    async def hostnames(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """The names of the hosts that `hosts` lists."""
        return [row["hostname"] for row in await self.host_fields(selection, [])]

    async def idle_host_names(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """A host's name once for each of its free slots."""
        return [row["hostname"] for row in await self.slots(selection) for _ in range(row["slots"])]

    async def jobs(self, **selection: Unpack[SelectionKeywords]) -> int:
        """The number of free slots."""
        return sum(row["slots"] for row in await self.slots(selection))

    async def cpus(self, **selection: Unpack[SelectionKeywords]) -> float:
        """The CPUs of the hosts that a pick could choose from, busy or not."""
        return sum(row["cpus"] for row in await self.slots(selection))

    async def classes(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """The classes that any selected host is in."""
        rows = await self.host_classes(selection)
        return sorted({name for row in rows for name in row["classes"]})

    async def holds(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
        """Everyone's holds, then the waiters; with a selection, the holds on those hosts."""
        return (await self.listing("holds", selection))["rows"]

    async def ps(
        self, *, user: str | None = None, **selection: Unpack[SelectionKeywords]
    ) -> list[dict[str, Any]]:
        """Running jobs, then waiting ones; with a selection, the jobs on those hosts."""
        return (await self.listing("ps", selection, user=user))["rows"]

    async def gpus(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
        """Each GPU of the selected hosts, by host and index, with its state and its users."""
        return await self.rows("gpus", selection)

    async def reservations(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
        """Present and booked reservations and drains, by their starts. `mine` lists your own."""
        return sorted(await self.rows("reservations", selection), key=lambda row: row["from"])

    # Reports on the whole farm

    async def counters(self) -> list[dict[str, Any]]:
        """Each counter, such as a licence, by name: its total, what is used, and by whom."""
        return (await self.ask("counters"))["rows"]

    async def status(self) -> messages.Status:
        return await self.ask("status")

    async def shares(self) -> messages.Shares:
        return await self.ask("shares")

    async def health(
        self, host: str | None = None, app: str | None = None, *, troubled: bool = False
    ) -> messages.Health:
        return await self.ask("health", host=host, app=app, troubled=troubled)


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


@contextmanager
def each_chooser(api: ChooserApi) -> Iterator[list[ChooserApi]]:
    """An interface to each of several choosers alone. With only one, the list is empty."""
    addresses = api.choosers.connection.addresses
    apis = [api.alone(address) for address in addresses if len(addresses) > 1]
    try:
        yield apis
    finally:
        for one in apis:
            one.choosers.close()
