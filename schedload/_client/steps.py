"""The steps by which the protocol layer waits. Each yields a request to a driver, which does it.

The layer's `async def` functions belong to no event loop. They await nothing but each other and
these steps, so one body of code serves each driver: `blocking.block`, `awaiting.drive` for trio and
asyncio, and the job engine's `Call`. A socket is tied to none, so all may share one client.

A driver throws whatever a step raises into the waiting coroutine, a cancellation or Ctrl-C
included. The steps that clean up after that are not cancelled again, so keep them short.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from socket import socket
from types import coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from schedload._model.addresses import Address

if TYPE_CHECKING:
    from concurrent.futures import Future
    from ssl import SSLContext


T = TypeVar("T")
# The name of a function that each driver has, and its arguments.
Step = Generator[tuple[str, tuple[Any, ...]], T, T]


@coroutine
def connect(address: Address, tls: SSLContext | None, timeout: float) -> Step[socket]:
    return (yield "connect", (address, tls, timeout))


@coroutine
def exchange(connection: socket, data: bytes, timeout: float) -> Step[bytes]:
    """Send `data`, if there is any, and return what arrives next: nothing, if the peer has gone."""
    return (yield "exchange", (connection, data, timeout))


@coroutine
def sleep(seconds: float) -> Step[None]:
    return (yield "sleep", (seconds,))


@coroutine
def off_loop(function: Callable[[], T]) -> Step[T]:
    """Call a function that blocks, as those that use ssh do. Cancelling leaves it running."""
    return (yield "off_loop", (function,))


@coroutine
def result_of(future: Future[T]) -> Step[T]:
    """Wait for what another thread is doing. Cancelling leaves it running."""
    return (yield "result_of", (future,))
