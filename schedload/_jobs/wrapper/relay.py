"""TCP connections, as numbered frames on one channel. Both ends run this."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import CHUNK, Channel

# A connection is not read while this much of it has yet to be delivered, so it holds up no other.
_WINDOW = 32 * CHUNK
_CONNECT_SECONDS = 2


class _Stream:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.unsent, self.room = connection, bytearray(), _WINDOW
        # Whether more may come from its socket, and from the other end.
        self.reads = self.writes = True


class Relay:
    """Call `turn` while the channel is open, and then `close`.

    The end that listens has `refused`, which hears of a port that took no connection. It never
    connects anywhere for the other.
    """

    def __init__(self, channel: Channel, refused: "Callable[[int], object] | None" = None) -> None:
        self._channel, self._refused, self._count = channel, refused, 0
        self.streams: dict[int, _Stream] = {}

    def add(self, connection: socket.socket, port: int) -> None:
        """Join it to that port on the other end's loopback."""
        self._count += 1
        self.streams[self._count] = _Stream(connection)
        self._channel.send(frames.CONNECT, b"%d" % port, self._count)

    def _connect(self, number: int, port: int) -> None:
        for address in "127.0.0.1", "::1":
            with suppress(OSError):
                connection = socket.create_connection((address, port), _CONNECT_SECONDS)
                self.streams[number] = _Stream(connection)
                return
        self._channel.send(frames.CLOSE, b"%d" % port, number)

    def _take(self, kind: int, body: bytes, number: int) -> None:
        stream = self.streams.get(number)
        if kind == frames.CONNECT and not self._refused:
            self._connect(number, int(body))
        elif stream and kind == frames.INPUT_TAKEN:
            stream.room += int(body)
        elif stream and kind == frames.INPUT and body:
            stream.unsent += body
        elif stream:
            stream.writes, stream.reads = False, stream.reads and kind == frames.INPUT
            if body and self._refused:
                self._refused(int(body))

    def _transfer(self, number: int, stream: _Stream, is_ready: bool) -> None:
        """Raises OSError."""
        if is_ready and stream.reads and stream.room > 0:
            with suppress(BlockingIOError):
                data = stream.socket.recv(CHUNK)
                stream.room, stream.reads = stream.room - len(data), bool(data)
                self._channel.send(frames.INPUT, data, number)
        if stream.unsent:
            with suppress(BlockingIOError):
                count = stream.socket.send(stream.unsent)
                del stream.unsent[:count]
                self._channel.send(frames.INPUT_TAKEN, b"%d" % count, number)
        if not (stream.writes or stream.unsent):
            with suppress(OSError):
                stream.socket.shutdown(socket.SHUT_WR)

    def turn(self, others: "list[int]", seconds: float = 3600) -> "list[int]":
        """Wait until something happens. Return those of the `others` that can be read."""
        channel, poll = self._channel, select.poll()
        channel.write()
        for descriptor in [channel.source, *others]:
            poll.register(descriptor, select.POLLIN)
        if channel.outgoing:
            poll.register(channel.sink, select.POLLOUT)
        for stream in self.streams.values():
            events = select.POLLIN if stream.reads and stream.room > 0 else 0
            events |= select.POLLOUT if stream.unsent else 0
            if events:
                poll.register(stream.socket, events)
        ready = dict(poll.poll(1000 * seconds))
        channel.read()
        for frame in iter(channel.take, None):
            self._take(*frame)
        for number, stream in list(self.streams.items()):
            try:
                self._transfer(number, stream, stream.socket.fileno() in ready)
            except OSError:
                channel.send(frames.CLOSE, b"", number)
                self.streams.pop(number).socket.close()
            else:
                if not (stream.reads or stream.writes or stream.unsent):
                    self.streams.pop(number).socket.close()
        return [descriptor for descriptor in others if descriptor in ready]

    def close(self) -> None:
        while self.streams:
            self.streams.popitem()[1].socket.close()


def main() -> None:
    channel = Channel(0, 1)
    channel.outgoing += frames.GREETING
    relay = Relay(channel)
    while channel.is_open:
        relay.turn([])
