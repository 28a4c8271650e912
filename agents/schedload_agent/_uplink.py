"""The connection to one chooser. Each chooser has its own, so a frozen one delays no other."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import islice

import trio

from schedload._model.addresses import format_address
from schedload._model.errors import (
    ChooserTooOld,
    Error,
    ProtocolError,
    UnavailableError,
    error_from_frame,
)
from schedload._model.fields import Fields
from schedload._system.link import Link, LinkClosed
from schedload._system.tls import client_context
from schedload._wire import MAX_HELLO, PROTOCOL_VERSION, Message, check_revision, encode
from schedload_agent._state import LAYERS, NO_LISTINGS, HostState

log = logging.getLogger(__name__)

# With these delays, the hosts of a small farm reconnect within 3 s of a chooser's restart.
FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 2
# A refusal usually lasts until a person fixes its cause.
LONGEST_REFUSED_RETRY_SECONDS = 30
# This is short, because the kernel's own retries to a machine that is off get ever slower.
CONNECT_SECONDS = 5
# After a restart a chooser may have 10,000 hellos to answer before ours.
HANDSHAKE_SECONDS = 60
PING_SECONDS = 10
PONG_SECONDS = 30
# Past this many unanswered requests we stop reading, and TCP holds the chooser back.
MAX_QUEUED_REQUESTS = 256
# This many fit in a frame beside the rest of a report, even if each has the longest message.
MAX_ENDINGS_PER_REPORT = 200


@dataclass(frozen=True)
class Chooser:
    """The settings of one connection. A reload reconnects only if they have changed."""

    address: tuple[str, int]
    interval: float
    tls_ca: str | None = None
    token: str | None = field(default=None, repr=False)
    # All of `dhost`. Without `primary` in chooser.yaml, the first is the primary.
    listed: tuple[tuple[str, int], ...] = ()
    # Where these settings came from.
    origin: str = field(default="", compare=False)


def difference(old: Fields, new: Fields) -> Fields:
    changed = {name: value for name, value in new.items() if old.get(name) != value}
    return changed | dict.fromkeys(old.keys() - new.keys())


class _Connection:
    """One connection, from its hello to its end."""

    def __init__(self, link: Link, chooser: Chooser, state: HostState) -> None:
        self._link = link
        self._chooser = chooser
        self._state = state
        self._send_lock = trio.StrictFIFOLock()
        self._sent_layers = dict(state.layers)
        self._sent_listings = NO_LISTINGS | {"jobs": state.listings["jobs"]}  # As in the hello.
        self._sent_sensed_at: dict[str, float] = {}
        self._sent_at = self._pinged_at = trio.current_time()

    async def handshake(self, identity: Message) -> None:
        hello: Message = {
            "op": "hello",
            "version": PROTOCOL_VERSION,
            "role": "reporter",
            "interval": self._chooser.interval,
            "time": time.time(),
            **identity,
            "jobs": self._sent_listings["jobs"],
        }
        for layer, fields in self._sent_layers.items():
            hello[layer] = fields
        if listed := self._chooser.listed:
            hello |= {"choosers": listed, "place": listed.index(self._chooser.address)}
        if self._state.topology:
            hello["topology"] = self._state.topology
        if self._state.job_socket:
            hello["job_socket"] = self._state.job_socket
        if self._chooser.token:
            hello["token"] = self._chooser.token
        if ages := self._take_sensor_ages():
            hello["sensed"] = ages
            if len(encode(hello)) > MAX_HELLO:
                # The first report can be larger than a hello, so it takes the ages instead.
                del hello["sensed"]
                self._sent_sensed_at = {}
        await self._link.send(hello)
        welcome = await self._receive()
        if welcome["op"] != "welcome":
            raise ProtocolError("the answer to our hello was not a welcome")
        check_revision(welcome, format_address(self._chooser.address))
        self._state.farm_time.hear(self._chooser, welcome.get("time"))

    async def run(self, answer: Callable[[Message], Awaitable[Message]]) -> None:
        """Report and answer until the connection fails, and raise the reason."""
        inbox, requests = trio.open_memory_channel["Message"](MAX_QUEUED_REQUESTS)

        async def answer_in_order() -> None:
            async for request in requests:
                await self._send_changes(then=await answer(request))

        # A job that ended before this connection is reported only if the chooser asks about it.
        self._state.unsent_endings[self] = {}
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_reporting)
                nursery.start_soon(answer_in_order)
                await self._listen(inbox)
        except ExceptionGroup as group:
            # Prefer the chooser's error message to the broken pipe that follows it.
            error = min(group.exceptions, key=lambda error: isinstance(error, LinkClosed))
            raise error from error.__cause__
        finally:
            del self._state.unsent_endings[self]
            self._state.farm_time.hear(self._chooser, None)

    async def _receive(self) -> Message:
        message = await self._link.receive()
        if message["op"] == "error":
            raise error_from_frame(message)
        return message

    async def _listen(self, inbox: trio.MemorySendChannel[Message]) -> None:
        # A ping is sent with the first frame after it is due, which may be a whole interval later.
        silence_limit = PING_SECONDS + self._chooser.interval + PONG_SECONDS
        while True:
            with trio.move_on_after(silence_limit) as silence:
                message = await self._receive()
                if message["op"] == "ping" and "id" in message:
                    # Answer at once. Otherwise the chooser may give our name to another reporter.
                    await self._send_changes(then={"op": "done", "id": message["id"]})
                elif message["op"] == "pong":
                    self._state.farm_time.hear(self._chooser, message.get("time"))
                elif "id" in message:
                    await inbox.send(message)
            if silence.cancelled_caught:
                raise UnavailableError(f"it has been silent for {silence_limit:g} s")

    async def _keep_reporting(self) -> None:
        while True:
            changed = self._state.changed
            await self._send_changes()
            if not self._state.unsent_endings[self]:
                with trio.move_on_at(self._sent_at + self._chooser.interval):
                    await changed.wait()

    async def _send_changes(self, then: Message | None = None) -> None:
        async with self._send_lock:
            report = self._take_changes()
            now = trio.current_time()
            if report or now >= self._sent_at + self._chooser.interval:
                self._sent_at = now
                if now >= self._pinged_at + PING_SECONDS:
                    self._pinged_at = now
                    report |= {"ping": True, "time": time.time()}
                await self._link.send({"op": "report", "dynamic": {}, **report})
            if then:
                await self._link.send(then)

    def _take_changes(self) -> Message:
        """What has changed since the last report. A slow chooser gets only the latest values."""
        state, layers = self._state, dict(self._state.layers)
        report: Message = {}
        for layer in LAYERS:
            old, new = self._sent_layers[layer], layers[layer]
            if old is not new and (changed := difference(old, new)):
                report[layer] = changed
        if ages := self._take_sensor_ages():
            report["sensed"] = ages
        if unsent := state.unsent_endings[self]:
            names = list(islice(unsent, MAX_ENDINGS_PER_REPORT))
            report["ended"] = {name: unsent.pop(name) for name in names}
        report |= difference(self._sent_listings, state.listings)
        if "faults" in report or "fault_codes" in report:  # A chooser reads them as pairs.
            report |= {name: state.listings[name] for name in ("faults", "fault_codes")}
        self._sent_layers, self._sent_listings = layers, state.listings
        return report

    def _take_sensor_ages(self) -> dict[str, float]:
        """The age of each new sensor reading, by field. Ages need no agreement between clocks."""
        old, new, now = self._sent_sensed_at, self._state.sensed_at, trio.current_time()
        self._sent_sensed_at = new
        return {name: now - began for name, began in new.items() if old.get(name) != began}


async def open_stream(chooser: Chooser) -> trio.abc.Stream:
    host, port = chooser.address
    context = client_context(chooser.tls_ca) if chooser.tls_ca else None
    with trio.fail_after(CONNECT_SECONDS):
        stream = await trio.open_tcp_stream(host, port)
    return trio.SSLStream(stream, context, server_hostname=host) if context else stream


def _reason(error: BaseException) -> str:
    """The message of the innermost cause, since trio wraps the useful ones."""
    while not isinstance(error, Error | trio.TooSlowError):
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif error.__cause__:
            error = error.__cause__
        else:
            break
    if isinstance(error, trio.TooSlowError):
        return "it did not answer in time"
    return str(error) or "it closed the connection"


@dataclass
class Uplink:
    _chooser: Chooser
    _state: HostState
    _identity: Message
    _answer: Callable[[Message], Awaitable[Message]]
    _last_failure: str = ""

    async def run(self) -> None:
        """Stay connected until cancelled."""
        name = format_address(self._chooser.address)
        delay: float = FIRST_RETRY_SECONDS
        while True:
            began = trio.current_time()
            longest = LONGEST_RETRY_SECONDS
            try:
                await self._connect_and_report()
            except (
                OSError,
                UnicodeError,  # From a host name that cannot be looked up, such as `a..b`.
                LinkClosed,
                trio.TooSlowError,
                UnavailableError,
            ) as error:
                self._log_failure(f"no link to chooser {name}: {_reason(error)}")
            except ChooserTooOld as error:
                self._log_failure(f"not reporting: {error}")
                longest = LONGEST_REFUSED_RETRY_SECONDS
            except Error as error:
                self._log_failure(f"chooser {name} refused this host: {error}")
                longest = LONGEST_REFUSED_RETRY_SECONDS
            if trio.current_time() - began > LONGEST_RETRY_SECONDS:
                delay = FIRST_RETRY_SECONDS
            delay = min(2 * delay, longest)
            await trio.sleep(delay * random.uniform(0.5, 1))

    async def _connect_and_report(self) -> None:
        stream = await open_stream(self._chooser)
        try:
            connection = _Connection(Link(stream), self._chooser, self._state)
            with trio.fail_after(HANDSHAKE_SECONDS):
                await connection.handshake(self._identity)
            log.info("reporting to chooser %s", format_address(self._chooser.address))
            self._last_failure = ""
            await connection.run(self._answer)
        finally:
            await trio.aclose_forcefully(stream)

    def _log_failure(self, failure: str) -> None:
        level = logging.DEBUG if failure == self._last_failure else logging.WARNING
        origin = self._chooser.origin and f" ({self._chooser.origin})"
        log.log(level, "%s; trying again%s", failure, origin)
        self._last_failure = failure
