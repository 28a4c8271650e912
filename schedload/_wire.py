"""Frames to messages and back. No I/O, so the blocking client and the trio daemons share it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgpack

from schedload._model.errors import ChooserTooOld, ProtocolError, UsageError
from schedload._model.units import as_seconds
from schedload._version import __version__

# A frame of any shape. `_model.messages` has the known ones.
Message = dict[str, Any]

PROTOCOL_VERSION = 1
# Raise this whenever a frame gains an operation or a key. See `check_revision`.
REVISION = 7

# The largest real frame lists 10,000 candidate hosts, in about 400 KiB.
MAX_FRAME = 2 * 1024 * 1024
# What a peer may make us buffer before it has shown a token. A real hello is under 20 KiB.
MAX_HELLO = 256 * 1024
# The limit on a chooser's answers, which grow with the farm and come from a trusted peer.
MAX_ANSWER = 64 * 1024 * 1024
# The most faults that a report lists.
MAX_FAULTS = 20
# How far two clocks may differ and still count as right.
CLOCK_SLACK_SECONDS = 5

_HEADER = 4
_TLS_RECORD_STARTS = (b"\x16\x03", b"\x15\x03")


# Making a Packer allocates a large buffer, so they are reused. A thread takes one to use it.
_idle_packers: list[msgpack.Packer] = []


def check_revision(welcome: Mapping[str, Any], where: str) -> None:
    """Refuse a chooser that might ignore a part of what this release sends."""
    if welcome.get("revision", 0) < REVISION:
        release = welcome.get("software", "unknown")
        raise ChooserTooOld(
            f"the chooser at {where} is release {release}, which is too old for this release,"
            f" {__version__}; upgrade the choosers first",
            cause="chooser_too_old",
            release=release,
        )


def _plain(value: object) -> object:
    """What is sent for a value of a type that msgpack lacks."""
    if (seconds := as_seconds(value)) is value:
        kind = "is too large" if isinstance(value, int) else f"is a {type(value).__name__}"
        raise TypeError(f"it {kind}")
    return seconds


def encode(message: Mapping[str, object], limit: int = MAX_FRAME) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(unicode_errors="replace", default=_plain)
    try:
        body: bytes = packer.pack(message)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"a value cannot be sent: {error}") from None
    length = len(body)
    if length > limit:
        raise UsageError(f"a frame of {length} bytes is too large; the limit is {limit}")
    if length <= MAX_FRAME:  # A Packer's buffer never shrinks.
        _idle_packers.append(packer)
    return length.to_bytes(_HEADER) + body


def _message(body: bytes | bytearray) -> Message:
    try:
        message = msgpack.unpackb(body)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        detail = str(error)[:100] or type(error).__name__
        raise ProtocolError(f"a frame is not msgpack with text keys: {detail}") from None
    if type(message) is not dict or type(message.get("op")) is not str:
        raise ProtocolError('a frame must be a map with an "op"')
    return message


class Decoder:
    """Collects bytes and hands out whole messages. Any fault of the peer is a ProtocolError."""

    __slots__ = ("buffer", "limit")

    def __init__(self, limit: int = MAX_FRAME) -> None:
        # What has arrived and not been handed out.
        self.buffer = bytearray()
        self.limit = limit

    def next_message(self, data: bytes | bytearray = b"") -> Message | None:
        """Take in `data`, and return the next message, or None if more bytes are needed."""
        buffer, length = self.buffer, len(data) - _HEADER
        if not buffer and int.from_bytes(data[:_HEADER]) == length <= self.limit:
            return _message(data[_HEADER:])  # Exactly one frame, as is usual, needs no buffer.
        buffer += data
        if len(buffer) < _HEADER:
            return None
        length = int.from_bytes(buffer[:_HEADER])
        if length > self.limit:
            if buffer.startswith(_TLS_RECORD_STARTS):
                raise ProtocolError("the peer speaks TLS and this side does not")
            raise ProtocolError(f"a frame of {length} bytes is past the limit of {self.limit}")
        end = _HEADER + length
        if len(buffer) < end:
            return None
        body = buffer[_HEADER:end]
        del buffer[:end]
        return _message(body)
