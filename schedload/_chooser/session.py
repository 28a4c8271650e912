"""One client's connection, as the operations see it."""

from __future__ import annotations

import math
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import msgpack
import trio

from schedload._chooser.auth.identity import Identity
from schedload._chooser.auth.tokens import Token
from schedload._chooser.privacy import shown
from schedload._chooser.service import SLICE_SECONDS, Service
from schedload._core.bookings.desk import HostEvent
from schedload._core.credentials import Record
from schedload._core.request import Caller, Part, Query, Request, Selection, build_part
from schedload._core.work import T, Work
from schedload._model import keywords
from schedload._model.errors import first_in
from schedload._model.sentences import sentence
from schedload._system.link import Link, LinkClosed
from schedload._wire import Message

# A frame of this many rows takes about as long as a pick.
_ROWS_A_FRAME = 25
# Less than the 3 s after which a client turns to a standby.
_KEEP_ALIVE_SECONDS = 2
_POLL_SECONDS = 0.5
_MAX_KNOWN_PARTS = 2048
_MAX_KNOWN_BYTES = 1024

_pack = msgpack.Packer().pack


@dataclass(slots=True, eq=False)
class Session:
    service: Service
    link: Link
    identity: Identity
    scope: trio.CancelScope
    caller: Caller = field(init=False)
    token: Token | None = field(init=False)
    # The owner that sends its heartbeats here. If this connection ends, that owner is dead.
    heartbeat_of: str | None = None
    # When the request in hand arrived, or the client was last told to wait for it.
    quiet_since: float = 0

    def __post_init__(self) -> None:
        self.caller, self.token = self.identity.caller, self.identity.token

    @property
    def login(self) -> Record | None:
        return self.service.farm.credentials.logins.get(self.identity.login or "")

    def drop(self) -> None:
        self.scope.cancel()

    def sees_commands_of(self, user: str) -> bool:
        """Whether the caller may read the arguments of this user's commands."""
        caller = self.caller
        return caller.admin or caller.user == user or self.service.settings.show_commands == "all"

    def audit(self, code: str, what: str) -> None:
        """Log what the caller did."""
        caller, token = self.caller, self.token
        by_token = f" (token {(token.name, *token.logins)[-1]})" if token else ""
        self.service.note(sentence(f"{caller.user}@{caller.host}{by_token} ", what), code=code)

    def record(self, done: HostEvent) -> None:
        """Put something that the caller did to a host in the log and in the history."""
        self.audit(done.event, done.action)
        self.service.record(done.event, done.hostname, self.caller.user, done.remark)

    async def keep_alive(self) -> None:
        """During long work, stop the client from timing out. It raises if the client has gone."""
        now = trio.current_time()
        if now > self.quiet_since + _KEEP_ALIVE_SECONDS:
            self.quiet_since = now
            await self.link.send({"op": "waiting", "next": _KEEP_ALIVE_SECONDS, "busy": True})

    async def run_read_only(self, work: Work[T]) -> T:
        """Run work that changes nothing. It stops if the client goes."""
        return await self.service.run(work, self.keep_alive)

    async def keep_alive_if_possible(self) -> None:
        """Like `keep_alive`, but it never raises, so that work which changes the farm ends."""
        with trio.move_on_after(_KEEP_ALIVE_SECONDS, shield=True), suppress(LinkClosed):
            return await self.keep_alive()
        self.quiet_since = math.inf
        self.drop()

    @asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        """Keep the client waiting during the block, which is cancelled if the client goes."""

        async def keep_alive_forever() -> None:
            while True:
                await trio.sleep(_POLL_SECONDS)
                await self.keep_alive_if_possible()

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep_alive_forever)
                yield
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise first_in(group.subgroup(Exception) or group) from None

    async def read_selection(self, given: Message, *, for_work: bool = False) -> Selection:
        """A listing includes reserved hosts and those used only by request. Work does not."""
        farm = self.service.farm
        typed = {name: given[name] for name in keywords.WIRE_SELECTION if name in given}
        typed = await self.run_read_only(farm.listings.with_keys(typed, self.identity.name))
        part = build_part({"allow_reserved": not for_work} | typed, farm.policy, allow_none=True)
        selection = part.query.selection
        if selection.match and (
            slip := await self.run_read_only(farm.find_slip([Query(selection)]))
        ):
            raise slip
        return selection._replace(named=selection.named or not for_work)

    def _read_parts(self, given: list[object], allow_none: bool) -> Work[tuple[Part, ...]]:
        farm, parts = self.service.farm, []
        for part in given:
            typed = keywords.read_keywords(part, keywords.WIRE_PART)
            typed = yield from farm.listings.part_with_keys(typed, self.identity.name)
            yield
            parts.append(build_part(typed, farm.policy, allow_none=allow_none))
            yield
        return tuple(parts)

    async def read_request(
        self, options: Message, now: float, *, allow_none: bool = False
    ) -> Request:
        """The request keeps `options`, which are checked hold keywords. `parts` is taken out.

        `allow_none` is for `capacity`, which counts jobs and never calls them impossible.
        """
        service, given, is_counted = self.service, options.pop("parts", [{}]), allow_none
        allow_none = bool(allow_none or options.get("allow_none") or options.get("wait"))
        fingerprint = _pack((given, allow_none))
        parts = service.known_parts.get(fingerprint)
        if parts is None:
            policy = service.farm.policy
            parts = await self.run_read_only(self._read_parts(given, allow_none))
            # What a host's name means can change as hosts come and go, and `mine` by caller.
            selections = (part.query.selection for part in parts)
            is_lasting = not any(one.named or one.reserved_by for one in selections)
            if (
                is_lasting
                and len(fingerprint) <= _MAX_KNOWN_BYTES
                and service.farm.policy is policy
            ):
                if len(service.known_parts) >= _MAX_KNOWN_PARTS:
                    service.known_parts.clear()
                service.known_parts[fingerprint] = parts
        account = service.farm.policy.account_for(self.caller.user, options.get("account"))
        request = Request(parts, self.caller, account, options, now)
        for part in parts:
            if part.query.selection.match or part.query.rating or part.query.needs.device:
                work = service.farm.check_expressions(request, now, is_counted=is_counted)
                await self.run_read_only(work)
                break
        return request

    async def send_rows(self, rows: Iterable[Any], *, are_fields: bool = False) -> None:
        """Send a listing in slices. A None is work that gave no row, and is left out.

        Other users' arguments are left out too, unless the rows `are_fields` of hosts.
        """
        batch, ends_at = [], time.perf_counter() + SLICE_SECONDS
        for row in rows:
            if row is not None:
                batch.append(row if are_fields else shown(row, self.sees_commands_of))
            is_late = time.perf_counter() > ends_at
            if batch and (is_late or len(batch) == _ROWS_A_FRAME):
                await self.link.send({"op": "rows", "rows": batch})
                batch, ends_at = [], time.perf_counter() + SLICE_SECONDS
                self.quiet_since = trio.current_time()
            if is_late:
                await self.service.pause()
                await self.keep_alive()
                ends_at = time.perf_counter() + SLICE_SECONDS
        if batch:
            await self.link.send({"op": "rows", "rows": batch})
