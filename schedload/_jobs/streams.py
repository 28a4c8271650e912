"""Where a job's input comes from, and where its output goes."""

from __future__ import annotations

import errno
import os
import select
import signal
import threading
from collections.abc import Callable
from time import sleep
from typing import IO, Any

from schedload._jobs.wrapper.frames import CHUNK
from schedload._system.program import complain

# Gives the next bytes; b"" at the end; None if there are none yet.
Source = Callable[[], bytes | None]
Sink = Callable[[bytes], object]


# A source blocks for at most this long, so that it stops consuming input when its job ends.
_POLL_SECONDS = 0.05
# The wrapper reads every frame at once, so that signals get through. This bounds its buffer.
_CHUNKS_IN_FLIGHT = 8


class Streams:
    """`open_file` is given the name and mode of each file in the job's output directory."""

    __slots__ = ("stdin", "stdout", "stderr", "open_file", "warn")

    def __init__(
        self,
        stdin: Source | None,
        stdout: Sink,
        stderr: Sink,
        open_file: Callable[[str, int], Sink] | None = None,
        warn: Callable[[str], None] = lambda text: complain("rschedule", text),
    ) -> None:
        self.stdin = stdin
        self.stdout = stdout
        self.stderr = stderr
        self.open_file = open_file
        self.warn = warn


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
            if error.errno != errno.EIO or not os.isatty(_descriptor(file)):
                return b""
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


class Feeder:
    """Sends a job its input from a thread, no faster than the wrapper takes it."""

    def __init__(self) -> None:
        self._room = threading.Semaphore(_CHUNKS_IN_FLIGHT)
        self._is_stopped = False

    def start(self, source: Source, send: Sink) -> None:
        threading.Thread(target=self._feed, args=(source, send), daemon=True).start()

    def _feed(self, source: Source, send: Sink) -> None:
        # Reading the terminal from the background then fails, instead of stopping the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        data: bytes | None = None
        while data != b"":
            if data:
                self._room.acquire()
            if self._is_stopped:
                return
            if (data := source()) is not None:
                send(data)

    def note_taken(self) -> None:
        self._room.release()

    def stop(self) -> None:
        self._is_stopped = True
        self._room.release()


class WholeLines:
    """A sink for one of several copies that share an output, so that their lines do not mix."""

    _turn = threading.Lock()

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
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
