"""Taking the protocol layer's steps under trio or asyncio."""

from __future__ import annotations

import errno
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from schedload._client.blocking import READ_BYTES
from schedload._system.threads import in_thread

if TYPE_CHECKING:
    from schedload._model.addresses import Address

T = TypeVar("T")


async def _connect_to(family: int, where: Any) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        code = connection.connect_ex(where)
        if code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
            await anyio.wait_writable(connection)
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        connection.close()
        raise
    return connection


async def _connect(address: Address, timeout: float) -> socket.socket:
    *earlier, last = await anyio.getaddrinfo(*address, type=socket.SOCK_STREAM)
    for family, *_, where in earlier:
        with suppress(OSError), anyio.fail_after(timeout):
            return await _connect_to(family, where)
    with anyio.fail_after(timeout):
        return await _connect_to(last[0], last[-1])


async def _when_ready(
    connection: socket.socket,
    action: Callable[[], T],
    wait: Callable[[socket.socket], Awaitable[None]],
) -> T:
    while True:
        try:
            return action()
        except BlockingIOError:
            await wait(connection)
        except ssl.SSLWantReadError:
            await anyio.wait_readable(connection)
        except ssl.SSLWantWriteError:
            await anyio.wait_writable(connection)


async def _start_tls(
    plain: socket.socket, tls: ssl.SSLContext, host: str, timeout: float
) -> socket.socket:
    connection = tls.wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
    try:
        with anyio.fail_after(timeout):
            await _when_ready(connection, connection.do_handshake, anyio.wait_readable)
    except BaseException:
        connection.close()
        raise
    return connection


async def _exchange(connection: socket.socket, data: bytes, timeout: float) -> bytes:
    if connection.gettimeout() != 0:
        connection.setblocking(False)
    await anyio.lowlevel.checkpoint()  # Other tasks get a turn even if nothing has to wait.
    while data:
        with anyio.fail_after(timeout):
            send = partial(connection.send, data)
            data = data[await _when_ready(connection, send, anyio.wait_writable) :]
    receive = partial(connection.recv, READ_BYTES)
    with anyio.move_on_after(timeout):
        return await _when_ready(connection, receive, anyio.wait_readable)
    # The time may have gone on other tasks, with the answer already here.
    with suppress(BlockingIOError, ssl.SSLWantReadError):
        return receive()
    raise TimeoutError


async def result_of(future: Future[T]) -> T:
    """Wait for what another thread is doing. Cancelling this leaves that alone."""
    loop: Any = anyio.lowlevel.current_token().native_token
    call_soon = getattr(loop, "run_sync_soon", None) or loop.call_soon_threadsafe
    is_done = anyio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            call_soon(is_done.set)

    future.add_done_callback(wake)
    await is_done.wait()
    return future.result()


_STEPS: dict[str, Callable[..., Awaitable[Any]]] = {
    "connect": _connect,
    "start_tls": _start_tls,
    "exchange": _exchange,
    "sleep": anyio.sleep,
    # anyio's own threads are limited to 40, and none starts for a task that is cancelled.
    "off_loop": lambda function: result_of(in_thread(function)),
}


async def drive(work: Coroutine[Any, Any, T]) -> T:
    """Run a function of the protocol layer to its end."""
    resume: Callable[[Any], Any] = work.send
    value, is_cancelled = None, False
    while True:
        try:
            name, arguments = resume(value)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        try:
            with anyio.CancelScope(shield=is_cancelled):
                resume, value = work.send, await _STEPS[name](*arguments)
        except GeneratorExit:
            work.close()
            raise
        except BaseException as error:
            is_cancelled |= not isinstance(error, Exception)
            resume, value = work.throw, error


def awaiting(method: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., Awaitable[T]]:
    async def awaited(*arguments: Any, **keywords: Any) -> T:
        return await drive(method(*arguments, **keywords))

    return awaited
