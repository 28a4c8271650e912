"""One client's connection, as the operations see it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgpack
import trio

from schedload._chooser.auth.tokens import Token
from schedload._chooser.service import SLICE_SECONDS, Service
from schedload._core.request import Caller, Part, Request, build_part
from schedload._core.work import Work
from schedload._model import keywords
from schedload._model.errors import AuthError, NoMatchError, RefusedError, UsageError
from schedload._system.link import Link

if TYPE_CHECKING:
    from schedload._wire import Message

# A frame of this many rows takes about as long as a pick.
_ROWS_A_FRAME = 25
_MAX_KNOWN_PARTS = 2048
_MAX_KNOWN_BYTES = 1024


class Session:
    __slots__ = ("service", "link", "caller", "token", "heartbeat_of", "_scope")

    def __init__(
        self,
        service: Service,
        link: Link,
        caller: Caller,
        token: Token | None,
        scope: trio.CancelScope,
    ) -> None:
        self.service = service
        self.link = link
        self.caller = caller
        self.token = token
        # The owner that sends its heartbeats here. If this connection ends, that owner is dead.
        self.heartbeat_of: str | None = None
        self._scope = scope

    def drop(self) -> None:
        self._scope.cancel()

    def need_admin(self, what: str) -> None:
        if not self.caller.admin:
            raise AuthError(f"only an administrator may {what}")

    def audit(self, what: str) -> None:
        caller, token = self.caller, self.token
        by_token = f" (token {token.name})" if token else ""
        self.service.note(f"{caller.user}@{caller.host}{by_token} {what}")

    def _read_parts(self, given: list[object], allow_none: bool) -> Work[tuple[Part, ...]]:
        farm, parts = self.service.farm, []
        for part in given:
            typed = keywords.read_keywords(part, keywords.WIRE_PART)
            if "host" in typed:
                try:
                    typed["host"] = farm.listings.resolve(typed["host"])
                except RefusedError as error:
                    raise NoMatchError(error.args[0]) from None
            yield
            parts.append(build_part(typed, farm.policy, allow_none=allow_none))
            yield
        return tuple(parts)

    async def read_request(
        self, frame: Message, now: float, *, allow_none: bool = False
    ) -> Request:
        service, given = self.service, frame.get("parts", [{}])
        options = keywords.read_keywords(frame, keywords.WIRE_HOLD)
        allow_none = bool(allow_none or options.get("allow_none") or options.get("wait"))
        if not isinstance(given, list) or not 1 <= len(given) <= keywords.MAX_PARTS:
            raise UsageError(f"a request has 1 to {keywords.MAX_PARTS} parts")
        fingerprint = msgpack.packb((given, allow_none))
        parts = service.known_parts.get(fingerprint)
        if parts is None:
            policy = service.farm.policy
            parts = await service.run(self._read_parts(given, allow_none))
            # What a host's name means can change as hosts come and go.
            is_lasting = not any(part.query.selection.named for part in parts)
            if (
                is_lasting
                and len(fingerprint) <= _MAX_KNOWN_BYTES
                and service.farm.policy is policy
            ):
                if len(service.known_parts) >= _MAX_KNOWN_PARTS:
                    service.known_parts.clear()
                service.known_parts[fingerprint] = parts
        account = service.farm.policy.account_for(self.caller.user, options.get("account"))
        return Request(parts, self.caller, account, options, now)

    async def send_rows(self, rows: Iterable[Any]) -> None:
        """Send a listing in slices. A None is work that gave no row, and is left out."""
        batch, ends_at = [], time.perf_counter() + SLICE_SECONDS
        for row in rows:
            if row is not None:
                batch.append(row)
            is_late = time.perf_counter() > ends_at
            if batch and (is_late or len(batch) == _ROWS_A_FRAME):
                await self.link.send({"op": "rows", "rows": batch})
                batch = []
            elif not is_late:
                continue
            await (self.service.pause() if is_late else trio.lowlevel.checkpoint())
            ends_at = time.perf_counter() + SLICE_SECONDS
        if batch:
            await self.link.send({"op": "rows", "rows": batch})


def arguments(
    frame: Message, readers: Mapping[str, keywords.Parser], *required: str
) -> dict[str, Any]:
    given = keywords.read_keywords(frame, readers)
    for name in required:
        if name not in given:
            raise UsageError(f"{frame['op']} needs {name}")
    return given
