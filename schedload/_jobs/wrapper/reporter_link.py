"""A connection to this host's reporter. docs/protocol.md has its lines."""

import socket
import struct
from time import monotonic

from schedload._jobs.wrapper.frames import CHUNK
from schedload._jobs.wrapper.waiting import NEVER

_RECONNECT_SECONDS = 0.5
# The reporter is written to at most this often, so that many short jobs cost it little.
_GROUPING_SECONDS = 0.25
# These fit in a socket's buffer.
_LINES_A_WRITE = 256


def peer_of(connection: socket.socket) -> "tuple[int, int]":
    """The PID and the user of the process at the other end."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def connect(address: bytes, *owners: int) -> "socket.socket | None":
    """To an abstract socket. Any user can take a name, so check who has."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(address)
        if peer_of(connection)[1] in owners:
            return connection
    except OSError:
        pass
    connection.close()
    return None


class ReporterLink:
    """Call `keep_up` before each wait. After a restart, the reporter is told everything again."""

    def __init__(self) -> None:
        self._address, self._uid, self._incoming = b"", -1, b""
        self._socket: socket.socket | None = None
        # By the job's name: the latest line about it, until its ending is noted.
        self.lines: dict[bytes, bytes] = {}
        self._unsent: dict[bytes, bytes] = {}
        self._write_at = 0.0
        self._pause = _GROUPING_SECONDS

    @property
    def sources(self) -> "list[int]":
        return [self._socket.fileno()] if self._socket else []

    def begin(self, reporter: "tuple[str, int, str] | None", held: bytes = b"") -> bytes:
        """Return the job's name at the reporter, if it has one. `held` follows that name."""
        if not reporter:
            return b""
        self._address, self._uid = b"\0" + reporter[0].encode(), reporter[1]
        name = reporter[2].encode()
        self.lines[name] = self._unsent[name] = b"running %s %s\n" % (name, held)
        return name

    def end(self, name: bytes, ending: bytes) -> None:
        if name:
            self.lines[name] = self._unsent[name] = b"ended %s %s\n" % (name, ending)

    def say(self, line: bytes) -> None:
        """At once, and only on this connection."""
        self._unsent[b""], self._write_at = line, 0

    def awaits(self, name: bytes) -> bool:
        """Whether a reporter is there, and has yet to note this job's ending."""
        return bool(self._socket) and name in self.lines

    def stop_grouping(self) -> None:
        if self._pause:
            self._write_at = self._pause = 0

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._incoming, self._unsent = None, b"", dict(self.lines)

    def _write(self) -> None:
        self._socket = self._socket or connect(self._address, self._uid)
        self._write_at = monotonic() + _RECONNECT_SECONDS
        if self._socket:
            lines = b"".join(map(self._unsent.pop, list(self._unsent)[:_LINES_A_WRITE]))
            try:
                self._socket.sendall(lines)
                self._write_at = monotonic() + self._pause
            except OSError:
                self.close()

    def keep_up(self) -> float:
        """Write what is due. Return the time by which this should be called again."""
        if self._unsent and monotonic() >= self._write_at:
            self._write()
        return self._write_at if self._unsent else NEVER

    def read(self, readable: "list[int]") -> "list[list[bytes]]":
        """The reporter's orders, in words."""
        if not self._socket or self._socket.fileno() not in readable:
            return []
        try:
            data = self._socket.recv(CHUNK)
        except OSError:
            data = b""
        if not data:
            self.close()
        *lines, self._incoming = (self._incoming + data).split(b"\n")
        orders = []
        for words in map(bytes.split, lines):
            if words[0] == b"noted":
                self.lines.pop(words[1], None)
                self._unsent.pop(words[1], None)
            else:
                orders.append(words)
        return orders
