"""The chooser's end of a reporter's connection."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgpack
import trio

from schedload._chooser import reports
from schedload._chooser.auth.tokens import Token
from schedload._chooser.service import Service
from schedload._core.holds.hold import Hold
from schedload._core.hosts.membership import Report
from schedload._core.hosts.state import HostState
from schedload._model import keywords
from schedload._model.errors import (
    AuthError,
    Error,
    ProtocolError,
    RefusedError,
    UsageError,
    error_from_frame,
)
from schedload._model.text import parse_name
from schedload._model.units import parse_number
from schedload._system.link import Link, LinkClosed
from schedload._wire import MAX_FRAME, PROTOCOL_VERSION

if TYPE_CHECKING:
    from schedload._wire import Message

log = logging.getLogger(__name__)

# Long enough for an fsync on a busy disk.
ANSWER_SECONDS = 5
# A reporter that leaves this many frames unread is not reading at all.
_MAX_UNSENT = 10_000
_DUPLICATE_PING_SECONDS = 1
_HANGUP_SECONDS = 0.2

_request_ids = itertools.count(1)


class Reporter:
    __slots__ = (
        "_service", "_link", "_scope", "_unsent", "_awaited", "_identity", "_is_gone",
        "token", "software", "can_administer", "packed_processes", "host",
    )  # fmt: skip

    host: HostState

    def __init__(
        self, service: Service, link: Link, token: Token | None, scope: trio.CancelScope
    ) -> None:
        self._service = service
        self._link = link
        self._scope = scope
        self._unsent: list[Message] = []
        self._awaited: dict[int, Callable[[Message], None]] = {}
        self._is_gone = False
        self.token = token
        self.packed_processes = b""

    async def serve(self, hello: Message) -> None:
        """Follow the reporter until it leaves, or raise the Error to close it with."""
        service, link = self._service, self._link
        await self._join(hello)
        hello.clear()
        try:
            self._post({"op": "welcome", "version": PROTOCOL_VERSION})
            self.catch_up()
            link.decoder.limit = MAX_FRAME
            while True:
                self._handle(await link.receive())
        except Error as error:
            service.note(f"{self.host.name} sent a bad frame: {error}", logging.WARNING)
            raise
        finally:
            self._leave()
            # An error frame may follow, and it must not cut into one that is going out.
            with trio.move_on_after(_HANGUP_SECONDS):
                while self._unsent:
                    await trio.sleep(0.01)

    async def _join(self, hello: Message) -> None:
        service = self._service
        report = reports.read_report(hello)
        name = (report.const or {}).get("hostname")
        if name is None:
            raise UsageError("a host needs the const field hostname")
        if self.token and self.token.host and self.token.host.lower() != name.lower():
            raise AuthError(f"this token is for the host {self.token.host}, not {name}")
        interval = parse_number(hello.get("interval") or 1, "interval", minimum=1)
        if interval > 60:
            raise UsageError(f"interval must be 1 to 60 seconds, not {interval:g}")
        topology = reports.read_topology(hello.get("topology"))
        given = keywords.read_keywords(
            hello, dict.fromkeys(("id", "instance", "software"), parse_name)
        )
        self._identity = given.get("id"), given.get("instance")
        self.software: str | None = given.get("software")
        capabilities = hello.get("capabilities")
        self.can_administer = isinstance(capabilities, list) and "admin" in capabilities
        self.packed_processes = reports.packed_processes(hello.get("processes") or [])

        while (rival := service.reporters.get(name.lower())) and not await self._outranks(rival):
            if not rival._is_gone:
                service.note(f"refused a second reporter for {name}", logging.WARNING)
                raise RefusedError(f"another reporter is live as {name}; stop it, or set hostname=")
        self.host = service.farm.join(
            report, trio.current_time(), interval=interval, topology=topology
        )
        displaced, service.reporters[self.host.key] = service.reporters.get(self.host.key), self
        if displaced:
            displaced.drop()
        service.note(f"{name} joined")
        service.flush()

    async def _outranks(self, rival: Reporter) -> bool:
        """Whether this is the same host come back, rather than a second claim to its name."""
        (own_id, own_instance), (rival_id, rival_instance) = self._identity, rival._identity
        if rival.host.slow:
            return True
        if own_id is None or own_id != rival_id:
            await trio.sleep(_HANGUP_SECONDS)  # Its last connection may have only just closed.
            return False
        if own_instance in (None, rival_instance) or not rival.can_administer:
            return True
        with suppress(Error):
            await rival.ask({"op": "ping"}, seconds=_DUPLICATE_PING_SECONDS)
            return False
        return True

    def rejoin(self, now: float) -> None:
        """Carry the host over into a new farm."""
        old = self.host
        report = Report(old.const, old.stored, old.dynamic, old.jobs)
        farm = self._service.farm
        self.host = farm.join(report, old.heard_at, interval=old.interval, topology=old.topology)

    def _leave(self) -> None:
        service = self._service
        self._is_gone = True
        failure = {
            "op": "failed",
            "message": f"the reporter of {self.host.name} went away before it answered",
        }
        while self._awaited:
            self._awaited.popitem()[1](failure)
        if service.reporters.get(self.host.key) is self:
            del service.reporters[self.host.key]
            # Horizon the chooser itself is stopping, its successor should expect this host back.
            if not service.nursery.cancel_scope.cancel_called:
                service.farm.leave(self.host, trio.current_time())
                service.note(f"{self.host.name} is gone: its reporter disconnected")
                service.flush()

    def drop(self) -> None:
        self._scope.cancel()

    def _handle(self, frame: Message) -> None:
        op, service = frame["op"], self._service
        if op == "report":
            report = reports.read_report(frame)
            if frame.get("processes") is not None:
                self.packed_processes = reports.packed_processes(frame["processes"])
            service.farm.report(self.host, report, trio.current_time())
            service.flush()
            if frame.get("ping"):
                self._post({"op": "pong"})
        elif op in ("done", "failed"):
            if type(frame.get("id")) is int and (answered := self._awaited.pop(frame["id"], None)):
                answered(frame)
        else:
            raise ProtocolError(f"a reporter may only report, not {op[:40]}")

    def processes(self) -> list[dict[str, Any]]:
        return list(msgpack.unpackb(self.packed_processes)) if self.packed_processes else []

    def _post(self, message: Message) -> None:
        self._unsent.append(message)
        if len(self._unsent) == 1:
            self._service.nursery.start_soon(self._send_all)
        elif len(self._unsent) > _MAX_UNSENT:
            self.drop()

    async def _send_all(self) -> None:
        with suppress(LinkClosed, trio.BusyResourceError):
            while self._unsent:
                await self._link.send(self._unsent[0])
                del self._unsent[0]

    def tell(self, request: Message) -> None:
        """Send a request whose answer does not matter."""
        if self.can_administer:
            self._post(request | {"id": next(_request_ids)})

    async def ask(self, request: Message, *, seconds: float = ANSWER_SECONDS) -> Message:
        name = self.host.name
        if not self.can_administer:
            raise RefusedError(f"the reporter of {name} only reports; it cannot be administered")
        if self._is_gone:
            raise RefusedError(f"the reporter of {name} is gone")
        number, answers, answered = next(_request_ids), [], trio.Event()

        def take(answer: Message) -> None:
            answers.append(answer)
            answered.set()

        self._awaited[number] = take
        try:
            self._post(request | {"id": number})
            with trio.move_on_after(seconds):
                await answered.wait()
        finally:
            self._awaited.pop(number, None)
        if not answers:
            raise RefusedError(
                f"the reporter of {name} did not answer in {seconds:g} s; it may yet do so"
            )
        if answers[0]["op"] == "failed":
            error = error_from_frame(answers[0])
            raise (
                error if isinstance(error, AuthError | UsageError) else RefusedError(error.args[0])
            )
        return answers[0]

    def watch_again(self, hold: Hold) -> None:
        for slot in hold.slots:
            if slot.job and slot.host is self.host and slot.job not in self.host.jobs:
                owner = None if hold.request.caller.admin or not self._service.tokens else hold.user
                self.tell(
                    {
                        "op": "watch",
                        "job": slot.job,
                        "pid": slot.pid,
                        "born": slot.born,
                        "owner": owner,
                    }
                )

    def catch_up(self) -> None:
        """Tell the reporter what happened while it was away."""
        for hold in {slot.hold: None for slot in self.host.attached.values() if slot.hold}:
            self.watch_again(hold)
        if self.host.overlay and self.can_administer:
            self._service.nursery.start_soon(self.hand_over_drain)

    async def hand_over_drain(self) -> None:
        """Have the reporter store a drain that the chooser keeps, so that every chooser sees it."""
        service, key = self._service, self.host.key
        if fields := service.farm.membership.drains.get(key):
            with suppress(Error):
                await self.ask({"op": "set_stored", "fields": fields})
                if service.farm.membership.drains.get(key) is fields:
                    service.farm.set_drain(key, None, trio.current_time())
                    service.flush()
