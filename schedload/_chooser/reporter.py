"""Asking things of one connected reporter."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgpack
import trio

from schedload._chooser import reports
from schedload._chooser.auth.tokens import Token
from schedload._chooser.host_clock import HostClock
from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._model.errors import AuthError, Error, RefusedError, UsageError, error_class
from schedload._model.job_frames import MAX_JOBS
from schedload._model.units import parse_number
from schedload._system.link import Link, LinkClosed
from schedload._wire import Message

# Long enough for an fsync on a busy disk.
ANSWER_SECONDS = 5
# A reporter that leaves this many frames unread is not reading at all. One that has just joined
# may be sent `supervise`, `watch` and `unwatch` for each of its jobs at once.
_MAX_UNSENT = 4 * MAX_JOBS

_request_ids = itertools.count(1)


class NoAnswer(RefusedError):
    """The request may still be carried out."""


def _refusal_in(answer: Message) -> Error:
    """A `failed` frame may come from any program, so nothing is assumed of its keys."""
    kind, cause = error_class(str(answer.get("code"))), str(answer.get("cause") or "")
    if kind is AuthError:  # The process belongs to another user.
        cause = "not_admin"
    elif not issubclass(kind, UsageError):
        kind = RefusedError
    fields = answer["fields"] if isinstance(answer.get("fields"), dict) else {}
    known = {name: fields[name] for name in ("host", "pid", "keyword") if name in fields}
    return kind(str(answer.get("message")), cause=cause, **known)


@dataclass(slots=True, eq=False)
class Reporter:
    _nursery: trio.Nursery
    _link: Link
    token: Token | None
    _scope: trio.CancelScope
    # These four come from its hello.
    host: HostState = field(init=False)
    identity: tuple[str | None, str | None] = (None, None)
    software: str | None = None
    can_administer: bool = False
    is_gone: bool = False
    packed_processes: bytes = b""
    packed_large: bytes = b""
    # The code and the text of each.
    faults: tuple[tuple[str, str], ...] = ()
    clock: HostClock = field(default_factory=HostClock)
    _unsent: deque[Message] = field(default_factory=deque)
    _awaited: dict[int, Callable[[Message], None]] = field(default_factory=dict)

    def take_extras(self, frame: Message) -> None:
        """Keep the parts of a hello or a report that only listings use."""
        if frame.get("processes") is not None:
            self.packed_processes = reports.packed_processes(frame["processes"])
        if frame.get("large_processes") is not None:
            self.packed_large = reports.packed_processes(frame["large_processes"])
        if "faults" in frame:
            self.faults = reports.read_faults(frame["faults"], frame.get("fault_codes"))
        if "time" in frame:
            self.clock.hear(parse_number(frame["time"], "time"))

    def drop(self) -> None:
        self._scope.cancel()

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    @property
    def is_asked(self) -> bool:
        return bool(self._awaited)

    def take_answer(self, frame: Message) -> None:
        if type(frame.get("id")) is int and (answered := self._awaited.pop(frame["id"], None)):
            answered(frame)

    def has_left(self) -> None:
        self.is_gone = True
        message = f"the reporter of {self.host.name} went away before it answered"
        while self._awaited:
            self._awaited.popitem()[1]({"op": "failed", "message": message})

    def processes(self, *, with_large: bool) -> list[dict[str, Any]]:
        lists = filter(None, [self.packed_processes, with_large and self.packed_large])
        return [row for packed in lists for row in msgpack.unpackb(packed)]

    def post(self, message: Message) -> None:
        self._unsent.append(message)
        if len(self._unsent) == 1:
            self._nursery.start_soon(self._send_all)
        elif len(self._unsent) > _MAX_UNSENT:
            self.drop()

    async def _send_all(self) -> None:
        with suppress(LinkClosed, trio.BusyResourceError):
            while self._unsent:
                await self._link.send(self._unsent[0])
                self._unsent.popleft()

    def tell(self, request: Message) -> None:
        """Send a request whose answer does not matter."""
        if self.can_administer:
            self.post(request | {"id": next(_request_ids)})

    async def ask(self, request: Message, *, seconds: float = ANSWER_SECONDS) -> Message:
        name = self.host.name
        if not self.can_administer:
            raise RefusedError(f"the reporter of {name} only reports; it cannot be administered")
        if self.is_gone:
            raise RefusedError(f"the reporter of {name} is gone")
        number, answers, answered = next(_request_ids), [], trio.Event()

        def take(answer: Message) -> None:
            answers.append(answer)
            answered.set()

        self._awaited[number] = take
        try:
            self.post(request | {"id": number})
            with trio.move_on_after(seconds):
                await answered.wait()
        finally:
            self._awaited.pop(number, None)
        if not answers:
            raise NoAnswer(
                f"the reporter of {name} did not answer in {seconds:g} s; it may yet do so"
            )
        if answers[0]["op"] == "failed":
            raise _refusal_in(answers[0])
        return answers[0]

    def watch_again(self, hold: Hold, *, checks_owners: bool) -> None:
        """Have it report the processes of a hold, if it does not yet."""
        for slot in hold.slots:
            if slot.host is self.host and slot.job not in self.host.jobs:
                self.watch(hold, slot, checks_owners=checks_owners)

    def watch(self, hold: Hold, slot: Slot, *, checks_owners: bool) -> None:
        owner = hold.user if checks_owners and not hold.request.caller.admin else None
        if slot.job:
            job = {"job": slot.job, "pid": slot.pid, "born": slot.born, "owner": owner}
            self.tell({"op": "watch", **job})
