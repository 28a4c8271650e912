"""One client's connection, as the operations see it."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import msgpack
import trio

from schedload._chooser.auth.tokens import Token
from schedload._chooser.service import Service
from schedload._core.holds.hold import WIRE_HOLD
from schedload._core.request import Caller, Part, Request, build_part
from schedload._model import keywords
from schedload._model.errors import AuthError, NoMatchError, RefusedError, UsageError
from schedload._system.link import Link

if TYPE_CHECKING:
    from schedload._wire import Message

Result = TypeVar("Result")

# A slice of a listing takes about as long as a pick, so no pick waits much for one.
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
        # The owner whose death this connection's end would mean.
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

    def _read_parts(self, given: object, allow_none: bool) -> tuple[Part, ...]:
        if not isinstance(given, list) or not 1 <= len(given) <= keywords.MAX_PARTS:
            raise UsageError(f"a request has 1 to {keywords.MAX_PARTS} parts")
        farm, known = self.service.farm, self.service.known_parts
        fingerprint = msgpack.packb((given, allow_none))
        if parts := known.get(fingerprint):
            return parts
        typed = [keywords.read_keywords(part, keywords.WIRE_PART) for part in given]
        named = [part for part in typed if "host" in part]
        for part in named:
            try:
                part["host"] = farm.table.resolve(part["host"])
            except RefusedError as error:
                raise NoMatchError(error.args[0]) from None
        parts = tuple(build_part(part, farm.policy, allow_none=allow_none) for part in typed)
        # What a name means can change as hosts come and go.
        if not named and len(fingerprint) <= _MAX_KNOWN_BYTES:
            if len(known) >= _MAX_KNOWN_PARTS:
                known.clear()
            known[fingerprint] = parts
        return parts

    def read_request(self, frame: Message, now: float, *, allow_none: bool = False) -> Request:
        options = keywords.read_keywords(frame, WIRE_HOLD)
        allow_none = bool(allow_none or options.get("allow_none") or options.get("wait"))
        parts = self._read_parts(frame.get("parts", [{}]), allow_none)
        account = self.service.farm.policy.account_for(self.caller.user, options.get("account"))
        return Request(parts, self.caller, account, options, now)

    async def send_rows(self, rows: Iterable[Any]) -> None:
        """Send a listing in slices. A None is work that gave no row, and is left out."""
        rows = iter(rows)
        while batch := list(islice(rows, _ROWS_A_FRAME)):
            if found := [row for row in batch if row is not None]:
                await self.link.send({"op": "rows", "rows": found})
            else:
                await trio.lowlevel.checkpoint()


async def in_slices(work: Generator[None, None, Result]) -> Result:
    while True:
        try:
            next(work)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        await trio.lowlevel.checkpoint()


def arguments(
    frame: Message, readers: Mapping[str, keywords.Parser], *required: str
) -> dict[str, Any]:
    given = keywords.read_keywords(frame, readers)
    for name in required:
        if name not in given:
            raise UsageError(f"{frame['op']} needs {name}")
    return given
