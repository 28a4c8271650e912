"""The runner's two connections: to its submitter, and to its host's reporter."""

import os
import select
import sys
from time import monotonic

from schedload._jobs.wrapper.frames import CHUNK, GREETING, LOGIN, frame
from schedload._jobs.wrapper.processes import signal

ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
# From a login of the job's own user.
CANCEL_SIGNAL = signal.SIGUSR1
_RECONNECT_SECONDS = 0.5
_HAND_OVER_SECONDS = 0.05
# The reporter is written to at most this often, so that many short jobs cost it little.
_GROUPING_SECONDS = 0.25
# These fit in a socket's buffer.
_LINES_A_WRITE = 256


def close_standard_streams() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    os.close(nothing)


def connect(address: bytes, *owners: int) -> int:
    """A connection to an abstract socket, or -1. Any user can take a name, so check who has."""
    import _socket  # `socket` takes longer to import than a short job takes to run.

    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(b"\0" + address)
        peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        return connection.detach() if int.from_bytes(peer[4:8], sys.byteorder) in owners else -1
    except OSError:
        return -1
    finally:
        connection.close()


class ReporterLink:
    """docs/protocol.md has the lines. After a restart, the reporter is told everything again."""

    def __init__(self) -> None:
        self._address = self._incoming = b""
        self._uid = self.descriptor = -1
        # By the job's name: the latest line about it, until its ending is noted.
        self._lines: dict[bytes, bytes] = {}
        self._unsent: dict[bytes, bytes] = {}
        self._write_at = 0.0
        self.cancelled: set[bytes] = set()

    def begin(self, go: bytes) -> bytes:
        """Return the job's name at the reporter, if it has one."""
        if not go:
            return b""
        self._address, uid, name = go.split()
        self._uid = int(uid)
        self._lines[name] = self._unsent[name] = b"running %s\n" % name
        return name

    def end(self, name: bytes, ending: bytes) -> None:
        if name:
            self._lines[name] = self._unsent[name] = b"ended %s %s\n" % (name, ending)
            self.cancelled.discard(name)

    def _close(self) -> None:
        os.close(self.descriptor)
        self.descriptor, self._incoming, self._unsent = -1, b"", dict(self._lines)

    def _write(self) -> None:
        if self.descriptor < 0:
            self.descriptor = connect(self._address, self._uid)
        self._write_at = monotonic() + _RECONNECT_SECONDS
        if self.descriptor < 0:
            return
        names = list(self._unsent)[:_LINES_A_WRITE]
        lines = b"".join(map(self._unsent.pop, names))
        try:
            is_written = os.write(self.descriptor, lines) == len(lines)
        except OSError:
            is_written = False
        if is_written:
            self._write_at = monotonic() + _GROUPING_SECONDS
        else:
            self._close()

    def keep_up(self) -> float:
        """Write what is due. Return the seconds until this should be called again."""
        if self._unsent and monotonic() >= self._write_at:
            self._write()
        return self._write_at - monotonic() if self._unsent else 3600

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
                self._lines.pop(name, None)
                self._unsent.pop(name, None)
            elif verb == b"cancel" and name in self._lines:
                self.cancelled.add(name)

    def _await_notes(self, seconds: float) -> None:
        self._write_at, give_up_at = 0, monotonic() + seconds
        while self._lines and monotonic() < give_up_at:
            pause = max(0, min(self.keep_up(), give_up_at - monotonic()))
            if select.select([self.descriptor] * (self.descriptor >= 0), [], [], pause)[0]:
                self.read()

    def hand_over(self, seconds: float) -> None:
        """Before exiting. If the reporter is away, a child stays to tell it how jobs ended."""
        self._await_notes(_HAND_OVER_SECONDS)
        if self._lines and not os.fork():
            os.setsid()
            os.chdir("/")
            close_standard_streams()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._await_notes(seconds)


class Submitter:
    """The process that sent this code, at the other end of stdin and stdout."""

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
        # Keep to the buffered stream that read this code: it may have read ahead.
        data = self._stream.read1(CHUNK)  # type: ignore[union-attr]
        self.incoming += data
        if not data:
            self._drop()

    def _drop(self) -> None:
        self.is_connected = False
        self.outgoing.clear()

    def leave(self) -> None:
        """Send what is left if that can be done at once, and hang up."""
        self.write_some()
        self._drop()
        close_standard_streams()

    @property
    def is_gone(self) -> bool:
        """A signal that would end this process counts as the submitter's leaving."""
        return not self.is_connected or not self.caught.isdisjoint(ENDING_SIGNALS)

    def send(self, kind: int, body: bytes = b"", number: int = LOGIN) -> None:
        if self.is_connected:
            self.outgoing += frame(kind, body, number)

    def write_some(self) -> None:
        try:
            del self.outgoing[: os.write(1, self.outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._drop()

    def flush(self) -> None:
        while self.outgoing and not self.is_gone:
            self.wait([], [1], 3600)

    def wait(self, sources: "list[int]", sinks: "list[int]", seconds: float) -> "set[int]":
        """Wait once for I/O, do that of the two connections, and return what is ready.

        What is to be sent is written if 1 is among the `sinks`.
        """
        reporter = self._reporter
        seconds = max(0, min(seconds, reporter.keep_up()))
        own = [0] * self.is_connected + [reporter.descriptor] * (reporter.descriptor >= 0)
        readable, writable, _ = select.select([self._woken, *own, *sources], sinks, [], seconds)
        if self._woken in readable:
            self.caught.update(os.read(self._woken, CHUNK))
        if reporter.descriptor in readable:
            reporter.read()
        if 0 in readable:
            self._fill()
        if 1 in writable:
            self.write_some()
        return {*readable, *writable}
