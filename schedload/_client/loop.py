"""A small event loop for the job engine. Importing asyncio would slow each `rschedule run`."""

from __future__ import annotations

import heapq
import itertools
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from schedload._client import blocking

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
Callback = Callable[[], object]
# It is given a result, or else None and what was raised.
Then = Callable[[Any, Exception | None], None]


class Loop:
    """Only `post` is for other threads, and for signal handlers. Close it."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._posted: deque[Callback] = deque()
        self._timers: list[tuple[float, int, Callback]] = []
        self._numbers = itertools.count()
        # How many calls of `in_thread` have yet to come back.
        self.threads = 0
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        self.watch(self._woken.fileno(), READ, partial(self._woken.recv, blocking.READ_BYTES))

    def post(self, callback: Callback) -> None:
        self._posted.append(callback)
        with suppress(OSError):  # It is closed, or has been woken often enough.
            self._wake.send(b"!")

    def later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (monotonic() + seconds, next(self._numbers), callback))

    def watch(self, descriptor: int, event: int, callback: Callback) -> None:
        self._selector.register(descriptor, event, callback)

    def unwatch(self, descriptor: int) -> None:
        with suppress(KeyError):
            self._selector.unregister(descriptor)

    def in_thread(self, function: Callable[[], object], then: Then) -> None:
        def come_back(result: object, error: Exception | None) -> None:
            self.threads -= 1
            then(result, error)

        def run() -> None:
            try:
                self.post(partial(come_back, function(), None))
            except Exception as error:
                self.post(partial(come_back, None, error))

        self.threads += 1
        threading.Thread(target=run, daemon=True).start()

    def turn(self, until: float) -> None:
        """Wait until something happens, and handle all that has."""
        timers, watched = self._timers, self._selector.get_map()
        seconds = min(until, timers[0][0] if timers else until) - monotonic()
        ready = self._selector.select(0 if self._posted else max(0, seconds))
        now = monotonic()
        # A signal is handled before the end of an ssh that the same signal has reached.
        for _ in range(len(self._posted)):
            self._posted.popleft()()
        for key, _ in ready:
            if watched.get(key.fd) is key:
                key.data()
        while timers and timers[0][0] <= now:
            heapq.heappop(timers)[2]()

    def close(self) -> None:
        self._selector.close()
        self._woken.close()
        self._wake.close()


class Call:
    """Drives a function of the protocol layer in a loop, as `block` does in a thread."""

    def __init__(self, loop: Loop, work: Coroutine[Any, Any, Any], then: Then) -> None:
        self._loop, self._work = loop, work
        # None once it has been called, since a timer may keep this object for longer.
        self._then: Then | None = then
        # Counts steps, so that what comes back from an earlier one is ignored.
        self._step, self._watched = 0, -1
        loop.later(0, partial(self._resume, 0, None, None))

    def throw(self, error: Exception) -> None:
        """Have its present step raise this."""
        if self._then:
            self._resume(self._step, None, error)

    def _resume(self, step: int, value: object, error: Exception | None) -> None:
        if step != self._step:
            return
        self._step += 1
        if self._watched >= 0:
            self._loop.unwatch(self._watched)
            self._watched = -1
        try:
            name, arguments = self._work.throw(error) if error else self._work.send(value)
        except StopIteration as done:
            value, error = done.value, None
        except Exception as raised:
            value, error = None, raised
        else:
            getattr(self, "_" + name)(partial(self._resume, self._step), *arguments)
            return
        then, self._then = self._then, None
        assert then
        then(value, error)

    def _connect(self, then: Then, *arguments: Any) -> None:
        self._loop.in_thread(partial(blocking.connect, *arguments), then)

    def _off_loop(self, then: Then, function: Callable[[], object]) -> None:
        self._loop.in_thread(function, then)

    def _sleep(self, then: Then, seconds: float) -> None:
        self._loop.later(seconds, partial(then, None, None))

    def _exchange(self, then: Then, connection: socket.socket, data: bytes, timeout: float) -> None:
        def receive() -> None:
            try:
                received = connection.recv(blocking.READ_BYTES)
            except OSError as error:
                then(None, error)
            else:
                then(received, None)

        try:
            blocking.send(connection, data, timeout)
        except OSError as error:
            then(None, error)
            return
        self._watched = connection.fileno()
        self._loop.watch(self._watched, READ, receive)
        self._loop.later(timeout, partial(then, None, TimeoutError()))
