"""Picks, holds and jobs. The library, the commands and rweb all call the chooser through this.

A method that `_library/calls.py` lists is public, with this signature and docstring. The others
also let through the keywords that only our own code sends. Run one with `block` or `drive`.
"""

# Frames arrive untyped, and each method's annotation says which message its answer is.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import os
import socket
from collections.abc import Awaitable, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Unpack

from schedload._client import requests, steps
from schedload._client.failover import DEFAULT_TIMEOUT, Choosers, Waiter
from schedload._client.listings import Listings
from schedload._client.requests import Keywords
from schedload._client.rpc import OnWaiting
from schedload._config.settings import (
    Connection,
    describe_config,
    find_config,
    read_client_config,
    read_connection,
)
from schedload._model import keywords
from schedload._model.addresses import Address
from schedload._model.errors import ChooserTooOld, Error, NoHostError, UnavailableError, UsageError
from schedload._model.units import parse_duration, parse_time_limit
from schedload._wire import Message

if TYPE_CHECKING:
    from schedload._client.heartbeat import Heartbeat
    from schedload._client.keyword_types import Duration, PathOrText, RequestKeywords
    from schedload._client.owned_hold import OwnedHold
    from schedload._model import messages

# Longer than the chooser itself waits for a reporter.
REPORTER_SECONDS = 6


class ChooserApi(Listings):
    """Safe to share between threads. Close it."""

    _heartbeat: Heartbeat | None = None
    # The configuration file that was read, if one was.
    config_path: str | None = None

    def __init__(
        self,
        connection: Connection,
        timeout: float = DEFAULT_TIMEOUT,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(Choosers(connection, timeout))
        self.here = socket.gethostname()
        # The keys of the configuration file.
        self.config = config or {}
        self.warns_of_memory = True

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
        api = ChooserApi(self.choosers.connection.only(address), self.choosers.answer_timeout)
        api.choosers.takes_followers = True
        return api

    async def redeem_link(self) -> tuple[str, float]:
        """Exchange the token, a link's secret, for a browser's token and the time of its end."""
        from schedload._model.tokens import digest_of, new_secret

        secret = new_secret("browser")
        return secret, (await self.ask("redeem_link", sha256=digest_of(secret)))["expires"]

    async def welcome(self) -> messages.Welcome:
        return (await self.ask("ping"))["welcome"]

    # Picking

    def _request_frame(self, op: str, parts: list[Keywords], options: Keywords) -> Message:
        for part in parts:
            if self.warns_of_memory and (warning := requests.memory_warning(part)):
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
        grant: messages.Grant = await self._send_request(frame, on_waiting)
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

    async def capacities(self, request: Mapping[str, Any], sizes: list[Keywords]) -> list[int]:
        """How many jobs of each of these growing sizes fit, up to the first that fits nowhere."""
        part, options = requests.split(request)
        frame = self._request_frame("capacity", [part | size for size in sizes], options)
        return (await self.choosers.call(frame | {"growing": True}))["jobs"]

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
            grant = await self._send_request(frame | options, on_waiting)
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

            # If threads race, `setdefault` keeps the first. The others have started nothing yet.
            return vars(self).setdefault("_heartbeat", Heartbeat(self.choosers))
        return self._heartbeat

    def _find_owned(self, key: str) -> OwnedHold | None:
        return self._heartbeat.find(key) if self._heartbeat else None

    async def is_lost(self, hold: OwnedHold) -> bool:
        """`hold.may_be_lost`, after waiting for a beat if the last one is too old to rely on."""
        if self._heartbeat and not hold.is_lost and not hold.is_released:
            await self._heartbeat.await_confirmation(hold)
        return hold.may_be_lost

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
        # If this fails, the hold ends at the next beat, which no longer claims it.
        with suppress(UnavailableError, ChooserTooOld):
            await self.choosers.call(request, retry=False)

    # Jobs by id

    async def find_job(self, name: str, seconds: float = 0) -> messages.JobState:
        """Wait up to `seconds`, and at most one, for a job or a batch to end."""
        request = {"op": "find_job", "id": name, "seconds": seconds}
        return await self.choosers.call(request, extra_time=3)

    async def ending_of(self, name: str) -> messages.JobState:
        """Like `find_job`, for a message that can do without the answer."""
        try:
            return await self.choosers.call({"op": "find_job", "id": name}, retry=False)
        except Error:
            return {"state": "unknown", "logs": []}

    async def cancel(
        self, name: str, seconds: float = 0, **how: object
    ) -> list[messages.CancelRow]:
        """The copies that still run, after waiting up to `seconds` for one to end.

        `how` is a `grace`, or a `signal` to send instead.
        """
        return (await self.ask("cancel", id=name, seconds=seconds, **how))["rows"]

    async def promote(self, id: str) -> None:
        """Put a waiting job, or a batch's jobs, ahead of their user's others."""
        await self.ask("promote", id=id)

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

    async def hold_renew(self, key: str, hold_time: Duration | None = None) -> None:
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


def configured_api(
    dhost: str | Iterable[str] | None,
    port: int | None,
    config: PathOrText | None,
    token: str | None = None,
    tls_ca: PathOrText | None = None,
    timeout: Duration | None = None,
) -> ChooserApi:
    """What is None comes from the environment, then the configuration file."""
    flag = os.fsdecode(config) if config else None
    file, about = read_client_config(flag), describe_config("client.yaml", flag)
    authority = os.fsdecode(tls_ca) if tls_ca else None
    connection = read_connection(file, about, dhost=dhost, port=port, token=token, tls_ca=authority)
    seconds = file.get("timeout", DEFAULT_TIMEOUT) if timeout is None else timeout
    api = ChooserApi(connection, parse_time_limit(seconds, "timeout"), file)
    api.config_path = os.path.abspath(find_config("client.yaml", flag) or "") if file else None
    return api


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
