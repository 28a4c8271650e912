"""Messages over a trio stream.

A plain socket is read and written directly. That saves a failed `recv` and a pass of trio's
scheduler for each request, which is about a sixth of what a pick costs the chooser.
"""

from __future__ import annotations

import os

import trio
from trio import SocketStream
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, wait_readable

from schedload._model.errors import ProtocolError
from schedload._wire import MAX_ANSWER, MAX_FRAME, Decoder, Message, encode

# The time allowed for the rest of a frame, so that a stalled peer's buffer is freed.
FRAME_SECONDS = 30

_READ_BYTES = 65536
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, OSError)


class LinkClosed(Exception):
    """The peer hung up, or the connection broke. `__cause__` has the reason, if there is one."""


class Link:
    """One task may receive and one may send at a time. The caller closes `stream`."""

    __slots__ = ("decoder", "stream", "_is_sending", "_is_reply")

    def __init__(self, stream: trio.abc.Stream, limit: int = MAX_FRAME) -> None:
        self.stream = stream
        self.decoder = Decoder(limit)
        self._is_sending = False
        # Whether the next frame to be sent is the first since a read.
        self._is_reply = False

    async def receive(self) -> Message:
        """Return the next message. Cancelling this loses nothing."""
        decoder, stream = self.decoder, self.stream
        try:
            if decoder.buffer:
                await checkpoint()  # Let other tasks run between buffered frames.
                message = decoder.next_message()
            elif type(stream) is SocketStream and (descriptor := stream.socket.fileno()) >= 0:
                await wait_readable(descriptor)  # Wait first: a read would usually find nothing.
                try:
                    # Ask for the descriptor again: it may have been closed and reused meanwhile.
                    data = os.read(stream.socket.fileno(), _READ_BYTES)
                except BlockingIOError:
                    data = b""
                self._is_reply = True
                message = decoder.next_message(data or await self._read())
            else:
                message = decoder.next_message(await self._read())
            if message is not None:
                return message
            with trio.move_on_after(FRAME_SECONDS):
                while message is None:
                    message = decoder.next_message(await self._read())
                return message
        except _BROKEN as error:
            raise LinkClosed from error
        raise ProtocolError(f"half a frame arrived, and no more in {FRAME_SECONDS} s")

    async def _read(self) -> bytes | bytearray:
        if not (data := await self.stream.receive_some()):
            raise LinkClosed
        return data

    async def send(self, message: Message) -> None:
        """Send a message. After cancelling this, close the stream: part may have gone out.

        The first send after a read may return without letting other tasks run, since the read
        did. Later ones always let them, so a long answer still takes turns.
        """
        data, stream = encode(message, MAX_ANSWER), self.stream
        if self._is_sending:
            raise trio.BusyResourceError("another task is sending on this link")
        self._is_sending = True
        is_reply, self._is_reply = self._is_reply, False
        try:
            if is_reply and type(stream) is SocketStream:
                await checkpoint_if_cancelled()
                try:
                    data = data[os.write(stream.socket.fileno(), data) :]
                except BlockingIOError:
                    pass
            if data:
                await stream.send_all(data)
        except _BROKEN as error:
            raise LinkClosed from error
        finally:
            self._is_sending = False
