"""Frames between a submitter and a host: a kind, a runner's number, a length and a body."""

import os
import struct

# Whatever comes before this is output of the login shell, and is skipped.
GREETING = b"\0schedload wrapper\0"

# To a runner, with a marshalled dictionary. CONTEXT applies to every later job. PREPARE is answered
# by READY or by a refusal. GO starts the job, and carries its settings if it was not prepared.
CONTEXT, PREPARE, GO = range(10, 13)
# To a runner, about its job. An empty INPUT ends the input.
INPUT, WINDOW, SIGNAL, STOP, CLOSE, OUTPUT_TAKEN = range(20, 26)
# To a runner: this receipt is not needed; act as if the submitter had gone.
NOTED, DISMISS = range(30, 32)
# From a runner. UNFIT and NO_DIRECTORY are the refusals. STARTED is sent only if it was asked for.
# After NO_TREE, the job can be prepared again.
READY, UNFIT, NO_DIRECTORY, STARTED, INPUT_TAKEN, WARNING, EXIT, NO_TREE = range(40, 48)
# From a runner: output. FILE names the file to which the FILE_DATA after it belong.
STDOUT, STDERR, FILE, FILE_DATA = OUTPUT = range(50, 54)
# From a runner, before EXIT: it will take no other job; the job goes on without its submitter.
RETIRED, GOES_ON = range(60, 62)
# From a runner: a login has cancelled the job of this id before its go; it starts nothing more.
CANCELLED, LEFT = range(70, 72)
# From the login process. KILLED is said of a runner once its job's processes have gone too.
ALIVE, KILLED = range(80, 82)
# Errands. Each is answered by DONE or UNFIT.
CANCEL, READ, ENTER, DONE, TAIL, FIND, LOOK, FORGET = range(90, 98)
# Errands for `--sync`. Before its answer, FETCH gets a READY, and files that each have a FILE_END.
OFFER_TREE, BEGIN_TREE, FINISH_TREE, FETCH, FETCHED, FILE_END = range(100, 106)
# To a relay: a new connection, whose frames are INPUT, INPUT_TAKEN and CLOSE in both directions.
CONNECT = 110

# What becomes of the daemons that a command leaves in other sessions when it ends by itself.
# They survive; they are ended; or they survive, and the job lasts until they have gone.
KEEP, END, AWAIT = "keep", "end", "await"

CHUNK = 65536
# A runner stops reading its job's output when this much is not yet taken.
OUTPUT_WINDOW = 32 * CHUNK
# Every Python 3 reads this version of marshal's format.
MARSHAL_VERSION = 2
_HEADER = struct.Struct("!BII")


class ErrandFailed(Exception):
    pass


class Channel:
    """Frames over descriptors that never block. Its owner closes them."""

    def __init__(self, source: int, sink: int) -> None:
        self.source, self.sink = source, sink
        os.set_blocking(source, False)
        os.set_blocking(sink, False)
        self.incoming, self.outgoing = bytearray(), bytearray()
        self.is_open = True

    def send(self, kind: int, body: bytes = b"", number: int = 0) -> None:
        """The frame waits for `write`."""
        if self.is_open:
            self.outgoing += _HEADER.pack(kind, number, len(body)) + body

    def write(self) -> None:
        """Write as much as can be written at once."""
        try:
            if self.outgoing:
                del self.outgoing[: os.write(self.sink, self.outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self.outgoing.clear()  # The peer has gone. `read` finds that out after its last frame.

    def read(self) -> None:
        try:
            data = os.read(self.source, CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.incoming += data
        if not data:
            self.give_up()

    def give_up(self) -> None:
        self.is_open = False
        self.outgoing.clear()

    def take(self) -> "tuple[int, bytes, int] | None":
        """The kind, body and number of the next frame, if all of it has been read."""
        if len(self.incoming) < _HEADER.size:
            return None
        kind, number, length = _HEADER.unpack_from(self.incoming)
        end = _HEADER.size + length
        if len(self.incoming) < end:
            return None
        body = bytes(self.incoming[_HEADER.size : end])
        del self.incoming[:end]
        return kind, body, number
