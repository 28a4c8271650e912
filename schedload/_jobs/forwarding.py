"""`--forward`: ports of this machine's loopback that lead to ports on a job's host."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from time import monotonic
from typing import TYPE_CHECKING

from schedload._jobs import connection
from schedload._jobs.connection import Connection, ConnectionBroken
from schedload._jobs.job import warn
from schedload._jobs.wrapper.processes import namespace
from schedload._jobs.wrapper.relay import Relay
from schedload._model.errors import Error, RefusedError
from schedload._system.ssh.options import route_to

if TYPE_CHECKING:
    from schedload._model.messages import CopyStart

# It is told an address here, and the port and the host to which that leads.
Say = Callable[[str, int, str], object]

_LOOPBACK = "127.0.0.1"
_RECONNECT_SECONDS = 2
# What a job sent just before its end gets this long to arrive.
_DRAINING_SECONDS = 1
_POLL_SECONDS = 0.05


def _listen(local: int, port: int) -> socket.socket:
    try:
        listener = socket.create_server((_LOOPBACK, local), backlog=socket.SOMAXCONN)
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise RefusedError(
            f"cannot listen on port {local} here: {why}. Write LOCAL:{port} for another port, or"
            f" 0:{port} for any"
        ) from None
    listener.setblocking(False)
    return listener


class Forwards:
    """`ports` are pairs of one here and the job's. Close it."""

    def __init__(self, ports: Sequence[tuple[int, int]], ssh: Sequence[str], here: str) -> None:
        self._ports, self._ssh, self._here = list(dict.fromkeys(ports)), ssh, here
        # By the place of each in `_ports`.
        self._listeners: dict[int, socket.socket] = {}
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._refused: set[int] = set()

    def _listener(self, at: int) -> socket.socket:
        if at not in self._listeners:
            self._listeners[at] = _listen(*self._ports[at])
        return self._listeners[at]

    def reserve(self) -> None:
        """Take the ports here before the job waits for room. Raises RefusedError."""
        for at in range(len(self._ports)):
            self._listener(at)

    def lead_to(self, host: str, address: str | None, start: CopyStart, say: Say) -> None:
        """From now on, and no longer to an earlier try. Raises RefusedError."""
        self._stop()
        route = route_to(host, address, self._here)
        is_here = not route or start["namespace"] == namespace() != "-"
        for at, (local, port) in enumerate(self._ports):
            if not (is_here and local == port):
                local = self._listener(at).getsockname()[1]
            elif at in self._listeners:  # The job itself needs that port.
                self._listeners.pop(at).close()
            say(f"{_LOOPBACK}:{local}", port, host)
        if self._listeners:
            self._stopping = threading.Event()
            serving = host, route, dict(self._listeners), self._stopping
            thread = threading.Thread(target=self._serve, args=serving, daemon=True)
            thread.start()
            self._thread = thread

    def _serve(
        self,
        host: str,
        route: str | None,
        listeners: dict[int, socket.socket],
        stopping: threading.Event,
    ) -> None:
        has_warned = False
        while not stopping.is_set():
            with closing(Connection(self._ssh, route, connection.RELAY, share=True)) as login:
                try:
                    login.open()
                    has_warned = False
                    self._relay(host, login, listeners, stopping)
                    why = "" if stopping.is_set() else login.why_broken().reason
                except (ConnectionBroken, Error) as error:
                    why = str(error)
            if not (stopping.wait(_RECONNECT_SECONDS) or has_warned):
                has_warned = True
                warn(f"no port is forwarded to {host} until a login works again: {why}")

    def _relay(
        self,
        host: str,
        login: Connection,
        listeners: dict[int, socket.socket],
        stopping: threading.Event,
    ) -> None:
        def refused(port: int) -> None:
            if port not in self._refused:
                self._refused.add(port)
                warn(f"nothing listens on port {port} of {host}'s loopback yet")

        by_descriptor = {listener.fileno(): at for at, listener in listeners.items()}
        others = [*by_descriptor, login.stderr]
        with closing(Relay(login.channel, refused)) as relay:
            while login.channel.is_open and not stopping.is_set():
                for descriptor in relay.turn(others, _POLL_SECONDS):
                    if (at := by_descriptor.get(descriptor)) is not None:
                        with suppress(OSError):
                            relay.add(listeners[at].accept()[0], self._ports[at][1])
                    elif not login.read_stderr():
                        others.remove(descriptor)
            give_up_at = monotonic() + _DRAINING_SECONDS
            while login.channel.is_open and relay.streams and monotonic() < give_up_at:
                relay.turn([], _POLL_SECONDS)

    def _stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(2 * _DRAINING_SECONDS)

    def close(self) -> None:
        self._stop()
        while self._listeners:
            self._listeners.popitem()[1].close()
