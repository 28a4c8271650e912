"""Vouching for this machine's users. `schedload/_system/tickets.py` says how that works."""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from schedload._jobs.wrapper.joining import VOUCHER_PREFIX
from schedload._jobs.wrapper.reporter_link import peer_of
from schedload._model.errors import Error
from schedload._system.link import Link, LinkClosed
from schedload._system.peers import account_name
from schedload._system.tickets import signed_text

_REQUEST_SECONDS = 5
# A request has a certificate, and a site's may list many names.
_LONGEST_REQUEST = 64 * 1024
_MAX_CONNECTIONS_PER_USER = 100
_RETRY_SECONDS = 0.1


class Voucher:
    """It listens once it is made, and `run` closes the socket. Its key never leaves the process."""

    def __init__(self, machine: str, invitation: Callable[[], bytes | None]) -> None:
        self._machine, self._invitation = machine, invitation
        self._key = Ed25519PrivateKey.generate()
        # The name is random, so that no user can take it first.
        name = VOUCHER_PREFIX + os.urandom(8).hex()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + name)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._connections: Counter[int] = Counter()
        # For the hello.
        self.description = {
            "machine": machine,
            "socket": name,
            "uid": os.geteuid(),
            "key": self._key.public_key().public_bytes_raw(),
        }

    async def run(self) -> None:
        with self._listener:
            async with trio.open_nursery() as nursery:
                while True:
                    await trio.lowlevel.wait_readable(self._listener)
                    try:
                        nursery.start_soon(self._serve, self._listener.accept()[0])
                    except OSError:  # Out of descriptors. Clients wait in the backlog.
                        await trio.sleep(_RETRY_SECONDS)

    async def _serve(self, connection: socket.socket) -> None:
        uid = peer_of(connection)[1]
        self._connections[uid] += 1
        async with trio.SocketStream(trio.socket.from_stdlib_socket(connection)) as stream:
            if self._connections[uid] <= _MAX_CONNECTIONS_PER_USER:
                with trio.move_on_after(_REQUEST_SECONDS), suppress(LinkClosed, Error):
                    await self._answer(Link(stream, _LONGEST_REQUEST), uid)
        self._connections[uid] -= 1

    async def _answer(self, link: Link, uid: int) -> None:
        request = await link.receive()
        challenge, certificate = request.get("challenge"), request.get("certificate")
        if request["op"] == "join":
            await link.send({"op": "ok", "machine": self._machine, "file": self._invitation()})
        elif isinstance(challenge, bytes) and isinstance(certificate, bytes):
            user = await trio.to_thread.run_sync(account_name, uid, abandon_on_cancel=True)
            user = user.encode(errors="replace").decode()  # As a frame will carry it.
            signature = self._key.sign(signed_text(user, challenge, certificate))
            await link.send({"op": "ticket", "user": user, "signature": signature})
