"""Getting a ticket from this machine's reporter. `_system/tickets.py` says what one is."""

from __future__ import annotations

import socket
import struct
from contextlib import suppress

from schedload._client import steps
from schedload._model.errors import ProtocolError
from schedload._wire import Decoder, Message, encode

_ANSWER_SECONDS = 2
_PEER = struct.Struct("iII")


async def _ask(name: str, uid: int, request: bytes) -> Message | None:
    with socket.socket(socket.AF_UNIX) as reporter:
        reporter.setblocking(False)
        reporter.connect("\0" + name)
        # Once a reporter has gone, any user can take its socket's name.
        peer = reporter.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
        if _PEER.unpack(peer)[1] != uid:
            return None
        return Decoder().next_message(await steps.exchange(reporter, request, _ANSWER_SECONDS))


async def ticket_for(challenge: Message, certificate: bytes) -> Message:
    """The answer to a chooser's challenge. It has no `signature` if no reporter answers."""
    request = {"op": "vouch", "challenge": challenge["challenge"], "certificate": certificate}
    for name, uid in challenge["sockets"]:
        with suppress(OSError, ProtocolError):
            if (ticket := await _ask(name, uid, encode(request))) and ticket["op"] == "ticket":
                return ticket | {"socket": name}
    return {"op": "ticket"}
