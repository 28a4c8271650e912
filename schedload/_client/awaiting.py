"""Taking the protocol layer's steps under trio or asyncio."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from schedload._client.blocking import READ_BYTES, connect
from schedload._system.threads import in_thread

T = TypeVar("T")


async def _connect(*arguments: Any) -> socket.socket:
    """In a thread. anyio's streams belong to one event loop, and a client's threads share these."""
    opening = in_thread(connect, *arguments)
    try:
        return await result_of(opening)
    except BaseException:
        opening.add_done_callback(_close_unused)
        raise


def _close_unused(opening: Future[socket.socket]) -> None:
    if not opening.exception():
        opening.result().close()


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
    # Other tasks may have used up the time, so try once more.
    with suppress(BlockingIOError, ssl.SSLWantReadError):
        return receive()
    raise TimeoutError


async def result_of(future: Future[T]) -> T:
    """Wait for what another thread is doing. Cancelling the wait does not stop it."""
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
    "exchange": _exchange,
    "sleep": anyio.sleep,
    # anyio's own threads are limited to 40, and none starts for a task that is cancelled.
    "off_loop": lambda function: result_of(in_thread(function)),
    "result_of": result_of,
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
