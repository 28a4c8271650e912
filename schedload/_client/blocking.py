"""Taking the protocol layer's steps in the calling thread."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Coroutine
from time import sleep
from typing import TYPE_CHECKING, Any, TypeVar

from schedload._model.addresses import Address

if TYPE_CHECKING:
    from ssl import SSLContext


T = TypeVar("T")

READ_BYTES = 65536
# On Windows a socket is not a file.
_FILE_LIKE = socket.socket if os.name == "posix" else None


def connect(address: Address, tls: SSLContext | None, timeout: float) -> socket.socket:
    # As text, the name would go through the idna codec, which raises UnicodeError for `a..b`.
    host: Any = address[0].encode()
    plain = socket.create_connection((host, address[1]), timeout)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tls.wrap_socket(plain, server_hostname=host) if tls else plain


def send(connection: socket.socket, data: bytes, timeout: float) -> None:
    if connection.gettimeout() != timeout:
        connection.settimeout(timeout)
    if data and type(connection) is _FILE_LIKE:
        # `sendall` would poll first, though a socket is never full between requests.
        data = data[os.write(connection.fileno(), data) :]
    if data:
        connection.sendall(data)


def _exchange(connection: socket.socket, data: bytes, timeout: float) -> bytes:
    send(connection, data, timeout)
    return connection.recv(READ_BYTES)


_STEPS: dict[str, Callable[..., Any]] = {
    "connect": connect,
    "exchange": _exchange,
    "sleep": sleep,
    "off_loop": lambda function: function(),
    "result_of": lambda future: future.result(),
}


def block(work: Coroutine[Any, Any, T]) -> T:
    """Run a function of the protocol layer to its end."""
    resume: Callable[[Any], Any] = work.send
    value = None
    while True:
        try:
            name, arguments = resume(value)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        try:
            resume, value = work.send, _STEPS[name](*arguments)
        except BaseException as error:
            resume, value = work.throw, error


def blocking(method: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., T]:
    return lambda *arguments, **keywords: block(method(*arguments, **keywords))
