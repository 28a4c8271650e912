"""Choosing which chooser to call: failing over to the next, and back to the primary."""

from __future__ import annotations

import getpass
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from schedload._client import steps
from schedload._client.local_times import show_time
from schedload._client.rpc import Channel, ChooserUnreachable, OnWaiting
from schedload._config.settings import Connection, site_token
from schedload._model.addresses import Address, format_address
from schedload._model.errors import (
    AuthError,
    ChooserTooOld,
    Error,
    UnavailableError,
    UsageError,
    error_from_frame,
    recast,
)
from schedload._system.tickets import this_machine
from schedload._wire import PROTOCOL_VERSION, Message

if TYPE_CHECKING:
    import ssl

    from schedload._model.messages import Hello, Waiting

DEFAULT_TIMEOUT = 10
# If there are several choosers, fail over after this long without an answer.
_STANDBY_TIMEOUT = 3
_RETRY_SECONDS = 0.1
# On a standby, look for the primary this often. The timeout is short, as it delays a call.
_FAIL_BACK_SECONDS = 1
_FAIL_BACK_TIMEOUT = 0.3
# A chooser that timed out is tried last for this long.
_DEMOTE_SECONDS = 4
_MAX_IDLE = 8
_ADVICE = "check dhost, and that slchoosed runs"
# The operations that grant something.
_GRANTING = ("pick", "reserve_best")


def user_name() -> str:
    """The name to state. A login sets both LOGNAME and USER, and either may have been changed."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # The account has no name.
        return str(os.getuid())
    if (other := os.environ.get("USER") or name) != name and os.name == "posix":
        from schedload._system.peers import account_name

        return other if name == account_name(os.getuid()) else name
    return name


def _undoing(request: Message, grant: Message) -> Message:
    """The request that gives a grant back."""
    if request["op"] == "pick":
        return {"op": "hold_release", "key": grant["key"], "session": request.get("session")}
    return {"op": "cancel_booking", "id": request["id"]}


class _FailedBack(Exception):
    """The primary answers again, so a waiting request must be sent there instead."""


class Outdated(Exception):
    """A waiting request has left the queue, because its caller wants to change it."""


class Waiter:
    """The state of a request with `wait`. It lasts while the request is sent again."""

    def __init__(self, seconds: float, on_waiting: OnWaiting | None) -> None:
        self.seconds = seconds
        self.on_waiting = on_waiting
        # Asked at each `waiting` frame. If it says so, the call raises Outdated.
        self.is_outdated: Callable[[], Awaitable[bool]] | None = None
        self._began = monotonic()
        self.ends_at = self._began + seconds
        self.is_retrying = False
        # When a chooser last said that it is in the queue.
        self.queued_at: float | None = None

    def with_time_waited(self, request: Message) -> Message:
        """The time waited sets its place in line. Call this after connecting, which may be slow."""
        waited = monotonic() - self._began
        left = max(0.001, self.seconds - waited)
        return request | {"wait": left, "waited": request.get("waited", 0) + waited}


class Choosers:
    """Each call borrows a connection of its own, so callers never wait for one another."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        # Whether to accept a chooser that is not the leader. One can answer for its own history.
        self.takes_followers = False
        self.connection = connection
        self.timeout = timeout
        self._addresses = connection.addresses
        self.answer_timeout = (
            min(timeout, _STANDBY_TIMEOUT) if len(self._addresses) > 1 else timeout
        )
        self._tls: ssl.SSLContext | None = None
        if connection.tls_ca:
            from schedload._system.tls import client_context

            self._tls = client_context(connection.tls_ca)
        # The chooser in use, or None while none is known to answer.
        self.current: Address | None = None
        # Counts calls that got no answer. Each may have placed a hold that we do not know of.
        self.failed_calls = 0
        self._fail_back_at: float | None = None
        self._is_on_standby = False
        self._demoted_until: dict[Address, float] = {}
        # When each chooser's machine last said that nothing listens on its port.
        self.down_at: dict[Address, float] = {}
        self._idle: list[Channel] = []
        self._busy: set[Channel] = set()
        self._pid = os.getpid()
        self.is_closed = False
        # Whether a chooser has ever taken this client for a user.
        self._was_proved = False

    def _hello(self) -> Hello:
        connection = self.connection
        hello: Hello = {
            "op": "hello",
            "version": PROTOCOL_VERSION,
            "role": "client",
            "user": connection.user or (None if connection.is_relay else user_name()),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "token": connection.token,
        }
        if connection.is_relay:
            hello["relay"], hello["guest"] = True, connection.is_guest
            hello["visitor_uid"] = connection.visitor_uid
        elif connection.token:
            hello["machine"] = this_machine()
        if connection.resume:
            hello["resume"] = connection.resume
        if self.takes_followers:
            hello["history"] = True
        return hello

    async def _open_as_someone(self, address: Address, timeout: float) -> Channel:
        """A login in a shared home hides the site's file, and may end. A reporter then vouches."""
        hello = self._hello()
        try:
            return await Channel.open(address, hello, self._tls, timeout)
        except AuthError as error:
            may_be_vouched = error.cause.startswith("login_") and hello.get("machine")
            if not (may_be_vouched and (token := site_token([address]))):
                raise
            with suppress(AuthError):
                hello["token"] = token
                channel = await Channel.open(address, hello, self._tls, timeout)
                if channel.welcome.keys() & {"vouched", "reporter_away"}:
                    return channel
                channel.close()
            raise

    async def open(self, address: Address, timeout: float) -> Channel:
        """A new connection to that chooser. The caller closes it."""
        try:
            channel = await self._open_as_someone(address, timeout)
        except ChooserUnreachable as failure:
            self.note_failure(address, failure)
            raise
        except AuthError as error:
            raise recast(error, AuthError, self.connection.with_origin(error)) from None
        self.connection.resume = channel.welcome.get("resume", self.connection.resume)
        self._was_proved |= channel.welcome["proved"]
        self._demoted_until.pop(address, None)
        return channel

    def _use(self, channel: Channel) -> Channel:
        self.current, self._is_on_standby = channel.address, channel.welcome["standby"]
        is_first = channel.address == self._addresses[0] or channel.welcome["replicated"]
        is_best = is_first and not self._is_on_standby
        self._fail_back_at = None if is_best else monotonic() + _FAIL_BACK_SECONDS
        return channel

    def note_standby(self, channel: Channel) -> None:
        """Its chooser is a standby, whatever the welcome said, so look for the primary at once."""
        if channel.address == self.current:
            self._is_on_standby, self._fail_back_at = True, 0

    def note_failure(self, address: Address, failure: ChooserUnreachable) -> None:
        if failure.cause == "timed_out":
            self._demoted_until[address] = monotonic() + _DEMOTE_SECONDS
        elif failure.cause == "connection_refused":
            self.down_at[address] = monotonic()

    def _is_demoted(self, address: Address) -> bool:
        return self._demoted_until.get(address, 0) > monotonic()

    async def connect(self) -> Channel:
        """A new connection: to the chooser in use, else the primary, else the first standby."""
        problems, cause, refusal, was_using = [], "", None, self.current
        order = sorted(
            self._addresses, key=lambda one: (self._is_demoted(one), one != self.current)
        )
        for place, address in enumerate(order, 1):
            try:
                channel = await self.open(address, self.answer_timeout)
            except ChooserUnreachable as failure:
                problems.append(f"{format_address(address)}: {failure}")
                if failure.cause == "not_leader":  # An election may be under way.
                    cause = failure.cause
            except AuthError as error:
                refusal = refusal or error
            else:
                if channel.welcome["standby"] and address != was_using:
                    channel = await self._primary_or(channel, order[place:])
                return self._use(channel)
        # A standby may not know of a login, and the chooser that does may return.
        if refusal and not (problems and self._was_proved and refusal.cause == "login_unknown"):
            raise refusal
        raise ChooserUnreachable("; ".join(problems), cause=cause)

    async def _find_primary(self, addresses: list[Address], timeout: float) -> Channel | None:
        for address in addresses:
            if not self._is_demoted(address):
                with suppress(ChooserUnreachable, AuthError, ChooserTooOld):
                    channel = await self.open(address, timeout)
                    if not channel.welcome["standby"]:
                        return channel
                    channel.close()
        return None

    async def _primary_or(self, standby: Channel, others: list[Address]) -> Channel:
        with ExitStack() as unused:
            unused.callback(standby.close)
            if primary := await self._find_primary(others, self.answer_timeout):
                return primary
            unused.pop_all()
        return standby

    async def fail_back(self) -> None:
        """Now and then look for the primary. Of two that each claim to be it, use the earlier."""
        if self._fail_back_at is None or monotonic() < self._fail_back_at or not self.current:
            return
        self._fail_back_at = monotonic() + _FAIL_BACK_SECONDS
        place = self._addresses.index(self.current)
        later = self._addresses[place + 1 :] if self._is_on_standby else ()
        others = [*self._addresses[:place], *later]
        if channel := await self._find_primary(others, _FAIL_BACK_TIMEOUT):
            self._idle.append(self._use(channel))

    def _idle_channel(self) -> Channel | None:
        if self.is_closed:
            raise UsageError("this Client is closed")
        if self._pid != os.getpid():  # A forked child must not use its parent's connections.
            self._pid = os.getpid()
            self._close_idle()
        while True:
            try:
                channel = self._idle.pop()
            except IndexError:
                return None
            if channel.address == self.current:
                return channel
            channel.close()

    async def _attempt(self, request: Message, timeout: float, waiter: Waiter | None) -> Any:
        if self._fail_back_at is not None and not self.is_closed:
            await self.fail_back()
        kept = self._idle_channel()
        channel = kept or await self.connect()
        self._busy.add(channel)
        if waiter and waiter.is_retrying:
            request = waiter.with_time_waited(request)
        try:
            answer = await channel.ask(
                request, timeout, partial(self._on_waiting, channel, waiter) if waiter else None
            )
        except BaseException as error:
            answer = await self._give_up(channel, request, error)
            if answer is None:
                raise
        else:
            # Once the reporter is back, a new connection will be proved.
            is_lasting = "reporter_away" not in channel.welcome
            if is_lasting and len(self._idle) < _MAX_IDLE and not self.is_closed:
                self._idle.append(channel)
            else:
                channel.close()
        finally:
            self._busy.discard(channel)
        if kept and answer.get("cause") == "not_proved" and not self.connection.is_relay:
            self._close_idle()  # This machine may have gained a reporter since they were opened.
            return await self._attempt(request, timeout, waiter)
        if answer["op"] == "error":
            if answer.get("cause") == "standby":
                self.note_standby(channel)
                await self._follow_primary(channel)
            raise error_from_frame(answer, show_time)
        answer["welcome"] = channel.welcome
        return answer

    async def _follow_primary(self, channel: Channel) -> None:
        """Raise _FailedBack if the primary is back, so that the request is sent there."""
        await self.fail_back()
        if channel.address != self.current:
            raise _FailedBack

    async def _give_up(self, channel: Channel, request: Message, error: BaseException) -> Any:
        """Close the channel of a call that has raised. Return a grant that is still wanted."""
        self.failed_calls += 1
        grant = None
        try:
            if isinstance(error, ChooserUnreachable):
                self.note_failure(channel.address, error)
                if error.cause != "reporter_away":
                    self._close_idle()
            elif request["op"] in _GRANTING and not isinstance(error, GeneratorExit):
                grant = await channel.withdraw()
        finally:
            channel.close()
        if grant is None or isinstance(error, _FailedBack | Outdated):
            return grant
        # If this fails, a hold ends at its owner's next beat, or when its time is up.
        with suppress(Error):
            await self.call(_undoing(request, grant), retry=False)
        return None

    async def _on_waiting(self, channel: Channel, waiter: Waiter, progress: Waiting) -> None:
        waiter.queued_at = monotonic()
        if waiter.on_waiting:
            waiter.on_waiting(progress)
        if waiter.is_outdated and await waiter.is_outdated():
            raise Outdated
        if progress.get("standby"):
            self.note_standby(channel)
        await self._follow_primary(channel)

    async def call(
        self,
        request: Message,
        *,
        extra_time: float = 0,
        waiter: Waiter | None = None,
        retry: bool = True,
    ) -> Any:
        """Send a request, again if need be; every request is safe to repeat.

        If a chooser has answered before, keep trying for `timeout`, or until the `waiter`'s time
        is up. Otherwise, or without `retry`, try each chooser once.
        """
        began = monotonic()
        was_answering = self.current is not None
        while True:
            try:
                return await self._attempt(request, self.answer_timeout + extra_time, waiter)
            except _FailedBack:
                pass
            except ChooserUnreachable as failure:
                give_up_at = began + self.timeout
                if waiter and waiter.queued_at is not None:
                    give_up_at = max(waiter.queued_at + self.timeout, waiter.ends_at)
                    was_answering = True
                is_electing = failure.cause == "not_leader"
                may_return = (was_answering or is_electing or self.current) and retry
                if not may_return or monotonic() >= give_up_at:
                    if failure.cause == "reporter_away":
                        # Work that is under way waits for a reporter as it does for a chooser.
                        kind = UnavailableError if self._was_proved else AuthError
                        raise recast(failure, kind) from None
                    if retry:
                        self.current = None
                    problem = f"no chooser answered ({failure}); {_ADVICE}"
                    raise UnavailableError(self.connection.with_origin(problem)) from None
                if waiter and waiter.queued_at is not None and waiter.on_waiting:
                    waiter.on_waiting({"next": _RETRY_SECONDS})  # It may raise, to end the wait.
                await steps.sleep(_RETRY_SECONDS)
            if waiter:
                waiter.is_retrying = True

    def _close_idle(self) -> None:
        idle, self._idle = self._idle, []
        with suppress(IndexError):  # Another thread may take the last one first.
            while idle:
                idle.pop().close()

    def close(self) -> None:
        self.is_closed = True
        self._close_idle()
        if self._pid == os.getpid():
            for channel in list(self._busy):
                channel.interrupt()
