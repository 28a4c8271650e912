"""Listening, and taking each connection as far as knowing who it is."""

from __future__ import annotations

import errno
import logging
import resource
import socket
import ssl
from contextlib import suppress

import trio

from schedload._chooser.auth import identity
from schedload._chooser.auth.bindings import Bindings
from schedload._chooser.auth.tokens import Token
from schedload._chooser.clients import serve_client
from schedload._chooser.refusals import claimed_name
from schedload._chooser.reporters import ConnectedAlready, serve_reporter, serve_voucher
from schedload._chooser.service import Service
from schedload._chooser.startup import listening_error
from schedload._model.errors import (
    AuthError,
    Error,
    NotLeaderError,
    ProtocolError,
    RefusedError,
    error_frame,
)
from schedload._model.units import brief
from schedload._system import peers
from schedload._system.link import Link, LinkClosed
from schedload._wire import MAX_HELLO, PROTOCOL_VERSION, Message

log = logging.getLogger(__name__)

# Descriptors kept back for the store, the logs, etcd, and saying no to connections.
_SPARE_DESCRIPTORS = 64
_CLOSING_SECONDS = 1
_WARNING_SECONDS = 60
# A chooser that does not lead reads the credentials again after this long, by a hello's role.
_CREDENTIALS_SECONDS = {"client": 0.2, "reporter": 10, "voucher": 10}
_TLS_HANDSHAKE = b"\x16"
_NO_IPV6 = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


async def open_listeners(addresses: list[str], port: int) -> list[trio.SocketListener]:
    listeners: list[trio.SocketListener] = []
    for address in addresses or ("127.0.0.1", "::1"):
        try:
            listeners += await trio.open_tcp_listeners(port, host=address)
        except OSError as error:
            if not (listeners and address in ("::", "::1") and error.errno in _NO_IPV6):
                for listener in listeners:
                    listener.socket.close()
                raise listening_error(f"listen on {address} port {port}", error) from None
    return listeners


def _role_of(hello: Message) -> str:
    if hello["op"] != "hello":
        raise ProtocolError("the first frame must be a hello")
    if hello.get("version") != PROTOCOL_VERSION:
        version = brief(hello.get("version"))
        raise ProtocolError(f"this chooser speaks version {PROTOCOL_VERSION}, not {version}")
    if (role := hello.get("role")) not in ("reporter", "voucher", "client"):
        raise ProtocolError(f"role must be reporter, voucher or client, not {brief(role)}")
    return str(role)


def _uid_of(plain: trio.SocketStream) -> int | None:
    return peers.uid_of_peer(plain.socket.getpeername(), plain.socket.getsockname())


class Server:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._bindings = Bindings(service)
        self.tls: ssl.SSLContext | None = None
        self._connections = 0
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._warned_at: dict[str, float] = {}

    def _warn(self, kind: str, text: str) -> None:
        """Log a warning of each kind at most once a minute."""
        now = trio.current_time()
        if now - self._warned_at.get(kind, now - _WARNING_SECONDS) >= _WARNING_SECONDS:
            self._warned_at[kind] = now
            self._service.note(text, logging.WARNING, code="connection")
        else:
            log.debug("%s", text)

    async def accept_forever(self, listener: trio.SocketListener) -> None:
        async with listener:
            while True:
                try:
                    stream = await listener.accept()
                except OSError as error:
                    self._warn("full", f"cannot accept connections: {error.strerror}")
                    await trio.sleep(0.1)
                else:
                    self._service.nursery.start_soon(self.serve, stream)

    async def serve(self, plain: trio.SocketStream) -> None:
        """Serve one connection. An error closes it, and affects no other."""
        link = Link(plain, MAX_HELLO)
        self._connections += 1
        try:
            with trio.CancelScope() as scope:
                address = plain.socket.getpeername()[0]
                try:
                    await self._converse(plain, link, scope, address)
                except Error as error:
                    await self._close_with_error(plain, link, error, address)
        except (LinkClosed, OSError):
            pass
        except Exception:
            log.exception("a connection ended on an internal error")
        finally:
            self._connections -= 1
            trio.lowlevel.notify_closing(plain.socket)
            plain.socket.close()

    async def _converse(
        self, plain: trio.SocketStream, link: Link, scope: trio.CancelScope, address: str
    ) -> None:
        service = self._service
        limit = min(
            service.settings.max_connections, max(8, self._descriptors - _SPARE_DESCRIPTORS)
        )
        is_full = self._connections > limit
        if is_full:
            self._warn("full", f"refusing connections: {limit} is the limit")
        seconds = _CLOSING_SECONDS if is_full else service.settings.handshake_timeout
        hello = name = None
        try:
            hello = await self._handshake(plain, link, seconds)
            name = claimed_name(hello or {})
            if is_full:
                raise RefusedError(
                    f"the chooser has {limit} connections, its limit; try again later",
                    cause="connection_limit",
                    limit=limit,
                )
            if hello is None:
                raise ProtocolError(f"no hello arrived in {seconds:g} s")
            await self._serve_peer(plain, link, hello, scope, address)
        except ConnectedAlready:
            raise
        except Error as error:
            # A peer whose TLS settings are wrong is known only by its address.
            if name or (hello is None and isinstance(error, AuthError)):
                service.refusals.add(address, name, error, service.now())
            raise
        except LinkClosed:
            if hello is None and link.stream is not plain:
                reason = "it broke off TLS, as if it distrusts the certificate"
                distrust = AuthError(reason, cause="tls_distrusted")
                service.refusals.add(address, None, distrust, service.now())
            raise

    async def _handshake(
        self, plain: trio.SocketStream, link: Link, seconds: float
    ) -> Message | None:
        # Without this, a peer that lost power would keep its connection for ever.
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with trio.move_on_after(seconds):
            if self.tls and (first := await plain.socket.recv(1, socket.MSG_PEEK)):
                if first != _TLS_HANDSHAKE:
                    raise AuthError(
                        "this chooser needs TLS; set tls_ca in the configuration file",
                        cause="tls_needed",
                    )
                # With https_compatible, a read that is cancelled could hide the peer's leaving.
                link.stream = trio.SSLStream(plain, self.tls, server_side=True)
            return await link.receive()
        return None

    async def _serve_peer(
        self,
        plain: trio.SocketStream,
        link: Link,
        hello: Message,
        scope: trio.CancelScope,
        address: str,
    ) -> None:
        service, role = self._service, _role_of(hello)
        if role == "client" and hello.get("history") is not True:
            service.check_leading(service.now())
        await self._bindings.read_leaders(_CREDENTIALS_SECONDS[role])
        service.refresh_tokens()
        if role == "client":
            if service.tokens:
                who = await identity.by_token(service, service.tokens, link, hello)
            else:
                who = await identity.by_kernel(service, hello, _uid_of(plain))
            await serve_client(service, link, hello, who, scope)
        else:
            serve = serve_reporter if role == "reporter" else serve_voucher
            token = self._reporter_token(plain, hello)
            await serve(service, self._bindings, link, hello, token, scope, address)

    def _reporter_token(self, plain: trio.SocketStream, hello: Message) -> Token | None:
        """Raise unless this peer may report. With no credentials it has no token."""
        service = self._service
        if service.tokens:
            return service.tokens.check(hello.pop("token", None), hello["role"])
        if service.settings.insecure or peers.is_own_or_root(_uid_of(plain)):
            return None
        raise AuthError(
            "with no credentials, only root and the chooser's own account may report",
            cause="account",
        )

    async def _close_with_error(
        self, plain: trio.SocketStream, link: Link, error: Error, address: str
    ) -> None:
        if not isinstance(error, NotLeaderError | RefusedError):
            self._warn(error._code, f"closed a connection from {address}: {error}")
        with trio.move_on_after(_CLOSING_SECONDS), suppress(trio.BusyResourceError):
            await link.send(error_frame(error))
            # Closing with bytes unread would reset the connection, and the error could be lost.
            plain.socket.shutdown(socket.SHUT_WR)
            while await plain.socket.recv(65536):
                pass
