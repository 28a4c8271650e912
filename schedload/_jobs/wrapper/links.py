"""The runner's two connections: to its submitter, and to its host's reporter."""

import os
import select
import sys
from time import monotonic

from schedload._jobs.wrapper.frames import CHUNK, GREETING, frame, take_frame
from schedload._jobs.wrapper.processes import signal

ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
# From a login of the job's own user.
CANCEL_SIGNAL = signal.SIGUSR1
_RECONNECT_SECONDS = 0.5
_HAND_OVER_SECONDS = 0.05


class Disconnected(Exception):
    pass


def close_standard_streams() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    os.close(nothing)


class ReporterLink:
    """docs/protocol.md has the lines. After a restart, the reporter is told everything again."""

    def __init__(self) -> None:
        self._address = b""
        self._uid = self.descriptor = -1
        self._running = self._incoming = b""
        self._unnoted: dict[bytes, bytes] = {}
        self._retry_at = 0.0
        self.is_cancelled = False

    def begin(self, go: bytes) -> None:
        self.is_cancelled = False
        if go:
            self._address, uid, self._running = go.split()
            self._uid = int(uid)
            self._send(b"running %s\n" % self._running)

    def end(self, ending: bytes) -> None:
        name, self._running = self._running, b""
        if name:
            self._unnoted[name] = b"ended %s %s\n" % (name, ending)
            self._send(self._unnoted[name])

    def _close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor, self._incoming = -1, b""

    def _send(self, lines: bytes) -> None:
        try:
            if self.descriptor < 0 or os.write(self.descriptor, lines) < len(lines):
                self._close()
        except OSError:
            self._close()

    def _connect(self) -> None:
        import _socket  # `socket` takes longer to import than a short job takes to run.

        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.connect(b"\0" + self._address)
            peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            # While the reporter is down, any user can take its socket's name.
            if int.from_bytes(peer[4:8], sys.byteorder) == self._uid:
                self.descriptor = connection.detach()
        except OSError:
            pass
        connection.close()
        running = b"running %s\n" % self._running if self._running else b""
        self._send(b"".join(self._unnoted.values()) + running)

    def keep_connected(self) -> float:
        """Return the seconds until this should be called again."""
        is_needed = self._running or self._unnoted
        if is_needed and self.descriptor < 0 and monotonic() >= self._retry_at:
            self._retry_at = monotonic() + _RECONNECT_SECONDS
            self._connect()
        return _RECONNECT_SECONDS if is_needed and self.descriptor < 0 else 3600

    def read(self) -> None:
        try:
            data = os.read(self.descriptor, CHUNK)
        except OSError:
            data = b""
        if not data:
            self._close()
        *lines, self._incoming = (self._incoming + data).split(b"\n")
        for line in lines:
            verb, _, name = line.partition(b" ")
            if verb == b"noted":
                self._unnoted.pop(name, None)
            self.is_cancelled |= verb == b"cancel" and name == self._running

    def _await_notes(self, seconds: float) -> None:
        give_up_at = monotonic() + seconds
        while self._unnoted and monotonic() < give_up_at:
            pause = max(0, min(self.keep_connected(), give_up_at - monotonic()))
            if select.select([self.descriptor] * (self.descriptor >= 0), [], [], pause)[0]:
                self.read()

    def hand_over(self, seconds: float) -> None:
        """Before exiting. If the reporter is away, a child stays to tell it how jobs ended."""
        self._await_notes(_HAND_OVER_SECONDS)
        if self._unnoted and not os.fork():
            os.setsid()
            os.chdir("/")
            close_standard_streams()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._await_notes(seconds)


class Submitter:
    """The process that sent this source, at the other end of stdin and stdout."""

    def __init__(self, reporter: ReporterLink) -> None:
        self._reporter = reporter
        self.is_connected = True
        self.incoming = bytearray()
        self.outgoing = bytearray(GREETING)
        # The signals that have arrived.
        self.caught: set[int] = set()
        self._stream = sys.stdin.buffer
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, CANCEL_SIGNAL, *ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)
        self._fill()  # Before stdin, which may be the same socket, stops blocking.
        os.set_blocking(1, False)

    def _fill(self) -> None:
        # Keep to the buffered stream that read this source: it may have read ahead.
        data = self._stream.read1(CHUNK)  # type: ignore[union-attr]
        self.incoming += data
        if not data:
            self._drop()

    def _drop(self) -> None:
        self.is_connected = False
        self.outgoing.clear()

    def leave(self) -> None:
        """Send what is left if that can be done at once, and hang up."""
        self._write_some()
        self._drop()
        close_standard_streams()

    def _wait_or_raise(self, fatal: "tuple[int, ...]") -> None:
        if not self.is_connected or self.caught.intersection(fatal):
            raise Disconnected
        self.wait([], [], 3600)

    def receive(self, *fatal: int) -> "tuple[int, bytes]":
        """`fatal` are signals that end the wait, besides the usual ones."""
        while True:
            taken = take_frame(self.incoming)
            if taken:
                return taken
            self._wait_or_raise(ENDING_SIGNALS + fatal)

    def send(self, kind: int, body: bytes = b"") -> None:
        if self.is_connected:
            self.outgoing += frame(kind, body)

    def _write_some(self) -> None:
        try:
            del self.outgoing[: os.write(1, self.outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._drop()

    def flush(self) -> None:
        while self.outgoing:
            self._wait_or_raise(ENDING_SIGNALS)

    def wait(self, sources: "list[int]", sinks: "list[int]", seconds: float) -> "set[int]":
        """Wait once for I/O, do that of the two connections, and return what is ready."""
        reporter = self._reporter
        seconds = max(0, min(seconds, reporter.keep_connected()))
        own = [0] * self.is_connected + [reporter.descriptor] * (reporter.descriptor >= 0)
        readable, writable, _ = select.select(
            [self._woken, *own, *sources], [1] * bool(self.outgoing) + sinks, [], seconds
        )
        if self._woken in readable:
            self.caught.update(os.read(self._woken, CHUNK))
        if reporter.descriptor in readable:
            reporter.read()
        if 0 in readable:
            self._fill()
        if 1 in writable:
            self._write_some()
        return {*readable, *writable}
