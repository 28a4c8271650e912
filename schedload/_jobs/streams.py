"""Where a job's input comes from, and where its output goes."""

from __future__ import annotations

import errno
import os
import select
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import sleep
from typing import IO, Any

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import CHUNK
from schedload._model.errors import Error

# Gives the next bytes; b"" at the end; None if there are none yet.
Source = Callable[[], bytes | None]
Sink = Callable[[bytes], object]
# Sends a frame to the job's runner, from any thread.
Send = Callable[[int, bytes], None]

# A source blocks for at most this long, so that it stops consuming input when its job ends.
_POLL_SECONDS = 0.05
# A runner reads every frame at once, so that signals get through. This bounds its buffer.
_CHUNKS_IN_FLIGHT = 8


class Streams:
    """One copy's input and output. A source or a sink that fails ends the job, and sets `error`.

    If a sink `may_block`, a thread does the writing, so that it holds up no other job.
    `open_file` is given the name and mode of each entry of the job's output directory.
    """

    def __init__(
        self,
        stdin: Source | None,
        stdout: Sink,
        stderr: Sink,
        *,
        may_block: bool = False,
        open_file: Callable[[str, int], Sink] | None = None,
    ) -> None:
        self.stdin, self.may_block, self._open_file = stdin, may_block, open_file
        self.sinks = {frames.STDOUT: stdout, frames.STDERR: stderr}
        self.error: Exception | None = None
        # Set by its runner, before the job starts.
        self.send: Send
        self._unreported = 0
        self._unwritten: SimpleQueue[Callable[[], object] | None] | None = None
        self._room: threading.Semaphore | None = None

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.sinks.clear()
        self.send(frames.STOP, b"")

    # Input

    def start_input(self) -> None:
        if self.stdin:
            self._room = threading.Semaphore(_CHUNKS_IN_FLIGHT)
            threading.Thread(target=self._feed, args=(self.stdin, self._room), daemon=True).start()

    def _feed(self, source: Source, room: threading.Semaphore) -> None:
        # Reading the terminal from the background then fails, instead of stopping the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        data: bytes | None = None
        while data != b"" and self._room:
            try:
                data = source()
            except (OSError, Error) as error:  # The job must not take this for the input's end.
                return self._fail(error)
            if data is not None:
                self.send(frames.INPUT, data)
                room.acquire()

    def note_taken(self) -> None:
        if self._room:
            self._room.release()

    def stop_input(self) -> None:
        room, self._room = self._room, None
        if room:
            room.release()

    # Output

    def take(self, kind: int, body: bytes) -> None:
        if self.may_block and not self._unwritten:
            self._unwritten = SimpleQueue()
            threading.Thread(target=_call_each, args=(self._unwritten,), daemon=True).start()
        self.when_written(partial(self._write, kind, body))

    def _write(self, kind: int, body: bytes) -> None:
        try:
            if kind == frames.FILE and self._open_file:
                mode, _, name = os.fsdecode(body).partition(" ")
                self.sinks[frames.FILE_DATA] = self._open_file(name, int(mode, 8))
            elif kind in self.sinks:
                self.sinks[kind](body)
        except BrokenPipeError:  # The job should meet it too, as in a local pipeline.
            del self.sinks[kind]
            self.send(frames.CLOSE, bytes([kind]))
        except (OSError, ValueError, Error) as error:
            self._fail(error)
        self._unreported += len(body)
        if self._unreported >= frames.OUTPUT_WINDOW // 4:
            self.send(frames.OUTPUT_TAKEN, b"%d" % self._unreported)
            self._unreported = 0

    def when_written(self, then: Callable[[], object]) -> None:
        """Call it once all that has been taken is written: now, or in the thread that writes."""
        if self._unwritten:
            self._unwritten.put(then)
        else:
            then()

    def close(self, then: Callable[[], object]) -> None:
        """Like `when_written`, after which the thread ends."""
        self.when_written(then)
        unwritten, self._unwritten = self._unwritten, None
        if unwritten:
            unwritten.put(None)


def _call_each(calls: SimpleQueue[Callable[[], object] | None]) -> None:
    for call in iter(calls.get, None):
        call()


def _descriptor(file: int | IO[Any]) -> int:
    """Asked for at each use: once a file is closed, its number may be another's."""
    return file if isinstance(file, int) else file.fileno()


def _is_ready(file: int | IO[Any], event: int, seconds: float | None) -> bool:
    poll = select.poll()  # Unlike select, it takes a descriptor of any number.
    poll.register(file, event)
    return bool(poll.poll(seconds and 1000 * seconds))


def reader(file: int | IO[Any]) -> Source:
    def read() -> bytes | None:
        try:
            if not _is_ready(file, select.POLLIN, _POLL_SECONDS):
                return None
            return os.read(_descriptor(file), CHUNK)
        except BlockingIOError:
            return None
        except ValueError:  # It has been closed.
            return b""
        except OSError as error:
            if error.errno != errno.EIO:  # As under nohup, it is not for reading.
                return b""
            if not os.isatty(_descriptor(file)):
                raise
            sleep(_POLL_SECONDS)  # A background process cannot read its terminal.
            return None

    return read


def writer(file: int | IO[Any]) -> Sink:
    def write(data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(_descriptor(file), rest) :]
            except BlockingIOError:  # Another program has made the pipe non-blocking.
                _is_ready(file, select.POLLOUT, None)

    return write


class _WholeLines:
    """A sink for one of several copies that share an output, so that their lines do not mix."""

    def __init__(self, sink: Sink, turn: threading.Lock) -> None:
        self._sink, self._turn = sink, turn
        self._unfinished = b""
        self._is_in_a_line = False

    def __call__(self, data: bytes) -> None:
        data = self._unfinished + data
        self._is_in_a_line = not data.endswith(b"\n")
        end = data.rfind(b"\n") + 1
        if len(data) - end > CHUNK:
            end = len(data)
        self._unfinished = data[end:]
        with self._turn:
            self._sink(data[:end])

    def flush(self) -> None:
        """End its last line, or the next copy's would run on from it."""
        if self._is_in_a_line:
            self(b"\n")


class Merged:
    """The streams of a job's copies: rank 0 has the input, and they share the output. Close it."""

    def __init__(self, shared: Streams, count: int) -> None:
        self.each: Sequence[Streams] = [shared]
        self._lines: list[_WholeLines] = []
        self._lock = threading.Lock()
        if count > 1:
            sinks, turn = list(shared.sinks.values()) * count, threading.Lock()
            self._lines = [_WholeLines(sink, turn) for sink in sinks]
            pairs = enumerate(zip(self._lines[::2], self._lines[1::2], strict=True))
            self.each = [
                Streams(None if rank else shared.stdin, *pair, may_block=shared.may_block)
                for rank, pair in pairs
            ]

    @property
    def error(self) -> Exception | None:
        return next((one.error for one in self.each if one.error), None)

    def close(self, then: Callable[[], object]) -> None:
        """Call `then` once all is written: now, or in another thread."""
        left = list(self.each)

        def note_written(streams: Streams) -> None:
            with self._lock:
                left.remove(streams)
                if left:
                    return
            try:
                for lines in self._lines:
                    with suppress(BrokenPipeError):
                        lines.flush()
            except (OSError, ValueError) as error:
                streams.error = error
            then()

        for streams in self.each:
            streams.close(partial(note_written, streams))
